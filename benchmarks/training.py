"""The contenders on training: one layer's three products, and the step that trains blocks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxgemm
from benchmarks import checks, llama
from benchmarks.cases import Case
from benchmarks.contenders import F32, OURS, Contender, jitted, normal

# Rounding both operands to E4M3 costs a product 4e-2, and a block chains several products.
_PRODUCT_BOUND, BLOCK_BOUND = 5e-2, 0.2
_OPTIMIZER = optax.adamw(1e-5)


def _dot_general(recipe: str | None) -> Any:
    return jaxgemm.quantized_dot_general(recipe) if recipe else lax.dot_general


def products(case: Case) -> dict[str, Contender]:
    _, m, n, k = case.sizes
    x, w, dy = normal((m, k)), normal((k, n), seed=1), normal((m, n), seed=2)

    def contender(recipe: str | None, bound: float) -> Contender:
        def forward_and_backward(x: jax.Array, w: jax.Array, dy: jax.Array) -> Any:
            numbers = (((1,), (0,)), ((), ()))
            y, pullback = jax.vjp(lambda x, w: _dot_general(recipe)(x, w, numbers), x, w)
            return y, *pullback(dy)

        def error(results: Any) -> float:
            pairs = zip(((x, w.T), (dy, w), (x.T, dy.T)), results, strict=True)
            return np.max([checks.error_of_product(*pair, bound)(out) for pair, out in pairs])

        return Contender(jitted(forward_and_backward, x, w, dy), error)

    return {OURS: contender(case.kind, _PRODUCT_BOUND), "bf16": contender(None, checks.BF16_BOUND)}


def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, None]:
    flash = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=flash), None


def step(model: Any, state: Any, x: jax.Array, target: jax.Array) -> Any:
    """AdamW on float32 weights. The input gets its gradient too, as it would inside a model."""
    weights, moments = state

    def loss(weights: llama.Weights, x: jax.Array) -> jax.Array:
        return jnp.square(model(weights, x).astype(F32) - target).mean()

    gradients, dx = jax.grad(loss, (0, 1))(weights, x)
    updates, moments = _OPTIMIZER.update(gradients, moments, weights)
    return (optax.apply_updates(weights, updates), moments), dx


def initial_state(weights: Any) -> Any:
    return weights, _OPTIMIZER.init(weights)
