"""Batches of many small matrices, on the kernels of csrc/direct/small."""

import functools
import itertools
import math
import random

import jax
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda.families import family_of
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.plan.table import current_name, kernel_table
from tests.api.test_properties import as_a_slice
from tests.families import force, host_operand, names_in
from tests.reference import BF16, EXACT, F16, F32, TF32, assert_close, bound_for, to_float64

F64 = np.dtype(np.float64)
# The dtype, the precision and the bound that each family takes.
KINDS = {
    "small": [(BF16, None, EXACT), (F16, None, EXACT), (F32, None, TF32)],
    "small_f32": [(F32, "highest", 1e-5)],
    "small_f64": [(F64, None, 1e-13)],
    "tiny": [(BF16, None, EXACT), (F16, None, EXACT), (F32, None, 1e-5), (F64, None, 1e-13)],
}
VARIANTS = [
    (name, *kind) for family in KINDS for name in names_in(family) for kind in KINDS[family]
]
SMALL, TINY = "sm80_small_16x16", "sm80_tiny_4x1"
SIDES = 1, 2, 3, 4, 6, 8, 9, 12, 16, 17, 24, 40, 64, 100


def variant_id(variant):
    return f"{variant[0]}-{np.dtype(variant[1])}"


def on_cpu_too(variants, every):
    """The emulator does the same whatever the tile."""
    return [
        pytest.param(*x, marks=[pytest.mark.gpu] * bool(i % every), id=variant_id(x))
        for i, x in enumerate(variants)
    ]


@pytest.mark.parametrize(("name", "dtype", "precision", "bound"), on_cpu_too(VARIANTS, 8))
def test_no_nan_reaches_a_neighbour_in_any_layout(backend, rng, name, dtype, precision, bound):
    """The contiguous rows are whole chunks, whole words, or neither."""
    flips = list(itertools.product((False, True), repeat=2))
    pairs, expected = [], []
    for m, n, k in (40, 24, 56), (18, 10, 6), (5, 3, 9):
        a, b = host_operand(rng, (301, m, k), dtype), host_operand(rng, (301, k, n), dtype)
        a[1::2] = b[1::2] = np.nan
        pairs += [(a.mT if flip_a else a, b.mT if flip_b else b) for flip_a, flip_b in flips]
        expected += [to_float64(a[::2]) @ to_float64(b[::2])] * len(flips)

    def products(pairs):
        gemm = functools.partial(jaxgemm.gemm, kernel=name, precision=precision)
        return [
            gemm(x, y, transpose_a=flip_a, transpose_b=flip_b)
            for (x, y), (flip_a, flip_b) in zip(pairs, itertools.cycle(flips))
        ]

    with jax.enable_x64(dtype == F64):
        for out, right in zip(jax.device_get(jax.jit(products)(pairs)), expected, strict=True):
            assert_close(out[::2], right, bound)


def random_einsum(draw):
    """Two batch levels that either operand may lack, and every array's axes in any order."""
    sizes = {axis: draw.choice(SIDES) for axis in "mnk"}
    sizes["k"] = draw.choice([sizes["k"]] * 7 + [700])
    most = 300_000 // math.prod(sizes.values())
    sizes |= {"i": draw.choice([1, 1, 3]), "j": draw.randint(2, max(min(most, 3000), 2))}
    lacking = draw.choice(["", "", "i", "j", "ij"])
    terms = ["ij" + "".join(draw.sample(x, 2)) for x in ("mk", "kn", "mn")]
    side = draw.randrange(2)
    terms[side] = "".join(x for x in terms[side] if x not in lacking)
    terms = ["".join(draw.sample(x, len(x))) if draw.random() < 0.4 else x for x in terms]
    return "{},{}->{}".format(*terms), [[sizes[x] for x in term] for term in terms[:2]]


@pytest.mark.parametrize(("name", "dtype", "precision", "bound"), on_cpu_too(VARIANTS, 8))
def test_random_shapes_layouts_and_slices(backend, rng, monkeypatch, name, dtype, precision, bound):
    draw = random.Random(variant_id((name, dtype)))
    splits = draw.choice([1, 1, 2, 32]) if "tiny" in name else 1
    force(monkeypatch, Choice(name, splits=splits, blocks_per_sm=draw.randint(1, 16)))
    cases = [random_einsum(draw) for _ in range(6)]
    # Positive numbers keep the relative error of a single sum within the bound.
    arrays = [[abs(host_operand(rng, shape, dtype)) for shape in shapes] for _, shapes in cases]
    results = [draw.choice([dtype, np.promote_types(dtype, F32)]) for _ in cases]
    starts = [draw.choice([0, 3, 256]) for _ in cases]

    def products(arrays):
        return [
            jaxgemm.einsum(
                terms,
                *(as_a_slice(x, start) for x in pair),
                preferred_element_type=result,
                precision=precision,
            )
            for (terms, _), pair, result, start in zip(cases, arrays, results, starts, strict=True)
        ]

    with jax.enable_x64(dtype == F64):
        for out, (terms, _), pair in zip(jax.jit(products)(arrays), cases, arrays, strict=True):
            assert_close(out, np.einsum(terms, *map(to_float64, pair)), bound)


@pytest.mark.parametrize("name", [SMALL, TINY])
@pytest.mark.parametrize(
    "terms", ["mbk,kbn->mbn", "aqhd,akhd->ahqk", "abmk,bkn->bamn", "mkb,knb->mnb", "bkn,km->bmn"]
)
def test_batch_axes_are_read_where_they_are(backend, rng, monkeypatch, name, terms):
    sizes = {"a": 3, "b": 500, "h": 4, "m": 6, "q": 6, "n": 8, "k": 10, "d": 8}
    shapes = ([sizes[x] for x in term] for term in terms.split("->")[0].split(","))
    a, b = (host_operand(rng, shape, BF16) for shape in shapes)
    force(monkeypatch, Choice(name))
    # The family's second launch transposes, and can be the cheaper one.
    launches = (family := family_of(name)).launches
    monkeypatch.setattr(family, "launches", lambda *x: itertools.islice(launches(*x), 1))
    product = jax.jit(lambda a, b: jaxgemm.einsum(terms, a, b, preferred_element_type=F32))
    report = str(jaxgemm.explain(product, a, b))
    assert f"kernel: {name}" in report and "copy" not in report
    assert_close(product(a, b), np.einsum(terms, to_float64(a), to_float64(b)))


@pytest.mark.parametrize("name", [SMALL, TINY])
@pytest.mark.parametrize("k", [7, 3001])
@pytest.mark.parametrize("is_shared", [False, True])
def test_each_matrix_has_its_own_epilogue(backend, rng, monkeypatch, name, k, is_shared):
    """The long K comes in several parts. A beta of zero leaves a NaN in c unread."""
    a, b = host_operand(rng, (45, 5, k), BF16), host_operand(rng, (45, k, 3), BF16)
    a = a[0] if is_shared else a
    c, bias = host_operand(rng, (45, 5, 3), F16), host_operand(rng, (45, 1, 3), BF16)
    alpha, beta = host_operand(rng, (2, 45, 1, 1), F32)
    beta[::3] = 0
    terms = alpha * (to_float64(a) @ to_float64(b)) + beta * to_float64(c) + to_float64(bias)
    c[::3] = np.nan

    def product(a, b, c, alpha, beta, bias):
        return jaxgemm.gemm(a, b, c, alpha=alpha, beta=beta, bias=bias, activation="relu")

    force(monkeypatch, Choice(name, splits=4 if name == TINY else 1, blocks_per_sm=16))
    assert_close(jax.jit(product)(a, b, c, alpha, beta, bias), np.maximum(terms, 0))


@pytest.mark.parametrize(
    ("first", "second", "k"),
    [
        ("mxfp8", "mxfp8", 43),
        ("mxfp4", "mxfp8_e5m2", 64),
        ("nvfp4", "nvfp4", 22),
        (BF16, "mxfp4", 512),
        ("fp8_1x128", BF16, 200),
        ("fp8_1x128", "fp8_128x128", 72),
        ("fp8_row", "fp8_row", 300),
    ],
)
def test_scaled_operands_are_decoded_in_the_kernel(backend, rng, first, second, k):
    a, b = host_operand(rng, (50, 9, k), first), host_operand(rng, (50, 21, k), second)

    def product(a, b):
        return jaxgemm.matmul(a, b.mT, preferred_element_type=F32, kernel=SMALL)

    assert "decoded" not in str(jaxgemm.explain(product, a, b))
    bound = bound_for(first, second) if BF16 in (first, second) else EXACT
    assert_close(jax.jit(product)(a, b), to_float64(a) @ to_float64(b.mT), bound)


@pytest.mark.parametrize(("name", "format", "k"), [(SMALL, "mxfp4", 43), (TINY, "nvfp4", 32)])
def test_other_scaled_operands_are_decoded_first(backend, rng, name, format, k):
    a, b = (host_operand(rng, (5, rows, k), format) for rows in (9, 21))
    out = jaxgemm.matmul(a, b.mT, preferred_element_type=F32, kernel=name)
    assert_close(out, to_float64(a) @ to_float64(b.mT))


@pytest.mark.gpu
def test_three_tf32_products_keep_an_infinity():
    a, b = np.ones((2, 9, 20, 20), F32)
    a[4, 0, 0] = np.inf
    out = jaxgemm.matmul(a, b, precision="highest", kernel="sm80_small_f32_16x16")
    np.testing.assert_array_equal(out, a.sum(-1, keepdims=True) * b)


@pytest.mark.gpu
@pytest.mark.parametrize("name", names_in("small_f32"))
def test_three_tf32_products_do_not_drift_along_k(rng, name):
    """The tensor cores round toward zero, which positive numbers show."""
    a, b = rng.uniform(size=(2, 300, 2, 3000)).astype(F32)
    out = jaxgemm.matmul(a, b.mT, precision="highest", kernel=name)
    assert_close(out, to_float64(a) @ to_float64(b.mT), 2e-6)


def default_family(a, b, function=jaxgemm.matmul):
    with jax.enable_x64(jax.tree.leaves(a)[0].dtype == F64):
        report = str(jaxgemm.explain(function, a, b))
    assert "padding" not in report and "copy" not in report
    return next(x.family for name, x in kernel_table().items() if f"kernel: {name}," in report)


def batch_of(dtype, batch, m, n, k):
    return (jax.ShapeDtypeStruct((batch, *shape), dtype) for shape in ((m, k), (k, n)))


@pytest.mark.parametrize("dtype", [BF16, F32, F64])
@pytest.mark.parametrize("sizes", [(10**6, 5, 3, 3), (10**6, 6, 6, 3)])
def test_tiny_matrices_share_a_warp(dtype, sizes):
    assert default_family(*batch_of(dtype, *sizes)) == "tiny"


def test_tiny_float64_matrices_stay_on_a_kernel():
    """XLA's dot is a plain loop only in float32."""
    assert default_family(*batch_of(F64, 10**5, 8, 3, 4)) in ("tiny", "small_f64")


@pytest.mark.parametrize(
    ("dtype", "precision", "family"),
    [(BF16, None, "small"), (F32, None, "small"), (F32, "highest", "small_f32")],
)
@pytest.mark.parametrize("sizes", [(20000, 16, 12, 12), (9000, 27, 30, 19)])
def test_small_matrices_take_the_tensor_cores(dtype, precision, family, sizes):
    product = functools.partial(jaxgemm.matmul, precision=precision)
    assert default_family(*batch_of(dtype, *sizes), product) == family


def test_small_scaled_matrices_take_no_pass():
    dense = jax.ShapeDtypeStruct((9000, 16, 64), BF16)
    x = jax.eval_shape(lambda x: jaxgemm.quantize(x, "mxfp8"), dense)
    assert default_family(x, x, lambda a, b: jaxgemm.matmul(a, b.mT)) == "small"


@pytest.mark.parametrize("name", ["sm90_warp_32x64", "sm90_scalar_1x1"])
def test_an_earlier_name_runs_the_kernel_that_replaced_it(name):
    product = functools.partial(jaxgemm.matmul, kernel=name)
    assert current_name(name) != name
    assert default_family(*batch_of(BF16, 9, 4, 5, 6), product) in current_name(name)
