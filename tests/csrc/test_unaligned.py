"""Operands with unaligned contiguous rows, repacked in the product's call or read in place."""

import itertools

import jax
import numpy as np
import pytest

import jaxgemm
from tests.families import host_operand
from tests.reference import (
    BF16,
    EXACT,
    F16,
    F32,
    FORMATS,
    TF32,
    assert_close,
    bound_for,
    to_float64,
)

DENSE_KERNELS = [
    ("sm90_half_64x64", BF16),
    ("sm90_half_skewed_16x64", BF16),
    ("sm90_half_skewed_128x128", F16),
    ("sm90_tf32_64x64", F32),
    ("sm90_tf32_skewed_16x64", F32),
    ("sm90_tf32_skewed_128x128", F32),
    ("sm90_light_64x64", BF16),
    ("sm90_light_64x64", F32),
    ("sm80_small_16x16", F32),
    ("sm80_small_48x24", BF16),
    ("sm80_tiny_4x1", F16),
    ("sm80_tf32_unaligned_64x64", F32),
]


@pytest.mark.parametrize(("name", "dtype"), DENSE_KERNELS)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 7, 1), (5, 1, 3), (67, 131, 49), (131, 5, 322)])
def test_every_layout_keeps_nan_in_its_batch_element(backend, rng, name, dtype, sizes):
    m, n, k = sizes
    a, b = host_operand(rng, (3, m, k), dtype), host_operand(rng, (3, k, n), dtype)
    a[1] = b[1] = np.nan
    flips = list(itertools.product((False, True), repeat=2))

    def products(pairs):
        options = {"kernel": name, "preferred_element_type": F32}
        return [
            jaxgemm.gemm(x, y, transpose_a=flip_a, transpose_b=flip_b, **options)
            for (x, y), (flip_a, flip_b) in zip(pairs, flips, strict=True)
        ]

    pairs = [(a.mT if flip_a else a, b.mT if flip_b else b) for flip_a, flip_b in flips]
    expected = to_float64(a[::2]) @ to_float64(b[::2])
    for out in jax.jit(products)(pairs):
        assert_close(out[::2], expected, TF32 if dtype == F32 else EXACT)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("k", [1, 37, 96, 300])
def test_a_product_decodes_exactly_as_dequantize_does(backend, rng, format, k):
    w = host_operand(rng, (3, 131, k), format)
    if w.tensor_scale is not None:
        w = jaxgemm.ScaledArray(w.values, w.scales, format, np.ones_like(w.tensor_scale))

    def decoded(w, identity):
        return [
            jaxgemm.matmul(*pair, kernel="sm90_half_64x64")
            for x in (w, jaxgemm.prepare(w))
            for pair in ((x, identity), (identity, x.mT))
        ]

    expected = to_float64(w).astype(np.float32).astype(BF16)
    for index, out in enumerate(jax.jit(decoded)(w, np.eye(k, dtype=BF16))):
        np.testing.assert_array_equal(out.mT if index % 2 else out, expected)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("sm90_fp8_block_64x64", ("fp8_1x128", "fp8_128x128")),
        ("sm90_fp8_64x128", ("mxfp4", "mxfp8")),
        ("sm90_weights4_16x64", (BF16, "nvfp4")),
        ("sm90_weights8_16x64", ("mxfp4", "mxfp8")),
    ],
)
@pytest.mark.parametrize("k", [3, 129, 1043])
def test_narrow_operands_are_padded_undecoded(backend, rng, name, kinds, k):
    a, b = (host_operand(rng, (3, n, k), kind) for n, kind in zip((9, 77), kinds, strict=True))
    out = jax.jit(lambda a, b: jaxgemm.matmul(a, b.mT, kernel=name, preferred_element_type=F32))
    assert_close(out(a, b), to_float64(a) @ to_float64(b.mT), bound_for(*kinds))
