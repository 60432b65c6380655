"""What `accelerate` does for the speed of a scan over layers."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxgemm
from jaxgemm._cuda import device, library
from jaxgemm._cuda.device import H100
from jaxgemm._transform.graph import Graph
from tests.gpu_compiler import compiled_for_gpu, needs_plugin
from tests.gpus import pretend
from tests.meshes import Explicit, Manual, all_modes, cpu_mesh
from tests.reference import BF16, F32, assert_close, normal
from tests.transform.helpers import assert_alike, weights, with_gradients

UPDATES = {
    "slice": lambda cache, new, at: lax.dynamic_update_slice_in_dim(cache, new[:, None], at, 1),
    "set": lambda cache, new, at: cache.at[:, at].set(new),
    "apply": lambda cache, new, at: cache.at[:, at].apply(jnp.sin),
    "add": lambda cache, new, at: cache.at[jnp.arange(2), jnp.stack([at, 0])].add(new),
    "mapped": lambda cache, new, at: jax.vmap(lambda c, x, i: c.at[i].set(x))(
        cache, new, at - jnp.arange(2)
    ),
}


def scans(function, *args):
    return [op for op in Graph(jax.make_jaxpr(function)(*args)).all_ops() if op.name == "scan"]


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("reads_old", [False, True])
def test_a_cache_is_updated_in_place(rng, name, reads_old):
    def model(stack, x, caches, at):
        def layer(x, own):
            cache = UPDATES[name](own[1], x @ own[0], at)
            return x @ own[0] + cache.mean(1) + (own[1].sum(1) if reads_old else 0), cache

        return lax.scan(layer, x, (stack, caches), reverse=name == "set")

    given = weights(rng, stack=(3, 16, 16), x=(2, 16), caches=(3, 2, 5, 16)).values()
    fast = jaxgemm.accelerate(model)
    for at in (2, 7):  # The second is past the end.
        assert_alike(*(jax.jit(f)(*given, np.int32(at)) for f in (fast, model)), 3e-3)
        if name != "apply":  # JAX has no derivative of it.
            both = (with_gradients(f, (0, 1, 2))(*given, np.int32(at)) for f in (fast, model))
            assert_alike(*both, 3e-3)
    (scan,) = scans(fast, *given, np.int32(2))
    is_carried = (3, 2, 5, 16) in [x.aval.shape for x in scan.bodies[0].outputs]
    assert is_carried != reads_old


def cached_layers(stack, caches, x, rows):
    def layer(x, own):
        cache = own[1].at[rows].set(x @ own[0])
        return x + cache.sum(0), cache

    return lax.scan(layer, x, (stack, caches))


def temporary_bytes(function, layers, **options):
    shapes = (layers, 8, 8), (layers, 4096, 8), (4, 8)
    given = [jax.ShapeDtypeStruct(shape, F32) for shape in shapes]
    compiled = jax.jit(function, **options).lower(*given, np.arange(4)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.optimized
def test_a_cache_is_not_copied():
    one_layer = 4096 * 8 * 4
    assert temporary_bytes(jaxgemm.accelerate(cached_layers), 40, donate_argnums=1) < 3 * one_layer


@pytest.mark.optimized
def test_a_gradient_through_a_cache_takes_no_more_memory_than_jaxs():
    def gradient(model):
        return jax.grad(lambda *args: sum(x.sum() for x in model(*args)), (0, 1))

    ours, theirs = (gradient(f) for f in (jaxgemm.accelerate(cached_layers), cached_layers))
    assert temporary_bytes(ours, 80) < 1.2 * temporary_bytes(theirs, 80)


def layers(stack, x, wrap=lambda f: f, **options):
    return lax.scan(
        wrap(lambda x, w: (jnp.tanh(x @ w.astype(x.dtype)), None)), x, stack, **options
    )[0]


@pytest.mark.parametrize(
    ("length", "options", "is_unrolled"),
    [
        (4, {}, True),
        (4, {"wrap": jax.checkpoint}, True),
        (4, {"wrap": functools.partial(jax.checkpoint, prevent_cse=False)}, False),
        (4, {"unroll": 2}, False),
        (80, {}, False),
    ],
)
def test_layers_are_unrolled_on_a_gpu(monkeypatch, rng, length, options, is_unrolled):
    stack, x = weights(rng, w=(length, 16, 16))["w"], normal(rng, (8, 16), BF16)
    model = functools.partial(layers, **options)
    expected = with_gradients(model, (0, 1))(stack, x)
    pretend(monkeypatch, H100)
    fast = jaxgemm.accelerate(model)
    (scan,) = scans(fast, stack, x)
    assert (scan.params["unroll"] not in (1, 2)) == is_unrolled
    if length == 4:
        assert_alike(with_gradients(fast, (0, 1))(stack, x), expected, 2e-2)


def gradient_of(model):
    return jax.grad(lambda stack, x: model(stack, x).astype(F32).sum())


@needs_plugin
@pytest.mark.library
def test_a_mapped_cache_is_not_copied(monkeypatch):
    def model(stack, x, caches, at):
        def layer(x, own):
            cache = UPDATES["set"](own[1], x @ own[0], at)
            return x + cache.mean(1), cache

        return lax.scan(layer, x, (stack, caches))

    library.register()
    pretend(monkeypatch, H100)
    shapes = (8, 64, 64), (4, 2, 64), (4, 8, 2, 1000, 64)
    stack, x, caches = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    fast = jax.vmap(jaxgemm.accelerate(model, where=lambda *_: "dense"), (None, 0, 0, 0))
    compiled = compiled_for_gpu(fast, stack, x, caches, np.zeros(4, np.int32), donate_argnums=2)
    assert compiled.memory_analysis().temp_size_in_bytes < caches.size


DERIVED = {
    "mapped data": lambda f: lambda w, x: jax.vmap(gradient_of(f), (None, 0))(w, x[None]),
    "mapped stacks": lambda f: lambda w, x: gradient_of(jax.vmap(f, (1, None)))(w[:, None], x),
    "forward": lambda f: lambda w, x: jax.jvp(lambda w: f(w, x), (w,), (w,)),
    "twice": lambda f: gradient_of(gradient_of(f)),
}


@pytest.mark.parametrize("name", DERIVED)
def test_derivatives_of_unrolled_layers(monkeypatch, rng, name):
    given = weights(rng, w=(3, 16, 16), x=(8, 16)).values()
    pretend(monkeypatch, H100)
    both = (jax.jit(DERIVED[name](f))(*given) for f in (jaxgemm.accelerate(layers), layers))
    assert_alike(*both, 1e-2)


@all_modes
@pytest.mark.parametrize("spec", [P(None, "x"), P(reduced={"x"})], ids=["split", "reduced"])
def test_unrolled_layers_on_a_mesh_of_one_device(monkeypatch, rng, mode, spec):
    stack, x = jax.device_get([*weights(rng, w=(3, 16, 16), x=(8, 16)).values()])
    expected = jax.device_get(gradient_of(layers)(stack, x))
    pretend(monkeypatch, H100)
    model = jaxgemm.accelerate(layers)
    if mode == Manual:
        model = jax.shard_map(model, in_specs=(P(), P("x")), out_specs=P("x"))
    with jax.set_mesh(cpu_mesh(mode, (1, 1))):
        placed = jax.device_put((stack, x), (spec if mode == Explicit else P(), P("x")))
        actual = jax.reshard(jax.jit(gradient_of(model))(*placed), P())
    assert_close(actual, expected, 1e-2)


@needs_plugin
@pytest.mark.library
@pytest.mark.optimized
@pytest.mark.parametrize("count", [2, 5])
def test_an_optimizer_reads_the_layers_gradients_in_its_one_pass(monkeypatch, count):
    def step(stack, moment, x):
        moment = 0.9 * moment + gradient_of(jaxgemm.accelerate(layers))(stack, x)
        return stack - 0.1 * moment, moment

    monkeypatch.setattr(device, "local_gpu", lambda: H100)
    stack = jax.ShapeDtypeStruct((count, 512, 512), F32)
    x = jax.ShapeDtypeStruct((256, 512), BF16)
    text = compiled_for_gpu(step, stack, stack, x, donate_argnums=(0, 1)).as_text()
    passes = re.findall(r"= \(*(\w+)\[\d+,512,512\].* fusion", text[text.index("ENTRY") :])
    assert passes == ["bf16", "f32"]  # The cast, and the update.


def test_a_symbolic_count_of_layers():
    def model(stack, x, caches):
        return lax.scan(lambda x, own: (x @ own[0], own[1].at[0].set(x)), x, (stack, caches))

    (count,) = jax.export.symbolic_shape("layers")
    given = [jax.ShapeDtypeStruct(x, BF16) for x in ((count, 8, 8), (2, 8), (count, 5, 2, 8))]
    assert jax.eval_shape(jaxgemm.accelerate(model), *given)[1].shape == given[2].shape
