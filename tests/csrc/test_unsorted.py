"""`moe` for a few tokens, which one call runs with no sort."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda import library
from jaxgemm._spec.formats import E4M3, E8M0_CODES, FORMATS
from tests.families import sorts
from tests.handlers import ACCEPTED, buffer, verdict
from tests.layers import reference
from tests.layers.test_moe import arguments
from tests.reference import (
    ALL_FORMATS,
    BF16,
    F16,
    F32,
    cuda_text,
    custom_calls,
    data_movement,
    same_bits,
    to_float64,
)

pytestmark = pytest.mark.hopper

NAMES = "gate", "up", "down"
IN_OUT, OUT_IN = "bf16 [in, out]", "bf16 [out, in]"
KINDS = [IN_OUT, OUT_IN, *ALL_FORMATS]


def whole_weight(rng, count, depth, width, kind, variant):
    """Small whole numbers under scales of 1 and 2. The variant picks among the format's options."""
    values = rng.integers(-2, 3, (count, width, depth), np.int8)
    if kind not in FORMATS:
        return (values.swapaxes(1, 2) if kind == IN_OUT else values).astype(BF16)
    format, more = FORMATS[kind], {}
    dtype = format.scale_dtypes[variant // 2 % len(format.scale_dtypes)]
    powers = rng.integers(0, 2, format.scales_shape(values.shape))
    scales = (127 + powers if dtype == E8M0_CODES else 2.0**powers).astype(dtype)
    if format.is_integer and variant % 3:
        more["zero_points"] = rng.integers(-1, 2, scales.shape, np.int8)
    if format.has_tensor_scale and variant % 3:
        shape = (count, width)[: variant % 3]
        more["tensor_scale"] = np.exp2(rng.integers(0, 2, shape), dtype=np.float32)
    q = jaxgemm.ScaledArray(values.astype(np.float32).astype(format.element), scales, kind, **more)
    return (jaxgemm.prepare(q) if variant % 2 else q).mT


def whole_layer(rng, tokens, k, count, d, n, d_out, kinds, variant):
    """Arguments on which every sum is exact in float32, so that its order cannot matter."""
    sizes = zip(NAMES, (d, d, n), (n, n, d_out), (kinds[0], *kinds), strict=True)
    given = {name: whole_weight(rng, count, *more, variant) for name, *more in sizes}
    biases = [rng.integers(-9, 10, (count, x)).astype(BF16) for x in (n, n, d_out)]
    x = rng.integers(-19, 20, (tokens, d)) * (rng.random((tokens, d)) < 3 / d)
    return given | {
        "x": x.astype(BF16),
        "experts": rng.integers(-1, count + 1, (tokens, k), np.int32),
        "scores": np.exp2(rng.integers(0, 2, (tokens, k))).astype([F32, BF16, F16][variant % 3]),
        "biases": tuple(None if variant % 5 == i else x for i, x in enumerate(biases)),
    }


def in_block_fp8(row):
    blocks = np.pad(row, (0, -row.size % 128)).reshape(-1, 128)
    scales = np.exp2(np.ceil(np.log2(np.maximum(abs(blocks).max(1, keepdims=True), 1) / 448)))
    return (to_float64((blocks / scales).astype(E4M3)) * scales).ravel()[: row.size]


def rounded_as_documented(given, kinds, recipe):
    """The layer with ReLU in float64, rounded wherever a layer of experts rounds."""
    weights = [to_float64(given[name]) for name in NAMES]
    weights = [w.mT if x == OUT_IN else w for w, x in zip(weights, (kinds[0], *kinds), strict=True)]
    out = np.zeros((len(given["x"]), weights[2].shape[-1]))

    def rounded(x):
        return to_float64(x.astype(BF16))

    for (token, choice), expert in np.ndenumerate(given["experts"]):
        if 0 <= expert < len(weights[0]):
            b = [0 if x is None else to_float64(x[expert]) for x in given["biases"]]
            narrowed = in_block_fp8 if recipe else to_float64
            x = narrowed(to_float64(given["x"][token]))
            g, u = (rounded(x @ weights[i][expert] + b[i]) for i in range(2))
            y = rounded(narrowed(rounded(np.maximum(g, 0) * u)) @ weights[2][expert])
            out[token] += float(given["scores"][token, choice]) * (y + b[2])
    return out.astype(BF16)


def check(rng, sizes, kinds, variant=1, recipe=None, **compiler_options):
    """The sizes are the tokens, k, the experts, d, n and d_out. Gate and up have the first kind."""

    def layer(given):
        stored = zip(NAMES, (kinds[0], *kinds), strict=True)
        given = given | {name: given[name].mT for name, kind in stored if kind == OUT_IN}
        return jaxgemm.moe(**given, activation="relu", recipe=recipe)

    given = whole_layer(rng, *sizes, kinds, variant)
    assert "unsorted: " in str(jaxgemm.explain(layer, given))
    out = jax.jit(layer, compiler_options=compiler_options)(given)
    np.testing.assert_array_equal(
        *map(to_float64, (out, rounded_as_documented(given, kinds, recipe)))
    )


@pytest.fixture
def unsorted(monkeypatch):
    sorts(monkeypatch, False)


@pytest.mark.parametrize(("variant", "kind"), list(enumerate(KINDS)))
def test_every_format_rounds_where_the_layer_does(backend, unsorted, rng, variant, kind):
    recipe = "fp8_block" if kind in FORMATS and variant % 3 == 1 else None
    check(rng, (3, 3, 4, 288, 160, 136), (kind, kind), variant, recipe)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4 * len(KINDS)))
def test_random_layers(unsorted, seed):
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    kinds = kind, KINDS[rng.integers(len(KINDS))] if seed % 5 == 0 else kind
    multiple = 32 if any("4" in x for x in kinds) else 16 if set(kinds) & set(FORMATS) else 8
    tokens, k, count = map(int, rng.integers(1, (9, 17, 7)))
    d, n, d_out = (multiple * int(x) for x in np.exp(rng.uniform(0, np.log(1600 / multiple), 3)))
    d_out += 0 if kinds[1] == IN_OUT else int(rng.integers(8))
    recipe = "fp8_block" if set(kinds) <= set(FORMATS) and rng.random() < 0.4 else None
    check(rng, (tokens, k, count, d, n, d_out), kinds, int(rng.integers(30)), recipe)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [IN_OUT, OUT_IN, "mxfp4", "fp8_128x128", "int4_1x32"])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 4, 2, 2880, 2880, 2880),
        (2, 16, 2, 32768, 64, 8),
        (8, 2, 2, 64, 16384, 264),
        (1, 16, 2, 32, 2048, 4200),
    ],
)
def test_long_rows_and_many_tiles(unsorted, rng, kind, sizes):
    check(rng, sizes, (kind, kind), 5, "fp8_block" if kind == "fp8_128x128" else None)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (BF16, {"activation": "gelu_exact"}),
        (BF16, {"recipe": "fp8_block"}),
        ("mxfp4", {"activation": "gpt_oss", "limit": 1.3}),
        ("nvfp4", {"activation": "gelu"}),
        ("fp8_128x128", {"recipe": "fp8_block"}),
        ("fp8_row", {"precision": "highest"}),
        ("int4_1x32", {}),
    ],
)
def test_real_numbers_and_nan_in_what_is_idle(backend, unsorted, rng, kind, options):
    given = reference.for_recipe(arguments(rng, (4,), 288, 160, 72, kind=kind, k=3))
    given["experts"] = jnp.array([[3, 1, 3], [-1, 4, 2**31 - 1], [1, -(2**31), 3], [1, 1, 1]])
    is_idle = jnp.array([True, False, True, False])

    def spoilt(x, where):
        fill = 255 if x.dtype == E8M0_CODES else np.nan
        return jnp.where(where.reshape(-1, *[1] * (x.ndim - 1)), np.array(fill).astype(x.dtype), x)

    bad = given | {"x": spoilt(given["x"], jnp.arange(4) == 1)}
    bad["scores"] = jnp.where(
        (given["experts"] < 0) | (given["experts"] > 3), np.nan, bad["scores"]
    )
    for name in (*NAMES, "biases"):
        bad[name] = jax.tree.map(
            lambda x: spoilt(x, is_idle) if x.itemsize > 1 or x.dtype in (E4M3, E8M0_CODES) else x,
            given[name],
        )
    layer, recipe = jax.jit(functools.partial(jaxgemm.moe, **options)), options.get("recipe")
    out = layer(**given)
    same_bits(layer(**bad), out)
    assert not out[1].any()
    plain = {k: v for k, v in options.items() if k in ("activation", "limit")}
    theirs = reference.with_recipe(functools.partial(reference.moe, **plain), recipe, given)
    reference.assert_matches((out,), reference.expected(theirs, given, out)[:1], recipe)
    # NaN in a token that has an expert reaches all of that token's result, and no other's.
    out = np.isnan(to_float64(layer(**given | {"x": given["x"].at[2, 200].set(np.nan)})))
    assert out[2].all() and out.sum() == out[2].size


@pytest.mark.parametrize("kind", ["mxfp4", "mxfp8"])
def test_large_scales_and_nan_in_a_chosen_expert(backend, unsorted, rng, kind):
    given = whole_layer(rng, 2, 2, 2, 64, 96, 40, (kind, kind), 0) | {"biases": None}
    given["experts"] = np.array([[0, 0], [0, 1]], np.int32)
    down, layer = given["down"].mT, jax.jit(functools.partial(jaxgemm.moe, activation="relu"))
    scales = down.scales.view(np.uint8) + 20
    scales[1, 7, 2] = 255
    wanted = np.array(layer(**given) * 2**20)
    wanted[1, 7] = np.nan
    same_bits(layer(**given | {"down": jaxgemm.ScaledArray(down.values, scales, kind).mT}), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [BF16, "mxfp4", "fp8_128x128"])
def test_layers_in_a_cuda_graph_give_the_same_bits_on_every_run(unsorted, rng, kind):
    given = arguments(rng, (2,), 1024, 512, 1024, kind=kind, k=4)

    @jax.jit
    def layer(given):
        return given | {"x": jaxgemm.moe(**given, limit=1)}

    def layers(given):
        return functools.reduce(lambda given, _: layer(given), range(8), given)["x"]

    wanted, graph = layers(given), jax.jit(layers)
    for _ in range(50):
        same_bits(graph(given), wanted)


def model_layer(tokens, k, count, d, n, kind):
    def made():
        weights = (jnp.zeros((count, *shape), BF16) for shape in ((d, n), (d, n), (n, d)))
        if kind:
            weights = (jaxgemm.prepare(jaxgemm.quantize(w, kind, axis=-2)) for w in weights)
        choices = jnp.zeros((tokens, k), jnp.int32)
        return jnp.zeros((tokens, d), BF16), choices, choices.astype(F32), *weights

    return jax.eval_shape(made)


@pytest.mark.parametrize(
    ("sizes", "kind", "recipe"),
    [
        ((4, 32, 2880, 2880), "mxfp4", None),
        ((8, 128, 2048, 768), "fp8_128x128", "fp8_block"),
        ((8, 128, 2048, 768), None, None),
    ],
)
def test_the_price_chooses_it_for_a_few_tokens_only(sizes, kind, recipe):
    layer = functools.partial(jaxgemm.moe, recipe=recipe)
    for tokens in (1, 2):
        text = cuda_text(layer, *model_layer(tokens, *sizes, kind))
        assert custom_calls(text) == ["unsorted_experts"] and not data_movement(text)
    assert "unsorted: one call" in str(jaxgemm.explain(layer, *model_layer(1, *sizes, kind)))
    # Eight tokens that all choose the same experts are better served by one read of each.
    k, _, *widths = sizes
    assert "sort" in custom_calls(cuda_text(layer, *model_layer(8, k, k, *widths, kind)))


@pytest.mark.parametrize(
    ("sizes", "kind", "options"),
    [
        ((9, 2, 32, 64, 64), None, {}),
        ((1, 17, 32, 64, 64), None, {}),
        ((1, 16, 32, 64, 2056), None, {}),
        ((1, 2, 4, 64, 60), None, {}),
        ((1, 2, 4, 80, 64), "mxfp4", {}),
        ((1, 2, 4, 64, 64), "int8_row", {"precision": "highest"}),
    ],
)
def test_what_the_kernel_cannot_take_is_sorted(unsorted, sizes, kind, options):
    text = cuda_text(functools.partial(jaxgemm.moe, **options), *model_layer(*sizes, kind))
    assert "sort" in custom_calls(text)


@pytest.mark.library
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, ACCEPTED),
        ({"experts": buffer((1, 1, 2, 17), np.int32)}, "with 16 choices"),
        ({"scores": buffer((1, 1, 1, 3), F32)}, "must be 2 contiguous rows of 3"),
        ({"hidden": buffer((1, 1, 5, 32), BF16)}, "must be 6 contiguous rows"),
        ({"out": buffer((1, 1, 2, 41), BF16)}, "must be 4 matrices of 41 x 32"),
        ({"gate": buffer((1, 3, 32, 64), BF16)}, "must be 4 matrices"),
        ({"gate": buffer((1, 4, 64, 32), BF16, "ijcr")}, "one format and layout"),
        ({"up": buffer((1, 4, 32, 64), E4M3)}, "needs scales"),
        ({"down_scales": buffer((1, 4, 39, 1), F32)}, "do not lie along the rows"),
        ({"down_factors": buffer((1, 3, 1, 1), F32)}, "the factors"),
        ({"up_biases": buffer((1, 4, 31, 1), BF16)}, "the biases"),
    ],
)
def test_the_handler_checks_its_buffers(changes, message):
    given = dict.fromkeys(("gate", "up"), buffer((1, 4, 32, 64), BF16))
    given |= {"down": buffer((1, 4, 40, 32), E4M3), "down_scales": buffer((1, 4, 40, 1), F32)}
    given |= {"x": buffer((1, 1, 2, 64), BF16), "out": buffer((1, 1, 2, 40), BF16)}
    given |= {"experts": buffer((1, 1, 2, 3), np.int32), "scores": buffer((1, 1, 2, 3), F32)}
    given |= {"hidden": buffer((1, 1, 6, 32), BF16)} | changes
    results = {name: given.pop(name) for name in ("out", "hidden")}
    blocking = {"down_block_rows": 1, "down_block_cols": 128, "down_interleaved": 0}
    assert message in verdict(library.UNSORTED, given, results, blocking | {"quantizes": 0})
