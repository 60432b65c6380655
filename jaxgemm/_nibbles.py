"""The orders that E2M1 values are kept in: packed into bytes, and interleaved for the kernels.

Within each whole run of 32 elements of a row, interleaved position 8t + 4h + p holds element
8p + 2t + h (t and p in 0..3, h in 0..1). A last partial run stays in order.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._formats import E2M1
from jaxgemm._meshes import explicit_spec, rearranged

RUN = 32
LAYOUT_VERSION = 1  # Of a prepared array. Checkpoints record it, so a new order needs a new one.


def pack(values: np.ndarray) -> np.ndarray:
    """Two values to a byte along the last axis, low nibble first. An odd row ends in a zero."""
    codes = values.view(np.uint8)
    packed = codes[..., 0::2] & 0xF
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed


def unpack(packed: np.ndarray) -> np.ndarray:
    """Undoes `pack`. NumPy has no packed type, so the result takes a byte a value."""
    codes = np.empty((*packed.shape[:-1], 2 * packed.shape[-1]), np.uint8)
    np.bitwise_and(packed.view(np.uint8), 0xF, out=codes[..., 0::2])
    np.right_shift(packed.view(np.uint8), 4, out=codes[..., 1::2])
    return codes.view(E2M1)


def reorder(values: Any, *, to_interleaved: bool) -> Any:
    """Interleaves values, or undoes that. A placeholder, such as a ShapeDtypeStruct, stays."""
    if not isinstance(values, np.ndarray | jax.Array):
        return values
    if jax.export.is_symbolic_dim(values.shape[-1]):
        raise ValueError(
            f"Prepared FP4 needs a blocked axis of known size, but the stored shape is "
            f"{values.shape}. Fix that size, or leave the array unprepared."
        )
    if values.shape[-1] < RUN or values.size == 0:
        return values
    if isinstance(values, np.ndarray):
        cols = values.shape[-1]
        return unpack(_reorder_bytes(pack(values), cols, to_interleaved))[..., :cols]
    on_device = functools.partial(_reorder_on_device, to_interleaved=to_interleaved)
    return rearranged(on_device, values, explicit_spec(values))


@functools.partial(jax.jit, static_argnames="to_interleaved")
def _reorder_on_device(values: jax.Array, to_interleaved: bool) -> jax.Array:
    *leading, cols = values.shape
    if cols % 2:
        values = jnp.pad(values, [(0, 0)] * len(leading) + [(0, 1)])
    packed = lax.bitcast_convert_type(values.reshape(*leading, -1, 2), jnp.uint8)
    pairs = lax.bitcast_convert_type(_reorder_bytes(packed, cols, to_interleaved), E2M1)
    return pairs.reshape(values.shape)[..., :cols]


def _reorder_bytes(packed: Any, cols: int, to_interleaved: bool) -> Any:
    xp = np if isinstance(packed, np.ndarray) else jnp
    leading, runs = packed.shape[:-1], cols // RUN
    whole, rest = packed[..., : runs * RUN // 2], packed[..., runs * RUN // 2 :]
    # With p = 2a + b: a plain byte is [a, b, t] and holds both h; an interleaved one is [t, h, a]
    # and holds both b.
    source = whole.reshape(*leading, runs, *((2, 2, 4) if to_interleaved else (4, 2, 2)))
    low, high = _swap_nibbles(source[..., 0, :], source[..., 1, :])
    moved = xp.stack([low.swapaxes(-1, -2), high.swapaxes(-1, -2)], axis=-2).reshape(whole.shape)
    return xp.concatenate([moved, rest], axis=-1) if rest.size else moved


def _swap_nibbles(first: Any, second: Any) -> tuple[Any, Any]:
    """The bytes of both low nibbles, and of both high ones."""
    return (first & 0x0F) | (second << 4), (first >> 4) | (second & 0xF0)
