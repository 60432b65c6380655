"""The parameters that `quantize_weights` returns, and models of other libraries."""

import pickle

import jax
import jax.numpy as jnp
import pytest
from jax import export

import jaxgemm
from tests.reference import ALL_FORMATS, BF16, F32, assert_same_array, normal, same_bits
from tests.transform.helpers import assert_alike, check, decoded, outcomes, quantized, weights


def attention(p, tokens):
    x = p["table"][tokens] * p["gain"] + p["places"][: len(tokens)]
    heads = jnp.einsum("td,dhs->ths", x, p["in"])
    return jnp.einsum("ths,hsd->td", jnp.tanh(heads), p["out"]) @ p["table"].T


TOKENS = jnp.array([1, 7, 3])
SHAPES = {
    "table": (10, 64),
    "places": (8, 64),
    "in": (64, 4, 16),
    "out": (4, 16, 64),
    "gain": (64,),
}


def test_quantizes_along_the_summed_axes_and_nothing_else(rng):
    params, options = weights(rng, **SHAPES), {"format": "int4_1x32", "zero_points": True}
    small = quantized(attention, params, jax.ShapeDtypeStruct((3,), jnp.int32), **options)
    assert small["places"] is params["places"] and small["gain"] is params["gain"]
    assert {name: x.shape for name, x in small.items()} == SHAPES
    assert_same_array(small["table"], jaxgemm.quantize(params["table"], **options))
    assert_same_array(
        small["out"].weight, jaxgemm.quantize(params["out"].reshape(64, 64).T, **options)
    )
    types = quantized(attention, jax.eval_shape(lambda: params), TOKENS, **options)
    assert jax.tree.structure(types) == jax.tree.structure(small)
    again = quantized(attention, small, TOKENS, format="mxfp8", weights=(0,))
    assert again[0]["in"] is small["in"]


@pytest.mark.parametrize("format", [*ALL_FORMATS[2:7], "int4_1x128", "int8_row"])
def test_formats(rng, format):
    params = weights(rng, BF16, **SHAPES)
    small = quantized(attention, params, TOKENS, format=format)
    expected = jax.jit(attention)(decoded(small, params), TOKENS)
    assert_alike(jaxgemm.accelerate(attention)(small, TOKENS), expected, 1e-2)


def test_what_is_stored(rng, tmp_path):
    small = quantized(attention, weights(rng, **SHAPES), TOKENS, format="mxfp4")
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(small)]
    assert {"['in'].weight.prepared_v2_values", "['table'].prepared_v2_scales"} < set(paths)
    fast = jax.jit(jaxgemm.accelerate(attention))
    expected = fast(small, TOKENS)
    assert expected.dtype == F32

    jaxgemm.save_safetensors(path := tmp_path / "small.safetensors", small)
    assert_same_array(jaxgemm.load_safetensors(path)["in"].weight, small["in"].weight)
    loaded = jaxgemm.load_weights(path, like=jax.eval_shape(lambda: small))
    checks = [export.DisabledSafetyCheck.custom_call("ALL")]
    data = export.export(fast, disabled_checks=checks)(small, TOKENS).serialize()
    assert b"jaxgemm.Packed" in data and b"jaxgemm._" not in pickle.dumps(small)
    for restored in (loaded, pickle.loads(pickle.dumps(small))):
        same_bits(export.deserialize(data).call(restored, TOKENS), expected)


def test_says_what_it_leaves(rng):
    w, x = normal(rng, (64, 64)), normal(rng, (2, 32))
    with pytest.warns(UserWarning, match="leaves these dense:\n  w: .*two kinds of axis"):
        same = quantized(lambda p, x: x @ p["w"].reshape(32, 128), {"w": w}, x, format="mxfp4")
    assert same["w"] is w
    with pytest.warns(UserWarning, match="found no weight"):
        quantized(lambda w: w + 1, w, format="mxfp4")
    with pytest.raises(TypeError, match=r"not \['axis'\]"):
        quantized(jnp.add, w, w, format="mxfp4", axis=0)
    with pytest.raises(ValueError, match="Unknown format 'int3'"):
        quantized(jnp.add, w, w, format="int3")


def test_linen(rng):
    linen = pytest.importorskip("flax.linen")

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            x += linen.MultiHeadAttention(2, use_bias=False)(x)
            return x + linen.Dense(32)(linen.gelu(linen.Dense(64)(x))), None

    options = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "length": 2}
    model, x = linen.scan(linen.remat(Block), **options)(), normal(rng, (2, 4, 32), F32)
    variables = jax.jit(model.init)(jax.random.key(0), x, None)
    check(lambda variables, x: model.apply(variables, x, None)[0], variables, x, left=2, bound=1e-2)


def test_nnx(rng):
    nnx = pytest.importorskip("flax.nnx")

    class Model(nnx.Module):
        def __init__(self, keys):
            self.layers = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(keys)

        def __call__(self, x):
            run = nnx.scan(
                lambda layer, x: nnx.silu(layer(x)), in_axes=(0, nnx.Carry), out_axes=nnx.Carry
            )
            return run(self.layers, x)

    graph, state = nnx.split(Model(jax.random.split(jax.random.key(0))))

    def function(state, x):
        return nnx.merge(graph, state, copy=True)(x)

    check(function, state, x := normal(rng, (4, 32), F32))
    found = outcomes(jaxgemm.accelerate(function), state, x)
    assert found == ["fused into gemm, with bias, silu: layers/kernel"]


def test_equinox(rng):
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(32, 8, 64, 1, key=jax.random.key(0))
    x = normal(rng, (4, 32), F32)

    def function(model, x):
        return jax.vmap(model)(x)

    fast, small = (
        jaxgemm.accelerate(function),
        quantized(function, model, x, format="mxfp8"),
    )
    assert outcomes(fast, small, x)[0] == "fused into mlp: layers/0/weight"
    assert_alike(fast(small, x), function(decoded(small, model), x), 3e-3)
    ours, theirs = (eqx.filter_grad(lambda m, f=f: f(m, x).sum())(model) for f in (fast, function))
    assert_alike(ours, theirs, 3e-3)
