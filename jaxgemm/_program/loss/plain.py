"""The route with the fewest launches: float32 logits, a pass for their totals, and one for their
gradient."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._program.loss.gradients import LogitGradients, rounded
from jaxgemm._program.loss.head import Slab, Softmax, Tokens
from jaxgemm._program.softmax import Totals
from jaxgemm._spec.axes import Labels
from jaxgemm._spec.formats import BF16, F32, I32


def softmax(slab: Slab, tokens: Tokens, is_read: bool) -> tuple[Softmax | None, Totals]:
    yields = slab.method.yields and slab.method.operand_dtype == F32
    (logits,) = slab.run(slab.logits(slab.rows(tokens.x), F32).replace(yields=yields))
    step = slab.step(tokens.labels)
    return Softmax(logits), tokens.totals or slab.totals(step.apply(F32, logits), step.labels)


def logit_gradients(
    slab: Slab, tokens: Tokens, weights: jax.Array, dw_labels: Labels | None
) -> LogitGradients:
    assert tokens.softmax and tokens.totals
    objective, totals, dtype = slab.method.objective, tokens.totals, slab.method.dtype
    logits, lse = objective.capped(tokens.softmax.values), totals.logsumexp  # type: ignore[arg-type]
    of_label = objective.label_gradients(totals, tokens.is_bare)
    if dtype == BF16:
        # A row sums to 0, so what all of w's columns have in common cancels, however large it is.
        # To keep it so, the whole row moves as far as rounding would move the label's element.
        exact = weights * (of_label - objective.smoothing)
        weights *= jnp.where(jnp.isfinite(ratio := rounded(exact) / exact), ratio, 1)
    of_others = objective.row_factors(totals, lse) * jnp.exp(logits - lse)
    columns = lax.broadcasted_iota(I32, logits.shape, 1)
    matrix = jnp.where(columns == slab.own_labels(tokens.labels), of_label, of_others)
    matrix = (matrix - objective.smoothing) * objective.cap_derivative(logits) * weights
    is_inside = columns < jnp.asarray(slab.width, I32)
    return LogitGradients(slab, jnp.where(is_inside, matrix, 0).astype(dtype))
