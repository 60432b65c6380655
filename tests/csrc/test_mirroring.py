"""The kernels that compute one triangle, and the pass that mirrors another kernel's result."""

import functools

import jax
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda.families import all_families, family_of
from jaxgemm._cuda.plan import mirroring
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import all_kernels
from tests.families import FAMILIES, PORTABLE, force, host_operand
from tests.reference import BF16, F16, F32, assert_close, cuda_text, same_bits, to_float64

MIRRORING = [
    name
    for name, kernel in all_kernels().items()
    if kernel.family.endswith("_mirroring") and kernel.family.removesuffix("_mirroring") in FAMILIES
]


def schedules(name):
    choices = Choice(name), Choice(name, 2, band=2), Choice(name, 1, 2), Choice(name, 2, 2, 2)
    return [x for x in choices if family_of(name).takes(Problem(1, 1, 1, 1024, 1, 1, 4), x)]


def check(rng, choice, shape, dtype, result, terms=(), transposed=False):
    """The operands differ, so a tile that is computed on the wrong side shows."""
    a, b = (host_operand(rng, shape, dtype) for _ in range(2))
    arrays = {name: host_operand(rng, (*shape[:-1], shape[-2]), result) for name in terms}
    expected = to_float64(a) @ to_float64(b).swapaxes(-1, -2) + sum(
        map(to_float64, arrays.values())
    )
    options = {"transpose_a": transposed, "transpose_b": not transposed, "symmetric": True}
    options["precision"] = base_family(choice.kernel).precision
    gemm = functools.partial(jaxgemm.gemm, preferred_element_type=result, **options)
    with pytest.MonkeyPatch.context() as patch:
        force(patch, choice)
        operands = (x.swapaxes(-1, -2) if transposed else x for x in (a, b))
        out = np.asarray(jax.jit(gemm)(*operands, **arrays))
    same_bits(out, out.swapaxes(-1, -2))
    assert_close(np.tril(out), np.tril(expected), 1e-3 if dtype == F32 else 1e-4)


def base_family(name):
    return FAMILIES[all_kernels()[name].family.removesuffix("_mirroring")]


def dtypes_of(name):
    return (F32, F32) if base_family(name).a == F32 else (BF16, F16)


@pytest.mark.gpu
@pytest.mark.parametrize("choice", [x for name in MIRRORING for x in schedules(name)], ids=str)
def test_each_kernel_and_schedule(rng, choice):
    first, second = dtypes_of(choice.kernel)
    terms = ("c", "bias") if choice.cluster_n > 1 else ("c",)
    # The first has more tiles than there are blocks, and the second has unaligned rows.
    check(rng, choice, (24, 456, 72), second, second, terms, choice.cluster_m > 1)
    check(rng, choice, (2, 517, 200), first, F32 if choice.cluster_n > 1 else first, ("c",))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1500, 2, 8), (70, 5, 8), (3, 33, 16), (2, 333, 64)])
@pytest.mark.parametrize("result", [BF16, F32])
def test_the_pass_mirrors_any_size(rng, monkeypatch, shape, result):
    monkeypatch.setattr(family_of("sm80_half_64x64"), "mirrors", False)
    check(rng, Choice("sm80_half_64x64"), shape, BF16, result, ("c",))


_DTYPES = {
    Arithmetic.HALF: (BF16, None),
    Arithmetic.TF32: (F32, None),
    Arithmetic.FLOAT32: (F32, "highest"),
    Arithmetic.FLOAT64: (np.float64, None),
}
_COMMUTING = [
    (kernel.name, *_DTYPES[arithmetic])
    for family in all_families()
    for kernel in {family.kernels[0], family.kernels[-1]}
    for arithmetic in family.commutes_in
]


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("name", "dtype", "precision"), sorted(_COMMUTING, key=str))
def test_some_kernels_need_no_mirroring_for_a_gram_matrix(rng, name, dtype, precision):
    """The result is wide, so that no rounding hides a difference."""
    wide = dtype if dtype == np.float64 else F32
    gemm = functools.partial(jaxgemm.gemm, precision=precision, preferred_element_type=wide)

    def grams(*arrays):
        both = {"transpose_a": True}, {"transpose_b": True}
        return [gemm(x, x, alpha=0.3, kernel=name, **side) for x in arrays for side in both]

    with jax.enable_x64(dtype == np.float64):
        arrays = [host_operand(rng, shape, dtype) for shape in ((2, 300, 104), (500, 7, 30))]
        assert "mirror" not in cuda_text(grams, *arrays)
        for out in map(np.asarray, jax.jit(grams)(*arrays)):
            same_bits(out, out.swapaxes(-1, -2))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [x for x in PORTABLE if family_of(x).mirrors and "f64" not in x])
def test_each_portable_kernel(rng, monkeypatch, name):
    monkeypatch.setattr(mirroring, "streaming_time", lambda *_: 1e3)  # The pass must not win.
    dtype = base_family(name).a
    check(rng, Choice(name, band=2), (2, 333, 72), dtype, dtype, ("c",), transposed=True)


def test_a_sum_in_place_stays_symmetric(backend, rng):
    """Such a `c` shares the result's memory, and only its lower triangle counts."""
    x, total = host_operand(rng, (1280, 256), BF16), host_operand(rng, (1280, 1280), F32)
    expected = to_float64(x) @ to_float64(x).T + total
    add = jax.jit(lambda c, x: jaxgemm.gemm(x, x.T, c, symmetric=True), donate_argnums=0)
    out = np.asarray(add(jax.device_put(total), x))
    same_bits(out, out.T)
    assert_close(np.tril(out), np.tril(expected))


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_the_price_chooses_the_triangle(dtype):
    def text(*shape):
        return cuda_text(lambda x: jaxgemm.matmul(x, x.mT), jax.ShapeDtypeStruct(shape, dtype))

    assert 'mirror = "kernel"' in text(16, 2048, 2048)
    assert 'mirror = "kernel"' not in text(4096, 24, 32)
