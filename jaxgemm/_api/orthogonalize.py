"""Muon's step: the Newton-Schulz iteration, as a short program of symmetric products."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgemm._api.gemm import gemm
from jaxgemm._api.inlined import inlined_jit
from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._arrays.meshes import sharding_like
from jaxgemm._spec.errors import ShapeError
from jaxgemm._spec.formats import BF16, F16, F32

Triple = tuple[float, float, float]
Pair = tuple[jax.Array, jax.Array]

# The iterate is held in f16 at about this norm, which keeps its elements out of the subnormals.
_STORED_NORM = 256.0
_HEADROOM = 200  # It may grow so many times over before f16 overflows.
# From this ratio of the sides on, iterating on the Gram matrix is the quicker form.
_WIDE = 1.5
# Steps on one Gram matrix amplify its rounding by the product of their `a`, so it is computed anew
# before that passes a bound. A schedule with a steep step is more sensitive, and has the lower one.
_MOST_GAIN, _MOST_GAIN_IF_STEEP, _STEEP = 48, 20, 3.5


def orthogonalize(
    x: ArrayLike,
    *,
    steps: int = 5,
    coefficients: Sequence[float] | Sequence[Sequence[float]] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-8,
) -> jax.Array:
    """Muon's step, which moves every singular value of each matrix toward 1.

    It divides a matrix by its Frobenius norm plus `eps`, and then `steps` times sets
    `x = a x + (b A + c A A) x`, where `A = x x^T` along the shorter side. Whatever `x`'s dtype, the
    products are in f16 with float32 sums, which is closer to the exact iteration than bf16 is.

    Args:
        x: `[..., m, n]`, real floats of any magnitude. Stack matrices of one shape, since a batch
            fills the GPU better.
        steps: The number of steps.
        coefficients: The numbers `(a, b, c)`, or one such triple for each step.
        eps: It is added to the norm. A matrix of zeros gives zeros, even if this is 0.

    Returns:
        An array of `x`'s shape and dtype.

    Raises:
        ShapeError: If `x` has fewer than two axes.
        TypeError: If `x` does not hold real floats.
        ValueError: If `steps` is negative, or `coefficients` does not fit it.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (4, 64, 256))
        >>> values = jnp.linalg.svdvals(jaxgemm.orthogonalize(x))
        >>> bool(0.6 < values.min() and values.max() < 1.3)
        True
    """
    if isinstance(x, Mapping):
        raise TypeError(
            f"`orthogonalize` takes one array, not a {type(x).__name__}. Use `jax.tree.map`."
        )
    x = jnp.asarray(x)
    if x.ndim < 2:
        raise ShapeError(
            f"`orthogonalize` takes matrices, `[..., m, n]`, not an array of shape {x.shape}. "
            "Leave vectors to another optimizer, or reshape them."
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"`orthogonalize` takes real floats, not {x.dtype}. Cast it to float32.")
    is_number = isinstance(eps, Real | np.ndarray | jax.Array) and not np.ndim(eps)
    if not is_number or not (isinstance(eps, jax.core.Tracer) or eps >= 0):
        raise ValueError(f"`eps` must be one number, 0 or more, not {eps!r}.")
    return _orthogonalize(_triples(coefficients, steps), x, eps)


def _triples(coefficients: object, steps: int) -> tuple[Triple, ...]:
    try:
        steps, table = operator.index(steps), np.asarray(coefficients, float)
    except (TypeError, ValueError):
        raise TypeError(
            "`steps` must be an integer and `coefficients` numbers, none of them traced, not "
            f"{steps!r} and {coefficients!r}."
        ) from None
    if steps < 0 or table.shape not in ((3,), (steps, 3)):
        raise ValueError(
            f"`coefficients` has shape {table.shape}, and `steps` is {steps}. Pass 0 steps or "
            "more, with one triple (a, b, c) for all of them, or one for each."
        )
    return tuple(map(tuple, np.broadcast_to(table, (steps, 3)).tolist()))


@functools.partial(inlined_jit, static_argnums=0)
def _orthogonalize(triples: tuple[Triple, ...], x: jax.Array, eps: float) -> jax.Array:
    function = jax.custom_jvp(functools.partial(_iterate, triples, F16))

    @function.defjvp
    def _(primals: Pair, tangents: Pair) -> Pair:
        # A tangent or a cotangent may have any magnitude, so f16 would flush it or overflow.
        wide = functools.partial(_iterate, triples, F32)
        return function(*primals), jax.jvp(wide, primals, tangents)[1]

    return x if 0 in x.shape else function(x, jnp.asarray(eps, accumulator_dtype(x.dtype)))


def _iterate(triples: Sequence[Triple], held: np.dtype, x: jax.Array, eps: jax.Array) -> jax.Array:
    """The products' operands are `held` in that dtype."""
    # The iterate is `scale * stored`. A norm far below `eps` would underflow f16 on its own.
    unit, scale = _normalized(x, eps)
    if not triples:
        return (unit * scale).astype(x.dtype)
    stored, scale = (unit * _STORED_NORM).astype(held), scale / _STORED_NORM
    m, n = (_nominal(size) for size in x.shape[-2:])
    is_tall = m > n
    *earlier, last = _runs(triples) if max(m, n) >= _WIDE * min(m, n) else [[x] for x in triples]

    def after(run: Sequence[Triple], factor: jax.Array | float, dtype: np.dtype) -> jax.Array:
        """The stored matrix after these steps, times `factor`."""
        product = functools.partial(gemm, transpose_a=is_tall, transpose_b=not is_tall)
        polynomial = _polynomial(
            product(stored, stored, alpha=scale**2, preferred_element_type=held), run
        )
        pair = (stored, polynomial) if is_tall else (polynomial, stored)
        return gemm(*pair, alpha=factor, transpose_b=is_tall, preferred_element_type=dtype)

    gain = 1.0
    for run in earlier:
        # An iterate that is far below `eps` grows by each step's gain. Before `stored` could
        # overflow, that growth moves into the scale.
        growth: jax.Array | float = 1
        if (gain := gain * max(_gain(run), 1)) > _HEADROOM:
            growth, gain = jnp.clip(1 / lax.stop_gradient(scale * _STORED_NORM), 1, gain), 1
        stored, scale = after(run, 1 / growth, held), scale * growth
    if x.dtype in (BF16, F16, F32):
        return after(last, scale, x.dtype)
    return (after(last, jnp.ones_like(scale), F32).astype(scale.dtype) * scale).astype(x.dtype)


def _nominal(size: int) -> int:
    """Which side is the shorter changes only the speed, so a symbolic one counts as long."""
    return 2**31 if jax.export.is_symbolic_dim(size) else size


def _normalized(x: jax.Array, eps: jax.Array) -> Pair:
    """Returns `x / norm` and `norm / (norm + eps)`. No square overflows or underflows."""
    x = x.astype(accumulator_dtype(x.dtype))
    limits = jnp.finfo(x.dtype)
    largest = lax.stop_gradient(jnp.abs(x).max((-2, -1), keepdims=True))
    # Both this and its reciprocal are normal numbers, which no device flushes to zero.
    size = jnp.where(largest > 0, jnp.clip(largest, limits.tiny, 1 / limits.tiny), 1)
    x *= 1 / size
    norm = jnp.sqrt(jnp.where(largest > 0, jnp.square(x).sum((-2, -1), keepdims=True), 1))
    # Past a selection, `accelerate` sees no weight, so no recipe reaches the iteration's products.
    unit = jnp.where(largest == 0, 0, x * (1 / norm))
    return unit, jnp.where(largest > 0, norm / (norm + eps / size), 0)


def _runs(triples: Sequence[Triple]) -> list[Sequence[Triple]]:
    """Cuts the steps into runs that share a Gram matrix. Muon's five make runs of two and three.

    Later steps amplify a run's rounding, so only the last run may have three, if it is not the
    first.
    """
    is_steep = any(abs(a) > _STEEP for a, _, _ in triples)
    most_gain = _MOST_GAIN_IF_STEEP if is_steep else _MOST_GAIN
    runs: list[Sequence[Triple]] = []
    while triples:
        longest = 3 if triples[3:] and not runs else 2
        candidates = (triples[-count:] for count in range(longest, 1, -1))
        run = next((x for x in candidates if _gain(x) <= most_gain), triples[-1:])
        runs, triples = [run, *runs], triples[: -len(run)]
    return runs


def _gain(run: Sequence[Triple]) -> float:
    """These steps multiply a small singular value by so much."""
    return abs(math.prod(a for a, _, _ in run))


def _polynomial(gram: jax.Array, run: Sequence[Triple]) -> jax.Array:
    """The symmetric matrix by which these steps multiply an `x` that has this Gram matrix."""
    product = functools.partial(gemm, transpose_b=True, symmetric=True)
    (a, b, c), *later = run
    z = product(gram, gram, gram, alpha=c, beta=b)
    if not later:
        return _plus_identity(z, a)
    # This step multiplies by `a + z`. The next Gram matrix must not come from that sum, whose
    # rounding would drown a small `z`.
    half = product(gram, z, gram, beta=a)
    rest = _polynomial(product(half, z, half, beta=a), later)
    return product(rest, z, rest, beta=a)


def _plus_identity(x: jax.Array, factor: float) -> jax.Array:
    """XLA updates the diagonal in place, where adding a matrix would be a pass over all of `x`."""
    diagonal, sharding = jnp.arange(x.shape[-1]), sharding_like(jax.typeof(x))
    return x.at[..., diagonal, diagonal].add(factor, unique_indices=True, out_sharding=sharding)
