"""A gated layer in bf16 or block FP8, as products and passes. `mlp` and `moe` both run these."""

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
from jaxgemm._program.steps.gate_gradient import GateGradient, QuantizedGateGradient
from jaxgemm._program.steps.quantize import QuantizeRows
from jaxgemm._program.steps.step import Step
from jaxgemm._spec.axes import Axes, B, G, K, Labels, M, N, oriented, swap_last_two
from jaxgemm._spec.formats import BF16
from jaxgemm._spec.precision import Precision

OUT = B - 1  # The label of the result's features. The input's is K, and the hidden rows' is N.
Rows = Operand | Gathered


class Gradients(NamedTuple):
    x: jax.Array
    weights: list[jax.Array]
    cotangents: list[Rows]  # Each weight's product has one, as `weight_gradient` takes it.
    hidden: jax.Array | None  # Only block FP8 writes this one to memory.
    scores: jax.Array | None = None


class Gated(Node):
    weights: tuple[Weight, ...]  # They are gate, up and down.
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
        return self._product((x,), self.weights[:2], K, N, Gate(self.gating, saves), *quantizes)

    def output(self, *hidden: Operand) -> Product:
        return self._product(hidden, self.weights[2:], N, OUT).replace(dtype=self.dtype)

    def forward(self, run: Run, x: Rows, saves: bool) -> Outputs:
        """The result and, if it `saves` them for the backward pass, g and u."""
        if not saves:
            return run(Chain(self.hidden(x), self.output()))
        hidden, g, u = run(self.hidden(x, saves))
        return *run(self.output(hidden)), g, u

    def backward(
        self, run: Run, step: GateGradient, dy_rows: Rows, columns: Callable[[str], Rows]
    ) -> Gradients:
        """`columns("x")` and `columns("dy")` give those arrays as `weight_gradient` takes them."""
        gate, up, down = (Weight(w.values, w.labels) for w in self.weights)
        if self.rounding:
            (dh,) = run(self._product((dy_rows,), (down,), OUT, N))
            forms = run(QuantizedGateGradient(step, dh, self.rounding))
            dg, dg_columns, du, du_columns, hidden, *of_scores = forms
            cotangents = [dg_columns, du_columns, columns("dy")]
        else:
            du, dg, hidden, *of_scores = run(self._product((dy_rows,), (down,), OUT, N, step))
            dh, cotangents = None, [dg, du, dy_rows]
        (dx,) = run(self._product((dg, du), (gate, up), N, K, Add()))
        pairs = zip(((x := columns("x")), x, hidden), cotangents, strict=True)
        of_weights = [self.weight_gradient(run, *pair) for pair in pairs]
        return Gradients(dx, of_weights, cotangents, dh, *of_scores)

    def weight_gradient(self, run: Run, x: Rows, dy: Rows) -> jax.Array:
        """Sums along the tokens, which in block FP8 are the operands' last axis."""
        is_fp8, batch = self.recipe is not None, self.tokens[:-1]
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
