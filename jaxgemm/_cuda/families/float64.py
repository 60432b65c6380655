"""Hopper's float64 kernel: see csrc/sm90/float64."""

from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import CYCLES_PER_MICROSECOND, Costs, slowest
from jaxgemm._cuda.plan.family import BAND_ROWS, Family
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Launch, Padding, arrange
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel, kernel_table
from jaxgemm._spec.formats import ceil_div

_TILE_K = 16
_MMA_RATE = 128  # An SM does this many multiply-adds in a cycle.
_ELEMENTS_IN_L2 = 2**20
_VECTOR_BYTES = 16  # Rows with less alignment are copied one element at a time.


class Float64Tall(Family):
    folder, name = "sm90/float64", "f64_tall"
    mirrors = True

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        # Groups need given layouts, and a side of 1 has none until it is padded.
        padding = Padding.PORTABLE if gemm.is_grouped else Padding.NONE
        return (arrange(form, (padding,) * 2) for form in forms.dense(gemm, Arithmetic.FLOAT64))

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        # Where all of B stays in L2 anyway, tiles that go along the rows store more quickly.
        is_cached = problem.n * problem.k <= _ELEMENTS_IN_L2
        choice = Choice(kernel.name, band=1 if is_cached else BAND_ROWS // kernel.tile_m // 2)
        if self.takes(problem, choice):
            yield choice

    def takes(self, problem: Problem, choice: Choice) -> bool:
        return super().takes(problem, choice) and (choice.makes_squares or not problem.symmetric)

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """The time is a launch, and then the slowest of the cores, an SM's copies and memory."""
        own = self.own(costs)
        _, _, _, rows, cols = kernel_table()[choice.kernel]
        tiles = ceil_div(choice.blocks(problem), gpu.sm_count)
        k_tiles = ceil_div(problem.k, _TILE_K)
        # Nothing past the edge is copied or stored.
        height, width = min(rows, problem.m), min(cols, problem.n)
        a_cost, b_cost, result_cost = (
            own(f"unaligned_{name}") if alignment < _VECTOR_BYTES else 1
            for name, alignment in zip(("copy", "copy", "store"), problem.alignments, strict=True)
        )
        copied = height * a_cost + width * b_cost
        stored = height * width * result_cost

        multiplying = rows * cols * _TILE_K / _MMA_RATE * own("mma") + own("read") * (rows + cols)
        cores = tiles * (k_tiles * multiplying + own("tile") + own("store") * stored)
        copies = tiles * k_tiles * (own("copy") * copied + own("k_tile"))
        moved = problem.operands_size * own("memory") + problem.result_size * own("write")
        # The first tile's loads and the last one's store overlap with nothing.
        ends = own("ends") * (stored + _TILE_K * copied) / CYCLES_PER_MICROSECOND
        limits = cores / CYCLES_PER_MICROSECOND, copies / CYCLES_PER_MICROSECOND
        memory = moved / gpu.memory_bandwidth * 1e6
        return own("launch") + ends + slowest(own("overlap"), *limits, memory)
