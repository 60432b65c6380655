"""A product as one kernel sees it, and the ways to run it."""

import dataclasses
import math
from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.kernel_table import LIGHT, SCALAR, VECTOR, WARP, Kernel, kernel_table
from jaxgemm._formats import ceil_div

_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_MAX_CLUSTER = 8
_BAND_ROWS = 2048
_VECTOR_ROWS = 8  # The vector kernel reads B once for each row, so with more it never wins.
_LIGHT_DEPTH = 512  # The light kernel waits for each step's loads, so with more it seldom wins.
_MANY_MEMBERS = 256  # Enough to hide the waits of a warp that has a member to itself.
_SCALAR_ROWS = 32  # With more, even the portable kernels' tiles are full enough to win.
_SCALAR_RESULT = 2**28  # Elements. Keeps the scalar kernel's threads and strides within 32 bits.
_TEAMS = (1, 2, 4, 8, 16, 32)  # The lanes that can share a tile of the scalar kernel.
_MAX_BLOCKS = 2**30
# Only the device knows the groups' sizes. These are typical ones, as multiples of the mean.
_GROUP_SIZES = (0.32, 0.48, 0.59, 0.69, 0.78, 0.88, 0.98, 1.09, 1.22, 1.37, 1.6, 2.03)


@dataclasses.dataclass(frozen=True)
class Problem:
    families: tuple[str, ...]  # Those that can run it.
    batch: int
    m: int
    n: int
    k: int
    a_batch: int  # Distinct matrices: fewer than `batch` if the operand is shared.
    b_batch: int
    result_bytes: int
    alignments: tuple[int, ...] = (128, 128, 128)  # In bytes, of the lines of A, B and the result.
    element_bits: tuple[int, ...] = (16, 16)  # Of A and B.
    b_is_k_major: bool = True
    result_is_m_major: bool = False
    row_groups: int = 0  # Of M, each with its own B.
    may_split: bool = True  # False if only the device knows K.
    allows_portable: bool = True  # The portable kernel has no groups and no row mask.

    def rows_of_tiles(self, height: int) -> int:
        if not self.row_groups or height == 1:
            return ceil_div(self.m, height)
        groups = min(self.row_groups, self.m)
        spread = math.sqrt(1 - 1 / groups)  # The sizes add up to M, so few of them vary less.
        sizes = (round((1 + spread * (size - 1)) * self.m / groups) for size in _GROUP_SIZES)
        each = [ceil_div(size, height) for size in sizes]
        return max(ceil_div(sum(each) * groups, len(each)), ceil_div(self.m, height))

    def steps(self, kernel: Kernel) -> int:
        return ceil_div(self.k, kernel.step)

    def operands_size(self, kernel: Kernel) -> int:
        """In bytes, as is the next."""
        b_batch = min(self.b_batch, self.batch * self.m)  # An empty group reads nothing.
        a_bits, b_bits = kernel.traits.a_bits, kernel.traits.b_bits
        return (self.a_batch * self.m * a_bits + b_batch * self.n * b_bits) * self.k // 8

    @property
    def result_size(self) -> int:
        return self.batch * self.m * self.n * self.result_bytes


@dataclasses.dataclass(frozen=True)
class Choice:
    """A kernel and its schedule: see `Schedule` in csrc/common/gemm.h."""

    kernel: str
    cluster_m: int = 1
    cluster_n: int = 1
    splits: int = 1
    band: int = 1
    blocks_per_sm: int = 1

    def __str__(self) -> str:
        parts = {
            f"{self.cluster_m}x{self.cluster_n} clusters": self.cluster_m * self.cluster_n > 1,
            f"K split {self.splits} ways": self.splits > 1,
            f"{self.blocks_per_sm} blocks an SM": self.blocks_per_sm > 1,
        }
        return ", ".join([self.kernel, *(text for text, holds in parts.items() if holds)])

    def blocks(self, problem: Problem) -> int:
        kernel = kernel_table()[self.kernel]
        down = problem.rows_of_tiles(kernel.tile_m * self.cluster_m) * self.cluster_m
        across = ceil_div(problem.n, kernel.tile_n * self.cluster_n) * self.cluster_n
        return problem.batch * down * across * self.splits


def able_kernels(problem: Problem, gpu: Gpu) -> list[Kernel]:
    return [
        kernel
        for kernel in kernel_table().values()
        if kernel.family in problem.families
        and (gpu.is_hopper or not kernel.needs_hopper)
        and (problem.allows_portable or not kernel.is_portable)
    ]


def schedules(problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
    if kernel.is_portable:
        yield Choice(kernel.name, band=_BAND_ROWS // kernel.tile_m // 2)
    elif kernel.family in (LIGHT, WARP):
        yield Choice(kernel.name)
    elif kernel.family == SCALAR:
        most = min(problem.k, _MAX_BLOCKS // Choice(kernel.name).blocks(problem))
        yield from (Choice(kernel.name, splits=team) for team in _TEAMS if team <= max(most, 1))
    elif kernel.family == VECTOR:
        yield from _vector_schedules(problem, gpu, kernel)
    else:
        yield from _persistent_schedules(problem, gpu, kernel)


def has_few_rows(rows: int, groups: int = 0) -> bool:
    """Whether the vector kernel is worth weighing."""
    return rows <= _VECTOR_ROWS * max(groups, 1)


def is_shallow(depth: int) -> bool:
    """Whether the light kernel is worth weighing."""
    return depth <= _LIGHT_DEPTH


def suits_warps(members: int, depth: int) -> bool:
    """Whether the warp kernel is worth weighing."""
    return is_shallow(depth) or members >= _MANY_MEMBERS


def suits_threads(members: int, m: int, n: int, depth: int) -> bool:
    """Whether the scalar kernel is worth weighing."""
    is_small = min(m, n) <= _SCALAR_ROWS and members * m * n <= _SCALAR_RESULT
    return is_small and suits_warps(members, depth)


def _vector_schedules(problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
    room = 8 * gpu.sm_count // Choice(kernel.name).blocks(problem) if problem.may_split else 1
    for splits in (1, 2, 4, 8):
        if splits == 1 or splits <= min(room, problem.steps(kernel)):
            yield Choice(kernel.name, splits=splits)


def _persistent_schedules(problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
    for cluster_m, cluster_n in _CLUSTERS:
        if (cluster_m - 1) * kernel.tile_m >= problem.m:
            continue
        if (cluster_n - 1) * kernel.tile_n >= problem.n:
            continue
        if cluster_m > 1 and kernel.is_skewed:  # Only TMA can share a load.
            continue
        band = _BAND_ROWS // (kernel.tile_m * cluster_m)
        blocks = Choice(kernel.name, cluster_m, cluster_n).blocks(problem)
        turns = ceil_div(problem.steps(kernel), kernel.slices)
        most_splits = min(_MAX_CLUSTER // (cluster_m * cluster_n), turns)
        for per_sm in range(1, kernel.most_blocks_per_sm + 1):
            # K is split only to fill the GPU: split blocks are not persistent.
            room = gpu.sm_count * per_sm // blocks if problem.may_split else 1
            for splits in range(1, max(min(most_splits, room), 1) + 1):
                if per_sm == 1 or blocks * splits > gpu.sm_count // 2:
                    yield Choice(kernel.name, cluster_m, cluster_n, splits, band, per_sm)


def is_valid(problem: Problem, choice: Choice) -> bool:
    """Whether the library takes it. That is more than `schedules` offers, or once offered."""
    cluster = choice.cluster_m, choice.cluster_n
    if cluster not in _CLUSTERS or choice.blocks_per_sm not in (1, 2):
        return False
    kernel = kernel_table()[choice.kernel]
    if kernel.family in (VECTOR, SCALAR) and cluster != (1, 1):
        return False
    if kernel.family == SCALAR:
        return choice.splits in _TEAMS and 1 <= choice.band <= _BAND_ROWS
    if kernel.is_portable or kernel.family in (LIGHT, WARP):
        return choice == Choice(choice.kernel, band=choice.band) and 1 <= choice.band <= _BAND_ROWS
    most_splits = _MAX_CLUSTER // math.prod(cluster) if problem.may_split else 1
    return 1 <= choice.splits <= most_splits and 1 <= choice.band <= _BAND_ROWS
