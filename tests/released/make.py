"""Stores what a user of this release could store, in a new folder named for its version."""

import contextlib
import inspect
import io
import json
import os
import pickle
import tempfile
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import linen, nnx, serialization
from jax import export

import jaxgemm
from jaxgemm._cuda import device, library
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.tuning import cache
from jaxgemm.flax import QuantizedLinear, accelerate, quantize_weights
from tests.reference import BF16, relative_error
from tests.released import cases
from tests.released.arrays import ARRAYS, DENSE, FORMATS, Scaled, generator
from tests.released.calls import calls_of, reach

RECIPES = "fp8_block", "mxfp8"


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
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", on_device)
    # Orbax writes the checkpoint's full path into this marker, and reads only that it exists.
    (folder / "orbax" / "commit_success.txt").write_text("")
    return list(ARRAYS)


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
        "structures": {
            name: jax.tree.structure(spec.make(generator(name))[0]) for name, spec in ARRAYS.items()
        },
    }
    report = explain(jaxgemm.matmul, DENSE, DENSE.T)
    dump(objects | {"report": (report, str(report))}, folder / "objects.pickle")


def signatures():
    def parameters(value):
        if not callable(value):
            return None
        return [
            {"name": x.name, "positional": x.kind != x.KEYWORD_ONLY}
            | ({} if x.default is x.empty else {"default": repr(x.default)})
            for x in inspect.signature(value).parameters.values()
            if x.kind != x.VAR_POSITIONAL
        ]

    found = public_objects()
    operators = "__call__", "__getitem__", "__matmul__", "__rmatmul__"
    for name, cls in list(found.items()):
        members = vars(cls) if isinstance(cls, type) else ()
        public = (x for x in members if x in operators or not x.startswith("_"))
        found |= {f"{name}.{member}": getattr(cls, member) for member in public}
    return {name: parameters(value) for name, value in found.items()}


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
        if kind == "dense":
            by_hand = layer.clone(dot_general=jaxgemm.quantized_dot_general("mxfp8"))
            yield "by_hand", by_hand, variables, original


def store_models(folder):
    """Each with its result in this release, which must be near that of the unconverted model."""
    x = generator("x").standard_normal((3, 2, 64)).astype(np.float32)
    in_nnx, in_linen = {}, {}

    def checked(result, original):
        assert relative_error(result, np.asarray(original, float)) < 0.3
        return np.asarray(result)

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
            assert f"measured at {winners[name]['microseconds']}.0 us" in str(report), report
            winners[name]["products"] = len(report.products)
        yield winners


def store_tuning(folder):
    with tuned(cases.TUNED) as winners:
        (folder / "tuning.json").write_bytes(cache.path().read_bytes())
    return winners


def run_all(arguments):
    return {name: cases.CASES[name].function(*each) for name, each in arguments.items()}


def with_rows(rows, first, *rest):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype), first), *rest


def store_exports(folder):
    checks = [export.DisabledSafetyCheck.custom_call(target) for target in library.TARGETS]
    manifest, everything = {}, []
    for bundle, names in cases.EXPORTS.items():
        types = arguments = {name: cases.operands(name)[0] for name in names}
        if bundle == "symbolic":
            (rows,) = export.symbolic_shape("rows")
            types = {name: with_rows(rows, *each) for name, each in arguments.items()}
        with jax.enable_x64(bundle == "float64"), tuned(names):
            exporter = export.export(jax.jit(run_all), platforms=["cuda"], disabled_checks=checks)
            exported = exporter(types)
            calls = calls_of(exported, arguments)
        (folder / f"{bundle}.export").write_bytes(exported.serialize())
        manifest[bundle] = {"calls": len(calls), "cases": list(names)}
        everything += calls
    reached = reach(everything)
    assert set(reached) == set(library.TARGETS)
    assert {call.attributes.get("kernel") for call in everything} >= set(jaxgemm.kernels())
    return {"exports": manifest, "reached": reached}


def main():
    # Source locations would put this machine's paths into the exports.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_platforms", "cpu")
    folder = Path(__file__).absolute().parent / jaxgemm.__version__
    folder.mkdir()
    store_objects(folder)
    manifest = {
        "made_with": {x: metadata.version(x) for x in ("jax", "flax", "orbax-checkpoint", "numpy")},
        "arrays": store_arrays(folder),
        **store_models(folder),
        "tuning": store_tuning(folder),
        **store_exports(folder),
        "kernels": jaxgemm.kernels(),
        "signatures": signatures(),
    }
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


if __name__ == "__main__":
    main()
