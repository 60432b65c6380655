"""Many small members, a warp for each tile: see csrc/direct/warp/gemm_kernel.cuh."""

from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.light import SHALLOW
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import Costs, slowest
from jaxgemm._cuda.plan.family import Family
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.launch import UNPADDED, Launch, arrange
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.product import Product
from jaxgemm._cuda.plan.table import kernel_table
from jaxgemm._spec.formats import ceil_div

_FRAGMENT = 16  # The constants are for this many rows, and as many columns.
_STEP_BYTES = 64
_WARPS = 4  # Of a block.
_BLOCKS_PER_SM = {1: 9, 2: 7, 4: 6, 8: 4}  # By the fragments of a tile.
_MANY_MEMBERS = 256  # Enough to hide the waits of a warp that has a member to itself.


def hides_waits(product: Product) -> bool:
    return product.depth <= SHALLOW or product.members >= _MANY_MEMBERS


class Warp(Family):
    folder, name = "direct/warp", "warp"

    def suits(self, product: Product) -> bool:
        return hides_waits(product)

    def launches(self, product: Product, gpu: Gpu) -> Iterator[Launch]:
        if not product.is_grouped:
            for form in forms.dense(product, Arithmetic.HALF, Arithmetic.TF32):
                yield arrange(form, UNPADDED)

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """A launch, and then the slowest of the cores, load latency, memory and L2."""
        own = self.own(costs)
        kernel, tiles = kernel_table()[choice.kernel], choice.blocks(problem)
        element, (a_line, b_line, result_line) = problem.element_bits[0] // 8, problem.alignments
        down, across = kernel.tile_m // _FRAGMENT, kernel.tile_n // _FRAGMENT
        rows, cols = min(kernel.tile_m, problem.m), min(kernel.tile_n, problem.n)
        line = problem.k * element
        steps = ceil_div(line, _STEP_BYTES)

        def copy(alignment: int, fragments: int, used: float) -> float:
            """Short units loop over the lines that exist."""
            if alignment >= 16:
                return own("copy_vector") * fragments
            unit = "word" if alignment >= 4 else "half"
            return own(f"copy_{unit}") * fragments * (used + own(f"empty_{unit}"))

        depth_used = line / (steps * _STEP_BYTES)
        b_used = cols / kernel.tile_n if problem.b_is_k_major else depth_used
        step = copy(a_line, down, rows / kernel.tile_m) + copy(b_line, across, b_used)
        step += own("multiply") * down * across
        if element == 4:
            step += own("round") * (down + across * (1 if problem.b_is_k_major else own("gather")))
        path = "store" if result_line >= 4 * problem.result_bytes else "store_loose"
        store = (own(path) + own("c") * problem.c_bytes) * across * ceil_div(rows, _FRAGMENT)
        work = own("tile") + own("stage") * down * across + steps * step + store
        waits = 1 + own("held") * (down * (a_line < 4) + across * (b_line < 4))
        serial = own("tile_latency") + own("lone_store") * store
        serial += steps * (waits * own("load_latency") + own("lone") * step)
        resident = _BLOCKS_PER_SM[down * across] * _WARPS * gpu.sm_count

        # A step takes only a piece of each line along K, and memory is slower in pieces.
        pieces = (1 - 1 / steps) * own("pieces" if line % _STEP_BYTES == 0 else "skewed_pieces")
        read = problem.a_batch * problem.m * line * (1 + pieces * (rows > 1))
        read += problem.b_batch * problem.n * line * (1 + pieces * problem.b_is_k_major)
        written = problem.result_size * own("write" if result_line >= 32 else "write_off_sector")
        stored_run = cols * problem.result_bytes
        written *= 1 + own("short_store") * (cols < problem.n) / stored_run
        b_run = _STEP_BYTES if problem.b_is_k_major or cols == problem.n else cols * element
        fetched = (rows + cols * (1 + own("short_load") / b_run)) * line
        return own("launch") + slowest(
            own("overlap"),
            ceil_div(tiles, gpu.sm_count) * work,
            max(tiles / resident, 1) * serial,
            (read * own("read") + written) / gpu.memory_bandwidth * 1e6,
            tiles * fetched / own("l2_bandwidth"),
        )
