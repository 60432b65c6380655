"""Dense operands on Hopper's persistent kernel: see csrc/sm90/mainloop."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families import single
from jaxgemm._cuda.families.persistent import Persistent, Tile, tile_of
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import Costs
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Launch, Padding, arrange, is_aligned, needs_no_padding
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel
from jaxgemm._spec.formats import ceil_div

_PLAIN = "half", "half_swapped", "half_paced", "half_streamk", "pingpong"


class Half(Persistent):
    name = "half"
    bits, tile_k, rate = (16, 16), 64, 2048
    skips_idle_rows = True
    commutes_in = (Arithmetic.HALF,)

    def tile(self, kernel: Kernel) -> Tile:
        tile = super().tile(kernel)
        runs_ahead = (tile.consumers - 1) * tile.row_passes * tile.across <= 128
        return tile._replace(stage_cols=ceil_div(tile.n, 64) * 64, runs_ahead=runs_ahead)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        return map(arrange, forms.dense(gemm, Arithmetic.HALF))

    def is_single(self, problem: Problem) -> bool:
        """Whether `single.py` applies. It does not to a family that adds a step to this one."""
        is_one = problem.batch == 1 and not problem.row_groups and not problem.symmetric
        return is_one and self.name in _PLAIN

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        for choice in super().schedules(problem, gpu, kernel):
            yield choice
            by_rows = dataclasses.replace(choice, band=1)
            if self.is_single(problem) and single.may_go_by_rows(problem, gpu, by_rows):
                yield by_rows

    def _time(
        self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs, kept: float = 1
    ) -> float:
        if not self.is_single(problem):
            return super()._time(problem, gpu, choice, costs, kept)
        costs, tile = single.Refined(costs), tile_of(self, choice.kernel)
        time = super()._time(problem, gpu, choice, costs, kept)
        return single.corrected(time, problem, gpu, tile, choice, costs)

    def _readers(
        self, problem: Problem, gpu: Gpu, tile: Tile, choice: Choice, costs: Costs
    ) -> tuple[float, float]:
        if self.is_single(problem) and single.goes_by_gpc(gpu, choice):
            return single.readers(problem, tile, choice, costs)
        return super()._readers(problem, gpu, tile, choice, costs)


class HalfSwapped(Half):
    """Its tiles come in many heights, so that a few hundred tokens can fill whole waves."""

    name, swapped = "half_swapped", True

    def tile(self, kernel: Kernel) -> Tile:
        return super().tile(kernel)._replace(slot_bytes=2 * kernel.tile_m * kernel.tile_n)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for form in () if gemm.sums_groups else forms.dense(gemm, Arithmetic.HALF):
            # It would read `c` across its rows, an element at a time.
            yield arrange(form, k_major="a", is_reserve=gemm.c_bytes > 0)


class HalfPaced(Half):
    """Stores each tile bit by bit under the next one's mainloop: see csrc/sm90/store/paced.cuh."""

    name, priced_as = "half_paced", "half"

    def suits(self, gemm: Gemm) -> bool:
        """It gains only where an SM has several tiles."""
        return gemm.batch_size * gemm.rows * gemm.cols > 132 * 128 * 192 and not gemm.is_grouped

    def tile(self, kernel: Kernel) -> Tile:
        return super().tile(kernel)._replace(slot_bytes=32 * 1024)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for launch in () if gemm.sums_groups else super().launches(gemm, gpu):
            # Any other result would leave an element at a time.
            out = launch.out
            is_paced = out.dtype.itemsize == 2 and is_aligned(out.shape[-1], out.dtype)
            yield dataclasses.replace(launch, is_reserve=not is_paced)

    def most_splits(self, problem: Problem, multicast_size: int) -> int:
        return 1

    def _store_cycles(self, problem: Problem, tile: Tile, choice: Choice, costs: Costs) -> float:
        return costs["paced_store"] * super()._store_cycles(problem, tile, choice, costs)


class PingPong(Half):
    """Hides the end of each tile, however heavy, under the next one's mainloop."""

    name, skips_idle_rows = "pingpong", False
    commutes_in = (Arithmetic.HALF,)

    def suits(self, gemm: Gemm) -> bool:
        """With a tile or less for each SM, one consumer would idle."""
        return gemm.batch_size * gemm.rows * gemm.cols > 132 * 128 * 128

    def tile(self, kernel: Kernel) -> Tile:
        tile = super().tile(kernel)
        tile = tile._replace(consumers=1, row_passes=kernel.tile_m // 64, ping_pong_consumers=2)
        return tile._replace(runs_ahead=False, slot_bytes=2 * tile.slot_bytes // tile.row_passes)

    def most_splits(self, problem: Problem, multicast_size: int) -> int:
        return 1


class Tf32(Persistent):
    name = "tf32"
    bits, tile_k, rate = (32, 32), 32, 1024
    swapped = True

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for form in () if gemm.sums_groups else forms.dense(gemm, Arithmetic.TF32):
            yield (launch := arrange(form, k_major="a"))
            # A weight's gradient must transpose one operand, and the other may be far smaller.
            is_copied = launch.a.view.transposes(launch.a.tensor.sizes) and not form.is_grouped
            if is_copied and form.a.bytes > 4 * form.b.bytes:
                yield arrange(form.swapped(), k_major="a", free_result=True)


class _Skewed(Persistent):
    """Takes its second operand unpadded."""

    arithmetic: ClassVar[Arithmetic]
    swapped, loads_b = True, False

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        if gemm.sums_groups:
            return
        paddings = Padding.ROWS, Padding.NONE
        for form in forms.dense(gemm, self.arithmetic):
            skewed = (form.b,) if form.is_grouped else (form.a, form.b)
            is_idle = all(map(needs_no_padding, skewed))
            for order in forms.orders(form):
                yield arrange(order, paddings, k_major="a", free_result=True, is_reserve=is_idle)


class HalfSkewed(_Skewed):
    name, arithmetic = "half_skewed", Arithmetic.HALF
    bits, tile_k, rate = (16, 16), 64, 2048


class Tf32Skewed(_Skewed):
    name, arithmetic = "tf32_skewed", Arithmetic.TF32
    bits, tile_k, rate = (32, 32), 32, 1024
