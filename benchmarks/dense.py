"""The contenders on dense operands."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from benchmarks import checks, cublas
from benchmarks.cases import Case
from benchmarks.contenders import F32, OURS, Contender, carrying, jitted, may_yield, normal

_PRODUCT_BOUNDS = {"float32": 1e-3, "float64": 1e-13}  # float32 runs as TF32.
LAYER_PRODUCTS = {"y": "tk,kn->tn", "dx": "tn,kn->tk", "dw": "tk,tn->kn"}


def matmul(case: Case) -> dict[str, Contender]:
    batch, m, n, k = case.sizes
    a, b = normal((batch, m, k), case.kind), normal((batch, k, n), case.kind, seed=1)
    error = checks.error_of_product(a, b.mT, _PRODUCT_BOUNDS.get(case.kind, checks.BF16_BOUND))
    return {
        OURS: may_yield(jaxgemm.matmul, a, b, error=error),
        "jnp.matmul": Contender(jitted(jnp.matmul, a, b), error),
        "cuBLAS": Contender(cublas.bmm(a, b), error),
    }


def layer(case: Case) -> dict[str, Contender]:
    """One of the three products of training `y = x @ w`."""
    sizes, subscripts = dict(zip("tnk", case.sizes[1:], strict=True)), LAYER_PRODUCTS[case.kind]
    terms = subscripts.partition("->")[0].split(",")
    a, b = (normal(tuple(map(sizes.get, term)), seed=seed) for seed, term in enumerate(terms))
    flips = case.kind == "dw", case.kind == "dx"
    error = checks.error_of_sample(
        lambda: (
            checks.sampled_rows(a, transposed=flips[0])
            @ checks.sampled_rows(b, transposed=not flips[1]).T
        )
    )
    return {
        OURS: may_yield(functools.partial(jaxgemm.einsum, subscripts), a, b, error=error),
        "JAX": Contender(jitted(functools.partial(jnp.einsum, subscripts), a, b), error),
        "cuBLAS": Contender(cublas.mm(a, b, *flips), error),
    }


def accumulate(case: Case) -> dict[str, Contender]:
    """A weight's gradient, added to a float32 sum in place."""
    _, m, n, k = case.sizes
    x, dy = normal((k, m), case.kind), normal((k, n), case.kind, seed=1)
    fresh_sum = functools.partial(normal, (m, n), F32, seed=2, scale=k**0.5)

    def expected() -> np.ndarray:
        rows, cols = (checks.sampled_rows(operand, transposed=True) for operand in (x, dy))
        return rows @ cols.T + checks.sample(fresh_sum())

    error = checks.error_of_sample(expected, 1e-4)

    def in_place(function: Any) -> Contender:
        step = jax.jit(lambda c, x, dy: (function(x.T, dy, c), None), donate_argnums=0)
        return Contender(carrying(step, fresh_sum, x, dy), lambda result: error(result[0]))

    return {
        OURS: in_place(jaxgemm.gemm),
        "JAX": in_place(lambda a, b, c: c + jnp.matmul(a, b, preferred_element_type=F32)),
        "cuBLAS": Contender(cublas.add_product(fresh_sum(), x, dy), error),
    }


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
