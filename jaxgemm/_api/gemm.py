"""The public product with a fused epilogue."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._api.inlined import inlined_jit
from jaxgemm._api.multiply import as_factor, multiply, unless_repeated
from jaxgemm._api.promotion import Factor, jnp_rule, result_type
from jaxgemm._api.signatures import Shape, matmul_axes
from jaxgemm._arrays.epilogue import ACTIVATIONS, Epilogue, accumulator_dtype
from jaxgemm._primitives.bilinear import ANY_SHARDING
from jaxgemm._program.symmetry import Symmetry
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import Axes, oriented
from jaxgemm._spec.errors import ShapeError
from jaxgemm._spec.precision import Precision, resolve_precision


def gemm(
    a: ArrayLike | ScaledArray,
    b: ArrayLike | ScaledArray,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    kernel: str | None = None,
    symmetric: bool = False,
) -> jax.Array:
    """`activation(alpha * a @ b + beta * c + bias)` in one launch, rounded once.

    `c`, `bias`, `alpha` and `beta` each broadcast to the shape of `a @ b`, may be traced, and have
    gradients.

    Args:
        a: `[..., M, K]` or `[K]`, dense or a ScaledArray.
        b: `[..., K, N]` or `[K]`, dense or a ScaledArray.
        c: An array to add, such as a residual or an accumulated gradient.
        alpha: The product's factor.
        beta: The factor of `c`, if that is given. Zero ignores NaN and Inf in `c`, as in BLAS.
        bias: A second array to add, usually `[N]`.
        activation: None, "relu", "silu", "gelu" (the tanh form, as `jax.nn.gelu`) or
            "gelu_exact" (the erf form).
        transpose_a: Multiplies by `a.mT`, without a copy.
        transpose_b: Multiplies by `b.mT`, without a copy.
        precision: As in `matmul`.
        preferred_element_type: The result's dtype. By default it is the expression's in JAX.
        kernel: As in `matmul`.
        symmetric: A promise that the result equals its own transpose. The result is then its lower
            triangle, mirrored, and a GPU computes only that. A product of an array with its own
            transpose needs no promise, unless it has a `c` or a `bias`.

    Returns:
        An array with the shape of `a @ b`.

    Raises:
        ShapeError: If the shapes do not fit, or a `symmetric` result is not square.
        TypeError: If `c`, `bias`, `alpha` or `beta` is neither a dense array nor a number.
        ValueError: If `activation` is unknown, or where `matmul` raises it.

    Examples:
        >>> x, w = jnp.ones((1, 4)), jnp.ones((2, 4))  # The weight is stored [out, in].
        >>> jaxgemm.gemm(x, w, bias=jnp.array([1.0, -9.0]), activation="relu", transpose_b=True)
        Array([[5., 0.]], dtype=float32)
    """
    if activation not in (None, *ACTIVATIONS):
        raise ValueError(
            f"Unknown activation {activation!r}. Use None, {', '.join(map(repr, ACTIVATIONS))}."
        )
    a, b = as_factor(a), as_factor(b)
    lhs, rhs, out = matmul_axes(oriented(a.shape, transpose_a), oriented(b.shape, transpose_b))
    axes = Axes(oriented(lhs, transpose_a), oriented(rhs, transpose_b), out)
    shape = axes.out_shape(a.shape, b.shape)
    if symmetric and (min(a.ndim, b.ndim) < 2 or shape[-2] != shape[-1]):
        raise ShapeError(
            f"`symmetric=True` needs a result of square matrices, but operands of shapes {a.shape} "
            f"and {b.shape} give {shape}. Check `transpose_a` and `transpose_b`, or leave it out."
        )

    terms: dict[str, ArrayLike] = {"alpha": alpha}
    terms |= {} if c is None else {"beta": beta, "c": c}
    terms |= {} if bias is None else {"bias": bias}
    for name, term in terms.items():
        check_term(name, term, shape)
    # Terms that change nothing are left out, but still count toward the result's dtype.
    idle = [name for name in ("alpha", "beta") if _is_python(terms.get(name), 1)]
    idle += ["beta", "c"] if _is_python(beta, 0) else []
    options = resolve_precision(precision), preferred_element_type, kernel, bool(symmetric)
    other, axes = unless_repeated(a, b, axes)
    return _gemm(a, other, terms, tuple(idle), activation, axes, *options)


def _is_python(term: object, number: int) -> bool:
    return isinstance(term, int | float) and term == number


def check_term(name: str, term: object, result: Shape) -> None:
    if not isinstance(term, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"`{name}` must be a dense array or a number, not {type(term).__name__}.")
    shape = np.shape(term)
    pairs = zip(reversed(shape), reversed(result), strict=False)
    if len(shape) > len(result) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ShapeError(
            f"`{name}` has shape {shape}, which does not broadcast to the product's {result}. "
            "Reshape it, or add batch axes with `jax.vmap`."
        )


@functools.partial(inlined_jit, static_argnums=range(3, 10))
def _gemm(
    a: Factor,
    b: Factor | None,
    terms: dict[str, jax.Array],
    idle: tuple[str, ...],
    activation: str | None,
    axes: Axes,
    precision: Precision,
    preferred: DTypeLike | None,
    kernel: str | None,
    symmetric: bool,
) -> jax.Array:
    terms = {name: jnp.asarray(term) for name, term in terms.items()}
    result = result_type((a, a if b is None else b), preferred, jnp_rule)
    if preferred is None:
        product_type = np.zeros((), result.dtype).item() if result.weak else result.dtype
        # GELU and SiLU turn integers into floats, as a Python float does.
        fraction = [1.0] if activation not in (None, "relu") else []
        result = jnp_rule([product_type, *terms.values(), *fraction], None)
    dtype = result.dtype
    fuses = jnp.issubdtype(dtype, jnp.floating)
    wide = accumulator_dtype(dtype) if fuses else jnp.result_type(dtype, *terms.values())

    def fitted(name: str, term: jax.Array) -> jax.Array:
        term = term.astype(wide) if name in ("alpha", "beta") else term
        return jnp.expand_dims(term, range(len(axes.out) - term.ndim))

    fields = {name: fitted(name, term) for name, term in terms.items() if name not in idle}
    epilogue = Epilogue(**fields, activation=activation)
    product = functools.partial(
        multiply, a, b, axes, precision, dtype, ANY_SHARDING, kernel, jnp_rule
    )
    if fuses:
        return result.mark(product(epilogue, False, symmetric))
    out = epilogue.apply(product().astype(wide)).astype(dtype)
    return result.mark(Symmetry.of_last_two(axes.out).mirrored(out, axes.out) if symmetric else out)
