"""The planner's choices have the properties that make them fast. None of it needs a GPU."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import pytest

import jaxgemm
from jaxgemm._cuda import lower, offers, planner
from jaxgemm._cuda.device import H100
from jaxgemm._cuda.families import all_families, family_of
from jaxgemm._cuda.plan.costs import fitted_costs
from jaxgemm._cuda.plan.family import ranked
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import kernel_table
from jaxgemm._program.product import Product
from jaxgemm._spec.axes import Axes
from jaxgemm._spec.formats import BF16, ceil_div
from tests.families import NEVER_RAN, force
from tests.reference import cuda_text, custom_calls

BLOCK_FP8 = family_of("sm90_fp8_block_128x128")
M, N, K = range(3)


def problem(m, n, k, batch=1):
    return Problem(batch, m, n, k, batch, batch, 2, element_bits=(8, 8))


def choose(case, family=BLOCK_FP8, gpu=H100):
    return ranked(family, case, gpu)[0][1]


def product(m, n, k, a=None, b=None, kernel=None):
    def operand(shape, format):
        dense = jax.ShapeDtypeStruct(shape, BF16)
        return (
            jax.eval_shape(lambda x: jaxgemm.quantize(x, format)._blocks, dense)
            if format
            else dense
        )

    options = {"dtype": BF16, "precision": jax.lax.Precision.DEFAULT, "kernel": kernel}
    return Product.of(
        operand((m, k), a), operand((n, k), b), axes=Axes((M, K), (N, K), (M, N)), **options
    )


def blocks(problem, choice):
    kernel = kernel_table()[choice.kernel]
    tiles = ceil_div(problem.m, kernel.tile_m) * ceil_div(problem.n, kernel.tile_n)
    return problem.batch * tiles * choice.splits


def test_names_say_what_the_table_says():
    table = kernel_table().values()
    assert [name[5:] for name in kernel_table()] == [
        f"{k.family}_{k.tile_m}x{k.tile_n}" for k in table
    ]


@pytest.mark.parametrize(
    "family",
    [x for x in all_families() if not x.kernels[0].is_for_layers],
    ids=lambda x: x.kernels[0].name,
)
def test_every_problem_gets_a_schedule_it_can_run(family):
    for sizes in itertools.product((1, 100, 5000, 2**20), repeat=3):
        case = problem(*sizes)
        choice = choose(case, family)
        assert family_of(choice.kernel) is family
        assert family.takes(case, choice)
        assert choice.splits <= case.k


@pytest.mark.parametrize("formats", [(), ("fp8_1x128", "fp8_128x128")])
def test_large_products_get_large_tiles_in_pairs(formats):
    choice = planner.plan(product(10000, 12032, 9088, *formats), H100).offer.choice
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
    thin = product(16, 1024, 16384, "fp8_1x128", "fp8_128x128", "sm90_fp8_block_128x128")
    choice = planner.plan(thin, H100).offer.choice
    assert choice.kernel == "sm90_fp8_block_128x128"
    assert choice.splits > 1


def test_a_swapped_kernel_pays_for_scattering_a_transposed_result():
    case, family = problem(128, 4096, 128, batch=64), family_of("sm90_half_skewed_16x64")
    transposed = dataclasses.replace(case, result_is_m_major=True)
    times = [family.time(x, H100, choose(case, family), fitted_costs()) for x in (case, transposed)]
    assert times[0] < times[1]


@pytest.mark.parametrize("sizes", [(4, 1024, 1024, 128), (1, 4096, 4096, 512), (1, 64, 4096, 512)])
@pytest.mark.hopper
def test_the_light_kernel_leaves_large_or_deep_products_alone(sizes):
    batch, m, n, k = sizes
    a, b = (jax.ShapeDtypeStruct((batch, *shape), jnp.bfloat16) for shape in ((m, k), (k, n)))
    assert re.search("kernel: sm90_(half|pingpong)", str(jaxgemm.explain(jaxgemm.matmul, a, b)))


@pytest.mark.parametrize("formats", [(), (None, "mxfp4"), ("mxfp8", "mxfp8")], ids=str)
@pytest.mark.parametrize("sizes", [(3, 999, 1001), (4096, 4096, 4096)], ids=str)
def test_the_plan_is_the_least_offer_and_depends_on_nothing_else(sizes, formats):
    plan = planner.plan(product(*sizes, *formats), H100)
    found = list(offers.offers(Gemm.of(product(*sizes, *formats)), H100))
    assert plan.offer in found
    assert plan.microseconds == min(offer.microseconds for offer in found)


def test_an_offer_prices_its_copies_and_passes():
    def work(kernel, *arguments):
        plan = planner.plan(product(*arguments, kernel=kernel), H100)
        assert plan.microseconds == sum(x.microseconds for x in plan.work)
        return [x.text.partition(":")[0] for x in plan.work if x.microseconds > 0]

    assert work("sm90_half_128x128", 512, 512, 512) == ["kernel"]
    assert work("sm90_half_128x128", 512, 512, 511) == ["padding", "padding", "kernel"]
    assert work("sm90_half_128x128", 512, 512, 512, None, "mxfp4") == ["copy", "kernel"]
    assert work("sm90_fp8_128x128", 512, 512, 512, "mxfp8", "mxfp4") == ["route", "kernel"]


def plan_of(function, *shapes):
    token = lower.lowered.set(plans := [])
    cuda_text(function, *(jax.ShapeDtypeStruct(shape, BF16) for shape in shapes))
    lower.lowered.reset(token)
    return plans[-1]


def kernels_of(plan):
    own = [plan.offer.choice.kernel] if plan.offer else []
    return own + [name for part in plan.parts for name in kernels_of(part)]


def experts(x, *weights):
    return jaxgemm.moe(x, jnp.zeros((len(x), 8), int), x[:, :8], *weights)


@pytest.mark.parametrize(
    ("layer", "batch", "family"),
    [(jaxgemm.mlp, (), "half_gated"), (experts, (128,), "half_gathering_gated")],
)
@pytest.mark.hopper
def test_fusing_and_gathering_go_by_price(monkeypatch, layer, batch, family):
    shapes = (16384, 2048), (*batch, 2048, 512), (*batch, 2048, 512), (*batch, 512, 2048)
    cheap = plan_of(lambda *x: layer(*x), *shapes)
    assert kernels_of(cheap)[0].startswith(f"sm90_{family}_")

    monkeypatch.setitem(fitted_costs(), f"{family}.factor", 5)
    ranked.cache_clear()
    dear = plan_of(lambda *x: layer(*x), *shapes)
    ranked.cache_clear()
    assert family not in str(kernels_of(dear)) and dear.microseconds > cheap.microseconds


@pytest.mark.hopper
def test_explain_gives_a_time_for_every_custom_call():
    def step(*arrays):
        out, pullback = jax.vjp(lambda *x: experts(*x[:3], x[3].mT), *arrays)
        dx, *others = pullback(out)
        return jaxgemm.quantize(dx, "mxfp8"), others

    types = [jax.ShapeDtypeStruct(shape, BF16) for shape in ((64, 256), *[(8, 256, 512)] * 3)]
    text, calls = str(jaxgemm.explain(step, *types)), custom_calls(cuda_text(step, *types))
    assert len(re.findall(r"(kernel: .*|a kernel runs it); predicted", text)) == len(calls) > 9


def test_a_forced_kernel_that_cannot_run_fails(monkeypatch):
    force(monkeypatch, Choice("sm80_f32_128x64"))
    with pytest.raises(AssertionError, match="cannot run"):
        planner.plan(product(8, 8, 8), H100)
    assert NEVER_RAN.pop().kernel == "sm80_f32_128x64"


@pytest.mark.parametrize(
    ("m", "a", "b", "family"),
    [
        (1, None, "int4_1x128", "coarse_integers4"),
        (1, None, "int4_1x32", "integers4"),
        (512, None, "int4_1x128", "integers4"),
        (16, "fp8_row", "mxfp4", "weights4"),
        (512, "fp8_row", "mxfp4", "fp8_row_weights4"),
        (4096, "fp8_row", "mxfp4", "fp8"),
    ],
)
def test_the_rows_decide_where_four_bits_meet_their_scales(m, a, b, family):
    plan = planner.plan(product(m, 8192, 8192, a, b), H100)
    assert family_of(plan.offer.choice.kernel).name == family
