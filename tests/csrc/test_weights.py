"""The kernels that decode weights in registers, on every kind of scale and zero point."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.plan.table import kernel_table
from tests.families import FAMILIES, force, host_operand, names_in
from tests.layers import reference
from tests.recipes import LAYER, assert_rows_close, quantized_alike
from tests.reference import (
    BF16,
    BLOCKS,
    EXACT,
    F16,
    F32,
    FP8_SUM,
    INTEGER_FORMATS,
    ROUNDED_TO_BF16,
    assert_close,
    relative_error,
    to_float64,
)

N = 200
# These widen the weights in registers, or in a pass with such a kernel as the fallback.
SHIFTING = names_in("fp8_weights4", "fp8_row_weights4")
MX_ON_FP8_CORES = *SHIFTING, "sm90_fp8_block_128x128"


def activations_for(name):
    return FAMILIES[kernel_table()[name].family].a


def integers(rng, format, k, scale_type, zero_points):
    """`zero_points` is the range to draw those from, or None for none."""
    top, blocks = 2 ** (int(format[3]) - 1), -(-k // (BLOCKS[format][1] or k))
    codes = rng.integers(-top, top, (N, k)).astype(jnp.int4 if top == 8 else np.int8)
    scales = (2 ** rng.uniform(-8, -4, (N, blocks))).astype(scale_type)
    zeros = zero_points and rng.integers(*zero_points, scales.shape).astype(np.int8)
    return jaxgemm.ScaledArray(codes, scales, format, zero_points=zeros)


def assert_each_column_close(x, weights, name, bound):
    """Checks the weights both as they are and prepared."""
    weights = [form for w in weights for form in (w, jaxgemm.prepare(w))]
    options = {"preferred_element_type": F32, "kernel": name}
    outs = jax.jit(lambda x, ws: [jaxgemm.matmul(x, w.mT, **options) for w in ws])(x, weights)
    for out, w in zip(outs, weights, strict=True):
        expected = to_float64(x) @ to_float64(w).T
        np.testing.assert_array_equal(np.isnan(out), np.isnan(expected))
        assert np.nanmax(relative_error(out, expected, axis=0)) < bound, w


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize(
    "route",
    ["sm90_integers{}_128x128", "sm90_integers{}_16x64", "sm90_half_64x64", "sm80_weights{}_16x32"],
)
def test_integers(backend, rng, format, route):
    kinds = [(BF16, None), (BF16, (-128, 128)), (F16, (-8, 8)), (F32, None), (F32, (-8, 8))]
    for k in (100, 1440) if backend == "kernels" else (100,):
        weights = [integers(rng, format, k, *kind) for kind in kinds]
        name = route.format(format[3])
        assert_each_column_close(host_operand(rng, (99, k), BF16), weights, name, ROUNDED_TO_BF16)


@pytest.mark.parametrize("format", ["int4_1x128", "int4_row"])
@pytest.mark.parametrize("name", names_in("coarse_integers4"))
def test_integers_whose_scales_multiply_the_sums(backend, rng, format, name):
    kinds = [(BF16, None), (BF16, (-128, 128)), (F16, (-8, 8)), (F32, (-8, 8))]
    depths = [2048, int(rng.integers(1, 3000)), 32 * int(rng.integers(1, 100))]
    for k in depths if backend == "kernels" else (100,):
        weights = [integers(rng, format, k, *kind) for kind in kinds]
        x = host_operand(rng, (int(rng.integers(8, 100)), k), BF16)
        assert_each_column_close(x, weights, name, EXACT)


@pytest.mark.parametrize(
    "name",
    ["sm90_weights8_128x128", "sm90_weights8_16x64", "sm90_half_64x64", "sm80_weights8_32x64"],
)
def test_fp8_with_a_scale_for_each_row(backend, rng, name):
    w = host_operand(rng, (N, 400), "fp8_row")
    weights = [
        jaxgemm.ScaledArray(w.values, w.scales.astype(t), w.format) for t in (F32, BF16, F16)
    ]
    assert_each_column_close(host_operand(rng, (99, 400), BF16), weights, name, ROUNDED_TO_BF16)


@pytest.mark.parametrize("format", ["int4_1x128", "int4_row"])
@pytest.mark.parametrize("name", ["sm90_fp8_integers4_128x128", "sm90_fp8_rows_128x128"])
def test_integers_on_fp8_cores(backend, rng, format, name):
    kinds = [(BF16, None), (BF16, (-9, 9)), (F16, (-10, 10)), (F32, (-128, 128))]
    for k in (96, 1440) if backend == "kernels" else (96,):
        x = host_operand(rng, (300, k), "fp8_1x128")
        weights = [integers(rng, format, k, *kind) for kind in kinds]
        assert_each_column_close(x, weights, name, FP8_SUM)


def with_codes(w, change):
    codes = np.array(w.scales).view(np.uint8).astype(np.int32)
    return jaxgemm.ScaledArray(w.values, np.clip(change(codes), 0, 255).astype(np.uint8), w.format)


@pytest.mark.parametrize("name", MX_ON_FP8_CORES)
@pytest.mark.parametrize("apart", [7, 8, 16, 20, 60])
def test_mx_scales_that_lie_far_apart(backend, rng, name, apart):
    """The activations are zero where the weights are large, so only the small ones count."""
    k = 1440
    w, blocks = host_operand(rng, (N, k), "mxfp4"), np.arange(k // 32)
    for is_large in (blocks % 3 == 1, blocks < 4, blocks >= 40):
        dense = rng.standard_normal((300, k), np.float32) * ~is_large.repeat(32)
        far = with_codes(w, lambda codes, large=is_large: codes + apart * large)
        x = jaxgemm.quantize(dense, activations_for(name))
        assert_each_column_close(x, [far], name, FP8_SUM)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MX_ON_FP8_CORES)
def test_mx_scales_of_zero_blocks_and_nan(rng, name):
    dense = rng.standard_normal((N, 1440), np.float32) * 2.0 ** np.arange(-100, 100)[:, None]
    dense[::7, :160] = dense[3::7, 640:672] = 0
    dense[5, 3] = dense[70, 900] = np.nan
    w = jax.device_get(jaxgemm.quantize(dense.astype(np.float32), "mxfp4"))
    x = host_operand(rng, (300, 1440), activations_for(name))
    assert_each_column_close(x, [w], name, FP8_SUM)


@pytest.mark.parametrize("name", SHIFTING)
def test_shifted_weights_are_exact_at_every_distance(backend, rng, name):
    """Each result is one weight. A column's later scales all lie one distance from its first."""
    k, distances = 1056, np.arange(-24, 24).repeat(64)[:, None]
    codes = rng.integers(16, size=(len(distances), k), dtype=np.uint8).view(jnp.float4_e2m1fn)
    scales = (127 + distances * (np.arange(k // 32) % 16 >= 12)).astype(np.uint8)
    w = jaxgemm.ScaledArray(codes, scales, "mxfp4")
    x = jaxgemm.quantize(448 * np.eye(k, dtype=F32), activations_for(name))
    for form in (w, jaxgemm.prepare(w)):
        out = jaxgemm.matmul(x, form.mT, preferred_element_type=F32, kernel=name)
        np.testing.assert_array_equal(out, 448 * to_float64(w).T)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHIFTING)
def test_a_long_sum_of_positive_terms_on_fp8_cores(rng, name):
    """Left on the tensor cores for all of K, these sums would lose a fifth."""
    x, w = (rng.random((rows, 16384), np.float32) for rows in (40, N))
    x, w = jaxgemm.quantize(x, activations_for(name)), jaxgemm.quantize(w, "mxfp4")
    assert_each_column_close(x, [w], name, ROUNDED_TO_BF16)


@pytest.mark.parametrize("name", SHIFTING)
def test_shifted_weights_on_random_shapes(backend, rng, name):
    for _ in range(3 if backend == "kernels" else 1):
        m, n, k = map(int, rng.integers((20, 1, 1), (600, 600, 3000)))
        w = host_operand(rng, (n, k // 32 * 32 + 32 if m % 2 else k), "mxfp4")
        w = with_codes(
            w, lambda x: x + rng.integers(-30, 30, x.shape) * (rng.random(x.shape) < 1e-3)
        )
        x = host_operand(rng, (m, w.shape[-1]), activations_for(name))
        assert_each_column_close(x, [w], name, FP8_SUM)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("sm90_integers4_16x64", (BF16, "int4_1x32")),
        ("sm90_integers8_64x128", (BF16, "int8_1x64")),
        ("sm90_fp8_integers4_128x128", ("fp8_1x128", "int4_row")),
        ("sm90_fp8_weights4_128x128", ("fp8_row", "mxfp4")),
        ("sm90_coarse_integers4_16x64", (BF16, "int4_1x128")),
        ("sm90_coarse_integers4_16x128", (BF16, "int4_row")),
        ("sm90_fp8_row_weights4_256x128", ("fp8_row", "mxfp4")),
        ("sm90_fp8_128x128", ("fp8_row", "mxfp4")),
    ],
)
def test_prepared_weights_with_a_split_k(rng, monkeypatch, name, kinds):
    x, w = (host_operand(rng, (3, n, 2880), kind) for n, kind in zip((70, N), kinds, strict=True))
    for cluster_n, splits in itertools.product((1, 2), (1, 3)):
        force(monkeypatch, Choice(name, 1, cluster_n, splits))
        jax.clear_caches()
        out = jaxgemm.matmul(x, jaxgemm.prepare(w).mT, preferred_element_type=F32)
        assert_close(out, to_float64(x) @ to_float64(w).mT, ROUNDED_TO_BF16)


@pytest.mark.parametrize("name", [*SHIFTING, *names_in("coarse_integers4")])
def test_four_bits_in_groups(backend, rng, monkeypatch, name):
    family, sizes = FAMILIES[kernel_table()[name].family], np.int32([20, 0, 270])
    x, w = host_operand(rng, (300, 672), family.a), host_operand(rng, (3, N, 672), family.b)
    force(monkeypatch, Choice(name))
    out = jaxgemm.ragged_dot(x, jaxgemm.prepare(w).mT, sizes, preferred_element_type=F32)
    each = to_float64(x) @ to_float64(w).mT
    assert_close(out, np.vstack([each[0, :20], each[2, 20:290], np.zeros((10, N))]), family.bound)


@pytest.mark.parametrize("apart", [0, 20])
def test_widened_weights_in_groups_and_in_a_gate(backend, rng, monkeypatch, apart):
    is_large = np.arange(8) % 3 == 1
    w = with_codes(host_operand(rng, (2, 256, 256), "mxfp4"), lambda x: x + apart * is_large)
    dense = (rng.standard_normal((150, 256)) * ~is_large.repeat(32) / 32).astype(BF16)
    x, w = jaxgemm.quantize(dense, "fp8_1x128"), jaxgemm.prepare(w)
    expected = to_float64(x) @ to_float64(w).mT
    force(monkeypatch, Choice("sm90_fp8_block_128x128"))
    out = jaxgemm.ragged_dot(x, w.mT, np.int32([20, 130]), preferred_element_type=F32)
    assert_close(out, np.vstack([expected[0, :20], expected[1, 20:]]), FP8_SUM)

    force(monkeypatch, Choice("sm90_fp8_block_gated_128x256"))
    plain = jaxgemm.prepare(host_operand(rng, (256, 256), "mxfp4"))
    out = jaxgemm.mlp(dense, w[0].mT, plain.mT, plain.mT, recipe="fp8_block")
    wide = (to_float64(each) for each in (dense, w[0].mT, plain.mT, plain.mT))
    assert_rows_close(
        out, reference.mlp(*wide, dot=quantized_alike(jnp.matmul, frozen=True)), LAYER
    )
