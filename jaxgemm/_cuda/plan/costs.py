"""What the families' cost models share, and the price of all that surrounds a kernel."""

import functools
import json
from collections.abc import Iterator, Mapping
from importlib import resources

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.gemm import Gemm, Rewrite, Tensor
from jaxgemm._cuda.plan.launch import Launch, Work

Costs = Mapping[str, float]
COSTS = resources.files("jaxgemm._cuda") / "costs.json"
CYCLES_PER_MICROSECOND = 1700
_LAUNCH_MICROSECONDS = 2
_CONVERTED_BYTES = 21_600  # An SM that converts reads and writes this much in a microsecond.


@functools.cache
def fitted_costs() -> Costs:
    """The models' constants, which `python -m benchmarks.calibrate` fits to measurements."""
    return json.loads(COSTS.read_text())


def slowest(sharpness: float, *times: float) -> float:
    """A soft maximum: two limits that are close get in each other's way."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def streaming_time(gpu: Gpu, size: float) -> float:
    """The microseconds that a kernel takes if it only moves `size` bytes."""
    return _LAUNCH_MICROSECONDS + size / (0.85 * gpu.memory_bandwidth / 1e6)


def converting_time(gpu: Gpu, size: float) -> float:
    """With memory quicker than an H100's, the SMs set the pace of a pass with much arithmetic."""
    return max(streaming_time(gpu, size), size / (_CONVERTED_BYTES * gpu.sm_count))


def work_before(launch: Launch, gpu: Gpu) -> Iterator[Work]:
    shared_launch = 0
    for x in (launch.a, launch.b):
        yield from rewrites(x.tensor, gpu)
        time = (converting_time if x.is_decoded else streaming_time)(gpu, x.tensor.bytes + x.bytes)
        if x.repacked:  # One launch repacks both operands.
            time, shared_launch = time - shared_launch, _LAUNCH_MICROSECONDS
        if x.is_decoded:
            yield Work(Rewrite.DECODE.value.format(x.tensor, x), time)
            continue
        if x.view.transposes(x.tensor.sizes):
            yield Work(f"copy: {x.tensor} is transposed", time)
        if x.shape != x.unpadded:
            source = f"{x.dtype} {list(x.unpadded)}"
            yield Work(Rewrite.PAD.value.format(source, list(x.shape)), time)


def work_after(gemm: Gemm, launch: Launch, gpu: Gpu) -> Iterator[Work]:
    """XLA does all of these in one pass."""
    out = launch.out
    texts = {
        "copy: the result is transposed": out.view.transposes(out.tensor.sizes),
        "XLA: sums the parts, which the kernel multiplies as a batch": (
            out.tensor.labels != gemm.out.labels
        ),
        "XLA: applies the epilogue, whose types or shapes the kernels cannot fuse": (
            gemm.epilogue is not None and launch.gemm.epilogue is None
        ),
        "XLA: mirrors the lower triangle": launch.leaves_mirroring,
        f"copy: the result is converted to {gemm.out.dtype}": (
            out.dtype != out.tensor.dtype and "out_scales" not in launch.workspace
        ),
    }
    time = streaming_time(gpu, out.bytes + gemm.out.bytes)
    for index, text in enumerate(text for text, holds in texts.items() if holds):
        yield Work(text, 0 if index else time)


def rewrites(x: Tensor, gpu: Gpu) -> Iterator[Work]:
    if x.made_by:
        rewrite, source = x.made_by
        yield from rewrites(source, gpu)
        moves_only_scales = rewrite in (Rewrite.ROW_SCALES, Rewrite.BLOCK_SCALES)
        moved = 0 if moves_only_scales else source.bytes + x.bytes
        if rewrite is Rewrite.FACTORS:
            yield Work(rewrite.value.format(source))
        elif rewrite.value:
            yield Work(rewrite.value.format(source, x), streaming_time(gpu, moved))
