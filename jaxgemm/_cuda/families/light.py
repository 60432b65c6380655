"""A short K, with no TMA: see csrc/direct/light/gemm_kernel.cuh."""

from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import Costs, slowest
from jaxgemm._cuda.plan.family import Family
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import UNPADDED, Launch, arrange
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import kernel_table
from jaxgemm._spec.formats import ceil_div

_SLAB = 64  # The constants are for this many rows, and as many columns.
SHALLOW = 512  # It waits for the loads of each tile of K, so with a longer K it seldom wins.


class Light(Family):
    folder, name = "direct/light", "light"
    commutes_in = (Arithmetic.HALF,)

    def suits(self, gemm: Gemm) -> bool:
        return min(gemm.rows, gemm.cols) > 1 and gemm.depth <= SHALLOW

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        scaled = list(forms.with_floats_second(gemm))
        yield from (arrange(x, UNPADDED, k_major="ab", free_result=True) for x in scaled)
        taken = Arithmetic.HALF, Arithmetic.TF32
        for form in () if scaled or gemm.sums_groups else forms.dense(gemm, *taken):
            along_k = (x for x in forms.orders(form) if x.a.labels[-1:] == x.axes.summed[-1:])
            yield arrange(next(along_k, form), UNPADDED, k_major="a", free_result=True)

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """The time is a launch, and then the slowest of the cores, load latency, memory and L2."""
        own = self.own(costs)
        kernel, blocks = kernel_table()[choice.kernel], choice.blocks(problem)
        a_bits, b_bits = problem.element_bits
        a_alignment, b_alignment, result_alignment = problem.alignments
        transposes = b_bits == 32 and not problem.b_is_k_major
        is_b_aligned = transposes or b_alignment >= min(b_bits, 16)
        is_aligned = a_alignment >= min(a_bits, 16) and is_b_aligned

        def feed(bits: int) -> float:
            name = "decode" if bits <= 8 else "half" if bits == 16 else "float"
            return own(name if is_aligned else f"{name}_loose")

        down, across = kernel.tile_m / _SLAB, kernel.tile_n / _SLAB
        k_tiles = ceil_div(problem.k, 32 if a_bits == 32 else 64)
        b_feed = own("transpose") if transposes else feed(b_bits)
        per_k_tile = down * feed(a_bits) + across * b_feed
        per_k_tile += own("multiply") * down * across
        if problem.result_is_m_major:
            path = "store_scattered"
        else:
            path = "store" if result_alignment >= 4 * problem.result_bytes else "store_loose"
        stored = across * min(kernel.tile_m, problem.m + 16) / _SLAB
        store = (own(path) + own("c") * problem.c_bytes) * stored
        work = own("block") + own("group") * bool(problem.row_groups) + k_tiles * per_k_tile + store
        serial = own("block_latency") + own("group_latency") * bool(problem.row_groups)
        serial += k_tiles * (own("load_latency") + own("lone") * per_k_tile)
        serial += own("lone_store") * store
        resident = (4 if down * across == 1 else 3) - (not is_aligned)

        a_size, b_size = (problem.k * bits / 8 for bits in problem.element_bits)
        b_batch = min(problem.b_batch, problem.batch * problem.m)
        read = problem.a_batch * problem.m * a_size + b_batch * problem.n * b_size
        written = problem.result_size * own("write" + "_off_sector" * (result_alignment < 32))
        rows, cols = min(kernel.tile_m, problem.m), min(kernel.tile_n, problem.n)
        return own("launch") + slowest(
            own("overlap"),
            ceil_div(blocks, gpu.sm_count) * work,
            max(blocks / (resident * gpu.sm_count), 1) * serial,
            (read * own("read") + written) / gpu.memory_bandwidth * 1e6,
            blocks * (rows * a_size + cols * b_size) / own("l2_bandwidth"),
        )
