"""A Llama 3 block with random weights, whose products and attention are the caller's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.contenders import F32, normal

HEAD_SIZE = 128
Weights = dict[str, Any]


def head_counts(width: int) -> tuple[int, int]:
    """Of queries, and of keys and values."""
    return width // HEAD_SIZE, max(width // HEAD_SIZE // 4, 1)


def random_weights(width: int, hidden: int, dtype: Any, seed: int = 0) -> Weights:
    """Matrices are `[out, in]`. Q, K and V are joined, and so are the gate and up projections."""
    heads, kv_heads = head_counts(width)
    shapes = {
        "qkv": ((heads + 2 * kv_heads) * HEAD_SIZE, width),
        "out": (width, width),
        "gate_up": (2 * hidden, width),
        "down": (width, hidden),
    }
    matrices = {
        name: normal(shape, dtype, seed=4 * seed + index + 1, scale=shape[1] ** -0.5)
        for index, (name, shape) in enumerate(shapes.items())
    }
    return matrices | {name: jnp.ones(width, dtype) for name in ("attention_norm", "mlp_norm")}


def block(
    weights: Weights,
    x: jax.Array,
    positions: jax.Array,
    linear: Callable[..., jax.Array],
    attend: Callable[..., tuple[jax.Array, Any]],
    mlp: Callable[..., jax.Array] | None = None,
) -> tuple[jax.Array, Any]:
    """The block's result for `x[batch, time, width]`, and the cache that `attend` returned.

    Args:
        linear: `linear(x, weight, residual=None)` is `x @ weight.T + residual`.
        attend: Takes Q, K and V as `[batch, time, heads, HEAD_SIZE]`.
        mlp: As `jaxgemm.mlp`, for weights that have been through `for_mlp`.
    """
    heads, kv_heads = head_counts(x.shape[-1])
    qkv = linear(_normalize(x, weights["attention_norm"]), weights["qkv"])
    q, k, v = jnp.split(qkv.reshape(*x.shape[:2], -1, HEAD_SIZE), [heads, heads + kv_heads], 2)
    mixed, cache = attend(_rotate(q, positions), _rotate(k, positions), v)
    x = linear(mixed.reshape(x.shape), weights["out"], x)
    normal = _normalize(x, weights["mlp_norm"])
    if mlp is not None:
        return mlp(normal, weights["gate"], weights["up"], weights["down"], residual=x), cache
    gate, up = jnp.split(linear(normal, weights["gate_up"]), 2, -1)
    return linear(jax.nn.silu(gate) * up, weights["down"], x), cache


def for_mlp(weights: Weights) -> Weights:
    """With the MLP's three matrices apart, and `[in, out]`."""
    others = dict(weights)
    joined, hidden = others.pop("gate_up"), weights["down"].shape[1]
    return others | {"gate": joined[:hidden].T, "up": joined[hidden:].T, "down": weights["down"].T}


def separated(weights: Weights) -> Weights:
    """Seven matrices `[in, out]`, for `plain_block`."""
    joined, width = dict(weights), weights["out"].shape[0]
    queries, keys = (count * HEAD_SIZE for count in head_counts(width))
    parts = jnp.split(joined.pop("qkv"), [queries, queries + keys])
    parts += jnp.split(joined.pop("gate_up"), 2)
    joined.update(zip(("q", "k", "v", "gate", "up"), parts, strict=True))
    return {name: weight.T for name, weight in joined.items()}


def plain_block(
    weights: Weights, x: jax.Array, positions: jax.Array, attend: Callable[..., Any]
) -> tuple[jax.Array, Any]:
    """`block`, as it is written with no thought of jaxgemm."""
    w = {name: weight.astype(x.dtype) for name, weight in weights.items()}
    normal = _normalize(x, w["attention_norm"])
    q, k, v = ((normal @ w[name]).reshape(*x.shape[:2], -1, HEAD_SIZE) for name in "qkv")
    mixed, cache = attend(_rotate(q, positions), _rotate(k, positions), v)
    x += mixed.reshape(x.shape) @ w["out"]
    normal = _normalize(x, w["mlp_norm"])
    return x + (jax.nn.silu(normal @ w["gate"]) * (normal @ w["up"])) @ w["down"], cache


def linear_with(dot_general: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def linear(x: jax.Array, weight: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        y = dot_general(x, weight.astype(x.dtype), (((2,), (1,)), ((), ())))
        return y if residual is None else y + residual

    return linear


def _normalize(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5) * gain).astype(x.dtype)


def _rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    frequencies = 500_000 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False, dtype=np.float32)
    angles = positions[:, None, None] * frequencies
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)
