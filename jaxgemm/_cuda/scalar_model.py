"""The cost model of the scalar kernel: see csrc/scalar/gemm_kernel.cuh."""

from collections.abc import Mapping

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.kernel_table import kernel_table
from jaxgemm._cuda.problem import Choice, Problem
from jaxgemm._formats import ceil_div

_FLOAT64_SLOWDOWN = 2  # Measured apart: the calibration has no float64.
_LANES = 32
_LINE_BYTES = 128
_RUN_LENGTH = 4
_WARPS_PER_SM = 48


def limits(
    problem: Problem, gpu: Gpu, choice: Choice, costs: Mapping[str, float]
) -> tuple[float, list[float]]:
    """Microseconds: what every launch takes, and then the cores, L1, load latency and memory."""

    def own(name: str) -> float:
        return costs[f"scalar.{name}"]

    rows, team = kernel_table()[choice.kernel].tile_m, choice.splits
    m, n, k, element = problem.m, problem.n, problem.k, problem.element_bits[0] // 8
    length = 1 if k % _RUN_LENGTH else _RUN_LENGTH
    b_loads = 1 if problem.b_is_k_major else length
    warps, turns = ceil_div(choice.blocks(problem), _LANES), ceil_div(k, team * length)
    rounds = ceil_div(turns * length, 8 if rows == 1 else 4)

    # What the lanes of one warp span.
    tiles, tiles_down = _LANES / team, ceil_div(m, rows)
    across = min(tiles, n)
    down = min(tiles / across, tiles_down)
    members = tiles / (across * down)
    along = min(team, k // length)
    a_lines = _lines(element, (along, length), (down, rows * k), (members, m * k))
    if problem.b_is_k_major:
        b_lines = _lines(element, (along, length), (across, k), (members, n * k))
    else:
        b_lines = _lines(element, (across, 1), (along, length * n), (members, n * k))
    stored = _lines(problem.result_bytes, (across, 1), (down, rows * n), (members, m * n))

    turn = own("load") * (rows + b_loads) + own("multiply") * rows * length
    turn += own("widen") * (rows + 1) * length * (element == 2)
    work = own("warp") + own("row") * rows + own("round") * rounds + turns * turn
    work += own("shuffle") * rows * (team.bit_length() - 1)
    lookups = turns * (own("a_line") * rows * a_lines + own("b_line") * b_loads * b_lines)
    lookups += turns * own("word") * (rows + 1) * ceil_div(length * element, 4)
    lookups += own("stored_line") * rows * stored
    serial = own("warp_latency") + rounds * own("load_latency") + own("lone") * (work + lookups)

    read = (problem.a_batch * m + problem.b_batch * n) * k * element
    moved = read * own("read") + problem.result_size * own("write")
    warps_per_sm = ceil_div(warps, gpu.sm_count)
    slowdown = _FLOAT64_SLOWDOWN if element == 8 else 1
    return own("launch"), [
        slowdown * warps_per_sm * work,
        slowdown * warps_per_sm * lookups,
        slowdown * max(warps_per_sm / _WARPS_PER_SM, 1) * serial,
        moved / gpu.memory_bandwidth * 1e6,
    ]


def _lines(element: int, *axes: tuple[float, int]) -> float:
    """The cache lines that one access touches. Axes are (lanes, stride), the shortest first."""
    lines = 1.0
    for lanes, stride in axes:
        lines += (lanes - 1) * min(stride * element / _LINE_BYTES, lines)
    return lines
