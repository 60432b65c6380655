"""The gate's backward pass, as a step of the product that gives the hidden rows' gradient."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxgemm._arrays.node import static, types_of
from jaxgemm._program.conversions import AS_STORED, BOTH, TRANSPOSED, Quantize
from jaxgemm._program.gating import Gating
from jaxgemm._program.op import Op, Outputs, Run
from jaxgemm._program.steps.column_sums import ColumnSums
from jaxgemm._program.steps.step import Accumulator, Step
from jaxgemm._spec.axes import Labels, swap_last_two
from jaxgemm._spec.formats import FP8_ROWS

_DOWN_THE_ROWS = ColumnSums((-2,))


class GateGradient(Step):
    """Its outputs are those of `Gating.backward`, but have the hidden rows only with `scores`."""

    g: jax.Array | None
    u: jax.Array
    scores: jax.Array | None
    gating: Gating = static()

    def __str__(self) -> str:
        return f"the derivative of {self.gating}" + " and of the scores" * len(self.row_sums)

    @property
    def attributes(self) -> dict[str, str | float]:
        return {
            "step": "activation_derivative" if self.g is None else "slope",
            **self.gating.attributes,
        }

    @property
    def arrays(self) -> tuple[str, ...]:
        return ("g_gradient",) * (self.g is not None) + ("hidden",) * (self.scores is not None)

    @property
    def row_sums(self) -> tuple[str, ...]:
        return () if self.scores is None else ("score_parts",)

    def apply(self, dtype: np.dtype, *values: jax.Array) -> Outputs:
        outputs = self.gating.backward(self.g, self.u, values[0], self.scores)
        return outputs[:-1] if self.scores is None else outputs


class QuantizedGateGradient(Op[Outputs]):
    """The same as a pass, which makes every form in block FP8 that the gradients' products read.

    Those are any g's gradient and its transpose, u's likewise, and the hidden rows' transpose. If
    it `sums_columns`, for the biases, each gradient's sums follow. With scores, their gradient
    comes last. Unless it `transposes`, each dense array stands in place of its transpose.
    """

    title = "the gate's derivative, quantized"

    step: GateGradient
    dh: jax.Array
    rounding: str = static()
    sums_columns: bool = static(default=False)
    transposes: bool = static(default=True)

    @property
    def gradients(self) -> tuple[str, ...]:
        """The names of the pre-activations that get one."""
        return ("u",) if self.step.g is None else ("g", "u")

    def _forms(self, run: Run, x: jax.Array, forms: tuple[int, ...] = BOTH) -> Outputs:
        op = Quantize(x, FP8_ROWS, self.rounding, forms)
        if self.transposes:
            return run(op)
        return (*run(op.replace(forms=AS_STORED)), x) if forms == BOTH else (x,)

    @property
    def outputs(self) -> Outputs:
        both, count = self._forms(lambda op: op.outputs, types_of(self.dh)), len(self.gradients)
        sums = _DOWN_THE_ROWS.outputs(self.dh)[1:] * self.sums_columns
        return *both * count, both[1], *sums * count, *self.step.outputs(self.dh)[3:]

    def expand(self, run: Run) -> Outputs:
        step, count = self.step, len(self.gradients)
        found = step.gating.backward(step.g, step.u, self.dh, step.scores)
        gradients, (hidden, *scores) = found[:count][::-1], found[count:]
        forms = *(self._forms(run, x) for x in gradients), self._forms(run, hidden, TRANSPOSED)
        sums = [_DOWN_THE_ROWS.apply(x.dtype, x)[1] for x in gradients if self.sums_columns]
        return *(x for each in forms for x in each), *sums, *scores


class QuantizingGateGradient(GateGradient):
    """That pass as a step of the product, for a layer with no gate."""

    rounding: str = static()
    sums_columns: bool = static()

    def __str__(self) -> str:
        return f"{super().__str__()}, quantized" + ", with each column's sum" * self.sums_columns

    @property
    def attributes(self) -> dict[str, str | float]:
        return {**super().attributes, "scale_rounding": self.rounding}

    @property
    def summed_axes(self) -> list[tuple[int, ...]]:
        return [(), (), *_DOWN_THE_ROWS.summed_axes * self.sums_columns]

    def output_labels(self, result: Labels) -> list[Labels]:
        return [*[swap_last_two(result)] * 2, *[result] * self.sums_columns]

    def outputs(self, result: jax.Array) -> Outputs:
        return self._as_pass(result).outputs

    def compose(self, run: Run, accumulators: Sequence[Accumulator], dtype: np.dtype) -> Outputs:
        return run(self._as_pass(accumulators[0](dtype)))

    def _as_pass(self, dh: jax.Array) -> QuantizedGateGradient:
        step = GateGradient(None, self.u, None, self.gating)
        return QuantizedGateGradient(step, dh, self.rounding, self.sums_columns)
