"""Bounds the loss's memory with chunks of tokens and, if need be, slabs of the vocabulary.

Chunks cost little. Slabs cost a fourth product, since the gradients need the totals of all slabs,
unless a backward pass computes the logits again anyway.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._arrays.node import Tree
from jaxgemm._program.op import Run, repeated
from jaxgemm._spec.formats import F32, ceil_div

BLOCK = 128  # Pieces are whole blocks of FP8, and whole tiles of a kernel.
# The rest of 2 GiB is for the arrays that have a few numbers for each token.
BUDGET = 2**31 - 2**26
# Cutting any finer would cost much time, above all in a GPU's launches, and save little.
LEAST_BUDGET, LEAST_GPU_BUDGET = 2**24, 2**26
# Each addition to a bf16 sum rounds it. So many leave a gradient within 0.3% and within 0.5%.
_FEW_ROUNDINGS, _MOST_ROUNDINGS = 4, 16
_USUAL_CHUNK = 2048  # This serves where an export leaves the head's size open.

Index = jax.Array | int


class Pieces(NamedTuple):
    chunk: int
    slab: int
    # The slabs' parts of x's gradient, and the chunks' parts of the weight's, add up in these.
    x_sum_dtype: np.dtype
    w_sum_dtype: np.dtype
    w_dtype: np.dtype | None


class Sizes(NamedTuple):
    tokens: int
    features: int
    vocabulary: int
    budget: float
    # These are the bytes of temporary memory for a logit, for a feature of a token, and for an
    # element of the weight, in its copies and other forms.
    of_logit: float
    of_feature: int
    copies: int
    x_dtype: np.dtype  # These two are the gradients'.
    w_dtype: np.dtype | None
    has_totals: bool

    def longest_chunk(self, slab: int, held: int) -> int:
        """How many tokens fit, if each element of the slab takes `held` bytes."""
        if any(map(jax.export.is_symbolic_dim, (self.features, slab))):
            return _USUAL_CHUNK
        free = self.budget - held * self.features * slab
        return int(free // (self.of_logit * slab + self.of_feature * self.features))

    def has_room(self, held: int, most_chunks: int | None = None) -> bool:
        """Whether chunks alone keep to the budget."""
        room = self.longest_chunk(self.vocabulary, held)
        if jax.export.is_symbolic_dim(self.tokens):
            return room >= BLOCK and most_chunks is None
        is_few = most_chunks is None or self.tokens <= most_chunks * _even_length(self.tokens, room)
        return room >= min(self.tokens, BLOCK) and is_few

    def in_chunks(self, slab: int, held: int = 0, w_sum_dtype: np.dtype = F32) -> Pieces:
        chunk = _even_length(self.tokens, self.longest_chunk(slab, held))
        return Pieces(chunk, slab, self.x_dtype, w_sum_dtype, self.w_dtype)

    def pieces(self) -> Pieces:
        """The quickest cut that keeps to the budget."""
        tokens, features, vocabulary, budget, of_logit, _, copies, _, own, _ = self
        if any(map(jax.export.is_symbolic_dim, (features, vocabulary))):
            return self.in_chunks(vocabulary)
        # A sum in the gradient's own dtype is the gradient, and takes no temporary memory.
        narrow = own if own is not None and own.itemsize == 2 else None
        with_sum = copies + 4 * (own is not None and own != F32)
        if narrow is not None and self.has_room(copies, _FEW_ROUNDINGS):
            return self.in_chunks(vocabulary, copies, narrow)
        # A slab is a copy, and so is its gradient.
        held = copies + 4 + 4 * (own is not None)
        has_many_sums = own is not None and not self.has_room(with_sum, most_chunks=2)
        if self.has_totals and has_many_sums and (slabs := self._with_all_tokens(held)):
            return slabs
        if self.has_room(with_sum) and 3 * with_sum * features * vocabulary <= 2 * budget:
            return self.in_chunks(vocabulary, with_sum)
        if narrow is not None and self.has_room(copies, _MOST_ROUNDINGS):
            return self.in_chunks(vocabulary, copies, narrow)
        # Where x's gradient does not fit in float32, the tokens are many and the slabs are few.
        sizes = self
        if not jax.export.is_symbolic_dim(tokens) and 4 * tokens * features <= budget / 4:
            sizes = self._replace(budget=budget - 4 * tokens * features, x_dtype=F32)
        # Those copies may take half of the budget.
        widest = sizes.budget / 2 / max(held * features, of_logit * BLOCK)
        return sizes.in_chunks(_even_length(vocabulary, int(widest)), held)

    def _with_all_tokens(self, held: int) -> Pieces | None:
        """Each chunk reads the weight's gradient back, but each slab only the smaller one of x."""
        tokens, features = self.tokens, self.features
        if jax.export.is_symbolic_dim(tokens):
            return None
        free = self.budget - (self.of_feature + 4) * features * tokens
        widest = int(free // (self.of_logit * tokens + held * features))
        if tokens >= self.vocabulary or widest < 8 * BLOCK:
            return None
        return Pieces(tokens, _even_length(self.vocabulary, widest), F32, F32, self.w_dtype)


def _even_length(size: int, longest: int) -> int:
    """The length of the fewest pieces that are whole blocks, and about equal."""
    if jax.export.is_symbolic_dim(size):
        return jax.core.min_dim(size, max(longest // BLOCK, 1) * BLOCK)
    if size <= max(longest, BLOCK):
        return size
    count = ceil_div(size, max(longest // BLOCK, 1) * BLOCK)
    return ceil_div(size, count * BLOCK) * BLOCK


def in_pieces(
    run: Run,
    size: int,
    length: int,
    body: Callable[[Run, Index, int, Tree | None], Tree],
    carry: Tree | None = None,
) -> Tree:
    """Folds `body(run, start, length, carry)` over the pieces of an axis.

    The last piece, which may be shorter, comes first, so that no sum has to start as zeros.
    """
    if jax.core.min_dim(size, length) == size:
        return body(run, 0, size, carry)
    count = (size - 1) // length
    carry = body(run, count * length, (size - 1) % length + 1, carry)
    each = repeated(run, 1 if jax.export.is_symbolic_dim(count) else count)

    def step(i: jax.Array, so_far: Tree) -> Tree:
        # XLA unrolls a loop of one step, and could then hold two pieces at once.
        start, so_far = lax.optimization_barrier((i * length, so_far))
        return body(each, start, length, so_far)

    return lax.fori_loop(0, count, step, carry)


def taken(whole: jax.Array, start: Index, length: int, axis: int = 0) -> jax.Array:
    """A piece of an array, as a copy."""
    if isinstance(start, jax.Array):
        # A CPU slices bf16 in float32, and would convert all of the array ahead of the loop.
        whole, start = lax.optimization_barrier((whole, start))
    # A GPU would pass a kernel the slice in place, where it need not be aligned.
    return lax.optimization_barrier(lax.dynamic_slice_in_dim(whole, start, length, axis))


def placed(whole: Tree | None, parts: Tree, start: Index, size: int, axis: int = 0) -> Tree:
    """Writes each part into its array, which has that size along `axis`, or into a new one."""

    def empty(part: jax.Array) -> jax.Array:
        return jnp.zeros((*part.shape[:axis], size, *part.shape[axis + 1 :]), part.dtype)

    def put(array: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(array, part.astype(array.dtype), start, axis)

    return jax.tree.map(put, jax.tree.map(empty, parts) if whole is None else whole, parts)
