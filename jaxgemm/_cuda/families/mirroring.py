"""Hopper's kernels for symmetric results: see csrc/sm90/store/mirroring.cuh."""

import dataclasses
from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.persistent import Persistent, Tile
from jaxgemm._cuda.plan.costs import Costs
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel, all_kernels


class Mirroring(Persistent):
    suffix, mirrors, needs_symmetry = "mirroring", True, True

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        return (x for x in super().schedules(problem, gpu, kernel) if x.makes_squares)

    def takes(self, problem: Problem, choice: Choice) -> bool:
        return super().takes(problem, choice) and choice.makes_squares

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """Only half of `c` is read. What the copier warps do shows only after the last tile."""
        problem = dataclasses.replace(problem, c_bytes=problem.c_bytes // 2)
        if not self._uses_copiers(problem, choice):
            return super().time(problem, gpu, choice, {**costs, "fuse_c": 2 * costs["fuse_c"]})
        kernel = all_kernels()[choice.kernel]
        tail = costs["mirror_tail"] * kernel.tile_m * kernel.tile_n
        return super().time(problem, gpu, choice, {**costs, "fuse_c": costs["mirror_c"]}) + tail

    def _store_cycles(self, problem: Problem, tile: Tile, choice: Choice, costs: Costs) -> float:
        path = "copiers" if self._uses_copiers(problem, choice) else "registers"
        path = "swapped" if self.swapped else path
        image = costs[f"mirror_{path}"] * tile.m * tile.n * problem.result_bytes
        return super()._store_cycles(problem, tile, choice, costs) + image

    def _uses_copiers(self, problem: Problem, choice: Choice) -> bool:
        """See csrc/sm90/store/mirror_copier.cuh."""
        fits = problem.result_bytes == 2 and problem.alignments[2] >= 16 and choice.splits == 1
        return fits and self.name == "half_mirroring"
