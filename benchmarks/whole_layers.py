"""The contenders on `mlp` and `moe`. A case's kind is its weights' format, then "+", its recipe."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgemm
from benchmarks import checks
from benchmarks.cases import Case
from benchmarks.contenders import BF16, CUBLAS, F32, OURS, Contender, jitted, normal

READ = "one read"
_BOUND, _RECIPE_BOUND = 2e-2, 0.1
_READ_ROW = 2048


def _weights(case: Case, *experts: int) -> tuple[list[Any], list[jax.Array], str | None]:
    """Gate, up and down as the case has them, the same numbers in bf16, and the recipe."""
    (format, _, recipe), (*_, n, d) = case.kind.partition("+"), case.sizes
    shapes = enumerate([(d, n), (d, n), (n, d)], 1)
    ours = dense = [normal((*experts, *x), seed=i, scale=x[0] ** -0.5) for i, x in shapes]
    if format != "bfloat16":
        ours = [jaxgemm.prepare(jaxgemm.quantize(w, format, axis=-2)) for w in dense]
        dense = [jaxgemm.dequantize(w, BF16) for w in ours]
    return ours, dense, recipe or None


def _run(
    case: Case, layer: Callable[..., jax.Array], x: jax.Array, *more: Any, **options: Any
) -> Any:
    def step(dy: jax.Array, *arguments: Any) -> Any:
        out, pullback = jax.vjp(layer, *arguments)
        return out, pullback(dy)

    if case.trains:
        return jitted(step, normal(x.shape, seed=9), x, *more, **options)
    return jitted(layer, x, *more, **options)


def _checked(run: Callable[[], Any], expected: Callable[[], Any], recipe: str | None) -> Contender:
    bound = _RECIPE_BOUND if recipe else _BOUND
    return Contender(run, lambda out: checks.distance(out, expected()) / bound)


def _swiglu(dot: Any, x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return dot(jax.nn.silu(dot(x, gate)) * dot(x, up), down)


def mlp(case: Case) -> dict[str, Contender]:
    x, (ours, dense, recipe) = normal((case.sizes[1], case.sizes[3])), _weights(case)
    plain = _run(case, functools.partial(_swiglu, jnp.matmul), x, *dense)
    run = _run(case, functools.partial(jaxgemm.mlp, recipe=recipe), x, *ours)
    return {OURS: _checked(run, plain, recipe), "jnp": _checked(plain, plain, None)}


def _expert_by_expert(experts: np.ndarray, x: jax.Array, scores: jax.Array, *weights: Any) -> Any:
    """The same layer in plain JAX, with each expert's rows padded to the longest group."""
    choices = [np.flatnonzero(experts == e) for e in range(len(weights[0]))]
    height = max(map(len, choices))
    padded = np.stack(
        [np.pad(x, (0, height - len(x)), constant_values=experts.size) for x in choices]
    )
    tokens = padded // experts.shape[1]
    rows = _swiglu(
        jnp.matmul, x.astype(F32).at[tokens].get(mode="fill", fill_value=0).astype(BF16), *weights
    )
    factors = scores.ravel().at[padded].get(mode="fill", fill_value=0)
    return (
        jnp.zeros(x.shape, F32).at[tokens].add(factors[..., None] * rows, mode="drop").astype(BF16)
    )


def _one_read(size: int) -> Contender:
    """One kernel of XLA's that reads so many bytes, to the nearest row, and writes next to none."""
    ones = functools.cache(lambda: jnp.ones((max(round(size / 4 / _READ_ROW), 1), _READ_ROW), F32))
    summed = jax.jit(lambda x: x.sum(1))
    return Contender(
        lambda: summed(ones()).block_until_ready(), lambda out: float(abs(out - _READ_ROW).max())
    )


def moe(case: Case) -> dict[str, Contender]:
    (count, tokens, _, d), rng = case.sizes, np.random.default_rng(0)
    experts = rng.random((tokens, count)).argsort()[:, : case.top_k].astype(np.int32)
    x, scores = normal((tokens, d)), jax.nn.softmax(normal(experts.shape, F32, seed=5))
    ours, dense, recipe = _weights(case, count)

    def layer(x: jax.Array, scores: jax.Array, *weights: Any) -> jax.Array:
        # Behind a barrier, so that XLA does not sort them while it compiles.
        return jaxgemm.moe(x, lax.optimization_barrier(experts), scores, *weights, recipe=recipe)

    # JAX would read an idle expert's weights too, so it gets only those in use.
    used, places = np.unique(experts, return_inverse=True)
    padded = functools.partial(_expert_by_expert, places.reshape(experts.shape))
    plain = _run(case, padded, x, scores, *(w[used] for w in dense), **CUBLAS)
    return {
        OURS: _checked(_run(case, layer, x, scores, *ours), plain, recipe),
        "JAX": _checked(plain, plain, None),
        READ: _one_read(sum(x.nbytes for x in jax.tree.leaves(ours)) // count * len(used)),
    }
