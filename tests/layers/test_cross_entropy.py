"""`linear_cross_entropy` against float64, and its checks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._program.loss import op
from tests import gpus
from tests.families import STEP_KERNELS, force
from tests.gpu_compiler import compiled_for_gpu, needs_plugin
from tests.layers.loss_reference import (
    GRADIENT,
    LOSS,
    RECIPE,
    arrays,
    check,
    cross_entropy,
    expected,
    take_route,
    with_gradients,
)
from tests.reference import (
    BF16,
    F16,
    F32,
    cuda_text,
    custom_calls,
    normal,
    relative_error,
    same_bits,
    to_float64,
)

GIB = 2**30
EVERY_OPTION = {"softcap": 5.0, "z_loss": 0.01, "label_smoothing": 0.1}


@pytest.fixture
def fused(backend, monkeypatch):
    take_route(monkeypatch, "fused")


@pytest.fixture(params=["fused", "plain"])
def route(request, backend, monkeypatch):
    take_route(monkeypatch, request.param)


def set_budget(monkeypatch, budget):
    monkeypatch.setattr(op, "BUDGET", budget)


def with_extras(rng, given, labels):
    size = given["w"].shape[1]
    weights = rng.uniform(0, 2, labels.shape).astype(F32)
    extras = {
        "bias": normal(rng, (size,), F32),
        "label_weights": weights,
        "factor": np.float32(0.75),
    }
    return given | extras, np.where(
        rng.random(labels.shape) < 0.2, rng.choice([-100, size]), labels
    )


def test_random_losses(backend, monkeypatch, layer_seed):
    take_route(monkeypatch, "plain" if layer_seed % 5 in (1, 3) else "fused")
    rng = np.random.default_rng(layer_seed)
    longest = 3000 if jax.default_backend() == "gpu" else 300
    tokens = [(rng.integers(20, longest),), (3, rng.integers(7, 50))][layer_seed % 2]
    d, size = rng.choice([24, 64, 67, 256]), rng.integers(2, 2 * longest)
    size = size if layer_seed % 3 else size + -size % 8
    given, labels = arrays(rng, tokens, d, size, spread=rng.choice([0.1, 2, 8]))
    extras, labels = with_extras(rng, given, labels)
    given |= {name: x for name, x in extras.items() if rng.random() < 0.4 and name != "factor"}
    options = {name: x for name, x in EVERY_OPTION.items() if rng.random() < 0.35}
    options |= {"table": rng.random() < 0.5, "finds_argmax": bool(rng.random() < 0.5)}
    check(given, labels, reduction=("none", "sum", "mean")[layer_seed // 2 % 3], **options)


@pytest.mark.parametrize(("dtype", "options"), [(BF16, {}), (BF16, EVERY_OPTION), (F32, {})])
def test_the_loss_without_gradients(fused, rng, dtype, options):
    given, labels = with_extras(rng, *arrays(rng, (300,), 64, 1001, dtype, spread=35))
    given["bias"] = given["bias"].at[128:400].set(-100 if options else -np.inf)
    labels = np.where((labels >= 128) & (labels < 400), 1000, labels)
    precision = "highest" if dtype == F32 else None
    loss = functools.partial(cross_entropy, precision=precision, finds_argmax=True, **options)
    out, argmax = jax.jit(loss)(labels=labels, **given)
    wanted, _, logits = expected(given, labels, 1, **options)
    assert relative_error(out, wanted) <= LOSS
    assert options or (argmax == logits.argmax(-1)).all()


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("budget", [2**19, 2**21])
def test_chunks_and_slabs(route, monkeypatch, rng, reduction, budget):
    set_budget(monkeypatch, budget)
    given, labels = with_extras(rng, *arrays(rng, (700,), 128, 601))
    check(given, labels, reduction=reduction, label_smoothing=0.1, finds_argmax=True, table=True)


@pytest.mark.parametrize("recipe", [None, "fp8_block"])
def test_a_softmax_that_is_saved_in_portions(backend, monkeypatch, rng, recipe):
    take_route(monkeypatch, "portions")
    given, labels = with_extras(rng, *arrays(rng, (3, 233), 128, 601, spread=1))
    bounds = (RECIPE, RECIPE) if recipe else (LOSS, GRADIENT)
    check(given, labels, bounds, recipe=recipe, label_smoothing=0.1, finds_argmax=True, table=True)


@pytest.mark.hopper
def test_the_gradient_of_x_alone_is_made_in_the_forward_pass(backend, monkeypatch, rng):
    take_route(monkeypatch, "portions")
    given, labels = arrays(rng, (3, 50), 64, 601)
    labels[0, :7], cotangent = -1, rng.uniform(0.5, 2, labels.shape).astype(F32)
    wanted = expected(given, labels, cotangent)[1]["x"]
    cotangent[0, :7] = np.inf

    @jax.jit
    def gradient(x):
        loss = functools.partial(jaxgemm.linear_cross_entropy, w=given["w"], labels=labels)
        return jax.vjp(loss, x)[1](cotangent)[0]

    assert relative_error(gradient(given["x"]), wanted) <= GRADIENT
    assert str(jaxgemm.explain(gradient, given["x"])).count("cross-entropy:") == 1


def test_logits_that_are_computed_again_come_in_slabs(backend, monkeypatch, rng):
    set_budget(monkeypatch, 2**23)
    monkeypatch.setattr(op, "LEAST_GPU_BUDGET", 0)
    given, labels = with_extras(rng, *arrays(rng, (260,), 16, 9001, F32))
    check(given, labels, (1e-6, LOSS), precision="highest", table=True)
    report = str(jaxgemm.explain(step(), *types(260, 16, 9001, F32)))
    assert "260 tokens and 1152 logits at a time" in report


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_float16_has_the_bounds_of_bf16(route, rng, reduction):
    given, labels = with_extras(rng, *arrays(rng, (140,), 32, 203, F16))
    check(given, labels, reduction=reduction, table=True)


@pytest.mark.parametrize(("dtype", "bound"), [(F32, LOSS), (F16, 1e-3)])
def test_other_dtypes(backend, rng, dtype, bound):
    given, labels = with_extras(rng, *arrays(rng, (40,), 32, 203, dtype))
    check(given, labels, (1e-6, bound), reduction="sum", precision="highest", **EVERY_OPTION)


@pytest.mark.gpu
def test_float32_on_tensor_cores(monkeypatch, rng):
    set_budget(monkeypatch, 2**25)
    check(*arrays(rng, (1200,), 128, 4000, F32), (1e-3, 3e-3), reduction="mean", table=True)


def test_float16_gradients_meet_their_loss_scale_before_they_are_rounded(route, rng):
    given, labels = arrays(rng, (40,), 32, 200, F16)
    given["label_weights"] = np.full(40, 2.0**-24, F32)
    scaled = with_gradients(given, labels, 2.0**24, reduction="sum")[1]
    plain = with_gradients(given | {"label_weights": np.ones(40, F32)}, labels, 1, reduction="sum")
    same_bits(scaled["w"], plain[1]["w"])


@pytest.mark.parametrize("kind", ["spread", "late", "shifted", "masked", "common column"])
def test_logits_of_a_hundred(route, rng, kind):
    given, labels = arrays(rng, (200,), 64, 1000, spread=35 if kind == "spread" else 1)
    late = np.arange(1000) >= 500
    biases = {"late": np.where(late, 100, -100), "masked": np.where(late, -100, -np.inf)}
    given["bias"] = biases.get(kind, np.full(1000, 100 * (kind == "shifted"))).astype(F32)
    if kind == "common column":
        given["x"], given["w"][0] = jnp.asarray(given["x"]).at[:, 0].set(10), -10
    labels = 500 + labels // 2 if kind == "masked" else labels
    check(given, labels, reduction="sum", finds_argmax=True)


@pytest.mark.parametrize(("margin", "options"), [(15, {}), (70, {}), (120, {"z_loss": 1e-4})])
def test_a_confident_model(route, rng, margin, options):
    given, labels = arrays(rng, (150,), 256, 640, spread=1)
    given["x"] = (margin * given["w"].T[labels].astype(F32)).astype(BF16)
    out, _ = check(given, labels, **options)
    assert options or 0 < out.max() < 0.1


@pytest.mark.parametrize("recipe", ["fp8_block", "mxfp8"])
@pytest.mark.parametrize(
    "options",
    [{"reduction": "mean", "table": True, "z_loss": 0.01}, {"softcap": 4.0}, EVERY_OPTION],
)
def test_recipes(route, rng, recipe, options):
    given, labels = with_extras(rng, *arrays(rng, (203,), 256, 500, spread=1))
    check(given, labels, (RECIPE / 5, RECIPE), recipe=recipe, **options)


@pytest.mark.parametrize("recipe", [None, "fp8_block"])
def test_offsets_that_fail_in_a_later_chunk(fused, monkeypatch, rng, recipe):
    set_budget(monkeypatch, 2**20)
    given, labels = arrays(rng, (900,), 128, 512, spread=1)
    given["x"] = jnp.asarray(given["x"]).at[:, 0].set(0).at[300, 0].set(128)
    given["w"][0] = np.arange(512) == 400
    bounds = (RECIPE / 5, RECIPE) if recipe else (LOSS, GRADIENT)
    check(given, labels, bounds, recipe=recipe, reduction="sum")


@pytest.mark.parametrize(
    ("format", "recipe"),
    [("mxfp4", None), ("nvfp4", None), ("int4_1x32", None), ("fp8_128x128", "fp8_block")],
)
def test_a_frozen_head(route, monkeypatch, rng, format, recipe):
    set_budget(monkeypatch, 2**19 if format == "int4_1x32" else op.BUDGET)
    given, labels = arrays(rng, (150,), 256, 777, spread=1)
    given["w"] = jaxgemm.quantize(given["w"], format, axis=0)
    given["w"] = jaxgemm.prepare(given["w"]) if format == "int4_1x32" else given["w"]
    # As in `matmul`, a format that bf16 cannot hold is rounded to it.
    bounds = (RECIPE / 5, RECIPE) if recipe else (LOSS, GRADIENT)
    check(given, labels, bounds, recipe=recipe, reduction="mean", label_smoothing=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in STEP_KERNELS if "exponentiating" in name])
@pytest.mark.parametrize("options", [{}, {"softcap": 4.0, "z_loss": 0.01}])
def test_each_kernel_on_several_tiles_a_block(monkeypatch, rng, name, options):
    take_route(monkeypatch, "fused")
    force(monkeypatch, Choice(name, cluster_m=2))
    given, labels = arrays(rng, (1100,), 1280 if options else 256, 9001, spread=1)
    recipe = "fp8_block" if "fp8" in name else None
    bounds = (RECIPE / 5, RECIPE) if recipe else (LOSS, GRADIENT)
    check(given, labels - 9, bounds, recipe=recipe, finds_argmax=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("recipe", "bound"), [(None, GRADIENT), ("fp8_block", RECIPE)])
def test_more_logits_than_int32_counts(rng, recipe, bound):
    """With "none" they are one matrix, and with "sum" they come in chunks."""
    given, labels = arrays(rng, (8448,), 128, 2**18, spread=1)
    steps = step(recipe=recipe), step(reduction="sum")
    whole, in_chunks = (jax.jit(each)(given["x"], given["w"].T, labels) for each in steps)
    for actual, wanted in zip(*map(jax.tree.leaves, (whole, in_chunks)), strict=True):
        assert relative_error(actual, to_float64(wanted)) <= bound
    assert relative_error(whole[1][0][-128:], to_float64(in_chunks[1][0][-128:])) <= bound


def test_strict_promotion_changes_nothing(rng):
    given, labels = with_extras(rng, *arrays(rng, (8,), 128, 130))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        options = {"reduction": "mean", "label_smoothing": 0.1, "recipe": "fp8_block"}
        strict = with_gradients(given, labels, 1, finds_argmax=True, **options)
    jax.tree.map(same_bits, strict, with_gradients(given, labels, 1, finds_argmax=True, **options))


def test_the_argmax_is_jaxs(route):
    bias = np.zeros((4, 300), F32)
    bias[1, [140, 141, 290]], bias[2, [7, 200, 201]], bias[3] = 1, [9, np.nan, np.nan], -np.inf
    x, w, labels = jnp.zeros((4, 8), BF16), jnp.ones((8, 300), BF16), jnp.array([0, 140, 201, -1])
    function = jax.jit(lambda b: cross_entropy(x, w, labels, bias=b, finds_argmax=True)[1])
    for row in bias:
        np.testing.assert_array_equal(function(row), np.full(4, jnp.argmax(row)))


def test_where_no_token_counts_all_is_zero(backend, rng):
    given, labels = arrays(rng, (9,), 16, 40)
    for own in (given, given | {"label_weights": np.zeros(9, F32)}):
        ignored = labels if "label_weights" in own else np.array([-1, 40, 2**32 + 1] * 3)
        loss = functools.partial(jaxgemm.linear_cross_entropy, labels=ignored, reduction="mean")
        out = jax.value_and_grad(lambda own, loss=loss: loss(**own))(own)
        assert not any(np.any(np.asarray(x, F32)) for x in jax.tree.leaves(out))


@pytest.mark.parametrize(("tokens", "size"), [((), 5), ((0,), 5), ((3,), 1)])
def test_the_least_shapes(backend, rng, tokens, size):
    given, labels = arrays(rng, tokens, 8, size)
    check(given, np.asarray(labels, np.uint8), reduction="sum")


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"w": np.ones((9, 8), F32)}, TypeError, r"x \(4, 8\) and w \(9, 8\).*table.T"),
        ({"x": np.ones((4, 8), np.int32)}, TypeError, "`x` must hold floats.*int32"),
        ({"labels": np.ones(4, F32)}, TypeError, "integers, not float32"),
        ({"labels": np.ones((4, 1), np.int32)}, TypeError, r"\(4, 1\).*\(4,\)"),
        ({"bias": np.ones(8, F32)}, TypeError, r"\(8,\).*\(9,\)"),
        ({"label_weights": np.ones(3)}, TypeError, r"`label_weights` has shape \(3,\)"),
        ({"reduction": "avg"}, ValueError, "'avg'"),
        ({"softcap": 0}, ValueError, "`softcap`.*above 0, not 0"),
        ({"z_loss": float("nan")}, ValueError, "`z_loss`.*nan"),
        ({"label_smoothing": 1.5}, ValueError, "from 0 to 1, not 1.5"),
        ({"label_smoothing": "0.1"}, TypeError, "'0.1'"),
        ({"recipe": "fp4"}, ValueError, "'fp4'"),
    ],
)
def test_bad_arguments(changes, error, text):
    given = {"x": np.ones((4, 8), F32), "w": np.ones((8, 9), F32), "labels": np.ones(4, np.int32)}
    with pytest.raises(error, match=text):
        jaxgemm.linear_cross_entropy(**given | changes)


def step(moving=(0, 1), **options):
    def loss(x, table, labels):
        return jaxgemm.linear_cross_entropy(x, table.T, labels, **options).sum()

    return jax.value_and_grad(loss, moving)


def types(tokens, d, size, dtype=BF16):
    shapes = ((tokens, d), dtype), ((size, d), dtype), ((tokens,), jnp.int32)
    return [jax.ShapeDtypeStruct(*x) for x in shapes]


@pytest.mark.hopper
@pytest.mark.parametrize(("recipe", "kernel"), [(None, ""), ("fp8_block", "fp8_block_")])
def test_no_float32_logits_are_written(recipe, kernel):
    text = cuda_text(step(recipe=recipe), *types(4096, 1024, 32768))
    assert f"{kernel}exponentiating" in text and "4096x32768xf32" not in text
    assert "stablehlo.while" not in text  # The host would wait for its condition.
    assert ("requantize" in custom_calls(text)) == bool(recipe)


@pytest.mark.optimized
@pytest.mark.parametrize("sizes", [(81920, 4096, 128256), (10**6, 4096, 50257)])
def test_memory_is_bounded_on_a_cpu(sizes):
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(step(reduction="mean")).lower(*types(*sizes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * GIB


@needs_plugin
@pytest.mark.parametrize(
    ("sizes", "dtype", "recipe"),
    [
        ((81920, 1024, 151936), BF16, None),
        ((81920, 1024, 151936), BF16, "fp8_block"),
        ((81920, 4096, 128256), BF16, None),
        ((81920, 4096, 128256), F32, None),
        ((10**6, 4096, 128256), BF16, None),
    ],
)
def test_memory_is_bounded_on_a_gpu(sizes, dtype, recipe):
    compiled = compiled_for_gpu(step(reduction="mean", recipe=recipe), *types(*sizes, dtype))
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * GIB


@needs_plugin
@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((8192, 1024, 151936), BF16, {}),
        ((81920, 1024, 151936), BF16, {}),
        ((81920, 4096, 128256), BF16, {}),
        ((8192, 4096, 32000), BF16, {"label_smoothing": 0.1}),
        ((8184, 768, 50257), BF16, {}),
        ((8192, 1024, 151936), BF16, {"moving": 0}),
        ((8192, 4096, 128256), "int4_1x128", {"moving": 0}),
        ((8192, 4096, 128256), F16, {}),
        ((81920, 1024, 151936), BF16, {"recipe": "fp8_block"}),
        ((8192, 4096, 128256), BF16, {"recipe": "fp8_block"}),
        ((1024, 4096, 128256), BF16, {"recipe": "fp8_block"}),
        ((4095, 2048, 32000), BF16, {"recipe": "mxfp8"}),
        ((4096, 2048, 32000), F32, {}),
        ((2048, 512, 20000), F32, {}),
    ],
)
def test_none_takes_two_bytes_a_logit_and_a_few_numbers_a_token(sizes, dtype, options):
    (tokens, _, size), is_format = sizes, isinstance(dtype, str)
    x, table, labels = types(*sizes, BF16 if is_format else dtype)
    table = jax.eval_shape(lambda x: jaxgemm.quantize(x, dtype), table) if is_format else table
    compiled = compiled_for_gpu(step(**options), x, table, labels)
    assert compiled.memory_analysis().temp_size_in_bytes <= tokens * (2 * size + 80)


@needs_plugin
def test_none_keeps_that_bound_on_an_a100(monkeypatch):
    gpus.pretend(monkeypatch, gpus.A100)
    compiled = compiled_for_gpu(step(), *types(8184, 768, 50257), gpu=gpus.A100)
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * 8184 * 50257


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("sizes", "options", "text", "products"),
    [
        ((8192, 1024, 151936), {}, "saving the softmax;", 1),
        ((8192, 4096, 128256), {"recipe": "fp8_block"}, "saving the softmax;", 1),
        ((8192, 1024, 151936), {"recipe": "fp8_block"}, "softmax of 4096 + 4096 tokens", 1),
        ((8192, 768, 50257), {}, "saving the softmax of 5632 tokens", 2),
        ((8192, 1024, 151936), {"moving": 0}, "with the gradients of x;", 1),
    ],
)
def test_none_computes_few_logits_again(sizes, options, text, products):
    report = str(jaxgemm.explain(step(**options), *types(*sizes)))
    passes = report.split("cross-entropy:")[1:]
    assert text in passes[0]
    assert sum("a softmax's exponentials" in each for each in passes) == products


@needs_plugin
def test_only_the_argmax_is_used(rng):
    """XLA's compiler once crashed on the reduction that this leaves unused."""
    x, table, labels = types(64, 64, 512, F32)
    compiled = compiled_for_gpu(
        lambda x, w, y: cross_entropy(x, w.T, y, finds_argmax=True)[1], x, table, labels
    )
    assert compiled.out_info.shape == labels.shape


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("sizes", "dtype", "kernels"),
    [
        ((1024, 256, 4096), BF16, 0),
        ((2**17, 128, 72), BF16, 0),
        ((1024, 512, 8192), F32, 0),
        ((2048, 512, 8192), BF16, 2),
        ((2048, 512, 8192), F16, 2),
    ],
)
def test_a_small_head_takes_three_plain_products(sizes, dtype, kernels):
    """A fused one is lowered twice, for when its offsets fail."""
    text = cuda_text(step(), *types(*sizes, dtype))
    assert text.count("_exponentiating_") == kernels
    ours = sum("gemm" in call for call in custom_calls(text))
    assert kernels or ours + text.count("stablehlo.dot_general") == 3


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, "fp8_block"])
def test_every_run_gives_the_same_bits(rng, recipe):
    given, labels = arrays(rng, (3000,), 256, 20001)
    function = jax.jit(step(reduction="mean", recipe=recipe))
    first = function(given["x"], given["w"].T, labels % 7)
    for _ in range(5):
        jax.tree.map(same_bits, function(given["x"], given["w"].T, labels % 7), first)
