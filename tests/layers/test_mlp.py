"""`mlp` against float64, under transformations and on meshes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import PartitionSpec as P

import jaxgemm
from jaxgemm._cuda.device import H100
from tests import gpus
from tests.layers import reference
from tests.layers.reference import arguments, assert_matches, expected, with_gradients, with_recipe
from tests.meshes import Auto, Explicit, cpu_mesh, on_host, typed_modes
from tests.reference import (
    BF16,
    F16,
    F32,
    assert_close,
    cuda_text,
    custom_calls,
    data_movement,
    normal,
    same_bits,
    to_float64,
)

SMALL = (3, 8), 64, 96, 40


def check(rng, given, **options):
    return reference.check(rng, jaxgemm.mlp, reference.mlp, given, **options)


@pytest.mark.parametrize(
    ("sizes", "kinds", "options"),
    [
        (SMALL, {}, {}),
        (((70,), 33, 130, 17), {"kind": F32}, {"activation": "gelu"}),
        (((), 64, 96, 40), {"kind": F16, "dtype": F16}, {"activation": "relu"}),
        (SMALL, {"kind": F32, "dtype": F32, "biased": False}, {"activation": "gpt_oss"}),
        (((200,), 64, 96, 40), {}, {"activation": "gpt_oss", "limit": 1}),
        (SMALL, {}, {"activation": lambda g, u: jnp.tanh(g) * u, "limit": 1.5}),
        (SMALL, {"gated": False}, {"activation": "gelu"}),
        (SMALL, {"gated": False}, {"activation": "gelu_exact"}),
        (SMALL, {}, {"activation": "gelu_exact"}),
        (SMALL, {"kind": "mxfp4"}, {}),
        (SMALL, {"kind": "int4_1x32", "gated": False}, {"activation": "relu"}),
        (((2, 40), 160, 136, 72), {"kind": F32}, {"recipe": "fp8_block"}),
        (SMALL, {"gated": False}, {"recipe": "mxfp8"}),
        (((2, 72), 160, 144, 72), {"gated": False}, {"recipe": "fp8_block", "activation": "gelu"}),
        (SMALL, {"gated": False, "biased": False}, {"recipe": "fp8_block"}),
        (SMALL, {"gated": False, "kind": "fp8_128x128"}, {"recipe": "fp8_block"}),
        (((), 64, 96, 40), {"gated": False}, {"activation": "relu"}),
        (SMALL, {}, {"recipe": "fp8_block", "activation": "gelu_exact"}),
        (SMALL, {"kind": "fp8_128x128"}, {"recipe": "fp8_block"}),
        (((), 64, 96, 40), {"kind": "nvfp4"}, {"recipe": "mxfp8"}),
    ],
)
def test_result_and_gradients(backend, rng, sizes, kinds, options):
    given = arguments(rng, *sizes, **kinds)
    given["residual"] = normal(rng, (*sizes[0], sizes[-1]), given["x"].dtype)
    if kinds.get("kind") == F32:  # Masters that round to themselves.
        given |= {x: given[x].astype(BF16).astype(F32) for x in ("gate", "up", "down")}
    out, gradients = check(rng, given, **options)
    assert out.dtype == given["x"].dtype
    assert all(x.dtype == given[name].dtype for name, x in gradients.items() if hasattr(x, "dtype"))


@pytest.mark.gpu
def test_random_layers(layer_seed):
    rng, seed = np.random.default_rng(layer_seed), layer_seed % 18
    sizes = rng.integers(40, 700, 4) if seed % 2 else 128 * rng.integers(1, 8, 4)
    kind = [BF16, "mxfp4", "nvfp4", "fp8_128x128", "mxfp8", "int4_1x128"][seed // 3]
    given = arguments(rng, (int(sizes[0]),), *map(int, sizes[1:]), kind, gated=seed % 5 > 0)
    recipe = [None, "fp8_block", "mxfp8"][seed % 3]
    check(rng, given, recipe=recipe, activation=str(rng.choice(["silu", "gelu", "gelu_exact"])))


def test_a_recipe_quantizes_as_quantized_dot_general_does(rng):
    x, gate, up, down, _ = arguments(rng, *SMALL, biased=False).values()
    dot = functools.partial(
        jaxgemm.quantized_dot_general("fp8_block"), dimension_numbers=(((2,), (0,)), ((), ()))
    )
    hidden = jax.nn.relu(dot(x, gate)) * dot(x, up)
    ours = jaxgemm.mlp(x, gate, up, down, activation="relu", recipe="fp8_block")
    assert_close(ours, to_float64(dot(hidden, down)))


@pytest.mark.parametrize(
    ("residual", "dtype"),
    [(1.5, BF16), (np.ones(40, np.float32), F32), (np.ones((8, 1), np.int32), BF16)],
)
def test_only_the_residual_promotes(rng, residual, dtype):
    given = arguments(rng, *SMALL, F32, F32) | {"x": normal(rng, (8, 64))}
    for recipe in (None, "mxfp8"):
        layer = functools.partial(jaxgemm.mlp, residual=residual, recipe=recipe)
        assert jax.eval_shape(layer, **given).dtype == dtype


def test_no_tokens(rng):
    out, gradients = check(rng, arguments(rng, (0,), 8, 8, 4))
    assert out.shape == (0, 4) and not gradients["up"].any()


def test_an_activation_may_hold_a_parameter(rng):
    given = arguments(rng, *SMALL, F32, F32)

    def slope(layer):
        return jax.grad(lambda a: layer(**given, activation=lambda g, u: jnp.sin(a * g) * u).sum())

    with jax.checking_leaks(), jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(
            *(jax.jit(slope(x))(0.5) for x in (jaxgemm.mlp, reference.mlp)), 1e-3
        )


@pytest.mark.parametrize(
    ("kind", "recipe", "gated"),
    [(BF16, None, True), (BF16, None, False), (BF16, "mxfp8", True), ("mxfp4", "mxfp8", True)],
)
def test_vmap_scan_and_remat(rng, kind, recipe, gated):
    stack = arguments(rng, (8,), 32, 64, 32, kind, experts=(2,), gated=gated)

    def model(layer, x, **weights):
        def member(x):
            # Both layers read `x` itself, so that one's rounding does not move the other's.
            block = jax.checkpoint(lambda total, w: (layer(x, **w, residual=total), None))
            return lax.scan(block, x, weights)[0]

        return jax.vmap(member)(x.reshape(2, 4, 32)).reshape(8, 32)

    dy, ours = normal(rng, (8, 32)), functools.partial(jaxgemm.mlp, recipe=recipe)
    actual = jax.jit(functools.partial(with_gradients, functools.partial(model, ours)))(stack, dy)
    theirs = functools.partial(model, with_recipe(reference.mlp, recipe, stack))
    assert_matches(actual, expected(theirs, stack, dy), recipe)


@pytest.mark.parametrize("recipe", [None, "fp8_block"])
@pytest.mark.parametrize("policy", [None, jaxgemm.dots_saveable])
def test_remat_changes_no_gradient_without_a_gate(rng, recipe, policy):
    given, dy = arguments(rng, *SMALL, gated=False), normal(rng, (3, 8, 40))
    layer = functools.partial(jaxgemm.mlp, activation="gelu", recipe=recipe)
    both = layer, jax.checkpoint(layer, policy=policy)
    plain, redone = (jax.jit(functools.partial(with_gradients, x))(given, dy) for x in both)
    assert_matches(redone, jax.tree.map(to_float64, plain))


def test_each_example_has_its_own_bias_gradient(backend, rng):
    x, _, up, down, (_, bias, _) = arguments(rng, *SMALL, gated=False).values()

    def gradients(layer, x, up, down, bias):
        def total(bias, x):
            return layer(x, None, up, down, biases=(None, bias, None)).sum()

        return jax.vmap(jax.grad(total), (None, 0))(bias, x)

    wanted = gradients(reference.mlp, *(each.astype(F32) for each in (x, up, down, bias)))
    ours = jax.jit(functools.partial(gradients, jaxgemm.mlp))(x, up, down, bias)
    assert_close(ours, to_float64(wanted), 2e-2)


def test_other_derivatives_are_right_or_raise(rng):
    x, *weights, _ = arguments(rng, (2,), 8, 8, 4, F32, F32).values()

    def curvature(layer):
        return jax.jit(jax.hessian(lambda x: layer(x, *weights).sum()))(x)

    with jax.default_matmul_precision("highest"):
        assert_close(curvature(jaxgemm.mlp), to_float64(curvature(reference.mlp)))
    with pytest.raises(TypeError):
        curvature(functools.partial(jaxgemm.mlp, recipe="mxfp8"))


def test_export_with_any_count_of_tokens(rng):
    x, *weights, _ = arguments(rng, (5,), 64, 96, 40, "mxfp4").values()
    layer = jax.jit(functools.partial(jaxgemm.mlp, recipe="fp8_block"))
    tokens = jax.ShapeDtypeStruct(export.symbolic_shape("t, 64"), BF16)
    checks = [export.DisabledSafetyCheck.custom_call("ALL")]
    exported = export.export(layer, disabled_checks=checks)(tokens, *weights)
    assert_close(exported.call(x, *weights), to_float64(layer(x, *weights)), 1e-2)


@typed_modes
@pytest.mark.parametrize(
    ("kind", "recipe", "tokens", "features", "hidden"),
    [
        (BF16, None, "x", None, "y"),
        (BF16, "mxfp8", ("x", "y"), ("x", "y"), None),
        ("mxfp8", "mxfp8", "x", None, "y"),
    ],
)
def test_meshes(rng, mode, kind, recipe, tokens, features, hidden):
    given = on_host(arguments(rng, (128,), 128, 64, 128, kind))
    given["residual"], dy = given["x"], on_host(normal(rng, (128, 128)))
    function = jax.jit(
        functools.partial(with_gradients, functools.partial(jaxgemm.mlp, recipe=recipe))
    )
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.tree.map(to_float64, function(given, dy))
    specs = {"x": P(tokens), "residual": P(tokens), "biases": (P(hidden), P(hidden), P())}
    specs |= {"gate": P(features, hidden), "up": P(features, hidden), "down": P(hidden, features)}
    with jax.set_mesh(mesh := cpu_mesh(mode)):
        scaled = [name for name in specs if reference.is_scaled(given[name])]
        specs |= {name: given[name].partition_specs(specs[name], mesh) for name in scaled}
        actual = function(*jax.device_put((given, dy), (specs, P(tokens))))
    assert_matches(actual, wanted)
    assert mode != Explicit or actual[0].sharding.spec == P(tokens, None)


@pytest.mark.parametrize("recipe", [None, "fp8_block"])
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("has_mesh", [True, False])
def test_bias_gradients_sum_over_devices(rng, recipe, gated, has_mesh):
    """Where only the arrays name the mesh, the layer is traced as for one device."""
    given = on_host(arguments(rng, (256,), 128, 256, 128, gated=gated))
    dy, layer = on_host(normal(rng, (256, 128))), functools.partial(jaxgemm.mlp, recipe=recipe)
    function, mesh = functools.partial(with_gradients, layer), cpu_mesh(Auto)
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.tree.map(to_float64, jax.jit(function)(given, dy))
    specs = {"x": P("x"), "gate": P(None, "y"), "up": P(None, "y"), "down": P("y"), "biases": P()}
    shardings = jax.tree.map(functools.partial(jax.NamedSharding, mesh), (specs, P("x")))
    with jax.set_mesh(mesh if has_mesh else None):
        actual = jax.jit(function, in_shardings=shardings)(given, dy)
    assert_matches(actual, wanted, recipe)


@pytest.mark.parametrize(
    ("gated", "activation", "counts"),
    [(True, "silu", (3, 2)), (False, "gelu", (2, 1)), (False, "relu", (1, 1))],
)
@pytest.mark.parametrize("recipe", [None, "fp8_block"])
def test_keeps_little_between_the_passes(rng, recipe, gated, activation, counts):
    given = arguments(rng, (256,), 128, 384, 128, gated=gated)
    layer = functools.partial(jaxgemm.mlp, activation=activation, recipe=recipe)
    kept = reference.kept_between_passes(layer, given)
    assert [x.dtype for x in kept if x.size == 256 * 384] == [BF16] * counts[bool(recipe)]


@pytest.mark.hopper
def test_weights_are_read_as_they_lie_and_the_rest_is_fused(rng):
    x, gate, up, down, biases = arguments(rng, (256,), 256, 256, 256).values()

    def layer(x, gate, up, down):
        return jaxgemm.mlp(x, gate.mT, up.mT, down.mT, residual=x)

    text = cuda_text(layer, x, gate, up, down)
    assert custom_calls(text) == ["chain"] and "concatenate" not in text
    compiled = cuda_text(
        functools.partial(jaxgemm.mlp, biases=(None, *biases[1:])), x, None, up, down
    )
    assert custom_calls(compiled) == ["gemm"] * 2 and "stablehlo.add" not in compiled
    same_bits(*(jax.jit(layer)(x, gate, up, down) for _ in range(2)))
    assert "pad" not in data_movement(text)


def types(tokens, d, n, kind):
    def weight(*shape):
        w = jnp.zeros(shape, BF16)
        return w if kind == BF16 else jaxgemm.prepare(jaxgemm.quantize(w, kind, axis=-2), layout=2)

    weights = jax.eval_shape(lambda: (weight(d, n), weight(d, n), weight(n, d)))
    return jax.ShapeDtypeStruct((tokens, d), BF16), *weights


@pytest.mark.parametrize(
    ("kind", "recipe", "calls"),
    [
        *((kind, None, ["chain"]) for kind in (BF16, "mxfp4", "nvfp4", "int4_1x128", "int8_row")),
        ("fp8_128x128", "fp8_block", ["quantize", "chain"]),
    ],
)
@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.hopper
def test_few_rows_take_one_call(monkeypatch, kind, recipe, calls, tokens):
    gpus.pretend(monkeypatch, H100)  # An H200's faster memory changes what is cheapest.
    layer = functools.partial(jaxgemm.mlp, recipe=recipe)
    assert custom_calls(cuda_text(layer, *types(tokens, 4096, 14336, kind))) == calls


@pytest.mark.parametrize("recipe", [None, "fp8_block"])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.hopper
def test_training_leaves_xla_no_activation(recipe, mapped):
    def step(x, *weights):
        layer = functools.partial(jaxgemm.mlp, recipe=recipe)
        layer = jax.vmap(layer, (0, None, None, None)) if mapped else layer
        out, pullback = jax.vjp(layer, x.reshape(4, -1, x.shape[-1]), *weights)
        return pullback(out)

    text = cuda_text(step, *types(8192, 4096, 14336, BF16))
    assert "_gated_" in text and ("quantize_slopes" if recipe else "_sloping_") in text
    assert "stablehlo.exponential" not in text and "stablehlo.logistic" not in text


@pytest.mark.parametrize("recipe", [None, "fp8_block"])
@pytest.mark.parametrize(("gated", "mapped"), [(False, False), (False, True), (True, False)])
@pytest.mark.hopper
def test_xla_computes_nothing_of_the_hidden_width(recipe, gated, mapped):
    """Neither for the activation nor for a bias's gradient, with weights stored `[out, in]`."""

    def layer(x, gate, up, down, bias):
        biases = bias if gated else None, bias, None
        options = {"activation": "gelu_exact", "biases": biases, "recipe": recipe}
        return jaxgemm.mlp(x, gate.mT if gated else None, up.mT, down.mT, **options)

    def step(*arrays):
        out, pullback = jax.vjp(jax.vmap(layer, (0, *[None] * 4)) if mapped else layer, *arrays)
        return pullback(out)

    shapes = (64, 128, 1024), (4096, 1024), (4096, 1024), (1024, 4096), (4096,)
    text = cuda_text(step, *(jax.ShapeDtypeStruct(shape, BF16) for shape in shapes))
    assert "erfc" not in text
    is_summed_by_xla = gated and not recipe
    assert is_summed_by_xla or not re.search(r"(8192|64x128)x4096xf32", text)


@pytest.mark.parametrize(
    ("sizes", "changes", "says"),
    [
        ((4096, 1024, 4096), {}, "kernel: sm90_half_gated"),
        ((4096, 1024, 4099), {}, "unfused: the step 'gated by silu' runs after"),
        ((64, 64, 96), {"activation": jnp.multiply}, "since its activation is a function"),
        ((64, 64, 96), {"recipe": "mxfp8"}, "since only 'fp8_block' is fused"),
    ],
)
@pytest.mark.hopper
def test_explain_says_what_is_fused(sizes, changes, says):
    layer, given = jax.jit(functools.partial(jaxgemm.mlp, **changes)), types(*sizes, BF16)
    layer.trace(*given)
    text = str(jaxgemm.explain(layer, *given))
    assert f"mlp: bfloat16[{sizes[0]}, {sizes[1]}]" in text and says in text


@pytest.mark.parametrize("gated", [True, False])
def test_forward_mode_and_second_derivatives_of_the_fused_layer(rng, gated):
    x, *weights, _ = arguments(rng, (4,), 16, 32, 8, gated=gated).values()

    def derivatives(layer, x, *weights):
        def biased(x):
            return layer(x, *weights, biases=(None, x[:2].ravel(), None))

        slope = jax.grad(lambda x: biased(x).sum())
        forward = jax.jvp(biased, (x,), (x,))[1]
        return forward, jax.jvp(slope, (x,), (x,))[1], jax.grad(lambda x: slope(x).sum())(x)

    ours = jax.jit(functools.partial(derivatives, jaxgemm.mlp))(x, *weights)
    wanted = derivatives(reference.mlp, *jax.tree.map(lambda x: x.astype(F32), (x, *weights)))
    for actual, wide in zip(ours, wanted, strict=True):
        assert_close(actual, to_float64(wide), 3e-2)


@pytest.mark.parametrize(
    ("mapped", "gated"),
    [
        *((x, True) for x in ("x", "gate", "down", "biases", "gate up down biases")),
        *((x, False) for x in ("x", "up", "biases")),
    ],
)
@pytest.mark.parametrize("recipe", [None, "fp8_block"])
def test_any_argument_may_be_mapped(backend, rng, mapped, gated, recipe):
    stack = arguments(rng, (2, 32), 32, 128, 16, experts=(2,), gated=gated)
    axes = {name: 0 if name in mapped.split() else None for name in stack}
    given = {k: x if axes[k] == 0 else jax.tree.map(lambda y: y[0], x) for k, x in stack.items()}

    def ours(**given):
        return jax.vmap(lambda given: jaxgemm.mlp(**given, recipe=recipe), (axes,))(given)

    def each_alone(**given):
        """Also what members share is quantized for each of them, as are its gradients."""
        layer = with_recipe(reference.mlp, recipe, given)
        repeated = jax.vmap(lambda given: given, (axes,))(given)
        return jax.vmap(lambda given: layer(**given))(repeated)

    dy = normal(rng, (2, 32, 16))
    wanted = expected(each_alone, given, dy)
    assert_matches(jax.jit(functools.partial(with_gradients, ours))(given, dy), wanted, recipe)
    assert_matches((jax.jit(ours)(**given),), wanted[:1], recipe)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"up": np.ones((96, 64))}, ValueError, r"up \(96, 64\).*w\.mT"),
        ({"gate": np.ones((64, 95))}, TypeError, r"gate \(64, 95\)"),
        ({"x": 1.0}, ValueError, r"not x \(\)"),
        ({"x": np.ones((8, 64), np.int32)}, TypeError, "`x` must hold floats.*int32"),
        ({"down": np.ones((96, 40), np.int8)}, TypeError, "`down` must hold floats.*int8"),
        ({"up": None}, TypeError, "`up` must be a dense array, not None"),
        ({"biases": (None, np.ones(95), None)}, ValueError, r"biases\[1\].*needs \(96,\)"),
        ({"biases": (None, None)}, TypeError, "not 2 of them"),
        ({"residual": np.ones(64)}, ValueError, r"`residual` has shape \(64,\)"),
        ({"residual": 1j}, TypeError, "must be real"),
        ({"activation": "swish"}, ValueError, "'swish'. Use 'relu'"),
        ({"activation": lambda g, u: g.sum(0)}, ValueError, r"\(3, 8, 96\), not \(8, 96\)"),
        ({"limit": 0}, ValueError, "positive, not 0"),
        ({"limit": "7"}, TypeError, "not '7'"),
        ({"recipe": "fp8"}, ValueError, "Unknown recipe 'fp8'"),
        ({"gate": None}, ValueError, r"biases\[0\].* is the gate's"),
        ({"gate": None, "limit": 7}, ValueError, "limit=7 needs a gate"),
        ({"gate": None, "activation": "gpt_oss"}, ValueError, "'gpt_oss' needs a gate"),
        ({"gate": None, "activation": jnp.multiply}, ValueError, "needs a gate"),
    ],
)
def test_errors(rng, changes, error, message):
    given = arguments(rng, *SMALL) | changes
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jaxgemm.mlp(**given))
