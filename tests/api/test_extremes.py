"""The largest finite numbers stay finite, and infinite ones stay infinite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda.plan.table import kernel_table
from tests.families import FAMILIES, host_operand, one_kernel_of_each_family, precision_for
from tests.reference import BF16, F16, F32, FORMATS, relative_error, same_bits, to_float64

pytestmark = pytest.mark.optimized

RULES = [
    *((format, None) for format in FORMATS),
    ("mxfp8", "down"),
    ("fp8_1x128", "up"),
    ("fp8_128x128", "up"),
]


def masked(dtype):
    """Each row has a magnitude from the top of the range, with both signs."""
    x = np.ones((32, 160))
    x[:, 3] = float(jnp.finfo(dtype).max) * np.linspace(1, 0.75, 32)
    x[:, 130:] = -x[:, 3:4]
    return x.astype(dtype)


@pytest.mark.parametrize(("format", "rounding"), RULES)
def test_quantizing_keeps_finite_numbers_finite(backend, format, rounding):
    @jax.jit
    def round_trip(x):
        q = jaxgemm.quantize(x, format, scale_rounding=rounding)
        transposed = jaxgemm.quantize(x.T, format, axis=0, scale_rounding=rounding).mT
        return [jaxgemm.dequantize(y, t) for y in (q, transposed) for t in (x.dtype, BF16)]

    error = 0.25 if "fp4" in format else 0.125 if "e5m2" in format or rounding == "down" else 0.0625
    for x in map(masked, (BF16, F16, F32)):
        outs, large = round_trip(x), np.abs(to_float64(x)) > 1
        for out in outs:
            np.testing.assert_allclose(to_float64(out)[large], to_float64(x)[large], error + 0.004)
        if backend == "kernels":
            jax.tree.map(same_bits, outs, round_trip(jax.device_put(x, jax.devices("cpu")[0])))


def test_float64_beyond_float32_saturates():
    with jax.enable_x64(True):
        x = np.array([[np.finfo(np.float64).min], [1e39], [np.inf]])
        out = np.asarray(jaxgemm.dequantize(jaxgemm.quantize(x, "mxfp8")))[:, 0]
    np.testing.assert_array_equal(out, [-1.875 * 2.0**127, 1.875 * 2.0**127, np.nan])


@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_mask_times_zero_is_zero(backend, format):
    mask, zeros = jaxgemm.quantize(masked(F32), format), np.zeros((160, 48), BF16)
    for other in (zeros, zeros.astype(F32), jaxgemm.quantize(zeros, format, axis=0)):
        assert not np.asarray(jaxgemm.matmul(mask, other)).any()


@pytest.mark.parametrize("recipe", ["fp8_block", "mxfp8"])
def test_training_on_a_mask(backend, recipe):
    dot, dimensions = jaxgemm.quantized_dot_general(recipe), (((1,), (0,)), ((), ()))
    out, pull_back = jax.vjp(
        lambda *xs: dot(*xs, dimensions), masked(BF16), np.zeros((160, 16), BF16)
    )
    assert not any(to_float64(x).any() for x in (out, *pull_back(jnp.zeros_like(out))))


FLOAT32 = [
    name
    for name in one_kernel_of_each_family()
    if FAMILIES[kernel_table()[name].family].a == F32
    or kernel_table()[name].family in ("vector", "light", "small", "tiny")
]


@pytest.mark.gpu
@pytest.mark.parametrize("name", FLOAT32)
def test_float32_at_the_top_of_its_range(rng, name):
    precision = FAMILIES[kernel_table()[name].family].precision
    product = jax.jit(lambda a, b: jaxgemm.matmul(a, b, kernel=name, precision=precision))
    a, b = np.zeros((2, 64, 64), F32)
    a[:, 5], b[7] = np.finfo(F32).min, np.finfo(F32).max
    assert not np.asarray(product(a, b)).any()
    if precision is None:
        infinite, ones = np.full((64, 64), np.inf, F32), np.ones((64, 64), F32)
        assert np.isposinf([product(infinite, ones), product(ones, infinite)]).all()

    # Cutting the operands, and not rounding them, would make every sum too small.
    a, b = rng.uniform(size=(2, 64, 64)).astype(F32)
    assert relative_error(product(a, b), to_float64(a) @ to_float64(b)) < 1e-4
    a, b = rng.standard_normal((2, 64, 64), F32)
    assert relative_error(product(a, b), to_float64(a) @ to_float64(b)) < 3.3e-4


@pytest.mark.gpu
@pytest.mark.parametrize("name", one_kernel_of_each_family())
def test_activations_at_the_ends_of_the_range(rng, name):
    family = FAMILIES[kernel_table()[name].family]
    a, b = host_operand(rng, (8, 128), family.a), host_operand(rng, (4, 128), family.b)
    bias = np.array([np.inf, 2.0**127, -(2.0**127), np.nan], F32)

    def products(a, b, bias):
        options = {"bias": bias, "kernel": name, "precision": family.precision}
        return [
            jaxgemm.gemm(a, b.mT, activation=activation, preferred_element_type=dtype, **options)
            for activation in ("relu", "gelu", "silu")
            for dtype in (BF16, family.sums)
        ]

    with precision_for(family):
        for out in jax.jit(products)(a, b, bias):
            np.testing.assert_array_equal(to_float64(out)[0], [np.inf, 2.0**127, 0, np.nan])
