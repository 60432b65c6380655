"""A gated layer of experts: one program for its forward pass, and one for its backward pass."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.node import static, typed, types_of
from jaxgemm._program.conversions import TRANSPOSED
from jaxgemm._program.gated import OUT, Gated, Rows
from jaxgemm._program.op import Op, Outputs, Run
from jaxgemm._program.product import Weight
from jaxgemm._program.recipe import Recipe
from jaxgemm._program.routing import Combine, Gathered, Order, Sort, Spread, take
from jaxgemm._program.steps.gate_gradient import GateGradient
from jaxgemm._spec.axes import B, G, K, Labels, M, N
from jaxgemm._spec.formats import BF16, F32, FP8_ROWS

_LEAST_WIDTH = 8  # An operand this wide needs no padding.


class _Experts(Op[Outputs]):
    layer: Gated  # Its weights and biases have a leading axis G of experts.
    x: jax.Array
    experts: jax.Array
    gathers: bool = static()  # Whether the products pick their rows, instead of reading a copy.

    @property
    def variants(self) -> Sequence[Self]:
        """The kernels that gather take dense weights, or those of a recipe."""
        recipe, weights = self.layer.recipe, [w.values for w in self.layer.weights]
        formats = {w.format if isinstance(w, Blocks) else None for w in weights}
        has_kernels = formats == {recipe and recipe.weights}
        return [self.replace(gathers=x) for x in (False, True)] if has_kernels else [self]

    def _rows(self, run: Run, x: jax.Array, order: Order, recipe: Recipe | None) -> Rows:
        if self.gathers:
            return Gathered(run(recipe.rows(x))[0] if recipe else x, order.tokens)
        return run(Spread(x, order.tokens, order.rows, recipe and recipe.rounding))

    def untransposed(self, operand: object, order: Labels) -> Self | None:
        weights = self.layer.weights
        if order != (0, 2, 1) or not any(operand is w.values for w in weights):
            return None
        weights = tuple(w.untransposed(operand, order) for w in weights)
        return self.replace(layer=self.layer.replace(weights=weights))

    @property
    def _biases(self) -> list[jax.Array | None]:
        return [w.epilogue.bias for w in self.layer.weights]

    def _shape(self, *labels: int) -> tuple[int, ...]:
        sizes: dict[int, int] = {}
        for w in self.layer.weights:
            sizes.update(zip(w.labels, w.values.shape, strict=True))
        return tuple(sizes[label] for label in labels)

    def _in_groups(self, order: Order) -> Gated:
        """The layer over the sorted rows. The last bias is left to `Combine`."""

        def batched(w: Weight, bias: jax.Array | None) -> Weight:
            epilogue = Epilogue(bias=None if bias is None else bias[None, :, None])
            return Weight(jax.tree.map(lambda leaf: leaf[None], w.values), (B, *w.labels), epilogue)

        weights = tuple(map(batched, self.layer.weights, (*self._biases[:2], None)))
        return self.layer.replace(weights=weights, tokens=(B, M), group_sizes=order.sizes[None])


class Experts(_Experts):
    """Gives the result and, if it `saves` them, the Order and the sorted g and u."""

    title = "moe"

    scores: jax.Array
    saves: bool = static()

    @property
    def _sort(self) -> Sort:
        # The weights' gradients sum along the rows, so in FP8 each group must start on a block.
        pads, (count,) = self.saves and self.layer.sums_tokens_in_fp8, self._shape(G)
        multiple = FP8_ROWS.block_length(1) if pads else 1
        x = None if self.gathers else self.x
        return Sort(self.experts, self.scores, count, multiple, x, self.layer.rounding)

    @property
    def outputs(self) -> Outputs:
        out, (order, _) = typed((self.x.shape[0], *self._shape(OUT)), BF16), self._sort.outputs
        hidden = typed((1, order.tokens.size, *self._shape(N)), BF16)
        return (out, order, hidden, hidden) if self.saves else (out,)

    def expand(self, run: Run) -> Outputs:
        order, copy = run(self._sort)
        rows = self._rows(run, self.x, order, self.layer.recipe) if copy is None else copy
        y, *saved = self._in_groups(order).forward(run, rows, self.saves)
        out = run(Combine(y[0], order.rows, self.scores, self.experts, self._biases[2]))
        return (out, order, *saved) if self.saves else (out,)


class ExpertsBackward(_Experts):
    """Gives the gradients of the weights, each `[E, in, out]`, the biases, `x` and the scores."""

    title = "moe's backward pass"

    order: Order
    g: jax.Array
    u: jax.Array
    dy: jax.Array

    @property
    def outputs(self) -> Outputs:
        weights = [typed(self._shape(G, *x), BF16) for x in ((K, N), (K, N), (N, OUT))]
        return weights, *types_of((self._biases, self.x)), typed(self.experts.shape, F32)

    def expand(self, run: Run) -> Outputs:
        order, recipe, layer = self.order, self.layer.recipe, self._in_groups(self.order)

        def columns(x: jax.Array) -> Rows:
            if not layer.sums_tokens_in_fp8:
                return self._rows(run, x, order, None)
            return run(Spread(x, order.tokens, order.rows, layer.rounding, transposed=True))

        def summed(factors: jax.Array | int, cotangent: Rows) -> jax.Array:
            """Sums each group's rows with a product, which does that in a fixed order."""
            wide = jnp.full((1, order.tokens.size, _LEAST_WIDTH), factors, BF16)
            quantize = (
                recipe.rows(wide, TRANSPOSED) if recipe and layer.sums_tokens_in_fp8 else None
            )
            left = run(quantize)[0] if quantize else wide
            return layer.weight_gradient(run, left, cotangent)[0, :, 0]

        dy_rows, scores = self._rows(run, self.dy, order, recipe), order.scores[None, :, None]
        step = GateGradient(self.g, self.u, scores, layer.gating)
        dx, of_weights, cotangents, _, of_rows = layer.backward(
            run, step, dy_rows, lambda name: columns(getattr(self, name))
        )
        factors: list[jax.Array | int] = [1, 1, scores]
        of_biases = [
            None if bias is None else summed(factor, cotangent)
            for bias, factor, cotangent in zip(self._biases, factors, cotangents, strict=True)
        ]
        assert of_rows is not None
        of_scores = take(of_rows[0, :, 0], order.rows)
        if (bias := self._biases[2]) is not None:
            through_bias = (take(bias, self.experts) * self.dy[:, None].astype(F32)).sum(-1)
            of_scores += jnp.where(order.rows < 0, 0, through_bias)
        return [dw[0] for dw in of_weights], of_biases, run(Combine(dx[0], order.rows)), of_scores
