"""What each custom call computes, in plain JAX. It tests the CUDA lowering, not the kernels."""

import jax
import jax.numpy as jnp

from jaxgemm._blocks import Blocks
from jaxgemm._cuda import library
from jaxgemm._formats import F32, FORMATS
from jaxgemm._portable.dequantize import dequantize, scales_as_float32
from jaxgemm._portable.quantize import quantize


def call(target, arguments, results, attributes):
    inputs = {name: jnp.einsum(f"{x.layout}->ijrc", x.array) for name, x in arguments.items()}
    outputs = _TARGETS[target](inputs, results, attributes)
    arrays = {name: jnp.zeros(x.array.shape, x.array.dtype) for name, x in results.items()}
    for name, value in outputs.items():
        arrays[name] = jnp.einsum(f"ijrc->{results[name].layout}", value).astype(arrays[name].dtype)
        assert arrays[name].shape == results[name].array.shape
    return arrays


def _gemm(inputs, results, attributes, block=128):
    depth = min(inputs["a"].shape[-1], inputs["b"].shape[-1])

    def operand(name, rows):
        x = inputs[name][..., :rows, :depth].astype(F32)
        if f"{name}_scales" in inputs:
            scales = scales_as_float32(inputs[f"{name}_scales"]).repeat(block, axis=-1)
            x *= scales.repeat(attributes.get(f"{name}_scale_rows", 1), axis=-2)[..., :rows, :depth]
        return x * inputs.get(f"{name}_factors", 1)

    out = results["out"]
    return {"out": operand("a", out.size("r")) @ operand("b", out.size("c")).mT}


def _format(values, attributes):
    blocking = (values.dtype, attributes["block_rows"], attributes["block_cols"])
    return next(f for f in FORMATS.values() if (f.element, f.block_rows, f.block_cols) == blocking)


def _quantize(inputs, results, attributes):
    format, x = _format(results["values"].array, attributes), inputs["dense"]
    per_row = format.has_tensor_scale and inputs["tensor_amax"].shape[2] > 1
    blocks = quantize(
        x[..., None, :] if per_row else x,
        format=format,
        rounding=attributes["scale_rounding"],
        transposed=False,
    )
    names = [name for name in ("values", "scales", "tensor_scale") if name in results]
    leaves = dict(zip(names, jax.tree.leaves(blocks), strict=True))
    return {name: leaf.reshape(results[name].array.shape) for name, leaf in leaves.items()}


def _dequantize(inputs, results, attributes):
    values = inputs["values"]
    blocks = Blocks(
        values, inputs["scales"], inputs.get("tensor_scale"), _format(values, attributes)
    )
    return {"dense": dequantize(blocks, dtype=F32, transposed=False)}


_TARGETS = {
    library.GEMM: _gemm,
    library.MX_GEMM: lambda *call: _gemm(*call, block=32),
    library.QUANTIZE: _quantize,
    library.DEQUANTIZE: _dequantize,
}
