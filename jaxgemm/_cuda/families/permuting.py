"""A result whose rows and columns are axes that lie apart: see csrc/sm90/store/permuting.cuh."""

import dataclasses
import math
from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.dense import PingPong
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Buffer, Launch, Work, arrange

_DIGITS = 3  # So many axes of the result can make up its rows, its columns, or a batch level.
_RUN = 8  # A lane stores this many columns at once.
_SECTOR_BYTES = 32
_MOST_ELEMENTS = 2**31 - 1


class Permuting(PingPong):
    name, priced_as = "pingpong_permuting", PingPong.name

    def suits(self, gemm: Gemm) -> bool:
        return len(gemm.out.shape) > 2 and super().suits(gemm)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        if gemm.epilogue or not gemm.is_plain:
            return
        for form in forms.dense(gemm, Arithmetic.HALF):
            launch = arrange(form.replace(out=form.out.in_any_order()))
            out = launch.out._replace(tensor=gemm.out)
            fits = out.dtype == gemm.out.dtype and out.dtype.itemsize == 2
            if fits and out.view.transposes(out.tensor.sizes) and (digits := _digits(out)):
                # A run that is half a sector makes L2 do twice the work.
                is_short = digits["c0_size"] * 2 % _SECTOR_BYTES != 0
                time = is_short * out.bytes / gpu.memory_bandwidth * 1e6
                yield dataclasses.replace(
                    launch,
                    out=out._replace(view=out.view._replace(is_permuted=True)),
                    attributes={"step": "permute", **digits},
                    work=(Work("store: permutes the result's axes", time),),
                )


def _digits(out: Buffer) -> dict[str, int] | None:
    """The size and the stride of each axis of each index, or None if the store cannot take them."""
    labels, shape, attributes = out.tensor.labels, out.tensor.shape, dict[str, int]()
    for index in "ijrc":
        digits: list[tuple[int, int]] = []
        for axis in map(labels.index, reversed(out.view.group(index))):
            size, stride = shape[axis], math.prod(shape[axis + 1 :])
            if digits and math.prod(digits[-1]) == stride:
                size, stride = size * digits[-1][0], digits.pop()[1]
            digits.append((size, stride))
        if len(digits) > _DIGITS:
            return None
        for place, (size, stride) in enumerate(digits):
            attributes |= {f"{index}{place}_size": size, f"{index}{place}_stride": stride}
    has_runs = attributes.get("c0_stride") == 1 and attributes["c0_size"] % _RUN == 0
    return attributes if has_runs and math.prod(shape) <= _MOST_ELEMENTS else None
