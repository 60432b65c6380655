"""complex64 as a real product on the f16 tensor cores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda.plan.problem import Choice
from tests.csrc.test_split_float32 import (
    BOUNDS,
    KERNELS,
    PRECISIONS,
    drawn_operands,
    normal,
    on_each_route,
)
from tests.families import force
from tests.reference import same_bits

FORMS = {"": lambda x: x, "T": lambda x: x.mT, "C": jnp.conj, "H": lambda x: x.conj().mT}

on_both_routes = pytest.mark.parametrize("kernel", [x for x in KERNELS if x.startswith("sm90")])


def draw(rng, *shape):
    return normal(rng, *shape) + 1j * normal(rng, *shape)


def stored(form, x):
    """The array that has `x` as that form."""
    x = x.swapaxes(-1, -2) if form in ("T", "H") else x
    return np.ascontiguousarray(x.conj() if form in ("C", "H") else x)


@functools.cache
def matmul(kernel, forms=("", "")):
    @jax.jit
    def product(*xs):
        a, b = (FORMS[form](x) for form, x in zip(forms, xs, strict=True))
        return jaxgemm.matmul(a, b, precision=PRECISIONS[kernel], kernel=kernel)

    return lambda *xs: product(*map(stored, forms, xs))


def assert_within_bound(out, a, b, kernel):
    a, b = np.complex128(a), np.complex128(b)
    error, size = np.abs(np.complex128(out) - a @ b), np.abs(a) @ np.abs(b)
    assert out.dtype == np.complex64
    assert (error / np.maximum(size, 2.0**-105)).max() <= BOUNDS[PRECISIONS[kernel]]


def with_wild_row(a, b):
    """The repair must compute that row, from the stored real form of both operands."""
    a[..., 0, -1], b[..., -1, :] = 2.0**70, 0
    return a, b


@on_both_routes
@pytest.mark.parametrize("forms", [("", ""), ("T", "C"), ("C", "H"), ("H", "T")])
def test_every_layout_and_conjugate(backend, rng, forms, kernel):
    a, b = with_wild_row(draw(rng, 2, 67, 77), draw(rng, 2, 77, 131))
    assert_within_bound(matmul(kernel, forms)(a, b), a, b, kernel)


@on_both_routes
@pytest.mark.parametrize("forms", [("", ""), ("H", "H")])
@pytest.mark.parametrize("real", "ab")
def test_a_real_operand(backend, rng, kernel, forms, real):
    a, b = with_wild_row(draw(rng, 70, 45), draw(rng, 45, 33))
    a, b = (a.real, b) if real == "a" else (a, b.real)
    assert_within_bound(matmul(kernel, forms)(a, b), a, b, kernel)


@pytest.mark.gpu
@on_both_routes
@pytest.mark.parametrize("sizes", [(1, 9, 300), (9, 1, 300), (9, 7, 1), (40, 24, 20001)])
def test_extreme_sizes(rng, kernel, sizes):
    m, n, k = sizes
    a, b = with_wild_row(draw(rng, m, k), draw(rng, k, n))
    assert_within_bound(matmul(kernel, ("H", ""))(a, b), a, b, kernel)


@pytest.mark.gpu
@on_both_routes
def test_every_element_keeps_its_bound_over_exponent_ranges(request, rng, kernel):
    for _ in range(request.config.getoption("--cases") // 2):
        real, imaginary = (list(drawn_operands(rng)) for _ in range(2))
        turn = np.exp(2j * np.pi * rng.random()) if rng.random() < 0.5 else 1j
        a, b = (np.complex64(x + turn * y) for x, y in zip(real, imaginary, strict=True))
        assert_within_bound(matmul(kernel)(a, b), a, b, kernel)


@pytest.mark.gpu
@on_both_routes
@pytest.mark.parametrize("is_real", [False, True])
def test_an_infinite_term_gives_nan_as_in_jax(rng, kernel, is_real):
    a, b = draw(rng, 70, 90), draw(rng, 90, 80)
    a[3, 7], a[4, 8], a[5, 0], a[9] = np.inf, complex(1, -np.inf), np.nan, 0
    b[20, 60], b[21, 61], b[22, 62] = -np.inf, complex(0, np.inf), complex(1, np.nan)
    a = a.real if is_real else a
    out, expected = (
        np.asarray(matmul(kernel)(a, b)),
        np.asarray(jnp.matmul(a, b, precision="highest")),
    )
    assert np.isnan(expected[3]).all() and np.isnan(expected[:, 61]).all()
    np.testing.assert_allclose(out, expected, atol=200 * BOUNDS[PRECISIONS[kernel]], equal_nan=True)


@pytest.mark.gpu
@on_both_routes
def test_one_batch_element_never_changes_another(rng, kernel):
    tame, b = draw(rng, 3, 40, 100), draw(rng, 100, 40)
    wild = tame.copy()
    wild[1, 0, 0], wild[1, 1, 1] = np.inf, 2.0**70 * 1j
    same_bits(*(np.asarray(matmul(kernel)(a, b))[::2].view(np.float32) for a in (tame, wild)))


@on_each_route
def test_groups_of_rows(backend, monkeypatch, rng, kernel):
    force(monkeypatch, Choice(kernel))
    a, b = with_wild_row(draw(rng, 200, 35), draw(rng, 4, 35, 37))
    sizes = np.array([131, 0, 5, 50])
    ragged_dot = functools.partial(
        jaxgemm.ragged_dot, group_sizes=sizes, precision=PRECISIONS[kernel]
    )
    out = jax.jit(lambda a, b: ragged_dot(a.conj(), b.conj().mT))(stored("C", a), stored("H", b))
    for group in 0, 2, 3:
        rows = slice(sizes[:group].sum(), sizes[: group + 1].sum())
        assert_within_bound(out[rows], a[rows], b[group], kernel)
    assert not out[sizes.sum() :].any()
