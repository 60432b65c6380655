"""Every kernel with a layer's step, forced, against the same step composed on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._api.multiply import stored
from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._cuda.families import family_of
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import all_kernels
from jaxgemm._portable.quantize import quantize
from jaxgemm._primitives.product import bind
from jaxgemm._program.gating import Gating
from jaxgemm._program.op import in_plain_jax
from jaxgemm._program.product import Product, Weight
from jaxgemm._program.softmax import Objective
from jaxgemm._program.steps.add import Add
from jaxgemm._program.steps.column_sums import ColumnSums
from jaxgemm._program.steps.exponentials import Exponentials
from jaxgemm._program.steps.gate import Gate
from jaxgemm._program.steps.gate_gradient import (
    GateGradient,
    QuantizedGateGradient,
    QuantizingGateGradient,
)
from jaxgemm._program.steps.pre_activation import SavePreActivation
from jaxgemm._program.steps.quantize import QuantizeRows
from jaxgemm._spec.axes import Axes
from jaxgemm._spec.formats import FP8_ROWS
from tests.families import FAMILIES, STEP_KERNELS, force, host_operand
from tests.layers.reference import PLAIN
from tests.reference import BF16, F32, assert_close, cuda_text, same_bits, to_float64

AXES = Axes((0, 1), (2, 1), (0, 2))
GATINGS = Gating("silu"), Gating("gpt_oss", 1.3), Gating("gelu"), Gating("relu", 2.0)
UNGATED = [Gating(name, has_gate=False) for name in ("silu", "gelu_exact", "gelu", "relu")]
TRANSPOSING = "sm90_fp8_block_transposing_128x256"
WITHOUT_STEP = [TRANSPOSING, *(name for name in all_kernels() if "residual" in name)]
CPU = jax.devices("cpu")[0]


def case(rng, name, gating, m, n, k, saves=True, rounding=None, format=None):
    """A Product for the kernel."""
    (kind,) = family_of(name).step_lists[0]
    if not family_of(name).has_gate:
        gating = UNGATED[GATINGS.index(gating)]
    if kind is QuantizingGateGradient:
        m, n = m + -m % 16, n + -n % 128
    family = FAMILIES[all_kernels()[name].family.rpartition("_")[0]]

    def weight(activation=None, **shapes):
        terms = {name: host_operand(rng, shape, BF16) for name, shape in shapes.items()}
        return Weight(values(), AXES.rhs, Epilogue(**terms, activation=activation))

    def values():
        dense, own = rng.standard_normal((n, k), np.float32) / k**0.5, format or family.b
        if not isinstance(own, str):
            return dense.astype(own)
        with jax.default_device(CPU):
            q = jaxgemm.quantize(dense, own, zero_points="int" in own)
            return jax.device_get(jaxgemm.prepare(q))._blocks

    def rows():
        return stored(host_operand(rng, (m, k), family.a), ())[0]

    inputs, weights = [rows()], [weight()]
    if kind is Add:
        steps, inputs, weights = [Add()], [*inputs, rows()], [*weights, weight()]
    elif kind is SavePreActivation:
        steps, weights = [kind("gelu")], [weight("gelu", bias=(1, n), c=(m, n))]
    elif kind is Exponentials:
        labels = rng.integers(-1, n - 3, (m, 1), np.int32)
        offsets = host_operand(rng, (m, 1), F32)
        objective = Objective(n, gating.limit, label_smoothing=0.1 * saves)
        steps, weights = (
            [kind(labels, n - 3, objective, offsets)],
            [weight(bias=(1, n))],
        )
    elif kind is QuantizingGateGradient:
        steps = [kind(None, host_operand(rng, (m, n), BF16), None, gating, "exact_up", saves)]
    elif kind is GateGradient:
        g, u = (host_operand(rng, (m, n), BF16) for _ in "gu")
        steps = [kind(g if gating.has_gate else None, u, None, gating)]
        steps += [ColumnSums((-2,))] * (saves and not gating.has_gate)
    else:
        steps = [Gate(gating, saves), *[QuantizeRows(rounding)] * bool(rounding)]
        weights = [weight(bias=(1, n)) if saves else weight() for _ in range(1 + gating.has_gate)]
    described = AXES.lhs, AXES.out, np.dtype(BF16), jax.lax.Precision.DEFAULT
    return Product(tuple(inputs), tuple(weights), *described, tuple(steps))


def without_step(rng, name, m, n, k, dtype=BF16):
    """A Product for a kernel that has a store of its own."""
    options = AXES, np.dtype(dtype), jax.lax.Precision.DEFAULT
    if name == TRANSPOSING:
        with jax.default_device(CPU):
            rows = (quantize(host_operand(rng, (x, k), BF16), FP8_ROWS, "exact_up") for x in (m, n))
            return Product.of(*jax.device_get(list(rows)), *options, coarse_scales=True)
    family, n = FAMILIES[all_kernels()[name].family.removesuffix("_residual")], n + -n % 8
    a, b = (
        stored(host_operand(rng, (x, k), kind), ())[0] for x, kind in ((m, family.a), (n, family.b))
    )
    c, bias = (
        host_operand(rng, shape, BF16) * np.array(k**0.5, BF16) for shape in ((m, n), (1, n))
    )
    return Product.of(a, b, *options, epilogue=Epilogue(c=c, bias=bias if m % 2 else None))


def splits_k(name):
    return family_of(name).most_splits(Problem(1, 1, 1, 1, 1, 1, 2), 1) > 1


def run(choice, product):
    with pytest.MonkeyPatch.context() as patch:
        force(patch, choice)
        return jax.jit(bind)(product)


def on_cpu(product):
    return jax.jit(in_plain_jax)(jax.device_put(product, CPU))


def check(choice, product):
    assert_alike(run(choice, product), on_cpu(product))


def assert_alike(outputs, wanted):
    """A number that was rounded the other way may get the next code in FP8."""
    for actual, expected in zip(outputs, wanted, strict=True):
        if isinstance(expected, Blocks):
            assert_close(decoded(actual), decoded(expected), 2e-2)
        elif expected is not None:
            assert_close(actual, to_float64(expected), 6e-3)


def decoded(blocks):
    return to_float64(jaxgemm.ScaledArray._wrap(jax.device_get(blocks), False))


@pytest.mark.parametrize("name", STEP_KERNELS)
def test_the_planner_and_the_handler_take_them(backend, rng, monkeypatch, name):
    product = case(rng, name, GATINGS[1], 9, 128, 256)
    wanted = on_cpu(product)
    force(monkeypatch, Choice(name))
    assert_alike(jax.jit(bind)(product), wanted)
    assert backend == "emulated" or name in cuda_text(bind, product)


@pytest.mark.gpu
@pytest.mark.parametrize("name", STEP_KERNELS)
def test_edges_and_schedules(rng, name):
    rows, cols = all_kernels()[name][-2:]
    cases = (
        ((1, 1, 1), (1, 8, 160)),
        ((2, 1, 1), (2 * rows + 5, cols + 24, 416)),
        ((1, 2, 3), (rows + 1, 3 * cols // 2 - 8, 1184)),
        ((1, 1, 1), (5 * rows, 30 * cols, 288)),  # Several tiles for each block.
    )
    for index, (schedule, sizes) in enumerate(cases):
        gating = GATINGS[(index + 1) % 4]
        schedule = schedule if splits_k(name) else schedule[:2]
        check(Choice(name, *schedule), case(rng, name, gating, *sizes, saves=index != 2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("sm90_weights4_gated_16x64", "nvfp4"),
        ("sm90_weights8_gated_64x128", "fp8_128x128"),
        ("sm90_weights8_gated_16x64", "fp8_row"),
        ("sm90_integers4_gated_16x128", "int4_1x32"),
        ("sm90_fp8_block_gated_128x256", "fp8_row"),
    ],
)
def test_other_formats(rng, name, format):
    check(Choice(name), case(rng, name, GATINGS[0], 40, 328, 1440, format=format))


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(
    ("name", "n"),
    [("gated_128x256", 384), ("activating_128x256", 9088), ("activating_128x128", 9088)],
)
def test_the_hidden_rows_are_quantized_as_quantize_would(name, n, splits):
    choice, outs = Choice(f"sm90_fp8_block_{name}", splits=splits), []
    for rounding in (None, "exact_up"):
        rng = np.random.default_rng(0)
        outs.append(
            run(choice, case(rng, choice.kernel, GATINGS[0], 601, n, 512, True, rounding))[0]
        )
    wanted = quantize(jax.device_put(outs[0], CPU), FP8_ROWS, "exact_up")
    jax.tree.map(same_bits, outs[1], wanted)


@pytest.mark.parametrize("name", WITHOUT_STEP)
def test_the_planner_and_the_handler_take_those_without_a_step(backend, rng, name):
    check(Choice(name), without_step(rng, name, 7, 33, 200))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"), [*((x, BF16) for x in WITHOUT_STEP), (TRANSPOSING, F32)]
)
def test_edges_and_schedules_without_a_step(rng, name, dtype):
    cases = ((2, 1, 1), (520, 388, 512)), ((1, 2, 1 + splits_k(name)), (301, 130, 1280))
    for schedule, sizes in (*cases, ((1, 1, 1), (641, 7680, 160))):
        check(Choice(name, *schedule), without_step(rng, name, *sizes, dtype))


@pytest.mark.parametrize("gating", [*GATINGS, Gating("gelu_exact"), *UNGATED], ids=repr)
@pytest.mark.parametrize("shape", [(256, 384), (2, 70, 200)])
def test_the_quantized_gate_gradient(backend, rng, gating, shape):
    g, u, dh = (host_operand(rng, shape, BF16) for _ in range(3))
    step = GateGradient(g if gating.has_gate else None, u, None, gating)
    outputs = jax.jit(bind)(QuantizedGateGradient(step, dh, "exact_up", sums_columns=True))
    found = gating.backward(*jax.tree.map(jnp.asarray, (step.g, u, dh)))
    hidden, *gradients = map(to_float64, found[::-1])
    wanted = [*(form for x in gradients for form in (x, x.mT)), hidden.mT]
    for blocks, dense in zip(outputs, wanted, strict=False):
        assert_close(jaxgemm.dequantize(jaxgemm.ScaledArray._wrap(blocks, False), F32), dense, 3e-2)
    for sums, dense in zip(outputs[len(wanted) :], gradients, strict=True):
        assert_close(sums, dense.sum(-2, keepdims=True), 6e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("gating", UNGATED, ids=str)
def test_an_activation_and_its_derivative_across_bf16(gating):
    """The products are by the identity. The bounds tell the two GELUs apart."""
    x = np.arange(2**16, dtype=np.uint16).view(BF16).reshape(-1, 128)
    size = np.abs(x.astype(F32))
    x = np.where((size > 1e-30) & (size < 1e18), x, np.zeros_like(x))
    options = np.eye(128, dtype=BF16), AXES, np.dtype(BF16), jax.lax.Precision.DEFAULT
    forward = Product.of(x, *options, steps=(Gate(gating, saves=True),))
    backward = Product.of(np.ones_like(x), *options, steps=(GateGradient(None, x, None, gating),))
    (hidden, u), (derivative,) = (
        run(Choice(f"sm90_half_{family}_128x128"), product)
        for family, product in (("activating", forward), ("differentiating", backward))
    )
    same_bits(u, x)
    with jax.enable_x64(), jax.default_device(CPU):
        wanted = jax.jvp(PLAIN[gating.name], (to_float64(x),), (np.ones(x.shape),))
    for actual, exact, bound in zip((hidden, derivative), wanted, (1.5e-4, 4e-4), strict=True):
        np.testing.assert_allclose(to_float64(actual), exact, 2**-8, bound)
