"""Quantize, dequantize and axpy as custom calls."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.resize import cropped
from jaxgemm._cuda import library
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit.call import (
    COLUMN_MAJOR,
    ROW_MAJOR,
    Attribute,
    Buffer,
    block_cols,
    call,
    pad_to_multiples,
)
from jaxgemm._cuda.plan.passes import has_kernel
from jaxgemm._portable.float_bits import from_bits, to_bits
from jaxgemm._portable.quantize import finite_amax, magnitudes_by_sign
from jaxgemm._program.axpy import Axpy
from jaxgemm._program.conversions import (
    RUN_LENGTH,
    TRANSPOSED,
    Dequantize,
    Quantize,
    QuantizeAndSum,
    Requantize,
)
from jaxgemm._program.op import Outputs, in_plain_jax
from jaxgemm._program.steps.gate_gradient import QuantizedGateGradient
from jaxgemm._spec.axes import oriented
from jaxgemm._spec.formats import E4M3, F32, FP8_ROWS, I8, Format

# The kernels move whole vectors: see csrc/passes/quantize. Padding to a run adds no block.
_TRANSPOSED_ROW_MULTIPLE = 8


def quantize(op: Quantize, sums: Mapping[str, int] = {}) -> Outputs:
    x, format, transposed = op.x, op.format, op.forms == TRANSPOSED
    attributes = _blocking(format) | {"scale_rounding": op.rounding}
    forms = {"transposed_" * form: bool(form) for form in op.forms}
    if op.affine is not None:
        arguments = {name: Buffer(term[None, None]) for name, term in op.affine.terms.items()}
        arguments = {"x": Buffer(_as_matrices(x, _folds(format, any(op.forms))))} | arguments
        attributes["rounded_to"] = np.dtype(op.affine.dtype).name
        return _in_forms(library.QUANTIZE_AFFINE, arguments, attributes, x, format, forms)
    if len(forms) == 2:
        assert format.element == E4M3, "training uses no other"
        dense = Buffer(_as_matrices(pad_to_multiples(x, RUN_LENGTH, RUN_LENGTH), fold=False))
        return _in_forms(
            library.QUANTIZE_BOTH, {"dense": dense}, attributes, x, format, forms, sums
        )
    *batch, rows, cols = oriented(x.shape, transposed)
    multiples = (RUN_LENGTH, _TRANSPOSED_ROW_MULTIPLE) if transposed else (RUN_LENGTH,)
    padded = pad_to_multiples(x, *multiples)
    fold = _folds(format, transposed) and (rows == 1 or not format.has_tensor_scale)
    dense = Buffer(_as_matrices(padded, fold), COLUMN_MAJOR if transposed else ROW_MAJOR)
    shape = tuple(dense.size(axis) for axis in ROW_MAJOR)

    arguments = {"dense": dense}
    results = _results(shape, format)
    if format.has_tensor_scale:
        amax = finite_amax(x) if op.amax is None else op.amax
        arguments["tensor_amax"] = Buffer(_as_matrices(amax[..., None, None], fold))
        results["tensor_scale"] = arguments["tensor_amax"].like(F32)
    if format.is_integer:
        return (_integers(op, dense, results),)
    out = call(library.QUANTIZE, arguments, results, attributes)
    blocks = _restored(out["values"], out["scales"], (*batch, rows, cols), format)
    if format.has_tensor_scale:
        blocks = blocks.replace(tensor_scale=out["tensor_scale"].reshape(batch))
    return (blocks,)


def _integers(op: Quantize, dense: Buffer, results: dict[str, Buffer]) -> Blocks:
    arguments, format, shape = {"dense": dense}, op.format, op.outputs[0].shape
    if format.block_cols is None:
        rows = dense.array.mT if dense.layout == COLUMN_MAJOR else dense.array
        extremes = (from_bits(x.max(-1, keepdims=True)) for x in magnitudes_by_sign(to_bits(rows)))
        arguments |= zip(("above", "below"), map(Buffer, extremes), strict=True)
    results |= {"zero_points": results["scales"].like(I8)} if op.zero_points else {}
    out = call(library.QUANTIZE_INTEGERS, arguments, results, _blocking(format))
    blocks = _restored(out["values"], out["scales"], shape, format)
    zero_points = _cut(out["zero_points"], blocks.scales.shape) if op.zero_points else None
    return blocks.replace(zero_points=zero_points)


def quantize_and_sum(op: QuantizeAndSum) -> Outputs:
    return quantize(op.quantize, {"sums": -2})


def quantized_gate_gradient(op: QuantizedGateGradient) -> Outputs:
    """With scores, the rows are one matrix that needs no padding along them."""
    step = op.step
    named = {name: getattr(step, name) for name in op.gradients} | {"hidden_gradient": op.dh}
    multiples = [RUN_LENGTH] * (1 + op.transposes)
    padded = {name: pad_to_multiples(x, *multiples) for name, x in named.items()}
    arguments = {name: Buffer(_as_matrices(x, fold=False)) for name, x in padded.items()}
    arguments |= {} if step.scores is None else {"scores": Buffer(step.scores[None])}
    suffix, second = ("_transposed_", True) if op.transposes else ("", None)
    forms: dict[str, bool | None] = {}
    for name in op.gradients:
        forms |= {f"{name}_gradient_": False, f"{name}_gradient{suffix}": second}
    forms[f"hidden{suffix}"] = second
    attributes = {"scale_rounding": op.rounding, **step.gating.attributes}
    sums = {f"{name}_gradient_sums": -2 for name in op.gradients if op.sums_columns}
    sums |= dict.fromkeys(step.row_sums, -1)
    return _in_forms(
        library.QUANTIZE_DERIVATIVES, arguments, attributes, op.dh, FP8_ROWS, forms, sums
    )


def requantize(op: Requantize) -> Blocks:
    source, shape = op.blocks, op.outputs.shape
    arguments = {"source": source.values, "source_scales": source.scales}
    buffers = {name: Buffer(x[None, None]) for name, x in arguments.items()}
    attributes = _blocking(op.format) | {"scale_rounding": op.rounding}
    out = call(library.REQUANTIZE, buffers, _results((1, 1, *shape), op.format), attributes)
    return _restored(out["values"], out["scales"], shape, op.format)


def _in_forms(
    target: str,
    arguments: dict[str, Buffer],
    attributes: Mapping[str, Attribute],
    like: jax.Array,
    format: Format,
    forms: Mapping[str, bool | None],
    sums: Mapping[str, int] = {},
) -> Outputs:
    """Calls for several quantized results. `forms` says for each prefix if it is transposed.

    None there names a dense result. `sums` has the axis of each further result that has a partial
    sum for every 128 along it.
    """
    shape, results = next(iter(arguments.values())).array.shape, dict[str, Buffer]()
    for name, transposed in forms.items():
        if transposed is None:
            results[name] = Buffer(jax.ShapeDtypeStruct(shape, like.dtype))
        else:
            results |= _results(oriented(shape, transposed), format, name)
    for name, axis in sums.items():
        parts = oriented(FP8_ROWS.scales_shape(oriented(shape, axis == -2)), axis == -2)
        results[name] = Buffer(jax.ShapeDtypeStruct(parts, F32))
    out = call(target, arguments, results, attributes)
    blocks = (
        _cut(out[name], like.shape)
        if x is None
        else _restored(out[f"{name}values"], out[f"{name}scales"], oriented(like.shape, x), format)
        for name, x in forms.items()
    )
    totals = (out[name].sum(axis, keepdims=True) for name, axis in sums.items())
    return *blocks, *(
        x.reshape(*like.shape[:-2], *x.shape[-2:])[..., : like.shape[-1]] for x in totals
    )


def _results(shape: tuple[int, ...], format: Format, prefix: str = "") -> dict[str, Buffer]:
    values = jax.ShapeDtypeStruct(shape, format.element)
    scales = jax.ShapeDtypeStruct(format.scales_shape(shape), format.scale_dtypes[0])
    return {f"{prefix}values": Buffer(values), f"{prefix}scales": Buffer(scales)}


def _restored(
    values: jax.Array, scales: jax.Array, shape: tuple[int, ...], format: Format
) -> Blocks:
    return Blocks(_cut(values, shape), _cut(scales, format.scales_shape(shape)), None, format)


def _cut(matrices: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Cuts off the padding, and brings back the batch axes."""
    return cropped(matrices.reshape(*shape[:-2], -1, matrices.shape[-1]), shape)


def decode(blocks: Blocks, dtype: np.dtype, gpu: Gpu) -> jax.Array:
    op = Dequantize(blocks, dtype)
    return dequantize(op) if has_kernel(op, gpu) else in_plain_jax(op)


def dequantize(op: Dequantize) -> jax.Array:
    blocks, dtype, transposed = op.blocks, op.dtype, op.transposed
    blocks = (blocks if blocks.format.block_cols else blocks.with_format(FP8_ROWS)).plain()
    if blocks.ndim == 1:
        return dequantize(Dequantize(jax.tree.map(lambda leaf: leaf[None], blocks), dtype))[0]
    format, (*batch, rows, _) = blocks.format, blocks.shape
    row_multiple = _TRANSPOSED_ROW_MULTIPLE if transposed else 1
    leaves = {
        "values": pad_to_multiples(blocks.values, row_multiple, RUN_LENGTH),
        "scales": pad_to_multiples(blocks.scales, row_multiple if format.block_rows == 1 else 1, 1),
    }
    fold = _folds(format, transposed)
    if blocks.tensor_scale is not None:
        tensor_scale = blocks.broadcastable_tensor_scale()
        per_row = tensor_scale.shape[-2] == rows
        leaves["tensor_scale"] = pad_to_multiples(tensor_scale, row_multiple if per_row else 1, 1)
        fold = fold and per_row
    arguments = {name: Buffer(_as_matrices(leaf, fold)) for name, leaf in leaves.items()}

    layout = COLUMN_MAJOR if transposed else ROW_MAJOR
    shape = [arguments["values"].size(axis) for axis in layout]
    result = {"dense": Buffer(jax.ShapeDtypeStruct(shape, dtype), layout)}
    dense = call(library.DEQUANTIZE, arguments, result, _blocking(format))["dense"]
    dense = dense.reshape(*batch, -1, shape[-1])
    return cropped(dense, oriented(blocks.shape, transposed))


def axpy(op: Axpy) -> jax.Array:
    alpha, y = op.alpha, op.y
    # The kernel sees one flat run. Keeping the last axis apart lets that exceed an axis's limit.
    shape = (1, alpha.size, -1, y.shape[-1] if y.ndim > alpha.ndim else 1)
    arguments = {"alpha": Buffer(alpha.reshape(1, -1, 1, 1))}
    arguments |= {"x": Buffer(op.x.reshape(shape)), "y": Buffer(y.reshape(shape))}
    results = {"out": arguments["y"].like(y.dtype)}
    return call(library.AXPY, arguments, results, {}, overwrites="y")["out"].reshape(y.shape)


def _folds(format: Format, transposed: bool) -> bool:
    """Whether a batch can be one tall matrix, so that short matrices still fill the tiles."""
    return format.block_rows == 1 and not transposed


def _as_matrices(x: jax.Array, fold: bool) -> jax.Array:
    return x.reshape(1, 1, -1, x.shape[-1]) if fold else x.reshape(1, -1, *x.shape[-2:])


def _blocking(format: Format) -> dict[str, int | str]:
    return {"block_rows": format.block_rows, "block_cols": block_cols(format)}
