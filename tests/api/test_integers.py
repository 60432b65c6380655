"""The rules of the integer formats and of "fp8_row", against float64, and their products."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._portable.float_bits import corrected
from tests.api.test_extremes import masked
from tests.api.test_quantize import hard_input
from tests.gpu_compiler import compiled_for_gpu, needs_plugin
from tests.reference import (
    BF16,
    BLOCKS,
    F16,
    F32,
    FP8_SUM,
    INTEGER_FORMATS,
    assert_close,
    bound_for,
    cuda_text,
    custom_calls,
    operand,
    same_bits,
    to_float64,
)

RULES = [("fp8_row", False), ("int4_1x32", True), ("int4_row", False), ("int8_1x128", False)]
each_rule = pytest.mark.parametrize(("format", "zero_points"), [*RULES, ("int8_row", True)])


def rounded_up(x, dtype):
    nearest = x.astype(np.float32).astype(dtype)
    return np.where(to_float64(nearest) < x, np.nextafter(nearest, dtype(np.inf)), nearest)


def reference(x, format, zero_points):
    """The codes, the scales and the zero points of a float32 matrix of whole blocks."""
    most, cols = 2 ** (int(format[3]) - 1) - 1, BLOCKS[format][1]
    blocks = x.reshape(len(x), -1, cols or x.shape[1])
    low, high = np.minimum(blocks.min(-1), 0), np.maximum(blocks.max(-1), 0)
    span = high - low if zero_points else 2 * np.maximum(high, -low)
    scales = rounded_up(to_float64(span) / (2 * most + 1), BF16.dtype.type if cols else np.float32)
    wide = scales.astype(np.float32)
    zeros = (-most - 1 - np.round(low / wide)) * zero_points
    codes = np.clip(np.round(blocks / wide[..., None]) + zeros[..., None], -most - 1, most)
    return codes.reshape(x.shape), scales, zeros.astype(np.int8) if zero_points else None


@pytest.mark.optimized
@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize("zero_points", [False, True])
def test_the_integer_rule(backend, rng, format, zero_points):
    x = rng.standard_normal((64, 256)) + rng.integers(-4, 5, (64, 1))
    x = (x * 2.0 ** rng.integers(-60, 60, (64, 1))).astype(np.float32)
    q = jaxgemm.quantize(x, format, zero_points=zero_points)
    codes, scales, zeros = reference(x, format, zero_points)
    np.testing.assert_array_equal(to_float64(q.values), codes)
    jax.tree.map(same_bits, (q.scales, q.zero_points), (scales, zeros))
    same_bits(jaxgemm.dequantize(q), to_float64(q).astype(np.float32))
    steps = to_float64(scales).repeat(256 // scales.shape[1], 1)
    assert (np.abs(to_float64(q) - x) <= 0.5001 * steps).all()


@pytest.mark.optimized
def test_the_rule_of_fp8_row_has_no_floor(rng):
    x = (rng.standard_normal((64, 200)) * 2.0 ** rng.integers(-100, 100, (64, 1))).astype(F32)
    q = jaxgemm.quantize(x, "fp8_row")
    scales = np.abs(x).max(1, keepdims=True) / np.float32(448)
    same_bits(q.scales, scales)
    same_bits(q.values, (x / scales).astype(jnp.float8_e4m3fn))


@pytest.mark.parametrize("round_up", [False, True])
def test_division_is_exact_from_a_gpus_rough_quotient(rng, round_up):
    x, y = (rng.uniform(1, 2, (2, 50_000)) * 2.0 ** rng.integers(-50, 50, (2, 50_000))).astype(F32)
    x[:5000] = np.nextafter(y[:5000], y[:5000] * rng.choice(np.float32([0, 1, 2]), 5000))
    error = rng.integers(-2, 3, x.shape, np.int32)
    rough = ((x / y).view(np.int32) + error).view(np.float32)
    expected = rounded_up(to_float64(x) / y, np.float32) if round_up else x / y
    same_bits(corrected(rough, x, y, round_up), expected)


@pytest.mark.optimized
@each_rule
def test_edges(rng, format, zero_points):
    @jax.jit
    def round_trip(x):
        q = jaxgemm.quantize(x, format, zero_points=zero_points)
        return jaxgemm.dequantize(q, x.dtype), jaxgemm.dequantize(q, BF16)

    for x in map(masked, (BF16, F16, F32)):
        large = np.abs(to_float64(x)) > 1
        for out in round_trip(x):
            np.testing.assert_allclose(to_float64(out)[large], to_float64(x)[large], 0.2)

    x = rng.standard_normal(x.shape, np.float32)
    x[0], x[1, 5], x[2, 6], x[3] = 0, np.nan, -np.inf, 1e-40
    out = np.asarray(round_trip(x)[0])
    spoiled = np.zeros(x.shape, bool)
    spoiled[1:3, : BLOCKS[format][1]] = True
    np.testing.assert_array_equal(np.isnan(out), spoiled)
    assert not out[[0, 3]].any()


@pytest.mark.gpu
@each_rule
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_the_gpu_gives_the_cpus_bits(rng, format, zero_points, dtype):
    @jax.jit
    def round_trip(x):
        q = jaxgemm.quantize(x, format, zero_points=zero_points)
        down = jaxgemm.quantize(x, format, axis=-2, zero_points=zero_points)
        return q, down, jaxgemm.dequantize(q), jaxgemm.dequantize(q[0], dtype)

    x = hard_input(rng, (3, 264, 401), dtype)
    jax.tree.map(same_bits, round_trip(x), round_trip(jax.device_put(x, jax.devices("cpu")[0])))


@pytest.mark.parametrize(
    ("kinds", "precision"),
    [
        ((BF16, "int4_1x32"), None),
        ((BF16, "int4_1x128"), "highest"),
        ((F16, "int8_row"), None),
        ((F32, "int4_row"), None),
        (("fp8_1x128", "int4_1x128"), None),
        (("int8_row", "int8_1x64"), None),
        ((BF16, "fp8_row"), None),
        (("fp8_row", "fp8_row"), None),
        (("fp8_row", "fp8_row"), "highest"),
        (("fp8_row", "fp8_128x128"), None),
        (("fp8_1x128", "fp8_row"), None),
        (("fp8_row", "fp8_1x128"), None),
        (("fp8_row", "mxfp4"), None),
    ],
    ids=str,
)
def test_products(backend, rng, kinds, precision):
    x, w = operand(rng, (40, 272), kinds[0]), jaxgemm.prepare(operand(rng, (2, 72, 272), kinds[1]))
    options = {"precision": precision, "preferred_element_type": F32}
    expected, bound = to_float64(x) @ to_float64(w).mT, bound_for(*kinds, precision)
    assert_close(jaxgemm.matmul(x, w.mT, **options), expected, bound)
    grouped = jaxgemm.ragged_dot(x, w.mT, np.int32([15, 25]), **options)
    assert_close(grouped, np.vstack([expected[0, :15], expected[1, 15:]]), bound)


def test_scaled_matmul_with_row_scales(backend, rng):
    a, b = (operand(rng, (1, rows, 1024), "fp8_row") for rows in (256, 384))
    leaves = a.values, b.values, a.scales, b.scales
    assert_close(jaxgemm.scaled_matmul(*leaves), to_float64(a) @ to_float64(b).mT, FP8_SUM)


@pytest.mark.hopper
def test_row_scales_reach_the_fp8_cores():
    values = jax.ShapeDtypeStruct((1, 4096, 4096), jnp.float8_e4m3fn)
    scales = jax.ShapeDtypeStruct((1, 4096, 1), F32)
    text = cuda_text(jaxgemm.scaled_matmul, values, values, scales, scales)
    assert custom_calls(text) == ["gemm"] and 'kernel = "sm90_fp8' in text


@pytest.mark.parametrize("format", [*INTEGER_FORMATS, "fp8_row"])
@pytest.mark.parametrize("rows", [1, 64])
def test_weights_are_decoded_in_registers(format, rows):
    def quantized(w):
        return jaxgemm.prepare(jaxgemm.quantize(w, format, zero_points=format in INTEGER_FORMATS))

    x, w = (jax.ShapeDtypeStruct((n, 4096), BF16) for n in (rows, 4096))
    text = cuda_text(lambda x, w: x @ w.mT, x, jax.eval_shape(quantized, w))
    assert custom_calls(text) == ["gemm"] and "4096x4096xbf16" not in text


@pytest.mark.parametrize("format", ["mxfp4", "int4_1x128", "int4_row"])
@pytest.mark.hopper
def test_four_bit_weights_reach_the_fp8_cores(format):
    def products(x, w):
        x, w = jaxgemm.quantize(x, "fp8_1x128"), jaxgemm.prepare(jaxgemm.quantize(w, format))
        return x @ w[0].mT, jaxgemm.ragged_dot(x, w.mT, jnp.int32([4000, 4192]))

    types = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((8192, 4096), (2, 4096, 4096)))
    assert cuda_text(products, *types).count(' kernel = "sm90_fp8_') == 2


@pytest.mark.library
@needs_plugin
@pytest.mark.parametrize(("format", "zero_points"), RULES)
@pytest.mark.parametrize("depth", [256, 77])
def test_xlas_gpu_compiler_takes_them(format, zero_points, depth):
    def program(x, w):
        q = jaxgemm.quantize(w, format, zero_points=zero_points)
        prepared = jaxgemm.prepare(q)
        return x @ prepared.mT, x @ q[1:].mT, jaxgemm.dequantize(q.mT), prepared.values

    types = (jax.ShapeDtypeStruct((rows, depth), BF16) for rows in (16, 99))
    assert "jaxgemm_gemm" in compiled_for_gpu(program, *types).as_text()


X = np.ones((2, 32), np.float32)
CODES, SCALES = X.astype(np.int8), X[:, :1]
wrap = functools.partial(jaxgemm.ScaledArray, CODES, SCALES, "int8_row")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxgemm.quantize(X, "fp8_row", zero_points=True), ValueError, "only integers"),
        (lambda: jaxgemm.quantize(X, "int4_row", zero_points=X), TypeError, "True or False"),
        (lambda: wrap(zero_points=CODES), ValueError, r"\(2, 1\), but have \(2, 32\)"),
        (lambda: wrap(zero_points=SCALES.astype(np.uint8)), TypeError, "int8.*uint8"),
        (lambda: jaxgemm.ScaledArray(CODES, SCALES, "int4_row"), TypeError, "int4 values.*int8"),
        (lambda: jaxgemm.prepare(wrap(), layout=1), ValueError, "layout of 2, not 1"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
