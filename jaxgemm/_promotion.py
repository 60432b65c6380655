"""The dtypes that a product's operands are multiplied in, and that its result has."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxgemm._formats import BF16, F32
from jaxgemm._scaled_array import ScaledArray

Factor = jax.Array | ScaledArray
ResultRule = Callable[[jax.Array, jax.Array], Any]


def lax_result_type(a: jax.Array, b: jax.Array) -> np.dtype:
    """`lax.dot_general` does not promote as `jnp` does: it picks the wider of the two types."""
    if a.dtype == b.dtype:
        return a.dtype
    vectors = (jax.ShapeDtypeStruct((1,), x.dtype) for x in (a, b))
    return jax.eval_shape(lax.dot, *vectors).dtype


def promote(
    a: Factor, b: Factor, preferred: DTypeLike | None, result_rule: ResultRule
) -> tuple[Factor, Factor, np.dtype]:
    """Returns the operands, the dense ones in one dtype, and the result's dtype."""
    common, result = product_types(a, b, preferred, result_rule)
    a, b = (x if isinstance(x, ScaledArray) else x.astype(common) for x in (a, b))
    return a, b, result


def product_types(
    a: Factor, b: Factor, preferred: DTypeLike | None, result_rule: ResultRule
) -> tuple[np.dtype, np.dtype]:
    """The dtype that the dense operands are multiplied in, and the result's."""
    if isinstance(a, ScaledArray) or isinstance(b, ScaledArray):
        dense = [x.dtype for x in (a, b) if not isinstance(x, ScaledArray)]
        common, default = _types_beside_scaled(*dense) if dense else (F32, F32)
        result = default if preferred is None else jax.dtypes.canonicalize_dtype(preferred)
        if not jnp.issubdtype(result, jnp.inexact):
            raise TypeError(
                f"A block-scaled product gives floats, so its result cannot be {result}."
            )
    else:
        result = jax.dtypes.canonicalize_dtype(
            result_rule(a, b) if preferred is None else preferred
        )
        common = _common_type(a, b, result)
    return common, result


def _types_beside_scaled(dense: np.dtype) -> tuple[np.dtype, np.dtype]:
    """What a dense operand is multiplied in, and the default result. Activations never narrow."""
    if jax.dtypes.itemsize_bits(dense) <= 8:
        return BF16, F32
    return (dense, dense) if jnp.issubdtype(dense, jnp.inexact) else (F32, F32)


def _common_type(a: jax.Array, b: jax.Array, result: np.dtype) -> np.dtype:
    if a.dtype == b.dtype:
        return a.dtype
    # `jnp` refuses to promote 8-bit floats; `lax.dot_general` takes them. bf16 holds them all.
    narrow_floats_widened = (
        BF16 if jnp.issubdtype(x, jnp.floating) and jax.dtypes.itemsize_bits(x) <= 8 else x
        for x in (a.dtype, b.dtype, result)
    )
    if a.weak_type != b.weak_type and result in (a.dtype, b.dtype):
        return result
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*narrow_floats_widened)
