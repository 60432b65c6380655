"""The ways in which people write an MLP, and products that share an input."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxgemm
from tests.jaxprs import primitives
from tests.meshes import Explicit, cpu_mesh, on_host
from tests.reference import BF16, F32, assert_close, cuda_text, custom_calls, normal, to_float64
from tests.transform.helpers import (
    assert_alike,
    decoded,
    every,
    outcomes,
    quantized,
    weights,
    with_gradients,
)

D, N = 64, 96
silu, gelu, erf = jax.nn.silu, jax.nn.gelu, jax.scipy.special.erf


@pytest.fixture
def p(rng):
    shapes = {"gate": (D, N), "up": (D, N), "down": (N, D), "b": (N,), "bb": (2 * N,)}
    shapes |= {"stacked": (2, D, N), "joined": (D, 2 * N), "rows": (2 * N, D), "v": (D, 4, 12)}
    return weights(rng, BF16, **shapes, heads=(3, D, 20), vb=(4, 12))


@pytest.fixture
def x(rng):
    return normal(rng, (2, 16, D))


def wide(activation):
    return lambda g: activation(g.astype(F32)).astype(g.dtype)


def glu(activation, g, u):
    return activation(g) * u


def tanh_gelu(y):
    return 0.5 * y * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))


def stacked(p, x):
    both = jnp.einsum("btd,cdn->btcn", x, p["stacked"])
    return gelu(both[..., 0, :]) * both[..., 1, :]


def concatenated(p, x):
    return x @ jnp.concatenate([p["gate"].T, p["up"].T]).T + p["bb"]


def named(p, x):
    g, u = checkpoint_name(x @ p["gate"], "g"), checkpoint_name(x @ p["up"], "u")
    return checkpoint_name(silu(g) * u, "hidden")


def flattened(p, x):
    return gelu(x.reshape(-1, D) @ p["up"] + p["b"]).reshape(2, 16, N)


HIDDEN = {
    "stacked": (stacked, "gelu"),
    "unpacked": (lambda p, x: glu(silu, *jnp.einsum("btd,cdn->cbtn", x, p["stacked"])), "silu"),
    "joined": (lambda p, x: glu(wide(silu), *jnp.split(x @ p["joined"], 2, -1)), "silu"),
    "up first": (
        lambda p, x: glu(silu, *jnp.split(x @ p["rows"].T + p["bb"], 2, -1)[::-1]),
        "silu",
    ),
    "interleaved": (
        lambda p, x: glu(silu, *jnp.unstack((x @ p["joined"]).reshape(2, 16, N, 2), axis=-1)),
        "silu",
    ),
    "concatenated here": (lambda p, x: glu(silu, *jnp.split(concatenated(p, x), 2, -1)), "silu"),
    "stacked here": (
        lambda p, x: stacked({"stacked": jnp.stack([p["gate"], p["up"]])}, x),
        "gelu",
    ),
    "named": (named, "silu"),
    "reordered": (lambda p, x: (x @ p["up"]) * (g := x @ p["gate"]) * jax.nn.sigmoid(g), "silu"),
    "all wide": (
        lambda p, x: glu(silu, *((x @ p[w]).astype(F32) for w in ("gate", "up"))).astype(x.dtype),
        "silu",
    ),
    "own gemm": (
        lambda p, x: jaxgemm.gemm(x, p["gate"], activation="relu") * (x @ p["up"]),
        "relu",
    ),
    "relu": (lambda p, x: jax.nn.relu(x @ p["up"] + p["b"]), "relu"),
    "by hand": (lambda p, x: tanh_gelu(x @ p["up"] + p["b"]), "gelu"),
    "wide": (lambda p, x: wide(gelu)(x @ p["up"]), "gelu"),
    "exact": (lambda p, x: gelu(x @ p["up"], approximate=False), "gelu_exact"),
    "erf": (lambda p, x: (y := x @ p["up"]) * 0.5 * (1 + erf(y / math.sqrt(2))), "gelu_exact"),
    "flattened": (flattened, "gelu"),
    "bias after a reshape": (
        lambda p, x: gelu((x.reshape(-1, D) @ p["up"]).reshape(2, 16, N) + p["b"]),
        "gelu",
    ),
    "bias in float32": (
        lambda p, x: gelu((x @ p["up"]).astype(F32) + p["b"].astype(F32)).astype(x.dtype),
        "gelu",
    ),
    "broadcast bias": (
        lambda p, x: gelu(x @ p["up"] + jnp.broadcast_to(p["b"], (2, 16, N))),
        "gelu",
    ),
}


def layer(hidden, p, x):
    return x + hidden(p, x) @ p["down"]


def assert_like_float32(fast, function, p, x, bound=3e-2):
    """JAX's own bf16 activations are further from this than the bound is."""
    exact = with_gradients(function, (0, 1))(*jax.tree.map(lambda x: x.astype(F32), (p, x)))
    actual = with_gradients(fast, (0, 1))(p, x)
    assert_alike(actual, jax.tree.map(lambda x, like: x.astype(like.dtype), exact, actual), bound)


@pytest.mark.parametrize("name", HIDDEN)
def test_a_spelling_fuses(p, x, name):
    hidden, activation = HIDDEN[name]
    function = functools.partial(layer, hidden)
    fast = jaxgemm.accelerate(function)
    report = str(jaxgemm.explain(fast, p, x))
    assert {each.split(":")[0] for each in outcomes(fast, p, x)} == {"fused into mlp"}
    assert re.search(rf"mlp: .*; {activation}\n", report)
    assert_like_float32(fast, function, p, x)


@pytest.mark.parametrize(
    "ending",
    [
        lambda h, w, x: h @ w + jnp.sin(x) + x,
        lambda h, w, x: jnp.dot(h, w, preferred_element_type=F32),
        lambda h, w, x: jnp.dot(h, w, preferred_element_type=F32) + x.astype(F32),
    ],
)
def test_an_ending_fuses(p, x, ending):
    def function(p, x):
        return ending(stacked(p, x), p["down"], x)

    assert all("fused into mlp" in each for each in outcomes(jaxgemm.accelerate(function), p, x))
    assert jax.eval_shape(jaxgemm.accelerate(function), p, x) == jax.eval_shape(function, p, x)
    assert_like_float32(jaxgemm.accelerate(function), function, p, x)


def test_a_layer_that_cannot_take_its_quantized_weight_runs_unfused(p, x):
    def hidden(p, x):
        both = x @ (p["joined"] * 0.5)
        return silu(lax.dynamic_slice_in_dim(both, jnp.int32(N), N, 2)) * both[..., :N]

    function = functools.partial(layer, hidden)
    small = quantized(function, p, x, format="mxfp8")
    assert_alike(jaxgemm.accelerate(function)(small, x), function(decoded(small, p), x), 3e-2)


@pytest.mark.parametrize("name", ["stacked", "up first", "interleaved"])
def test_a_quantized_weight_is_cut_in_two(p, x, name):
    function = functools.partial(layer, HIDDEN[name][0])
    small = quantized(function, p, x, format="mxfp8")
    assert_alike(jaxgemm.accelerate(function)(small, x), function(decoded(small, p), x), 3e-2)


@pytest.mark.parametrize(
    "hidden",
    [
        lambda p, x: silu(x @ p["up"]) * 1.02,
        lambda p, x: jnp.maximum(x @ p["up"], 0),  # Its derivative at 0 is a half.
        lambda p, x: 1e3 * jnp.tanh(silu(x @ p["up"]) / 1e3),
        lambda p, x: (y := x @ p["up"]) * lax.stop_gradient(jax.nn.sigmoid(y)),
        lambda p, x: glu(silu, (y := x @ p["up"])[:, ::-1], y),
        lambda p, x: glu(silu, x @ p["gate"], (x @ p["up"]).reshape(16, 2, N).swapaxes(0, 1)),
        lambda p, x: glu(silu, *jnp.split((x @ p["joined"]).reshape(4, 16, N), 2)),
        lambda p, x: silu(y := x @ p["up"]) + y.mean(),
    ],
)
def test_a_likeness_does_not(p, x, hidden):
    function = functools.partial(layer, hidden)
    assert not any("mlp:" in each for each in outcomes(jaxgemm.accelerate(function), p, x))
    assert_like_float32(jaxgemm.accelerate(function), function, p, x)


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y,
        lambda y: (y[..., :N], y[..., 1 : N + 1]),
        lambda y: (y[..., :N], y.max()),
        lambda y: y[..., ::2],
    ],
)
def test_weights_stay_joined_unless_the_result_is_cut_where_they_meet(p, x, read):
    def function(p, x):
        return read(concatenated(p, x)), x @ p["joined"]

    fast = jaxgemm.accelerate(function)
    assert len(outcomes(fast, p, x)) == 2
    assert_alike(fast(p, x), function(p, x), 1e-2)


@pytest.mark.parametrize("split", [None, "y"])
@pytest.mark.filterwarnings("ignore:accelerate found no product")
def test_weights_stay_joined_where_the_mesh_cannot_split_each(rng, split):
    def function(p, x):
        y = jnp.matmul(x, jnp.hstack([p["a"], p["b"]]), out_sharding=jax.P(None, split))
        return y + jax.reshard(x[0], jax.P("y"))

    p, x = on_host((weights(rng, a=(8, 3), b=(8, 5)), normal(rng, (4, 8), F32)))
    with jax.set_mesh(cpu_mesh(Explicit)):
        assert_alike(jaxgemm.accelerate(function, weights=0)(p, x), jax.jit(function)(p, x), 1e-5)


def test_weights_that_the_function_joins_can_be_quantized(p, x):
    function = functools.partial(layer, HIDDEN["concatenated here"][0])
    small = jaxgemm.quantize_weights(function, p, x, format="mxfp8")
    assert {name for name, w in small.items() if w is not p[name]} == {"gate", "up", "down"}
    assert_alike(jaxgemm.accelerate(function)(small, x), function(decoded(small, p), x), 3e-2)


def test_a_large_weight_is_not_copied_for_a_few_tokens():
    function = jaxgemm.accelerate(
        functools.partial(layer, lambda p, x: glu(silu, *jnp.split(x @ p["joined"], 2, -1)))
    )
    p = {"joined": (1024, 8192), "down": (4096, 1024)}
    p = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in p.items()}
    few, many = (outcomes(function, p, jax.ShapeDtypeStruct((n, 1024), BF16)) for n in (8, 4096))
    assert "so few tokens" in few[0] and many[0] == "fused into mlp: joined"


@pytest.mark.parametrize("recipe", [None, "fp8_block", "mxfp8"])
@pytest.mark.parametrize(("saved", "reruns"), [(("g", "u"), False), (("hidden",), True)])
def test_a_checkpoint_saves_what_it_names(p, x, recipe, saved, reruns):
    policy = jax.checkpoint_policies.save_only_these_names(*saved)
    function = jax.checkpoint(functools.partial(layer, named), policy=policy)
    fast = jaxgemm.accelerate(function, recipe)
    kept = jax.tree.leaves(jax.eval_shape(lambda p, x: jax.vjp(fast, p, x)[1], p, x))
    assert sum(leaf.size == x.size // D * N for leaf in kept) <= len(saved)
    everything = jaxgemm.accelerate(functools.partial(layer, named), recipe)

    def products(function):
        names = primitives(jax.make_jaxpr(with_gradients(function, (0, 1)))(p, x).jaxpr)
        return names.count("jaxgemm_product") + names.count("jaxgemm_block")

    assert (products(fast) > products(everything)) == reruns
    assert_alike(*(with_gradients(f, (0, 1))(p, x) for f in (fast, everything)), 1e-2)


@pytest.mark.parametrize("name", ["named", "by hand", "relu"])
def test_a_policy_of_products_saves_no_more_than_in_jax(p, x, name):
    function = functools.partial(layer, HIDDEN[name][0])
    function = jax.checkpoint(function, policy=jax.checkpoint_policies.dots_saveable)

    def saved(function):
        kept = jax.tree.leaves(jax.eval_shape(lambda p, x: jax.vjp(function, p, x)[1], p, x))
        return sum(leaf.nbytes for leaf in map(jnp.zeros_like, kept) if leaf.shape == (2, 16, N))

    fast = jaxgemm.accelerate(function)
    assert all("fused into mlp" in each for each in outcomes(fast, p, x))
    assert saved(fast) == saved(function) > 0
    assert_like_float32(fast, function, p, x)


def projections(p, x):
    def cast(name):
        return p[name].astype(x.dtype)

    first = jnp.sin(x @ cast("rows").T)
    second = jnp.einsum("btd,dhk->bhtk", x, cast("v")) + cast("vb")[:, None]
    return first, second, jnp.einsum("btd,hdk->bthk", x, cast("heads"))


def masters(p):
    return jax.tree.map(lambda w: w.astype(F32), p)


def test_products_of_one_input_are_one_launch(x):
    fast = jaxgemm.accelerate(projections, "fp8_block", where=every)
    p = {"rows": jnp.ones((256, D)), "v": jnp.ones((D, 4, 32)), "heads": jnp.ones((2, D, 64))}
    p["vb"] = jnp.ones((4, 32))
    assert custom_calls(cuda_text(fast, p, x)) == [
        "quantize",
        *["quantize_affine"] * 2,
        "quantize",
        "gemm",
    ]
    assert all("sharing its input with" in each for each in outcomes(fast, p, x))


@pytest.mark.parametrize(("recipe", "dtype"), [("fp8_block", BF16), ("mxfp8", F32)])
@pytest.mark.parametrize("trains_all", [True, False])
def test_the_pass_that_quantizes_sums_their_biases_gradients(
    backend, rng, recipe, dtype, trains_all
):
    def function(p, x):
        return jnp.einsum("btd,dhk->bkth", x, p["v"]) + p["vb"].T[:, None], x @ p["w"] + p["b"]

    p, x = (
        weights(rng, dtype, v=(D, 3, 50), vb=(3, 50), w=(D, 40), b=(40,)),
        normal(rng, (3, 47, D), dtype),
    )
    moving = p if trains_all else {name: p[name] for name in ("vb", "b")}
    dy = jax.tree.map(lambda y: normal(rng, y.shape, dtype), function(p, x))

    def gradients(function, moving, x):
        out, pullback = jax.vjp(lambda moving, x: function(p | moving, x), moving, x)
        return out, pullback(dy)[0]

    fast = functools.partial(gradients, jaxgemm.accelerate(function, recipe, where=every))
    assert ("sum each column" in str(jaxgemm.explain(fast, moving, x))) == trains_all
    out, found = jax.jit(fast)(moving, x)
    assert_alike(out, function(p, x), 0.1)
    assert_close(found["vb"], to_float64(dy[0]).sum((0, 2)).T, 3e-3 if dtype == BF16 else 1e-6)
    assert_close(found["b"], to_float64(dy[1]).sum((0, 1)), 3e-3 if dtype == BF16 else 1e-6)


@pytest.mark.parametrize("choice", ["dense", "fp8_block"])
def test_their_gradients_are_summed_in_the_accumulator(p, x, choice):
    fast = jaxgemm.accelerate(projections, where=lambda *_: choice)
    report = jaxgemm.explain(with_gradients(fast, 1), masters(p), x)
    assert sum(", c bfloat16" in title for title in report.products) == 2


@pytest.mark.parametrize("recipe", [None, "fp8_block", "mxfp8"])
def test_joined_products_give_what_each_would_alone(backend, p, x, recipe):
    p, fast = masters(p), jaxgemm.accelerate(projections, recipe, where=every)

    def apart(p, x):
        return [
            jaxgemm.accelerate(lambda p, x, i=i: projections(p, x)[i], recipe, where=every)(p, x)
            for i in range(3)
        ]

    assert_alike(with_gradients(fast, (0, 1))(p, x), with_gradients(apart, (0, 1))(p, x), 1e-2)


def test_a_frozen_weight_gets_no_gradient_for_sharing_an_input(p, x):
    p, fast = masters(p), jaxgemm.accelerate(projections)
    gradient = jax.grad(lambda v: sum(jnp.sin(y).astype(F32).sum() for y in fast(p | {"v": v}, x)))
    report = str(jaxgemm.explain(gradient, p["v"]))
    assert len(re.findall(r"\n\d+\. .*", report)) == 2  # They are the joined one, and v's gradient.


@pytest.mark.parametrize(("examples", "count"), [(1, 2), (8, 1)])
def test_stored_weights_are_joined_where_the_copy_pays(p, examples, count):
    fast = jax.vmap(jaxgemm.accelerate(lambda p, x: (x @ p["gate"]) * (x @ p["up"])), (None, 0))
    x = jax.ShapeDtypeStruct((examples, D, D), BF16)
    assert cuda_text(fast, p, x).count("dot_general ") == count


def test_joined_products_have_a_forward_derivative(p, x):
    arguments = masters(p), x
    fast, plain = (
        jax.jvp(f, arguments, arguments) for f in (jaxgemm.accelerate(projections), projections)
    )
    assert_alike(fast, plain, 3e-2)


def test_a_weight_that_depends_on_the_first_product_is_not_joined(p, x):
    def function(p, x):
        first = x @ p["gate"].astype(x.dtype)
        return x @ (p["up"].astype(x.dtype) * jnp.tanh(first).mean((0, 1)))

    p, fast = masters(p), jaxgemm.accelerate(function)
    assert outcomes(fast, p, x) == ["converted: gate", "converted: up"]
    assert_alike(fast(p, x), function(p, x), 1e-2)


def test_joined_products_are_linear(p, x):
    p = masters(p)

    def function(p, x):
        return x @ p["gate"].astype(x.dtype), x @ p["up"].astype(x.dtype)

    def transposed(function):
        return jax.linear_transpose(functools.partial(function, p), x)(function(p, x))

    assert_alike(transposed(jaxgemm.accelerate(function)), transposed(function), 1e-2)


def test_a_policy_saves_joined_products(p, x):
    policy = jax.checkpoint_policies.dots_saveable
    fast = jaxgemm.accelerate(
        jax.checkpoint(lambda p, x: jax.tree.map(jnp.sin, projections(p, x)), policy=policy)
    )
    jaxpr = jax.make_jaxpr(jax.grad(lambda x: sum(y.sum() for y in fast(masters(p), x))))(x)
    assert primitives(jaxpr.jaxpr).count("jaxgemm_product") == 1 + 3


def test_other_products_between_keep_products_apart(p, x):
    def cross_attention(p, x, context):
        for name in ("gate", "up"):
            x = x @ (context @ p[name].astype(x.dtype))[..., :D].mT @ context
        return x

    found = outcomes(jaxgemm.accelerate(cross_attention), masters(p), x, x)
    assert not any("sharing" in each for each in found)


def test_an_outer_accelerate_sees_each_joined_product(p, x):
    twice = jaxgemm.accelerate(jaxgemm.accelerate(projections), "fp8_block", where=every)
    once = jaxgemm.accelerate(projections, "fp8_block", where=every)
    assert_alike(twice(masters(p), x), once(masters(p), x), 1e-3)


def test_products_stay_apart_on_an_explicit_mesh_of_one_device(p, x):
    def function(p, x):
        return (x @ p["gate"]) * (x @ p["up"])

    with jax.set_mesh(jax.make_mesh((1,), ("x",))):
        p = {name: jax.device_put(p[name], jax.P(None, "x")) for name in ("gate", "up")}
        ours, theirs = (
            jax.jit(jax.grad(lambda p, f=f: f(p, x).sum()))(p)
            for f in (jaxgemm.accelerate(function), function)
        )
        assert outcomes(jaxgemm.accelerate(function), p, x) == ["converted: gate", "converted: up"]
        assert_alike(ours, theirs, 1e-2)
