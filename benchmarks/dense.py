"""The contenders on dense operands."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from benchmarks import checks, cublas
from benchmarks.cases import Case
from benchmarks.contenders import OURS, Contender, carrying, jitted, normal

_PRODUCT_BOUNDS = {"float32": 1e-3, "float64": 1e-13}  # float32 runs as TF32.


def matmul(case: Case) -> dict[str, Contender]:
    batch, m, n, k = case.sizes
    a, b = normal((batch, m, k), case.kind), normal((batch, k, n), case.kind, seed=1)
    error = checks.error_of_product(a, b.mT, _PRODUCT_BOUNDS.get(case.kind, checks.BF16_BOUND))
    runs = {OURS: jitted(jaxgemm.matmul, a, b), "jnp.matmul": jitted(jnp.matmul, a, b)}
    runs["cuBLAS"] = cublas.bmm(a, b)
    return {name: Contender(run, error) for name, run in runs.items()}


def bias_and_gelu(case: Case) -> dict[str, Contender]:
    _, m, n, k = case.sizes
    a, b = normal((m, k), case.kind), normal((k, n), case.kind, seed=1, scale=k**-0.5)
    bias = normal((n,), case.kind, seed=2)

    def expected() -> np.ndarray:
        x = checks.sampled_rows(a) @ checks.sampled_rows(b.T).T
        x += np.asarray(bias).astype(np.float64)[checks.picks(n)]
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    error = checks.error_of_sample(expected)
    ours = jitted(lambda a, b, bias: jaxgemm.gemm(a, b, bias=bias, activation="gelu"), a, b, bias)
    plain = jitted(lambda a, b, bias: jax.nn.gelu(a @ b + bias), a, b, bias)
    return {OURS: Contender(ours, error), "JAX": Contender(plain, checks.loosened(error))}


def axpy(case: Case) -> dict[str, Contender]:
    _, rows, _, cols = case.sizes
    alpha, x = jnp.asarray(0.75), normal((rows, cols), case.kind)
    fresh_y = functools.partial(normal, (rows, cols), case.kind, seed=1)
    error = checks.error_of_sample(
        lambda: float(alpha) * checks.sample(x) + checks.sample(fresh_y()),
        float(jnp.finfo(case.kind).eps),
    )

    def in_place(function: Any) -> Contender:
        step = jax.jit(lambda y, alpha, x: (function(alpha, x, y), None), donate_argnums=0)
        return Contender(carrying(step, fresh_y, alpha, x), lambda result: error(result[0]))

    return {OURS: in_place(jaxgemm.axpy), "JAX": in_place(lambda alpha, x, y: alpha * x + y)}
