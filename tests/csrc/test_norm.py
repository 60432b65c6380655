"""The norm's kernel, and the handler that launches it among products."""

import jax
import numpy as np
import pytest

from jaxgemm._cuda import library, lower
from jaxgemm._cuda.plan.chains import fits_norm_kernel
from jaxgemm._program.norm import Norm
from jaxgemm._program.series import Earlier, Series
from tests import handlers
from tests.handlers import buffer
from tests.reference import BF16, F16, F32, normal, to_float64

EPSILON = 1e-5


def check(rng, shape, dtype, terms, terms_dtype, centers):
    """The mean is far from zero, where a variance from a single pass would lose its digits."""
    x = (normal(rng, shape, F32) + (300 if dtype == F32 else 3)).astype(dtype)
    gain, bias = (normal(rng, shape[-1:], terms_dtype) if x in terms else None for x in "gb")
    norm = Norm(x, gain, bias, EPSILON, centers)
    (out,) = jax.jit(lower.on_gpu())(Series((norm,), Earlier.results(0, norm.outputs)))
    y = to_float64(x) - centers * to_float64(x).mean(-1, keepdims=True)
    y /= np.sqrt((y * y).mean(-1, keepdims=True) + EPSILON)
    y = y * (1 if gain is None else to_float64(gain)) + (0 if bias is None else to_float64(bias))
    # One rounding to bf16, and float32's error in the mean.
    np.testing.assert_allclose(to_float64(out), y, rtol=2**-8, atol=5e-4)


CASES = [
    ((1, 8), BF16, "", BF16, False),
    ((1, 4096), BF16, "g", BF16, False),
    ((2, 2056), F32, "gb", BF16, True),
    ((7, 520), BF16, "b", F32, True),
    ((14, 8200), F32, "gb", F32, True),
    ((4, 4, 16384), BF16, "g", F32, False),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_float64(backend, rng, case):
    if backend != "portable":
        check(rng, *case)


@pytest.mark.library
@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({}, {}, handlers.ACCEPTED),
        ({"0_x": buffer((1, 1, 2, 64), F16)}, {}, "a norm takes one matrix"),
        ({"0_x": buffer((1, 1, 3, 64), BF16)}, {}, "a norm takes one matrix"),
        ({"0_x": buffer((1, 1, 2, 64), BF16, "ijcr")}, {}, "a norm takes one matrix"),
        ({"0_gain": buffer((1, 1, 1, 56), BF16)}, {}, "must each be a row of 64"),
        ({"0_bias": buffer((1, 1, 1, 64), F32)}, {}, "both in bf16 or both in f32"),
        ({}, {"1_x_from": "2_out"}, "lacks the buffer 'x'"),
        ({}, {"links": 1}, "no use for the buffer '1_out'"),
    ],
)
def test_the_handler_checks_each_link(changes, attributes, message):
    rows = buffer((1, 1, 2, 64), BF16)
    arguments = {"0_x": rows, "0_gain": buffer((1, 1, 1, 64), BF16)} | changes
    attributes = {"links": 2, "0_centers": 0, "1_centers": 1, "1_x_from": "0_out"} | attributes
    results = {"0_out": rows, "1_out": rows}
    assert message in handlers.verdict(library.CHAIN, arguments, results, attributes)


@pytest.mark.library
def test_the_planner_and_the_handler_refuse_the_same_rows():
    rows = buffer((1, 1, 2, 12), BF16)
    assert not fits_norm_kernel(Norm(rows.array, None, None, EPSILON, False))
    parts = {"0_x": rows}, {"0_out": rows}, {"links": 1, "0_centers": 0}
    assert "a multiple of 8 long" in handlers.verdict(library.CHAIN, *parts)
