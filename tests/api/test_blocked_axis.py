"""Weights whose blocks lie across the sum, and those whose columns are stored sorted by group."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.meshes import cpu_mesh, on_host, typed_modes
from tests.reference import (
    F32,
    ROUNDED_TO_BF16,
    assert_close,
    normal,
    operand,
    same_bits,
    to_float64,
)

s_ = np.s_


def warnings_of(function, *args):
    jax.clear_caches()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.eval_shape(function, *args)
    return caught


@pytest.mark.parametrize(
    "multiply",
    [
        lambda x, w: x @ w[0] + x @ w[0],
        lambda x, w: jaxgemm.einsum("mk,gkn->gmn", x, w),
        lambda x, w: jaxgemm.ragged_dot(x, w, np.int32([3, 5])),
        jax.grad(lambda x, w: (x @ w[0]).sum()),
    ],
)
def test_the_wrong_axis_gives_one_warning_with_the_fix(rng, multiply):
    x, w = normal(rng, (8, 64)), normal(rng, (2, 64, 96))
    (warning,) = warnings_of(lambda x: multiply(x, jaxgemm.quantize(w, "mxfp4")), x)
    assert "`axis=-2`" in str(warning.message) and warning.filename == __file__
    assert not warnings_of(lambda x: multiply(x, jaxgemm.quantize(w, "mxfp4", axis=-2)), x)
    assert not warnings_of(lambda x: multiply(x, jaxgemm.quantize(w, "fp8_128x128")), x)


def shuffled(rng, shape, format="int4_1x32"):
    """Each matrix has its own order, as desc_act gives it."""
    orders = rng.random((*shape[:-2], 1, shape[-1])).argsort().astype(np.int32)
    blocks = operand(rng, shape, format)._blocks.replace(order=jnp.asarray(orders))
    return jaxgemm.prepare(jaxgemm.ScaledArray._wrap(blocks))


def test_products_see_the_models_order(backend, rng):
    w, x, y = shuffled(rng, (2, 40, 96)), normal(rng, (8, 96)), normal(rng, (8, 40))
    dense, sizes = to_float64(w), np.int32([3, 5])
    expected, x8 = to_float64(x) @ dense.mT, jaxgemm.quantize(x, "fp8_1x128")
    for actual, wanted in (
        (x @ w.mT, expected),
        (jax.lax.map(lambda w: x @ w.T, w), expected),
        (jax.vmap(lambda w: w @ x.T)(w), expected.mT),
        (x8 @ w[0].T, to_float64(x8) @ dense[0].T),
        (y @ w, to_float64(y) @ dense),
        (w[0] @ w[1].T, dense[0] @ dense[1].T),
        (jaxgemm.gemm(x, w[1].T, bias=y[0]), expected[1] + to_float64(y[0])),
        (jaxgemm.ragged_dot(x, w.mT, sizes), np.vstack([expected[0, :3], expected[1, 3:]])),
        (jax.vjp(lambda x: x @ w[0].T, x)[1](y)[0], to_float64(y) @ dense[0]),
    ):
        assert_close(actual, wanted, ROUNDED_TO_BF16)


def test_indexing_and_joining_keep_the_order(rng):
    w = shuffled(rng, (2, 6, 96))
    dense, pairs = to_float64(w).astype(np.float32), (np.array([0, 1]), np.array([4, 2]))
    for index in (s_[...], s_[1], s_[:, 2], s_[0, 3], s_[:, 1:4], s_[:, pairs[1]], pairs):
        same_bits(jaxgemm.dequantize(w[index]), dense[index])
    same_bits(jaxgemm.dequantize(w.mT), dense.mT)
    for axis in (0, 1):
        joined = jaxgemm.concatenate([w, w], axis)
        same_bits(jaxgemm.dequantize(joined), np.concatenate([dense, dense], axis))


def test_sorted_columns_are_never_cut(rng):
    w = shuffled(rng, (2, 6, 128))
    with pytest.raises(IndexError, match="desc_act"):
        w[..., :32]
    for parts, axis in (([w, w], 2), ([w[0], w[1]], 0)):
        with pytest.raises(ValueError, match="desc_act"):
            jaxgemm.concatenate(parts, axis)
    with pytest.raises(ValueError, match="desc_act"):
        w.partition_specs(P(None, None, "x"), jax.sharding.AbstractMesh((2,), ("x",)))


@typed_modes
def test_sorted_columns_on_a_mesh(rng, mode):
    x, w = on_host((normal(rng, (8, 96), F32), shuffled(rng, (40, 96))))
    with jax.set_mesh(mesh := cpu_mesh(mode)):
        placed = jax.device_put((x, w), (P("x"), w.partition_specs(P("y"), mesh)))
        out, dense = jax.jit(lambda x, w: (x @ w.T, jaxgemm.dequantize(w)))(*placed)
    assert_close(out, to_float64(x) @ to_float64(w).T)
    same_bits(dense, to_float64(w).astype(np.float32))
