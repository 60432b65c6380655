"""What `accelerate` picks, fuses and says, and `remat_policy`."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jaxgemm
from jaxgemm._cuda.device import H100
from tests.gpu_compiler import compiled_for_gpu, needs_plugin
from tests.gpus import pretend
from tests.jaxprs import equations
from tests.reference import BF16, F32, cuda_text, custom_calls, data_movement, normal, same_bits
from tests.transform.helpers import assert_alike, count, outcomes, weights, with_gradients

POLICIES = jax.checkpoint_policies


@pytest.fixture
def params(rng):
    return weights(rng, BF16, gate=(64, 96), up=(64, 96), down=(96, 64), b=(96,))


@pytest.fixture
def x(rng):
    return normal(rng, (2, 16, 64))


def swiglu(p, x):
    return x + (jax.nn.silu(x @ p["gate"]) * (x @ p["up"] + p["b"])) @ p["down"]


@jax.custom_jvp
def relu(x):
    return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, out, x: tangent)  # Straight through.


def by_rows(p, x):
    def row(x):
        return p["down"].T @ (jax.nn.gelu(p["gate"].T @ x + p["b"]) * (p["up"].T @ x)) + x

    return jax.vmap(jax.vmap(row))(x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (swiglu, ["fused into mlp"] * 3),
        (by_rows, ["fused into mlp"] * 3),
        (
            lambda p, x: x + jax.nn.gelu(x @ p["up"] + p["b"]) @ p["down"],
            ["fused into mlp"] * 2,
        ),
        (
            lambda p, x: jax.nn.relu(jnp.dot(x, p["up"], preferred_element_type=F32).astype(BF16)),
            ["fused into gemm, with relu"],
        ),
        (lambda p, x: relu(x @ p["up"]), ["converted"]),
        (
            lambda p, x: jax.nn.gelu(x @ p["up"], approximate=False),
            ["converted"],
        ),
        (lambda p, x: (y := x @ p["up"]) * jax.nn.sigmoid(1.702 * y), ["converted"]),
        (lambda p, x: [(y := x @ p["up"]) + p["b"], y], ["converted"]),
        (lambda p, x: jax.nn.relu(x @ p["up"]) + p["b"], ["fused into gemm, with relu"]),
        (
            lambda p, x: (jax.nn.silu(x @ p["gate"]) * (-x @ p["up"])) @ p["down"],
            ["fused into gemm, with silu", "converted", "converted"],
        ),
    ],
)
def test_fuses_what_it_can_prove(params, x, function, expected):
    fast = jaxgemm.accelerate(function)
    assert [outcome.split(":")[0] for outcome in outcomes(fast, params, x)] == expected
    assert jax.eval_shape(fast, params, x) == jax.eval_shape(function, params, x)
    # JAX's own bf16 activations are further from this than the bound is.
    wide = with_gradients(function, (0, 1))(*jax.tree.map(lambda x: x.astype(F32), (params, x)))
    actual = with_gradients(fast, (0, 1))(params, x)
    assert_alike(actual, jax.tree.map(lambda x, like: x.astype(like.dtype), wide, actual), 3e-2)


def test_on_the_kernels(backend, params, x):
    small = jaxgemm.quantize_weights(swiglu, params, x, format="mxfp4")
    for given, recipe in ((params, None), (params, "fp8_block"), (small, None), (small, "mxfp8")):
        gate, up, down, b = (given[name] for name in ("gate", "up", "down", "b"))
        by_hand = jaxgemm.mlp(x, gate, up, down, biases=(None, b, None), residual=x, recipe=recipe)
        assert_alike(jaxgemm.accelerate(swiglu, recipe)(given, x), by_hand, 1e-3)


def scanned_heads(rng):
    def model(stack, x):
        def block(x, p):
            heads = jnp.einsum("td,dhs->ths", x, p["in"].astype(x.dtype))
            return x + jnp.einsum("ths,hsd->td", heads, p["out"].astype(x.dtype)), None

        return lax.scan(block, x, stack)[0]

    types = {"in": (3, 2048, 16, 128), "out": (3, 16, 128, 2048)}
    stack = {name: jax.ShapeDtypeStruct(shape, F32) for name, shape in types.items()}
    x = normal(rng, (16, 2048))
    small = jaxgemm.quantize_weights(model, stack, x, format="mxfp4")
    return jaxgemm.accelerate(model), small, x


@pytest.mark.parametrize(("gpu", "moves"), [(None, ["while"]), (H100, [])])
def test_scanned_weights_reach_the_kernels_as_they_lie(monkeypatch, rng, gpu, moves):
    arguments = scanned_heads(rng)
    pretend(monkeypatch, gpu)  # With one, the scan is unrolled.
    text = cuda_text(*arguments)
    counts = (2, 6) if gpu else (2,)  # Some versions of JAX lower an unrolled body only once.
    assert custom_calls(text) in [["gemm"] * n for n in counts] and data_movement(text) == moves


@needs_plugin
@pytest.mark.library
@pytest.mark.optimized
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="XLA copies every slice")
def test_xlas_gpu_compiler_copies_none_of_them(rng):
    one_layer = 2048 * 2048 // 2
    assert (
        compiled_for_gpu(*scanned_heads(rng)).memory_analysis().temp_size_in_bytes < one_layer / 4
    )


def routed(p, x):
    hidden = x @ p["up"] @ p["down"]
    logits = jax.checkpoint(lambda w: jax.nn.softmax(hidden @ w))(p["gate"])
    return jax.jit(lambda x: lax.top_k(x, 2))(logits + p["b"])


def test_a_router_keeps_its_precision(params, x):
    found = outcomes(jaxgemm.accelerate(routed, "mxfp8"), params, x)
    assert found == [
        "converted: up, in mxfp8",
        "converted: down, in mxfp8",
        "left, since gate is a router",
    ]
    assert isinstance(
        jaxgemm.quantize_weights(routed, params, x, format="mxfp8")["gate"], jax.Array
    )
    picked = jaxgemm.accelerate(routed, where=lambda *_: True)
    assert count("dot_general", picked, params, x) == 0
    sampling = jaxgemm.accelerate(lambda w, x: lax.top_k(x @ w, 5))
    assert count("dot_general", sampling, jnp.ones((64, 1025)), x) == 0


def test_where_and_several_arguments(params, x):
    seen = []

    def where(path, weight):
        seen.append((path, weight.shape, weight.dtype))
        return path != (2, 0, "up")

    def model(x, first, second):
        return (x @ first, x @ second[0]["up"], x @ jnp.sin(x).mT, first @ second[0]["down"])

    fast = jaxgemm.accelerate(model, weights=(1, 2), where=where)
    assert outcomes(fast, x, params["gate"], [params]) == [
        "converted: 1",
        "left, since `where` does not pick 2/0/up",
        "left, since neither operand is a weight",
        "left, since both operands are weights",
    ]
    assert seen == [((1,), (64, 96), BF16), ((2, 0, "up"), (64, 96), BF16)]


def test_a_quantized_weight_that_is_not_picked_is_still_not_decoded(params, x):
    small = jaxgemm.quantize_weights(swiglu, params, x, format="mxfp4")
    fast = jaxgemm.accelerate(swiglu, "mxfp8", where=lambda *_: False)
    same_bits(fast(small, x), jaxgemm.accelerate(swiglu)(small, x))


def test_it_has_the_functions_signature_and_traces_once(params, x):
    traces = []

    @dataclasses.dataclass
    class Config:
        scale: float

    def model(p, x, mode="fast", *, config=None, layers=1):
        """A model."""
        traces.append(layers)
        return {"y": x @ p["up"] * (config.scale if config else 1), "mode": mode, "same": p["up"]}

    fast, config = jaxgemm.accelerate(model), Config(0.0)
    assert (inspect.signature(fast), fast.__doc__) == (inspect.signature(model), "A model.")
    assert [fast(params, x, layers=n)["mode"] for n in (1, 1, True)] == ["fast"] * 3
    assert traces == [1, True]
    assert not fast(params, np.asarray(x), config=config)["y"].any()
    config.scale = 1.0
    assert fast(params, x, config=config)["y"].any()
    small = params | {"up": jaxgemm.quantize(params["up"], "mxfp4", axis=0)}
    assert fast(small, x)["same"].format == "mxfp4"


def test_vmap_over_models_and_export(params, x):
    small = jaxgemm.quantize_weights(swiglu, params, x, format="int4_1x32")
    fast, two = jaxgemm.accelerate(swiglu), jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), small)
    assert_alike(jax.vmap(fast)(two, x), fast(small, x), 1e-2)
    tokens = jax.ShapeDtypeStruct(export.symbolic_shape("b, t, 64"), BF16)
    checks = [export.DisabledSafetyCheck.custom_call("ALL")]
    exported = export.export(jax.jit(fast), disabled_checks=checks)(small, tokens)
    assert_alike(exported.call(small, x), fast(small, x), 1e-2)


def test_warnings(params, x):
    with pytest.warns(UserWarning, match="no product to convert in <lambda>.*closure"):
        jaxgemm.accelerate(lambda x: swiglu(params, x).sum())(x[0, 0])


def test_errors(params, x):
    with pytest.raises(ValueError, match="Unknown recipe 'int4'"):
        jaxgemm.accelerate(swiglu, "int4")
    with pytest.raises(TypeError, match="must be a function or a module, not dict"):
        jaxgemm.accelerate(params)
    with pytest.raises(TypeError, match="positions of the arguments"):
        jaxgemm.accelerate(swiglu, weights="p")
    with pytest.raises(TypeError, match=r"arguments \[0\], but the call has 0"):
        jaxgemm.accelerate(swiglu)(p=params, x=x)
    small = jaxgemm.quantize_weights(swiglu, params, x, format="mxfp8")
    with pytest.raises(TypeError, match="no useful derivative"):
        jax.grad(lambda p: jaxgemm.accelerate(swiglu)(p, x).sum(), allow_int=True)(small)


@pytest.mark.parametrize(
    "policy",
    [POLICIES.dots_saveable, POLICIES.dots_with_no_batch_dims_saveable, POLICIES.nothing_saveable],
)
def test_remat_recomputes_what_it_would_in_jax(params, x, policy):
    def block(matmul, p, x):
        hidden = jnp.sin(matmul(x, p["up"]))
        return jnp.sin(matmul(hidden, jnp.stack([p["down"]] * 2)[: len(x)])).sum()

    def products(function, name):
        return count(name, jax.grad(function), params, x)

    plain = jax.checkpoint(functools.partial(block, jnp.matmul), policy=policy)
    ours = jax.checkpoint(
        functools.partial(block, jaxgemm.matmul), policy=jaxgemm.remat_policy(policy)
    )
    assert products(ours, "jaxgemm_product") == products(plain, "dot_general")
    for function in (
        plain,
        jax.checkpoint(lambda p, x: jnp.sin(swiglu(p, x)).sum(), policy=policy),
    ):
        for recipe in (None, "mxfp8"):
            fast = jaxgemm.accelerate(function, recipe)
            both = products(fast, "jaxgemm_product") + products(fast, "dot_general")
            steps = equations(jax.make_jaxpr(jax.grad(fast))(params, x).jaxpr)
            blocks = [
                x.params["structure"].of(x.invars)[0]
                for x in steps
                if x.primitive.name == "jaxgemm_block"
            ]
            fused = sum(len(block.weights) for block in blocks)  # A gated product is two.
            assert both + fused == products(function, "dot_general")
