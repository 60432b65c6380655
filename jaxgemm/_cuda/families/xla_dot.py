"""The time of XLA's dot, which picks the quickest of cuBLAS's kernels and its own from Triton.

Either gives each tile of each matrix a block, and computes the whole of a tile however little of it
is needed. `python -m benchmarks.calibrate_xla` fits the constants.
"""

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import Costs, slowest
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._spec.formats import ceil_div

_LAUNCH_MICROSECONDS = 2
_SHARPNESS = 4
_LEAST_TILE, _USUAL_TILE = 16, 32


def dot_time(gemm: Gemm, gpu: Gpu, costs: Costs) -> float:
    """It leaves out any transposition. The SMs or memory set the pace."""

    def own(name: str) -> float:
        return costs[f"xla_{forms.arithmetic(gemm).name.lower()}.{name}"]

    m, n, k = map(_in_whole_tiles, (gemm.rows, gemm.cols, gemm.depth))
    each = own("matrix") + own("element") * (m * k + k * n + m * n) + own("term") * m * n * k
    memory = own("memory") * gemm.bytes / gpu.memory_bandwidth * 1e6
    return _LAUNCH_MICROSECONDS + slowest(_SHARPNESS, memory, each * gemm.batch_size / gpu.sm_count)


def _in_whole_tiles(side: int) -> int:
    tile = _LEAST_TILE if side <= _LEAST_TILE else _USUAL_TILE
    return tile * ceil_div(side, tile)
