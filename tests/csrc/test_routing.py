"""The kernels of a layer of experts, against the same steps in plain JAX on the CPU."""

import jax
import numpy as np
import pytest
from jax import lax

from jaxgemm._cuda.device import H100
from jaxgemm._cuda.plan import pieces
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._primitives.expert_steps import KernelSteps, Steps
from jaxgemm._spec.axes import grouped_axes
from tests.families import always_gather, force, host_operand
from tests.reference import BF16, F32, assert_close, same_bits, to_float64

pytestmark = pytest.mark.gpu


def both(function, count, rounding, *arrays):
    options = count, 256, rounding, lax.Precision.DEFAULT
    wanted = jax.jit(function, static_argnums=0)(
        Steps(*options), *jax.device_put(arrays, jax.devices("cpu")[0])
    )
    return jax.jit(function, static_argnums=0)(KernelSteps(*options, H100), *arrays), wanted


def choices(rng, tokens, k, count):
    """Skewed, with idle experts, and with some choices of none."""
    experts = (rng.random((tokens, k)) ** 3 * (count + 2) - 1.01).round().astype(np.int32)
    return np.where(experts == 1, 0, experts), rng.random((tokens, k), F32)


@pytest.mark.parametrize("rounding", [None, "exact_up"])
@pytest.mark.parametrize(
    ("tokens", "k", "count", "d"),
    [(1, 1, 1, 8), (33, 3, 32, 1160), (700, 9, 1024, 136), (70000, 2, 5, 8)],
)
def test_sorting_and_spreading_give_the_same_bits(rng, tokens, k, count, d, rounding):
    def run(steps, experts, scores, x):
        order, rows = steps.sort(experts, scores, 128 if rounding else 1, x, None)
        return order, rows, steps.rows(-x, order), steps.columns(x, order)

    x = host_operand(rng, (tokens, d), BF16)
    x[-1, :2] = 3.39e38, 1e-30
    jax.tree.map(same_bits, *both(run, count, rounding, *choices(rng, tokens, k, count), x))


@pytest.mark.parametrize("k", [1, 6])
def test_combining(rng, k):
    def run(steps, experts, scores, y, biases):
        order, _ = steps.sort(experts, scores, 1, y[0, :50], None)
        return steps.combine(y, order.rows), steps.combine(y, order.rows, scores, experts, biases)

    arrays = (host_operand(rng, shape, BF16) for shape in ((1, 50 * k, 264), (7, 264)))
    for actual, wanted in zip(*both(run, 7, None, *choices(rng, 50, k, 7), *arrays), strict=True):
        assert_close(actual, to_float64(wanted), 1e-3)


@pytest.mark.parametrize(
    ("role", "choice"),
    [
        *(("rows", Choice("sm90_half_gathering_128x256", *x)) for x in ((), (2,), (2, 1, 3))),
        *(("lhs", Choice("sm90_half_gathering_128x256", x)) for x in (1, 2)),
        *(("rhs", Choice("sm90_half_b_gathering_256x128", 1, x)) for x in (1, 2)),
        ("narrow", Choice("sm90_fp8_block_128x256", 2)),
        ("narrow", Choice("sm90_fp8_block_128x128")),
        ("narrow", Choice("sm90_fp8_rows_128x128", 1, 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("in_pieces", [False, True])
def test_products(rng, monkeypatch, role, choice, in_pieces):
    rounding = "exact_up" if role == "narrow" else None

    def run(steps, experts, scores, x, w):
        order, rows = steps.sort(experts, scores, 128 if rounding else 1, x, None)
        if role == "rows":
            return steps.product(rows, w, order, grouped_axes(False))
        other = Steps.columns(steps, x[:, :264] ** 2, order)
        operands = steps.columns(x, order), other
        return steps.outer_product(*operands[:: -1 if role == "rhs" else 1], order)

    monkeypatch.setattr(pieces, "_LEAST_WORK", 0 if in_pieces else np.inf)
    always_gather(monkeypatch)
    force(monkeypatch, choice)
    arrays = (host_operand(rng, shape, BF16) for shape in ((1500, 424), (1, 40, 424, 520)))
    actual, wanted = both(run, 40, rounding, *choices(rng, 1500, 3, 40), *arrays)
    assert_close(actual, to_float64(wanted), 4e-3)
