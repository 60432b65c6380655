"""The loss of a language model's head.

`linear_cross_entropy` checks the user's arguments, and `cross_entropy` binds the Op. `accelerate`
calls the latter, with the options that other people's code needs.
"""

import functools
import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgemm._api.blocked_axis import in_stored_order, warn_of_wrong_axis
from jaxgemm._api.gemm import check_term
from jaxgemm._api.inlined import inlined_jit
from jaxgemm._api.multiply import as_factor
from jaxgemm._api.promotion import Factor
from jaxgemm._api.quantize import dequantize
from jaxgemm._api.recipes import find_recipe
from jaxgemm._api.signatures import ShapeError, matmul_axes
from jaxgemm._arrays.blocks import Operand
from jaxgemm._arrays.meshes import not_reduced, varying_alike
from jaxgemm._layers.layer import floats
from jaxgemm._primitives.loss import cross_entropy as bind
from jaxgemm._program.loss.head import Head, Method, Tokens
from jaxgemm._program.loss.op import CrossEntropy
from jaxgemm._program.recipe import Recipe
from jaxgemm._program.softmax import Objective
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import K, Labels, N
from jaxgemm._spec.formats import BF16, F16, F32, F64, FP8_ROWS, I32
from jaxgemm._spec.precision import Precision, is_highest, resolve_precision

_REDUCTIONS = "none", "sum", "mean"


class Options(NamedTuple):
    objective: Objective
    reduction: str
    recipe: Recipe | None
    precision: Precision
    spares_memory: bool = True  # If not, it takes as much memory as JAX does where that is quicker.


class Loss(NamedTuple):
    loss: jax.Array  # Only this has a derivative. The others have the labels' shape.
    label_logits: jax.Array
    argmax: jax.Array | None


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike | ScaledArray,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    label_weights: ArrayLike | None = None,
    reduction: str = "none",
    softcap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    recipe: str | None = None,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """The softmax cross-entropy of `logits = x @ w + bias`, in float32, with no array of logits.

    A token's loss, before its `label_weights` multiply it, is

        logsumexp(logits) - (1 - label_smoothing) * logits[label]
        - label_smoothing * mean(logits) + z_loss * logsumexp(logits) ** 2

    It differentiates once, in reverse mode.

    Args:
        x: `[..., d]`. It and a dense `w` are promoted as in `x @ w`, so cast both to bfloat16.
        w: `[d, V]`. For a table of embeddings, pass `table.T`. A ScaledArray is frozen.
        labels: Integers `[...]`. One outside `[0, V)` gives 0, and has a weight of 0.
        bias: `[V]`.
        label_weights: They broadcast to the labels' shape.
        reduction: "none" gives each token's loss, and "sum" their sum. "mean" divides that by the
            sum of the weights, and gives 0 if that is 0. Those two need at most 2 GiB of temporary
            memory, and "none" needs 2 bytes a logit on all but small heads.
        softcap: Above 0. First maps the logits to `softcap * tanh(logits / softcap)`.
        z_loss: The factor above, 0 or more.
        label_smoothing: The share above, from 0 to 1.
        recipe: Quantizes the operands, as `quantized_dot_general` does.
        precision: As in `matmul`.

    Returns:
        A float32 array with the labels' shape, or with "sum" or "mean" a scalar.

    Raises:
        ShapeError: If the shapes do not fit, or `d` or `V` is 0.
        TypeError: If `labels` does not hold integers, `x`, `bias` or a dense `w` does not hold
            floats of 16 bits or more, or `softcap`, `z_loss` or `label_smoothing` is traced.
        ValueError: If one of those three is out of range, or `reduction`, `recipe` or `precision`
            is unknown.

    Examples:
        >>> hidden, table = jnp.ones((3, 64), jnp.bfloat16), jnp.zeros((100, 64), jnp.bfloat16)
        >>> labels = jnp.array([7, 42, -1])  # The last token is padding.
        >>> loss = jaxgemm.linear_cross_entropy(hidden, table.T, labels, reduction="mean")
        >>> print(f"{loss:.2f}")  # All 100 words are equally likely, and this is log(100).
        4.61
    """
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"Unknown reduction {reduction!r}. Use 'none', 'sum' or 'mean'.")
    rows, weight = floats("x", x), as_factor(w) if isinstance(w, ScaledArray) else floats("w", w)
    if rows.ndim < 1 or weight.ndim != 2 or rows.shape[-1] != weight.shape[0] or 0 in weight.shape:
        raise ShapeError(
            f"The loss takes x[..., d] and w[d, V], with d and V above 0, not x {rows.shape} and "
            f"w {weight.shape}. For a table stored [V, d], pass `table.T`."
        )
    size, tokens = weight.shape[1], rows.shape[:-1]
    bias = None if bias is None else floats("bias", bias)
    if bias is not None and bias.shape != (size,):
        raise ShapeError(f"`bias` has shape {bias.shape}, but w {weight.shape} needs {(size,)}.")
    objective = Objective(
        size,
        None if softcap is None else _number("softcap", softcap, "above 0", lambda x: x > 0),
        _number("z_loss", z_loss, "of 0 or more", lambda x: x >= 0),
        _number("label_smoothing", label_smoothing, "from 0 to 1", lambda x: 0 <= x <= 1),
    )
    if label_weights is not None:
        check_term("label_weights", label_weights, tokens)
        if jnp.iscomplexobj(label_weights):
            raise TypeError(f"`label_weights` must be real, not {jnp.result_type(label_weights)}.")
    found = None if recipe is None else find_recipe(recipe)
    options = Options(objective, reduction, found, resolve_precision(precision))
    labels = _labels(labels, tokens)
    return cross_entropy(options, rows, weight, labels, bias, label_weights=label_weights).loss


def _number(name: str, value: object, range_: str, is_in_range: Callable[[float], bool]) -> float:
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not is_scalar or isinstance(value, bool | jax.core.Tracer):
        raise TypeError(f"`{name}` must be a number that is not traced, not {value!r}.")
    if not (math.isfinite(number := float(value)) and is_in_range(number)):  # type: ignore[arg-type]
        raise ValueError(f"`{name}` must be a finite number {range_}, not {value}.")
    return number


def _labels(given: ArrayLike, tokens: tuple[int, ...]) -> jax.Array:
    if isinstance(given, np.ndarray) and given.dtype.kind in "iu" and given.itemsize > 4:
        # JAX would wrap a large label around, perhaps into the vocabulary.
        given = np.where((given >= 0) & (given < 2**31), given.astype(np.int64), -1)
    labels = as_factor(given)
    if not isinstance(labels, jax.Array) or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"`labels` must hold integers, not {getattr(labels, 'dtype', labels)}. For one-hot "
            "labels, pass their `argmax(-1)`."
        )
    if labels.shape != tokens:
        raise ShapeError(f"`labels` has shape {labels.shape}, but x's tokens have {tokens}.")
    return labels


@functools.partial(inlined_jit, static_argnums=0)
def cross_entropy(
    options: Options,
    x: jax.Array,
    w: Factor,
    labels: jax.Array,
    bias: jax.Array | None = None,
    factor: jax.Array | None = None,
    is_bare: jax.Array | None = None,
    label_weights: jax.Array | None = None,
) -> Loss:
    """The logits are `factor * (x @ w) + bias`, and `Objective` says what a bare token is."""
    objective, reduction, recipe, precision, spares_memory = options
    labels = labels.astype(I32) if labels.dtype.itemsize < 4 else labels
    counts = (labels >= 0) & (labels < jnp.asarray(objective.vocabulary, labels.dtype))
    labels = jnp.where(counts, labels.astype(I32), -1)
    weights = counts.astype(F32)
    if label_weights is not None:
        weights = jnp.where(counts, jnp.asarray(label_weights).astype(F32), 0)
    if reduction == "mean":
        total = weights.sum()
        weights = jnp.where(total == 0, 0, weights / jnp.where(total == 0, 1, total))

    bias, factor = jax.tree.map(lambda leaf: leaf.astype(F32), not_reduced((bias, factor)))
    x, values, w_labels = _stored(not_reduced(x), not_reduced(w), precision)
    head = Head(values, bias, None if factor is None else factor.reshape(()), w_labels)
    is_dense = isinstance(head.w, jax.Array)
    dtypes = {x.dtype, head.w.dtype} if isinstance(head.w, jax.Array) else {x.dtype}
    is_half = dtypes == {BF16} or (dtypes == {F16} and is_dense and not is_highest(precision))
    dtype = BF16 if recipe else x.dtype if is_half else F32
    allows_fp8 = bool(recipe and recipe.activations == FP8_ROWS and is_dense)
    precision = lax.Precision.HIGHEST if F64 in dtypes else precision
    method = Method(objective, recipe, precision, dtype, allows_fp8)
    # Until they meet their loss scale, such gradients would have to wait in float32.
    sums_inside = reduction != "none" and not (F16 in dtypes and dtype == F32)
    columns = labels, weights if sums_inside else None, is_bare
    tokens = Tokens(x, *jax.tree.map(lambda leaf: leaf[..., None], columns))
    tokens = tokens if x.ndim > 1 else jax.tree.map(lambda leaf: leaf[None], tokens)
    op = CrossEntropy(head, tokens, method, reduction != "none", spares_memory)
    results = bind(varying_alike(op))

    def of_tokens(column: jax.Array) -> jax.Array:
        return column[..., 0] if x.ndim > 1 else column[0, 0]

    more = jax.tree.map(of_tokens, (results.totals.label, results.totals.argmax))
    if results.total is not None:
        return Loss(results.total, *more)
    # A token that does not count passes on no cotangent, not even one that is not finite.
    losses = jnp.where(counts, of_tokens(results.losses), 0) * weights
    return Loss(losses if reduction == "none" else losses.sum(), *more)


def _stored(x: jax.Array, w: Factor, precision: Precision) -> tuple[jax.Array, Operand, Labels]:
    """The weight as a Head holds it. A frozen one may need the columns of `x` in its own order."""
    if isinstance(w, ScaledArray):
        axes = matmul_axes(x.shape, w.shape)
        warn_of_wrong_axis(x, w, axes)
        x, w, _ = in_stored_order(x, lax.stop_gradient(w), axes, precision)  # type: ignore[assignment]
    if not isinstance(w, ScaledArray):
        return x, w, (K, N)
    if w._transposed:
        return x, w._blocks, (N, K)
    if w._blocks.format.block_rows > 1:
        return x, jax.tree.map(jnp.matrix_transpose, w._blocks), (N, K)
    return x, dequantize(w, BF16 if x.dtype == BF16 and not is_highest(precision) else F32), (K, N)
