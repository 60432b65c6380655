"""Hopper's kernels for symmetric results: see csrc/sm90/store/mirroring.cuh."""

from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.persistent import Persistent, Tile
from jaxgemm._cuda.plan.costs import Costs
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel, all_kernels


class Mirroring(Persistent):
    suffix, mirrors, needs_symmetry = "mirroring", True, True

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        return filter(_makes_squares, super().schedules(problem, gpu, kernel))

    def takes(self, problem: Problem, choice: Choice) -> bool:
        return super().takes(problem, choice) and _makes_squares(choice)

    def _store_cycles(self, problem: Problem, tile: Tile, choice: Choice, costs: Costs) -> float:
        """The mirror image leaves from registers."""
        image = costs.get(f"{self.name}.image", 0.07) * tile.m * tile.n
        return super()._store_cycles(problem, tile, choice, costs) + image


def _makes_squares(choice: Choice) -> bool:
    kernel = all_kernels()[choice.kernel]
    sides = kernel.tile_m * choice.cluster_m, kernel.tile_n * choice.cluster_n
    return max(sides) % min(sides) == 0
