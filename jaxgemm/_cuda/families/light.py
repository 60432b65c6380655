"""A short K, with no TMA: see csrc/direct/light/gemm_kernel.cuh."""

from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import Costs, slowest
from jaxgemm._cuda.plan.family import Family
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.launch import UNPADDED, Launch, arrange
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.product import Product
from jaxgemm._cuda.plan.table import kernel_table
from jaxgemm._spec.formats import ceil_div

_SLAB = 64  # The constants are for this many rows, and as many columns.
SHALLOW = 512  # It waits for each step's loads, so with a longer K it seldom wins.


class Light(Family):
    folder, name = "direct/light", "light"

    def suits(self, product: Product) -> bool:
        return min(product.rows, product.cols) > 1 and product.depth <= SHALLOW

    def launches(self, product: Product, gpu: Gpu) -> Iterator[Launch]:
        scaled = list(forms.with_floats_second(product))
        yield from (arrange(x, UNPADDED, k_major="ab", free_result=True) for x in scaled)
        taken = Arithmetic.HALF, Arithmetic.TF32
        for form in () if scaled or product.sums_groups else forms.dense(product, *taken):
            along_k = (x for x in forms.orders(form) if x.a.labels[-1:] == x.axes.summed[-1:])
            yield arrange(next(along_k, form), UNPADDED, k_major="a", free_result=True)

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """A launch, and then the slowest of the cores, load latency, memory and L2."""
        own = self.own(costs)
        kernel, blocks = kernel_table()[choice.kernel], choice.blocks(problem)
        (a_bits, b_bits), (a_line, b_line, result_line) = problem.element_bits, problem.alignments
        transposes = b_bits == 32 and not problem.b_is_k_major
        is_aligned = a_line >= min(a_bits, 16) and (transposes or b_line >= min(b_bits, 16))

        def feed(bits: int) -> float:
            name = "decode" if bits <= 8 else "half" if bits == 16 else "float"
            return own(name if is_aligned else f"{name}_loose")

        down, across = kernel.tile_m / _SLAB, kernel.tile_n / _SLAB
        steps = ceil_div(problem.k, 32 if a_bits == 32 else 64)
        step = down * feed(a_bits) + across * (own("transpose") if transposes else feed(b_bits))
        step += own("multiply") * down * across
        if problem.result_is_m_major:
            path = "store_scattered"
        else:
            path = "store" if result_line >= 4 * problem.result_bytes else "store_loose"
        stored = across * min(kernel.tile_m, problem.m + 16) / _SLAB
        store = (own(path) + own("c") * problem.c_bytes) * stored
        work = own("block") + own("group") * bool(problem.row_groups) + steps * step + store
        serial = own("block_latency") + own("group_latency") * bool(problem.row_groups)
        serial += steps * (own("load_latency") + own("lone") * step) + own("lone_store") * store
        resident = (4 if down * across == 1 else 3) - (not is_aligned)

        a_size, b_size = (problem.k * bits / 8 for bits in problem.element_bits)
        b_batch = min(problem.b_batch, problem.batch * problem.m)
        read = problem.a_batch * problem.m * a_size + b_batch * problem.n * b_size
        written = problem.result_size * own("write" if result_line >= 32 else "write_off_sector")
        rows, cols = min(kernel.tile_m, problem.m), min(kernel.tile_n, problem.n)
        return own("launch") + slowest(
            own("overlap"),
            ceil_div(blocks, gpu.sm_count) * work,
            max(blocks / (resident * gpu.sm_count), 1) * serial,
            (read * own("read") + written) / gpu.memory_bandwidth * 1e6,
            blocks * (rows * a_size + cols * b_size) / own("l2_bandwidth"),
        )
