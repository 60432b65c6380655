"""`jax.export` and the persistent compilation cache, and the lowering for several GPUs."""

import contextlib
import functools
import re

import jax
import numpy as np
import pytest
from jax import export
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgemm
from jaxgemm._cuda import library
from tests.meshes import Auto, Explicit, Manual, all_modes, cpu_mesh, on_host
from tests.reference import (
    BF16,
    F32,
    FP8_SUM,
    assert_close,
    assert_same_array,
    custom_calls,
    normal,
    operand,
    to_float64,
)

OUR_CALLS = [export.DisabledSafetyCheck.custom_call(target) for target in library.TARGETS]
wide = functools.partial(jaxgemm.matmul, preferred_element_type=F32)


def training(x, w):
    dot = jaxgemm.quantized_dot_general("fp8_block")
    out, pullback = jax.vjp(lambda x, w: dot(x, w, (((2,), (1,)), ((), ()))), x, w)
    return out, *pullback(out)


def swizzled(x, w):
    a, b = jaxgemm.quantize(x[:, 0], "mxfp8"), jaxgemm.quantize(w, "mxfp8")
    return jaxgemm.scaled_matmul(a.values, b.values, jaxgemm.swizzle_scales(a.scales), b.scales)


def decoded(x, w):
    both = (jaxgemm.quantize(x[:, 0], name, axis=0) for name in ("fp8_128x128", "nvfp4"))
    return [jaxgemm.dequantize(q) for q in both]


# Each takes x[batch, 2, 160] and w[24, 160], whose format is given.
FUNCTIONS = {
    "dense": (lambda x, w: jax.value_and_grad(lambda w: (wide(x, w.mT) ** 2).sum())(w), BF16),
    "vmap": (jax.vmap(functools.partial(jaxgemm.einsum, "mk,nk->nm"), (0, None)), BF16),
    "gemm": (lambda x, w: jaxgemm.gemm(x, w.mT, x[..., :24], activation="gelu"), BF16),
    "axpy": (lambda x, w: jaxgemm.axpy(2, x, x * w[0, 0]), BF16),
    "weights": (lambda x, w: wide(x, jaxgemm.prepare(w).mT), "nvfp4"),
    "fp8": (lambda x, w: jaxgemm.quantize(x[:, 0], "fp8_1x128") @ w.mT, "fp8_128x128"),
    "swizzled": (swizzled, BF16),
    "decoded": (decoded, BF16),
    "ragged": (
        lambda x, w: jaxgemm.ragged_dot(x[:, 0], w.reshape(3, 8, 160).mT, np.int32([2, 0, 99])),
        BF16,
    ),
    "training": (training, BF16),
}


def reloaded(function, *types, platforms=None):
    exported = export.export(jax.jit(function), platforms=platforms, disabled_checks=OUR_CALLS)
    return export.deserialize(exported(*types).serialize())


def any_batch():
    return jax.ShapeDtypeStruct(export.symbolic_shape("batch, 2, 160"), BF16)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_symbolic_batch(rng, name):
    function, kind = FUNCTIONS[name]
    x, w = normal(rng, (131, 2, 160)), operand(rng, (24, 160), kind)
    results = reloaded(function, any_batch(), w).call(x, w)
    expected = jax.jit(function)(x, w)
    for actual, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert_close(actual, to_float64(wanted), FP8_SUM)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_symbolic_batch_for_cuda(rng, name):
    function, kind = FUNCTIONS[name]
    w = jax.eval_shape(lambda: operand(rng, (24, 160), kind))
    exported = reloaded(function, any_batch(), w, platforms=["cuda"])
    assert custom_calls(exported.mlir_module())


def test_scaled_arrays_are_arguments_and_results(rng):
    def requantize(q):
        return jaxgemm.prepare(jaxgemm.quantize(jaxgemm.dequantize(q), "mxfp4", axis=-2))

    q = jaxgemm.prepare(operand(rng, (64, 32), "nvfp4")).mT
    assert_same_array(reloaded(requantize, q).call(q), requantize(q))
    to_mxfp8 = functools.partial(jaxgemm.quantize, format="mxfp8")
    (size,) = export.symbolic_shape("size")
    with pytest.raises(ValueError, match="blocked axis of known size"):
        jax.eval_shape(requantize, jax.eval_shape(to_mxfp8, jax.ShapeDtypeStruct((size, 8), F32)))


def row_parallel(mode, mesh, rows=8):
    """The layer, and the types of its operands."""

    def layer(x, w):
        out = wide(x, w, out_sharding=NamedSharding(mesh, P("x")) if mode == Explicit else None)
        return jax.lax.psum(out, "y") if mode == Manual else out

    specs = P("x", "y"), P("y")
    if mode == Manual:
        layer = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=P("x"))
    pairs = zip(((rows, 64), (64, 16)), specs, strict=True)
    return layer, [jax.ShapeDtypeStruct(s, BF16, sharding=NamedSharding(mesh, p)) for s, p in pairs]


@all_modes
def test_on_a_mesh(rng, mode):
    mesh, (rows,) = cpu_mesh(mode), export.symbolic_shape("2 * batch")
    x, w = on_host((normal(rng, (6, 64)), normal(rng, (64, 16))))
    layer, types = row_parallel(mode, mesh.abstract_mesh, rows)
    exported = reloaded(layer, *types, platforms=["cpu"])
    shardings = NamedSharding(mesh, P("x", "y")), NamedSharding(mesh, P("y"))
    out = exported.call(*jax.device_put((x, w), shardings))
    assert_close(out, to_float64(x) @ to_float64(w))


@all_modes
def test_lowering_for_several_gpus(mode):
    mesh = cpu_mesh(mode)
    layer, types = row_parallel(mode, mesh)
    warns = pytest.warns(UserWarning, match="Auto mesh axes in an exported function")
    with jax.set_mesh(mesh):
        text = jax.jit(layer).trace(*types).lower(lowering_platforms=("cuda",)).as_text()
        with warns if mode == Auto else contextlib.nullcontext():
            exported = reloaded(layer, *types, platforms=["cuda"]).mlir_module()
    if mode == Auto:
        assert "CustomSPMDPartitioning" in text and "dot_general" in exported
    else:
        for program in (text, exported):
            assert re.search(r"@jaxgemm_gemm_v\d.*\(tensor<1x1x4x32xbf16>, ", program)


@pytest.fixture
def cache_hits(tmp_path):
    hits = []

    def listen(event, **_):
        if event == "/jax/compilation_cache/cache_hits":
            hits.append(event)

    options = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
    }
    before = {name: getattr(jax.config, name) for name in options}
    jax.monitoring.register_event_listener(listen)
    for settings in (options, before):
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        if settings is options:
            yield hits
    jax.monitoring.unregister_event_listener(listen)


@pytest.mark.parametrize("mode", [None, Explicit, Manual], ids=str)
def test_the_persistent_cache(cache_hits, mode):
    layer, types = training, [jax.ShapeDtypeStruct(s, BF16) for s in ((4, 2, 160), (24, 160))]
    if mode is not None:
        layer, types = row_parallel(mode, cpu_mesh(mode))
    for expected in (0, 1):
        jax.clear_caches()
        with jax.set_mesh(cpu_mesh(mode)) if mode else contextlib.nullcontext():
            jax.jit(layer).lower(*types).compile()
        assert len(cache_hits) == expected


def test_operations_on_an_auto_mesh_differ_in_more_than_an_address():
    """Or the cache could mistake one for another, when the address comes up again."""
    types = row_parallel(Auto, cpu_mesh(Auto))[1]

    def program(activation):
        text = jax.jit(lambda a, b: jaxgemm.gemm(a, b, activation=activation)).lower(*types)
        return re.sub(r'backend_config = "\d+"', "", text.as_text())

    assert program("relu") == program("relu") != program("gelu")
