"""The layers in plain JAX and float64, and random arguments for them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from tests.reference import BF16, normal, operand, relative_error, to_float64

RESULT, GRADIENT, WITH_RECIPE = 1e-2, 2e-2, 0.1
PLAIN = {"silu": jax.nn.silu, "gelu": jax.nn.gelu, "relu": jax.nn.relu}


def mlp(x, gate, up, down, biases=None, residual=None, activation="silu", limit=None):
    b = [0 if bias is None else bias for bias in biases or (None,) * 3]
    u = x @ up + b[1]
    if gate is None:
        hidden = PLAIN[activation](u)
    else:
        g = x @ gate + b[0]
        if limit is not None:
            g, u = jnp.minimum(g, limit), jnp.clip(u, -limit, limit)
        if activation == "gpt_oss":
            hidden = g / (1 + jnp.exp(-1.702 * g)) * (u + 1)
        else:
            hidden = activation(g, u) if callable(activation) else PLAIN[activation](g) * u
    return hidden @ down + b[2] + (0 if residual is None else residual)


def moe(x, experts, scores, gate, up, down, biases=None, **options):
    """Every expert on every token."""
    answers = jax.vmap(functools.partial(mlp, x, **options), out_axes=-2)(gate, up, down, biases)
    shares = (scores[..., None] * (experts[..., None] == jnp.arange(len(up)))).sum(-2)
    return (shares[..., None] * answers).sum(-2)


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


def assert_matches(actual, wanted, bounds=(RESULT, GRADIENT)):
    for ours, theirs, bound in zip(actual, wanted, bounds, strict=True):
        errors = jax.tree.map(relative_error, ours, theirs)
        assert all(error <= bound for error in jax.tree.leaves(errors)), errors


def check(rng, ours, theirs, given, recipe=None, **options):
    dy = normal(rng, (*given["x"].shape[:-1], given["down"].shape[-1]))
    layer = functools.partial(ours, recipe=recipe, **options)
    actual = jax.jit(functools.partial(with_gradients, layer))(given, dy)
    wanted = expected(functools.partial(theirs, **options), given, dy)
    assert_matches(actual, wanted, (WITH_RECIPE,) * 2 if recipe else (RESULT, GRADIENT))
    # The layers take other kernels when there are no gradients.
    assert relative_error(jax.jit(layer)(**given), wanted[0]) <= (WITH_RECIPE if recipe else RESULT)
    return actual


def kept_between_passes(layer, given):
    """The types of the arrays that the backward pass needs."""
    moving = {name: given[name] for name in differentiable(given)}
    pullback = jax.eval_shape(lambda x: jax.vjp(lambda x: layer(**given | x), x)[1], moving)
    return jax.tree.leaves(pullback)
