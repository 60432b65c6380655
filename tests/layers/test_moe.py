"""`moe` against float64, under transformations and on meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import PartitionSpec as P

import jaxgemm
from jaxgemm._cuda.plan import pieces
from jaxgemm._cuda.plan.problem import Choice
from tests.families import always_gather, force
from tests.jaxprs import equations, primitives
from tests.layers import reference
from tests.layers.reference import assert_matches, expected, for_recipe, with_gradients, with_recipe
from tests.meshes import Auto, Explicit, Manual, collectives, cpu_mesh, on_host, run
from tests.recipes import assert_rows_close, rounded
from tests.reference import BF16, F16, F32, assert_close, normal, same_bits, to_float64

SMALL = (3, 8), 64, 96, 40


def arguments(rng, tokens, *sizes, count=4, k=2, **options):
    """Experts repeat within a row, and some choices are of no expert."""
    given = reference.arguments(rng, tokens, *sizes, experts=(count,), **options)
    given["experts"] = jnp.asarray(rng.integers(-1, count + 1, (*tokens, k)), jnp.int32)
    return given | {"scores": jnp.asarray(rng.uniform(0.1, 1, (*tokens, k)), F32)}


def check(rng, given, **options):
    return reference.check(rng, jaxgemm.moe, reference.moe, given, **options)


def differentiated(**options):
    return jax.jit(functools.partial(with_gradients, functools.partial(jaxgemm.moe, **options)))


@pytest.mark.parametrize(
    ("sizes", "kinds", "options"),
    [
        (SMALL, {}, {"activation": "gpt_oss", "limit": 1}),
        (((70,), 33, 50, 17), {"kind": F16, "dtype": F16, "gated": False}, {"activation": "gelu"}),
        (((), 32, 32, 32), {"kind": F32, "dtype": F32, "k": 8}, {"activation": jnp.multiply}),
        (SMALL, {"kind": "mxfp4", "biased": False}, {}),
        (((40,), 160, 136, 72), {"kind": F32}, {"recipe": "fp8_block"}),
        (((40,), 160, 392, 72), {"kind": F32}, {"recipe": "fp8_block"}),
        (SMALL, {"kind": "fp8_128x128", "biased": False}, {"recipe": "fp8_block"}),
    ],
)
def test_result_and_gradients(backend, rng, sizes, kinds, options):
    given = arguments(rng, *sizes, **kinds)
    assert check(rng, given, **options)[0].dtype == given["x"].dtype


@pytest.mark.parametrize(("gathers", "transposed"), [(True, False), (True, True), (False, False)])
def test_steps_inside_the_products(backend, rng, monkeypatch, gathers, transposed):
    if gathers:
        always_gather(monkeypatch)
    monkeypatch.setattr(pieces, "_LEAST_WORK", 0)
    force(monkeypatch, Choice(f"sm90_half_{'gathering' if gathers else 'scored'}_sloping_128x256"))
    jax.clear_caches()
    given = arguments(rng, (900,), 256, 264, 320, count=3)

    def layer(gate, up, down, **others):
        weights = [lax.optimization_barrier(w.mT).mT if transposed else w for w in (gate, up, down)]
        return jaxgemm.moe(**others, **dict(zip(("gate", "up", "down"), weights, strict=True)))

    reference.check(rng, layer, reference.moe, given, activation="gpt_oss", limit=2)


@pytest.mark.parametrize("family", ["gathering", "gated_gathering"])
def test_the_products_gather_rows_in_fp8(backend, rng, monkeypatch, family):
    always_gather(monkeypatch)
    force(monkeypatch, Choice(f"sm90_fp8_block_{family}_128x256", 2))
    check(rng, arguments(rng, (300,), 272, 384, 144, count=3), recipe="fp8_block")


@pytest.mark.gpu
def test_random_layers(monkeypatch, layer_seed):
    rng, seed = np.random.default_rng(layer_seed), layer_seed % 18
    if seed % 4 < 2:
        always_gather(monkeypatch)
    tokens, *sizes = map(int, rng.integers(40, 400, 4) if seed % 2 else 128 * rng.integers(1, 4, 4))
    kind = [*[BF16] * 5, "mxfp4", "fp8_128x128", "nvfp4", "int4_1x128"][seed // 2]
    routing = {"count": int(rng.integers(1, 20)), "k": int(rng.integers(1, 5))}
    given = arguments(rng, (tokens,), *sizes, kind=kind, gated=seed != 5, **routing)
    check(rng, given, recipe="mxfp8" if seed == 8 else [None, "fp8_block", None][seed % 3])


@pytest.mark.parametrize(
    ("recipe", "n"), [(None, 32), ("fp8_block", 32), ("fp8_block", 384), ("mxfp8", 32)]
)
def test_idle_experts_and_padding_spoil_nothing(backend, rng, recipe, n):
    given = arguments(rng, (24,), 32, n, 32)
    given["experts"] = jnp.where(given["experts"] == 2, 0, given["experts"]).at[5].set(-1)
    spoilt = given | {name: given[name].at[5].set(jnp.nan) for name in ("x", "scores")}
    for name in ("gate", "up", "down", "biases"):
        spoilt[name] = jax.tree.map(lambda x: x.at[2].set(jnp.nan), given[name])
    function, dy = differentiated(recipe=recipe), normal(rng, (24, 32))
    out, gradients = results = function(spoilt, dy)
    jax.tree.map(np.testing.assert_array_equal, results, function(given, dy))
    assert not any(x.any() for x in (out[5], gradients["up"][2], gradients["biases"][2][2]))


def test_skewed_routing_over_many_experts_in_linear_memory(rng):
    given = arguments(rng, (256,), 8, 8, 8, count=1024)
    given["experts"] = jnp.full((256, 2), 200, jnp.uint8).at[0].set(3)
    check(rng, given)

    def memory(tokens, count):
        types = jax.eval_shape(lambda: arguments(rng, (tokens,), 8, 8, 8, count=count))
        compiled = differentiated().lower(types, types["x"]).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(8192, 1024) < 12 * memory(1024, 128)


@pytest.mark.parametrize(("tokens", "k"), [(0, 2), (3, 0)])
def test_nothing_to_do(rng, tokens, k):
    out, gradients = check(rng, arguments(rng, (tokens,), 8, 8, 4, k=k))
    assert out.shape == (tokens, 4) and not out.any() and not gradients["up"].any()


def test_tiny_gradients_keep_their_accuracy(backend, rng):
    given, dy = for_recipe(arguments(rng, (24,), 32, 384, 40)), normal(rng, (24, 40)) * 1e-20
    actual = differentiated(recipe="fp8_block")(given, dy)
    wanted = expected(with_recipe(reference.moe, "fp8_block", given), given, dy)
    assert_matches(actual, wanted, "fp8_block")


@pytest.mark.parametrize("recipe", [None, "fp8_block", "mxfp8"])
def test_keeps_no_copies_of_the_tokens_and_scatters_no_floats(rng, recipe):
    given = arguments(rng, (100,), 256, 32, 256, k=3)
    kept = reference.kept_between_passes(functools.partial(jaxgemm.moe, recipe=recipe), given)
    assert kept and not [x for x in kept if x.size >= 100 * 3 * 256]
    program = differentiated(recipe=recipe).trace(given, given["x"]).jaxpr
    scatters = [x for x in equations(program.jaxpr) if x.primitive.name.startswith("scatter")]
    assert {x.outvars[0].aval.dtype.kind for x in scatters} <= {"i"}


@pytest.mark.parametrize(
    ("kind", "recipe"), [(BF16, None), (BF16, "mxfp8"), ("mxfp4", "fp8_block")]
)
def test_vmap_scan_and_remat(rng, kind, recipe):
    given = for_recipe(arguments(rng, (2, 48), 32, 32, 32, kind=kind))

    def model(layer, x, experts, scores, **weights):
        def member(x, experts, scores):
            block = jax.checkpoint(lambda x, w: (x + layer(x, experts, scores, **w), None))
            return lax.scan(block, x, jax.tree.map(lambda leaf: leaf[None], weights))[0]

        return jax.vmap(member)(x, experts, scores)

    dy, ours = normal(rng, (2, 48, 32)), functools.partial(jaxgemm.moe, recipe=recipe)
    actual = jax.jit(functools.partial(with_gradients, functools.partial(model, ours)))(given, dy)
    theirs = functools.partial(model, with_recipe(reference.moe, recipe, given))
    assert_matches(actual, expected(theirs, given, dy), recipe)


def test_export_with_any_count_of_tokens(rng):
    given = arguments(rng, (5,), 32, 32, 32, kind="mxfp4")
    (tokens,) = export.symbolic_shape("t")
    types = given | {
        name: jax.ShapeDtypeStruct((tokens, given[name].shape[1]), given[name].dtype)
        for name in ("x", "experts", "scores")
    }
    checks = [export.DisabledSafetyCheck.custom_call("ALL")]
    exported = export.export(jax.jit(jaxgemm.moe), disabled_checks=checks)(**types)
    assert_close(exported.call(**given), to_float64(jaxgemm.moe(**given)), 1e-2)


def expert_parallel(specs, recipe, **given):
    def on_each_device(given):
        first = lax.axis_index("y") * given["up"].shape[0]
        out = jaxgemm.moe(**given | {"experts": given["experts"] - first}, recipe=recipe)
        return lax.psum(out, "y")

    return jax.shard_map(on_each_device, in_specs=(specs,), out_specs=specs["x"])(given)


@pytest.mark.parametrize(
    ("mode", "kind", "recipe", "tokens", "experts", "hidden"),
    [
        (Manual, BF16, "mxfp8", "x", "y", None),
        (Manual, BF16, None, "x", "y", None),
        (Auto, BF16, None, "x", "y", None),
        (Auto, BF16, None, ("x", "y"), None, None),
        (Auto, BF16, "mxfp8", "x", "y", None),
        (Auto, "mxfp4", None, "x", None, "y"),
        (Explicit, BF16, None, ("x", "y"), None, None),
        (Explicit, BF16, "mxfp8", "x", "x", "y"),
        (Explicit, "mxfp4", "mxfp8", "x", None, "y"),
        ((Explicit, Auto), BF16, None, "x", "y", None),
    ],
)
def test_meshes(rng, mode, kind, recipe, tokens, experts, hidden):
    given, dy = on_host((arguments(rng, (64,), 32, 64, 32, kind=kind), normal(rng, (64, 32))))
    function = differentiated(recipe=recipe)
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.tree.map(to_float64, function(given, dy))
    specs = dict.fromkeys(("x", "experts", "scores"), P(tokens))
    specs |= dict.fromkeys(("gate", "up"), P(experts, None, hidden)) | {"down": P(experts, hidden)}
    specs["biases"] = P(experts, hidden), P(experts, hidden), P(experts)
    if mode == Manual:
        layer = functools.partial(expert_parallel, specs, recipe)
        function = jax.jit(functools.partial(with_gradients, layer))
    with jax.set_mesh(mesh := cpu_mesh(mode)):
        scaled = [name for name in specs if reference.is_scaled(given[name])]
        specs |= {name: given[name].partition_specs(specs[name], mesh) for name in scaled}
        placed = jax.device_put((given, dy), (specs, P(tokens)))
        actual, moved = run(function, *placed)
    assert_matches(actual, wanted)
    if experts is None and (mode == Explicit or hidden is None):  # Each token stays where it is.
        assert moved.keys() == {"all-reduce"}


@pytest.mark.parametrize("spec", [P(None, "x"), P("x", None, "y")], ids=["features", "experts"])
def test_gathered_weights_travel_in_8_bits_and_give_one_devices_results(backend, rng, spec):
    given = arguments(rng, (1600,), 256, 256, 256, k=1)
    given, dy = on_host((given, normal(rng, (1600, 256))))
    function = differentiated(recipe="fp8_block")
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.tree.map(to_float64, function(given, dy))
    specs = dict.fromkeys(("x", "experts", "scores"), P("x")) | {"biases": P()}
    specs |= dict.fromkeys(("gate", "up", "down"), spec)
    with jax.set_mesh(cpu_mesh(Explicit)):
        given, dy = jax.device_put((given, dy), (specs, P("x")))
        assert_matches(function(given, dy), wanted)
        forward = jax.jit(functools.partial(jaxgemm.moe, recipe="fp8_block"))
        gathered = collectives(forward.lower(**given).compile())["all-gather"]
    # The dense weights stay where they are, also with no gradient to take.
    assert gathered < 1.01 * 3 * given["up"].size


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (512, {"recipe": "fp8_block"}),
        (40, {"activation": "gpt_oss", "limit": 2}),
        (96, {"recipe": "mxfp8"}),
        (40, {"activation": jnp.multiply}),
    ],
)
def test_on_auto_axes_each_device_routes_its_own_tokens(backend, rng, size, options):
    given = for_recipe(arguments(rng, (2, 2, 24), size, max(size, 96), size))
    given["experts"] = jnp.where(given["experts"] == 2, 0, given["experts"])
    given, dy = on_host((given, normal(rng, (2, 2, 24, size))))
    specs = dict.fromkeys(("x", "experts", "scores"), P(None, "x", "y")) | {"biases": P()}
    specs |= dict.fromkeys(("gate", "up", "down"), P(None, ("x", "y")))

    def mapped(layer, x, experts, scores, **weights):
        return jax.vmap(functools.partial(layer, **weights))(x, experts, scores)

    ours = functools.partial(mapped, functools.partial(jaxgemm.moe, **options))
    with jax.set_mesh(cpu_mesh(Auto)):
        spoilt = given | {
            "up": np.where(np.arange(4)[:, None, None] == 2, BF16(np.nan), given["up"])
        }
        placed = jax.device_put((spoilt, dy), (specs, specs["x"]))
        actual = jax.jit(functools.partial(with_gradients, ours))(*placed)
    plain = functools.partial(reference.moe, **{k: v for k, v in options.items() if k != "recipe"})
    recipe = options.get("recipe")
    assert_matches(actual, expected(with_recipe(plain, recipe, given), given, dy), recipe)


@pytest.mark.parametrize(("recipe", "precision"), [("mxfp8", None), ("fp8_block", "highest")])
def test_a_weights_gradient_starts_from_8_bit_rows_where_shards_cut_blocks(rng, recipe, precision):
    x, w, dy = on_host([normal(rng, shape) for shape in ((16, 40), (2, 40, 24), (16, 24))])
    product = functools.partial(jaxgemm.quantized_ragged_dot(recipe), precision=precision)

    @jax.jit
    def gradient(x, w):
        return jax.vjp(lambda w: product(x, w, np.array([16, 0])), w)[1](dy)[0][0]

    with jax.set_mesh(cpu_mesh(Auto)):
        actual = gradient(*jax.device_put((x, w), (P(None, "y"), P(None, "y"))))
    assert_rows_close(actual, to_float64(rounded(x)).T @ to_float64(dy))


def test_a_policy_sees_the_products_on_auto_axes(rng):
    given, dy = on_host((arguments(rng, (8,), 8, 8, 8, biased=False), normal(rng, (8, 8))))

    def count(policy):
        layer = jax.checkpoint(jaxgemm.moe, policy=jaxgemm.remat_policy(policy))
        program = jax.make_jaxpr(functools.partial(with_gradients, layer))(given, dy)
        return primitives(program.jaxpr).count("jaxgemm_routed_product")

    with jax.set_mesh(cpu_mesh(Auto)):
        assert count(jax.checkpoint_policies.dots_saveable) == 9
        assert count(jax.checkpoint_policies.nothing_saveable) == 11


@pytest.mark.parametrize("experts", [None, "y"])
def test_vmap_along_an_explicit_axis(rng, experts):
    given, dy = on_host((arguments(rng, (2, 8), 32, 32, 32), normal(rng, (2, 8, 32))))
    specs = {name: P("x" if name in ("x", "experts", "scores") else experts) for name in given}

    def layer(x, experts, scores, **weights):
        return jax.vmap(functools.partial(jaxgemm.moe, **weights))(x, experts, scores)

    with jax.set_mesh(cpu_mesh(Explicit)):
        placed = jax.device_put((given, dy), (specs, P("x")))
        actual = jax.jit(functools.partial(with_gradients, layer))(*placed)
    assert_matches(actual, expected(reference.moe, given, dy))


def test_a_gpt_oss_layer_from_a_checkpoints_interleaved_tensors(rng, tmp_path):
    stored = {
        "gate_up_proj": reference.weight(rng, (4, 64, 2 * 96), "mxfp4"),
        "down_proj": reference.weight(rng, (4, 96, 64), "mxfp4"),
    }
    tensors = {f"{name}_bias": normal(rng, w.shape[::2]) for name, w in stored.items()}
    for name, w in stored.items():
        codes = np.asarray(w.values).view(np.uint8).reshape(*w.scales.shape, 16, 2)
        tensors[f"{name}_blocks"] = codes[..., 0] | codes[..., 1] << 4
        tensors[f"{name}_scales"] = np.asarray(w.scales).view(np.uint8)
    safetensors = pytest.importorskip("safetensors.numpy")
    named = {f"experts.{name}": np.asarray(x) for name, x in tensors.items()}
    safetensors.save_file(named, tmp_path / "model.safetensors")

    def layer_of(gate_up, down, gate_up_bias, down_bias):
        halves = {"gate": gate_up[..., ::2], "up": gate_up[..., 1::2], "down": down}
        return halves | {"biases": (gate_up_bias[:, ::2], gate_up_bias[:, 1::2], down_bias)}

    loaded = jaxgemm.load_weights(tmp_path / "model.safetensors")
    names = (*stored, *(f"{name}_bias" for name in stored))
    gate_up, down, *biases = (loaded[f"experts.{name}"] for name in names)
    given = arguments(rng, (16,), 64, 96, 64) | layer_of(gate_up.mT, down.mT, *biases)
    same_bits(
        jaxgemm.dequantize(given["up"]), jaxgemm.dequantize(stored["gate_up_proj"])[..., 1::2]
    )
    check(rng, given, activation="gpt_oss", limit=7)


@pytest.mark.hopper
def test_explain_says_what_is_fused(rng):
    def explained(given, **options):
        return str(jaxgemm.explain(differentiated(**options), given, given["x"]))

    given = jax.eval_shape(lambda: arguments(rng, (32768,), 1024, 256, 1024, count=64, k=4))
    text = explained(given)
    assert "moe: bfloat16[32768, 1024]" in text and "unfused" not in text
    for family in ("gathering_gated", "gathering_sloping", "gathering", "b_gathering", "paired"):
        assert f"sm90_half_{family}_" in text
    assert "any long group is summed in" in text
    # Only a narrow expert's weights get their gradients in bf16.
    narrow = explained(given, recipe="fp8_block")
    assert "grouped product: gathered fp8" in narrow and "outer product: fp8" not in narrow
    wide = jax.eval_shape(lambda: arguments(rng, (32768,), 1024, 384, 1024, count=64, k=4))
    assert "sm90_half" not in explained(wide, recipe="fp8_block")
    assert "XLA sorts" in explained(given, recipe="mxfp8")


def test_a_mesh_that_only_the_compiler_sees(rng):
    given, dy = on_host((arguments(rng, (64,), 32, 64, 32), normal(rng, (64, 32))))
    split = jax.sharding.NamedSharding(cpu_mesh(Auto), P("x"))
    function = jax.jit(functools.partial(with_gradients, jaxgemm.moe), in_shardings=split)
    assert_matches(function(given, dy), expected(reference.moe, given, dy))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"experts": np.ones((3, 8, 2))}, TypeError, "must be integers, not float32"),
        ({"scores": np.ones((3, 8, 2), int)}, TypeError, "`scores` must hold floats"),
        ({"scores": np.ones((24, 2))}, ValueError, r"\(3, 8, k\), not \(3, 8, 2\) and \(24, 2\)"),
        ({"down": np.ones((3, 96, 40))}, ValueError, r"\[E, n, d_out\].*down \(3, 96, 40\)"),
        (
            dict(gate=None, up=np.ones((0, 64, 96)), down=np.ones((0, 96, 40)), biases=None),
            ValueError,
            r"needs an expert.*\(0, 64, 96\)",
        ),
        ({"biases": (None, None, np.ones(40))}, ValueError, r"needs \(4, 40\)"),
    ],
)
def test_errors(rng, changes, error, message):
    given = arguments(rng, *SMALL) | changes
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jaxgemm.moe(**given))
