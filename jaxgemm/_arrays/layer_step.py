"""The steps of a layer that a product can take in, beyond its Epilogue."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.epilogue import ACTIVATIONS, Epilogue, sums_dtype
from jaxgemm._arrays.gating import Gating
from jaxgemm._spec.axes import Axes, Labels
from jaxgemm._spec.formats import FP8_ROWS


class Kind(enum.Enum):
    """With the operands that follow the product's own three, and the results."""

    KEEP = "keep"  # None. The result, and the same before its activation.
    GATE = "gate"  # The gate's weight and Epilogue. The hidden rows, and g and u if it `keeps`.
    SLOPE = "slope"  # g and u, each the `c` of an Epilogue. The gradients of u and of g.
    PAIR = "pair"  # Two more operands, just like the first. The sum of both products.


@dataclasses.dataclass(frozen=True)
class LayerStep:
    kind: Kind
    gating: Gating | None = None
    keeps: bool = False
    rounding: str | None = None  # With one, the hidden rows are quantized to `fp8_1x128`.
    # A slope then also takes a column of scores, as a third `c`: see `Gating.scored_gradients`.
    is_scored: bool = False

    def __str__(self) -> str:
        if self.kind is Kind.KEEP:
            return "keeping its input"
        if self.kind is Kind.SLOPE:
            return f"the slopes of {self.gating}" + " and of the scores" * self.is_scored
        if self.kind is Kind.PAIR:
            return "summed with its twin"
        kept, quantized = ", keeping g and u" * self.keeps, f", to {FP8_ROWS}" * bool(self.rounding)
        return f"gated by {self.gating}{kept}{quantized}"

    @property
    def more_results(self) -> tuple[str, ...]:
        """Those after the first, by the names of their buffers. Each is dense, and like it."""
        return {
            Kind.KEEP: ("u",),
            Kind.GATE: ("g", "u") * self.keeps,
            Kind.SLOPE: ("g_gradient", *["hidden"] * self.is_scored),
            Kind.PAIR: (),
        }[self.kind]

    def composed(
        self,
        multiply: Callable[..., jax.Array],
        quantize: Callable[..., Blocks] | None,
        *operands: Any,
        axes: Axes,
        gate_labels: Labels,
        dtype: np.dtype,
    ) -> tuple[Any, ...]:
        """The results, from plain products: `multiply(lhs, rhs, epilogue, axes=, dtype=)`."""
        (lhs, rhs, epilogue, *more), wide = operands, sums_dtype(dtype)
        if self.kind is Kind.KEEP:
            u = multiply(lhs, rhs, epilogue.replace(activation=None), axes=axes, dtype=wide)
            return ACTIVATIONS[epilogue.activation](u).astype(dtype), u.astype(dtype)
        if self.kind is Kind.PAIR:
            other = multiply(
                more[0], more[1], Epilogue(), axes=axes._replace(rhs=gate_labels), dtype=dtype
            )
            return (multiply(lhs, rhs, Epilogue(c=other), axes=axes, dtype=dtype),)
        assert self.gating
        if self.kind is Kind.SLOPE:
            of_hidden = multiply(lhs, rhs, epilogue, axes=axes, dtype=dtype)
            if self.is_scored:
                g, u, scores = (x.c for x in more)
                of_g, of_u, *rest = self.gating.scored_gradients(g, u, of_hidden, scores)
                return of_u, of_g, *rest
            return self.gating.gradients(more[0].c, more[1].c, of_hidden)[::-1]
        own = dtype if self.gating.limit is None else wide
        g = multiply(lhs, *more, axes=axes._replace(rhs=gate_labels), dtype=own)
        u = multiply(lhs, rhs, epilogue, axes=axes, dtype=own)
        g, u = (self.gating.rounded(x, dtype) for x in (g, u))
        hidden: Any = self.gating.hidden(g, u)
        if self.rounding:
            assert quantize
            hidden = quantize(hidden, format=FP8_ROWS, rounding=self.rounding, transposed=False)
        return (hidden, g, u) if self.keeps else (hidden,)
