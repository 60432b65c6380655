"""Hopper's kernels for symmetric results: see csrc/sm90/store/mirroring.cuh."""

from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.persistent import Persistent, Tile
from jaxgemm._cuda.plan.costs import Costs
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel


class Mirroring(Persistent):
    suffix, mirrors, needs_symmetry = "mirroring", True, True

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        return (x for x in super().schedules(problem, gpu, kernel) if x.makes_squares)

    def takes(self, problem: Problem, choice: Choice) -> bool:
        return super().takes(problem, choice) and choice.makes_squares

    def _store_cycles(self, problem: Problem, tile: Tile, choice: Choice, costs: Costs) -> float:
        """The mirror image leaves from registers."""
        image = costs.get(f"{self.name}.image", 0.07) * tile.m * tile.n
        return super()._store_cycles(problem, tile, choice, costs) + image
