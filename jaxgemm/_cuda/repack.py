"""Operands that a product's own call pads or decodes first: see csrc/repack/repack.h."""

import math
from collections.abc import Iterable, Mapping

import jax

from jaxgemm._blocks import Blocks, Operand
from jaxgemm._cuda.call import Buffer, call
from jaxgemm._cuda.notes import note
from jaxgemm._formats import BF16, ceil_div
from jaxgemm._nibbles import RUN

UNIT_BYTES = 16  # What TMA and vector loads need a line to be a multiple of.
_CACHE_LINE_BYTES = 128


def is_aligned(length: int, dtype: jax.typing.DTypeLike) -> bool:
    return length * jax.dtypes.itemsize_bits(dtype) % (8 * UNIT_BYTES) == 0


def can_repack(shape: tuple[int, ...]) -> bool:
    return all(isinstance(size, int) for size in shape) and math.prod(shape[:-1]) < 2**31


def padded_size(size: int, tight: bool = False) -> int:
    """Of a line, in bytes. Unless `tight`, a long one fills whole cache lines."""
    multiple = UNIT_BYTES
    while not tight and 2 * multiple <= min(_CACHE_LINE_BYTES, size // 4):
        multiple *= 2
    return ceil_div(size, multiple) * multiple


def workspace(source: Operand, shape: tuple[int, ...], layout: str, tight: bool) -> Buffer:
    """For `source`, which has the lines of `shape`."""
    dtype = BF16 if isinstance(source, Blocks) else source.dtype
    bits = jax.dtypes.itemsize_bits(dtype)
    padded = (*shape[:-1], padded_size(ceil_div(shape[-1] * bits, 8), tight) * 8 // bits)
    if isinstance(source, Blocks):
        if source.interleaved and shape[-1] % RUN:
            note("copy: a prepared operand goes back to its plain order")
            source = source.plain()
    else:
        note(f"padding: {dtype} {list(shape)} is copied to {list(padded)}")
    return Buffer(jax.ShapeDtypeStruct(padded, dtype), layout, source)


def bytes_moved(buffers: Iterable[Buffer]) -> float:
    arrays = jax.tree.leaves([(x.array, x.source) for x in buffers if x.source is not None])
    return sum(x.size * jax.dtypes.itemsize_bits(x.dtype) / 8 for x in arrays)


def call_repacking(
    target: str,
    arguments: Mapping[str, Buffer],
    results: Mapping[str, Buffer],
    attributes: Mapping[str, int | str],
) -> dict[str, jax.Array]:
    """`call`, where an argument with a source is a result that the call makes from that."""
    inputs, outputs, attributes = {}, dict(results), dict(attributes)
    for name, buffer in arguments.items():
        if (source := buffer.source) is None:
            inputs[name] = buffer
            continue
        outputs[f"{name}_repacked"] = buffer
        if isinstance(source, Blocks):
            inputs[f"{name}_source_scales"] = _as_matrices(source.scales)
            attributes |= {
                f"{name}_source_block_rows": source.format.block_rows,
                f"{name}_source_block_cols": source.format.block_cols,
                f"{name}_source_interleaved": int(source.interleaved),
            }
            source = source.values
        inputs[f"{name}_source"] = _as_matrices(source)
    return call(target, inputs, outputs, attributes)


def _as_matrices(x: jax.Array) -> Buffer:
    return Buffer(x.reshape(1, -1, *(1, *x.shape)[-2:]))
