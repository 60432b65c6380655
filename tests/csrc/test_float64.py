"""Hopper's float64 kernel, on what its copies and stores treat specially."""

import functools
import itertools

import jax
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.plan.table import kernel_table
from tests.families import force, names_in
from tests.reference import assert_close, cuda_text, same_bits

NAMES = names_in("f64_tall")
BOUND = 1e-13


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", NAMES[::2])
def test_odd_sizes_in_every_layout(rng, name):
    """No stage may leak the infinities and NaNs of one matrix into the edges of a later one."""
    _, _, _, rows, cols = kernel_table()[name]
    a, b = rng.standard_normal((151, rows + 3, 37)), rng.standard_normal((151, 37, cols + 5))
    a[::7], b[::7] = np.inf, np.nan
    is_finite = np.arange(151) % 7 > 0

    @jax.jit
    def products(lefts, rights):
        gemm = functools.partial(jaxgemm.gemm, kernel=name)
        flips = itertools.product((False, True), repeat=2)
        return [gemm(lefts[i], rights[j], transpose_a=i, transpose_b=j) for i, j in flips]

    for out in map(np.asarray, products((a, a.mT), (b, b.mT))):
        assert np.isnan(out[~is_finite]).all()
        assert_close(out[is_finite], a[is_finite] @ b[is_finite], BOUND)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("sizes", [(70, 1, 33), (1, 70, 33), (70, 34, 1), (1, 1, 34), (70, 1, 1)])
def test_sides_of_one(rng, sizes):
    m, n, k = sizes
    a, b = rng.standard_normal((300, m, k)), rng.standard_normal((300, k, n))
    assert_close(jaxgemm.matmul(a, b, kernel="sm90_f64_tall_64x8"), a @ b, BOUND)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [x for x in names_in("f64", "f64_tall") if Choice(x).makes_squares]
)
def test_a_triangle_is_mirrored(rng, monkeypatch, name):
    """The operands differ, so a tile that is computed on the wrong side shows."""
    a, b = rng.standard_normal((2, 20, 395, 70))
    c = rng.standard_normal((20, 395, 395))
    force(monkeypatch, Choice(name, band=2))
    gemm = functools.partial(jaxgemm.gemm, beta=3.0, transpose_b=True, symmetric=True)
    lowered = jax.jit(gemm).lower(a, b, c)
    assert 'mirror = "kernel"' in lowered.as_text()
    out = np.asarray(lowered.compile()(a, b, c))
    same_bits(out, out.mT)
    assert_close(np.tril(out), np.tril(a @ b.mT + 3 * c), BOUND)


@pytest.mark.hopper
def test_a_gram_matrix_takes_the_triangle_if_its_tile_can():
    def text(kernel):
        x = jax.ShapeDtypeStruct((4096, 4096), np.float64)
        return cuda_text(lambda x: jaxgemm.matmul(x, x.T, kernel=kernel), x)

    assert 'mirror = "kernel"' in text(None)
    assert 'mirror = "pass"' in text("sm90_f64_tall_128x96")
