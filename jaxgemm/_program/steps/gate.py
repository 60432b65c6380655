"""The step that makes a layer's hidden rows from the product with any gate, and then with up."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np

from jaxgemm._arrays.epilogue import EXACT_GELU, Epilogue, accumulator_dtype
from jaxgemm._arrays.node import static, types_of
from jaxgemm._program.gating import Gating
from jaxgemm._program.op import Op, Outputs, Run
from jaxgemm._program.steps.step import Accumulator, Apply, Step

Entry = TypeVar("Entry")


def g_and_u(entries: Sequence[Entry]) -> tuple[Entry | None, Entry]:
    """From one entry for each of a layer's pre-activations."""
    return entries[0] if entries[1:] else None, entries[-1]


class Gate(Step):
    gating: Gating = static()
    saves: bool = static(default=False)  # Whether g and u, the pre-activations, are outputs too.

    def __str__(self) -> str:
        verb = "gated" if self.gating.has_gate else "activated"
        return f"{verb} by {self.gating}" + f", saving {' and '.join(self.arrays)}" * self.saves

    @property
    def attributes(self) -> dict[str, str | float]:
        return {"step": "gate" if self.gating.has_gate else "activation", **self.gating.attributes}

    @property
    def arrays(self) -> tuple[str, ...]:
        return (("g", "u") if self.gating.has_gate else ("u",)) * self.saves

    def apply(self, dtype: np.dtype, *values: jax.Array) -> Outputs:
        rounded = [self.gating.rounded(x) for x in values]
        return self.gating.hidden(*g_and_u(rounded)), *rounded * self.saves

    def compose(self, run: Run, accumulators: Sequence[Accumulator], dtype: np.dtype) -> Outputs:
        if not (self.gating.has_gate or self.saves or self.gating.name == EXACT_GELU):
            return (accumulators[0](dtype, activation=self.gating.name),)
        # Only the accumulators tell on which side of a limit a value lies.
        read = dtype if self.gating.limit is None else accumulator_dtype(dtype)
        return run(Apply(self, tuple(each(read) for each in accumulators), dtype))

    def jvp(
        self, fused: Callable[[Step], Outputs], tangents: Sequence[jax.Array]
    ) -> tuple[Outputs, Outputs]:
        outputs, linear = self.linearized(fused, tangents)
        return outputs, (linear.tangent(), *list(tangents) * self.saves)

    def linearized(
        self, fused: Callable[[Step], Outputs], tangents: Sequence[jax.Array]
    ) -> tuple[Outputs, "GateTangent"]:
        # ReLU's derivative shows in its result, which then stands in for u.
        names, is_relu = self.gating.names, self.gating[:3] == ("relu", None, False)
        hidden, *saved = fused(self.replace(saves=self.saves or names.are_saved or not is_relu))
        saved = names.of_pre_activations(saved) if saved else saved
        # What a policy saves must be enough for the backward pass, which reads the hidden rows too.
        hidden = names.of_hidden(self.gating.hidden(*g_and_u(saved)) if names.are_saved else hidden)
        linear = GateTangent(tuple(tangents), tuple(saved or [hidden]), self.gating)
        return (hidden, *saved * self.saves), linear


class GateTangent(Op[Outputs]):
    """The hidden rows' tangent, which is linear in `tangents` and in the bias of `terms`."""

    title = "the gate's tangent"

    tangents: tuple[jax.Array, ...]
    pre_activations: tuple[jax.Array, ...]
    gating: Gating = static()
    terms: Epilogue = Epilogue()  # Its bias, in float32, is a further part of u's tangent.

    @property
    def outputs(self) -> Outputs:
        return (types_of(self.pre_activations[-1]),)

    def expand(self, run: Run) -> Outputs:
        return (self.tangent(),)

    def tangent(self) -> jax.Array:
        def linear(op: GateTangent) -> jax.Array:
            dg, du = g_and_u(op.tangents)
            du = op.terms.after(lambda dtype: du.astype(dtype), du.dtype)
            return jax.jvp(op.gating.hidden, g_and_u(op.pre_activations), (dg, du))[1]

        # The backward pass then saves only g and u, and none of the float32 values in between.
        return jax.checkpoint(linear, prevent_cse=False)(self)
