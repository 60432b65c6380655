"""The contenders on grouped products."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgemm
from benchmarks import checks, cublas
from benchmarks.cases import Case
from benchmarks.contenders import BF16, OURS, Contender, jitted, normal

_ours = functools.partial(jaxgemm.ragged_dot, preferred_element_type=BF16)


def operands(case: Case) -> tuple[jax.Array, jax.Array, jax.Array]:
    groups, m, n, k = case.sizes
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(m, rng.dirichlet([4] * groups)).astype(np.int32)
    return normal((m, k)), normal((groups, k, n), seed=1), jnp.asarray(sizes)


def error_of(x: Any, w: Any, sizes: jax.Array) -> checks.Error:
    def expected() -> np.ndarray:
        groups = np.repeat(np.arange(len(sizes)), np.asarray(sizes))[checks.picks(x.shape[0])]
        columns = checks.sampled_rows(w.mT, every_member=True)
        rows = zip(groups, checks.sampled_rows(x), strict=True)
        return np.stack([columns[group] @ row for group, row in rows])

    return checks.error_of_sample(expected)


def ragged_dot(case: Case) -> dict[str, Contender]:
    given = operands(case)
    runs = {OURS: jitted(_ours, *given), "lax.ragged_dot": jitted(lax.ragged_dot, *given)}
    runs["torch._grouped_mm"] = cublas.grouped_mm(*given)
    error = error_of(*given)
    return {name: Contender(run, error) for name, run in runs.items()}


def quantized_experts(case: Case) -> dict[str, Contender]:
    x, w, sizes = operands(case)
    if case.kind == "block FP8":
        a, b = jaxgemm.quantize(x, "fp8_1x128"), jaxgemm.quantize(w, "fp8_128x128", axis=-2)
        ours = jitted(_ours, a, b, sizes)
    else:
        a, b = x, jaxgemm.quantize(w, case.kind, axis=-2)
        ours = jitted(_ours, a, jaxgemm.prepare(b), sizes)
    return {
        OURS: Contender(ours, error_of(a, b, sizes)),
        "jaxgemm bf16": Contender(jitted(_ours, x, w, sizes), error_of(x, w, sizes)),
    }
