"""The orders that E2M1 values are kept in: packed into bytes, and interleaved for the kernels.

Interleaving permutes the bits of each whole run of 32 elements of a row, which make four 32-bit
words. Word t takes the elements 8p + 2t + h, and bit b of each goes to 16h + PLACES[p][b]. Those
places are a shift or a multiplication away from a bf16 number's: see csrc/sm90/feed_weights.cuh.
A last partial run stays in order. The result is held as int4, so that no float arithmetic, which
may turn -0 into 0, can touch its bits.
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
INTERLEAVED = np.dtype(jnp.int4)
PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (14, 10, 11, 13))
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
    """Interleaves values, or undoes that. A placeholder stays, but for its dtype."""
    dtype = INTERLEAVED if to_interleaved else E2M1
    if isinstance(values, jax.ShapeDtypeStruct):
        return values.update(dtype=dtype)
    if not isinstance(values, np.ndarray | jax.Array):
        return values
    if jax.export.is_symbolic_dim(values.shape[-1]):
        raise ValueError(
            f"Prepared FP4 needs a blocked axis of known size, but the stored shape is "
            f"{values.shape}. Fix that size, or leave the array unprepared."
        )
    if values.size == 0:
        return (np if isinstance(values, np.ndarray) else jnp).zeros_like(values, dtype)
    if isinstance(values, np.ndarray):
        cols = values.shape[-1]
        return unpack(_reorder_bytes(pack(values), cols, to_interleaved))[..., :cols].view(dtype)
    on_device = functools.partial(_reorder_on_device, to_interleaved=to_interleaved)
    return rearranged(on_device, values, explicit_spec(values))


@functools.partial(jax.jit, static_argnames="to_interleaved")
def _reorder_on_device(values: jax.Array, to_interleaved: bool) -> jax.Array:
    *leading, cols = values.shape
    if cols % 2:
        values = jnp.pad(values, [(0, 0)] * len(leading) + [(0, 1)])
    packed = lax.bitcast_convert_type(values.reshape(*leading, -1, 2), jnp.uint8)
    dtype = INTERLEAVED if to_interleaved else E2M1
    pairs = lax.bitcast_convert_type(_reorder_bytes(packed, cols, to_interleaved), dtype)
    return pairs.reshape(values.shape)[..., :cols]


def _reorder_bytes(packed: Any, cols: int, to_interleaved: bool) -> Any:
    xp = np if isinstance(packed, np.ndarray) else jnp
    leading, runs = packed.shape[:-1], cols // RUN
    whole, rest = packed[..., : runs * RUN // 2], packed[..., runs * RUN // 2 :]
    # The bytes of a plain run are [p, t], and those of an interleaved one [t, byte of the word].
    source = whole.reshape(*leading, runs, 4, 4)
    source = source.swapaxes(-1, -2) if to_interleaved else source
    tables = xp.asarray(_tables(to_interleaved))
    words = functools.reduce(xp.bitwise_or, (tables[i][source[..., i]] for i in range(4)))
    moved = xp.stack(
        [(words >> 8 * i).astype(np.uint8) for i in range(4)], axis=-1 if to_interleaved else -2
    )
    moved = moved.reshape(whole.shape)
    return xp.concatenate([moved, rest], axis=-1) if rest.size else moved


@functools.cache
def _tables(to_interleaved: bool) -> np.ndarray:
    """For each byte of a word and each value that it may have, the bits that it gives."""
    places = np.array([16 * h + place for bits in PLACES for h in range(2) for place in bits])
    targets = (places if to_interleaved else np.argsort(places)).reshape(4, 1, 8)
    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    return (bits << targets).sum(-1).astype(np.uint32)
