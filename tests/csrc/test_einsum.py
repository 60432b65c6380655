"""The einsum kernel and the permuting store, against NumPy float64."""

import functools

import jax
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda import library
from jaxgemm._cuda.einsum.tiling import Core, Einsum, Tile, Tiling
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.plan.table import all_kernels
from tests import handlers
from tests.einsums import KINDS, Case, drawn, force_tiling
from tests.families import force, host_operand
from tests.reference import BF16, F16, F32, assert_close, same_bits, to_float64

pytestmark = pytest.mark.hopper
CORES = [
    (False, 1, 1),
    (False, 4, 1),
    (False, 4, 4),
    (False, 8, 8),
    (True, 16, 8),
    (True, 32, 16),
    (True, 32, 32),
]
PERMUTING = [name for name in all_kernels() if "permuting" in name]


def run(case, *operands, **options):
    einsum = functools.partial(jaxgemm.einsum, case.subscripts, precision=case.precision, **options)
    with jax.enable_x64(case.dtype == np.float64):
        return jax.jit(einsum)(*operands)


def check(case, rng, **options):
    operands = case.operands(rng)
    assert_close(run(case, *operands, **options), case.expected(*operands), case.bound)


@pytest.fixture
def kernels(backend):
    if backend == "portable":
        pytest.skip("has no kernels")


@pytest.mark.parametrize("seed", range(20))
def test_any_tiling_of_any_einsum(kernels, backend, monkeypatch, rng, seed):
    chosen = force_tiling(monkeypatch, lambda found: found[seed * 7919 % len(found)])
    check(drawn(seed), rng)
    assert chosen


@pytest.mark.parametrize("core", CORES, ids=str)
@pytest.mark.parametrize("kind", KINDS[:2], ids=["bf16", "f32"])
def test_edges_slices_parts_and_many_tiles_for_a_block(
    kernels, backend, monkeypatch, rng, core, kind
):
    """No side of the tile fills its core, and the last tiles overlap their neighbours."""

    def choose(found):
        einsum = found[0].tile.einsum
        sides = {43: 19, 37: 11, 63: 21, 3: 3, 5: 1}
        tile = Tile(einsum, tuple(sides[size] for size in einsum.sizes))
        return Tiling(tile, Core(*core), slices=2, threads=512, stages=4, parts=2, blocks=7)

    sizes = {"m": 43, "n": 37, "k": 63, "j": 3, "b": 5}
    force_tiling(monkeypatch, choose)
    check(Case("kmjb,jnbk->nbm", sizes, *kind), rng, preferred_element_type=F32)


def test_an_infinity_reaches_only_its_own_sums(kernels, backend, monkeypatch, rng):
    """The end of K and the rows past an edge repeat elements, which must count for nothing."""
    force_tiling(monkeypatch, lambda found: next(x for x in found if x.core.uses_mma))
    case = Case("nui,uv->nvi", {"n": 50, "u": 21, "i": 3, "v": 9})
    a, b = case.operands(rng)
    a[-1, -1, -1], b[-1, 0] = np.inf, -np.inf
    out, expected = to_float64(run(case, a, b)), np.einsum("nui,uv->nvi", *map(to_float64, (a, b)))
    same_bits(np.where(np.isfinite(out), 0, out), np.where(np.isfinite(expected), 0, expected))


def test_an_epilogue_follows_the_kernel(kernels, backend, monkeypatch, rng):
    chosen = force_tiling(monkeypatch, lambda found: max(found, key=lambda x: x.parts))
    a, b, c = (host_operand(rng, x, BF16) for x in ((9, 600, 7), (600, 5, 7), (7, 9, 5)))
    gemm = functools.partial(jaxgemm.gemm, alpha=0.5, activation="relu")
    out = jax.jit(jax.vmap(gemm, (2, 2, 0)))(a, b, c)
    product = np.einsum("mkb,knb->bmn", to_float64(a), to_float64(b))
    assert_close(out, np.maximum(product / 2 + to_float64(c), 0))
    assert chosen[-1].parts > 1


@pytest.mark.parametrize("name", PERMUTING)
@pytest.mark.parametrize(
    "case",
    [
        Case("abc,ade->bdce", {"a": 200, "b": 11, "c": 24, "d": 13, "e": 40}),
        Case("hbtd,hdgk->bgthk", {"h": 3, "b": 40, "t": 33, "d": 64, "g": 35, "k": 16}),
        Case(
            "xybca,xydea->ydbxce", {"x": 2, "y": 3, "a": 77, "b": 5, "c": 27, "d": 9, "e": 8}, F16
        ),
    ],
    ids=lambda case: case.subscripts,
)
def test_a_store_permutes_its_result(kernels, backend, monkeypatch, rng, name, case):
    force(monkeypatch, Choice(name, cluster_m=1 + (case.dtype == BF16)))
    check(case, rng)


@pytest.mark.library
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, handlers.ACCEPTED),
        ({"axes": "8 8 1 1 0 1 1"}, "whole axes"),
        ({"axes": "8 8 1 1 0 1 1 0 7 2 8 0 1 8 0 1"}, "the axes describe 56"),
        ({"axes": "8 8 1 1 0 1 1 0 6 2 9 0 1 8 0 1"}, "not those of a dense array"),
        ({"axes": "8 3 1 1 0 1 1 0 6 2 8 0 1 8 0 1"}, "does not suit an axis"),
        ({"axes": "8 8 1 1 0 1 1 0 6 2 8 0 1 99999 0 1", "a_run": 8}, "cannot span"),
        ({"a_run": 32}, "no run of 32"),
        ({"core_rows": 2}, "no core of 2 x 1"),
        ({"blocks": 4}, "too few"),
        ({"stages": 5}, "5 stages"),
    ],
    ids=str,
)
def test_the_handler_keeps_the_kernel_inside_its_arrays(changes, message):
    einsum = Einsum((8, 6), ((0, 1), (0,), (1,)), 4, 4, may_use_mma=False)
    attributes = Tiling(Tile(einsum, (8, 2)), Core(False, 1, 1), 1, 256, 2).attributes | changes
    a, b, out = (handlers.buffer((1, 1, 1, size), F32) for size in (48, 8, 6))
    assert message in handlers.verdict(library.EINSUM, {"a": a, "b": b}, {"out": out}, attributes)
