"""The kernels at their limits: huge arrays, many repeats, threads, graphs, NaN and stale memory."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda.plan.table import kernel_table
from tests.families import FAMILIES, host_operand, one_kernel_of_each_family, precision_for
from tests.reference import BF16, F32, assert_close, normal, to_float64

pytestmark = pytest.mark.gpu
each_family = pytest.mark.parametrize("name", one_kernel_of_each_family())


def forced(name):
    family = FAMILIES[kernel_table()[name].family]
    return family, lambda a, b: jaxgemm.matmul(
        a, b.mT, kernel=name, precision=family.precision, preferred_element_type=family.sums
    )


@each_family
def test_a_thousand_repeats_give_the_same_bits(rng, name):
    family, product = forced(name)
    # Few rows split K; many fill the GPU.
    operands = [host_operand(rng, (rows, 2048), family.a) for rows in (16, 1500)]
    operands.append(host_operand(rng, (1024, 2048), family.b))
    in_graph = {"xla_gpu_graph_min_graph_size": 1}

    def differences(few, many, b, first):
        outs = product(few, b), product(many, b)
        return outs, sum((out != x).sum() for out, x in zip(outs, first, strict=True))

    with precision_for(family):
        operands = jax.device_put(operands)
        first = jax.jit(differences)(*operands, (0, 0))[0]
        programs = [
            jax.jit(differences, compiler_options=options).lower(*operands, first).compile()
            for options in ({}, in_graph)
        ]

    def repeat(thread):
        with precision_for(family):
            kept, counts = [], []
            for index in range(250):
                # Copies and results that stay alive for a while make the buffers move.
                moved = jax.device_put(operands, may_alias=False) if index % 25 == 0 else operands
                outs, count = programs[thread % 2](*moved, first)
                kept, counts = [*kept[-2:], (moved, outs)], [*counts, count]
            return sum(jax.device_get(counts))

    def memory_in_use():
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    before = memory_in_use()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(repeat, range(4))) == 0
    assert memory_in_use() <= before + 2**25


def poisoned(x, index):
    if not isinstance(x, jaxgemm.ScaledArray):
        x = x.copy()
        x[index] = np.nan
        x[(*index[:-1], 0)] = np.inf
        return x
    scales = np.array(x.scales)
    scales[(*index[:-1], 0)] = np.nan
    return jaxgemm.ScaledArray(x.values, scales, x.format)


@each_family
def test_nan_and_stale_memory_reach_nothing_else(rng, name):
    family, product = forced(name)
    a, b = host_operand(rng, (3, 37, 200), family.a), host_operand(rng, (3, 75, 200), family.b)
    expected = to_float64(a) @ to_float64(b.mT)
    everything = [np.full((132, 256, 1024), np.nan, BF16)] * 2
    with precision_for(family):
        # Leaves NaN in every SM's shared memory, and in the memory that the result will take.
        jax.block_until_ready(jaxgemm.einsum("bmk,bnk->bmn", *everything))
        out = np.array(jax.jit(product)(poisoned(a, (1, 36, 199)), b))
    assert not np.isfinite(out[1, 36]).any()
    out[1, 36] = expected[1, 36]
    assert_close(out, expected, family.bound)


def repeated(rows, count):
    return jax.jit(lambda x: jnp.tile(x, (count, 1)))(rows)


def test_operands_and_results_above_2_to_the_31_elements(rng):
    # An odd period, so that a wrapped index would land on another row.
    period, count, size = 1025, 8200, 256
    rows, w = normal(rng, (period, size)), normal(rng, (size, size))
    x = repeated(rows, count)
    assert x.size > 2**31

    def check(function):
        @jax.jit
        def distance(x, rows, w):
            whole, expected = function(x, w).astype(F32), function(rows, w).astype(F32)
            return jnp.abs(whole.reshape(count, period, -1) - expected).max() / expected.max()

        assert distance(x, rows, w) < 2**-7

    def quantized(a_format, b_format, **options):
        return lambda x, w: jaxgemm.matmul(
            jaxgemm.quantize(x, a_format) if a_format else x,
            jaxgemm.quantize(w, b_format).mT,
            preferred_element_type=BF16,
            **options,
        )

    check(jaxgemm.matmul)
    check(lambda x, w: jaxgemm.matmul(x, w, kernel="sm80_half_128x128"))
    check(lambda x, w: jaxgemm.matmul(x, w, kernel="sm90_half_swapped_208x128"))
    check(lambda x, w: jaxgemm.matmul(x, w, kernel="sm90_pingpong_128x128"))
    check(quantized("fp8_1x128", "fp8_128x128"))
    check(quantized("mxfp4", "mxfp8", kernel="sm90_fp8_128x256"))
    check(quantized(None, "nvfp4", kernel="sm90_weights4_128x128"))
    check(quantized(None, "nvfp4", kernel="sm80_weights4_64x128"))
    check(lambda x, w: jaxgemm.matmul(x, w[:, :2], kernel="sm90_vector_1x128"))
    check(lambda x, w: jaxgemm.matmul(x, w, kernel="sm90_light_64x64"))
    check(lambda x, w: jaxgemm.matmul(x, w, kernel="sm80_small_32x32"))
    check(lambda x, w: jaxgemm.matmul(x, w[:, :2], kernel="sm80_tiny_4x1"))
    check(lambda x, w: jaxgemm.matmul(x, w, kernel="sm90_half_skewed_128x128"))
    check(lambda x, w: jaxgemm.matmul(jaxgemm.quantize(x, "mxfp4"), w, kernel="sm90_half_128x256"))
    check(lambda x, w: jaxgemm.dequantize(jaxgemm.quantize(x, "mxfp4"), BF16))
    check(lambda x, w: jaxgemm.axpy(2.0, x, x))
    check(lambda x, w: jaxgemm.ragged_dot(x, jnp.stack([w, w]), jnp.array([len(x) - 9, 9])))


@each_family
def test_batches_above_65535(rng, name):
    family, product = forced(name)
    a, b = (
        host_operand(rng, (67, rows, 32), kind) for rows, kind in ((2, family.a), (8, family.b))
    )
    with precision_for(family):
        many = jax.tree.map(lambda leaf: np.concatenate([leaf] * 1000), (a, b))
        expected = np.concatenate([to_float64(a) @ to_float64(b.mT)] * 1000)
        assert_close(jax.jit(product)(*many), expected, family.bound)
