"""What the families of Hopper's persistent kernel share: its schedules and its cost model."""

import functools
import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.costs import CYCLES_PER_MICROSECOND, Costs, slowest
from jaxgemm._cuda.plan.family import BAND_ROWS, Family
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel, all_kernels
from jaxgemm._spec.formats import ceil_div

LINE_BYTES = 128
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))
_MAX_CLUSTER = 8
_SHARED_KILOBYTES = 228
_FEW_K_TILES = 24
# An H100's 132 SMs form these groups, and a cluster of more than two blocks lies inside one.
_SM_GROUPS = (8, 16, 16, 16, 16, 16, 18, 18)


class Tile(NamedTuple):
    """How csrc/sm90/tile_shape.h and a mainloop divide a kernel's tile."""

    m: int
    n: int
    tile_k: int  # One stage holds this many elements of K.
    across: int  # This is the side that wgmma does not take in units of 64.
    consumers: int  # Each slice has this many consumer warpgroups.
    row_passes: int
    stage_cols: int  # A stage holds this many rows of B, and loads them all if B is N-major.
    col_passes: int = 1
    slices: int = 1  # So many sets of consumers take turns at the tiles of K.
    ping_pong_consumers: int = 1  # So many take turns at whole tiles.
    runs_ahead: bool = False  # A consumer starts a tile of K before the last one has ended.
    slot_bytes: int = 0  # The result leaves through this much shared memory.
    scale_bytes: int = 0
    scale_groups: int = 0  # A consumer applies the scales of so many groups of columns.


class Persistent(Family):
    folder = "sm90"
    bits: ClassVar[tuple[int, int]]  # A's elements come first, and then B's.
    tile_k: ClassVar[int]  # Most tiles hold this many elements of K in a stage.
    rate: ClassVar[int]  # An SM's tensor cores do this many multiply-adds in a cycle.
    swapped: ClassVar[bool] = False  # B takes wgmma's 64-row side, through registers.
    skips_idle_rows: ClassVar[bool] = False  # A consumer past the last row multiplies nothing.
    loads_b: ClassVar[bool] = True  # Whether TMA loads B. Only TMA can multicast a load.

    def tile(self, kernel: Kernel) -> Tile:
        m, n = kernel.tile_m, kernel.tile_n
        down, across = (n, m) if self.swapped else (m, n)
        passes = 2 if down == 256 and not self.swapped else 1
        slots = 0 if self.swapped else m * ceil_div(n, 64) * LINE_BYTES
        return Tile(m, n, self.tile_k, across, down // (64 * passes), passes, n, slot_bytes=slots)

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        tile = self.tile(kernel)
        turns = ceil_div(ceil_div(problem.k, tile.tile_k), tile.slices)
        has_one_consumer = tile.consumers * tile.slices * tile.ping_pong_consumers == 1
        for down, across in _CLUSTERS:
            is_half_empty = (down - 1) * tile.m >= problem.m or (across - 1) * tile.n >= problem.n
            if is_half_empty or (down > 1 and not self.loads_b):
                continue
            band = BAND_ROWS // (tile.m * down)
            blocks = Choice(kernel.name, down, across).blocks(problem)
            if down * across > 2 and blocks > gpu.sm_count:  # Such blocks are not persistent.
                continue
            most_splits = min(self.most_splits(problem, down * across), turns)
            for per_sm in (1, 2) if has_one_consumer else (1,):
                # K is split only to fill the GPU: split blocks are not persistent.
                most_blocks = gpu.sm_count * per_sm // blocks
                for splits in range(1, max(min(most_splits, most_blocks), 1) + 1):
                    if per_sm == 1 or (blocks * splits > gpu.sm_count // 2 and down * across < 4):
                        yield Choice(kernel.name, down, across, splits, band, per_sm)

    def takes(self, problem: Problem, choice: Choice) -> bool:
        cluster = choice.cluster_m, choice.cluster_n
        if cluster not in _CLUSTERS or choice.blocks_per_sm not in (1, 2):
            return False
        return 1 <= choice.splits <= self.most_splits(problem, math.prod(cluster))

    def most_splits(self, problem: Problem, multicast_size: int) -> int:
        return _MAX_CLUSTER // multicast_size if problem.may_split else 1

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        return self._time(problem, gpu, choice, costs)

    def _time(
        self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs, kept: float = 1
    ) -> float:
        """The time is the slowest of the cores, L2, an SM's intake, load latency and memory.

        The busiest SM keeps the fraction `kept` of its tiles of K, and idle ones take the rest.
        """
        own, tile = self.own(costs), tile_of(self, choice.kernel)
        blocks, is_grouped = choice.blocks(problem), bool(problem.row_groups)
        tiles_per_sm = _tiles_per_sm(gpu, choice, blocks)
        waves = ceil_div(tiles_per_sm, choice.blocks_per_sm)
        k_tiles = ceil_div(ceil_div(problem.k, tile.tile_k), choice.splits)
        a_skew, b_skew = (_skew_cost(x, costs, "load") for x in problem.alignments[:2])
        is_ragged = tile.n % 64 != 0  # Most of its rows then start inside a cache line.
        b_skew += costs["ragged_load"] * (is_ragged and not problem.b_is_k_major)
        read = problem.operands_size
        written = problem.result_size * self._write(problem, tile, costs)
        written *= problem.result_size / (problem.result_size + costs["kept_in_l2"])
        memory = (read + written) / gpu.memory_bandwidth * 1e6
        memory *= self._scatter(problem, tile, choice, costs) / costs["memory_efficiency"]
        memory *= 1 + costs["reread"] * _reread_fraction(problem, tile, choice)
        if not self.loads_b:
            b_skew, memory = own("load"), memory * own("memory")

        tensor = tile.m * tile.n * tile.tile_k / self.rate
        cols = min(tile.n if problem.b_is_k_major else tile.stage_cols, problem.n)
        a_bytes = k_tiles * min(tile.m, problem.m) * tile.tile_k * self.bits[0] / 8
        b_bytes = k_tiles * cols * tile.tile_k * self.bits[1] / 8
        # Edge tiles load less. A pair keeps the pace of its upper block.
        in_use = 1 if self.swapped else _fraction_in_use(problem, tile, choice)
        working = in_use if self.skips_idle_rows else 1
        pace = working if choice.cluster_m == 1 else 1
        # Each tile of K takes this much of shared memory and the CUDA cores, which consumers share.
        length = tile.tile_k / self.tile_k
        issue = (own("issue_pass") * tile.col_passes + own("issue_column") * tile.across) * length
        issue = tile.consumers * tile.row_passes * (issue + costs["issue_k_tile"])
        # It takes one consumer this long, with its waits.
        serial = own("pass_latency") * tile.col_passes * length
        serial = tile.row_passes * (serial + costs["scale_group"] * tile.scale_groups)
        serial += tensor / tile.consumers * own("serial")
        serial *= own("ahead") if tile.runs_ahead else 1
        cycles = kept * slowest(
            costs["core_overlap"],
            k_tiles * _with_edges(tiles_per_sm, pace) * tensor * own("tensor"),
            k_tiles * tiles_per_sm * issue,
            ceil_div(k_tiles, tile.slices) * waves * serial,
        )
        end = own("tile_latency") + self._store_cycles(problem, tile, choice, costs)
        end += _fusion_cycles(problem, tile, costs)
        if tile.ping_pong_consumers > 1:
            # Only the last tile's end shows, unless it outlasts a mainloop.
            in_turns = (cycles + waves * end) / tile.ping_pong_consumers
            cycles = slowest(own("overlap"), cycles, in_turns) + end
        else:
            cycles += waves * (end + costs["second_pass"] * (tile.row_passes - 1))
        cycles += (tiles_per_sm - waves) * costs["shared_sm_tile"]
        # A family with a step or a gather has its base's constants, and three of its own.
        cycles = cycles * costs.get(f"{self.name}.cycles", 1)

        a_readers, b_readers = self._readers(problem, gpu, tile, choice, costs)
        fetched = a_bytes * a_skew / a_readers + b_bytes * b_skew / b_readers
        l2 = in_use * blocks * fetched / costs["l2_bandwidth"]
        intake = kept * _with_edges(tiles_per_sm, in_use) * (a_bytes + b_bytes)
        intake = intake / costs["sm_bandwidth"]
        # Loads queue behind the stores. In groups few tiles share a B, so most miss L2.
        wait = costs["load_latency"] + costs["write_latency"] * written / (written + read)
        wait += costs["group_latency"] * is_grouped
        latency = kept * waves * k_tiles * wait / (self._stages(tile, choice, k_tiles) - 1)
        # The limits overlap better in a long tile, whose pipeline settles.
        overlap = costs["overlap"] + costs["settled_overlap"] * k_tiles / (k_tiles + _FEW_K_TILES)
        total = slowest(overlap, cycles / CYCLES_PER_MICROSECOND, l2, intake, latency)
        if is_shared := choice.cluster_m * choice.cluster_n > 1:
            # Blocks that multicast their loads lose most until they have come to run together.
            total += (own("pair") - 1) * total / (1 + total / costs["pair_settling"])
        if choice.blocks_per_sm > 1:  # Their rings are short, and if split they lie unevenly.
            memory *= 1 + costs["short_rings"] + costs["crowded"] * (choice.splits > 1)
        total = slowest(costs["memory_overlap"], total, memory)

        if choice.splits > 1:
            total += costs["split_latency"] / choice.blocks_per_sm
            total += choice.splits * (costs["split_block"] + costs["split_column"] * tile.across)
        total += costs["pair_latency"] * is_shared
        total += costs["multicast_latency"] * (choice.cluster_m * choice.cluster_n > 2)
        # The clock falls as the power rises, so work costs time even when it is hidden.
        busy = working * blocks * k_tiles * tensor / gpu.sm_count / CYCLES_PER_MICROSECOND
        total += costs["l2_power"] * l2 + own("intake_power") * intake + own("power") * busy
        total += costs["group_start"] * is_grouped  # The first loads wait for the sizes.
        total = total * costs.get(f"{self.name}.factor", 1) + costs.get(f"{self.name}.latency", 0)
        return total + own("launch") + costs["tile_start"] * tile.m * tile.n

    def _readers(
        self, problem: Problem, gpu: Gpu, tile: Tile, choice: Choice, costs: Costs
    ) -> tuple[float, float]:
        """How many blocks one read from L2 serves, for A and for B."""
        return choice.cluster_n, choice.cluster_m

    def _store_cycles(self, problem: Problem, tile: Tile, choice: Choice, costs: Costs) -> float:
        """Storing a tile has a cost for each cache line, and for each column that a warp walks."""
        alignment, is_half = problem.alignments[2], problem.result_bytes == 2
        if not self.swapped:
            path = "store" if alignment >= 16 else "row_store"
        elif problem.result_is_m_major and choice.splits == 1:
            path = "scattered_store"
        elif tile.slot_bytes and is_half and alignment >= 16 and choice.splits == 1:
            path = "store"
        elif tile.across > 32 and (alignment >= 8 or not is_half):
            path = "sector_store"
        else:
            path = "direct_store"
        cols = ceil_div(min(tile.n, problem.n), 64) * 64
        lines = min(tile.m, problem.m) * cols * problem.result_bytes / LINE_BYTES
        walked = tile.across if self.swapped else cols * tile.row_passes
        return costs[path] * lines + costs[f"{path}_column"] * walked

    def _write(self, problem: Problem, tile: Tile, costs: Costs) -> float:
        """The cost of a byte of the result. It is higher off a sector, and in the widest rows."""
        width = min(tile.n, problem.n) * problem.result_bytes / LINE_BYTES
        alignment = math.gcd(problem.alignments[2], tile.n * problem.result_bytes)
        is_wide = alignment >= LINE_BYTES and width >= 4
        cost = 1 + costs["store_off_sector"] * (alignment < 32) + costs["wide_store"] * is_wide
        if alignment < 32 and self.swapped and problem.result_bytes == 4:
            cost += costs["float_store_off_sector"]
        cost += costs["ragged_store"] * (tile.n % 64 != 0)
        cost += costs["narrow_store"] * (tile.n == 64 < problem.n)
        return cost + costs["third_consumer_store"] * (tile.consumers == 3)

    def _scatter(self, problem: Problem, tile: Tile, choice: Choice, costs: Costs) -> float:
        """Memory is quickest in long runs, and a cluster reads only its width of an N-major B."""
        if problem.b_is_k_major:
            return 1
        lines = tile.n * choice.cluster_n * self.bits[1] / 8 / LINE_BYTES
        fraction = problem.n / (problem.m + problem.n)
        cost = costs["short_run"] * _skew_cost(problem.alignments[1], costs, "run")
        return 1 + fraction * (cost + costs["split_run"] * (choice.splits > 1)) / lines

    def _stages(self, tile: Tile, choice: Choice, k_tiles: int) -> int:
        """An estimate of how many stages fit. csrc/sm90/params.cc lays out the shared memory."""
        stage = (tile.m * self.bits[0] + tile.stage_cols * self.bits[1]) * tile.tile_k // 8
        slots = tile.slot_bytes if choice.splits == 1 else 0
        free = (_SHARED_KILOBYTES // choice.blocks_per_sm - 2) * 1024 - tile.scale_bytes
        is_short = k_tiles <= _FEW_K_TILES or free - slots < 3 * stage
        reuses_slots = is_short and tile.ping_pong_consumers == 1
        return min((free - slots // (tile.row_passes if reuses_slots else 1)) // stage, 12)


def _fusion_cycles(problem: Problem, tile: Tile, costs: Costs) -> float:
    each = costs["fuse_gate"] * problem.gates
    each += costs["fuse_c"] * problem.c_bytes * (not problem.accumulates or tile.n % 32 != 0)
    # Adding to memory frees a slot later than storing does, which only ping-pong hides.
    each += costs["fuse_sum"] * (problem.accumulates and tile.ping_pong_consumers == 1)
    return each * tile.m * tile.n


@functools.cache
def tile_of(family: Persistent, kernel: str) -> Tile:
    return family.tile(all_kernels()[kernel])


def _fraction_in_use(problem: Problem, tile: Tile, choice: Choice) -> float:
    """The fraction of the consumers' rows, in all the tiles, that hold some of the result."""
    height, span = tile.m // tile.consumers, tile.m * choice.cluster_m
    return problem.rows_of_tiles(height) * height / (problem.rows_of_tiles(span) * span)


def _reread_fraction(problem: Problem, tile: Tile, choice: Choice) -> float:
    """The fraction of all bytes that clusters on both halves of L2 are likely to ask for."""
    a_readers = ceil_div(problem.n, tile.n * choice.cluster_n)
    b_readers = ceil_div(problem.m, max(problem.row_groups, 1) * tile.m * choice.cluster_m)
    rows = problem.m * (1 - 2 ** (1 - a_readers)) + problem.n * (1 - 2 ** (1 - b_readers))
    fraction = problem.operands_size / (problem.operands_size + problem.result_size)
    return fraction * rows / (problem.m + problem.n)


def _with_edges(tiles: int, fraction: float) -> float:
    """The busiest SM's work, in whole tiles. Only if it has several does it get some edge tiles."""
    return 1 + (tiles - 1) * fraction


def _tiles_per_sm(gpu: Gpu, choice: Choice, blocks: int) -> int:
    size, per_sm = choice.cluster_m * choice.cluster_n * choice.splits, choice.blocks_per_sm
    if size <= 2:
        return ceil_div(blocks, gpu.sm_count)
    resident = sum(sms * per_sm // size * size for sms in _SM_GROUPS) * gpu.sm_count // 132
    waves, rest = divmod(blocks, resident)
    return waves * per_sm + ceil_div(rest * per_sm, resident)


def _skew_cost(alignment: int, costs: Costs, name: str) -> float:
    """How much more a byte costs in rows that start off a cache line, or even off a sector."""
    off_line, off_sector = costs[f"{name}_off_line"], costs[f"{name}_off_sector"]
    return 1 + off_line * (alignment < 128) + off_sector * (alignment < 32)
