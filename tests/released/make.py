"""Stores what a user of this release could store, in a new folder named for its version."""

import contextlib
import functools
import io
import json
import os
import pickle
import tempfile
import warnings
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from jax import export

import jaxgemm
import jaxgemm.flax
from jaxgemm._cuda import device, library, offers
from jaxgemm._cuda.plan import pieces
from jaxgemm._cuda.plan.launch import Work
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.plan.table import all_kernels
from jaxgemm._cuda.tuning import cache
from jaxgemm._primitives import prologues
from jaxgemm._program.loss import op as loss_op
from jaxgemm.flax import QuantizedLinear
from tests.families import always_gather
from tests.reference import BF16, relative_error
from tests.released import cases, trees
from tests.released.arrays import ARRAYS, DENSE, FORMATS, Scaled, generator
from tests.released.calls import calls_of, kernels_in, reach

RECIPES = "fp8_block", "mxfp8"
EARLIER = [json.loads(x.read_text()) for x in Path(__file__).parent.glob("*/manifest.json")]
# Arrays and exports that an earlier folder holds are not stored again.
STORED = {name for manifest in EARLIER for name in manifest["arrays"]}
EXPORTED = {name for x in EARLIER for bundle in x["exports"].values() for name in bundle["cases"]}
ARRAYS = {name: spec for name, spec in ARRAYS.items() if name not in STORED}

# By default, weights as thin as these models' would be spared.
accelerate = functools.partial(jaxgemm.flax.accelerate, where=trees.everything)
quantize_weights = functools.partial(jaxgemm.flax.quantize_weights, where=trees.everything)


def dump(value, path):
    path.write_bytes(pickle.dumps(value))


def explain(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        return jaxgemm.explain(function, *arguments)


def store_arrays(folder):
    on_host = {name: spec.make(generator(name))[0] for name, spec in ARRAYS.items()}
    on_host["dense"] = DENSE
    on_device = jax.device_put(on_host)
    jaxgemm.save_safetensors(folder / "arrays.safetensors", on_device)
    dump({"host": on_host, "device": on_device}, folder / "arrays.pickle")
    save_with_orbax(folder / "orbax", on_device)
    return list(ARRAYS)


def save_with_orbax(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    # Orbax writes the checkpoint's full path into this marker, and reads only that it exists.
    (path / "commit_success.txt").write_text("")


def store_trees(folder):
    """Those of `quantize_weights`, and the states of Flax models in each prepared layout."""
    made = {name: trees.quantized_tree(name) for name in trees.TREES}
    run = jaxgemm.accelerate(trees.model)
    results = {
        name: checked(run(tree, trees.X), trees.model(trees.dense_tree(name), trees.X))
        for name, tree in made.items()
    }
    states = {}
    for layout in (1, 2):
        in_nnx, module, state = trees.flax_models(0, layout)
        states[f"layout_{layout}"] = state
        both = in_nnx(trees.X), module.apply(state["linen"], trees.X)
        results[f"layout_{layout}"] = jax.device_get(both)
    dump({"trees": made, "results": results}, folder / "trees.pickle")
    jaxgemm.save_safetensors(folder / "trees.safetensors", made | states)
    save_with_orbax(folder / "orbax_trees", made | states)
    return {"trees": list(made), "states": list(states)}


def public_objects():
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (jaxgemm, jaxgemm.flax)
        for name in module.__all__
    }


def store_objects(folder):
    objects = {
        "public": public_objects(),
        "recipes": {recipe: jaxgemm.quantized_dot_general(recipe) for recipe in RECIPES},
        "grouped_recipes": {recipe: jaxgemm.quantized_ragged_dot(recipe) for recipe in RECIPES},
        "structures": {
            name: jax.tree.structure(spec.make(generator(name))[0]) for name, spec in ARRAYS.items()
        },
    }
    report = explain(jaxgemm.mlp, DENSE, DENSE.T, DENSE.T, DENSE)
    dump(objects | {"report": (report, str(report))}, folder / "objects.pickle")


def nnx_models():
    """For each: the model, and the one that it was converted from."""
    options = {"bias_init": nnx.initializers.normal(1), "rngs": nnx.Rngs(0)}
    linear = nnx.Linear(64, 8, **options)
    layers = {
        "linear": linear,
        "general": nnx.LinearGeneral((2, 64), (2, 2), axis=(-2, -1), **options),
        "einsum": nnx.Einsum("btd,dhf->bthf", (64, 2, 4), (2, 4), **options),
        "attention": nnx.MultiHeadAttention(2, 64, 8, decode=False, **options),
    }
    for kind, layer in layers.items():
        for recipe in (None, *RECIPES) if kind in ("linear", "einsum") else (None,):
            yield f"{kind}_accelerated_{recipe}", accelerate(layer, recipe), layer
        for format in FORMATS if kind == "linear" else ["mxfp4"]:
            yield f"{kind}_{format}", quantize_weights(layer, format), layer

    for format in ("mxfp4", "fp8_128x128", "fp8_row", "int4_1x32", "int8_row"):
        yield f"linear_{format}_v2", quantize_weights(linear, format, layout=2), linear
    both = quantize_weights(accelerate(linear, "mxfp8"), "fp8_128x128", activations="fp8_1x128")
    yield "accelerated_then_quantized", both, linear
    narrow = nnx.Linear(64, 8, dtype=BF16, precision=jax.lax.Precision.HIGHEST, **options)
    yield "bf16_with_activations", quantize_weights(narrow, "mxfp8", activations="mxfp8"), narrow
    model = nnx.Sequential(linear, nnx.Linear(8, 4, use_bias=False, rngs=nnx.Rngs(1)))
    yield "partly", quantize_weights(model, "nvfp4", where=lambda path, _: path[-1] == 0), model
    by_hand = nnx.Linear(64, 8, dot_general=jaxgemm.dot_general, rngs=nnx.Rngs(2))
    yield "by_hand", by_hand, nnx.Linear(64, 8, rngs=nnx.Rngs(2))
    weight, dense = Scaled("nvfp4", (8, 64)).make(generator("weight"))
    yield "from_a_weight", QuantizedLinear(weight, jnp.ones(8)), lambda x: x @ dense.T + 1
    codes, numbers = Scaled("int4_1x32", (8, 64), zero_points=True, ordered=True).make(
        generator("")
    )
    yield "from_an_ordered_weight", QuantizedLinear(codes), lambda x: x @ numbers.T


def linen_models(x):
    """For each: the module, its variables, and the result before it was converted."""
    # The default initializer is a closure, which does not pickle.
    options = {"kernel_init": linen.initializers.zeros}
    layers = {
        "dense": linen.Dense(8, **options),
        "general": linen.DenseGeneral((2, 2), (-2, -1), **options),
        "einsum": linen.Einsum((64, 2, 4), "btd,dhf->bthf", **options),
    }
    for (kind, layer), format in zip(layers.items(), ("nvfp4", "fp8_1x128", "mxfp8"), strict=True):
        rng = generator(kind)
        variables = jax.tree.map(
            lambda leaf, rng=rng: rng.standard_normal(leaf.shape).astype(leaf.dtype),
            layer.init(jax.random.key(0), x),
        )
        original = layer.apply(variables, x)
        activations = format if kind == "einsum" else None
        converted = quantize_weights(layer, format, activations=activations, variables=variables)
        yield f"{kind}_{format}", *converted, original
        newer = {"dense": "mxfp4", "general": "int4_1x64", "einsum": "fp8_row"}[kind]
        converted = quantize_weights(layer, newer, variables=variables, layout=2)
        yield f"{kind}_{newer}_v2", *converted, original
        if kind == "dense":
            by_hand = layer.clone(dot_general=jaxgemm.quantized_dot_general("mxfp8"))
            yield "by_hand", by_hand, variables, original


def checked(result, original):
    assert relative_error(result, np.asarray(original, float)) < 0.3
    return np.asarray(result)


def store_models(folder):
    """Each with its result in this release, which must be near that of the unconverted model."""
    x = generator("x").standard_normal((3, 2, 64)).astype(np.float32)
    in_nnx, in_linen = {}, {}
    for name, model, original in nnx_models():
        in_nnx[name] = model, x, checked(model(x), original(x))
    for name, module, variables, original in linen_models(x):
        result = checked(module.apply(variables, x), original)
        in_linen[name] = module, variables, serialization.to_bytes(variables), x, result
    model, *rest = in_nnx["attention_mxfp4"]
    dump({"models": in_nnx, "split": (nnx.split(model), *rest)}, folder / "nnx.pickle")
    dump(in_linen, folder / "linen.pickle")
    return {"nnx": list(in_nnx), "linen": list(in_linen)}


@contextlib.contextmanager
def tuned(names):
    """Writes the cases' winners as `autotune` would, with times that tell the entries apart."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAXGEMM_CACHE_DIR"] = folder
        winners = {}
        chosen = [name for name in names if cases.CASES[name].winner]
        for microseconds, name in enumerate(chosen, 1):
            case, arguments = cases.CASES[name], cases.operands(name)[0]
            pick = case.winner if isinstance(case.winner, str) else Choice(**case.winner)
            for description in explain(case.function, *arguments).products:
                cache.store(device.H100, description, cache.Winner(pick, float(microseconds)))
            winners[name] = {"microseconds": microseconds, "pick": str(pick)}
        jax.clear_caches()
        for name in chosen:
            report = explain(cases.CASES[name].function, *cases.operands(name)[0])
            # The report lists passes too, and those have no winner.
            count = str(report).count(f"measured at {winners[name]['microseconds']}.0 us")
            assert count, report
            winners[name]["products"] = count
        yield winners


def store_tuning(folder):
    with tuned(cases.TUNED) as winners:
        (folder / "tuning.json").write_bytes(cache.path().read_bytes())
    return winners


@contextlib.contextmanager
def forcing(kernels):
    """Makes a small case take the kernels, the passes and the route that a large one would."""

    def preferring(gemm, gpu, pick=None, default=offers.offers):
        forced = [offer for name in kernels for offer in default(gemm, gpu, name)]
        discount = Work("forced", -1e7 if gemm.steps else -1e6)
        return [x._replace(work=(*x.work, discount)) for x in forced] or default(gemm, gpu, pick)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offers, "offers", preferring)
        if any("gathering" in name for name in kernels):
            always_gather(patch)
        patch.setattr(pieces, "_LEAST_WORK", 0)
        patch.setattr(prologues, "_LEAST_WITH_TERMS", 0)
        patch.setattr(loss_op, "fusing_pays", lambda *_: True)
        jax.clear_caches()
        yield


def exported_for_cuda(function, *types):
    checks = [export.DisabledSafetyCheck.custom_call(target) for target in library.TARGETS]
    return export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)(*types)


def bundled(types):
    """One export of several cases. One with forced kernels is lowered first, under those."""
    functions = {name: cases.CASES[name].function for name in types}
    for name in types:
        if kernels := cases.CASES[name].forced:
            with forcing(kernels):
                functions[name] = exported_for_cuda(functions[name], *types[name]).call

    def run_all(arguments):
        return {name: functions[name](*each) for name, each in arguments.items()}

    return exported_for_cuda(run_all, types)


def with_rows(rows, first, *rest):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype), first), *rest


def store_exports(folder):
    manifest, everything = {}, []
    for bundle, every in cases.EXPORTS.items():
        if not (names := [name for name in every if name not in EXPORTED]):
            continue
        types = arguments = {name: cases.operands(name)[0] for name in names}
        if bundle == "symbolic":
            (rows,) = export.symbolic_shape("rows")
            types = {name: with_rows(rows, *each) for name, each in arguments.items()}
        with jax.enable_x64(bundle == "float64"), tuned(names):
            exported = bundled(types)
            calls = calls_of(exported, arguments)
        (folder / f"{bundle}.export").write_bytes(exported.serialize())
        manifest[bundle] = {"calls": len(calls), "cases": list(names)}
        everything += calls
    reached = reach(everything)
    so_far = [reached, *(x["reached"] for x in EARLIER)]
    assert set().union(*so_far) == set(library.TARGETS)
    assert not (missed := set(all_kernels()) - kernels_in(so_far)), missed
    return {"exports": manifest, "reached": reached}


def main():
    # Source locations would put this machine's paths into the exports.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_platforms", "cpu")
    warnings.filterwarnings("error", ".* found no")  # Or an unconverted model would be stored.
    folder = Path(__file__).absolute().parent / jaxgemm.__version__
    folder.mkdir()
    store_objects(folder)
    manifest = {
        "made_with": {x: metadata.version(x) for x in ("jax", "flax", "orbax-checkpoint", "numpy")},
        "arrays": store_arrays(folder),
        **store_models(folder),
        **store_trees(folder),
        "tuning": store_tuning(folder),
        **store_exports(folder),
        "kernels": jaxgemm.kernels(),
    }
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


if __name__ == "__main__":
    main()
