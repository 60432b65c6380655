"""Predicts how long each kernel takes on a problem, and picks the quickest. Needs no GPU."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.kernel_table import Kernel, kernel_table
from jaxgemm._formats import ceil_div

_LINE_BYTES = 128
_MAX_CLUSTER = 8
_BAND_ROWS = 2048
_SMS_PER_GROUP = 16
_UNEVEN_SMS = 0
_CYCLES_PER_MICROSECOND = 1700


@dataclasses.dataclass(frozen=True)
class Costs:
    shared_read: float = 0.8
    shared_write: float = 0.5
    promotion: float = 0.4
    pass_latency: float = 120
    scale_group: float = 3
    tile_latency: float = 400
    store_line: float = 1.5
    core_overlap: float = 8
    l2_bandwidth: float = 5.5e6
    sm_bandwidth: float = 1e5
    load_latency: float = 1.0
    memory_efficiency: float = 0.92
    overlap: float = 6
    split_latency: float = 0.7
    split_column: float = 1e-3
    split_element: float = 4e-5
    pair_latency: float = 0.3
    l2_power: float = 0.05


_COSTS = Costs()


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

    @property
    def least_bytes(self) -> int:
        operands = (self.a_batch * self.m + self.b_batch * self.n) * self.k * self.operand_bytes
        return operands + self.batch * self.m * self.n * self.result_bytes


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
        band = _BAND_ROWS // (kernel.tile_m * cluster_m)
        for per_sm in (1, 2) if kernel.consumers == 1 else (1,):
            # K is split only to fill the GPU: split blocks are not persistent.
            room = gpu.sm_count * per_sm // blocks
            for splits in range(1, max(min(_MAX_CLUSTER // pair, problem.steps, room), 1) + 1):
                if per_sm == 1 or blocks * splits > gpu.sm_count // 2:
                    slots = _store_slots(kernel, blocks > gpu.sm_count * per_sm)
                    yield Choice(kernel.name, cluster_m, cluster_n, splits, band, slots, per_sm)


def _store_slots(kernel: Kernel, persistent: bool) -> int:
    """Enough for a 16-bit tile to drain behind the next one. With no next one, stages matter more."""
    if not persistent:
        return 1
    return min(ceil_div(kernel.tile_n, 64) * kernel.row_passes, 4)


def predict(problem: Problem, gpu: Gpu, choice: Choice, costs: Costs = _COSTS) -> float:
    """Microseconds, apart from the launch."""
    kernel = kernel_table()[choice.kernel]
    down = ceil_div(problem.m, kernel.tile_m * choice.cluster_m) * choice.cluster_m
    across = ceil_div(problem.n, kernel.tile_n * choice.cluster_n) * choice.cluster_n
    blocks = problem.batch * down * across * choice.splits
    sms = _usable_sms(gpu, choice)
    tiles_per_sm = ceil_div(blocks, sms)
    waves = ceil_div(tiles_per_sm, choice.blocks_per_sm)
    steps = ceil_div(problem.steps, choice.splits)
    rows, cols = min(kernel.tile_m, problem.m), min(kernel.tile_n, problem.n)

    # What an SM does for one step, in cycles; and what one consumer does, with its waits.
    tensor = kernel.tile_m * kernel.tile_n / 32
    lines_read = kernel.tile_m / 64 * (64 * kernel.col_passes + kernel.tile_n)
    shared = costs.shared_read * lines_read + costs.shared_write * (rows + cols)
    serial = tensor / kernel.consumers
    if kernel.family != "half":
        promotions = 2 if kernel.family.endswith("_rows") else 1
        serial *= 1 + costs.promotion * promotions
        serial += costs.pass_latency * kernel.row_passes * kernel.col_passes
        if kernel.family == "fp8_block":
            groups = kernel.tile_n // math.gcd(kernel.tile_n, 128)
            serial += costs.scale_group * groups * kernel.row_passes
    epilogue = costs.tile_latency + costs.store_line * rows * cols * problem.result_bytes / 128
    cycles = _slowest(
        costs.core_overlap,
        tiles_per_sm * steps * tensor,
        tiles_per_sm * steps * shared,
        waves * steps * serial,
    )
    compute = (cycles + waves * epilogue) / _CYCLES_PER_MICROSECOND

    lines_fetched = steps * (rows / choice.cluster_n + cols / choice.cluster_m)
    l2 = blocks * lines_fetched * _LINE_BYTES / costs.l2_bandwidth
    intake = tiles_per_sm * steps * (rows + cols) * _LINE_BYTES / costs.sm_bandwidth
    latency = waves * steps * costs.load_latency / _stages(kernel, choice)
    memory = problem.least_bytes / (gpu.memory_bandwidth / 1e6 * costs.memory_efficiency)
    total = _slowest(costs.overlap, compute, l2, intake, latency, memory)

    if choice.splits > 1:
        total += costs.split_latency + costs.split_column * choice.splits * kernel.tile_n
        total += costs.split_element * rows * cols
    if choice.cluster_m * choice.cluster_n > 1:
        total += costs.pair_latency
    # The clock falls as the power rises, so data moved costs time even when it is hidden.
    return total + costs.l2_power * l2


def _slowest(sharpness: float, *times: float) -> float:
    """A soft maximum: two limits that are close get in each other's way."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def _usable_sms(gpu: Gpu, choice: Choice) -> int:
    """A cluster lies inside one group of SMs, and the groups differ in size."""
    size = choice.cluster_m * choice.cluster_n * choice.splits
    if size <= 2:
        return gpu.sm_count
    slots = _SMS_PER_GROUP * choice.blocks_per_sm // size * size
    return max(gpu.sm_count // _SMS_PER_GROUP * slots // choice.blocks_per_sm - _UNEVEN_SMS, size)


def _stages(kernel: Kernel, choice: Choice) -> int:
    """Roughly: csrc/sm90/params.cc lays out the shared memory."""
    lines = kernel.tile_m + kernel.tile_n
    slot_lines = 64 * kernel.consumers * choice.store_slots
    scale_lines = 0 if kernel.family in ("half", "fp8") else kernel.tile_m // 2 + 4
    free_lines = (228 // choice.blocks_per_sm - 2) * 8 - slot_lines - scale_lines
    return min(free_lines // lines, 16)
