"""What the planner asks of a family of kernels. Each file of `families/` has its own answers."""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import ClassVar

from jaxgemm._arrays.layer_step import Kind
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.costs import Costs, fitted_costs
from jaxgemm._cuda.plan.launch import Launch
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.product import Product
from jaxgemm._cuda.plan.table import Kernel, all_kernels

BAND_ROWS = 2048  # Of the result, that tiles walk down before they move right.


class Family(abc.ABC):
    folder: ClassVar[str]  # These two are its columns of the kernel table.
    name: ClassVar[str]
    priced_as: ClassVar[str | None] = None  # What its constants start with, if not with its name.
    backs_up_widening: ClassVar[bool] = False  # Whether it can redo what Pass.WIDEN got wrong.
    layer_step: ClassVar[Kind | None] = None
    gathers: ClassVar[int | None] = None  # As in a Product, like the next.
    sums_groups_of_blocks: ClassVar[bool] = False
    rounds_to_bf16: ClassVar[bool] = True  # Whether it does that to any scaled operand.

    @functools.cached_property
    def kernels(self) -> list[Kernel]:
        own = self.folder, self.name
        return [x for x in all_kernels().values() if (x.folder, x.family) == own]

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.is_hopper

    def suits(self, product: Product) -> bool:
        """Whether it could win, and so is worth predicting or timing. It may run far more."""
        return True

    @abc.abstractmethod
    def launches(self, product: Product, gpu: Gpu) -> Iterator[Launch]:
        """Each way in which it can run the product."""

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        yield Choice(kernel.name)

    def takes(self, problem: Problem, choice: Choice) -> bool:
        """Whether the library does. That is more than `schedules` offers, or once offered."""
        return choice == Choice(choice.kernel, band=choice.band)

    @abc.abstractmethod
    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """Microseconds. The fit passes arrays as constants, so a model may not compare them."""

    def own(self, costs: Costs) -> Callable[[str], float]:
        return lambda name: costs[f"{self.priced_as or self.name}.{name}"]


@functools.lru_cache(maxsize=4096)
def ranked(family: Family, problem: Problem, gpu: Gpu) -> list[tuple[float, Choice]]:
    """Every schedule of every kernel, with its time, the quickest first. Ties keep their order."""
    choices = (x for kernel in family.kernels for x in family.schedules(problem, gpu, kernel))
    timed = ((family.time(problem, gpu, x, fitted_costs()), x) for x in choices)
    return sorted(timed, key=lambda pair: pair[0])
