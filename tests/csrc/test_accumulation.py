"""`gemm` adds to a float32 `c` where it lies, when nothing else needs that `c`."""

import functools
import re

import jax
import numpy as np
import pytest
from jax import lax

import jaxgemm
from jaxgemm._cuda.plan.table import kernel_table
from tests.families import FAMILIES, host_operand, names_in, one_kernel_of_each_family
from tests.gpu_compiler import compiled_for_gpu, needs_plugin
from tests.reference import BF16, F32, assert_close, to_float64

NAMES = {*one_kernel_of_each_family(), *names_in("pingpong"), "sm90_half_128x176"}
X, SUM = jax.ShapeDtypeStruct((1024, 2048), BF16), jax.ShapeDtypeStruct((2048, 2048), F32)


def add(c, x):
    return jaxgemm.gemm(x, x, c, transpose_a=True)


def in_a_scan(c, xs):
    return lax.scan(lambda c, x: (add(c, x), None), c, xs)[0]


@pytest.mark.parametrize(
    ("function", "donated", "in_place"),
    [
        (add, 0, True),
        (add, (), False),
        (lambda c, x: add(2 * c, x), (), True),
        (lambda c, x: in_a_scan(c, x[None]), (), True),
        (lambda c, x: (c.sum(), add(c, x)), 0, False),
        (lambda c, x: add(c.T, x), 0, False),
        (lambda c, x: add(c.astype(BF16), x), 0, False),
    ],
)
def test_only_a_spare_float32_c_is_overwritten(function, donated, in_place):
    traced = jax.jit(function, donate_argnums=donated).trace(SUM, X)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("output_operand_alias" in text) == in_place


@pytest.mark.library
@needs_plugin
def test_a_scan_never_copies_its_sum():
    compiled = compiled_for_gpu(in_a_scan, SUM, X.update(shape=(4, *X.shape)), donate_argnums=0)
    assert not re.search(r"f32\[[\d,]*2048,2048\]\S* (copy\(|fusion.*kLoop)", compiled.as_text())


def test_a_c_that_is_read_later_keeps_its_values(backend, rng):
    c, x = host_operand(rng, (136, 136), F32), host_operand(rng, (3, 72, 136), BF16)
    total, kept = jax.jit(lambda c, xs: (in_a_scan(doubled := 2 * c, xs), doubled))(c, x)
    assert_close(total, 2 * c + (to_float64(x).mT @ to_float64(x)).sum(0))
    np.testing.assert_array_equal(kept, 2 * c)


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(x for x in NAMES if "f64" not in x))
@pytest.mark.parametrize("sizes", [(1, 70, 203, 1040), (1, 70, 200, 1040), (9, 520, 712, 144)])
def test_every_family_adds_in_place(rng, name, sizes):
    family, (batch, m, n, k) = FAMILIES[kernel_table()[name].family], sizes
    a, b = host_operand(rng, (batch, m, k), family.a), host_operand(rng, (batch, n, k), family.b)
    c = 20 * host_operand(rng, (batch, m, n), F32)
    gemm = functools.partial(jaxgemm.gemm, kernel=name, precision=family.precision)

    @functools.partial(jax.jit, donate_argnums=0)
    def three_times(c, a, b):
        c = gemm(a, b.mT, gemm(a, b.mT, c), alpha=0.5)
        return gemm(a, b.mT, c, beta=-2.0)

    expected = -2 * (c + to_float64(a) @ to_float64(b.mT))
    assert_close(three_times(jax.device_put(c), a, b), expected, 2 * family.bound)
