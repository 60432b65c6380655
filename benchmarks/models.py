"""Whole steps of models in the spellings that public JAX code uses, for `accelerate`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgemm
from benchmarks import checks, decoding
from benchmarks.cases import Case
from benchmarks.contenders import BF16, F32, OURS, Contender, carrying, jitted, normal, peak_bytes
from jaxgemm._transform.packing import Packed

PEER = "JAX"
_CLASSES = 1000  # A model with no vocabulary sorts images into so many classes.
DECODED_TOKENS = 32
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
    "llama-8b": _Model(32, 8, 128),
    "qwen-0.6b": _Model(16, 8, 128),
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


def _random_weights(case: Case, dtype: Any) -> Tree:
    shapes, tree = jax.tree.flatten_with_path(_shapes(case), lambda x: isinstance(x, tuple))
    return tree.unflatten(
        jnp.ones(shape, dtype)
        if path[-1].key.endswith("gain")
        else normal(shape, dtype, seed, case.sizes[2 if path[-1].key == "down" else 3] ** -0.5)
        for seed, (path, shape) in enumerate(shapes)
    )


def _initial_state(case: Case) -> Tree:
    weights = _random_weights(case, F32)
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


def _rotate(x: jax.Array, start: jax.Array | int = 0) -> jax.Array:
    positions = start + jnp.arange(x.shape[1])
    angles = positions[:, None, None] * 1e4 ** -jnp.linspace(0, 1, x.shape[-1] // 2)
    (a, b), cos, sin = jnp.split(x.astype(F32), 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def _mlp(w: Weights, x: jax.Array) -> jax.Array:
    if "gate_up" in w:
        both = jnp.einsum("btd,cdn->btcn", x, w["gate_up"])
        return (jax.nn.gelu(both[..., 0, :]) * both[..., 1, :]) @ w["down"]
    if "gate" in w:
        return (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]
    return jax.nn.gelu(x @ w["up"] + w["up_bias"]) @ w["down"] + w["down_bias"]


def _attend(case: Case, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    q, k = (_rotate(q), _rotate(k)) if case.vocabulary else (q, k)
    return jax.nn.dot_product_attention(q, k, v, is_causal=bool(case.vocabulary))


def _block(case: Case, attend: Callable[..., jax.Array], w: Weights, x: jax.Array) -> jax.Array:
    normalized = _normalize(case, x) * w["attention_gain"]
    mixed = attend(*(jnp.einsum("btd,dhk->bthk", normalized, w[name]) for name in "qkv"))
    x += jnp.einsum("bthk,hkd->btd", mixed, w["out"]) + w.get("out_bias", 0)
    return x + _mlp(w, _normalize(case, x) * w["mlp_gain"])


def _loss(case: Case, masters: Tree, x: jax.Array, labels: jax.Array) -> jax.Array:
    model = _MODELS[case.label]
    block = functools.partial(_block, case, functools.partial(_attend, case))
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


def _attend_to_cache(
    cache: list[jax.Array], position: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array
) -> jax.Array:
    """It replaces the keys and the values in `cache`."""
    for i, new in enumerate((_rotate(k, position), v)):
        cache[i] = jax.lax.dynamic_update_slice_in_dim(cache[i], new, position, 1)
    mask = (jnp.arange(cache[0].shape[1]) <= position)[None, None, None]
    return jax.nn.dot_product_attention(_rotate(q, position), *cache, mask=mask)


def _decode(case: Case, weights: Tree, tokens: jax.Array) -> jax.Array:
    def step(caches: Tree, each: tuple[jax.Array, jax.Array]) -> Tree:
        x = weights["table"][each[0]]
        for w, cache in zip(weights["layers"], caches, strict=True):
            x = _block(case, functools.partial(_attend_to_cache, cache, each[1]), w, x)
        return caches, _normalize(case, x) @ weights["head"]

    model = _MODELS[case.label]
    empty = jnp.zeros((*case.sizes[:2], model.kv_heads, model.head_size), BF16)
    return jax.lax.scan(step, [[empty] * 2] * case.layers, (tokens, jnp.arange(len(tokens))))[1]


def decoded_tokens(case: Case) -> dict[str, Contender]:
    """A scan over the tokens. The table and the head stay in bf16."""
    plain, dense = functools.partial(_decode, case), _random_weights(case, BF16)
    draw = np.random.default_rng(0).integers(
        case.vocabulary, size=(DECODED_TOKENS, case.sizes[0], 1)
    )
    tokens, ours = jnp.asarray(draw, jnp.int32), dense
    if case.kind != "bfloat16":
        how: Any = {"format": case.kind, "zero_points": True}
        ours = jaxgemm.quantize_weights(
            plain, dense, tokens, where=lambda path, _: "layers" in path, **how
        )
        dense = jax.tree.map(_decoded, dense, ours)
    theirs = jitted(plain, dense, tokens)
    expected = functools.cache(theirs)

    def contender(run: Callable[[], jax.Array]) -> Contender:
        return Contender(run, lambda out: checks.distance(out, expected()) / decoding.BOUND)

    return {
        OURS: contender(jitted(jaxgemm.accelerate(plain), ours, tokens)),
        PEER: contender(theirs),
    }


def _decoded(like: jax.Array, weight: Any) -> jax.Array:
    """Both contenders then hold the same numbers."""
    if isinstance(weight, Packed):
        return weight.packing.unpack(weight.weight, like.dtype)
    return weight if isinstance(weight, jax.Array) else jaxgemm.dequantize(weight, like.dtype)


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
