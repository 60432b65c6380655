"""However an einsum's axes are folded, it is the same product; and the planner folds it well."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from benchmarks import einsums
from jaxgemm._cuda import offers, planner
from jaxgemm._cuda.families.memory_bound import Spelling, XlaOffer
from jaxgemm._cuda.plan import layout
from tests import gpu_compiler
from tests.einsums import Case, drawn
from tests.reference import (
    BF16,
    F16,
    F32,
    assert_close,
    cuda_text,
    custom_calls,
    data_movement,
    normal,
    relative_error,
    to_float64,
)


def einsum_of(case):
    return functools.partial(jaxgemm.einsum, case.subscripts, precision=case.precision)


def check_with_gradients(case, rng):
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


@pytest.mark.parametrize("seed", range(100, 115))
def test_every_fold_gives_the_product_and_its_gradients(backend, monkeypatch, rng, seed):
    def one_fold(gemm):
        found = list(layout.folds(gemm))
        return [found[-1 - seed // 5 % len(found)]]

    monkeypatch.setattr(offers, "folds", one_fold)
    case = drawn(seed, sides=(2, 3, 5, 8, 12, 16))
    check_with_gradients(case, rng)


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
        (Case("acef,ead->dcf", {"a": 120, "c": 64, "d": 5, "e": 200, "f": 24}), "einsum"),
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


@pytest.mark.parametrize("spelling", Spelling, ids=lambda x: x.name)
@pytest.mark.parametrize("seed", range(300, 305))
def test_each_spelling_gives_the_product_and_gradients(backend, monkeypatch, rng, seed, spelling):
    monkeypatch.setattr(planner, "xla_offer", lambda gemm, gpu: XlaOffer(spelling, -1))
    case = drawn(seed, sides=(1, 2, 3, 5, 8), most=2e4)
    if spelling is Spelling.DOT and backend == "emulated" and case.dtype == BF16:
        case = case._replace(dtype=F16)  # The CPU has no such dot for some layouts.
    check_with_gradients(case, rng)


@pytest.mark.hopper
def test_float16_terms_may_exceed_its_range_in_a_product_with_a_vector(backend):
    a, b = jnp.full((20000, 20, 24), 300, F16), jnp.tile(jnp.array([300, -300], F16), (20000, 12))
    product = functools.partial(jaxgemm.einsum, "bmk,bk->bm")
    assert "-> tensor<20000x20xf32>" in cuda_text(product, a, b)
    assert not jax.jit(product)(a, b).any()


def test_tiny_matrices_keep_their_epilogue_and_sum_in_float32(backend, rng):
    a, b, c = (normal(rng, (2000, *shape)) for shape in ((3, 4), (4, 2), (3, 2)))
    gemm = functools.partial(jaxgemm.gemm, alpha=0.5, activation="relu", preferred_element_type=F32)
    expected = np.maximum(to_float64(a) @ to_float64(b) / 2 + to_float64(c), 0)
    assert_close(jax.jit(gemm)(a, b, c), expected, 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(
    "case",
    [
        Case("bmk,bk->bm", {"b": 4000, "m": 48, "k": 50}),
        Case("km,kn->mn", {"k": 600_000, "m": 24, "n": 8}),
    ],
    ids=lambda case: case.subscripts,
)
def test_what_is_left_to_xla_is_rounded_only_once(rng, case, dtype):
    a, b = (abs(x) / 8 for x in case._replace(dtype=dtype).operands(rng))
    out, expected = jax.jit(einsum_of(case))(a, b), case.expected(a, b)
    assert (
        relative_error(out, expected)
        <= 1.1 * relative_error(expected.astype(dtype), expected) + 1e-4
    )


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("subscripts", "sizes", "spelling"),
    [
        ("bmk,bkn->bmn", {"b": 5000, "m": 3, "k": 4, "n": 2}, Spelling.UNROLLED),
        ("bmk,bk->bm", {"b": 30000, "m": 20, "k": 24}, Spelling.DOT),
        ("cba,ab->c", {"a": 384, "b": 512, "c": 128}, Spelling.DOT),
        ("abc,ac->b", {"a": 128, "b": 8, "c": 16384}, Spelling.SUM),
        ("cba,ba->c", {"a": 1024, "b": 512, "c": 96}, Spelling.DOT),
        ("dabc,abc->db", {"a": 96, "b": 12, "c": 4, "d": 16384}, Spelling.DOT),
        ("ca,acb->bc", {"a": 2, "b": 16384, "c": 1024}, Spelling.DOT),
        ("bm,bn->bmn", {"b": 2000, "m": 96, "n": 192}, Spelling.DOT),
        ("bmk,bkn->bmn", {"b": 7000, "m": 48, "k": 32, "n": 32}, Spelling.DOT),
        ("tk,tn->kn", {"t": 32, "k": 2048, "n": 7168}, Spelling.DOT),
        ("kt,kn->tn", {"t": 2, "k": 16384, "n": 4096}, Spelling.DOT),
        ("cbda,acd->bc", {"a": 4096, "b": 5, "c": 16, "d": 48}, Spelling.DOT),
        ("adc,bac->bd", {"a": 12, "b": 4096, "c": 512, "d": 1024}, Spelling.DOT),
        ("k,kn->n", {"k": 4096, "n": 14336}, None),
        ("mk,kn->mn", {"m": 16, "k": 4096, "n": 4096}, None),
        ("bmk,bkn->bmn", {"b": 30000, "m": 20, "k": 24, "n": 12}, None),
    ],
)
def test_explain_says_what_is_left_to_xla(subscripts, sizes, spelling):
    case = Case(subscripts, sizes, F32 if spelling is Spelling.SUM else BF16)
    report = str(jaxgemm.explain(einsum_of(case), *case.types))
    assert (spelling.value if spelling else "kernel: sm") in report
    assert bool(custom_calls(cuda_text(einsum_of(case), *case.types))) == (spelling is None)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("subscripts", "sizes", "is_jaxs"),
    [
        ("cabe,edab->dc", {"a": 192, "b": 5, "c": 32, "d": 64, "e": 192}, True),
        ("cba,ab->c", {"a": 384, "b": 512, "c": 128}, False),
    ],
)
def test_xla_gets_jaxs_own_dot_unless_that_would_copy_a_large_operand(subscripts, sizes, is_jaxs):
    case = Case(subscripts, sizes, BF16)
    texts = (
        cuda_text(f, *case.types)
        for f in (einsum_of(case), functools.partial(jnp.einsum, subscripts))
    )
    ours, jaxs = (re.findall(r"contracting_dims = (.*?\]) x", text) for text in texts)
    assert len(ours) == 1 and (ours == jaxs) == is_jaxs


@pytest.mark.hopper
def test_xla_gets_jaxs_own_dots_for_the_gradients_too():
    case = Case("acd,cdbea->bce", {"a": 20, "b": 4, "c": 256, "d": 32, "e": 48}, BF16)

    def dots(einsum):
        cotangent = jax.eval_shape(einsum, *case.types)
        text = cuda_text(lambda a, b, g: jax.vjp(einsum, a, b)[1](g), *case.types, cotangent)
        return sorted(re.findall(r"dot_general .*?, (batching_dims.*)", text))

    assert len(ours := dots(einsum_of(case))) == 2
    assert ours == dots(functools.partial(jnp.einsum, "acd,cdbea->bce"))


@pytest.mark.hopper
@gpu_compiler.needs_plugin
@pytest.mark.optimized
def test_tiny_matrices_fuse_with_their_elementwise_neighbours():
    x = jax.ShapeDtypeStruct((100_000, 3, 3), F32)
    compiled = gpu_compiler.compiled_for_gpu(
        lambda a, b: jnp.tanh(jaxgemm.matmul(2 * a, b + 1)), x, x
    )
    assert compiled.memory_analysis().temp_size_in_bytes == 0
