"""Predicts how long each kernel takes on a problem, and picks the quickest. Needs no GPU."""

import dataclasses
import functools
from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.kernel_table import Kernel, kernel_table
from jaxgemm._formats import ceil_div

_LINE_BYTES = 128
_MAX_CLUSTER = 8


@dataclasses.dataclass(frozen=True)
class Problem:
    families: tuple[str, ...]  # Those that can run it.
    batch: int
    m: int
    n: int
    k: int
    a_batch: int  # Distinct matrices: fewer than `batch` if the operand is shared.
    b_batch: int
    operand_bytes: int
    result_bytes: int

    @property
    def steps(self) -> int:
        return ceil_div(self.k * self.operand_bytes, _LINE_BYTES)


@dataclasses.dataclass(frozen=True)
class Choice:
    """A kernel and its schedule: see `Schedule` in csrc/common/gemm.h."""

    kernel: str
    cluster_m: int
    cluster_n: int
    splits: int
    band: int
    store_slots: int
    blocks_per_sm: int


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, gpu: Gpu, kernel: str | None = None) -> Choice:
    options = (c for c in candidates(problem, gpu) if kernel in (None, c.kernel))
    return min(options, key=lambda choice: predict(problem, gpu, choice))


def candidates(problem: Problem, gpu: Gpu) -> Iterator[Choice]:
    for kernel in kernel_table().values():
        if kernel.family in problem.families:
            yield from _schedules(problem, gpu, kernel)


def _schedules(problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
    down, across = ceil_div(problem.m, kernel.tile_m), ceil_div(problem.n, kernel.tile_n)
    for cluster_m, cluster_n in ((1, 1), (2, 1), (1, 2)):
        if cluster_m > down or cluster_n > across:
            continue
        pair = cluster_m * cluster_n
        blocks = problem.batch * ceil_div(down, cluster_m) * ceil_div(across, cluster_n) * pair
        band = max(2048 // (kernel.tile_m * cluster_m), 1)
        for per_sm in (1, 2) if kernel.tile_m == 64 else (1,):
            most = min(_MAX_CLUSTER // pair, problem.steps, max(gpu.sm_count * per_sm // blocks, 1))
            for splits in range(1, most + 1):
                slots = 1 if splits > 1 else 2 if kernel.tile_m in (64, 192) else 4
                yield Choice(kernel.name, cluster_m, cluster_n, splits, band, slots, per_sm)


def predict(problem: Problem, gpu: Gpu, choice: Choice) -> float:
    kernel = kernel_table()[choice.kernel]
    down = ceil_div(problem.m, kernel.tile_m * choice.cluster_m) * choice.cluster_m
    across = ceil_div(problem.n, kernel.tile_n * choice.cluster_n) * choice.cluster_n
    waves = ceil_div(problem.batch * down * across * choice.splits, gpu.sm_count)
    lines = min(kernel.tile_m, problem.m) / choice.cluster_n + kernel.tile_n / choice.cluster_m
    step = kernel.tile_m * kernel.tile_n / 32 + lines
    return waves * (step * ceil_div(problem.steps, choice.splits) + 1000) + 1500 * (
        choice.splits > 1
    )
