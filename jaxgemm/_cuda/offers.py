"""What the families of kernels offer for one Gemm, with the price of each offer."""

import dataclasses
import itertools
from collections.abc import Iterator

from jax import lax

from jaxgemm._arrays.limits import MAX_TILES
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families import all_families, family_of
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import fitted_costs, work_after, work_before
from jaxgemm._cuda.plan.family import BAND_ROWS, Family, ranked
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Launch, Offer, Work
from jaxgemm._cuda.plan.layout import folds
from jaxgemm._cuda.plan.mirroring import with_mirroring
from jaxgemm._cuda.plan.pieces import with_pieces
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.plan.table import current_name
from jaxgemm._spec.errors import CannotRun
from jaxgemm._spec.formats import BF16, C64, E4M3, F16, F32, F64

XLA, EINSUM = "xla", "einsum"
_GUARD_MICROSECONDS = 3  # It clears a flag, and launches a kernel that ends at once.
# A pick overrules the cost model: a kernel's name, a kernel with its schedule, XLA or EINSUM.
Pick = str | Choice | None


def refusal(gemm: Gemm, gpu: Gpu, pick: Pick) -> CannotRun:
    reason = why_no_kernel(gemm, gpu)
    able = dict.fromkeys(family for family, _ in launches(gemm, gpu, all_families()))
    names = [kernel.name for family in able for kernel in family.kernels]
    start = f"Kernel {str(pick)!r} cannot run this product"
    if reason:
        return CannotRun(f"{start}: {reason}. Pass `kernel=None`.")
    return CannotRun(f"{start} on an {gpu.name}. Pass `kernel=None`, or one of {names}.")


def offers(gemm: Gemm, gpu: Gpu, pick: Pick = None) -> Iterator[Offer]:
    """Offers each launch with its quickest schedule, among those that `pick` allows."""
    name = pick.kernel if isinstance(pick, Choice) else pick and current_name(pick)
    families = [family_of(name)] if name else all_families()
    families = [x for x in families if x.is_built_for(gemm) and (name or x.suits(gemm))]
    found = list(launches(gemm, gpu, families))
    for family, launch in [x for x in found if not _is_reserve(gemm, *x)] or found:
        problem = launch.problem
        if not isinstance(pick, Choice):
            choices = (x for _, x in ranked(family, problem, gpu) if name in (None, x.kernel))
            choices = (x for x in choices if x.blocks(problem) <= MAX_TILES)
            yield from (offer(gemm, gpu, launch, x) for x in itertools.islice(choices, 1))
        elif 1 <= pick.band <= BAND_ROWS and family.takes(problem, pick):
            yield offer(gemm, gpu, launch, pick)


def launches(gemm: Gemm, gpu: Gpu, families: list[Family]) -> Iterator[tuple[Family, Launch]]:
    if why_no_kernel(gemm, gpu):
        return
    for form in (gemm,) if gemm.steps else (x for y in folds(gemm) for x in forms.as_sums(y, gpu)):
        for family in (x for x in families if x.is_built_for(gemm) and x.runs_on(gpu)):
            for launch in with_mirroring(family, form, gpu):
                yield from ((family, x) for x in _backed_up(launch, form, gpu))


def offer(gemm: Gemm, gpu: Gpu, launch: Launch, choice: Choice) -> Offer:
    family, x = family_of(choice.kernel), launch.problem
    launch = family.with_workspace(with_pieces(launch, choice, gpu), choice, gpu)
    text = f"kernel: {choice}, on {x.batch} x {x.m} x {x.n} x {x.k} (batch, M, N, K)"
    kernel = Work(text, family.time(x, gpu, choice, fitted_costs()))
    work = *work_before(launch, gpu), *launch.work, kernel, *work_after(gemm, launch, gpu)
    return Offer(gemm, work, launch, choice)


def _backed_up(launch: Launch, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
    """Widening may be inexact, so a second launch stands ready to use the original weights."""
    if not launch.b.tensor.is_widened:
        yield launch
        return
    for family in (x for x in all_families() if x.backs_up_widening and x.is_built_for(gemm)):
        for other in (x for x in family.launches(gemm, gpu) if x.out == launch.out):
            exact = offer(gemm, gpu, other, ranked(family, other.problem, gpu)[0][1])
            text = f"guard: {exact.choice} redoes the product if FP8 cannot hold the weights"
            work = *launch.work, Work(text, _GUARD_MICROSECONDS)
            yield dataclasses.replace(launch, exact=exact, work=work)


def _is_reserve(gemm: Gemm, family: Family, launch: Launch) -> bool:
    """Whether it is a last resort. Rounding two FP8 operands to bf16 would miss their bound."""
    is_narrow = not family.rounds_to_bf16 and launch.a.dtype == launch.b.dtype == E4M3
    rounds = forms.arithmetic(gemm) is forms.Arithmetic.HALF and not is_narrow
    return launch.is_reserve or (rounds and forms.can_both_stay_narrow(gemm))


def why_no_kernel(gemm: Gemm, gpu: Gpu) -> str | None:
    dense = [x.dtype for x in (gemm.a, gemm.b) if not x.format]
    if not (gpu.has_kernels or gpu.loads_ptx):
        return f"there are no kernels for an {gpu.name}"
    takes = (
        (F32, C64)
        if gemm.out.dtype == C64 and dense[1:] and gemm.is_complex
        else (BF16, F16, F32, F64)
    )
    if any(dtype not in takes for dtype in dense):
        return f"no kernel takes {dense[0]}"
    if not isinstance(gemm.precision, lax.Precision) and any(x.itemsize > 2 for x in dense):
        return f"`precision` names the algorithm {gemm.precision}"
    return None
