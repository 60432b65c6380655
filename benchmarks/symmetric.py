"""Symmetric products and Muon's step. A case's sizes are those of `x`: batch, M and N."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jaxgemm
from benchmarks import checks
from benchmarks.cases import Case
from benchmarks.contenders import F32, OURS, Contender, jitted, normal

_BOUNDS = {"float32": 1e-3, "float32 highest": 1e-5, "float64": 1e-13}
_ITERATION_BOUND = 0.1  # The iteration in bf16 comes within a few percent of the exact one.
_COEFFICIENTS, _STEPS, _EPS = (3.4445, -4.775, 2.0315), 5, 1e-8


def gram(case: Case) -> dict[str, Contender]:
    dtype, _, precision = case.kind.partition(" ")
    x = normal(case.sizes, dtype)
    error = checks.error_of_product(x, x, _BOUNDS.get(case.kind, checks.BF16_BOUND))

    def product(library: Any, x: jax.Array) -> jax.Array:
        return library.matmul(x, x.mT, precision=precision or None)

    theirs = functools.partial(product, jnp)
    functions = {OURS: functools.partial(product, jaxgemm), "JAX": theirs}
    functions["accelerate"] = jaxgemm.accelerate(theirs)
    return {name: Contender(jitted(function, x), error) for name, function in functions.items()}


def newton_schulz(x: jax.Array) -> jax.Array:
    """`jaxgemm.orthogonalize` of wide matrices, in plain JAX and in `x`'s dtype."""
    a, b, c = _COEFFICIENTS
    x /= (jnp.linalg.norm(x.astype(F32), axis=(-2, -1), keepdims=True) + _EPS).astype(x.dtype)
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def orthogonalize(case: Case) -> dict[str, Contender]:
    x = normal(case.sizes, case.kind)

    @functools.cache
    def expected() -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return jax.jit(lambda x: newton_schulz(x[-1].astype(F32)))(x)

    def error(out: jax.Array) -> float:
        return checks.distance(out[-1], expected()) / _ITERATION_BOUND

    functions = {OURS: jaxgemm.orthogonalize, "JAX": newton_schulz}
    return {name: Contender(jitted(function, x), error) for name, function in functions.items()}
