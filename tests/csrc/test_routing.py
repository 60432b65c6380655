"""The kernels of a layer of experts, against the same Ops in plain JAX on the CPU."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

from jaxgemm._cuda import lower
from jaxgemm._cuda.device import H100
from jaxgemm._cuda.plan import pieces
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._program.conversions import Quantize
from jaxgemm._program.op import in_plain_jax
from jaxgemm._program.product import Product, _copied
from jaxgemm._program.routing import Combine, Gathered, Sort, Spread
from jaxgemm._spec.axes import Axes, grouped_axes, swap_last_two
from jaxgemm._spec.formats import FP8_ROWS, FP8_SQUARES
from tests.families import force, host_operand
from tests.reference import BF16, F32, assert_close, same_bits, to_float64

pytestmark = pytest.mark.gpu


def both(program, *arrays):
    on_cpu = jax.device_put(arrays, jax.devices("cpu")[0])
    wanted = jax.jit(functools.partial(program, in_plain_jax))(*on_cpu)
    return jax.jit(functools.partial(program, functools.partial(lower.run, gpu=H100)))(
        *arrays
    ), wanted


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
    def program(run, experts, scores, x):
        order, rows = run(Sort(experts, scores, count, 128 if rounding else 1, x, rounding))
        spread = Spread(-x, order.tokens, order.rows, rounding)
        return order, rows, run(spread), run(spread.replace(x=x, transposed=bool(rounding)))

    x = host_operand(rng, (tokens, d), BF16)
    x[-1, :2] = 3.39e38, 1e-30
    jax.tree.map(same_bits, *both(program, *choices(rng, tokens, k, count), x))


@pytest.mark.parametrize("k", [1, 6])
def test_combining(rng, k):
    def program(run, experts, scores, y, biases):
        rows = run(Sort(experts, scores, 7, 1))[0].rows
        return run(Combine(y[0], rows)), run(Combine(y[0], rows, scores, experts, biases))

    arrays = (host_operand(rng, shape, BF16) for shape in ((1, 50 * k, 264), (7, 264)))
    for actual, wanted in zip(*both(program, *choices(rng, 50, k, 7), *arrays), strict=True):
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

    def program(run, experts, scores, x, w):
        order, _ = run(Sort(experts, scores, 40, 128 if rounding else 1))
        first, axes = Gathered(x, order.tokens), grouped_axes(False if role == "rows" else None)
        if rounding:
            first = run(Spread(x, order.tokens, None, rounding, True))
            axes = Axes(swap_last_two(axes.lhs), swap_last_two(axes.rhs), axes.out)
        second = in_plain_jax(Spread(x[:, :264] ** 2, order.tokens, None, rounding, bool(rounding)))
        operands = (first, w) if role == "rows" else (first, second)[:: -1 if role == "rhs" else 1]
        options = {"dtype": np.dtype(BF16), "precision": lax.Precision.DEFAULT}
        options |= {"group_sizes": order.sizes[None], "coarse_scales": bool(rounding)}
        return run(Product.of(*operands, axes=axes, **options))[0]

    monkeypatch.setattr(pieces, "_LEAST_WORK", 0 if in_pieces else np.inf)
    force(monkeypatch, choice)
    arrays = (host_operand(rng, shape, BF16) for shape in ((1500, 424), (1, 40, 424, 520)))
    actual, wanted = both(program, *choices(rng, 1500, 3, 40), *arrays)
    assert_close(actual, to_float64(wanted), 4e-3)


@pytest.mark.parametrize("schedule", [(), (2,), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("d", [400, 4880])
def test_gathered_rows_in_fp8_give_the_bits_of_copied_ones(rng, monkeypatch, schedule, d):
    """The longer rows have more scales than the kernel's slots hold at once."""

    def product(kernel, rows):
        force(monkeypatch, Choice(f"sm90_{kernel}_128x256", *schedule))

        def program(run, experts, scores, x, w):
            order, _ = run(Sort(experts, scores, 5, 1))
            a, b = run(Quantize(x, FP8_ROWS, "up"))[0], run(Quantize(w, FP8_SQUARES, "up"))[0]
            a = rows(run, Gathered(a, order.tokens))
            options = {"group_sizes": order.sizes[None], "precision": lax.Precision.DEFAULT}
            return run(Product.of(a, b, grouped_axes(True), np.dtype(BF16), **options))[0]

        return jax.jit(functools.partial(program, functools.partial(lower.run, gpu=H100)))(*arrays)

    x, w = (host_operand(rng, s, BF16) for s in ((300, d), (1, 5, 264, d)))
    arrays = *choices(rng, 300, 3, 5), x * np.exp2(rng.integers(-9, 9, (300, 1))).astype(BF16), w
    gathered = product("fp8_block_gathering", lambda _, x: x)
    same_bits(gathered, product("fp8_block", _copied))
