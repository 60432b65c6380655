"""The weights that a recipe and `quantize_weights` spare, and what `where` may answer."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxgemm
from jaxgemm._transform.arguments import is_quantized
from tests.meshes import Manual, cpu_mesh
from tests.reference import F32
from tests.transform.helpers import outcomes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, TOKENS = jax.ShapeDtypeStruct((4, 64), F32), jnp.arange(4)


def generate(p, x):
    def step(x, _):
        token = (x @ p["w"] @ p["spared"]).argmax(-1)
        return jnp.sin(token[:, None] + x), token

    return lax.scan(step, x, length=3)[1]


def split_head(p, x):
    specs = {"in_specs": (P(), P(None, "x")), "out_specs": P(None, "x")}
    return jax.shard_map(jnp.matmul, mesh=cpu_mesh(Manual), **specs)(x @ p["w"], p["spared"])


def chunked_head(p, x):
    chunks, hidden = p["spared"].reshape(64, 8, -1).swapaxes(0, 1), x @ p["w"]
    return lax.scan(lambda top, w: (jnp.maximum(top, (hidden @ w).max()), None), 0.0, chunks)[0]


def carried_scores(p, x):
    def step(scores, _):
        return x @ p["w"] @ p["spared"], jnp.argsort(scores)

    return lax.scan(step, jnp.zeros((4, 128)), length=2)[1]


def loss(p, x):
    return jnp.einsum(
        "tv,tv->", jax.nn.log_softmax(x @ p["w"] @ p["spared"]), x[:, :1] + jnp.zeros(16384)
    )


SPARED = {
    "a tied table": (
        "a vocabulary",
        (100, 64),
        lambda p, x: p["spared"][TOKENS] @ p["w"] @ p["spared"].T,
    ),
    "a table, cast and scaled": (
        "a vocabulary",
        (100, 64),
        lambda p, x: (
            jax.jit(lambda w, i: w[i])(2 * p["spared"].astype(jnp.bfloat16), 1)
            @ p["w"]
            @ p["spared"].T
        ),
    ),
    "a table of columns": (
        "a vocabulary",
        (64, 100),
        lambda p, x: p["spared"][:, TOKENS].T @ p["w"] @ p["spared"],
    ),
    "a one-hot lookup": (
        "a vocabulary",
        (100, 64),
        lambda p, x: jax.nn.one_hot(TOKENS, 100) @ p["spared"] @ p["w"],
    ),
    "a head": ("a vocabulary", (64, 16384), lambda p, x: x @ p["w"] @ p["spared"]),
    "a head before a loss": ("a vocabulary", (64, 16384), loss),
    "a head in a sampling loop": ("a vocabulary", (64, 16384), generate),
    "a head on a mesh": ("a vocabulary", (64, 16384), split_head),
    "a head in chunks": ("a vocabulary", (64, 16384), chunked_head),
    "argmax": ("a router", (64, 1024), lambda p, x: (x @ p["w"] @ p["spared"]).argmax(-1)),
    "argmin": ("a router", (64, 128), lambda p, x: (-(x @ p["w"] @ p["spared"])).argmin(-1)),
    "a sort": (
        "a router",
        (64, 128),
        lambda p, x: jnp.argsort(jax.nn.softmax(x @ p["w"] @ p["spared"])),
    ),
    "top_k of all tokens": (
        "a router",
        (64, 2048 // 4),
        lambda p, x: lax.top_k((x @ p["w"] @ p["spared"]).ravel(), 2),
    ),
    "a choice in the next step": ("a router", (64, 128), carried_scores),
    "few outputs": ("thin", (64, 32), lambda p, x: x @ p["w"] @ p["spared"]),
    "few inputs": (
        "thin",
        (2, 16, 64),
        lambda p, x: jnp.einsum("tab,abd", x[:, :32].reshape(4, 2, 16), p["spared"]).T @ p["w"],
    ),
    "a gain": ("thin", (4, 64), lambda p, x: jnp.einsum("td,td->td", x, p["spared"]) @ p["w"]),
}

QUANTIZED = {
    "a wide layer": ((64, 16384), lambda p, x: (x @ p["spared"]).reshape(-1, 64) @ p["w"]),
    "a smaller head": ((64, 1025), lambda p, x: (x @ p["w"] @ p["spared"]).argmax(-1)),
    "what a sort only carries": (
        (64, 64),
        lambda p, x: lax.sort_key_val(x, x @ p["w"] @ p["spared"]),
    ),
    "heads of 16": ((64, 4, 16), lambda p, x: jnp.einsum("td,dhs->ths", x @ p["w"], p["spared"])),
    "experts picked by index": (
        (3, 64, 64),
        lambda p, x: x @ p["w"] @ p["spared"][x[0, 0].astype(int)],
    ),
    "a product before the choice": (
        (64, 64),
        lambda p, x: ((x @ p["w"] @ p["spared"]) @ x.T).argmax(-1),
    ),
}


def parameters(shape):
    return {"w": jax.ShapeDtypeStruct((64, 64), F32), "spared": jax.ShapeDtypeStruct(shape, F32)}


def quantized_names(model, p, **options):
    small = jaxgemm.quantize_weights(model, p, X, format="mxfp8", **options)
    return {name for name, w in small.items() if is_quantized(w)}


@pytest.mark.parametrize("name", SPARED)
def test_what_is_spared(name):
    kind, shape, model = SPARED[name]
    p = parameters(shape)
    assert quantized_names(model, p) == {"w"}
    found = outcomes(jaxgemm.accelerate(model, "fp8_block"), p, X)
    weighted = [line for line in found if "neither" not in line and "as quick" not in line]
    assert sorted("in fp8_block" in line for line in weighted) == [False, True]
    assert any("spared" in line and f"is {kind}" in line for line in found)


@pytest.mark.parametrize("name", QUANTIZED)
def test_what_is_not_spared(name):
    shape, model = QUANTIZED[name]
    assert quantized_names(model, parameters(shape)) == {"w", "spared"}


def test_a_head_is_spared_when_the_gradient_is_taken_inside():
    assert quantized_names(jax.grad(loss), parameters((64, 16384))) == {"w"}


@pytest.mark.parametrize("precision", ["highest", lax.DotAlgorithmPreset.F32_F32_F32])
def test_a_recipe_spares_a_precision_that_is_asked_for(precision):
    def model(p, x):
        return jnp.dot(x @ p["w"], p["spared"], precision=precision)

    p = parameters((64, 64))
    first, second = outcomes(jaxgemm.accelerate(model, "mxfp8"), p, X)
    assert first.endswith("in mxfp8") and "not quantized since it asks for the precision" in second
    assert quantized_names(model, p) == {"w", "spared"}


def test_explain_says_why_a_weight_of_a_quantized_model_is_dense():
    model, p = SPARED["a tied table"][2], parameters((100, 64))
    small = jaxgemm.quantize_weights(model, p, X, format="mxfp4")
    found = outcomes(jaxgemm.accelerate(model), small, X)
    assert found == ["converted: w", "converted: spared, not quantized since it is a vocabulary"]


def test_where_replaces_the_defaults_and_may_give_a_name():
    model, p = SPARED["a tied table"][2], parameters((100, 64))
    names = {("w",): "dense", ("spared",): "mxfp8"}
    fast = jaxgemm.accelerate(model, "fp8_block", where=lambda path, _: names[path])
    assert outcomes(fast, p, X) == ["converted: w", "converted: spared, in mxfp8"]
    options = {"format": "int4_1x32", "zero_points": True}
    small = jaxgemm.quantize_weights(
        model, p, X, where=lambda path, _: path == ("w",) or "mxfp8", **options
    )
    assert (small["w"].format, small["spared"].format) == ("int4_1x32", "mxfp8")
    assert small["w"].zero_points is not None
    with pytest.raises(ValueError, match=r"`where` returned 'mxfp4'.*'dense'"):
        jax.eval_shape(jaxgemm.accelerate(model, where=lambda *_: "mxfp4"), p, X)
    with pytest.raises(ValueError, match="Unknown format 'fp8_block'"):
        quantized_names(model, p, where=lambda *_: "fp8_block")


def test_it_says_so_if_it_spares_everything():
    with pytest.warns(UserWarning, match="spared: it is thin, which `where` can pick"):
        assert not quantized_names(lambda p, x: x @ p["spared"], parameters((64, 8)))


def test_adapters_stay_trainable():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.eval_shape(lambda: nnx.LoRALinear(64, 64, lora_rank=64, rngs=nnx.Rngs(0)))
    small = jaxgemm.quantize_weights(model, X, format="int4_1x32")
    assert is_quantized(small.kernel.get_value()) and not is_quantized(
        small.lora.lora_a.get_value()
    )
    found = outcomes(lambda model, x: jaxgemm.accelerate(model, "mxfp8")(x), model, X)
    assert sum(line.endswith("it is an adapter") for line in found) == 2


LOOKUPS = {
    "masked_one_hot": lambda t, i: (jax.nn.one_hot(i, 100) * (i > 0)[:, None]) @ t,
    "scaled_one_hot": lambda t, i: (8 * jax.nn.one_hot(i, 100)) @ t,
    "one_hot_into_remat": lambda t, i: jax.checkpoint(jnp.matmul)(jax.nn.one_hot(i, 100), t),
    "zeroed_padding_row": lambda t, i: t.at[0].set(0)[i],
    "appended_row": lambda t, i: jnp.concatenate([t, jnp.zeros((1, 64))])[i],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_other_lookups_spare_a_table(name):
    def model(p, tokens):
        return LOOKUPS[name](p["table"], tokens) @ p["w"] @ p["table"].T

    p = {"table": jax.ShapeDtypeStruct((100, 64), F32), "w": jax.ShapeDtypeStruct((64, 64), F32)}
    small = jaxgemm.quantize_weights(model, p, jnp.arange(4), format="mxfp8")
    assert not is_quantized(small["table"])


def test_picking_a_matrix_along_an_inner_axis_is_no_lookup():
    def model(p, x):
        return lax.fori_loop(0, 3, lambda i, x: x @ p["w"][:, i], x)

    small = jaxgemm.quantize_weights(
        model, {"w": jax.ShapeDtypeStruct((64, 3, 64), F32)}, X, format="mxfp8"
    )
    assert is_quantized(small["w"])


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_head_that_a_checkpoint_computes_again_is_spared(is_chunked):
    def loss(p, x):
        head = jax.checkpoint(lambda h: jax.nn.logsumexp(h @ p["spared"], -1).sum())
        x = x @ p["w"]
        return lax.map(head, x.reshape(2, 2, 64)).sum() if is_chunked else head(x)

    assert quantized_names(jax.grad(loss, 1), parameters((64, 16384))) == {"w"}


def test_a_weight_that_a_row_of_parameters_scales_converts():
    fast = jaxgemm.accelerate(lambda p, x: x @ (p["w"] * p["spared"]), "mxfp8")
    assert outcomes(fast, parameters((1, 64)), X) == ["converted: w, in mxfp8"]


@pytest.mark.parametrize(
    ("tokens", "width", "outputs", "is_spared"),
    [
        (8192, 512, [2048], True),
        (8192, 2048, [256, 256], True),
        (8192, 2048, [512, 256], False),
        (4096, 512, [2048], False),
    ],
)
def test_a_recipe_spares_narrow_products_of_many_tokens(tokens, width, outputs, is_spared):
    def model(weights, x):
        return [x @ w for w in weights]

    types = [jax.ShapeDtypeStruct((width, n), jnp.bfloat16) for n in outputs]
    x = jax.ShapeDtypeStruct((tokens, width), jnp.bfloat16)
    for outcome in outcomes(jaxgemm.accelerate(model, "fp8_block"), types, x):
        assert ("so narrow" in outcome, "in fp8_block" in outcome) == (is_spared, not is_spared)
    mapped = jax.vmap(jaxgemm.accelerate(model, "fp8_block"), (None, 0))
    assert all(("so narrow" in outcome) == is_spared for outcome in outcomes(mapped, types, x))
    picked = jaxgemm.accelerate(model, "fp8_block", where=lambda *_: True)
    assert all("in fp8_block" in outcome for outcome in outcomes(picked, types, x))
