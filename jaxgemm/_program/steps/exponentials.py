"""The step that turns logits into the exponentials of a softmax, and reduces each row of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._arrays.blocks import Operand
from jaxgemm._arrays.node import static, typed
from jaxgemm._program.conversions import Quantize
from jaxgemm._program.op import Outputs, Run
from jaxgemm._program.softmax import Objective, first_largest, logsumexp
from jaxgemm._program.steps.step import Accumulator, Apply, Step
from jaxgemm._spec.formats import F32, FP8_ROWS, I32


class Exponentiated(NamedTuple):
    """The step's outputs. All but the first have one number for each row."""

    values: Operand
    maxima: jax.Array | None
    argmaxima: jax.Array | None
    others: jax.Array  # This is the log-sum-exp.
    label_logits: jax.Array
    logit_sums: jax.Array | None = None


class Exponentials(Step):
    """Gives `exp(logit - offset)` times the derivative of any softcap.

    The label's column is 0 in that result. It is left out of the maxima and the log-sum-exp too,
    which so stays exact however confident the model is. Columns from `width` on are padding, and
    count nowhere.
    """

    labels: jax.Array  # A row with no label has -1.
    width: int = static()
    objective: Objective = static()
    offsets: jax.Array | None = None  # Without them, the result is one column that means nothing.
    quantizes: bool = static(default=False)  # Whether the result is in `fp8_1x128`.
    # Unless this earlier result is stale, it stays, and the other outputs mean nothing.
    earlier: Operand | None = None
    is_stale: jax.Array | None = None  # It is one uint32.

    def __str__(self) -> str:
        options = {
            "only their sums": self.offsets is None,
            "a softcap": self.objective.softcap,
            "sums of logits": self.objective.label_smoothing,
            "argmax": self.objective.finds_argmax,
            f"{FP8_ROWS} out": self.quantizes,
        }
        return ", with ".join(["a softmax's exponentials", *filter(options.get, options)])

    @property
    def attributes(self) -> dict[str, str | float]:
        softcap = {"softcap": self.objective.softcap} if self.objective.softcap else {}
        return {"step": "exponentials", "width": self.width, **softcap}

    @property
    def inputs(self) -> dict[str, jax.Array]:
        named = {name: x for name, x in super().inputs.items() if name != "earlier"}
        names = "earlier_out", "earlier_out_scales"
        return named | dict(zip(names, jax.tree.leaves(self.earlier), strict=False))

    @property
    def row_sums(self) -> tuple[str, ...]:
        return "row_sums", "label_logits", *["logit_sums"] * bool(self.objective.label_smoothing)

    def outputs(self, result: jax.Array) -> Outputs:
        _, *sums = super().outputs(result)
        largest = (
            (sums[0], typed(sums[0].shape, I32)) if self.objective.finds_argmax else [None] * 2
        )
        result = typed(sums[0].shape, result.dtype) if self.offsets is None else result
        return _quantized(result).outputs[0] if self.quantizes else result, *largest, *sums

    def of_blocks(self, named: Mapping[str, jax.Array]) -> Outputs:
        largest = first_largest(named.get("maxima"), named.get("argmaxima"))
        return *largest, logsumexp(named["row_sums"]), *super().of_blocks(named)[1:]

    def apply(self, dtype: np.dtype, *values: jax.Array) -> Outputs:
        objective, logits = self.objective, self.objective.capped(values[0])
        columns = lax.broadcasted_iota(I32, logits.shape, logits.ndim - 1)
        is_inside = columns < jnp.asarray(self.width, I32)
        is_other = is_inside & (columns != self.labels)
        others = jnp.where(is_other, logits, -jnp.inf)
        label = objective.capped(jnp.take_along_axis(values[0], self.labels, -1, mode="clip"))
        result = label = jnp.where(self.labels >= 0, label, 0)
        if self.offsets is not None:
            result = jnp.exp(logits - self.offsets) * objective.cap_derivative(logits)
            result = jnp.where(is_other, result, 0)
        sums = logsumexp(others), label, logits.sum(-1, keepdims=True, where=is_inside)
        largest = first_largest(others, columns if objective.finds_argmax else None)
        return result.astype(dtype), *largest, *sums[: len(self.row_sums)]

    def compose(self, run: Run, accumulators: Sequence[Accumulator], dtype: np.dtype) -> Outputs:
        step = self.replace(quantizes=False, earlier=None, is_stale=None)

        def fresh() -> Outputs:
            dense, *more = run(Apply(step, (accumulators[0](F32),), dtype))
            return run(_quantized(dense))[0] if self.quantizes else dense, *more

        if self.is_stale is None:
            return fresh()
        # Unlike a conditional, a loop leaves the exponentials in place when it does not run.
        state: Outputs = self.is_stale.any(), self.earlier
        _, values = lax.while_loop(lambda state: state[0], lambda _: (False, fresh()[0]), state)
        unknown = self.outputs(typed((*self.labels.shape[:-1], 1), dtype))[1:]
        return values, *jax.tree.map(jnp.zeros_like, unknown)


def _quantized(x: jax.Array) -> Quantize:
    return Quantize(x, FP8_ROWS, "nearest")
