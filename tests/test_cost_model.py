"""The cost model's choices have the properties that make them fast. None of it needs a GPU."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import pytest

import jaxgemm
from jaxgemm._cuda import cost_model
from jaxgemm._cuda.device import H100
from jaxgemm._cuda.kernel_table import kernel_table
from jaxgemm._cuda.problem import Problem, is_valid
from jaxgemm._formats import ceil_div

FAMILIES = sorted({kernel.family for kernel in kernel_table().values()})


def problem(m, n, k, batch=1, family="fp8_block"):
    return Problem((family,), batch, m, n, k, batch, batch, 2)


def blocks(problem, choice):
    kernel = kernel_table()[choice.kernel]
    tiles = ceil_div(problem.m, kernel.tile_m) * ceil_div(problem.n, kernel.tile_n)
    return problem.batch * tiles * choice.splits


def test_names_say_what_the_table_says():
    table = kernel_table().values()
    assert [name[5:] for name in jaxgemm.kernels()] == [
        f"{k.family}_{k.tile_m}x{k.tile_n}" for k in table
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_problem_gets_a_schedule_it_can_run(family):
    for sizes in itertools.product((1, 100, 5000, 2**20), repeat=3):
        case = problem(*sizes, family=family)
        choice = cost_model.choose(case, H100)
        assert kernel_table()[choice.kernel].family == family
        assert is_valid(case, choice)
        assert choice.splits <= case.steps(kernel_table()[choice.kernel])


@pytest.mark.parametrize("family", ["half", "fp8_block"])
def test_large_products_get_large_tiles_in_pairs(family):
    choice = cost_model.choose(problem(10000, 12000, 9000, family=family), H100)
    kernel = kernel_table()[choice.kernel]
    assert kernel.tile_m * kernel.tile_n >= 128 * 192
    assert (choice.cluster_m * choice.cluster_n, choice.splits) == (2, 1)


@pytest.mark.parametrize("m", [1, 24, 100])
def test_a_small_result_splits_k_to_fill_the_gpu(m):
    case = problem(m, 2048, 32768)
    choice = cost_model.choose(case, H100)
    assert choice.splits > 1
    assert blocks(case, choice) > H100.sm_count // 2


@pytest.mark.parametrize("sms", [114, 132])
@pytest.mark.parametrize("n", [1600, 2112, 2880, 3200])
def test_tiles_fill_whole_waves(sms, n):
    case = problem(4096, n, 8192)
    choice = cost_model.choose(case, dataclasses.replace(H100, sm_count=sms))
    kernel = kernel_table()[choice.kernel]
    computed = ceil_div(blocks(case, choice), sms) * sms * kernel.tile_m * kernel.tile_n
    assert case.m * case.n / computed > 0.8


def test_predictions_respect_the_hardware():
    thin, square = problem(8, 8192, 8192), problem(8192, 8192, 8192)
    for choice in cost_model.candidates(thin, H100):
        assert cost_model.predict(thin, H100, choice) > 8192**2 / H100.memory_bandwidth * 1e6
    for choice in cost_model.candidates(square, H100):
        assert cost_model.predict(square, H100, choice) > 2 * 8192**3 / 1.98e15 * 1e6


def test_large_unprepared_nvfp4_is_decoded_once():
    x = jax.ShapeDtypeStruct((6144, 6144), jnp.bfloat16)
    q = jax.eval_shape(lambda x: jaxgemm.quantize(x, "nvfp4"), x)
    assert "kernel: sm90_half" in str(jaxgemm.explain(lambda a, b: a @ b.mT, q, q))


def test_a_forced_kernel_still_gets_its_best_schedule():
    choice = cost_model.choose(problem(16, 1024, 16384), H100, "sm90_fp8_block_128x128")
    assert choice.kernel == "sm90_fp8_block_128x128"
    assert choice.splits > 1


def test_a_swapped_kernel_pays_for_scattering_a_transposed_result():
    case = problem(128, 4096, 128, batch=64, family="half_skewed")
    choice = cost_model.choose(case, H100)
    transposed = dataclasses.replace(case, result_is_m_major=True)
    assert cost_model.predict(transposed, H100, choice) > cost_model.predict(case, H100, choice)


@pytest.mark.parametrize("sizes", [(64, 1024, 1024, 128), (1, 4096, 4096, 512), (1, 64, 4096, 512)])
def test_the_light_kernel_leaves_large_or_deep_products_alone(sizes):
    batch, m, n, k = sizes
    a, b = (jax.ShapeDtypeStruct((batch, *shape), jnp.bfloat16) for shape in ((m, k), (k, n)))
    assert "kernel: sm90_half" in str(jaxgemm.explain(jaxgemm.matmul, a, b))
