"""Whole training steps of models in the spellings that public JAX code uses, for `accelerate`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgemm
from benchmarks import checks
from benchmarks.cases import Case
from benchmarks.contenders import BF16, F32, OURS, Contender, carrying, normal, peak_bytes

PEER = "JAX"
_CLASSES = 1000  # A model with no vocabulary sorts images into so many classes.
_OPTIMIZER = optax.adamw(1e-4)
_SAVED = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
# These bound the worst gradient's distance from JAX's. Over several layers of random weights, two
# bf16 steps lie 3% apart, and E4M3 has four bits fewer. An unrelated result would be off by over 1.
_BF16_BOUND, _FP8_BOUND = 0.05, 0.6
Tree = Any
Weights = dict[str, jax.Array]


class _Model(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    tied: bool = False  # The head is the embedding table, transposed.
    stacked: bool = False  # The gate and up projections are one array.
    remat: bool = False


_MODELS = {
    "gemma": _Model(4, 1, 256, tied=True, stacked=True, remat=True),
    "qwen": _Model(16, 8, 128),
    "vit": _Model(16, 16, 64),
}


def _shapes(case: Case) -> Tree:
    model, (_, _, n, d) = _MODELS[case.label], case.sizes
    kv = d, model.kv_heads, model.head_size
    layer: Tree = {"q": (d, model.heads, model.head_size), "k": kv, "v": kv, "down": (n, d)}
    layer |= {"out": (model.heads, model.head_size, d), "attention_gain": (d,), "mlp_gain": (d,)}
    if not case.vocabulary:
        layer |= {"up": (d, n), "up_bias": (n,), "down_bias": (d,), "out_bias": (d,)}
    else:
        layer |= {"gate_up": (2, d, n)} if model.stacked else {"gate": (d, n), "up": (d, n)}
    table = {"table": (case.vocabulary, d)} if case.vocabulary else {}
    head = {} if model.tied else {"head": (d, case.vocabulary or _CLASSES)}
    return {**table, **head, "layers": [layer] * case.layers}


def _initial_state(case: Case) -> Tree:
    shapes, tree = jax.tree.flatten_with_path(_shapes(case), lambda x: isinstance(x, tuple))
    weights = tree.unflatten(
        jnp.ones(shape)
        if path[-1].key.endswith("gain")
        else normal(shape, F32, seed, case.sizes[2 if path[-1].key == "down" else 3] ** -0.5)
        for seed, (path, shape) in enumerate(shapes)
    )
    return weights, jax.jit(_OPTIMIZER.init)(weights)


def _batch(case: Case) -> tuple[jax.Array, jax.Array]:
    """Tokens and their labels, or patches and each image's class."""
    batch, length, _, width = case.sizes
    draw = np.random.default_rng(0).integers(case.vocabulary or _CLASSES, size=(2, batch, length))
    tokens, labels = jnp.asarray(draw, jnp.int32)
    return (tokens, labels) if case.vocabulary else (normal((batch, length, width)), labels[:, 0])


def _normalize(case: Case, x: jax.Array) -> jax.Array:
    """RMSNorm in a language model, and LayerNorm in the ViT."""
    y = x.astype(F32)
    y = y if case.vocabulary else y - y.mean(-1, keepdims=True)
    return (y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _rotate(x: jax.Array) -> jax.Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -jnp.linspace(0, 1, x.shape[-1] // 2)
    (a, b), cos, sin = jnp.split(x.astype(F32), 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def _mlp(w: Weights, x: jax.Array) -> jax.Array:
    if "gate_up" in w:
        both = jnp.einsum("btd,cdn->btcn", x, w["gate_up"])
        return (jax.nn.gelu(both[..., 0, :]) * both[..., 1, :]) @ w["down"]
    if "gate" in w:
        return (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]
    return jax.nn.gelu(x @ w["up"] + w["up_bias"]) @ w["down"] + w["down_bias"]


def _block(case: Case, w: Weights, x: jax.Array) -> jax.Array:
    normalized = _normalize(case, x) * w["attention_gain"]
    q, k, v = (jnp.einsum("btd,dhk->bthk", normalized, w[name]) for name in "qkv")
    q, k = (_rotate(q), _rotate(k)) if case.vocabulary else (q, k)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=bool(case.vocabulary))
    x += jnp.einsum("bthk,hkd->btd", mixed, w["out"]) + w.get("out_bias", 0)
    return x + _mlp(w, _normalize(case, x) * w["mlp_gain"])


def _loss(case: Case, masters: Tree, x: jax.Array, labels: jax.Array) -> jax.Array:
    model, block = _MODELS[case.label], functools.partial(_block, case)
    w = jax.tree.map(lambda master: master.astype(BF16), masters)
    x = w["table"][x] if case.vocabulary else x
    for layer in w["layers"]:
        x = (jax.checkpoint(block, policy=_SAVED) if model.remat else block)(layer, x)
    x = _normalize(case, x if case.vocabulary else x.mean(1))
    logits = x @ (w["table"].T if model.tied else w["head"])
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(F32), labels).mean()


def _step(loss: Callable[..., jax.Array], state: Tree, *batch: jax.Array) -> Tree:
    weights, moments = state
    value, gradients = jax.value_and_grad(loss)(weights, *batch)
    updates, moments = _OPTIMIZER.update(gradients, moments, weights)
    return (optax.apply_updates(weights, updates), moments), value


@functools.cache
def compiled_step(case: Case) -> jax.stages.Compiled:
    """The case's kind is a recipe, "bfloat16" for `accelerate` with none, or the peer's name."""
    loss: Callable[..., jax.Array] = functools.partial(_loss, case)
    if case.kind != PEER:
        loss = jaxgemm.accelerate(loss, None if case.kind == "bfloat16" else case.kind)
    weights = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, F32),
        _shapes(case),
        is_leaf=lambda x: isinstance(x, tuple),
    )
    state = weights, jax.eval_shape(_OPTIMIZER.init, weights)
    step = jax.jit(functools.partial(_step, loss), donate_argnums=0)
    return step.lower(state, *_batch(case)).compile()


def training_step(case: Case) -> dict[str, Contender]:
    """Float32 masters, bf16 activations and AdamW, with the state donated."""
    plain, bound = case._replace(kind=PEER), _BF16_BOUND if case.kind == "bfloat16" else _FP8_BOUND

    def run_of(case: Case) -> Callable[[], Tree]:
        start = functools.partial(_initial_state, case)
        return carrying(lambda *args: compiled_step(case)(*args), start, *_batch(case))

    def checked(result: Tree) -> Tree:
        (_, moments), loss = result  # After one step, the first moment is a tenth of the gradient.
        return loss, optax.tree_utils.tree_get(moments, "mu")

    expected = functools.cache(lambda: checked(run_of(plain)()))

    def contender(case: Case) -> Contender:
        return Contender(
            run_of(case),
            lambda result: checks.distance(checked(result), expected()) / bound,
            lambda: peak_bytes(compiled_step(case)),
        )

    return {OURS: contender(case), PEER: contender(plain)}


def ensemble(case: Case) -> dict[str, Contender]:
    """The gradients of many ReLU MLPs, each with its own weights and data, under `vmap`."""
    models, rows, width, _ = case.sizes
    x, y = (normal((models, rows, width), seed=seed) for seed in (20, 40))
    layers = [
        (
            normal((models, width, width), seed=i, scale=width**-0.5),
            jnp.zeros((models, width), BF16),
        )
        for i in range(case.layers)
    ]

    def loss(layers: list[tuple[jax.Array, jax.Array]], x: jax.Array, y: jax.Array) -> jax.Array:
        for depth, (w, bias) in enumerate(layers):
            x = (jax.nn.relu(x) if depth else x) @ w + bias
        return jnp.square((x - y).astype(F32)).mean()

    @functools.cache
    def compiled(loss: Callable[..., jax.Array]) -> jax.stages.Compiled:
        return jax.jit(jax.vmap(jax.grad(loss))).lower(layers, x, y).compile()

    def contender(own: Callable[..., jax.Array]) -> Contender:
        return Contender(
            lambda: jax.block_until_ready(compiled(own)(layers, x, y)),
            lambda out: checks.distance(out, compiled(loss)(layers, x, y)) / _BF16_BOUND,
            lambda: peak_bytes(compiled(own)),
        )

    return {OURS: contender(jaxgemm.accelerate(loss)), PEER: contender(loss)}
