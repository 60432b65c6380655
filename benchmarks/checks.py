"""How far a result is from what it must equal, as a multiple of what is allowed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from benchmarks import cublas

Error = Callable[[Any], float]
BF16_BOUND = 4e-3
_SAMPLED = 96  # Rows and columns of each result that are checked in float64.


def picks(size: int, count: int = _SAMPLED) -> np.ndarray:
    """The indices that are checked, both edges included."""
    return np.linspace(0, size - 1, count).astype(np.int32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _rows(x: Any, every_member: bool, transposed: bool) -> jax.Array:
    x = x if every_member or x.ndim == 2 else x[-1]
    x = x.mT if transposed else x
    x = x[..., picks(x.shape[-2]), :]
    return jaxgemm.dequantize(x) if isinstance(x, jaxgemm.ScaledArray) else x


def sampled_rows(x: Any, every_member: bool = False, transposed: bool = False) -> np.ndarray:
    """Some rows of a matrix, or of a batch's last matrix, in float64."""
    return np.asarray(_rows(x, every_member, transposed)).astype(np.float64)


def sample(x: Any) -> np.ndarray:
    """Those rows and columns of a result that are checked."""
    rows = sampled_rows(x if isinstance(x, jax.Array) else cublas.to_jax(x))
    return rows[:, picks(rows.shape[1])]


def error_of_sample(expected: Callable[[], np.ndarray], bound: float = BF16_BOUND) -> Error:
    expected = functools.cache(expected)
    return lambda out: float(
        np.linalg.norm(sample(out) - expected()) / np.linalg.norm(expected()) / bound
    )


def error_of_product(a: Any, b: Any, bound: float = BF16_BOUND) -> Error:
    """Compares a sample of `a @ b.mT` with NumPy."""
    return error_of_sample(lambda: sampled_rows(a) @ sampled_rows(b).T, bound)


def loosened(error: Error) -> Error:
    """For plain JAX expressions, which round to bf16 several times."""
    return lambda out: error(out) / 4


@jax.jit
def _distance(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.sqrt(jnp.square(actual - expected).sum() / jnp.square(expected).sum())


def distance(actual: Any, expected: Any) -> float:
    """The worst relative error among the arrays of two pytrees. It is NaN if any is."""
    return float(np.max(jax.device_get(jax.tree.leaves(jax.tree.map(_distance, actual, expected)))))
