"""The portable kernels, on mma.sync, for dense operands and for scaled weights: see csrc/sm80."""

import math
from collections.abc import Iterator
from typing import ClassVar

import jax

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import CYCLES_PER_MICROSECOND, Costs, slowest
from jaxgemm._cuda.plan.family import BAND_ROWS, Family
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Launch, Padding, arrange, is_aligned, needs_no_padding
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel, kernel_table
from jaxgemm._spec.formats import BF16, ceil_div

_LATENCY = 400  # A tile of K takes at least this many cycles.
_ENDS = 8
# With more rows for each matrix of weights, a newer GPU's own instructions should beat mma.sync.
_MOST_ROWS_ON_NEWER_GPUS = 64


class _Portable(Family):
    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        yield Choice(kernel.name, band=BAND_ROWS // kernel.tile_m // 2)


class _Dense(_Portable):
    folder = "sm80"
    mirrors = True
    arithmetic: ClassVar[Arithmetic]
    tile_k: ClassVar[int] = 16  # One stage holds this many elements of K.
    padding: ClassVar[Padding] = Padding.PORTABLE
    yields_on_hopper: ClassVar[bool] = True
    hidden_ends: ClassVar[float] = 3  # So much of `_ENDS` remains beside many other blocks.

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.has_kernels

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        is_unpadded = self.padding is Padding.NONE
        for form in () if gemm.is_grouped and is_unpadded else forms.dense(gemm, self.arithmetic):
            is_reserve = self.yields_on_hopper and gpu.is_hopper
            is_reserve |= is_unpadded and needs_no_padding(form.a) and needs_no_padding(form.b)
            yield arrange(form, (self.padding_of(form),) * 2, is_reserve=is_reserve)

    def padding_of(self, gemm: Gemm) -> Padding:
        return self.padding

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        _, _, _, rows, cols = kernel_table()[choice.kernel]
        rate = self.own(costs)("mma_rate")  # It counts multiply-adds in one cycle of a Hopper SM.
        # Small tiles load more for each multiplication, and a lone block cannot hide its waits.
        alone = rows * cols * self.tile_k / rate * (1 + 16 / rows + 16 / cols)
        blocks = ceil_div(choice.blocks(problem), gpu.sm_count)
        # A block's start and end take as long as some tiles of K. Its neighbours hide most of that.
        ends = self.hidden_ends + (_ENDS - self.hidden_ends) / blocks
        per_k_tile = slowest(8, blocks * alone + 100, _LATENCY)
        cycles = (ceil_div(problem.k, self.tile_k) + ends) * per_k_tile
        memory = (problem.operands_size + problem.result_size) / gpu.memory_bandwidth * 1e6
        return costs["portable_launch"] + slowest(3, cycles / CYCLES_PER_MICROSECOND, memory)


class Half(_Dense):
    name, arithmetic, tile_k = "half", Arithmetic.HALF, 32
    commutes_in = (Arithmetic.HALF,)

    def padding_of(self, gemm: Gemm) -> Padding:
        """The call itself can decode and pad the operands, unless their K would then differ."""
        depth = math.prod(gemm.sizes[label] for label in gemm.axes.summed)
        return Padding.TIGHT if is_aligned(depth, BF16) else self.padding


class Tf32(_Dense):
    name, arithmetic = "tf32", Arithmetic.TF32


class Tf32Unaligned(_Dense):
    name, arithmetic = "tf32_unaligned", Arithmetic.TF32
    padding = Padding.NONE


class Float32(_Dense):
    name, arithmetic = "f32", Arithmetic.FLOAT32
    yields_on_hopper, hidden_ends = False, 5.5


class Float64(_Dense):
    name, arithmetic = "f64", Arithmetic.FLOAT64


class _Weights(_Portable):
    """Decodes its weights in registers, on any GPU."""

    folder = "sm80/weights"
    bits: ClassVar[int]

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.has_kernels or gpu.loads_ptx

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        padding = Padding.ROWS if gpu.has_kernels else Padding.PORTABLE
        for form in forms.with_weights_second(gemm):
            fits = jax.dtypes.itemsize_bits(form.b.dtype) == self.bits
            if fits and (gpu.has_kernels or _beats_newer_cores(gemm, form)):
                yield arrange(
                    form, (padding,) * 2, k_major="ab", free_result=True, is_reserve=gpu.is_hopper
                )

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """A block spends cycles on each 16 x 16 weights, on each tile of K and on its own tile."""
        _, _, _, rows, cols = kernel_table()[choice.kernel]
        own, tile_k = self.own(costs), 128 * min(64 // rows, 4)
        each = slowest(2, own("decoding"), own("mma") * rows / 8)
        cycles = cols * tile_k / 256 * each + own("k_tile") + own("rows") * min(problem.m / rows, 1)
        blocks = ceil_div(choice.blocks(problem), gpu.sm_count)
        cycles = ceil_div(problem.k, tile_k) * slowest(4, blocks * cycles, own("latency"))
        cycles += blocks * own("tile") * (1 + rows * cols / 4096)
        memory = (problem.operands_size + problem.result_size) / gpu.memory_bandwidth * 1e6
        return own("launch") + slowest(4, cycles / CYCLES_PER_MICROSECOND, own("memory") * memory)


def _beats_newer_cores(gemm: Gemm, form: Gemm) -> bool:
    """A newer GPU's tensor cores multiply two microscaled operands without decoding them."""
    is_native = sum(format.is_exact_in_bf16 for format in gemm.formats) == 2
    return not is_native and form.rows <= _MOST_ROWS_ON_NEWER_GPUS * max(form.row_groups, 1)


class PortableWeights4(_Weights):
    name, bits, priced_as = "weights4", 4, "portable_weights4"


class PortableWeights8(_Weights):
    name, bits, priced_as = "weights8", 8, "portable_weights8"
