"""Predicts how long each kernel takes on a problem, and picks the quickest. Needs no GPU."""

import functools
import json
import math
from collections.abc import Iterator, Mapping
from importlib import resources

from jaxgemm._cuda import light_model, scalar_model, vector_model, warp_model
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.kernel_table import LIGHT, SCALAR, VECTOR, WARP, Kernel, kernel_table
from jaxgemm._cuda.problem import Choice, Problem, able_kernels, schedules
from jaxgemm._formats import ceil_div

_LINE_BYTES = 128
_CYCLES_PER_MICROSECOND = 1700
_SHARED_KILOBYTES = 228
_SHORT_STEPS = 24
_PORTABLE_STEP_LATENCY = 400  # Cycles.
# A cluster of more than two blocks lies inside one of these groups of SMs, of an H100's 132.
_SM_GROUPS = (8, 16, 16, 16, 16, 16, 18, 18)
_OWN_MODELS = {
    VECTOR: vector_model.limits,
    LIGHT: light_model.limits,
    WARP: warp_model.limits,
    SCALAR: scalar_model.limits,
}

Costs = Mapping[str, float]


@functools.cache
def fitted_costs() -> Costs:
    """The model's constants, which `python -m benchmarks.calibrate` fits to measurements."""
    return json.loads(resources.files(__package__).joinpath("costs.json").read_text())


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, gpu: Gpu, kernel: str | None = None) -> Choice:
    return min(candidates(problem, gpu, kernel), key=lambda choice: predict(problem, gpu, choice))


def candidates(problem: Problem, gpu: Gpu, name: str | None = None) -> Iterator[Choice]:
    """Those of one kernel, or else of all that are built for this GPU, if any is."""
    able = able_kernels(problem, gpu)
    native = [kernel for kernel in able if kernel.needs_hopper] or able
    if "fp8_block" in problem.families:  # The other does the same, and more.
        native = [kernel for kernel in native if kernel.family != "fp8_rows"]
    for kernel in native if name is None else [kernel_table()[name]]:
        yield from schedules(problem, gpu, kernel)


def least_time(problem: Problem, gpu: Gpu) -> float:
    return predict(problem, gpu, choose(problem, gpu))


def streaming_time(gpu: Gpu, size: float) -> float:
    """Microseconds for a kernel that only moves `size` bytes."""
    return 2 + size / (0.85 * gpu.memory_bandwidth / 1e6)


def repacking_time(gpu: Gpu, size: float) -> float:
    return streaming_time(gpu, size) if size else 0


def plain_fp4_time(time: float, rows: int, is_nvfp4: bool) -> float:
    """What FP4 weights add to their kernel's `time` if not prepared. Tall tiles hide most of it."""
    share = (0.15 if rows <= 128 else 0.04) + 0.12 * is_nvfp4
    return share * (time - fitted_costs()["launch"])


def guarding_time(gpu: Gpu, problem: Problem) -> float:
    """Of the MX route's launches, besides its product. A warp shifts a row; an SM guards 64."""
    rows = problem.batch * (problem.m + problem.n)
    shift = streaming_time(gpu, 1.5 * rows * problem.k) + (rows + problem.k) / 3000
    return shift + 4.5 + 2.2 * ceil_div(problem.batch * ceil_div(problem.m, 64), gpu.sm_count)


def predict(problem: Problem, gpu: Gpu, choice: Choice, costs: Costs | None = None) -> float:
    """Microseconds. A kernel may have a factor of its own, for what the model does not explain."""
    costs = costs or fitted_costs()
    return _modelled(problem, gpu, choice, costs) * costs.get(choice.kernel, 1)


def _modelled(problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
    """The slowest of the cores, L2, an SM's intake, load latency and memory."""
    kernel = kernel_table()[choice.kernel]
    if kernel.family in _OWN_MODELS:
        fixed, limits = _OWN_MODELS[kernel.family](problem, gpu, choice, costs)
        return fixed + _slowest(_of_family(costs, kernel, "overlap"), *limits)
    traits, blocks = kernel.traits, choice.blocks(problem)
    tiles_per_sm = _tiles_per_sm(gpu, choice, blocks)
    waves = ceil_div(tiles_per_sm, choice.blocks_per_sm)
    steps = ceil_div(problem.steps(kernel), choice.splits)
    rows, cols = min(kernel.tile_m, problem.m), min(kernel.tile_n, problem.n)
    a_skew, b_skew = (_skew_cost(x, costs, "load") for x in problem.alignments[:2])
    if kernel.is_skewed:
        b_skew = _of_family(costs, kernel, "load")
    written = problem.result_size * _store_cost(problem, kernel, costs)
    read = problem.operands_size(kernel)
    memory = (read + written) / gpu.memory_bandwidth * 1e6
    memory *= _scatter_cost(problem, kernel, choice, costs) / costs["memory_efficiency"]
    if kernel.is_skewed:
        memory *= _of_family(costs, kernel, "memory")
    tensor = kernel.tile_m * kernel.tile_n * kernel.step / traits.rate
    if kernel.is_portable:
        # Small tiles load more for each multiplication, and a lone block cannot hide its waits.
        step = tensor * (1 + 16 / kernel.tile_m + 16 / kernel.tile_n)
        cycles = (steps + 8) * max(tiles_per_sm * step + 100, _PORTABLE_STEP_LATENCY)
        return costs["launch"] + _slowest(
            costs["overlap"], cycles / _CYCLES_PER_MICROSECOND, memory
        )

    a_bytes = rows * kernel.step * traits.a_bits / 8
    loaded_cols = cols if problem.b_is_k_major else min(_whole_slabs(kernel), problem.n)
    b_bytes = loaded_cols * kernel.step * traits.b_bits / 8
    own = functools.partial(_of_family, costs, kernel)
    # Edge tiles load less, and in one family their idle consumers multiply nothing.
    in_use = _share_in_use(problem, kernel, choice)
    working = in_use if kernel.family == "half" else 1
    # A pair keeps the pace of its upper block.
    pace = working if choice.cluster_m == 1 else 1
    cycles = _slowest(
        costs["core_overlap"],
        steps * _with_edges(tiles_per_sm, pace) * tensor * own("tensor"),
        steps * tiles_per_sm * _issue_cycles(kernel, costs),
        ceil_div(steps, kernel.slices) * waves * _serial_cycles(kernel, tensor, costs),
    )
    cycles += waves * (own("tile_latency") + _store_cycles(problem, kernel, choice, costs))
    cycles += (tiles_per_sm - waves) * costs["shared_sm_tile"]
    cycles += waves * costs["second_pass"] * (kernel.row_passes - 1)

    fetched = steps * (a_bytes * a_skew / choice.cluster_n + b_bytes * b_skew / choice.cluster_m)
    l2 = in_use * blocks * fetched / costs["l2_bandwidth"]
    intake = _with_edges(tiles_per_sm, in_use) * steps * (a_bytes + b_bytes) / costs["sm_bandwidth"]
    # Loads queue behind the stores.
    wait = costs["load_latency"] + costs["write_latency"] * written / (written + read)
    wait += costs["group_latency"] * bool(problem.row_groups)  # Few tiles share a B: most miss L2.
    latency = waves * steps * wait / (_stages(kernel, choice, steps) - 1)
    # The limits overlap better in a long tile, whose pipeline settles.
    overlap = costs["overlap"] + costs["settled_overlap"] * steps / (steps + _SHORT_STEPS)
    total = _slowest(overlap, cycles / _CYCLES_PER_MICROSECOND, l2, intake, latency, memory)

    # The blocks of a large cluster are spread unevenly, the more so where two fit in an SM.
    cluster = choice.cluster_m * choice.cluster_n * choice.splits
    if cluster > 2:
        total *= costs["crowded_cluster" if choice.blocks_per_sm > 1 else "large_cluster"]
    if choice.splits > 1:
        total += costs["split_block"] * choice.splits
        total += costs["split_latency"] + costs["split_column"] * choice.splits * kernel.across
    if choice.cluster_m * choice.cluster_n > 1:
        total = total * own("pair") + costs["pair_latency"]
    # The clock falls as the power rises, so work costs time even when it is hidden.
    busy = working * blocks * steps * tensor / gpu.sm_count / _CYCLES_PER_MICROSECOND
    total += costs["l2_power"] * l2 + own("power") * busy
    total += costs["group_start"] * bool(problem.row_groups)  # The first loads wait for the sizes.
    return total + costs["launch"] + costs["tile_start"] * kernel.tile_m * kernel.tile_n


def _of_family(costs: Costs, kernel: Kernel, name: str) -> float:
    return costs[f"{kernel.family}.{name}"]


def _store_cycles(problem: Problem, kernel: Kernel, choice: Choice, costs: Costs) -> float:
    """Of one tile: for each line, and for each column, which every warp must walk."""
    alignment = problem.alignments[2]
    if not kernel.traits.swapped:
        path = "store" if alignment >= 16 else "row_store"
    elif problem.result_is_m_major and choice.splits == 1:
        path = "scattered_store"
    elif kernel.across > 32 and (alignment >= 8 or problem.result_bytes == 4):
        path = "sector_store"
    else:
        path = "direct_store"
    cols = ceil_div(min(kernel.tile_n, problem.n), 64) * 64
    lines = min(kernel.tile_m, problem.m) * cols * problem.result_bytes / _LINE_BYTES
    walked = kernel.across if kernel.traits.swapped else cols * kernel.row_passes
    return costs[path] * lines + costs[f"{path}_column"] * walked


def _store_cost(problem: Problem, kernel: Kernel, costs: Costs) -> float:
    """Of a byte of the result. It is higher off a sector, and in the widest aligned rows."""
    width = min(kernel.tile_n, problem.n) * problem.result_bytes / _LINE_BYTES
    alignment = math.gcd(problem.alignments[2], kernel.tile_n * problem.result_bytes)
    is_wide = alignment >= _LINE_BYTES and width >= 4
    cost = 1 + costs["store_off_sector"] * (alignment < 32) + costs["wide_store"] * is_wide
    if alignment < 32 and kernel.traits.swapped and problem.result_bytes == 4:
        cost += costs["float_store_off_sector"]
    return cost + costs["third_consumer_store"] * (kernel.consumers == 3)


def _scatter_cost(problem: Problem, kernel: Kernel, choice: Choice, costs: Costs) -> float:
    """Memory is quickest in long runs, and a cluster reads only its own width of an N-major B."""
    if problem.b_is_k_major:
        return 1
    lines = kernel.tile_n * choice.cluster_n * kernel.traits.b_bits / 8 / _LINE_BYTES
    share = problem.n / (problem.m + problem.n)
    return 1 + share * costs["short_run"] * _skew_cost(problem.alignments[1], costs, "run") / lines


def _share_in_use(problem: Problem, kernel: Kernel, choice: Choice) -> float:
    """Of the consumers' rows in all the tiles, the share that has some of the result."""
    if kernel.traits.swapped:
        return 1
    height, span = kernel.tile_m // kernel.consumers, kernel.tile_m * choice.cluster_m
    return problem.rows_of_tiles(height) * height / (problem.rows_of_tiles(span) * span)


def _with_edges(tiles: int, share: float) -> float:
    """The busiest SM's work, in whole tiles. Only with several does it get its share of edges."""
    return 1 + (tiles - 1) * share


def _issue_cycles(kernel: Kernel, costs: Costs) -> float:
    """What one step takes of shared memory and the CUDA cores, which all consumers share."""
    passes = kernel.consumers * kernel.row_passes
    each = _of_family(costs, kernel, "issue_pass") * kernel.col_passes
    each += _of_family(costs, kernel, "issue_column") * kernel.across
    return passes * (each * kernel.step / kernel.traits.step + costs["issue_step"])


def _serial_cycles(kernel: Kernel, tensor: float, costs: Costs) -> float:
    """What one step takes one consumer, with its waits."""
    cycles = tensor / kernel.consumers * _of_family(costs, kernel, "serial")
    passes = kernel.row_passes * kernel.col_passes * kernel.step / kernel.traits.step
    cycles += _of_family(costs, kernel, "pass_latency") * passes
    if kernel.family == "fp8_block":
        groups = kernel.tile_n // math.gcd(kernel.tile_n, 128)
        cycles += costs["scale_group"] * groups * kernel.row_passes
    return cycles


def _slowest(sharpness: float, *times: float) -> float:
    """A soft maximum: two limits that are close get in each other's way."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def _tiles_per_sm(gpu: Gpu, choice: Choice, blocks: int) -> int:
    size, per_sm = choice.cluster_m * choice.cluster_n * choice.splits, choice.blocks_per_sm
    if size <= 2:
        return ceil_div(blocks, gpu.sm_count)
    resident = sum(sms * per_sm // size * size for sms in _SM_GROUPS) * gpu.sm_count // 132
    waves, rest = divmod(blocks, resident)
    return waves * per_sm + ceil_div(rest * per_sm, resident)


def _skew_cost(alignment: int, costs: Costs, name: str) -> float:
    """How much more a byte costs in rows that start off a cache line, or even off a sector."""
    return (
        1
        + costs[f"{name}_off_line"] * (alignment < 128)
        + costs[f"{name}_off_sector"] * (alignment < 32)
    )


def _whole_slabs(kernel: Kernel) -> int:
    """The rows of B that a stage has room for, and loads if B is N-major."""
    return ceil_div(kernel.tile_n, 64) * 64 if kernel.family == "half" else kernel.tile_n


def _stages(kernel: Kernel, choice: Choice, steps: int) -> int:
    """Roughly: csrc/sm90/params.cc lays out the shared memory."""
    traits = kernel.traits
    stage = (
        (kernel.tile_m * traits.a_bits + _whole_slabs(kernel) * traits.b_bits) * kernel.step // 8
    )
    stores = 0 if traits.swapped else kernel.tile_m * ceil_div(kernel.tile_n, 64) * _LINE_BYTES
    if steps <= _SHORT_STEPS:
        stores //= kernel.row_passes
    scales = (
        (128 if kernel.tile_n >= 192 else 64) * kernel.tile_m
        if kernel.family.endswith(("block", "rows"))
        else 0
    )
    free = (_SHARED_KILOBYTES // choice.blocks_per_sm - 2) * 1024 - stores - scales
    return min(free // stage, 12)
