"""Stream-K, in which idle SMs take parts of the last wave: see csrc/sm90/schedule/stream_k.h."""

import dataclasses
from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.persistent import Persistent, Tile
from jaxgemm._cuda.plan.costs import Costs
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Launch
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel, all_kernels
from jaxgemm._spec.formats import F32, ceil_div

_MAX_PARTS = 8
_HAND_OVER_K_TILES, _LEAD_K_TILES = 3, 4
_FLAG_FLOATS = 8  # A block's flags take the room of this many floats.
_LEAST_DEPTH = 1024  # With a shorter K, adding up the parts costs more than sharing saves.


class StreamK(Persistent):
    """A Choice's `splits` is the most parts that a shared tile has. They are not a cluster."""

    suffix = "streamk"

    def suits(self, gemm: Gemm) -> bool:
        may_share = not (gemm.is_grouped or gemm.spares_memory)
        return super().suits(gemm) and gemm.depth >= _LEAST_DEPTH and may_share

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        """Without sharing it is its base's kernel, so it offers that only where it cannot share."""
        whole = [x for x in super().schedules(problem, gpu, kernel) if x.splits == 1 < x.band]
        shared = [
            choice
            for x in whole
            for parts in range(2, self.most_splits(problem, x.cluster_m * x.cluster_n) + 1)
            if self.division(problem, gpu, choice := dataclasses.replace(x, splits=parts))[0]
            == parts
        ]
        return iter(shared or whole[:1])

    def most_splits(self, problem: Problem, multicast_size: int) -> int:
        is_regular = problem.may_split and not problem.row_groups
        return _MAX_PARTS if is_regular and multicast_size <= 2 else 1

    def with_workspace(self, launch: Launch, choice: Choice, gpu: Gpu) -> Launch:
        if choice.splits == 1:
            return launch
        kernel = all_kernels()[choice.kernel]
        shape = 1, 1, gpu.sm_count, kernel.tile_m * kernel.tile_n + _FLAG_FLOATS
        workspace = {**launch.workspace, "partial_sums": (shape, F32, "ijrc")}
        return dataclasses.replace(launch, workspace=workspace)

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        parts, kept = self.division(problem, gpu, choice)
        kernel, levels = all_kernels()[choice.kernel], (parts - 1).bit_length()
        time = self._time(problem, gpu, dataclasses.replace(choice, splits=1), costs, kept)
        adding = costs["stream_k_level"] + costs["stream_k_sum"] * kernel.tile_m * kernel.tile_n
        return time + costs["stream_k_latency"] + levels * adding

    def _readers(
        self, problem: Problem, gpu: Gpu, tile: Tile, choice: Choice, costs: Costs
    ) -> tuple[float, float]:
        """Its tiles never go by GPC."""
        return choice.cluster_n, choice.cluster_m

    def division(self, problem: Problem, gpu: Gpu, choice: Choice) -> tuple[int, float]:
        """A shared tile's parts, and the fraction of its tiles of K that the busiest SM keeps."""
        size = choice.cluster_m * choice.cluster_n
        tiles, clusters = choice.blocks(problem) // (size * choice.splits), gpu.sm_count // size
        owners, k_tiles = tiles % clusters, ceil_div(problem.k, self.tile_k)
        if not owners or choice.splits == 1:
            return 1, 1
        parts = min(choice.splits, max(clusters // owners, 2))
        turns = ceil_div(owners * (parts - 1), clusters - owners)
        tail = (k_tiles - (turns - 1) * _HAND_OVER_K_TILES - _LEAD_K_TILES) // (turns + parts - 1)
        if tail <= 0:
            return 1, 1
        return parts, 1 - (parts - 1) * tail / (ceil_div(tiles, clusters) * k_tiles)
