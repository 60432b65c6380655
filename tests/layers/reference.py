"""The layers in plain JAX and float64, and random arguments for them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from tests.recipes import LAYER, assert_rows_close, quantized_alike
from tests.reference import BF16, normal, operand, relative_error, to_float64

RESULT, GRADIENT, WITH_RECIPE = 1e-2, 2e-2, 0.1
PLAIN = {"silu": jax.nn.silu, "gelu": jax.nn.gelu, "relu": jax.nn.relu}
PLAIN["gelu_exact"] = functools.partial(jax.nn.gelu, approximate=False)


def mlp(
    x,
    gate,
    up,
    down,
    biases=None,
    residual=None,
    activation="silu",
    limit=None,
    dot=jnp.matmul,
    scale=1,
):
    b = [0 if bias is None else bias for bias in biases or (None,) * 3]
    u = dot(x, up) + b[1]
    if gate is None:
        hidden = PLAIN[activation](u)
    else:
        g = dot(x, gate) + b[0]
        if limit is not None:
            g, u = jnp.minimum(g, limit), jnp.clip(u, -limit, limit)
        if activation == "gpt_oss":
            hidden = g / (1 + jnp.exp(-1.702 * g)) * (u + 1)
        else:
            hidden = activation(g, u) if callable(activation) else PLAIN[activation](g) * u
    return dot(hidden * scale, down) + b[2] * scale + (0 if residual is None else residual)


def moe(x, experts, scores, gate, up, down, biases=None, **options):
    """Every expert on every token, once for each of its choices."""

    def answer(index, gate, up, down, biases):
        rows = jnp.broadcast_to(x[..., None, :], (*experts.shape, x.shape[-1]))
        scale = jnp.where(experts == index, scores, 0)[..., None]
        return mlp(rows, gate, up, down, biases, scale=scale, **options).sum(-2)

    return jax.vmap(answer)(jnp.arange(len(up)), gate, up, down, biases).sum(0)


def with_recipe(layer, recipe, given):
    """One of the two layers above, quantizing as `recipe` does for such arguments."""
    is_grouped_mx = "experts" in given and recipe == "mxfp8"
    dot = quantized_alike(jnp.matmul, is_scaled(given["up"]), exact_dy_for_dw=is_grouped_mx)
    return functools.partial(layer, dot=dot) if recipe else layer


def for_recipe(given):
    """Arguments on which the order of two roundings cannot matter.

    Dense weights fit `x`'s dtype, and scores, which may multiply a hidden row before or after it is
    quantized, are powers of two.
    """
    dense = (name for name in ("gate", "up", "down") if hasattr(given[name], "dtype"))
    given = given | {x: given[x].astype(given["x"].dtype).astype(given[x].dtype) for x in dense}
    if "scores" in given:
        given["scores"] = np.exp2(np.log2(given["scores"]).round())
    return given


def weight(rng, shape, kind):
    """Gives results of about the input's size."""
    if not isinstance(kind, str):
        return jnp.asarray((rng.standard_normal(shape) / max(shape[-2], 1) ** 0.5).astype(kind))
    stored = operand(rng, (*shape[:-2], shape[-1], shape[-2]), np.float32) / shape[-2] ** 0.5
    return jaxgemm.quantize(stored, kind).mT


def arguments(rng, tokens, d, n, d_out, kind=BF16, dtype=BF16, experts=(), gated=True, biased=True):
    sizes = {"gate": (d, n) if gated else None, "up": (d, n), "down": (n, d_out)}
    found = {name: x and weight(rng, (*experts, *x), kind) for name, x in sizes.items()}
    biases = tuple(x and normal(rng, (*experts, x[1]), dtype) for x in sizes.values())
    return {"x": normal(rng, (*tokens, d), dtype), **found, "biases": biases if biased else None}


def is_scaled(x):
    return isinstance(x, jaxgemm.ScaledArray)


def with_gradients(layer, given, dy, names=None):
    """The result, and the gradient of each float argument."""
    moving = {name: given[name] for name in names or differentiable(given)}
    out, pullback = jax.vjp(lambda moving: layer(**given | moving), moving)
    return out, pullback(dy.astype(out.dtype))[0]


def differentiable(given):
    return [name for name, x in given.items() if name != "experts" and not is_scaled(x)]


def expected(layer, given, dy):
    wide = jax.tree.map(to_float64, (given, dy), is_leaf=is_scaled)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        function = functools.partial(with_gradients, layer, names=differentiable(given))
        return jax.device_get(jax.jit(function)(*wide))


def assert_matches(actual, wanted, recipe=None):
    """For a result and any gradients. With a recipe, `wanted` is quantized alike."""
    if recipe:
        return assert_rows_close(actual, wanted, LAYER)
    assert_within(actual, wanted, (RESULT, GRADIENT)[: len(actual)])


def assert_within(actual, wanted, bounds):
    for ours, theirs, bound in zip(actual, wanted, bounds, strict=True):
        errors = jax.tree.map(relative_error, ours, theirs)
        assert all(error <= bound for error in jax.tree.leaves(errors)), errors


def check(rng, ours, theirs, given, recipe=None, **options):
    given = for_recipe(given) if recipe else given
    dy = normal(rng, (*given["x"].shape[:-1], given["down"].shape[-1]))
    layer, theirs = (
        functools.partial(ours, recipe=recipe, **options),
        functools.partial(theirs, **options),
    )
    actual = jax.jit(functools.partial(with_gradients, layer))(given, dy)
    wanted = expected(with_recipe(theirs, recipe, given), given, dy)
    assert_matches(actual, wanted, recipe)
    # The layers take other kernels when there are no gradients.
    assert_matches((jax.jit(layer)(**given),), wanted[:1], recipe)
    if recipe:  # The bound of docs/layers.md, against exact arithmetic.
        assert_within(actual, expected(theirs, given, dy), (WITH_RECIPE,) * 2)
    return actual


def kept_between_passes(layer, given):
    """The types of the arrays that the backward pass needs."""
    moving = {name: given[name] for name in differentiable(given)}
    pullback = jax.eval_shape(lambda x: jax.vjp(lambda x: layer(**given | x), x)[1], moving)
    return jax.tree.leaves(pullback)
