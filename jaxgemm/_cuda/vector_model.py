"""The cost model of the vector kernel: see csrc/gemv/gemm_kernel.cuh."""

import math
from collections.abc import Mapping

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.kernel_table import kernel_table
from jaxgemm._cuda.problem import Choice, Problem
from jaxgemm._formats import ceil_div

_THREADS = 256
_SPLIT_UNIT = 256
_MAX_TILES = 2**30


def limits(
    problem: Problem, gpu: Gpu, choice: Choice, costs: Mapping[str, float]
) -> tuple[float, list[float]]:
    """Microseconds: what every launch takes, and then the cores, load latency, memory and L2."""
    kernel, bits = kernel_table()[choice.kernel], problem.element_bits[1]
    cols, is_scaled = kernel.tile_n, bits <= 8
    a_fits = problem.alignments[0] >= 16 if problem.b_is_k_major else cols * bits >= 128
    is_aligned = a_fits and problem.alignments[1] >= 16
    length = 128 // bits if is_aligned else 8 if is_scaled else 1
    if problem.b_is_k_major:
        loop, rows = "scaled" if is_scaled else "along", 2
        stride = rows * _THREADS // cols * length
        in_flight = 2 if is_scaled else 4 if is_aligned else 8
        contiguous = stride
    else:
        loop, rows = "across", 1
        stride, in_flight, contiguous = _THREADS * length // cols, 8 if is_aligned else 16, cols
    loop += "" if is_aligned else "_loose"

    def own(name: str) -> float:
        return costs[f"vector.{name}"]

    depth = min(ceil_div(problem.k, choice.splits * _SPLIT_UNIT) * _SPLIT_UNIT, problem.k)
    runs, blocks = ceil_div(depth, stride), choice.blocks(problem)
    rounds = ceil_div(runs, in_flight)
    run = own(f"{loop}_run") + own(f"{loop}_element") * rows * length
    run += own("cache_line") * min(length / contiguous, 1)
    work = (
        own("block")
        + own("split_work") * (choice.splits > 1)
        + own("round") * rounds
        + run * depth / stride
    )
    lookup = own("group_latency") * (problem.row_groups > 1)
    serial = own("block_latency") + lookup + rounds * own("load_latency") + runs * run * own("lone")
    waves = max(blocks / ((2 if is_scaled else 3) * gpu.sm_count), 1)

    scatter = 1 + own("short_run") / (contiguous * bits / 8)
    b_size = problem.n * problem.k * bits / 8 * scatter
    read = min(problem.b_batch, problem.batch * problem.m) * b_size
    memory = read / gpu.memory_bandwidth * 1e6 / own("memory_efficiency")
    fixed = own("launch") + (choice.splits > 1) * (
        own("split") + own("split_block") * choice.splits
    )
    return math.inf if blocks > _MAX_TILES else fixed, [
        ceil_div(blocks, gpu.sm_count) * work,
        waves * (serial + own("split_latency") * (choice.splits > 1)),
        memory,
        problem.batch * problem.m * b_size / own("l2_bandwidth"),
    ]
