"""quantize and dequantize, against other libraries' results and against each other's lowering."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests.reference import (
    BF16,
    BLOCKS,
    EACH_KIND_OF_FORMAT,
    F16,
    F32,
    FORMATS,
    normal,
    relative_error,
    same_bits,
    to_float64,
)

pytestmark = pytest.mark.optimized

VECTORS = dict(np.load(Path(__file__).parents[1] / "vectors" / "vectors.npz"))
MX = {"e4m3": "mxfp8", "e5m2": "mxfp8_e5m2", "e2m1": "mxfp4"}
CASES = [
    *(
        (f"mx.{inputs}", f"{element}.{rule}", format, rounding)
        for inputs in ("main", "edge")
        for element, format in MX.items()
        for rule, rounding in (("floor", "down"), ("rceil", "up"))
    ),
    ("nvfp4.main", "two_level", "nvfp4", None),
    ("nvfp4.ties", "two_level", "nvfp4", None),
    ("nvfp4.edge", "modelopt", "nvfp4", None),
    *(
        (f"fp8.{block}", rule, f"fp8_{block}", rounding)
        for block in ("1x128", "128x128")
        for rule, rounding in (("f32", None), ("ue8m0", "up"))
    ),
]


@pytest.mark.parametrize(("inputs", "variant", "format", "rounding"), CASES)
@pytest.mark.parametrize("axis", [-1, -2])
def test_reference_vectors(backend, inputs, variant, format, rounding, axis):
    def orient(x):
        return x if axis == -1 else x.mT

    def expected(field):
        return VECTORS[f"{inputs}.{variant}.{field}"]

    q = jaxgemm.quantize(orient(VECTORS[f"{inputs}.x"]), format, axis=axis, scale_rounding=rounding)
    np.testing.assert_array_equal(np.asarray(q.values).view(np.uint8), expected("codes"))
    scales = expected("scales")
    np.testing.assert_array_equal(np.asarray(q.scales).view(scales.dtype), scales)
    decoded = orient(np.asarray(jaxgemm.dequantize(q)))
    if format == "nvfp4":
        same_bits(q.tensor_scale, expected("tensor_scale"))
        np.testing.assert_allclose(decoded, expected("dequant"), rtol=3e-7)
    else:
        same_bits(decoded, expected("dequant"))


@pytest.mark.parametrize("element", MX)
def test_every_code_with_every_scale(backend, element):
    table = VECTORS[f"decode.{element}"]
    dtype = jaxgemm.quantize(np.zeros(1, np.float32), MX[element]).values.dtype
    codes = np.tile(np.resize(np.arange(len(table), dtype=np.uint8), 256), (256, 1))
    scales = np.arange(256, dtype=np.uint8)[:, None].repeat(8, axis=1)
    q = jaxgemm.ScaledArray(codes.view(dtype), scales, MX[element])
    with np.errstate(over="ignore"):
        expected = to_float64(table[codes]) * to_float64(VECTORS["decode.e8m0"])[:, None]
        same_bits(jaxgemm.dequantize(q), expected.astype(np.float32))


def hard_input(rng, shape, dtype):
    """Rows of every magnitude, with zeros, subnormals, NaN and Inf."""
    info = jnp.finfo(dtype)
    powers = rng.uniform(info.minexp - 8, info.maxexp - 4, (*shape[:-1], 1))
    x = rng.standard_normal(shape) * 2**powers
    x[0] = rng.standard_normal(shape[1:])
    x[1] *= 2.0 ** (info.minexp - info.maxexp + 12)
    x[..., 3, :] = -0.0
    x[..., 5, 7], x[..., 9, 1] = np.nan, -np.inf
    return x.astype(dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 264, 400), -1), ((3, 400, 264), -2), ((3, 77, 45), -2)]
)
def test_kernels_match_the_cpu_bit_for_bit(rng, format, dtype, shape, axis):
    @jax.jit
    def round_trip(x):
        q = jaxgemm.quantize(x, format, axis=axis)
        return q, jaxgemm.dequantize(q), jaxgemm.dequantize(q[0], dtype)

    x = hard_input(rng, shape, dtype)
    jax.tree.map(same_bits, round_trip(x), round_trip(jax.device_put(x, jax.devices("cpu")[0])))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("shape", [(3, 528), (150, 1008), (150, 1040), (5, 20000), (140, 50000)])
def test_rows_of_any_length_are_quantized_as_on_a_cpu(rng, shape, dtype):
    x = rng.standard_normal(shape).astype(dtype)
    x[1, -1] = 100
    quantize = jax.jit(lambda x: jaxgemm.quantize(x, "fp8_row"))
    jax.tree.map(same_bits, quantize(x), quantize(jax.device_put(x, jax.devices("cpu")[0])))


@pytest.mark.parametrize("format", EACH_KIND_OF_FORMAT)
@pytest.mark.parametrize("shape", [(1,), (101,), (1, 7), (3, 1, 48), (2, 3, 130, 259)])
def test_round_trip(backend, rng, format, shape):
    x = normal(rng, shape)
    q = jaxgemm.quantize(x, format)
    assert (q.shape, q.values.shape, q.format) == (shape, shape, format)
    noise = 0.2 if "fp4" in format or "int4" in format else 0.125 if "e5m2" in format else 0.05
    assert relative_error(q, to_float64(x)) < noise
    for dtype in (F32, BF16, F16):
        decoded = jaxgemm.dequantize(q, dtype)
        assert decoded.dtype == dtype
        np.testing.assert_allclose(to_float64(decoded), to_float64(q), jnp.finfo(dtype).eps, 1e-7)
    if len(shape) > 1:
        jax.tree.map(same_bits, jaxgemm.quantize(x.mT, format, axis=-2), q.mT)
        same_bits(jaxgemm.dequantize(q.mT), jaxgemm.dequantize(q).mT)


@pytest.mark.parametrize("format", EACH_KIND_OF_FORMAT)
def test_zeros_and_empty_arrays(backend, format):
    for shape in ((4, 160), (0, 32), (3, 0)):
        zeros = np.zeros(shape, np.float32)
        same_bits(jaxgemm.dequantize(jaxgemm.quantize(zeros, format)), zeros)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_poison_stays_in_its_block(backend, rng, format, poison):
    x = rng.standard_normal((256, 256), np.float32)
    x[130, 140] = poison
    rows, cols = BLOCKS[format]
    expected = np.zeros(x.shape, bool)
    expected[130 // rows * rows :][:rows, 128 : 128 + cols] = True
    decoded = np.asarray(jaxgemm.dequantize(jaxgemm.quantize(x, format)))
    np.testing.assert_array_equal(np.isnan(decoded), expected)
    assert relative_error(decoded[~expected], x[~expected]) < 0.2


def test_values_saturate(backend):
    q = jaxgemm.quantize(np.full(32, -510, np.float32), "mxfp8", scale_rounding="down")
    np.testing.assert_array_equal(jaxgemm.dequantize(q), -448)


X = np.ones((2, 4, 32), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxgemm.quantize(X, "fp4"), ValueError, "'fp4'.*'mxfp4'"),
        (lambda: jaxgemm.quantize(X, "mxfp8", axis=0), ValueError, r"axis=0.*\(2, 4, 32\)"),
        (lambda: jaxgemm.quantize(1.0, "mxfp8"), ValueError, "last two axes"),
        (lambda: jaxgemm.quantize(X, "nvfp4", scale_rounding="up"), ValueError, "'nearest'"),
        (lambda: jaxgemm.quantize(X.astype(np.int32), "mxfp8"), TypeError, "int32"),
        (lambda: jaxgemm.quantize(jaxgemm.quantize(X, "mxfp8"), "mxfp4"), TypeError, "already"),
        (lambda: jaxgemm.dequantize(X), TypeError, "ndarray"),
        (lambda: jaxgemm.dequantize(jaxgemm.quantize(X, "mxfp8"), np.int8), TypeError, "int8"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("shape", ["128x4", "256x8", "200x6", "1x1", "130x4"])
@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.float8_e8m0fnu])
def test_swizzle(shape, dtype):
    plain, swizzled = (np.stack([VECTORS[f"swizzle.{shape}.{x}"]] * 2) for x in ("in", "out"))
    ours = jaxgemm.swizzle_scales(plain.view(dtype))
    np.testing.assert_array_equal(np.asarray(ours).view(np.uint8), swizzled)
    for given in (plain.shape, plain.shape[1:]):
        np.testing.assert_array_equal(
            np.asarray(jaxgemm.unswizzle_scales(ours, given)).view(np.uint8), plain
        )
    with pytest.raises(ValueError, match="swizzle to"):
        jaxgemm.unswizzle_scales(ours, (999, 4))
