"""`load_weights(convert=)` gives what the same function makes of the decoded tensors."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgemm
from jaxgemm import Packed, ScaledArray, load_weights
from jaxgemm._checkpoint import weights as loading
from tests.checkpoint.test_integers import FOLDERS
from tests.meshes import Auto, cpu_mesh
from tests.reference import BF16, F32, assert_close, normal, operand, same_bits, to_float64

D = 256
MAPPINGS = {
    "as it is": lambda a, b: a,
    "transposed and cast": lambda a, b: a.T.astype(F32),
    "heads": lambda a, b: a.T.reshape(D, 4, 64),
    "heads first": lambda a, b: a.reshape(4, 64, D).transpose(0, 2, 1),
    "summed heads": lambda a, b: a.T.reshape(2, 128, D),
    "one head": lambda a, b: a[:64].T[:, None],
    "rotary halves": lambda a, b: a.reshape(4, 2, 32, D).swapaxes(1, 2).reshape(D, D).T,
    "sliced": lambda a, b: jnp.split(a, 2, 1)[1][3::2],
    "stacked": lambda a, b: jnp.stack([a.T, b.T]),
    "stacked heads": lambda a, b: jnp.stack([x.T.reshape(D, 4, 64) for x in (a, b, a)]),
    "stacked inside": lambda a, b: jnp.stack([a.T, b.T], 1),
    "stacked twice": lambda a, b: jnp.stack([jnp.stack([a, b])] * 3).swapaxes(0, 1)[1:, 1:],
    "interleaved": lambda a, b: jnp.stack([a, b], 1).reshape(2 * D, D),
    "joined": lambda a, b: jnp.concatenate([a.T, b[:40].T], 1),
    "joined heads": lambda a, b: jnp.concatenate([a.T.reshape(D, 4, 64), b[:64].T[:, None]], 1),
    "joined in heads": lambda a, b: jnp.concatenate([x.reshape(4, 64, D) for x in (a, b)], 1),
}


def saved(folder, rng, format):
    tensors = {name: operand(rng, (D, D), format) for name in "ab"} | {"norm": normal(rng, (D,))}
    jaxgemm.save_safetensors(folder / "w", tensors)
    return folder / "w", tensors


def decoded(x):
    return x.packing.unpack(x.weight, F32) if isinstance(x, Packed) else jaxgemm.dequantize(x)


@pytest.mark.parametrize("name", MAPPINGS)
def test_each_mapping_keeps_every_number(tmp_path, rng, name):
    formats = "int4_1x32", "nvfp4", "fp8_128x128"
    for format in formats[list(MAPPINGS).index(name) % 3 :][:2]:
        path, tensors = saved(tmp_path, rng, format)
        w = load_weights(path, convert=lambda t: {"w": MAPPINGS[name](t["a"], t["b"])})["w"]
        same_bits(decoded(w), MAPPINGS[name](*(jaxgemm.dequantize(tensors[x]) for x in "ab")))


def test_a_scanned_model_runs_without_decoding(tmp_path, rng):
    def convert(t):
        layers = {
            "q": jnp.stack([t[x].T.reshape(D, 4, 64) for x in "ab"]),
            "o": jnp.stack([t[x].T.reshape(4, 64, D) for x in "ba"]),
        }
        return {"layers": layers, "gain": 1 + t["norm"], "heads": 4}

    def model(p, x):
        def layer(x, w):
            return jnp.einsum(
                "ths,hsd->td", jnp.einsum("td,dhs->ths", x, w["q"]), w["o"]
            ) / 64, None

        return jax.lax.scan(layer, x * p["gain"], p["layers"])[0]

    (path, tensors), x = saved(tmp_path, rng, "mxfp8"), normal(rng, (8, D))
    params = load_weights(path, convert=convert)
    assert params["heads"] == 4
    with warnings.catch_warnings(action="error"):
        out = jaxgemm.accelerate(model)(params, x)
    dense = tensors | {name: jaxgemm.dequantize(tensors[name], BF16) for name in "ab"}
    assert_close(out, to_float64(model(convert(dense), x)), 2e-2)
    like = jaxgemm.quantize_weights(model, convert(dense), x, format="mxfp8") | {"heads": None}
    again = load_weights(path, convert=convert, like=like)
    assert jax.tree.structure(again) == jax.tree.structure(like)


def test_reordered_columns_stack(rng):
    folder, key = FOLDERS / "gptq_v1_int4_asym_g32_desc_act", "model.layers.0.mlp.up_proj.weight"
    (w,) = load_weights(folder, convert=lambda t: [jnp.stack([t[key].T] * 2)])
    same_bits(jaxgemm.dequantize(w)[1].T, jaxgemm.dequantize(load_weights(folder)[key]))


def test_only_what_is_used_is_read(tmp_path, rng, monkeypatch):
    (path, _), keys, reader = saved(tmp_path, rng, "mxfp4"), [], loading.reader
    monkeypatch.setattr(loading, "reader", lambda x, *more: keys.append(x.key) or reader(x, *more))

    def convert(t):
        return {"x": {k: x.T for k, x in t.items()}["a"], "y": t["norm"]}

    load_weights(path, convert=convert, like={"x": jax.ShapeDtypeStruct((D, D), BF16)})
    assert keys == ["a", "x"]


def test_like_and_sharding_apply_to_the_results(tmp_path, rng):
    (path, tensors), sharding = saved(tmp_path, rng, "mxfp4"), NamedSharding(cpu_mesh(Auto), P("x"))
    like = {"w": jax.ShapeDtypeStruct((2, D, D), BF16), "n": jax.ShapeDtypeStruct((D,), "float16")}

    def convert(t):
        return {"w": jnp.stack([t["a"], t["b"]]), "n": t["norm"]}

    params = load_weights(path, convert=convert, like=like, sharding=sharding)
    assert all(x.sharding.spec[0] == "x" for x in jax.tree.leaves(params))
    same_bits(params["n"], np.asarray(tensors["norm"]).astype("float16"))
    with pytest.raises(ValueError, match=r"(?s)`convert` makes.*'more' is missing.*'w' is"):
        load_weights(path, convert=convert, like={"w": like["n"], "more": like["n"]})


def test_64_bit_tensors_are_not_narrowed(tmp_path):
    jaxgemm.save_safetensors(tmp_path / "w", {"hashes": np.array([2**40 + 1])})
    loaded = load_weights(tmp_path / "w", convert=lambda t: {"h": t["hashes"][None]})
    assert loaded["h"].tolist() == [[2**40 + 1]]


@pytest.mark.parametrize(
    ("mapping", "error", "message"),
    [
        (lambda t: t["a"] * 2, ValueError, "'a' cannot go through `mul`"),
        (lambda t: t["a"][:, 5:], ValueError, "'a' cannot go through `slice`.*cuts its blocks"),
        (lambda t: t["a"].astype("int8"), ValueError, "`convert_element_type`"),
        (lambda t: t["b"].reshape(-1), ValueError, r"'b' cannot be given the shape \(65536,\)"),
        (lambda t: t["b"].reshape(D, 2, -1).mT.reshape(D, D), ValueError, "columns.*reordered"),
        (lambda t: jnp.stack([t["a"], t["b"].T]), ValueError, "'a', 'b' cannot go through `stack`"),
        (lambda t: jnp.stack([t["a"], jnp.ones_like(t["b"])]), ValueError, "are dense"),
        (lambda t: np.stack([t["a"]]), TypeError, "Use jax.numpy"),
    ],
)
def test_what_would_decode_a_weight_raises(tmp_path, rng, mapping, error, message):
    with pytest.raises(error, match=message):
        load_weights(saved(tmp_path, rng, "mxfp4")[0], convert=lambda t: {"w": mapping(t)})


@pytest.mark.parametrize("format", ["nvfp4", "int4_row", "fp8_128x128"])
def test_stack(rng, format):
    parts = [operand(rng, (40, 160), format).mT for _ in range(3)]
    stacked = jaxgemm.stack([jaxgemm.prepare(parts[0]), *parts[1:]])
    assert isinstance(stacked, ScaledArray) and stacked.format == format
    same_bits(jaxgemm.dequantize(stacked), jnp.stack(list(map(jaxgemm.dequantize, parts))))
    with pytest.raises(ValueError, match=r"one shape, not \[\(40, 160\), \(160, 40\)\]"):
        jaxgemm.stack([parts[0], parts[1].mT])
    with pytest.raises(TypeError, match="ScaledArrays"):
        jaxgemm.stack([])


def test_errors_point_to_stack_and_to_accelerate(rng):
    w, x = operand(rng, (64, 64), "mxfp4").mT, normal(rng, (4, 64))
    routing = np.zeros((4, 1), np.int32), np.ones((4, 1), F32)
    for call in (
        lambda: jaxgemm.moe(x, *routing, [w, w], [w, w], [w, w]),
        lambda: jaxgemm.moe(x, *routing, w, w, w),
        lambda: jax.lax.scan(lambda x, w: (x @ w, None), x, w),
    ):
        with pytest.raises((TypeError, ValueError), match=r"jaxgemm\.stack"):
            call()
    heads = jaxgemm.quantize_weights(
        lambda w: jnp.einsum("td,dhs->ths", x, w), normal(rng, (64, 2, 32)), format="mxfp4"
    )
    for call in (jnp.asarray, lambda w: w.astype(F32), lambda w: 2 * w, lambda w: w.dtype):
        for weight in (w, heads):
            with pytest.raises((TypeError, AttributeError), match=r"jaxgemm\.accelerate"):
                call(weight)
