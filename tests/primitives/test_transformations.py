"""vmap, differentiation, and stacks of them."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests.reference import (
    BF16,
    EACH_KIND_OF_FORMAT,
    F16,
    F32,
    ROUNDED_TO_BF16,
    assert_close,
    bound_for,
    normal,
    operand,
    same_bits,
    to_float64,
)

wide = functools.partial(jaxgemm.matmul, preferred_element_type=F32)


def exact(a, b):
    return jnp.matmul(a.astype(F32), b.astype(F32), precision="highest")


def with_axis(shape, axis, size):
    return shape if axis is None else (*shape[:axis], size, *shape[axis:])


@pytest.mark.parametrize("in_axes", list(itertools.product([None, 0, 1, 2], repeat=2))[1:])
def test_vmap(backend, rng, in_axes):
    a = normal(rng, with_axis((16, 24), in_axes[0], 3))
    b = normal(rng, with_axis((24, 8), in_axes[1], 3))
    assert_close(jax.vmap(wide, in_axes)(a, b), to_float64(jax.vmap(exact, in_axes)(a, b)))


def test_nested_vmap(backend, rng):
    def nested(f):
        return jax.vmap(jax.vmap(jax.vmap(f, (0, None)), (None, 0)), (1, 0), out_axes=2)

    a, b = normal(rng, (2, 4, 16, 24)), normal(rng, (4, 3, 24, 8))
    assert_close(nested(wide)(a, b), to_float64(nested(exact)(a, b)))


def test_vmap_that_reaches_neither_operand(backend, rng):
    a, b = normal(rng, (8, 8)), normal(rng, (8, 8))
    out = jax.vmap(lambda scale: scale * wide(a, b))(jnp.arange(3.0))
    assert_close(out, np.arange(3)[:, None, None] * (to_float64(a) @ to_float64(b)))


@pytest.mark.parametrize(
    "kinds", [("fp8_1x128", "fp8_128x128"), ("mxfp8", "mxfp4"), ("nvfp4", "nvfp4")]
)
@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)])
def test_vmap_of_scaled_operands(backend, rng, kinds, in_axes):
    a = operand(rng, with_axis((40, 160), in_axes[0], 3), kinds[0])
    b = operand(rng, with_axis((160, 136), in_axes[1], 3), kinds[1], axis=-2)
    out = jax.vmap(jaxgemm.matmul, in_axes)(a, b)
    assert_close(out, to_float64(a) @ to_float64(b), bound_for(*kinds))


@pytest.mark.parametrize("format", EACH_KIND_OF_FORMAT)
def test_vmap_quantizes_each_row_alone(backend, rng, format):
    x = normal(rng, (3, 160), F32) * jnp.array([[1], [100], [0.01]])
    w = operand(rng, (24, 160), format)
    rows = np.stack([to_float64(jaxgemm.quantize(row, format)) for row in x])
    for apply in (lambda q: q @ w.mT, lambda q: w @ q):
        out = jax.vmap(lambda row, apply=apply: apply(jaxgemm.quantize(row, format)))(x)
        for actual, expected in zip(out, rows @ to_float64(w).T, strict=True):
            assert_close(actual, expected, bound_for(format, format))


@pytest.mark.parametrize("format", EACH_KIND_OF_FORMAT)
def test_vmap_of_conversions(backend, rng, format):
    x = normal(rng, (20, 3, 40))
    mapped = jax.vmap(lambda x: jaxgemm.quantize(x, format, axis=-2), in_axes=1)(x)
    direct = jaxgemm.quantize(x.swapaxes(0, 1), format, axis=-2)
    jax.tree.map(same_bits, mapped, direct)
    same_bits(jax.vmap(jaxgemm.dequantize)(mapped), jaxgemm.dequantize(direct))


def test_scan_slices_stacked_weights(backend, rng):
    x, layers = normal(rng, (8, 64)), operand(rng, (3, 64, 64), "nvfp4")
    _, out = jax.lax.scan(lambda _, w: (None, wide(x, w.mT)), None, layers)
    assert_close(out, to_float64(x) @ to_float64(layers.mT))


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("result", [None, F32])
@pytest.mark.parametrize(
    "shapes", [((2, 24, 40), (40, 16)), ((2, 1, 9, 7), (3, 7, 5)), ((8,), (8,))]
)
def test_gradients(backend, rng, dtype, result, shapes):
    a, b = (normal(rng, shape, dtype) for shape in shapes)
    out, pullback = jax.vjp(functools.partial(jaxgemm.matmul, preferred_element_type=result), a, b)
    cotangent = normal(rng, out.shape).astype(out.dtype)
    expected = jax.vjp(exact, a.astype(F32), b.astype(F32))[1](cotangent.astype(F32))
    for ours, theirs in zip(pullback(cotangent), expected, strict=True):
        assert ours.dtype == dtype
        assert_close(ours, to_float64(theirs), 1e-3)


@pytest.mark.parametrize(
    "transform",
    [
        jax.jacfwd,
        jax.jacrev,
        jax.hessian,
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, 2 * x])),
        lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])).sum()),
        lambda f: lambda x: jax.linearize(f, x)[1](x),
    ],
)
def test_stacked_transformations(backend, rng, transform):
    # Small integers keep every intermediate exact in bf16.
    x, w = (jnp.asarray(rng.integers(-1, 2, shape), BF16) for shape in ((3, 4), (4, 3)))
    ours, theirs = (
        transform(lambda x, mm=mm: mm(mm(x, w), x).astype(F32).sum())(x)
        for mm in (jaxgemm.matmul, jnp.matmul)
    )
    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_linear_transpose(backend, rng):
    x, w, y = normal(rng, (8, 16)), normal(rng, (16, 24)), normal(rng, (8, 24))
    (out,) = jax.linear_transpose(lambda x: jaxgemm.matmul(x, w), x)(y)
    assert_close(out, to_float64(y) @ to_float64(w).T)


def test_small_cotangents_of_f16_products_survive(backend, rng):
    a, b = normal(rng, (8, 16), F16), normal(rng, (16, 8), F16) * 1000
    gradient = jax.grad(lambda a: 1e-8 * wide(a, b).sum())(a)
    assert_close(gradient, np.full((8, 8), 1e-8) @ to_float64(b).T, 2e-3)


@pytest.mark.parametrize("format", EACH_KIND_OF_FORMAT)
@pytest.mark.parametrize("weight_first", [False, True])
def test_gradients_pass_frozen_weights(backend, rng, format, weight_first):
    x, w, y = normal(rng, (2, 8, 160)), operand(rng, (136, 160), format), normal(rng, (2, 8, 136))
    apply = (lambda x: (w @ x.mT).mT) if weight_first else (lambda x: x @ w.mT)
    (gradient,) = jax.vjp(apply, x)[1](y)
    assert_close(gradient, to_float64(y) @ to_float64(w), ROUNDED_TO_BF16)


def test_quantized_values_refuse_differentiation(rng):
    x, w = normal(rng, (4, 128), F32), operand(rng, (4, 128), "fp8_1x128")
    for function, argument in (
        (lambda x: (jaxgemm.quantize(x, "mxfp8") @ w.mT).sum(), x),
        (lambda w: (x @ w.mT).sum(), w),
        (lambda w: jaxgemm.dequantize(w).sum(), w),
    ):
        with pytest.raises(TypeError, match="quantized_dot_general"):
            jax.grad(function)(argument)

    def frozen(x):
        return (x @ jaxgemm.quantize(jax.lax.stop_gradient(x), "mxfp8").mT).sum()

    assert jax.grad(frozen)(x).any()


def test_runs_with_jit_disabled(backend, rng):
    a, b = normal(rng, (8, 32)), operand(rng, (8, 32), "mxfp8")
    with jax.disable_jit():
        assert_close(wide(a, b.mT), to_float64(a) @ to_float64(b).T)
