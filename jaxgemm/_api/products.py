"""The public products: `matmul`, `dot_general`, and `einsum` as a chain of products of two."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike
from opt_einsum import parser

from jaxgemm._api.inlined import inlined_jit
from jaxgemm._api.multiply import as_factor, multiply, unless_repeated
from jaxgemm._api.promotion import Factor, jnp_rule, lax_rule, result_type
from jaxgemm._api.quantize import dequantize
from jaxgemm._api.signatures import OutSharding, Shape, dot_general_axes, einsum_labels, matmul_axes
from jaxgemm._primitives.bilinear import ANY_SHARDING
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import Axes, DimensionNumbers, Labels
from jaxgemm._spec.precision import Precision, resolve_precision

Optimize = str | bool | list[tuple[int, ...]]
# Each entry names the operands to take off the list. Their product is appended to it.
_Path = tuple[tuple[int, ...], ...]


def matmul(
    a: ArrayLike | ScaledArray,
    b: ArrayLike | ScaledArray,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    kernel: str | None = None,
) -> jax.Array:
    """`jnp.matmul`, where either operand may be a ScaledArray.

    Args:
        a: `[..., M, K]` or `[K]`.
        b: `[..., K, N]` or `[K]`. For a weight stored `[N, K]`, pass `w.mT`, which copies nothing.
        precision: As in JAX. "highest" keeps block-scaled operands off the FP8 tensor cores.
        preferred_element_type: The result's dtype. By default it is JAX's for dense operands, and
            float32 for scaled x scaled. For dense x scaled it is the dense operand's, or float32
            if that is an 8-bit or integer type.
        out_sharding: As in JAX, for meshes with Explicit axes.
        kernel: One of `kernels()`, to use instead of the cost model's choice.

    Returns:
        `[..., M, N]`, with the batch axes broadcast. A 1-D operand leaves its axis out.

    Raises:
        ShapeError: If the summed axes differ, or the batch axes do not broadcast.
        TypeError: If an operand is no array, such as a list.
        ValueError: If an operand is a scalar, or `precision` or `kernel` is unknown.
        CannotRun: If `kernel` cannot run this product. A CPU raises that too.

    Examples:
        >>> x, w = jnp.ones((1, 64), jnp.bfloat16), jnp.ones((2, 64), jnp.bfloat16)
        >>> jaxgemm.matmul(x, w.mT)
        Array([[64, 64]], dtype=bfloat16)
        >>> jaxgemm.matmul(x, jaxgemm.quantize(w, "mxfp4").mT)
        Array([[64, 64]], dtype=bfloat16)
    """
    a, b = as_factor(a), as_factor(b)
    axes = matmul_axes(a.shape, b.shape)
    options = resolve_precision(precision), preferred_element_type, out_sharding, kernel
    return multiply(a, *unless_repeated(a, b, axes), *options, jnp_rule)


def dot_general(
    lhs: ArrayLike | ScaledArray,
    rhs: ArrayLike | ScaledArray,
    dimension_numbers: DimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """`lax.dot_general`, where either operand may be a ScaledArray.

    Flax layers take it as `dot_general=jaxgemm.dot_general`.

    Args:
        lhs: The first operand.
        rhs: The second operand.
        dimension_numbers: `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
        precision: As in `matmul`.
        preferred_element_type: As in `matmul`.
        out_sharding: As in `matmul`.

    Returns:
        An array with the batch axes, then the other axes of `lhs`, then those of `rhs`.

    Raises:
        ShapeError: If an axis is out of range or named twice, or paired axes differ in size.
        TypeError: If `dimension_numbers` has another form, or an operand is no array.
        ValueError: If `precision` is unknown.

    Examples:
        >>> x, w = jnp.ones((1, 4)), jnp.ones((2, 4))
        >>> jaxgemm.dot_general(x, w, (((1,), (1,)), ((), ())))
        Array([[4., 4.]], dtype=float32)
    """
    a, b = as_factor(lhs), as_factor(rhs)
    axes = dot_general_axes(dimension_numbers, a.shape, b.shape)
    options = resolve_precision(precision), preferred_element_type, out_sharding, None
    return multiply(a, *unless_repeated(a, b, axes), *options, lax_rule)


def einsum(
    subscripts: str | ArrayLike | ScaledArray,
    *operands: object,
    out: None = None,
    optimize: Optimize = "auto",
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """`jnp.einsum`, where any operand may be a ScaledArray.

    It multiplies three or more operands in pairs, and rounds each step to the result's dtype.

    Args:
        subscripts: Such as "bij,jk->bik". In the form with sublists, the first operand.
        *operands: The operands. In the form with sublists, each is followed by its list of
            integers, and the result's may come last: `einsum(a, [0, 1], b, [1, 2], [0, 2])`.
        out: Must be None, as in JAX.
        optimize: As in JAX: the order in which to multiply three or more operands.
        precision: As in `matmul`.
        preferred_element_type: As in `matmul`.
        out_sharding: As in `matmul`.

    Returns:
        An array with the axes that the subscripts give the result.

    Raises:
        ShapeError: If axes with one label differ in size, other than by a size of 1.
        TypeError: If an operand is no array.
        ValueError: If the subscripts do not fit the operands, or `precision` is unknown.
        NotImplementedError: If `out` is given.

    Examples:
        >>> queries, keys = jnp.ones((2, 8, 4, 16)), jnp.ones((2, 6, 4, 16))
        >>> jaxgemm.einsum("bqhd,bkhd->bhqk", queries, keys).shape
        (2, 4, 8, 6)
    """
    if out is not None:
        raise NotImplementedError("einsum takes no `out`, and neither does JAX's. Use its result.")
    if not isinstance(subscripts, str):
        subscripts, operands = _from_sublists((subscripts, *operands))
    options = resolve_precision(precision), preferred_element_type, out_sharding
    factors = [as_factor(x) for x in operands]
    shapes = [x.shape for x in factors]
    terms, labels = einsum_labels(subscripts, shapes)
    if len(terms) == 2:
        b, axes = unless_repeated(factors[0], factors[1], Axes(terms[0], terms[1], labels))
        if b is None:
            return multiply(factors[0], None, axes, *options, None, jnp_rule)
    path = _path(terms, labels, shapes, optimize) if len(terms) > 2 else ()
    return _contract(factors, terms, labels, path, *options)


def _from_sublists(arguments: Sequence[object]) -> tuple[str, tuple[object, ...]]:
    try:
        return parser.convert_interleaved_input(arguments)
    except (TypeError, KeyError):
        raise ValueError(
            "einsum takes subscripts such as 'ij,jk->ik' and then the operands, or each operand "
            "followed by a list of integers and last the output's list of some of those, as in "
            f"(a, [0, 1], b, [1, 2], [0, 2]), not {[type(x).__name__ for x in arguments]}."
        ) from None


def _path(
    terms: Sequence[Labels], out: Labels, shapes: Sequence[Shape], optimize: Optimize
) -> _Path:
    # Only the order depends on these sizes, so a guess serves for a symbolic one.
    guesses = ([8 if jax.export.is_symbolic_dim(n) else n for n in shape] for shape in shapes)
    types: list[Any] = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in guesses]
    *inputs, result = ("".join(map(parser.get_symbol, labels)) for labels in (*terms, out))
    path, _ = jnp.einsum_path(f"{','.join(inputs)}->{result}", *types, optimize=optimize)
    return tuple(map(tuple, path))


@functools.partial(inlined_jit, static_argnums=range(1, 7))
def _contract(
    operands: list[Factor],
    terms: tuple[Labels, ...],
    out: Labels,
    path: _Path,
    precision: Precision,
    preferred: DTypeLike | None,
    out_sharding: OutSharding,
) -> jax.Array:
    result = result_type(operands, preferred, jnp_rule)
    if len(operands) == 1:
        x = dequantize(operands[0]) if isinstance(operands[0], ScaledArray) else operands[0]
        return jnp.einsum(
            x, terms[0], out, preferred_element_type=preferred, out_sharding=out_sharding
        )
    pending = list(zip(operands, terms, strict=True))

    def product(a: Factor, b: Factor, axes: Axes, sharding: OutSharding) -> jax.Array:
        return multiply(a, b, axes, precision, result.dtype, sharding, None, jnp_rule)

    for taken in path:
        pending += reversed([pending.pop(i) for i in sorted(taken, reverse=True)])
        for _ in range(min(len(taken) - 1, len(pending) - 2)):
            (b, rhs), (a, lhs) = pending.pop(), pending.pop()
            needed = set(out).union(*(labels for _, labels in pending))
            kept = tuple(label for label in dict.fromkeys(lhs + rhs) if label in needed)
            pending.append((product(a, b, Axes(lhs, rhs, kept), ANY_SHARDING), kept))
        if len(pending) == 2:
            break
    (a, lhs), (b, rhs) = pending
    return result.mark(product(a, b, Axes(lhs, rhs, out), out_sharding))


ScaledArray._matmul = matmul
