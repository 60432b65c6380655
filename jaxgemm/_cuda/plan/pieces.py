"""Lets other SMs share a long group along K: see csrc/passes/pieces/pieces.h."""

import dataclasses

import numpy as np

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.launch import Launch, Work
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.plan.table import all_kernels
from jaxgemm._spec.formats import F32, F64, ceil_div

_MAX_PIECES = 64
_MICROSECONDS = 4  # It takes three more launches, which end at once if no group is long.
_LEAST_WORK = 2**34  # With fewer multiply-adds than this, those launches would show.


def with_pieces(launch: Launch, choice: Choice, gpu: Gpu) -> Launch:
    """Adds workspace for as many pieces as would fill the GPU twice."""
    gemm, out, kernel = launch.gemm, launch.out, all_kernels()[choice.kernel]
    is_plain = gemm.sums_groups and not gemm.epilogue and out.view.layout[:2] == "ij"
    is_plain = is_plain and out.dtype != F64  # The pieces are float32.
    if not (is_plain and all(isinstance(size, int) for size in out.shape) and out.size("i") == 1):
        return launch
    tiles = ceil_div(out.size("r"), kernel.tile_m) * ceil_div(out.size("c"), kernel.tile_n)
    count = min(2 * gpu.sm_count // tiles - 1, _MAX_PIECES)
    if count < 2 or gemm.rows * gemm.cols * gemm.depth < _LEAST_WORK:
        return launch
    workspace = {
        "pieces": ((1, count, *out.shape[2:]), F32, out.view.layout),
        "table": ((2 * out.size("j") + 3 * count,), np.dtype(np.uint32), out.view.layout),
    }
    work = Work(f"pass: any long group is summed in up to {count + 1} pieces", _MICROSECONDS)
    return dataclasses.replace(
        launch, workspace={**launch.workspace, **workspace}, work=(*launch.work, work)
    )
