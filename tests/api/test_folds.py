"""However an einsum's axes are folded, it is the same product; and the planner folds it well."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxgemm
from benchmarks import einsums
from jaxgemm._cuda import offers
from jaxgemm._cuda.plan import layout
from tests.einsums import Case, drawn
from tests.reference import F32, assert_close, cuda_text, custom_calls, data_movement, to_float64


def einsum_of(case):
    return functools.partial(jaxgemm.einsum, case.subscripts, precision=case.precision)


@pytest.mark.parametrize("seed", range(100, 115))
def test_every_fold_gives_the_product_and_its_gradients(backend, monkeypatch, rng, seed):
    def one_fold(gemm):
        found = list(layout.folds(gemm))
        return [found[-1 - seed // 5 % len(found)]]

    monkeypatch.setattr(offers, "folds", one_fold)
    case = drawn(seed, sides=(2, 3, 5, 8, 12, 16))
    (a, b), cotangent = case.operands(rng), rng.standard_normal(case.shapes[2]).astype(case.dtype)

    def with_gradients(a, b, cotangent):
        out, pullback = jax.vjp(einsum_of(case), a, b)
        return out, *pullback(cotangent)

    with jax.enable_x64(case.dtype == np.float64):
        results = jax.jit(with_gradients)(a, b, cotangent)
    x, y, z = case.subscripts.replace("->", ",").split(",")
    products = (
        (f"{x},{y}->{z}", a, b),
        (f"{z},{y}->{x}", cotangent, b),
        (f"{x},{z}->{y}", a, cotangent),
    )
    for result, (subscripts, *operands) in zip(results, products, strict=True):
        assert_close(result, np.einsum(subscripts, *map(to_float64, operands)), case.bound)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(200, 210))
def test_large_einsums_as_they_are_planned(rng, seed):
    case = drawn(seed, sides=(2, 3, 5, 12, 16, 33, 64, 100, 256, 1000), most=1e8)
    operands = case.operands(rng)
    with jax.enable_x64(case.dtype == np.float64):
        assert_close(jax.jit(einsum_of(case))(*operands), case.expected(*operands), case.bound)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("case", "target"),
    [
        (Case("abc,ade->bdce", {"a": 384, "b": 200, "c": 48, "d": 300, "e": 16}), "gemm"),
        (Case("btd,dhk->bhtk", {"b": 512, "t": 24, "d": 1024, "h": 32, "k": 64}), "gemm"),
        (Case("acb,cba->b", {"a": 5, "b": 9000, "c": 320}, F32), "einsum"),
        (Case("bcdae,acb->deb", {"a": 3, "b": 24, "c": 3, "d": 400, "e": 400}), "einsum"),
    ],
    ids=lambda x: getattr(x, "subscripts", x),
)
def test_nothing_is_transposed(case, target):
    text = cuda_text(einsum_of(case), *case.types)
    assert custom_calls(text) == [target] and data_movement(text) == []


@pytest.mark.hopper
def test_a_copy_is_made_where_it_gives_far_larger_matrices():
    case = Case("abc,ade->bdce", {"a": 4096, "b": 300, "c": 5, "d": 300, "e": 7})
    assert "x 1500 x 2100 x 4096" in str(jaxgemm.explain(einsum_of(case), *case.types))


def test_every_way_to_call_a_batch_has_the_same_plan():
    for case in einsums.draw_batches(7, 6, calls=["nested vmap"]):
        outer, inner, *sides = case.sizes
        flat = case._replace(sizes=(outer * inner, *sides), subscripts="bmz,bzn->bmn")
        plans = set()
        for each in (case, *(flat._replace(label=x) for x in ("vmap", "matmul", "einsum"))):
            types = [
                jax.ShapeDtypeStruct(x, each.kind.split()[0]) for x in einsums.shapes(each)[:2]
            ]
            with jax.enable_x64(case.kind == "float64"):
                report = jaxgemm.explain(einsums.function(each, jaxgemm), *types)
            plans.add(tuple(re.findall(r"(?:kernel|XLA): .*", str(report))))
        assert len(plans) == 1 and all(plans), plans
