"""Every kernel of the table, forced, on each of its schedules."""

import dataclasses
import functools
import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda import device
from jaxgemm._cuda.families import family_of
from jaxgemm._cuda.plan import pieces
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import kernel_table
from tests.families import (
    FAMILIES,
    PERSISTENT,
    PORTABLE,
    force,
    host_operand,
    names_in,
    precision_for,
    tile_of,
)
from tests.reference import (
    BF16,
    F16,
    F32,
    FORMATS,
    assert_close,
    bound_for,
    normal,
    to_float64,
)

pytestmark = pytest.mark.gpu

DENSE = [name for name, k in kernel_table().items() if not isinstance(FAMILIES[k.family].b, str)]


GROUPED = [name for name in PORTABLE if "unaligned" not in name] + names_in("f64_tall")[::4]


def takes(name, *schedule):
    return family_of(name).takes(Problem(1, 1, 1, 1, 1, 1, 4), Choice(name, *schedule))


def make_case(rng, name, batch, m, n, k):
    family = FAMILIES[kernel_table()[name].family]
    a, b = host_operand(rng, (batch, m, k), family.a), host_operand(rng, (batch, n, k), family.b)
    expected = to_float64(a) @ to_float64(b.mT)

    def check(*dtypes):
        def products(a, b):
            options = {"kernel": name, "precision": family.precision}
            return [jaxgemm.matmul(a, b.mT, preferred_element_type=t, **options) for t in dtypes]

        with precision_for(family):
            for out in jax.jit(products)(a, b):
                assert_close(out, expected, family.bound)

    return check


@pytest.mark.parametrize("name", kernel_table())
def test_tile_edges_and_short_k(rng, name):
    kernel = kernel_table()[name]
    rows, cols = max(kernel.tile_m, 2), max(kernel.tile_n, 8)
    for sizes in (
        (1, 1, 16, 16),
        (2, rows - 1, cols + 1, 100),
        (1, rows + 1, 3 * cols - 8, 144),
        # Each block gets several tiles, and goes several times round every ring of buffers.
        (24, 3 * rows, 4 * cols, 1168),
    ):
        make_case(rng, name, *sizes)(FAMILIES[kernel.family].sums, BF16, F16)


@pytest.mark.parametrize("name", PERSISTENT)
def test_schedules(rng, name):
    kernel = kernel_table()[name]
    check = make_case(rng, name, 2, 2 * kernel.tile_m + 24, 2 * kernel.tile_n + 40, 1168)
    schedules = (2, 1, 1), (1, 2, 1), (2, 2, 1), (1, 1, 8), (2, 1, 3), (2, 2, 2)
    for cluster_m, cluster_n, splits in schedules:
        if not takes(name, cluster_m, cluster_n, splits):
            continue
        with pytest.MonkeyPatch.context() as patch:
            per_sm = (
                2
                if tile_of(name).consumers * tile_of(name).ping_pong_consumers == 1
                and cluster_m == 2
                else 1
            )
            force(patch, Choice(name, cluster_m, cluster_n, splits, 2, per_sm))
            check(F32, BF16)


@pytest.mark.parametrize("name", ["sm90_half_64x64", "sm90_half_128x64", "sm90_half_256x128"])
@pytest.mark.parametrize("shape", [(700, 64, 64, 320), (56, 512, 512, 64)])
def test_operands_or_a_result_that_stream_through_l2(rng, name, shape):
    batch, m, n, k = shape
    a, b = host_operand(rng, (batch, m, k), BF16), host_operand(rng, (batch, k, n), BF16)
    out = jaxgemm.matmul(a, b, preferred_element_type=F32, kernel=name)
    assert_close(out, to_float64(a) @ to_float64(b))


@pytest.mark.parametrize("name", DENSE)
def test_layouts(rng, monkeypatch, name):
    kernel = kernel_table()[name]
    family, problem = FAMILIES[kernel.family], Problem(1, 328, 584, 200, 1, 1, 4, may_split=False)
    terms = list(itertools.product(("mk", "km"), ("nk", "kn")))
    for choice in family_of(name).schedules(problem, device.H100, kernel):
        force(monkeypatch, dataclasses.replace(choice, band=2))
        for dtype, (m, n) in (
            (family.a, (328, 584)),
            (F16 if family.a == BF16 else family.a, (24, 40)),
        ):
            a, b = host_operand(rng, (m, 200), dtype), host_operand(rng, (200, n), dtype)

            def products(pairs):
                options = {
                    "preferred_element_type": family.sums,
                    "precision": family.precision,
                    "kernel": name,
                }
                return [
                    jaxgemm.gemm(x, y, transpose_a=lhs == "km", transpose_b=rhs == "nk", **options)
                    for (x, y), (lhs, rhs) in zip(pairs, terms, strict=True)
                ]

            pairs = [(a if lhs == "mk" else a.T, b if rhs == "kn" else b.T) for lhs, rhs in terms]
            with precision_for(family):
                for out in jax.jit(products)(pairs):
                    assert_close(out, to_float64(a) @ to_float64(b), family.bound)


@pytest.mark.parametrize("name", kernel_table())
def test_epilogues(rng, name):
    kernel = kernel_table()[name]
    family, m, n = FAMILIES[kernel.family], kernel.tile_m + 9, kernel.tile_n + 24
    a, b = host_operand(rng, (2, m, 272), family.a), host_operand(rng, (n, 272), family.b)
    c, bias = host_operand(rng, (2, m, n), family.sums), host_operand(rng, (n,), BF16)
    residual = host_operand(rng, (2, m, n), BF16)
    product = to_float64(a) @ to_float64(b.mT)
    x = 0.05 * product + to_float64(bias)
    gelu = 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    def products(a, b, c, residual, bias):
        def gemm(dtype=family.sums, **options):
            options |= {"kernel": name, "precision": family.precision}
            return jaxgemm.gemm(a, b.mT, preferred_element_type=dtype, **options)

        return [
            gemm(c=c, alpha=0.5, beta=-3.0),
            gemm(c=residual, beta=20.0),
            gemm(alpha=0.05, bias=bias, activation="gelu"),
            gemm(BF16, alpha=0.05, bias=bias, activation="gelu"),
            gemm(F16, c=bias, alpha=0.05, activation="relu"),
        ]

    expected = [
        0.5 * product - 3 * to_float64(c),
        product + 20 * to_float64(residual),
        gelu,
        gelu,
        np.maximum(x, 0),
    ]
    with precision_for(family):
        for out, wanted in zip(jax.jit(products)(a, b, c, residual, bias), expected, strict=True):
            assert_close(out, wanted, 2 * family.bound)


@pytest.mark.parametrize(
    "name",
    [
        *(f"sm90_weights{bits}_{tile}" for bits in (4, 8) for tile in ("128x128", "16x64")),
        *(f"sm80_weights{bits}_{tile}" for bits in (4, 8) for tile in ("64x128", "16x32")),
    ],
)
@pytest.mark.parametrize("k", [100, 2880])
def test_weights_in_every_format_and_layout(rng, name, k):
    four_bits = kernel_table()[name].family == "weights4"
    formats = (
        ["mxfp4", "nvfp4"] if four_bits else ["mxfp8", "mxfp8_e5m2", "fp8_1x128", "fp8_128x128"]
    )
    x = normal(rng, (3, k))
    for format in formats:
        w = host_operand(rng, (200, k), format)
        if format.startswith("mx"):  # Scales from 2^-40 to 2^40, and NaNs.
            codes = np.array(w.scales).view(np.uint8) + np.arange(200)[:, None] % 81 - 40
            codes[7, 1] = codes[11, 0] = 255
            w = jaxgemm.ScaledArray(w.values, codes.astype(np.uint8), format)
        expected = to_float64(x) @ to_float64(w).T
        for form in (w, jaxgemm.prepare(w)):
            out = np.asarray(jaxgemm.matmul(x, form.mT, preferred_element_type=F32, kernel=name))
            np.testing.assert_array_equal(np.isnan(out), np.isnan(expected))
            size = np.linalg.norm(x.astype(F32)) * np.linalg.norm(to_float64(w), axis=1) / k**0.5
            bound = 1e-2 if format.startswith("fp8") else 1e-5
            assert np.nanmax(np.abs(out - expected) / size) < bound


@pytest.mark.parametrize("name", ["sm90_weights8_16x64", "sm80_weights8_16x32"])
def test_every_fp8_code(name):
    codes, x = np.arange(256, dtype=np.uint8)[:, None], np.eye(16, 32).astype(BF16)
    for format, element in (("mxfp8", jnp.float8_e4m3fn), ("mxfp8_e5m2", jnp.float8_e5m2)):
        w = jaxgemm.ScaledArray(np.tile(codes, 32).view(element), np.full_like(codes, 127), format)
        out = jaxgemm.matmul(x + 1, w.mT, preferred_element_type=F32, kernel=name)
        np.testing.assert_array_equal(out, np.tile(33 * codes.view(element).astype(F32).T, (16, 1)))


@pytest.mark.parametrize(
    "name", ["sm90_weights8_128x128", "sm90_weights8_16x64", "sm80_weights8_32x64"]
)
@pytest.mark.parametrize("scale_type", [BF16, jnp.float8_e8m0fnu])
def test_block_fp8_weights_with_narrow_scales(rng, name, scale_type):
    x, w = normal(rng, (3, 1400)), host_operand(rng, (200, 1400), "fp8_1x128")
    powers = 2.0 ** rng.integers(-8, 0, w.scales.shape)
    w = jaxgemm.ScaledArray(w.values, powers.astype(scale_type), w.format)
    out = jaxgemm.matmul(x, w.mT, preferred_element_type=F32, kernel=name)
    assert_close(out, to_float64(x) @ to_float64(w).T)


@pytest.mark.parametrize("format", FORMATS)
def test_scaled_operands_decode_into_the_portable_kernel(rng, format):
    a, b = host_operand(rng, (2, 70, 100), format), host_operand(rng, (130, 100), format)
    out = jaxgemm.matmul(a, b.mT, kernel="sm80_half_128x128")
    assert_close(out, to_float64(a) @ to_float64(b.mT), bound_for(BF16, format))


@pytest.mark.parametrize("format", FORMATS)
def test_few_rows_need_no_decoded_weight(format):
    x, w = (jax.ShapeDtypeStruct((rows, 4096), BF16) for rows in (16, 4096))
    w = jax.eval_shape(lambda w: jaxgemm.prepare(jaxgemm.quantize(w, format)), w)
    compiled = jax.jit(lambda x, w: x @ w.mT).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**18


@pytest.mark.parametrize(
    "name", [x for x in PERSISTENT if kernel_table()[x].family != "fp8"] + GROUPED
)
def test_groups(rng, name):
    kernel = kernel_table()[name]
    family, height = FAMILIES[kernel.family], kernel.tile_m
    sizes = np.array([height + 1, 0, 1, 3 * height, -5, *[3] * 40, 33, 70, height - 1], np.int32)
    ends = np.maximum(sizes, 0).cumsum()
    k = 273 if "skewed" in name else 272
    x = host_operand(rng, (ends[-1] + 70, k), family.a)
    w = host_operand(rng, (len(sizes), kernel.tile_n + 40, k), family.b)
    expected, rows, weights = np.zeros((x.shape[0], w.shape[1])), to_float64(x), to_float64(w)
    for group, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
        expected[begin:end] = rows[begin:end] @ weights[group].T

    for *schedule, dtype in (
        (1, 1, 1, F32),
        (2, 1, 1, BF16),
        (2, 2, 1 + takes(name, 2, 2, 2), F32),
    ):
        with pytest.MonkeyPatch.context() as patch, precision_for(family):
            force(patch, Choice(name, *schedule * (name in PERSISTENT), band=2))
            dtype = family.sums if dtype == F32 else dtype
            options = {"precision": family.precision, "preferred_element_type": dtype}
            product = jax.jit(lambda x, w, s, o=options: jaxgemm.ragged_dot(x, w.mT, s, **o))
            lowered = product.lower(x, w, sizes)
            assert f'kernel = "{name}"' in lowered.as_text()
            assert_close(lowered.compile()(x, w, sizes), expected, family.bound)


@pytest.mark.parametrize("name", ["sm90_half_64x64", "sm90_half_128x256", *names_in("pingpong")])
def test_groups_along_k(rng, monkeypatch, name):
    sizes = np.array([130, 0, 1, 700, *[9] * 40], np.int32)
    x, dy = host_operand(rng, (1200, 264), BF16), host_operand(rng, (1200, 520), BF16)
    spans = itertools.starmap(slice, itertools.pairwise([0, *sizes.cumsum()]))
    expected = np.stack([to_float64(x[span]).T @ to_float64(dy[span]) for span in spans])

    def gradient(x, dy):
        pull_back = jax.vjp(lambda w: jaxgemm.ragged_dot(x, w, sizes), expected.astype(BF16))[1]
        return pull_back(dy)[0]

    for cluster in ((1, 1), (2, 2)):
        force(monkeypatch, Choice(name, *cluster))
        jax.clear_caches()
        assert_close(jax.jit(gradient)(x, dy), expected)


@pytest.mark.parametrize("name", [x for x in GROUPED if "weights" not in x])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_portable_groups_along_k(rng, monkeypatch, name, in_pieces):
    family, sizes = FAMILIES[kernel_table()[name].family], np.int32([130, 0, 1, 1700, *[9] * 40])
    x, dy = host_operand(rng, (2203, 70), family.a), host_operand(rng, (2203, 137), family.a)
    spans = itertools.starmap(slice, itertools.pairwise([0, *sizes.cumsum()]))
    expected = np.stack([to_float64(x[span]).T @ to_float64(dy[span]) for span in spans])

    def gradient(x, dy):
        product = functools.partial(
            jaxgemm.ragged_dot, x, group_sizes=sizes, precision=family.precision
        )
        return jax.vjp(product, expected.astype(family.a))[1](dy)[0]

    monkeypatch.setattr(pieces, "_LEAST_WORK", 0 if in_pieces else 2**60)
    force(monkeypatch, Choice(name))
    jax.clear_caches()
    with precision_for(family):
        assert_close(jax.jit(gradient)(x, dy), expected, family.bound + 2e-3 * (family.a == BF16))


def test_a_refused_launch_is_an_exception(rng, monkeypatch):
    a = normal(rng, (64, 64))
    with monkeypatch.context() as patch:
        force(patch, Choice("sm90_half_64x64", splits=9))
        with pytest.raises(Exception, match=r"jaxgemm: K can be split 1 to 8 ways here, not 9"):
            jax.jit(lambda a: jaxgemm.matmul(a, a, kernel="sm90_half_64x64"))(a).block_until_ready()
    assert_close(jaxgemm.matmul(a, a), to_float64(a) @ to_float64(a))


def test_a_missing_library_is_an_error(monkeypatch):
    assert device.local_gpu().sm_count > 0
    monkeypatch.setenv("JAXGEMM_LIBRARY", "/no/such/libjaxgemm.so")
    run = subprocess.run([sys.executable, "-m", "jaxgemm"], capture_output=True, text=True)
    assert run.returncode == 1
    assert "JAXGEMM_LIBRARY names /no/such" in run.stderr
