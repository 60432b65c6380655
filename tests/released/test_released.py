"""What users of earlier releases have stored still opens, and gives the same numbers."""

import functools
import json
import pickle
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax import export

import jaxgemm
from jaxgemm._cuda.plan.table import current_name
from tests import handlers
from tests.reference import assert_close, relative_error, same_bits, to_float64
from tests.released import trees
from tests.released.arrays import ARRAYS, DENSE, generator
from tests.released.builders import ROUNDING
from tests.released.calls import calls_of, kernels_in, reach
from tests.released.cases import CASES, errors_and_bounds, is_scaled, operands

RELEASES = {
    path.parent: json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("*/manifest.json"))
}
# Covers bf16's rounding, and is well under the 2.6% that any format's quantization changes.
SAME_MODEL = 5e-3

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def each(section):
    """Runs a test for every name in that section of every release's manifest."""
    pairs = [
        (release, name) for release, listed in RELEASES.items() for name in listed.get(section, ())
    ]
    ids = [f"{release.name}-{name}" for release, name in pairs]
    return pytest.mark.parametrize(("release", "name"), pairs, ids=ids)


@pytest.fixture(autouse=True)
def on_the_cpu(request):
    """Only the exports need a GPU, whose compiler is slower."""
    device = None if request.node.get_closest_marker("gpu") else jax.devices("cpu")[0]
    with jax.default_device(device):
        yield


def unpickled(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def fresh_arrays(release):
    return {name: ARRAYS[name].make(generator(name))[0] for name in RELEASES[release]["arrays"]}


@jax.jit
def decode_all(arrays):
    return {name: jaxgemm.dequantize(array) for name, array in arrays.items()}


def check_arrays(release, arrays):
    arrays = dict(arrays)
    same_bits(arrays.pop("dense"), DENSE)
    assert arrays.keys() == set(RELEASES[release]["arrays"])
    decoded = decode_all(arrays)
    for name, array in jax.device_get(arrays).items():
        spec = ARRAYS[name]
        dense = spec.make(generator(name))[1]
        assert (array.format, array.shape) == (spec.format, dense.shape), name
        parts = array.values, array.scales, array.tensor_scale, array.zero_points
        jax.tree.map(same_bits, parts, spec.parts(generator(name)))
        assert relative_error(decoded[name], dense) <= ROUNDING, name


@each_release
def test_safetensors(release):
    check_arrays(release, jaxgemm.load_safetensors(release / "arrays.safetensors"))


@each_release
@pytest.mark.parametrize("place", ["host", "device"])
def test_pickled_arrays(release, place):
    check_arrays(release, unpickled(release, "arrays")[place])


@each_release
def test_orbax(release):
    target = jax.tree.map(np.zeros_like, fresh_arrays(release) | {"dense": DENSE})
    with ocp.StandardCheckpointer() as checkpointer:
        check_arrays(release, checkpointer.restore(release / "orbax", jax.device_put(target)))


@each_release
def test_pickled_functions_and_classes(release):
    objects = unpickled(release, "objects")
    for name, value in objects["public"].items():
        assert value is pkgutil.resolve_name(name), name
    for recipe, function in objects["recipes"].items():
        assert function is jaxgemm.quantized_dot_general(recipe)
    for recipe, function in objects.get("grouped_recipes", {}).items():
        assert function is jaxgemm.quantized_ragged_dot(recipe)
    for name, array in fresh_arrays(release).items():
        assert objects["structures"][name] == jax.tree.structure(array), name
    report, text = objects["report"]
    assert str(report) == text


def check_result(actual, expected):
    assert actual.dtype == expected.dtype
    assert_close(actual, to_float64(expected), SAME_MODEL)


run_nnx = nnx.jit(lambda model, x: model(x))


@each("nnx")
def test_pickled_nnx_models(release, name):
    model, x, expected = unpickled(release, "nnx")["models"][name]
    check_result(run_nnx(model, x), expected)


@each_release
def test_a_pickled_graph_and_state(release):
    parts, x, expected = unpickled(release, "nnx")["split"]
    check_result(run_nnx(nnx.merge(*parts), x), expected)


@each("linen")
def test_pickled_linen_models_and_their_serialized_variables(release, name):
    module, variables, serialized, x, expected = unpickled(release, "linen")[name]
    restored = serialization.from_bytes(jax.tree.map(np.zeros_like, variables), serialized)
    apply = jax.jit(module.apply)
    check_result(apply(variables, x), expected)
    check_result(apply(restored, x), expected)


def from_orbax(release, name, like):
    """One of the checkpoint's trees."""
    path, options = release / "orbax_trees", ocp.checkpoint_utils.construct_restore_args(like)
    arguments = ocp.args.PyTreeRestore({name: like}, {name: options}, partial_restore=True)
    with ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(path, arguments)[name]


def from_safetensors(release, name, like):
    return jaxgemm.load_weights(release / "trees.safetensors", like={name: like})[name]


@each("trees")
def test_the_trees_of_quantize_weights(release, name):
    stored = unpickled(release, "trees")
    tree, like = stored["trees"][name], jax.tree.map(jnp.zeros_like, trees.quantized_tree(name))
    assert jax.tree.structure(tree) == jax.tree.structure(like)
    for load in (from_orbax, from_safetensors):
        jax.tree.map(same_bits, load(release, name, like), tree)
    run = jaxgemm.accelerate(trees.model)
    check_result(run(tree, trees.X), stored["results"][name])


@each("states")
@pytest.mark.parametrize("load", [from_orbax, from_safetensors])
def test_the_states_of_flax_models(release, name, load):
    model, module, like = trees.flax_models(1, int(name[-1]))
    states = load(release, name, like)
    nnx.update(model, states["nnx"])
    actual = model(trees.X), module.apply(states["linen"], trees.X)
    jax.tree.map(check_result, actual, unpickled(release, "trees")["results"][name])


def upgraded(tree):
    """The step of docs/formats.md."""
    return jax.tree.map(
        lambda x: jaxgemm.prepare(x) if is_scaled(x) else x, tree, is_leaf=is_scaled
    )


def test_upgrading_orbax_arrays_from_layout_1():
    release = Path(__file__).with_name("0.1.0")
    old = jax.device_put(fresh_arrays(release) | {"dense": DENSE})
    with ocp.StandardCheckpointer() as checkpointer:
        with pytest.raises(ValueError, match="prepared_v"):
            checkpointer.restore(release / "orbax", upgraded(old))
        arrays = upgraded(
            checkpointer.restore(release / "orbax", jax.tree.map(jnp.zeros_like, old))
        )
    assert "prepared_v1" not in str(jax.tree.leaves_with_path(jax.eval_shape(lambda: arrays)))
    check_arrays(release, arrays)


def test_upgrading_flax_states_from_layout_1():
    release = Path(__file__).with_name("0.2.0")
    model, module, default = trees.flax_models(1, None)
    states = upgraded(from_orbax(release, "layout_1", trees.flax_models(1, 1)[2]))
    jax.tree.map(same_bits, states, from_orbax(release, "layout_2", default))
    nnx.update(model, states["nnx"])
    actual = model(trees.X), module.apply(states["linen"], trees.X)
    jax.tree.map(check_result, actual, unpickled(release, "trees")["results"]["layout_1"])


@each("tuning")
@pytest.mark.hopper
def test_a_tuned_winner_is_used(release, name, tmp_path, monkeypatch):
    # By design an entry serves only its own GPU and version. The rest of it must keep its meaning.
    text = (release / "tuning.json").read_text()
    text = text.replace(f"| jaxgemm {release.name} |", f"| jaxgemm {jaxgemm.__version__} |")
    if jax.default_backend() == "gpu":
        text = text.replace("NVIDIA H100 80GB HBM3", jax.devices()[0].device_kind)
    (tmp_path / "tuning.json").write_text(text)
    monkeypatch.setenv("JAXGEMM_CACHE_DIR", str(tmp_path))

    winner = RELEASES[release]["tuning"][name]
    try:
        report = str(jaxgemm.explain(CASES[name].function, *operands(name)[0]))
    finally:
        jax.clear_caches()  # Or these winners would reach other tests.
    others = {"xla": "XLA: computes", "einsum": "kernel: einsum, in"}
    name, comma, schedule = winner["pick"].partition(",")
    used = others.get(name, f"kernel: {current_name(name)}{comma}{schedule}, on")
    for line in (used, f"why: tuned: measured at {winner['microseconds']:.1f} us"):
        assert report.count(line) == winner["products"], report


@each_release
def test_kernel_names(release):
    assert set(RELEASES[release]["kernels"]) <= set(jaxgemm.kernels())


def load_export(release, name):
    return export.deserialize(bytearray((release / f"{name}.export").read_bytes()))


def precision_of(name):
    return jax.enable_x64(name == "float64")


@functools.cache
def stored_calls(release, name):
    arguments = {case: operands(case)[0] for case in RELEASES[release]["exports"][name]["cases"]}
    with precision_of(name):
        return calls_of(load_export(release, name), arguments)


@each_release
def test_exports_take_todays_arrays_and_reach_every_kernel(release):
    manifest = RELEASES[release]
    calls = [call for name in manifest["exports"] for call in stored_calls(release, name)]
    assert reach(calls) == manifest["reached"]
    assert kernels_in(x["reached"] for x in RELEASES.values()) >= set(manifest["kernels"])


@pytest.mark.library
@each("exports")
def test_the_handlers_accept_every_exported_call(release, name):
    calls = stored_calls(release, name)
    assert len(calls) == RELEASES[release]["exports"][name]["calls"]
    handlers._register()
    for call in calls:
        # Not through today's lowering, which could add what an old call lacks.
        function = jax.ffi.ffi_call(
            f"{call.target}_on_cpu", call.results, input_output_aliases=call.aliases
        )
        zeros = [np.zeros(x.shape, x.dtype) for x in call.arguments]
        refusal = pytest.raises((jax.errors.JaxRuntimeError, ValueError))
        with precision_of(name), refusal as error:
            jax.block_until_ready(function(*zeros, **call.attributes))
        assert handlers.ACCEPTED in str(error.value), call


@pytest.mark.gpu
@each("exports")
def test_exports_run(release, name):
    arguments = {case: operands(case)[0] for case in RELEASES[release]["exports"][name]["cases"]}
    with precision_of(name):
        call = jax.jit(load_export(release, name).call)
        results = jax.device_get(call(arguments))

    wrong = [  # All of them, so that one run shows which kernels are at fault.
        f"{case}: the error of result {index} is {error:.2e}, over {bound:.2e}"
        for case in arguments
        for index, (error, bound) in enumerate(errors_and_bounds(case, results[case]))
        if not error <= bound
    ]
    assert not wrong, "\n".join(wrong)


@each_release
def test_no_file_names_a_folder(release):
    paths = re.compile(rb"/(home|tmp|usr|opt|Users|site-packages|jaxgemm|tests)/|\w\.py\b")
    files = [path for path in release.rglob("*") if path.is_file()]
    assert [path.name for path in files if paths.search(path.read_bytes())] == []
