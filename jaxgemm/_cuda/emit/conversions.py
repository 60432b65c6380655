"""Quantize and dequantize as custom calls."""

import math
from typing import Any

import jax
import numpy as np

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.gating import Gating
from jaxgemm._arrays.resize import cropped
from jaxgemm._cuda import library
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit.call import (
    COLUMN_MAJOR,
    ROW_MAJOR,
    Buffer,
    block_cols,
    call,
    pad_to_multiples,
)
from jaxgemm._portable import quantize as portable
from jaxgemm._portable.dequantize import dequantize as portable_dequantize
from jaxgemm._spec.axes import oriented
from jaxgemm._spec.formats import E4M3, F32, FP8_ROWS, Format

# The kernels move whole vectors: see csrc/passes/quantize. Padding to a run adds no block.
_RUN_LENGTH = 16
_TRANSPOSED_ROW_MULTIPLE = 8


def quantize(
    x: jax.Array,
    *,
    gpu: Gpu,
    format: Format,
    rounding: str,
    transposed: bool,
    amax: jax.Array | None = None,
    **options: Any,
) -> Blocks:
    is_apart = transposed or options.get("row_split")  # Each row's elements.
    has_kernel = gpu.has_kernels and not format.is_integer and (format.block_cols or not is_apart)
    if x.size == 0 or not has_kernel:
        return portable.quantize(
            x, format=format, rounding=rounding, transposed=transposed, amax=amax, **options
        )
    *batch, rows, cols = oriented(x.shape, transposed)
    multiples = (_RUN_LENGTH, _TRANSPOSED_ROW_MULTIPLE) if transposed else (_RUN_LENGTH,)
    padded = pad_to_multiples(x, *multiples)
    fold = _folds(format, transposed) and (rows == 1 or not format.has_tensor_scale)
    dense = Buffer(_as_matrices(padded, fold), COLUMN_MAJOR if transposed else ROW_MAJOR)
    shape = tuple(dense.size(axis) for axis in ROW_MAJOR)

    arguments = {"dense": dense}
    results = _results(shape, format)
    if format.has_tensor_scale:
        amax = portable.finite_amax(x) if amax is None else amax
        arguments["tensor_amax"] = Buffer(_as_matrices(amax[..., None, None], fold))
        results["tensor_scale"] = arguments["tensor_amax"].like(F32)
    attributes = _blocking(format) | {"scale_rounding": rounding}
    out = call(library.QUANTIZE, arguments, results, attributes)
    blocks = _restored(out["values"], out["scales"], (*batch, rows, cols), format)
    if format.has_tensor_scale:
        return blocks.replace(tensor_scale=out["tensor_scale"].reshape(batch))
    return blocks


def quantize_both(x: jax.Array, *, gpu: Gpu, format: Format, rounding: str) -> tuple[Blocks, ...]:
    if x.size == 0 or not gpu.has_kernels:
        return portable.quantize_both(x, format=format, rounding=rounding)
    assert format.element == E4M3, "training uses no other"
    dense = _as_matrices(pad_to_multiples(x, _RUN_LENGTH, _RUN_LENGTH), fold=False)
    results = _results(dense.shape, format)
    results |= _results(oriented(dense.shape, True), format, "transposed_")
    attributes = _blocking(format) | {"scale_rounding": rounding}
    out = call(library.QUANTIZE_BOTH, {"dense": Buffer(dense)}, results, attributes)
    turned = out["transposed_values"], out["transposed_scales"], oriented(x.shape, True)
    return _restored(out["values"], out["scales"], x.shape, format), _restored(*turned, format)


def quantize_slopes(
    g: jax.Array,
    u: jax.Array,
    of_hidden: jax.Array,
    scores: jax.Array | None = None,
    *,
    gpu: Gpu,
    gating: Gating,
    rounding: str,
) -> tuple[Any, ...]:
    """With `scores`, the rows are one matrix that needs no padding along them."""
    if g.size == 0 or not gpu.has_kernels:
        return portable.quantize_slopes(g, u, of_hidden, scores, gating=gating, rounding=rounding)
    named = {"g": g, "u": u, "hidden_gradient": of_hidden}
    padded = {name: pad_to_multiples(x, _RUN_LENGTH, _RUN_LENGTH) for name, x in named.items()}
    arguments = {name: Buffer(_as_matrices(x, fold=False)) for name, x in padded.items()}
    forms = [(f"{name}_gradient_", turned) for name in "gu" for turned in (False, True)]
    turned = {name + "transposed_" * x: x for name, x in (*forms, ("hidden_", True))}
    results: dict[str, Buffer] = {}
    for name, x in turned.items():
        results |= _results(oriented(arguments["g"].array.shape, x), FP8_ROWS, name)
    if scores is not None:
        arguments["scores"] = Buffer(scores[None])
        results["score_parts"] = results["g_gradient_scales"]
    attributes = {"scale_rounding": rounding, **gating.attributes}
    out = call(library.QUANTIZE_SLOPES, arguments, results, attributes)
    quantized = tuple(
        _restored(out[f"{name}values"], out[f"{name}scales"], oriented(g.shape, x), FP8_ROWS)
        for name, x in turned.items()
    )
    return quantized if scores is None else (*quantized, out["score_parts"][0])


def _results(shape: tuple[int, ...], format: Format, prefix: str = "") -> dict[str, Buffer]:
    values = jax.ShapeDtypeStruct(shape, format.element)
    scales = jax.ShapeDtypeStruct(format.scales_shape(shape), format.scale_dtypes[0])
    return {f"{prefix}values": Buffer(values), f"{prefix}scales": Buffer(scales)}


def _restored(
    values: jax.Array, scales: jax.Array, shape: tuple[int, ...], format: Format
) -> Blocks:
    """Without the padding, and with the batch axes again."""

    def cut(matrices: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return cropped(matrices.reshape(*shape[:-2], -1, matrices.shape[-1]), shape)

    return Blocks(cut(values, shape), cut(scales, format.scales_shape(shape)), None, format)


def dequantize(blocks: Blocks, *, gpu: Gpu, dtype: np.dtype, transposed: bool) -> jax.Array:
    if math.prod(blocks.shape) == 0 or not gpu.has_kernels or blocks.format.is_integer:
        return portable_dequantize(blocks, dtype=dtype, transposed=transposed)
    blocks = (blocks if blocks.format.block_cols else blocks.with_format(FP8_ROWS)).plain()
    if blocks.ndim == 1:
        row = jax.tree.map(lambda leaf: leaf[None], blocks)
        return dequantize(row, gpu=gpu, dtype=dtype, transposed=False)[0]
    format, (*batch, rows, _) = blocks.format, blocks.shape
    row_multiple = _TRANSPOSED_ROW_MULTIPLE if transposed else 1
    leaves = {
        "values": pad_to_multiples(blocks.values, row_multiple, _RUN_LENGTH),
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


def _folds(format: Format, transposed: bool) -> bool:
    """Whether a batch can be one tall matrix, so that short members still fill the tiles."""
    return format.block_rows == 1 and not transposed


def _as_matrices(x: jax.Array, fold: bool) -> jax.Array:
    return x.reshape(1, 1, -1, x.shape[-1]) if fold else x.reshape(1, -1, *x.shape[-2:])


def _blocking(format: Format) -> dict[str, int | str]:
    return {"block_rows": format.block_rows, "block_cols": block_cols(format)}
