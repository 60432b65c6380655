"""The route on which nothing makes a pass over the logits.

bf16 has float32's range, so one offset for each row, chosen before the first product, is enough
for that product to store exp(logit - offset). Once the label's element is put in, the gradient of
the logits is that matrix times a factor for each row. The other two products read it as it is.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._portable.dequantize import dequantize
from jaxgemm._portable.quantize import quantize
from jaxgemm._program.conversions import Requantize
from jaxgemm._program.loss.gradients import LogitGradients, rounded
from jaxgemm._program.loss.head import Slab, Softmax, Tokens
from jaxgemm._program.loss.pieces import BLOCK
from jaxgemm._program.op import Outputs, Run, repeated
from jaxgemm._program.softmax import Totals, finite_or_zero
from jaxgemm._spec.axes import K, Labels, N
from jaxgemm._spec.formats import BF16, F32, FP8_ROWS, FP8_SQUARES, I32

# A row's log-sum-exp may exceed its offset by this much. Its exponentials then stay under 1e26,
# and its factor over 1e-32, which leaves room for the weights and the inputs that they multiply.
_HEADROOM = 60.0


def softmax(slab: Slab, tokens: Tokens, is_read: bool) -> tuple[Softmax | None, Totals]:
    """Unless the totals are known, the offset is the largest of the first few logits.

    Where a row proves to have far larger ones, the product runs again with the true totals.
    """
    method, rows, step = slab.method, slab.rows(tokens.x), slab.step(tokens.labels)
    axes, totals, product = method.vocabulary_axes, tokens.totals, slab.logits(rows, BF16)
    if not is_read:
        return None, slab.totals(slab.run(product.replace(steps=(step,))), step.labels)

    def exponentiate(run: Run, offsets: jax.Array, **more: object) -> Outputs:
        own = step.replace(offsets=offsets, quantizes=method.quantizes, **more)
        return run(product.replace(steps=(own,)))

    if totals:
        found = exponentiate(slab.run, offsets := totals.logsumexp)
    else:
        first = slab.head.columns(0, jax.core.min_dim(BLOCK, slab.head.size))
        guess = slab.run(slab.logits(rows, F32, first))[0].max(-1, keepdims=True)
        guess = finite_or_zero(method.objective.capped(lax.pmax(guess, axes) if axes else guess))
        found = exponentiate(slab.run, guess)
        totals = slab.totals(found, step.labels)
        # A token that does not count has no label's logit, and so no true log-sum-exp.
        safe = jnp.where(tokens.labels >= 0, totals.logsumexp, totals.others)
        gap = finite_or_zero(safe - guess)
        is_stale = ((gap > _HEADROOM) | (gap < -1)).any(keepdims=True)
        offsets = jnp.where(is_stale, finite_or_zero(safe), guess)
        redo = {"earlier": found[0], "is_stale": is_stale.astype(jnp.uint32)}
        found = exponentiate(repeated(slab.run, 0), offsets, **redo)
    elements = _label_elements(slab, tokens._replace(totals=totals), offsets)
    return Softmax(_with_labels(found[0], step.labels, elements), offsets), totals


def _label_elements(slab: Slab, tokens: Tokens, offsets: jax.Array) -> jax.Array:
    objective, totals = slab.method.objective, tokens.totals
    assert totals
    gradients = objective.label_gradients(totals, tokens.is_bare)
    elements = gradients / objective.row_factors(totals, offsets)
    return elements * objective.cap_derivative(totals.label)


def _with_labels(matrix: Operand, own: jax.Array, elements: jax.Array) -> Operand:
    """Writes each label's element in place."""
    own = jnp.where(own >= 0, own, jnp.asarray(matrix.shape[1], I32))  # That is dropped.
    if not isinstance(matrix, Blocks):
        return _put(matrix, own, elements.astype(matrix.dtype))
    # The label's block gets a new scale. That element is nearly always its largest, and exact.
    values, at = matrix.values.reshape(matrix.shape[0], -1, BLOCK), own // BLOCK
    codes = jnp.take_along_axis(values, at[..., None], 1, mode="clip")[:, 0]
    scales = jnp.take_along_axis(matrix.scales, at, 1, mode="clip")
    dense = dequantize(matrix.replace(values=codes, scales=scales), F32)
    dense = jnp.where(jnp.arange(BLOCK, dtype=I32)[None] == own % BLOCK, elements, dense)
    block = quantize(dense, FP8_ROWS, "nearest")
    values = _put(values, at, block.values[:, None]).reshape(matrix.shape)
    return matrix.replace(values=values, scales=_put(matrix.scales, at, block.scales))


def _put(matrix: jax.Array, columns: jax.Array, elements: jax.Array) -> jax.Array:
    """Sets one column of each row."""
    rows = lax.broadcasted_iota(I32, columns.shape, 0)
    return matrix.at[rows, columns].set(elements, mode="drop", unique_indices=True)


def logit_gradients(
    slab: Slab, tokens: Tokens, weights: jax.Array, dw_labels: Labels | None
) -> LogitGradients:
    """`dw_labels` are those of the weight's gradient, if that or the bias's is wanted."""
    assert tokens.softmax and tokens.totals
    (matrix, offsets), objective, recipe = tokens.softmax, slab.method.objective, slab.method.recipe
    assert offsets is not None
    # Keeping the weights' magnitude apart spares the range of the factors.
    scale = jnp.abs(weights).max(keepdims=True)
    weights /= jnp.where(scale > 0, scale, 1)
    factors = weights * objective.row_factors(tokens.totals, offsets)
    uniform = weights * objective.smoothing if objective.label_smoothing else None
    lost = transposed = None
    if not isinstance(matrix, Blocks):
        # A row of the gradient sums to 0, so what all of w's columns have in common cancels,
        # however large it is. The rounding of the label's element must not undo that.
        exact = _label_elements(slab, tokens, offsets)
        lost = jnp.where(slab.own_labels(tokens.labels) >= 0, exact - rounded(exact), 0)
    elif recipe and dw_labels:
        # The kernels need square blocks in the operand that has the result's columns.
        format = FP8_SQUARES if dw_labels == (K, N) else FP8_ROWS
        scaled = matrix.replace(scales=matrix.scales * factors)
        transposed = slab.run(Requantize(scaled, format, recipe.rounding))
    return LogitGradients(slab, matrix, scale, factors, uniform, lost, transposed)
