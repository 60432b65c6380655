"""Indexing a block-scaled array without decoding it. The result is exact, or this raises."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._blocks import Blocks, Leaf
from jaxgemm._formats import ceil_div
from jaxgemm._nibbles import RUN

_DECODE_FIRST = "Index the result of `jaxgemm.dequantize` instead."


def index_blocks(blocks: Blocks, transposed: bool, index: Any) -> tuple[Blocks, bool]:
    """Applies an index for the logical shape. Returns the blocks and their new orientation."""
    entries = _one_entry_per_axis(index, blocks.ndim)
    if entries[-1] is None or (transposed and entries[-2] is None):
        raise IndexError(f"A new axis cannot follow the blocked one. {_DECODE_FIRST}")
    if transposed:
        entries[-2:] = entries[-2:][::-1]
    *leading, cols = entries
    _check_bounds(leading, blocks.shape)
    block_cols = _block_slice(cols, blocks.shape[-1], blocks.format.block_cols)
    if block_cols is None:
        raise IndexError(
            f"The blocked axis of {blocks.format} takes only a slice that starts at a multiple of "
            f"{blocks.format.block_cols} and has step 1, not {cols!r}. {_DECODE_FIRST}"
        )
    if blocks.interleaved and _cuts_run(cols, blocks.shape[-1]):
        part, transposed = index_blocks(blocks.plain(), transposed, index)
        return part.with_layout(prepared=True), transposed

    rows = leading[-1] if leading else None
    keeps_rows = isinstance(rows, slice)
    if transposed and not keeps_rows:
        transposed = _stays_transposed(leading[:-1], rows)
    block_rows = (
        _block_slice(rows, blocks.shape[-2], blocks.format.block_rows) if keeps_rows else None
    )
    if leading and block_rows is None:
        blocks, block_rows = blocks.with_row_scales(), rows
    if not keeps_rows:
        blocks = blocks.with_row_tensor_scale()

    tensor_scale = blocks.tensor_scale
    if tensor_scale is not None:
        tensor_scale = _take(tensor_scale, leading if blocks.has_row_tensor_scale else leading[:-1])
    scale_rows = [*leading[:-1], block_rows] if leading else []
    return blocks.replace(
        values=_take(blocks.values, [*leading, cols]),
        scales=_take(blocks.scales, [*scale_rows, block_cols]),
        tensor_scale=tensor_scale,
    ), transposed


def _one_entry_per_axis(index: Any, ndim: int) -> list[Any]:
    entries = list(index) if isinstance(index, tuple) else [index]
    entries = [np.asarray(entry) if isinstance(entry, list) else entry for entry in entries]
    for entry in entries:
        is_basic = entry is None or entry is Ellipsis or isinstance(entry, slice)
        if not is_basic and not jnp.issubdtype(jnp.result_type(entry), jnp.integer):
            raise IndexError(f"A ScaledArray takes integer indices, not {entry!r}. {_DECODE_FIRST}")
    ellipses = [position for position, entry in enumerate(entries) if entry is Ellipsis]
    missing = ndim - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"Too many indices for a ScaledArray with {ndim} axes: {index!r}.")
    position = ellipses[0] if ellipses else len(entries)
    entries[position : position + 1] = [slice(None)] * missing
    return entries


def _check_bounds(entries: list[Any], shape: tuple[int, ...]) -> None:
    # JAX would clamp, and a `for` loop over the array would never end.
    for entry, size in zip((e for e in entries if e is not None), shape, strict=False):
        if isinstance(entry, int | np.integer) and not -size <= entry < size:
            raise IndexError(f"Index {entry} is out of bounds for an axis of size {size}.")


def _block_slice(entry: Any, size: int, block: int) -> slice | None:
    """The blocks that `entry` covers, if it is a slice that starts where one does."""
    if not isinstance(entry, slice):
        return None
    if entry == slice(None):  # Which needs no size, so that may be symbolic.
        return entry
    start, stop, step = entry.indices(size)
    if step == 1 and stop <= start:
        return slice(0, 0)
    if step != 1 or start % block:
        return None
    return slice(start // block, ceil_div(stop, block))


def _cuts_run(cols: slice, size: int) -> bool:
    start, stop, _ = cols.indices(size)
    return bool(start % RUN or (stop % RUN and stop != size))


def _stays_transposed(batch: list[Any], rows: Any) -> bool:
    """Picking one stored row leaves the blocked axis last; picking a list of them does not."""
    picks = [entry for entry in batch if entry is not None and not isinstance(entry, slice)]
    if np.ndim(rows) == 0 and all(np.ndim(pick) == 0 for pick in picks):
        return False
    if np.ndim(rows) == 1 and not picks:
        return True
    raise IndexError(
        "On a transposed ScaledArray, an index array cannot be combined with an index on the last "
        "axis, nor have several dimensions there. Index in two steps, or index its `.mT`."
    )


def _take(leaf: Leaf, entries: list[Any]) -> Leaf:
    if any(isinstance(entry, jax.Array) for entry in entries):
        leaf = jnp.asarray(leaf)
    return leaf[tuple(entries)]
