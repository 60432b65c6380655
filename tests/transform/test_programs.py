"""`accelerate` and `quantize_weights` follow weights through each kind of operation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.meshes import Explicit, Manual, all_modes, cpu_mesh, on_host
from tests.recipes import LAYER, assert_rows_close, quantized_alike
from tests.reference import BF16, F32, normal
from tests.transform.helpers import (
    assert_alike,
    check,
    count,
    decoded,
    every,
    outcomes,
    quantized,
    weights,
    with_gradients,
)

TOKENS = np.array([[3, 0, 47], [-1, 5, 5]])
SIZES = np.array([1, 0, 4])

PATHS = {
    "plain": ((64, 48), lambda w, x: x @ w),
    "on the left": ((48, 64), lambda w, x: jax.vmap(lambda row: w @ row)(x)),
    "cast, turned and scaled": ((48, 64), lambda w, x: x @ (-w.astype(F32).T * x[0, 0] / 3)),
    "heads out": ((64, 3, 16), lambda w, x: jnp.einsum("td,dhs->hts", x, w)),
    "heads in": ((4, 16, 24), lambda w, x: jnp.einsum("tsh,hsd->td", x.reshape(6, 16, 4), w)),
    "heads first": ((3, 64, 16), lambda w, x: jnp.einsum("td,hds->ths", x, w)),
    "split into heads": ((64, 48), lambda w, x: jnp.einsum("td,dhs->tsh", x, w.reshape(64, 3, 16))),
    "merged heads": ((64, 3, 16), lambda w, x: x @ w.reshape(64, 48)),
    "batched": ((2, 64, 8), lambda w, x: x.reshape(2, 3, 64) @ w),
    "with a new axis": ((64, 8), lambda w, x: x[None] @ w[None]),
    "a layer of a stack": ((3, 64, 8), lambda w, x: x @ w[1] + x @ w[x[0].argmax() % 3]),
    "unstacked": ((64, 2, 8), lambda w, x: [x @ each for each in jnp.unstack(w, axis=1)]),
    "joined": ((64, 48), lambda w, x: [x @ part for part in jnp.split(w, [8, 24], 1)]),
    "interleaved": ((64, 48), lambda w, x: x @ w.reshape(64, 24, 2)[..., 1] + x @ w[:, ::2]),
    "some blocks": ((128, 8), lambda w, x: x @ w[32:96]),
    "named and held": ((64, 8), lambda w, x: x @ checkpoint_name(lax.stop_gradient(w), "w")),
    "tied": ((48, 64), lambda w, x: (w[TOKENS].reshape(6, 64) + x) @ w.T),
    "tied, by rows": ((48, 64), lambda w, x: (jax.vmap(lambda i: w[i])(TOKENS[0]) + w[2]) @ w.T),
    "tied, filled": (
        (40, 64),
        lambda w, x: (jnp.take(w, TOKENS, 0, fill_value=1.0).reshape(6, 64) * x) @ w.T,
    ),
    "grouped": ((3, 64, 8), lambda w, x: lax.ragged_dot(x, w, SIZES)),
    "grouped, turned": ((2, 3, 8, 64), lambda w, x: lax.ragged_dot(x, w[1].mT * 2, SIZES)),
}


@pytest.mark.parametrize("name", PATHS)
def test_the_way_to_a_product(rng, name):
    shape, function = PATHS[name]
    check(function, weights(rng, w=shape)["w"], normal(rng, (6, 64), F32))


def layer(w, x, dot=jnp.matmul):
    return jnp.tanh(dot(x, w))


def doubling_vjp(dot):
    def backward(saved, dy):
        w, x = saved
        return 2 * x.T @ dy, dot(2 * dy, w.T)

    function = jax.custom_vjp(lambda w, x: layer(w, x, dot))
    function.defvjp(lambda w, x: (layer(w, x, dot), (w, x)), backward)
    return function


def doubling_jvp(dot):
    function = jax.custom_jvp(lambda w, x: layer(w, x, dot))
    function.defjvp(lambda p, t: (function(*p), 2 * (p[1] @ t[0] + t[1] @ p[0])))
    return function


@jax.custom_vjp
def clipping(w):
    return w


clipping.defvjp(lambda w: (w, None), lambda _, dw: (dw.clip(-0.1, 0.1),))


def scanned(stack, x, dot=jnp.matmul, **options):
    return lax.scan(lambda x, w: (layer(w, x, dot), x.mean(0)), x, stack, **options)


def rematerialized(stack, x, dot=jnp.matmul):
    transposed = jax.checkpoint(lambda w: w.mT)(stack)
    return jax.checkpoint(functools.partial(scanned, dot=dot))(transposed, x)


def scanned_rule(make_layer, stack, x, dot=jnp.matmul):
    return lax.scan(lambda x, w: (make_layer(dot)(w, x), None), x, stack)[0]


def looped(stack, x):
    def body(state):
        i, stack, x = jax.jit(lambda *same: same)(*state)
        return i + 1, stack, layer(stack[i], x)

    return lax.while_loop(lambda state: state[0] < 2, body, (0, stack, x))[2]


CONTROL = {
    "jit": lambda w, x: jax.jit(layer)(jax.jit(lambda w: w[0].T)(w), x),
    "scan": functools.partial(scanned, reverse=True, unroll=2),
    "scan of one": lambda w, x: scanned(w[:1], x),
    "scan around": lambda w, x: lax.scan(lambda c, row: (c, layer(w[0], row)), 0, x)[1],
    "scan that passes them on": lambda w, x: layer(
        lax.scan(jax.jit(lambda c, w: (c, w)), 0, w)[1][1], x
    ),
    "fori_loop": lambda w, x: lax.fori_loop(0, 2, lambda i, x: layer(w[i], x), x),
    "while": looped,
    "while, mapped": lambda w, x: jax.vmap(
        lambda row: lax.while_loop(lambda x: x.max() < 4, lambda x: 1.2 * x + layer(w[0], x), row)
    )(x),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, lambda: layer(w[0], x), lambda: x @ w[1]),
    "platforms": lambda w, x: lax.platform_dependent(w[0], x, tpu=lambda w, x: x, default=layer),
    "remat": rematerialized,
    "custom_vjp": functools.partial(scanned_rule, doubling_vjp),
    "custom_jvp": functools.partial(scanned_rule, doubling_jvp),
    "custom_vjp of a weight": lambda w, x: layer(clipping(w[0]), x),
}


@pytest.mark.parametrize("name", CONTROL)
def test_inner_programs(rng, name):
    stack, x = weights(rng, w=(2, 32, 32))["w"], normal(rng, (6, 32), F32)
    check(CONTROL[name], stack, x, differentiates="while" not in name)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["scan", "remat", "custom_vjp", "custom_jvp"])
def test_inner_programs_with_a_recipe(rng, name):
    stack, x = weights(rng, w=(2, 32, 32))["w"], normal(rng, (64, 32), F32)
    fast = jaxgemm.accelerate(CONTROL[name], "fp8_block", where=every)
    assert count("dot_general", fast, stack, x) == 0
    small = quantized(CONTROL[name], stack, x, format="mxfp8")
    for ours, theirs, argnums in ((stack, stack, (0, 1)), (small, decoded(small, stack), 1)):
        alike = functools.partial(CONTROL[name], dot=quantized_alike(jnp.matmul, ours is small))
        actual = with_gradients(fast, argnums)(ours, x)
        assert_rows_close(actual, with_gradients(alike, argnums)(theirs, x), LAYER)
    fast = jaxgemm.accelerate(CONTROL[name], "mxfp8", where=every)
    assert count("jaxgemm_quantize", fast, stack, x) == 2


def test_closed_over_data_and_a_long_chain(rng):
    p, x = weights(rng, gate=(32, 32), up=(32, 32)), np.float32(rng.standard_normal((4, 32)))

    def gated(p):
        return (jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["up"]

    assert_alike(jaxgemm.accelerate(gated)(p), gated(p), 3e-3)
    chain = jaxgemm.accelerate(lambda w: functools.reduce(lambda x, _: x @ w, range(400), x))
    assert count("jaxgemm_product", chain, p["up"]) == 400


def test_layers_that_lie_along_an_inner_axis(rng):
    def function(w, x):
        return lax.scan(lambda x, w: (layer(w[0], x), None), x, jnp.moveaxis(w, 2, 0))[0]

    check(function, weights(rng, w=(2, 32, 3, 32))["w"], normal(rng, (6, 32), F32))


def test_remat3(rng):
    stack, x = weights(rng, w=(2, 32, 32))["w"], normal(rng, (6, 32), F32)
    jax.config.update("jax_remat3", True)
    try:
        check(lambda w, x: jax.checkpoint(scanned)(w, x), stack, x)
    finally:
        jax.config.update("jax_remat3", False)


def test_unknown_steps_run_unchanged_and_effects_stay(rng):
    seen = []

    def function(w, x):
        jax.debug.callback(seen.append, x.sum())
        total = jax.new_ref(jnp.zeros(8))
        lax.fori_loop(0, 2, lambda i, _: jax.ref.addupdate(total, ..., x[i] @ w), None)
        return jnp.linalg.solve(w + 2 * jnp.eye(8), total[...])

    w, x = weights(rng, w=(8, 8))["w"], normal(rng, (2, 8), F32)
    assert_alike(jaxgemm.accelerate(function)(w, x), function(w, x), 3e-3)
    jax.effects_barrier()
    assert len(seen) == 2


@all_modes
def test_meshes(rng, mode):
    specs = {"up": P("x", "y"), "down": P("y", "x"), "table": P("y")}

    def block(p, x):
        if mode == Manual:
            up, down = (
                lax.all_gather(p[k], "x", axis=i, tiled=True) for i, k in enumerate(("up", "down"))
            )
            return x + lax.psum(jax.nn.silu(x @ up) @ down, "y")
        placed = jax.reshard if mode == Explicit else lax.with_sharding_constraint
        sharding = P("x") if mode == Explicit else None
        hidden = jax.nn.silu(x @ placed(p["up"], P(None, "y")))
        return x + jnp.dot(hidden, p["down"], out_sharding=sharding)

    def function(p, x):
        rows = p["table"].at[np.arange(8)].get(out_sharding=P("x") if mode == Explicit else None)
        inner = (
            jax.shard_map(block, in_specs=(specs, P("x")), out_specs=P("x"))
            if mode == Manual
            else block
        )
        return inner(p, x + rows) @ p["table"].T

    params = on_host(weights(rng, up=(64, 128), down=(128, 64), table=(16, 64)))
    x = on_host(normal(rng, (8, 64), F32))
    with jax.set_mesh(cpu_mesh(mode)):
        params, x = jax.device_put((params, x), (specs, P("x")))
        check(function, params, x)
        fast = jaxgemm.accelerate(function, "mxfp8", where=every)
        (actual,) = with_gradients(fast, 0)(params, x)[1]
    p, x = jax.tree.map(np.asarray, (params, x))
    dot, x = quantized_alike(jnp.matmul), x + p["table"][:8]
    hidden = jax.nn.silu(dot(x, p["up"]))
    assert_rows_close(actual, dot(x + dot(hidden, p["down"]), p["table"].T), LAYER)


def random_function(rng):
    """A chain of random blocks on `x[6, 32]`, each wrapped at random, and their shapes."""
    activations = [jax.nn.silu, jax.nn.gelu, jax.nn.relu, jnp.tanh, lambda x: x * jax.nn.sigmoid(x)]

    def pick(options):
        return options[rng.integers(len(options))]

    def product():
        return pick(
            [
                ((32, 32), lambda w, x: x @ w),
                ((32, 32), lambda w, x: (w @ x.T).T),
                ((32, 32), lambda w, x: jnp.einsum("td,nd->tn", x, w * 0.9)),
                ((32, 4, 8), lambda w, x: jnp.einsum("td,dhs->ths", x, w).reshape(x.shape)),
                ((4, 8, 32), lambda w, x: jnp.tensordot(x.reshape(-1, 4, 8), w, 2)),
            ]
        )

    def block():
        (shapes, (f, g, h)), act = (
            zip(*(product() for _ in range(3)), strict=True),
            pick(activations),
        )
        body = pick(
            [
                lambda p, x: act(f(p[0], x) + p[3]),
                lambda p, x: x + f(p[0], x) + p[3] + g(p[1], x),
                lambda p, x: x + h(p[2], act(f(p[0], x)) * g(p[1], x)),
                lambda p, x: h(p[2], (g(p[1], x) + p[3]) * act(f(p[0], x) + p[3])) + p[3],
                lambda p, x: (lambda y: act(y) + y * g(p[1], x))(f(p[0], x)),
            ]
        )
        wrapped = pick(
            [
                body,
                jax.jit(body),
                jax.checkpoint(body, policy=pick([None, jax.checkpoint_policies.dots_saveable])),
                lambda p, x: lax.scan(lambda x, _: (body(p, x) / 2, None), x, length=2)[0],
                lambda p, x: lax.cond(x.sum() < 1e9, body, lambda p, x: x, p, x),
                lambda p, x: jax.vmap(body, (None, 1), 1)(p, x.reshape(3, 2, 32)).reshape(6, 32),
            ]
        )
        return [*shapes, (32,)], wrapped

    shapes, blocks = zip(*(block() for _ in range(rng.integers(1, 4))), strict=True)

    def function(params, x):
        return functools.reduce(
            lambda x, pair: pair[0](pair[1], x), zip(blocks, params, strict=True), x
        )

    return function, shapes


def test_random_functions(layer_seed):
    function, shapes = random_function(rng := np.random.default_rng(layer_seed))
    params = [[normal(rng, shape, F32) * 0.15 for shape in own] for own in shapes]
    with jax.default_matmul_precision("highest"):
        check(function, params, normal(rng, (6, 32), F32), bound=2e-4)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda w, x: x @ w.T, "its blocks do not lie along"),
        (lambda w, x: x[:, 8:] @ w[8:], "cuts its blocks"),
        (lambda w, x: x @ (w * x[0]), r"scaled by an array of shape \(1, 64\)"),
        (lambda w, x: x @ w + jnp.square(w).sum(), "`square` takes it"),
        (lambda w, x: x[:, :32] @ w.reshape(32, 128), "two kinds of axis"),
        (lambda w, x: lax.scan(lambda c, row: (c + row, None), x @ w, w)[0], "`scan` slices"),
    ],
)
def test_a_weight_that_is_decoded_whole_is_named(rng, function, reason):
    dense, x = {"block": [normal(rng, (64, 64))]}, normal(rng, (6, 64), BF16)
    small = jax.tree.map(lambda w: jaxgemm.quantize(w, "mxfp4", axis=-2), dense)

    def model(params, x):
        return function(params["block"][0], x)

    with pytest.warns(UserWarning, match=f"decodes all of block/0.*{reason}") as caught:
        out = jaxgemm.accelerate(model)(small, x)
    assert [warning.filename for warning in caught] == [__file__]
    assert_alike(out, model(decoded(small, dense), x), 1e-2)
    assert outcomes(jaxgemm.accelerate(model), dense, x)[0].startswith(("converted", "fused"))
