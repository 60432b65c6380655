"""The planner's choices have the properties that make them fast. None of it needs a GPU."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import pytest

import jaxgemm
from jaxgemm._cuda import planner
from jaxgemm._cuda.device import H100
from jaxgemm._cuda.families import all_families, family_of
from jaxgemm._cuda.plan.costs import fitted_costs
from jaxgemm._cuda.plan.family import ranked
from jaxgemm._cuda.plan.problem import Problem
from jaxgemm._cuda.plan.product import Product, Tensor
from jaxgemm._cuda.plan.table import kernel_table
from jaxgemm._spec.formats import BF16, FORMATS, ceil_div

BLOCK_FP8 = family_of("sm90_fp8_block_128x128")
M, N, K = range(3)


def problem(m, n, k, batch=1):
    return Problem(batch, m, n, k, batch, batch, 2, element_bits=(8, 8))


def choose(case, family=BLOCK_FP8, gpu=H100):
    return ranked(family, case, gpu)[0][1]


def product(m, n, k, a=None, b=None):
    def operand(labels, shape, name, position):
        format = FORMATS.get(name)
        return Tensor(labels, shape, format.element if format else BF16, format, position=position)

    operands = operand((M, K), (m, k), a, 0), operand((N, K), (n, k), b, 1)
    return Product(*operands, Tensor((M, N), (m, n), BF16), jax.lax.Precision.DEFAULT)


def blocks(problem, choice):
    kernel = kernel_table()[choice.kernel]
    tiles = ceil_div(problem.m, kernel.tile_m) * ceil_div(problem.n, kernel.tile_n)
    return problem.batch * tiles * choice.splits


def test_names_say_what_the_table_says():
    table = kernel_table().values()
    assert [name[5:] for name in jaxgemm.kernels()] == [
        f"{k.family}_{k.tile_m}x{k.tile_n}" for k in table
    ]


@pytest.mark.parametrize("family", all_families(), ids=lambda x: x.kernels[0].name)
def test_every_problem_gets_a_schedule_it_can_run(family):
    for sizes in itertools.product((1, 100, 5000, 2**20), repeat=3):
        case = problem(*sizes)
        choice = choose(case, family)
        assert family_of(choice.kernel) is family
        assert family.takes(case, choice)
        assert choice.splits <= case.k


@pytest.mark.parametrize("formats", [(), ("fp8_1x128", "fp8_128x128")])
def test_large_products_get_large_tiles_in_pairs(formats):
    choice = planner.plan(product(10000, 12032, 9088, *formats), H100).choice
    kernel = kernel_table()[choice.kernel]
    assert kernel.tile_m * kernel.tile_n >= 128 * 192
    assert (choice.cluster_m * choice.cluster_n, choice.splits) == (2, 1)


@pytest.mark.parametrize("m", [1, 24, 100])
def test_a_small_result_splits_k_to_fill_the_gpu(m):
    case = problem(m, 2048, 32768)
    choice = choose(case)
    assert choice.splits > 1
    assert blocks(case, choice) > H100.sm_count // 2


@pytest.mark.parametrize("sms", [114, 132])
@pytest.mark.parametrize("n", [1600, 2112, 2880, 3200])
def test_tiles_fill_whole_waves(sms, n):
    case = problem(4096, n, 8192)
    choice = choose(case, gpu=dataclasses.replace(H100, sm_count=sms))
    kernel = kernel_table()[choice.kernel]
    computed = ceil_div(blocks(case, choice), sms) * sms * kernel.tile_m * kernel.tile_n
    assert case.m * case.n / computed > 0.75


def test_predictions_respect_the_hardware():
    thin, square = problem(8, 8192, 8192), problem(8192, 8192, 8192)
    assert ranked(BLOCK_FP8, thin, H100)[0][0] > 8192**2 / H100.memory_bandwidth * 1e6
    assert ranked(BLOCK_FP8, square, H100)[0][0] > 2 * 8192**3 / 1.98e15 * 1e6


@pytest.mark.hopper
def test_large_unprepared_nvfp4_is_decoded_once():
    x = jax.ShapeDtypeStruct((6144, 6144), jnp.bfloat16)
    q = jax.eval_shape(lambda x: jaxgemm.quantize(x, "nvfp4"), x)
    assert "kernel: sm90_half" in str(jaxgemm.explain(lambda a, b: a @ b.mT, q, q))


def test_a_forced_kernel_still_gets_its_best_schedule():
    thin = product(16, 1024, 16384, "fp8_1x128", "fp8_128x128")
    choice = planner.plan(thin, H100, "sm90_fp8_block_128x128").choice
    assert choice.kernel == "sm90_fp8_block_128x128"
    assert choice.splits > 1


def test_a_swapped_kernel_pays_for_scattering_a_transposed_result():
    case, family = problem(128, 4096, 128, batch=64), family_of("sm90_half_skewed_16x64")
    transposed = dataclasses.replace(case, result_is_m_major=True)
    times = [family.time(x, H100, choose(case, family), fitted_costs()) for x in (case, transposed)]
    assert times[0] < times[1]


@pytest.mark.parametrize("sizes", [(64, 1024, 1024, 128), (1, 4096, 4096, 512), (1, 64, 4096, 512)])
@pytest.mark.hopper
def test_the_light_kernel_leaves_large_or_deep_products_alone(sizes):
    batch, m, n, k = sizes
    a, b = (jax.ShapeDtypeStruct((batch, *shape), jnp.bfloat16) for shape in ((m, k), (k, n)))
    assert re.search("kernel: sm90_(half|pingpong)", str(jaxgemm.explain(jaxgemm.matmul, a, b)))


@pytest.mark.parametrize("formats", [(), (None, "mxfp4"), ("mxfp8", "mxfp8")], ids=str)
@pytest.mark.parametrize("sizes", [(3, 999, 1001), (4096, 4096, 4096)], ids=str)
def test_the_plan_is_the_least_offer_and_depends_on_nothing_else(sizes, formats):
    plan = planner.plan(product(*sizes, *formats), H100)
    offers = list(planner.offers(product(*sizes, *formats), H100))
    assert plan in offers
    assert plan.microseconds == min(offer.microseconds for offer in offers)


def test_an_offer_prices_its_copies_and_passes():
    def steps(kernel, *arguments):
        plan = planner.plan(product(*arguments), H100, kernel)
        assert plan.microseconds == sum(step.microseconds for step in plan.steps)
        return [step.text.partition(":")[0] for step in plan.steps if step.microseconds > 0]

    assert steps("sm90_half_128x128", 512, 512, 512) == ["kernel"]
    assert steps("sm90_half_128x128", 512, 512, 511) == ["padding", "padding", "kernel"]
    assert steps("sm90_half_128x128", 512, 512, 512, None, "mxfp4") == ["copy", "kernel"]
    assert steps("sm90_fp8_128x128", 512, 512, 512, "mxfp8", "mxfp4") == ["route", "kernel"]
