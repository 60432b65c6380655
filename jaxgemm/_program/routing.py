"""The passes of a layer of experts, which sort tokens' choices and move rows to and fro."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._arrays.blocks import Operand
from jaxgemm._arrays.node import Node, static, typed
from jaxgemm._portable.grouped import group_ends
from jaxgemm._program.conversions import Quantize
from jaxgemm._program.op import Op, Run
from jaxgemm._spec.formats import F32, FP8_ROWS, I32


class Order(NamedTuple):
    """There is a row for each choice of a token, sorted by expert. Other rows are padding."""

    sizes: jax.Array  # The rows in each expert's group, with the padding.
    rows: jax.Array  # `[tokens, k]`: the row of each choice, or -1 if it names no expert.
    tokens: jax.Array  # The token in each row, or -1.
    scores: jax.Array  # The score of each row, or 0.


class Gathered(Node):
    """An operand that stands for `take(source, tokens)[None]`. A kernel picks the rows itself."""

    source: Any  # An Operand. Its only blocks are those of `fp8_1x128`.
    tokens: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, *self.tokens.shape, self.source.shape[-1]

    @property
    def types(self) -> Operand:
        """Those of the operand that it stands for."""
        return jax.tree.map(lambda x: typed((*self.shape[:2], x.shape[-1]), x.dtype), self.source)


class Spread(Op[Operand]):
    """Copies `x[tokens, d]` to its sorted rows, `[1, rows, d]`. A `rounding` quantizes them."""

    title = "spread"

    x: jax.Array
    tokens: jax.Array
    rows: jax.Array | None = None  # With them, a kernel reads each token once.
    rounding: str | None = static(default=None)
    transposed: bool = static(default=False)  # Only quantized rows may be.

    def _quantize(self, rows: jax.Array) -> Quantize:
        assert self.rounding
        return Quantize(rows, FP8_ROWS, self.rounding, (int(self.transposed),))

    @property
    def outputs(self) -> Operand:
        rows = typed(Gathered(self.x, self.tokens).shape, self.x.dtype)
        return self._quantize(rows).outputs[0] if self.rounding else rows

    def expand(self, run: Run) -> Operand:
        if not self.rounding:
            return take(self.x, self.tokens)[None]
        rows = run(Spread(self.x, self.tokens))
        assert isinstance(rows, jax.Array)
        return run(self._quantize(rows))[0]


class Sort(Op[tuple[Order, Operand | None]]):
    """Sorts the choices `experts[tokens, k]`. If there is an `x`, it also spreads that."""

    title = "sort"

    experts: jax.Array
    scores: jax.Array
    count: int = static()  # How many experts there are.
    multiple: int = static()  # Each group is padded to a multiple of this.
    x: jax.Array | None = None
    rounding: str | None = static(default=None)

    @property
    def outputs(self) -> tuple[Order, Operand | None]:
        rows = (_padded_rows(self.experts.size, self.count, self.multiple),)
        integers = (typed(shape, I32) for shape in ((self.count,), self.experts.shape, rows))
        order = Order._make((*integers, typed(rows, F32)))
        return order, None if self.x is None else self._spread(self.x, order).outputs

    def _spread(self, x: jax.Array, order: Order) -> Spread:
        return Spread(x, order.tokens, order.rows, self.rounding)

    def expand(self, run: Run) -> tuple[Order, Operand | None]:
        if self.x is not None:
            order, _ = run(self.replace(x=None))
            return order, run(self._spread(self.x, order))
        experts, count, length = self.experts, self.count, self.outputs[0].tokens.size
        keys = jnp.where((experts >= 0) & (experts < count), experts, count).ravel()
        positions = jnp.arange(keys.size, dtype=I32)
        ordered, choices = lax.sort((keys, positions), num_keys=1)
        sizes = jnp.zeros(count, I32).at[keys].add(1, mode="drop")
        padding = -sizes % self.multiple
        placed = positions + take(jnp.cumsum(padding) - padding, ordered)
        is_chosen = ordered < count
        rows = jnp.zeros_like(choices).at[choices].set(jnp.where(is_chosen, placed, -1))
        placed = jnp.where(is_chosen, placed, length)
        of_rows = jnp.full(length, -1, I32).at[placed].set(choices, mode="drop")
        tokens, scores = of_rows // experts.shape[1], take(self.scores.ravel().astype(F32), of_rows)
        return Order(sizes + padding, rows.reshape(experts.shape), tokens, scores), None


class Combine(Op[jax.Array]):
    """Sums each token's rows of `y`, each with its expert's bias, and times its score."""

    title = "combine"

    y: jax.Array
    rows: jax.Array
    scores: jax.Array | None = None
    experts: jax.Array | None = None
    biases: jax.Array | None = None

    @property
    def outputs(self) -> jax.Array:
        return typed((self.rows.shape[0], self.y.shape[1]), self.y.dtype)

    def expand(self, run: Run) -> jax.Array:
        terms = take(self.y, self.rows).astype(F32)
        if self.biases is not None and self.experts is not None:
            terms += take(self.biases, self.experts).astype(F32)
        if self.scores is not None:
            terms *= jnp.where(self.rows < 0, 0, self.scores.astype(F32))[..., None]
        return terms.sum(1).astype(self.y.dtype)


def padded_groups(sizes: jax.Array, rows: int, multiple: int) -> tuple[jax.Array, jax.Array]:
    """The `sizes` and `tokens` of an Order, for rows that are in their groups already."""
    length, ends = _padded_rows(rows, sizes.size, multiple), group_ends(sizes, rows)
    padding = -jnp.diff(ends, prepend=0) % multiple
    sizes = jnp.diff(ends, prepend=0) + padding
    groups = groups_of_rows(sizes, length)
    tokens = jnp.arange(length, dtype=I32) - take(jnp.cumsum(padding) - padding, groups)
    return sizes, jnp.where(tokens < take(ends, groups), tokens, -1)


def _padded_rows(rows: int, groups: int, multiple: int) -> int:
    return (rows + min(groups, rows) * (multiple - 1)) // multiple * multiple


def take(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Gives zeros for any index outside `x`."""
    return x.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def groups_of_rows(sizes: jax.Array, length: int) -> jax.Array:
    """A row past the last group gets the number of groups."""
    return jnp.zeros(length, I32).at[jnp.cumsum(sizes)].add(1, mode="drop").cumsum()
