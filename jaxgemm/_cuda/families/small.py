"""Batches of small matrices, through shared memory: see csrc/direct/small/gemm_kernel.cuh."""

import abc
import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.light import SHALLOW
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import Costs, slowest
from jaxgemm._cuda.plan.family import Family
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.gemm import Gemm, Tensor
from jaxgemm._cuda.plan.launch import UNPADDED, Launch, arrange
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel, all_kernels
from jaxgemm._cuda.plan.windows import Box, Windows, fits_whole, has_contiguous_batch, windows_of
from jaxgemm._spec.formats import BF16, ceil_div

_LANES = 32
_WARP_BYTES = 512  # A warp copies this many with one instruction.
_MANY_MATRICES = 256  # So many hide the waits of a block that goes through a long K alone.
_LANES_PER_TILE = (1, 2, 4, 8, 16, 32)  # So many lanes can share a tile of the CUDA cores.
_SMALL_TILE = 16 * 16
# These are worth trying for small tiles, and for the large ones that take more registers.
_BLOCKS_PER_SM = (16, 12, 8, 6, 5, 4, 3, 2), (10, 8, 6, 5, 4, 3, 2)
# These are the launcher's: see csrc/direct/small/params.cc.
_USUAL_BLOCKS_PER_SM, _MOST_BLOCKS_PER_SM = 8, 16
_LONGEST_ENCODED_ROW = 512


class _Windowed(Family):
    folder = "direct/small"
    arithmetics: ClassVar[tuple[Arithmetic, ...]]
    longest_side: ClassVar[int]  # It never wins if both sides of the result are longer.
    splits: ClassVar[tuple[int, ...]] = (1,)
    granule_of_k: ClassVar[int] = 16

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.has_kernels

    def suits(self, gemm: Gemm) -> bool:
        hides_waits = gemm.depth <= SHALLOW or gemm.batch_size >= _MANY_MATRICES
        return hides_waits and min(gemm.rows, gemm.cols) <= self.longest_side

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for form in () if gemm.is_grouped else forms.dense(gemm, *self.arithmetics):
            yield (as_stored := arrange(form, UNPADDED, any_strides=True))
            if (transposing := arrange(form, UNPADDED, free_result=True)) != as_stored:
                yield transposing

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        """Of the windows that hold whole matrices, only the few smallest are worth a look."""
        counts = _BLOCKS_PER_SM[self.warps_per_sm(kernel) <= 20]
        fitting = [x for x in counts if fits_whole(problem, gpu, x)]
        is_shared = min(problem.a_batch, problem.b_batch) < problem.batch
        for count in (fitting[:3] if fitting and not is_shared else fitting) or counts[-4:]:
            for splits in (x for x in self.splits if x == 1 or 4 * x <= problem.k):
                yield Choice(kernel.name, splits=splits, blocks_per_sm=count)

    def takes(self, problem: Problem, choice: Choice) -> bool:
        is_alone = choice.cluster_m == choice.cluster_n == 1
        fits = 1 <= choice.blocks_per_sm <= _MOST_BLOCKS_PER_SM
        return is_alone and fits and choice.splits in self.splits

    @abc.abstractmethod
    def warps_per_sm(self, kernel: Kernel) -> int:
        """The kernel's registers allow about this many."""

    @abc.abstractmethod
    def multiplying(
        self, problem: Problem, x: Windows, splits: int, costs: Costs
    ) -> tuple[int, float]:
        """How many warps' worth of tiles a window has, and the time that an SM spends on each."""

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """A launch and a last window, and the slowest of the cores, latency, memory and L2."""
        own, kernel = _of_all(costs), all_kernels()[choice.kernel]
        per_sm = choice.blocks_per_sm if choice.blocks_per_sm > 1 else _USUAL_BLOCKS_PER_SM
        warps = min(max(self.warps_per_sm(kernel) // per_sm, 2), 8)
        x = windows_of(problem, kernel, self.granule_of_k, gpu, per_sm)

        tiles, each = self.multiplying(problem, x, choice.splits, costs)
        setting_up, copying = (
            own("warp" if x.is_plain else "general_warp"),
            _copying(problem, x, costs),
        )
        work = warps * setting_up + copying + tiles * each
        lone = own("lone") * (setting_up + copying / warps + ceil_div(tiles, warps) * each)

        def fetched(box: Box) -> float:
            return box.bytes * (1 + own("short_run") / box.run)

        stored = problem.result_size * (1 + own("short_store") / x.boxes.out.run)
        moved = problem.operands_size * own("read") + stored * own("write")
        through_l2 = x.total * (x.parts * sum(map(fetched, x.loaded)) + fetched(x.boxes.out))
        turns = x.total / gpu.sm_count
        fixed = own("launch") + own("tail") * lone + own("drain") * work * min(turns, per_sm)
        return fixed + slowest(
            own("overlap"),
            max(turns, 1) * x.parts * work * (1 + own("few_blocks") / per_sm),
            max(turns / per_sm, 1) * x.parts * (own("latency") + lone),
            moved / gpu.memory_bandwidth * 1e6,
            through_l2 / own("l2_bandwidth"),
        )


class _OnTensorCores(_Windowed):
    def warps_per_sm(self, kernel: Kernel) -> int:
        return 32 if kernel.tile_m * kernel.tile_n <= _SMALL_TILE else 20

    def read(self, problem: Problem, side: int) -> str:
        """Names the constant for reading a fragment's 8 rows of that operand."""
        return "read" if problem.layouts[side].endswith(("r", "c")) else "read_batch"

    def multiplying(
        self, problem: Problem, x: Windows, splits: int, costs: Costs
    ) -> tuple[int, float]:
        own, bits = self.own(costs), max(*problem.element_bits, 16)
        window, tile, (a, b, _) = x.window, x.tile, x.boxes
        matrices, m, n = window[:3]
        if b.is_shared or a.is_shared:  # The batch folds into the other operand's rows.
            matrices, m, n = (1, m * matrices, n) if b.is_shared else (1, m, n * matrices)
        places = ceil_div(m, tile.m) * ceil_div(n, tile.n)

        fragments = tile.m * tile.n / 128
        step = own("step") + own("mma") * fragments
        step += (own(self.read(problem, 0)) * tile.m + own(self.read(problem, 1)) * tile.n) / 8
        # The launcher transposes a problem to fit its tile, and pairs lie along the tile's rows.
        along_rows = (
            problem.layouts[2].endswith("c" if tile.m >= tile.n else "r") or tile.m == tile.n
        )
        has_pairs = along_rows and problem.alignments[2] >= 2 * problem.result_bytes
        writing = own("write_pairs" if has_pairs else "write") * fragments
        each = own("tile") + ceil_div(window.k * bits, 256) * step + writing
        each += own("place") * (tile.m + tile.n) / 8 * min(max(places, 4) / (places * matrices), 1)
        return matrices * places, each + _finishing(problem, x, 4 * fragments, costs)


class Small(_OnTensorCores):
    name, longest_side = "small", 128
    arithmetics = commutes_in = Arithmetic.HALF, Arithmetic.TF32
    rounds_to_bf16 = False

    def read(self, problem: Problem, side: int) -> str:
        bits, alignment = problem.element_bits[side], problem.alignments[side]
        if (name := super().read(problem, side)) != "read" or bits > 16:
            return name
        if alignment >= 16 or bits < 16:
            return "read_matrices"
        has_pairs = alignment >= 4 and problem.layouts[side].endswith("c")
        return "read_pairs" if has_pairs else "read_halves"

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        is_half = forms.arithmetic(gemm) is Arithmetic.HALF and not gemm.is_grouped
        if not is_half or not any(_can_stay_encoded(x, gemm) for x in (gemm.a, gemm.b)):
            yield from super().launches(gemm, gpu)
            return
        form = gemm.replace(a=_encoded(gemm.a, gemm), b=_encoded(gemm.b, gemm))
        # Block FP8 is rounded to bf16, unless the epilogue can apply both operands' scales.
        has_blocks = any(x.block_length(gemm.depth) < gemm.depth for x in gemm.formats)
        yield arrange(
            form,
            UNPADDED,
            k_major="a" * bool(form.a.format) + "b" * bool(form.b.format),
            any_strides=True,
            is_reserve=has_blocks and forms.can_both_stay_narrow(gemm),
        )


class SmallFloat32(_OnTensorCores):
    name, longest_side = "small_f32", 256
    arithmetics = (Arithmetic.FLOAT32,)

    def warps_per_sm(self, kernel: Kernel) -> int:
        return 32 if kernel.tile_m * kernel.tile_n <= _SMALL_TILE else 16


class SmallFloat64(_OnTensorCores):
    name, longest_side = "small_f64", 64
    arithmetics = commutes_in = (Arithmetic.FLOAT64,)


class Tiny(_Windowed):
    name, longest_side = "tiny", 32
    arithmetics = commutes_in = tuple(Arithmetic)
    splits, granule_of_k = _LANES_PER_TILE, 4

    def warps_per_sm(self, kernel: Kernel) -> int:
        return 24 if kernel.tile_m * kernel.tile_n > 9 else 32

    def multiplying(
        self, problem: Problem, x: Windows, splits: int, costs: Costs
    ) -> tuple[int, float]:
        own, element, window, tile = self.own(costs), problem.element_bits[0] // 8, x.window, x.tile
        down, across = ceil_div(window.m, tile.m), ceil_div(window.n, tile.n)
        sums, type = tile.m * tile.n, {4: "float", 8: "double"}.get(element, "half")

        lanes = _Lanes(splits, across, down, has_contiguous_batch(problem))

        def reading(side: int, rows: int, length: int) -> float:
            """This is for a pair along K."""
            along_k = problem.layouts[side].endswith("c")
            has_pairs = x.is_plain and along_k and problem.k % 2 == 0
            matrix, row, k = _strides(length, window.k, along_k, element)
            strides = (2 * k, *((0, row), (row, 0))[side], matrix)
            turns = _bank_turns(lanes, strides, element * (1 + has_pairs)) * (2 - has_pairs)
            load = own("read_pair" if has_pairs else "read") + own("widen") * (element == 2)
            return rows * (load + own("bank") * turns)

        step = own("step") + reading(0, tile.m, window.m) + reading(1, tile.n, window.n)
        step += own(f"multiply_{type}") * sums
        each = own("tile") + window.k / 2 / splits * step + own(f"write_{type}") * sums
        matrix, row, col = _strides(window.m, window.n, problem.layouts[2].endswith("c"), element)
        each += own("bank") * sums * _bank_turns(lanes, (0, col, row, matrix), element)
        each += own("shuffle") * sums * (splits.bit_length() - 1)
        tiles = ceil_div(window.batch * down * across * splits, _LANES)
        each += own("place") * (tile.m + tile.n) * min(4 / tiles, 1)
        return tiles, each + _finishing(problem, x, sums, costs)


class _Lanes(NamedTuple):
    """A warp's lanes count through these, the fastest first, and then through the matrices."""

    splits: int
    across: int
    down: int
    lie_along_batch: bool  # They then count through the matrices first.


def _strides(rows: int, cols: int, is_row_major: bool, element: int) -> tuple[int, int, int]:
    """The bytes from one matrix, row and column to the next, in shared memory."""

    def padded(size: int) -> int:
        return size + 16 * (size % 64 == 0)

    major, minor = (rows, cols) if is_row_major else (cols, rows)
    pitch = padded(minor * element) if major > 1 else minor * element
    return padded(major * pitch), *((pitch, element) if is_row_major else (element, pitch))


@functools.lru_cache(maxsize=4096)
def _bank_turns(lanes: _Lanes, strides: tuple[int, ...], width: int) -> int:
    """The turns that shared memory takes to give each lane `width` bytes: a word a bank in each."""
    if lanes.lie_along_batch:
        return ceil_div(width, 4)
    counts = *lanes[:3], _LANES
    digits = itertools.islice(itertools.product(*map(range, reversed(counts))), _LANES)
    starts = {sum(map(operator.mul, reversed(x), strides)) // 4 for x in digits}
    words = {start + i for start in starts for i in range(ceil_div(width, 4))}
    return max(collections.Counter(word % 32 for word in words).values())


def _of_all(costs: Costs) -> Callable[[str], float]:
    """Looks up the constants that these families share."""
    return lambda name: costs[f"windows.{name}"]


def _copying(problem: Problem, x: Windows, costs: Costs) -> float:
    """The time that an SM spends on moving and decoding one part of a window."""
    own = _of_all(costs)

    def walk(box: Box) -> float:
        if box.shared_bytes == box.bytes == box.run:
            return own("copy") * box.bytes
        if box.run == box.bytes or (box.run % 16 == 0 and box.run >= 64):
            return own("copy_columns") * box.bytes
        return own("copy_runs") * box.bytes * (1 + 16 / box.run)

    stores = (1 + problem.c_bytes / problem.result_bytes) / x.parts
    operands = zip(x.boxes[:2], problem.element_bits, strict=True)
    decoded = sum(box.bytes * 8 / bits for box, bits in operands if bits < 16)
    total = sum(map(walk, x.loaded)) + stores * walk(x.boxes.out) + own("decode") * decoded
    return total / _WARP_BYTES


def _finishing(problem: Problem, x: Windows, sums: float, costs: Costs) -> float:
    """What a tile of `sums` accumulators a lane costs beyond that of a plain product."""
    own, terms = _of_all(costs), problem.epilogue_terms + (x.parts > 1)
    adding = terms * (own("term") + own("term_element") * sums)
    return 0 if x.is_plain else own("general_tile") + adding


def _can_stay_encoded(x: Tensor, gemm: Gemm) -> bool:
    """The kernel decodes FP8 and FP4 whose rows are short, and start at whole bytes."""
    if not x.format or x.format.is_integer or not forms.sums_along_blocks(x, gemm):
        return False
    depth = x.shape[-1]
    is_short = isinstance(depth, int) and depth <= _LONGEST_ENCODED_ROW
    return is_short and not (x.format.has_nibbles and depth % 2)


def _encoded(x: Tensor, gemm: Gemm) -> Tensor:
    if _can_stay_encoded(x, gemm):
        return forms.with_row_scales(forms.narrow(x, gemm))
    return forms.decoded(x, BF16)
