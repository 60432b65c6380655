"""Batches of small matrices, through shared memory: see csrc/direct/small/gemm_kernel.cuh."""

import abc
import math
from collections.abc import Iterator
from typing import ClassVar

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.light import SHALLOW
from jaxgemm._cuda.plan import forms, windows
from jaxgemm._cuda.plan.costs import Costs, slowest
from jaxgemm._cuda.plan.family import Family
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.gemm import Gemm, Tensor
from jaxgemm._cuda.plan.launch import UNPADDED, Launch, arrange
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel, all_kernels
from jaxgemm._cuda.plan.windows import Window
from jaxgemm._spec.formats import BF16, ceil_div

_LANES = 32
_WARP_BYTES = 512  # A warp copies this many with one instruction.
_MANY_MATRICES = 256  # So many hide the waits of a block that goes through a long K alone.
_LANES_PER_TILE = (1, 2, 4, 8, 16, 32)  # So many lanes can share a tile of the CUDA cores.
_SMALL_TILE = 16 * 16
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
        whole = Window(1, problem.m, problem.n, problem.k)
        size = sum(box.shared_bytes for box in windows.boxes(problem, whole))
        size *= 8 if windows.has_contiguous_batch(problem) else 1
        counts = (
            (16, 12, 8, 6, 5, 4, 3, 2) if self.warps_per_sm(kernel) > 20 else (10, 8, 6, 5, 4, 3, 2)
        )
        fitting = [x for x in counts if size <= _budget(gpu, x)]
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
        self,
        problem: Problem,
        window: Window,
        tile: Window,
        splits: int,
        is_plain: bool,
        costs: Costs,
    ) -> tuple[int, float]:
        """How many warps' worth of tiles a window has, and the time that an SM spends on each."""

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """The time is a launch and a last window, and the slowest of the cores, latency and memory."""
        kernel = all_kernels()[choice.kernel]
        per_sm = choice.blocks_per_sm if choice.blocks_per_sm > 1 else _USUAL_BLOCKS_PER_SM
        tile = windows.oriented_tile(problem, kernel, self.granule_of_k)
        window = windows.largest_window(problem, tile, _budget(gpu, per_sm))
        window, count = windows.evened(problem, window, per_sm * gpu.sm_count)
        a, b, out = boxes = windows.boxes(problem, window)
        parts, is_encoded = ceil_div(problem.k, window.k), min(problem.element_bits) < 16
        is_whole = window[1:] == (problem.m, problem.n, problem.k) and problem.inner in (
            1,
            problem.batch,
        )
        converts = 8 * problem.result_bytes != problem.element_bits[0] or is_encoded
        is_plain = is_whole and not (
            converts or problem.epilogue_terms or a.is_shared or b.is_shared
        )

        def own(name: str) -> float:
            return costs[f"windows.{name}"]

        def copying(box: windows.Box) -> float:
            is_regular = box.run == box.bytes or (box.run % 16 == 0 and box.run >= 64)
            walk = (
                "copy"
                if box.shared_bytes == box.bytes == box.run
                else "copy_columns"
                if is_regular
                else "copy_runs"
            )
            return own(walk) * box.bytes / _WARP_BYTES * (1 if is_regular else 1 + 16 / box.run)

        # A block keeps an operand that all of its windows share.
        matrices = zip(
            (a, b),
            (problem.a_batch, problem.b_batch),
            (window.m / problem.m, window.n / problem.n),
            strict=True,
        )
        loaded = [box for box, batch, share in matrices if (batch, share, parts) != (1, 1, 1)]
        tiles, each = self.multiplying(problem, window, tile, choice.splits, is_plain, costs)
        warps = min(max(self.warps_per_sm(kernel) // per_sm, 2), 8)
        spread = (
            sum(map(copying, loaded))
            + copying(out) * (1 + problem.c_bytes / problem.result_bytes) / parts
        )
        for box, bits in zip((a, b), problem.element_bits, strict=True):
            spread += own("decode") * box.bytes * 8 / bits / _WARP_BYTES * (bits < 16)
        setting_up = own("warp" if is_plain else "general_warp")
        work = warps * setting_up + spread + tiles * each
        lone = own("lone") * (setting_up + spread / warps + ceil_div(tiles, warps) * each)

        def fetched(box: windows.Box) -> float:
            return box.bytes * (1 + own("short_run") / box.run)

        stored = problem.result_size * (1 + own("short_store") / out.run)
        moved = problem.operands_size * own("read") + stored * own("write")
        steps = count * parts / gpu.sm_count
        return (
            own("launch")
            + own("tail") * lone
            + slowest(
                own("overlap"),
                max(steps, parts) * work,
                max(steps / per_sm, parts) * (own("latency") + lone),
                moved / gpu.memory_bandwidth * 1e6,
                count * (parts * sum(map(fetched, loaded)) + fetched(out)) / own("l2_bandwidth"),
            )
        )


class _OnTensorCores(_Windowed):
    def warps_per_sm(self, kernel: Kernel) -> int:
        return 32 if kernel.tile_m * kernel.tile_n <= _SMALL_TILE else 20

    def multiplying(
        self,
        problem: Problem,
        window: Window,
        tile: Window,
        splits: int,
        is_plain: bool,
        costs: Costs,
    ) -> tuple[int, float]:
        own, bits = self.own(costs), max(*problem.element_bits, 16)
        a, b, _ = windows.boxes(problem, window)
        matrices, m, n = window[:3]
        if b.is_shared or a.is_shared:  # The batch folds into the other operand's rows.
            matrices, m, n = (1, m * matrices, n) if b.is_shared else (1, m, n * matrices)
        places = ceil_div(m, tile.m) * ceil_div(n, tile.n)

        def reading(side: int, rows: int) -> float:
            layout, alignment = problem.layouts[side], problem.alignments[side]
            if not layout.endswith(("r", "c")):
                return own("read_batch") * rows
            if bits > 16:
                return own("read") * rows
            if alignment >= 16 or problem.element_bits[side] < 16:
                return own("read_matrices") * rows
            return (
                own("read_pairs" if alignment >= 4 and layout[-1] == "c" else "read_halves") * rows
            )

        fragments = tile.m * tile.n / 128
        step = (
            own("step") + reading(0, tile.m // 8) + reading(1, tile.n // 8) + own("mma") * fragments
        )
        # The launcher transposes a problem to fit its tile, and pairs lie along the tile's rows.
        along_rows = (
            problem.layouts[2].endswith("c" if tile.m >= tile.n else "r") or tile.m == tile.n
        )
        has_pairs = along_rows and problem.alignments[2] >= 2 * problem.result_bytes
        writing = own("write_pairs" if has_pairs else "write") * fragments
        each = own("tile") + ceil_div(window.k * bits, 256) * step + writing
        each += own("place") * (tile.m + tile.n) / 8 * min(max(places, 4) / (places * matrices), 1)
        return matrices * places, each + _general(problem, window, 4 * fragments, is_plain, costs)


class Small(_OnTensorCores):
    name, longest_side = "small", 128
    arithmetics = Arithmetic.HALF, Arithmetic.TF32
    rounds_to_bf16 = False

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
    arithmetics = (Arithmetic.FLOAT64,)


class Tiny(_Windowed):
    name, longest_side = "tiny", 32
    arithmetics = tuple(Arithmetic)
    splits, granule_of_k = _LANES_PER_TILE, 4

    def warps_per_sm(self, kernel: Kernel) -> int:
        return 24 if kernel.tile_m * kernel.tile_n > 9 else 32

    def multiplying(
        self,
        problem: Problem,
        window: Window,
        tile: Window,
        splits: int,
        is_plain: bool,
        costs: Costs,
    ) -> tuple[int, float]:
        own, element = self.own(costs), problem.element_bits[0] // 8
        down, across = ceil_div(window.m, tile.m), ceil_div(window.n, tile.n)
        sums, type = tile.m * tile.n, {2: "half", 4: "float", 8: "double"}[element]

        def reading(side: int, rows: int, tiles: int, others: int) -> float:
            """A pair along K. The lanes' loads take longer, the more bytes they span."""
            along_k = problem.layouts[side].endswith("c")
            has_pairs = is_plain and along_k and problem.k % 2 == 0
            matrix = tiles * rows * window.k * element
            span = (
                _LANES / (splits * tiles * others) * matrix
                if tiles * others * splits < _LANES
                else 0
            )
            clashes = math.gcd(matrix, 128) / 128 * min(span / 128, _LANES)
            distinct = _LANES / min(others, _LANES) * element / 128
            load = (
                own("read_pair" if has_pairs else "read") + own("bank") * (2 - has_pairs) * clashes
            )
            return rows * (load + own("wide") * distinct + own("widen") * (element == 2))

        step = own("step") + reading(0, tile.m, down, across) + reading(1, tile.n, across, down)
        step += own(f"multiply_{type}") * sums
        each = own("tile") + window.k / 2 / splits * step + own(f"write_{type}") * sums
        each += own("shuffle") * sums * (splits.bit_length() - 1)
        tiles = ceil_div(window.batch * down * across * splits, _LANES)
        each += own("place") * (tile.m + tile.n) * min(4 / tiles, 1)
        return tiles, each + _general(problem, window, sums, is_plain, costs)


def _budget(gpu: Gpu, blocks_per_sm: int) -> int:
    """A block's bytes of shared memory. CUDA keeps 1024 more for each."""
    return max((gpu.shared_bytes + 1024) // blocks_per_sm - 1024, 8192)


def _general(problem: Problem, window: Window, sums: float, is_plain: bool, costs: Costs) -> float:
    """What a tile of `sums` accumulators a lane costs beyond that of a plain product."""
    terms = problem.epilogue_terms + (window.k < problem.k)
    adding = terms * (costs["windows.term"] + costs["windows.term_element"] * sums)
    return 0 if is_plain else costs["windows.general_tile"] + adding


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
