"""A pure function from a product and a GPU to a plan. Every family offers, and the least wins."""

import dataclasses
from collections.abc import Iterator

from jax import lax

from jaxgemm._arrays.layer_step import Kind
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families import all_families, family_of
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import fitted_costs, steps_after, steps_before, streaming_time
from jaxgemm._cuda.plan.family import BAND_ROWS, Family, ranked
from jaxgemm._cuda.plan.launch import Launch, Plan, Step
from jaxgemm._cuda.plan.pieces import with_pieces
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.plan.product import Product
from jaxgemm._spec.formats import BF16, E4M3, F16, F32, F64

XLA = "xla"
_GUARD_MICROSECONDS = 3  # To clear a flag, and to launch a kernel that ends at once.
# What replaces the cost model's choice: a kernel's name, a kernel with its schedule, or XLA.
Pick = str | Choice | None


class CannotRun(ValueError):
    pass


def plan(product: Product, gpu: Gpu, pick: Pick = None) -> Plan:
    if product.step:
        return _with_step(product, gpu)
    if pick == XLA:
        return _by_xla(product, "it was measured to be quicker")
    if 0 in (*product.a.shape, *product.b.shape, *product.out.shape):
        return Plan(product, ())
    reason = _why_no_kernel(product, gpu)
    if best := not reason and min(offers(product, gpu, pick), key=_time, default=None):
        return best
    if pick is None:
        return _by_xla(product, reason or f"an {gpu.name} has {gpu.support}")
    able = dict.fromkeys(family for family, _ in launches(product, gpu) if not reason)
    names = [kernel.name for family in able for kernel in family.kernels]
    raise CannotRun(
        f"Kernel {str(pick)!r} cannot run this product"
        + (f": {reason}. Pass `kernel=None`." if reason else "")
        + ("" if reason else f" on an {gpu.name}. Pass `kernel=None`, or one of {names}.")
    )


def offers(product: Product, gpu: Gpu, pick: Pick = None) -> Iterator[Plan]:
    """For each way to launch the product, its quickest schedule among those that `pick` allows."""
    name = pick.kernel if isinstance(pick, Choice) else pick
    families = [family_of(name)] if name else [x for x in _families(product) if x.suits(product)]
    found = list(launches(product, gpu, families))
    for family, launch in [x for x in found if not _is_reserve(product, *x)] or found:
        problem = launch.problem
        if not isinstance(pick, Choice):
            choices = (x for _, x in ranked(family, problem, gpu) if name in (None, x.kernel))
            yield offer(product, gpu, launch, next(choices))
        elif 1 <= pick.band <= BAND_ROWS and family.takes(problem, pick):
            yield offer(product, gpu, launch, pick)


def launches(
    product: Product, gpu: Gpu, families: list[Family] | None = None
) -> Iterator[tuple[Family, Launch]]:
    if _why_no_kernel(product, gpu):
        return
    for form in (product,) if product.step else forms.as_sums(product, gpu):
        for family in _families(product) if families is None else families:
            if family.runs_on(gpu):
                for launch in family.launches(form, gpu):
                    yield from ((family, x) for x in _backed_up(launch, form, gpu))


def offer(product: Product, gpu: Gpu, launch: Launch, choice: Choice) -> Plan:
    launch, x = with_pieces(launch, choice, gpu), launch.problem
    text = f"kernel: {choice}, on {x.batch} x {x.m} x {x.n} x {x.k} (batch, M, N, K)"
    kernel = Step(text, family_of(choice.kernel).time(x, gpu, choice, fitted_costs()))
    steps = *steps_before(launch, gpu), *launch.steps, kernel, *steps_after(product, launch, gpu)
    return Plan(product, steps, launch, choice)


def _families(product: Product) -> list[Family]:
    alike = all_families(product.step.kind if product.step else None, product.gathers)
    return [x for x in alike if x.sums_groups_of_blocks or not product.sums_groups_of_blocks]


def _backed_up(launch: Launch, product: Product, gpu: Gpu) -> Iterator[Launch]:
    """Widened weights need a second launch, of the original ones, with the same results."""
    if not launch.b.tensor.is_widened:
        yield launch
        return
    for family in (x for x in _families(product) if x.backs_up_widening):
        for other in (x for x in family.launches(product, gpu) if x.out == launch.out):
            exact = offer(product, gpu, other, ranked(family, other.problem, gpu)[0][1])
            text = f"guard: {exact.choice} redoes the product if FP8 cannot hold the weights"
            steps = *launch.steps, Step(text, _GUARD_MICROSECONDS)
            yield dataclasses.replace(launch, exact=exact, steps=steps)


def _with_step(product: Product, gpu: Gpu) -> Plan:
    """With no launch, the step is composed of plain products, which have plans of their own."""
    assert product.step
    is_empty = 0 in (*product.a.shape, *product.b.shape)
    fused = None if is_empty else min(offers(product, gpu), key=_time, default=None)
    plain = plan(product.replace(step=None), gpu)
    # The products, and how many arrays of the result's size XLA then moves.
    count, arrays = {Kind.KEEP: (1, 5), Kind.GATE: (2, 3), Kind.SLOPE: (1, 5), Kind.PAIR: (2, 2)}[
        product.step.kind
    ]
    times = [streaming_time(gpu, n * product.out.bytes) for n in (arrays, 1.5)]
    apart = count * plain.microseconds + times[0] + times[1] * bool(product.step.rounding)
    if fused and plain.launch and fused.microseconds <= apart:
        return fused
    reason = "that is quicker here" if fused else "no kernel fuses these operands and sizes"
    return Plan(
        product, (Step(f"unfused: XLA runs the step between plain products, since {reason}"),)
    )


def _time(plan: Plan) -> float:
    return plan.microseconds


def _is_reserve(product: Product, family: Family, launch: Launch) -> bool:
    """Rounding an operand to bf16 would miss the bound for two in block FP8."""
    is_narrow = not family.rounds_to_bf16 and launch.a.dtype == launch.b.dtype == E4M3
    rounds = forms.arithmetic(product) is forms.Arithmetic.HALF and not is_narrow
    return launch.is_reserve or (rounds and forms.can_both_stay_narrow(product))


def _why_no_kernel(product: Product, gpu: Gpu) -> str | None:
    dense = [x.dtype for x in (product.a, product.b) if not x.format]
    if not (gpu.has_kernels or gpu.loads_ptx):
        return f"there are no kernels for an {gpu.name}"
    if any(dtype not in (BF16, F16, F32, F64) for dtype in dense):
        return f"no kernel takes {dense[0]}"
    if not isinstance(product.precision, lax.Precision) and any(x.itemsize > 2 for x in dense):
        return f"`precision` names the algorithm {product.precision}"
    return None


def _by_xla(product: Product, reason: str) -> Plan:
    return Plan(product, (Step(f"XLA: computes the product, since {reason}"),))
