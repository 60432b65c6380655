"""Unpacks the 32-bit words of GPTQ, AWQ and compressed-tensors, in NumPy or on a device.

All three pack unsigned fields from the lowest bits up. A field is the signed code plus
2^(bits - 1), and so is a zero point's.
"""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.blocks import Leaf
from jaxgemm._arrays.nibbles import Layout, relaid, unpack
from jaxgemm._spec.formats import I4, I8

_AWQ_FIELDS = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # The field of each output in a word.


def signed(words: Leaf, bits: int) -> Leaf:
    """The fields of the words along the last axis."""
    if isinstance(words, np.ndarray):
        fields = np.ascontiguousarray(words).view(np.uint8)
        fields = unpack(fields, np.uint8) if bits == 4 else fields
        return (fields - np.uint8(2 ** (bits - 1))).view(I8)
    shifts = np.arange(0, 32, bits, dtype=words.dtype).reshape(*[1] * words.ndim, -1)
    fields = (words[..., None] >> shifts & (2**bits - 1)) - 2 ** (bits - 1)
    return fields.astype(I8).reshape(*words.shape[:-1], words.shape[-1] * shifts.size)


class Words(NamedTuple):
    """How a matrix of words holds the codes `[out, in]`."""

    # GPTQ's words go down the columns of `[in, out]`, and AWQ's along its rows.
    convention: Literal["gptq", "awq", "rows"]
    bits: int
    cols: int

    def part(self, words: np.ndarray, rows: slice) -> np.ndarray:
        """The words of some rows of codes, which start at a multiple of 8."""
        if self.convention == "awq":
            return words[:, rows.start // 8 : rows.stop // 8]
        return words[:, rows] if self.convention == "gptq" else words[rows]

    def codes(self, words: Leaf, order: Leaf | None = None) -> Leaf:
        if self.convention == "awq":
            fields = signed(words, 4).reshape(*words.shape, 8).transpose(1, 2, 0)
            codes = fields[:, _AWQ_FIELDS].reshape(8 * words.shape[1], words.shape[0])
        else:
            words = words.T if self.convention == "gptq" else words
            codes = (words if words.dtype == I8 else signed(words, self.bits))[:, : self.cols]
        return codes if order is None else codes.take(order, axis=1)


@functools.partial(jax.jit, static_argnums=0)
def prepared(how: Words, words: jax.Array, order: jax.Array | None) -> jax.Array:
    """The values in layout 2. It is one program, since compiling takes longer than running does."""
    codes = how.codes(jnp.asarray(words), order)
    if how.bits == 8:
        return codes
    return relaid(codes.astype(I4), how.cols, I4, Layout.PLAIN, Layout.V2)
