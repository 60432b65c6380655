"""What the planner asks of a family of kernels. Each file of `families/` has its own answers."""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import ClassVar

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.costs import Costs, fitted_costs
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Launch
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel, all_kernels
from jaxgemm._program.steps.step import Step

StepLists = tuple[tuple[type[Step], ...], ...]
BAND_ROWS = 2048  # Tiles walk down this many rows of the result before they move right.


class Family(abc.ABC):
    folder: ClassVar[str]  # These two are its columns of the kernel table.
    name: ClassVar[str]
    priced_as: ClassVar[str | None] = None  # Its constants have this prefix, or else its name.
    backs_up_widening: ClassVar[bool] = False  # Whether it can redo what Rewrite.WIDEN got wrong.
    step_lists: ClassVar[StepLists] = ((),)  # It can fuse each of these lists of steps.
    gathers: ClassVar[int | None] = None  # This and the next mean what they do in a Gemm.
    sums_groups_of_blocks: ClassVar[bool] = False
    takes_complex: ClassVar[bool] = False
    rounds_to_bf16: ClassVar[bool] = True  # Whether it rounds a scaled operand to bf16.
    mirrors: ClassVar[bool] = False  # Whether it computes only half of a symmetric result.
    needs_symmetry: ClassVar[bool] = False  # Whether it can compute no other result.
    # In these it rounds both operands alike, and sums every element in one order unless K is split.
    # So a Gram matrix that it computes in full is exactly symmetric as it is.
    commutes_in: ClassVar[tuple[Arithmetic, ...]] = ()

    def __init_subclass__(cls) -> None:
        """A derived family may sum in another order, so it must state `commutes_in` for itself."""
        cls.commutes_in = vars(cls).get("commutes_in", ())

    @functools.cached_property
    def kernels(self) -> list[Kernel]:
        own = self.folder, self.name
        return [x for x in all_kernels().values() if (x.folder, x.family) == own]

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.is_hopper

    def is_built_for(self, gemm: Gemm) -> bool:
        """Steps, gathering and groups of blocks are compiled into a kernel."""
        if gemm.is_complex and not self.takes_complex:
            return False
        fuses = tuple(map(type, gemm.steps)) in self.step_lists and gemm.gathers == self.gathers
        if self.needs_symmetry and not gemm.symmetry:
            return False
        return fuses and (self.sums_groups_of_blocks or not gemm.sums_groups_of_blocks)

    def suits(self, gemm: Gemm) -> bool:
        """Whether it could win, and so is worth predicting or timing. It may run far more."""
        return True

    @abc.abstractmethod
    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        """Yields each way in which the family can run the product."""

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        yield Choice(kernel.name)

    def takes(self, problem: Problem, choice: Choice) -> bool:
        """Whether the library accepts the choice. Old exports hold more than `schedules` offers."""
        return choice == Choice(choice.kernel, band=choice.band)

    def with_workspace(self, launch: Launch, choice: Choice, gpu: Gpu) -> Launch:
        """Adds the workspace that only some schedules need."""
        return launch

    @abc.abstractmethod
    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """Predicts microseconds. The fit passes arrays as constants, so never compare those."""

    def own(self, costs: Costs) -> Callable[[str], float]:
        return lambda name: costs[f"{self.priced_as or self.name}.{name}"]


@functools.lru_cache(maxsize=4096)
def ranked(family: Family, problem: Problem, gpu: Gpu) -> list[tuple[float, Choice]]:
    """Every schedule of every kernel, with its time, the quickest first. Ties keep their order."""
    choices = (x for kernel in family.kernels for x in family.schedules(problem, gpu, kernel))
    timed = ((family.time(problem, gpu, x, fitted_costs()), x) for x in choices)
    return sorted(timed, key=lambda pair: pair[0])
