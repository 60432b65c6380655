"""The public `axpy`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgemm._api.inlined import inlined_jit
from jaxgemm._api.promotion import ResultType
from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._arrays.limits import check_axes
from jaxgemm._primitives import axpy as primitive
from jaxgemm._spec.errors import ShapeError
from jaxgemm._spec.formats import BF16, F16, F32


def axpy(alpha: ArrayLike, x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`alpha * x + y`, computed in float32 (or float64) and rounded once to the dtype of `y`.

    Under `jit` with `y` donated, the result takes the place of `y`.

    Args:
        alpha: A real scalar, which may be traced. Its dtype does not affect the result's.
        x: A bfloat16, float16, float32 or float64 array.
        y: An array with the shape and dtype of `x`.

    Returns:
        An array with the shape and dtype of `y`.

    Raises:
        ShapeError: If the shapes of `x` and `y` differ.
        TypeError: If their dtypes differ or are none of those, or `alpha` is no real scalar.

    Examples:
        >>> jaxgemm.axpy(0.5, jnp.array([2.0, 4.0]), jnp.ones(2))
        Array([2., 3.], dtype=float32)
    """
    return _axpy(*(v if isinstance(v, jax.Array) else jnp.asarray(v) for v in (alpha, x, y)))


@inlined_jit
def _axpy(alpha: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    if x.shape != y.shape:
        raise ShapeError(
            f"axpy needs x and y of one shape, but they are {x.shape} and {y.shape}. "
            "Use `jnp.broadcast_to`."
        )
    if x.dtype != y.dtype or x.dtype not in (BF16, F16, F32, np.float64):
        raise TypeError(
            "axpy needs x and y of one dtype, among bfloat16, float16, float32 and float64, but "
            f"they are {x.dtype} and {y.dtype}. Convert them with `astype`."
        )
    if alpha.ndim > 0 or jnp.iscomplexobj(alpha):
        raise TypeError(
            f"axpy needs a real scalar alpha, but it is {alpha.dtype}{list(alpha.shape)}. "
            "For an alpha per row, use `jax.vmap`."
        )
    check_axes(y)
    result = ResultType(y.dtype, all(v.weak_type for v in (alpha, x, y)))
    return result.mark(primitive.axpy(alpha.astype(accumulator_dtype(y.dtype)), x, y))
