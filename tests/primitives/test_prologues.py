"""A norm or a cast before the pass that quantizes joins that pass."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import mlir

import jaxgemm
from jaxgemm._api.recipes import RECIPES
from jaxgemm._cuda import lower
from jaxgemm._cuda.device import H100
from jaxgemm._primitives import conversions, prologues
from jaxgemm._program.conversions import AS_STORED, BOTH, TRANSPOSED, Affine
from jaxgemm._program.op import in_plain_jax
from jaxgemm._spec.jax_probes import PASSES_SLICES
from tests.gpu_compiler import compiled_for_gpu, needs_plugin
from tests.reference import (
    BF16,
    F32,
    assert_close,
    cuda_text,
    custom_calls,
    normal,
    relative_error,
    same_bits,
    to_float64,
)

RECIPE = RECIPES["fp8_block"]
X = 3, 48, 144


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(prologues, "_LEAST_WITH_TERMS", 0)


@pytest.fixture
def looks_back(backend, monkeypatch):
    """The emulator gets a copy of the primitive, whose lowering is CUDA's on the CPU too."""
    if backend == "emulated":
        copy = dataclasses.replace(conversions.quantizing)
        mlir.register_lowering(copy.primitive, copy._look_back, platform="cpu", cacheable=False)
        monkeypatch.setattr(conversions, "quantizing", copy)


def inverse_rms(x):
    return lax.rsqrt(jnp.square(x.astype(F32)).mean(-1, keepdims=True) + 1e-6)


def centred(x):
    return x - x.astype(F32).mean(-1, keepdims=True)


def layer_norm(x):
    return centred(x) * inverse_rms(centred(x))


# Each takes x, a row of a gain, and such a row for each example. The text is what the pass does.
SPELLINGS = {
    "llama": (
        lambda x, g, _: g.astype(BF16) * (x * inverse_rms(x)).astype(BF16),
        "bfloat16, factor, gain, round to bfloat16",
    ),
    "gemma": (
        lambda x, g, _: (x * inverse_rms(x) * (1 + g)).astype(BF16),
        "bfloat16, factor, gain, round to bfloat16",
    ),
    "flax": (
        lambda x, g, _: (centred(x) * (inverse_rms(centred(x)) * g) + g[::-1]).astype(BF16),
        "bfloat16, shift, factor, gain, bias, round to bfloat16",
    ),
    "equinox": (
        lambda x, g, _: jax.vmap(jax.vmap(lambda row: g * layer_norm(row) + g))(x.astype(F32)),
        "bfloat16, shift, factor, gain, bias, round to float32",
    ),
    "divided": (
        lambda x, *_: x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True)),
        "bfloat16, factor, round to bfloat16",
    ),
    "modulated": (
        lambda x, g, e: (layer_norm(x) * g * (1 + e[:, None]) + e[::-1, None]).astype(BF16),
        "bfloat16, shift, factor, gain, bias, round to bfloat16",
    ),
    # No Affine can stand for the following, or it would read more than it saves.
    "float32 stream": (lambda x, g, _: layer_norm(x + jnp.sin(g)).astype(BF16), None),
    "float32 activation": (lambda x, *_: jnp.sin(x.astype(F32)).astype(BF16), None),
    "of each head": (
        lambda x, *_: layer_norm(x.reshape(*X[:2], 9, 16)).astype(BF16).reshape(X),
        None,
    ),
    "for each position": (lambda x, *_: (x * inverse_rms(x) * x[0]).astype(BF16), None),
    "gain on the bias": (lambda x, g, _: ((layer_norm(x) + g) * g).astype(BF16), None),
    "shifted last": (lambda x, *_: centred(x * inverse_rms(x)).astype(BF16), None),
    "bias subtracted": (lambda x, g, _: (g - layer_norm(x)).astype(BF16), None),
    "through float16": (lambda x, *_: layer_norm(x).astype(jnp.float16).astype(BF16), None),
    "reversed": (lambda x, *_: layer_norm(x)[::-1].astype(BF16), None),
}


def quantized(dense, *arguments, barrier=lambda x: x):
    x = barrier(dense(*arguments))
    return jaxgemm.quantize(x.reshape(-1, x.shape[-1]), "fp8_1x128")


def joined(function, *arguments):
    """What `explain` says that each pass takes in."""
    found = re.findall(
        r"read (\w+)\[.*?\](.*), quantize ->", str(jaxgemm.explain(function, *arguments))
    )
    return ["".join(parts) for parts in found]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_norm_joins_the_pass_and_is_as_accurate(rng, looks_back, name):
    norm, text = SPELLINGS[name]
    x = (normal(rng, X) + 2) * normal(rng, (*X[:2], 1))
    arguments = x, normal(rng, X[-1:], F32), normal(rng, X[::2], F32)
    fused = functools.partial(quantized, norm)
    assert joined(fused, *arguments) == [text] * bool(text)
    exact = to_float64(jax.jit(norm)(*arguments)).reshape(-1, X[-1])
    apart = jax.jit(functools.partial(fused, barrier=lax.optimization_barrier))(*arguments)
    error = relative_error(jax.jit(fused)(*arguments), exact)
    assert error < 1.02 * relative_error(apart, exact)


# Each has the shape in which the pass reads the master, if it does.
CASTS = {
    "plain": (lambda w: w.astype(BF16), "3,48,144"),
    "reshaped": (lambda w: w.reshape(-1, 16, 9).astype(BF16).reshape(-1, 144), "144,144"),
    "transposed after": (lambda w: w.astype(BF16).mT, "3,48,144"),
    "transposed before": (lambda w: w.mT.astype(BF16), "3,48,144"),
    "a layer of a stack": (lambda w: w.astype(BF16)[1], "48,144" * PASSES_SLICES),
    "behind a barrier": (lambda w: lax.optimization_barrier(w).astype(BF16).mT, "3,48,144"),
    "and back": (lambda w: w.astype(BF16).astype(F32), None),
    "some columns": (lambda w: w.astype(BF16)[..., :64], None),
    "every other layer": (lambda w: lax.slice_in_dim(w.astype(BF16), 0, 3, 2), None),
    "permuted": (lambda w: w.astype(BF16).transpose(1, 0, 2).reshape(-1, 144), None),
    "with rows to pad": (lambda w: w.astype(BF16).reshape(-1, 72), None),
}


@pytest.mark.parametrize("name", CASTS)
def test_a_masters_cast_joins_the_pass_and_gives_the_same_bits(rng, looks_back, name):
    (cast, shape), w = CASTS[name], normal(rng, X, F32)

    def both(w, cast=cast):
        return conversions.quantize(RECIPE.weight(cast(w), BOTH))

    read = re.findall(r"read float32\[(.*?)\], round to bfloat16", str(jaxgemm.explain(both, w)))
    assert read == [shape] * bool(shape)
    expected = jax.jit(functools.partial(both, cast=jnp.asarray))(cast(w))
    jax.tree.map(same_bits, jax.jit(both)(w), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("source", "dtype"), [(BF16, BF16), (F32, BF16), (BF16, F32), (F32, F32)])
def test_the_kernel_gives_the_bits_of_plain_jax(rng, recipe, source, dtype):
    """The terms have so few bits that float32 rounds nothing, in any order."""

    def few_bits(*shape, dtype=F32):
        return rng.integers(-31, 32, shape).astype(dtype) / np.array(8, dtype)

    x = few_bits(2, 272, 144, dtype=source)
    x[0, 5, :3], x[1, 200, 130] = (np.inf, -0.0, np.nan), -np.inf
    terms = few_bits(544, 1), few_bits(544, 1), few_bits(32, 144, dtype=BF16), few_bits(1, 144)
    ops = [
        make(x, forms).replace(affine=affine)
        for make in (RECIPES[recipe].rows, RECIPES[recipe].weight)
        for forms, affine in (
            (BOTH, Affine(dtype, *terms)),
            (AS_STORED, Affine(dtype, factor=terms[1], gain=terms[3], bias=terms[2])),
            (TRANSPOSED, Affine(dtype)),
        )
    ]
    on_cpu = jax.device_put(ops, jax.devices("cpu")[0])
    expected = jax.jit(lambda ops: list(map(in_plain_jax, ops)))(on_cpu)
    actual = jax.jit(lambda ops: [lower.run(op, H100) for op in ops])(ops)
    jax.tree.map(same_bits, actual, expected)


def narrow(w):
    return w.astype(BF16)


def layer(p, x):
    h = SPELLINGS["llama"][0](x, p["gain"], None)
    return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"] @ p["out"]


def loss(p, x, wrap=jax.checkpoint):
    """The masters are cast outside the checkpoint, as much training code has it."""
    return jnp.sin(wrap(layer)(jax.tree.map(narrow, p), x).astype(F32)).sum()


def model(rng, d=128, n=384):
    shapes = {"gain": (d,), "gate": (d, n), "up": (d, n), "down": (n, d), "out": (d, d)}
    p = {name: normal(rng, shape, F32) * shape[0] ** -0.5 for name, shape in shapes.items()}
    return p | {"gain": p["gain"] + 1}, normal(rng, (2, 80, d))


def scanned(stack, x):
    """XLA passes each layer's masters in place, and stacks the saved forms in place."""
    return lax.scan(lambda x, p: (layer(jax.tree.map(narrow, p), x), None), x, stack)[0].sum(
        dtype=F32
    )


@pytest.mark.parametrize("function", [loss, scanned])
def test_gradients_flow_through_the_norm_and_the_casts(rng, looks_back, function):
    p, x = model(rng)
    if function is scanned:
        p = jax.tree.map(lambda *ws: jnp.stack(ws), p, model(rng)[0])
    step = jax.grad(jaxgemm.accelerate(function, "fp8_block"), (0, 1))
    assert "bfloat16, factor, gain, round to bfloat16" in joined(step, p, x)
    results = jax.jit(step)(p, x), jax.jit(jax.grad(function, (0, 1)))(p, x)
    for ours, theirs in zip(*map(jax.tree.leaves, results), strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, to_float64(theirs), 0.15)


def test_under_remat_each_pass_makes_only_the_form_that_it_reads(rng):
    def product(x, w):
        dot = jaxgemm.quantized_dot_general("fp8_block")
        return jax.checkpoint(lambda x, w: dot(x, w, (((1,), (0,)), ((), ()))))(x, w).sum()

    text = cuda_text(jax.value_and_grad(product, (0, 1)), *[normal(rng, (128, 128))] * 2)
    # Only the result's gradient is read both ways.
    assert custom_calls(text).count("quantize_both") == 1


@needs_plugin
@pytest.mark.library
@pytest.mark.parametrize("wrap", [jax.checkpoint, lambda layer: layer], ids=["remat", "plain"])
def test_xla_writes_no_narrow_copy_of_a_master(rng, wrap):
    step = jax.value_and_grad(jaxgemm.accelerate(functools.partial(loss, wrap=wrap), "fp8_block"))
    text = compiled_for_gpu(step, *model(rng)).as_text()
    written = re.findall(r"= (\S+?)\{.* fusion\(", text[text.index("ENTRY") :])
    assert "f32[128,384]" in written  # That is a gradient.
    assert not [x for x in written if re.fullmatch(r"bf16\[(1,)*(128,384|384,128|128,128)\]", x)]


def test_a_small_norm_and_an_operand_on_a_mesh_are_left_to_xla(rng, monkeypatch):
    w, mesh = normal(rng, X, F32), jax.make_mesh((1,), ("x",), devices=jax.devices()[:1])
    with jax.set_mesh(mesh):
        assert not joined(functools.partial(quantized, CASTS["plain"][0]), jax.reshard(w, jax.P()))
        inside = jax.shard_map(functools.partial(quantized, narrow), out_specs=jax.P("x"))
        assert len(joined(inside, jax.reshard(w, jax.P("x")))) == PASSES_SLICES
    monkeypatch.undo()
    assert not joined(functools.partial(quantized, layer_norm), w)
