"""A layer in bf16 or block FP8, as products and passes. `mlp` and `moe` both run these."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.node import Node, static
from jaxgemm._program.conversions import BOTH, TRANSPOSED
from jaxgemm._program.gating import Gating
from jaxgemm._program.op import Outputs, Run
from jaxgemm._program.product import Chain, Product, Weight
from jaxgemm._program.recipe import Recipe
from jaxgemm._program.routing import Gathered
from jaxgemm._program.steps.add import Add
from jaxgemm._program.steps.gate import Gate
from jaxgemm._program.steps.gate_gradient import (
    GateGradient,
    QuantizedGateGradient,
    QuantizingGateGradient,
)
from jaxgemm._program.steps.quantize import QuantizeRows
from jaxgemm._program.steps.step import Step
from jaxgemm._spec.axes import Axes, B, G, K, Labels, M, N, oriented, swap_last_two
from jaxgemm._spec.formats import BF16
from jaxgemm._spec.precision import Precision

OUT = B - 1  # The label of the result's features. The input's is K, and the hidden rows' is N.
Rows = Operand | Gathered
# FP8 sums only along contiguous rows, so an expert's weight gradients need transposed copies of its
# tokens. For an expert narrower than this, those cost more than FP8 saves.
LEAST_FP8_EXPERT = 384


class Gradients(NamedTuple):
    x: jax.Array
    weights: list[jax.Array]
    cotangents: list[Rows]  # Each weight's product has one, as `weight_gradient` takes it.
    biases: list[jax.Array]  # Only block FP8 gives them, on request, and none for down.
    scores: jax.Array | None = None


class Gated(Node):
    weights: tuple[Weight, ...]  # They are any gate, up and down.
    tokens: Labels = static()  # The labels of the input's other axes.
    gating: Gating = static()
    recipe: Recipe | None = static()
    precision: Precision = static()
    dtype: np.dtype = static(default=BF16)  # The result's dtype, which a residual may widen.
    yields: bool = static(default=False)
    group_sizes: jax.Array | None = None

    @property
    def rounding(self) -> str | None:
        return self.recipe.rounding if self.recipe else None

    @property
    def sums_tokens_in_fp8(self) -> bool:
        """Whether the weights' gradients follow the recipe. If not, they run in bf16."""
        up = self.weights[-2]
        is_narrow = G in up.labels and up.values.shape[up.labels.index(N)] < LEAST_FP8_EXPERT
        return self.recipe is not None and not is_narrow

    def quantized(self, run: Run, for_gradients: bool) -> tuple[Self, Self]:
        """The layer with its weights in the recipe's form for the forward and the backward pass."""

        def forms(w: Weight) -> tuple[Weight, Weight]:
            if self.recipe is None or isinstance(w.values, Blocks):
                return w, w
            blocks = run(self.recipe.weight(w.values, BOTH if for_gradients else TRANSPOSED))
            forward = w.replace(values=blocks[-1], labels=swap_last_two(w.labels))
            return forward, w.replace(values=blocks[0]) if for_gradients else forward

        forward, backward = zip(*map(forms, self.weights), strict=True)
        return self.replace(weights=forward), self.replace(weights=backward)

    def hidden(self, x: Rows, saves: bool = False) -> Product:
        quantizes = [QuantizeRows(self.rounding)] if self.rounding else []
        return self._product((x,), self.weights[:-1], K, N, Gate(self.gating, saves), *quantizes)

    def output(self, *hidden: Operand) -> Product:
        return self._product(hidden, self.weights[-1:], N, OUT).replace(dtype=self.dtype)

    def forward(self, run: Run, x: Rows, saves: bool) -> Outputs:
        """The result and, if it `saves` them for the backward pass, the pre-activations."""
        if not saves:
            return run(Chain(self.hidden(x), self.output()))
        hidden, *saved = run(self.hidden(x, saves))
        return *run(self.output(hidden)), *saved

    def backward(
        self,
        run: Run,
        step: GateGradient,
        dy_rows: Rows,
        columns: Callable[[str], Rows],
        sums_columns: bool = False,
    ) -> Gradients:
        """`columns("x")` and `columns("dy")` give those arrays as `weight_gradient` takes them."""
        *first, down = (Weight(w.values, w.labels) for w in self.weights)
        count, of_hidden = len(first), self._product((dy_rows,), (down,), OUT, N)
        if self.rounding:
            options = self.rounding, sums_columns
            if step.g is None:
                quantizing = QuantizingGateGradient(None, step.u, None, self.gating, *options)
                found = run(of_hidden.replace(steps=(quantizing,)))
            else:
                (dh,) = run(of_hidden)
                found = run(QuantizedGateGradient(step, dh, *options, self.sums_tokens_in_fp8))
            forms, (hidden, *sums) = found[: 2 * count], found[2 * count :]
            rows, cotangents = forms[::2], [*forms[1::2], columns("dy")]
        else:
            du, dg, hidden, *sums = run(of_hidden.replace(steps=(step,)))
            rows, cotangents = (dg, du), [dg, du, dy_rows]
        (dx,) = run(self._product(rows, tuple(first), N, K, *[Add()] * (count - 1)))
        pairs = zip((*[columns("x")] * count, hidden), cotangents, strict=True)
        of_weights = [self.weight_gradient(run, *pair) for pair in pairs]
        biases = count * sums_columns
        return Gradients(dx, of_weights, cotangents, sums[:biases], *sums[biases:])

    def weight_gradient(self, run: Run, x: Rows, dy: Rows) -> jax.Array:
        """Sums along the tokens, which in block FP8 are the operands' last axis."""
        is_fp8, batch = self.sums_tokens_in_fp8, self.tokens[:-1]
        lhs, rhs = (oriented((*batch, M, label), is_fp8) for label in (K, N))
        out = (K, N) if self.group_sizes is None else (B, G, K, N)
        product = Product.of(x, dy, Axes(lhs, rhs, out), BF16, self.precision)
        return run(product.replace(group_sizes=self.group_sizes, coarse_scales=is_fp8))[0]

    def _product(
        self,
        inputs: tuple[Rows, ...],
        weights: tuple[Weight, ...],
        summed: int,
        out: int,
        *steps: Step,
    ) -> Product:
        labels = (*self.tokens, summed), (*self.tokens, out)
        product = Product(inputs, weights, *labels, BF16, self.precision, steps, self.group_sizes)
        return product.replace(yields=self.yields)
