"""Runs the loss's products over every chunk of tokens and slab of the vocabulary."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._arrays.node import Tree
from jaxgemm._arrays.resize import cropped
from jaxgemm._program.loss import fused, plain
from jaxgemm._program.loss.gradients import Gradients
from jaxgemm._program.loss.head import Head, Method, Slab, Softmax, Tokens
from jaxgemm._program.loss.pieces import Index, Pieces, in_pieces, placed, taken
from jaxgemm._program.op import Run
from jaxgemm._program.softmax import Totals
from jaxgemm._spec.axes import K, N
from jaxgemm._spec.formats import F32


class Found(NamedTuple):
    totals: Totals | None = None
    softmax: tuple[Softmax, ...] = ()  # It has the portions that are to be saved.
    gradients: Gradients = Gradients()  # The weight's has the weight's own order of axes.


class Portion(NamedTuple):
    """Some consecutive tokens, whose softmax is to be saved, or was saved, or neither."""

    first: int
    length: int
    saves: bool = False
    saved: Softmax | None = None


class Sweep(NamedTuple):
    head: Head
    tokens: Tokens  # They are the rows of matrices.
    method: Method
    pieces: Pieces
    wanted: tuple[str, ...]
    portions: tuple[Portion, ...]  # Together they have all the tokens.

    @property
    def _needs_dx(self) -> bool:
        return "x" in self.wanted or "factor" in self.wanted

    def over_slabs(self, run: Run) -> Found:
        size, width, tokens = self.head.size, self.pieces.slab, self.tokens
        if width == size:
            return self._over_chunks(run, 0, size)
        # The gradients need the totals of the whole vocabulary, so those take a pass of their own.
        totals = tokens.totals or in_pieces(run, size, width, self._replace(wanted=())._add_totals)
        if not self.wanted:
            return Found(totals)
        of_gradients = self._replace(tokens=tokens._replace(totals=totals))
        return Found(totals, (), in_pieces(run, size, width, of_gradients._add_gradients))

    def _add_totals(self, run: Run, start: Index, width: int, so_far: Totals | None) -> Totals:
        totals = self._over_chunks(run, start, width).totals
        assert totals
        return totals if so_far is None else so_far.joined(totals)

    def _add_gradients(
        self, run: Run, start: Index, width: int, so_far: Gradients | None
    ) -> Gradients:
        head, (dx, dw, dbias, dfactor) = self.head, so_far or Gradients()
        new = self._over_chunks(run, start, width, dx).gradients
        columns = jax.tree.map(lambda x: x.astype(self.pieces.w_dtype), new.w)
        dw = placed(dw, columns, start, head.size, head.labels.index(N))
        dbias = placed(dbias, new.bias, start, head.size)
        return Gradients(new.x, dw, dbias, _added(dfactor, new.factor))

    def _over_chunks(
        self, run: Run, first: Index, width: int, dx_so_far: jax.Array | None = None
    ) -> Found:
        """One slab's part. Its part of the gradient of x is added to `dx_so_far`."""
        head, axes, features = self.head, self.method.vocabulary_axes, self.tokens.x.shape[1]
        start = first + (lax.axis_index(axes) * head.size if axes else 0)
        uses = not all(portion.saved for portion in self.portions), self._needs_dx
        slab = Slab.of(run, self.method, head.columns(first, width), start, *uses)
        found, softmax, own = Found(gradients=Gradients(x=dx_so_far)), list[Softmax](), self
        for portion in self.portions:
            if portion.first:  # It may then use the memory of the portion before it.
                found, tokens, saved = lax.optimization_barrier((found, own.tokens, portion.saved))
                own, portion = own._replace(tokens=tokens), portion._replace(saved=saved)
            add_chunk = functools.partial(own._add_chunk, slab, portion, dx_so_far is not None)
            chunk = portion.length if portion.saved else self.pieces.chunk
            found = in_pieces(run, portion.length, chunk, add_chunk, found)
            softmax += found.softmax
            found = found._replace(softmax=())
        totals, _, (dx, dw, dbias, dfactor) = found
        sizes = {N: width, K: features}
        dw = None if dw is None else cropped(dw, [sizes[label] for label in head.labels])
        dbias = None if dbias is None else cropped(dbias, [width])
        gradients = Gradients(dx, dw, dbias, dfactor)
        return Found(totals or self.tokens.totals, tuple(softmax), gradients)

    def _add_chunk(
        self,
        slab: Slab,
        portion: Portion,
        adds_to_dx: bool,
        run: Run,
        offset: Index,
        length: int,
        so_far: Found | None,
    ) -> Found:
        count, own, slab = self.tokens.x.shape[0], self.tokens, slab._replace(run=run)
        route, axes = fused if self.method.is_fused else plain, self.method.vocabulary_axes
        start = portion.first + offset
        own = own if length == count else jax.tree.map(lambda x: taken(x, start, length), own)
        softmax, totals = portion.saved, own.totals
        if not softmax:
            softmax, totals = route.softmax(slab, own, bool(self.wanted) or portion.saves)
        assert so_far
        found = Found(None if own.totals else placed(so_far.totals, totals, start, count))
        if softmax and portion.saves:
            saved = placed(so_far.softmax or None, (softmax,), offset, portion.length)
            found = found._replace(softmax=saved)
        if not self.wanted:
            return found

        assert own.weights is not None
        weights = jnp.where(own.labels >= 0, own.weights, 0)
        own, factor = own._replace(softmax=softmax, totals=totals), self.head.factor
        dw_labels = self.head.labels if {"w", "bias"} & {*self.wanted} else None
        of_logits = route.logit_gradients(slab, own, weights, dw_labels)
        dx, dw, dbias, dfactor = so_far.gradients
        if "w" in self.wanted:
            dw = of_logits.of_weight(own.x, self.head.labels, self.pieces.w_sum_dtype, dw)
            if portion.saved and not self.method.quantizes:
                # That product reads a copy of x, which can now lie where x's gradient will.
                dw, matrix = lax.optimization_barrier((dw, of_logits.matrix))
                of_logits = of_logits._replace(matrix=matrix)
        if self._needs_dx:
            part = of_logits.of_products(self.pieces.x_sum_dtype if factor is None else F32)
        if "factor" in self.wanted:
            dfactor = _added(dfactor, summed((part * own.x.astype(F32)).sum(), axes))
        if "x" in self.wanted:
            part = part if factor is None else part * factor
            part = summed(part.astype(self.pieces.x_sum_dtype), axes)
            if dx is not None and adds_to_dx:
                part = _plus_rows(part, dx, start)
            dx = placed(dx, part, start, count)
        if "bias" in self.wanted:
            dbias = _added(dbias, of_logits.of_bias())
        return found._replace(gradients=Gradients(dx, dw, dbias, dfactor))


def summed(tree: Tree, axes: tuple[str, ...]) -> Tree:
    """The sum over those mesh axes. Inside `shard_map`, JAX refuses one over none."""
    return lax.psum(tree, axes) if axes else tree


def _plus_rows(part: jax.Array, whole: jax.Array, start: Index) -> jax.Array:
    """Adds the rows of `whole` that the result is about to replace."""

    def add() -> jax.Array:
        return part + lax.dynamic_slice_in_dim(whole, start, part.shape[0])

    if part.shape == whole.shape:
        return part + whole
    # The branch is always taken. Without it the CPU compiler of jax 0.10 fuses this read into that
    # write, which then needs a copy of the whole array.
    return lax.cond(lax.optimization_barrier(start) >= 0, add, lambda: part)


def _added(so_far: jax.Array | None, part: jax.Array | None) -> jax.Array | None:
    return part if so_far is None or part is None else so_far + part
