"""The contenders on float32 and complex64, which show their errors beside their times."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from benchmarks import checks
from benchmarks.cases import Case
from benchmarks.contenders import F32, OURS, Contender, jitted, normal

PEER = "jnp.matmul"
_BOUNDS = {"highest": 1e-5, "default": 1e-3}


def matmul(case: Case) -> dict[str, Contender]:
    """The label starts with the precision, and may go on with "positive", "wild" or "adjoint"."""
    (batch, m, n, k), (precision, *data) = case.sizes, case.label.split(", ")
    a, b = _operand((batch, m, k), case.kind, 0), _operand((batch, k, n), case.kind, 2)
    if "positive" in data:
        a, b = abs(a), abs(b)
    if "wild" in data:  # Each operand is large just where the other is small.
        scales = np.where(np.arange(k) % 2, 2.0**25, 2.0**-25).astype(F32)
        a, b = a * scales, b / scales[:, None]

    def view(x: jax.Array) -> jax.Array:
        return x.conj().mT if "adjoint" in data else x

    stored = view(a)

    @functools.cache
    def expected() -> np.ndarray:
        return _rows(a) @ _rows(b.mT).T

    def contender(function: Callable[..., jax.Array]) -> Contender:
        errors = []

        def error(out: jax.Array) -> float:
            difference = _rows(out)[:, checks.picks(n)] - expected()
            errors.append(float(np.linalg.norm(difference) / np.linalg.norm(expected())))
            return errors[0] / _BOUNDS[precision]

        def product(x: jax.Array, y: jax.Array) -> jax.Array:
            return function(view(x), y, precision=precision)

        run = jitted(product, stored, b)
        return Contender(run, error, remark=lambda: f" (error {errors[0]:.1e})")

    return {OURS: contender(jaxgemm.matmul), PEER: contender(jnp.matmul)}


def _operand(shape: tuple[int, ...], kind: str, seed: int) -> jax.Array:
    real = normal(shape, F32, seed)
    return real if kind == "float32" else jax.lax.complex(real, normal(shape, F32, seed + 1))


def _rows(x: Any) -> np.ndarray:
    """Some rows of a batch's last matrix, in 64 bits."""
    return np.asarray(_picked(x)).astype(np.promote_types(x.dtype, np.float64))


@jax.jit
def _picked(x: jax.Array) -> jax.Array:
    return x[-1, checks.picks(x.shape[1])]
