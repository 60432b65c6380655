"""Takes a public product to the primitive: promotes its operands, and reduces each alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxgemm._api.blocked_axis import in_stored_order, warn_of_wrong_axis
from jaxgemm._api.inlined import inlined_jit
from jaxgemm._api.promotion import Factor, ResultRule, promote, result_type
from jaxgemm._api.quantize import dequantize
from jaxgemm._api.signatures import OutSharding
from jaxgemm._arrays.blocks import Operand
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.limits import check_axes, check_product
from jaxgemm._primitives.product import bind
from jaxgemm._program.product import Product
from jaxgemm._program.symmetry import Symmetry
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import Axes, Labels, oriented
from jaxgemm._spec.jax_probes import transposition_between
from jaxgemm._spec.precision import Precision


def as_factor(x: object) -> Factor:
    if isinstance(x, ScaledArray):
        x._checked_blocks()
    elif x is None or isinstance(x, list | tuple | str):
        raise TypeError(
            f"An operand must be an array or a ScaledArray, not {type(x).__name__}. "
            "Convert it with `jnp.asarray`, or join ScaledArrays with `jaxgemm.stack`."
        )
    factor = x if isinstance(x, Factor) else jnp.asarray(x)
    check_axes(factor)
    return factor


def unless_repeated(a: Factor, b: Factor, axes: Axes) -> tuple[Factor | None, Axes]:
    """Returns `b` and the axes. If the product is a Gram matrix, None stands for `a` again.

    Call it before a `jit`, inside which two arguments are never known to be one array.
    """
    if isinstance(a, ScaledArray) or (order := transposition_between(a, b)) is None:
        return b, axes
    of_a = axes._replace(rhs=tuple(axes.rhs[order.index(axis)] for axis in range(a.ndim)))
    return (None, of_a) if Symmetry.of_gram(of_a, a.dtype) else (b, axes)


@functools.partial(inlined_jit, static_argnums=(*range(2, 8), 9, 10))
def multiply(
    a: Factor,
    b: Factor | None,
    axes: Axes,
    precision: Precision,
    preferred: DTypeLike | None,
    out_sharding: OutSharding,
    kernel: str | None,
    result_rule: ResultRule,
    epilogue: Epilogue | None = None,
    yields: bool = False,
    symmetric: bool = False,
) -> jax.Array:
    """`b` is None as in `unless_repeated`. `symmetric` is a promise about the last two axes."""
    symmetry = None
    if b is None:
        assert not isinstance(a, ScaledArray)
        b, symmetry = a, Symmetry.of_gram(axes, a.dtype, None if symmetric else epilogue)
    if symmetric and not symmetry:
        symmetry = Symmetry.of_last_two(axes.out)
    result = result_type((a, b), preferred, result_rule)
    dtype = result.dtype
    a, b = promote(a, b, dtype)
    a, lhs = _without_private_axes(a, axes.lhs, axes.rhs + axes.out, dtype)
    b, rhs = _without_private_axes(b, axes.rhs, axes.lhs + axes.out, dtype)
    axes = Axes(lhs, rhs, axes.out)
    check_product(a, b, axes)
    warn_of_wrong_axis(a, b, axes)
    a, b, axes = in_stored_order(a, b, axes, precision)
    a, b = promote(a, b, dtype)
    (a_stored, lhs), (b_stored, rhs) = stored(a, axes.lhs), stored(b, axes.rhs)
    axes = Axes(lhs, rhs, axes.out)
    op = Product.of(a_stored, b_stored, axes, dtype, precision, epilogue=epilogue, kernel=kernel)
    return result.mark(bind(op.replace(yields=yields, symmetry=symmetry), out_sharding)[0])


def _without_private_axes(
    x: Factor, labels: Labels, elsewhere: Labels, result: np.dtype
) -> tuple[Factor, Labels]:
    """Drops or sums the axes that only this operand has, and takes diagonals of repeated ones."""
    kept = tuple(label for label in dict.fromkeys(labels) if label in elsewhere)
    if kept == labels:
        return x, labels
    private = [axis for axis, label in enumerate(labels) if label not in elsewhere]
    if len(kept) + len(private) == len(labels) and all(x.shape[axis] == 1 for axis in private):
        if not isinstance(x, ScaledArray):
            return jnp.squeeze(x, private), kept
        if max(private) < x.ndim - 2:
            return x[tuple(0 if axis in private else slice(None) for axis in range(x.ndim))], kept
    dense = dequantize(x) if isinstance(x, ScaledArray) else x
    wide = result if result.itemsize > dense.dtype.itemsize else dense.dtype
    return jnp.einsum(dense.astype(wide), labels, kept), kept


def stored(x: Factor, labels: Labels) -> tuple[Operand, Labels]:
    if not isinstance(x, ScaledArray):
        return x, labels
    return x._blocks, oriented(labels, x._transposed)
