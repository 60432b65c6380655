"""Scaled weights, decoded in registers on any GPU: see csrc/sm80/weights."""

from collections.abc import Iterator
from typing import ClassVar

import jax

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import CYCLES_PER_MICROSECOND, Costs, slowest
from jaxgemm._cuda.plan.family import BAND_ROWS, Family
from jaxgemm._cuda.plan.launch import Launch, Padding, arrange
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.product import Product
from jaxgemm._cuda.plan.table import Kernel, kernel_table
from jaxgemm._spec.formats import ceil_div

# Of each matrix of weights. With more, a newer GPU's own instructions should beat mma.sync.
_MOST_ROWS_ON_NEWER_GPUS = 64


class _PortableWeights(Family):
    folder = "sm80/weights"
    bits: ClassVar[int]

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.has_kernels or gpu.loads_ptx

    def launches(self, product: Product, gpu: Gpu) -> Iterator[Launch]:
        padding = Padding.LINES if gpu.has_kernels else Padding.PORTABLE
        for form in forms.with_weights_second(product):
            fits = jax.dtypes.itemsize_bits(form.b.dtype) == self.bits
            if fits and (gpu.has_kernels or _beats_newer_cores(product, form)):
                yield arrange(
                    form, (padding,) * 2, k_major="ab", free_result=True, is_reserve=gpu.is_hopper
                )

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        yield Choice(kernel.name, band=BAND_ROWS // kernel.tile_m // 2)

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """In cycles, which a block spends on each 16 x 16 weights, on each step and on its tile."""
        _, _, _, rows, cols = kernel_table()[choice.kernel]
        own, step = self.own(costs), 128 * min(64 // rows, 4)
        each = slowest(2, own("decoding"), own("mma") * rows / 8)
        cycles = cols * step / 256 * each + own("step") + own("rows") * min(problem.m / rows, 1)
        blocks = ceil_div(choice.blocks(problem), gpu.sm_count)
        cycles = ceil_div(problem.k, step) * slowest(4, blocks * cycles, own("latency"))
        cycles += blocks * own("tile") * (1 + rows * cols / 4096)
        memory = (problem.operands_size + problem.result_size) / gpu.memory_bandwidth * 1e6
        return own("launch") + slowest(4, cycles / CYCLES_PER_MICROSECOND, own("memory") * memory)


def _beats_newer_cores(product: Product, form: Product) -> bool:
    """Those multiply two microscaled operands as they are."""
    is_native = sum(format.is_exact_in_bf16 for format in product.formats) == 2
    return not is_native and form.rows <= _MOST_ROWS_ON_NEWER_GPUS * max(form.row_groups, 1)


class PortableWeights4(_PortableWeights):
    name, bits, priced_as = "weights4", 4, "portable_weights4"


class PortableWeights8(_PortableWeights):
    name, bits, priced_as = "weights8", 8, "portable_weights8"
