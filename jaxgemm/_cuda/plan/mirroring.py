"""What mirrors a symmetric result: the kernel's own store, a pass in the same call, or XLA."""

import dataclasses
from collections.abc import Iterator

from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._cuda import library
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.costs import streaming_time
from jaxgemm._cuda.plan.family import Family
from jaxgemm._cuda.plan.forms import arithmetic
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Launch, Work
from jaxgemm._program.symmetry import Symmetry

_BY_KERNEL = Work("symmetric: only the lower triangle is computed, and it is stored twice")
_PASS_COST = 3  # The pass takes as long as streaming the result this many times over.


def with_mirroring(family: Family, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
    """The family's launches, each with the way in which its call mirrors, if it can."""
    for launch in family.launches(gemm, gpu):
        if _commutes(family, gemm):
            yield dataclasses.replace(launch, commutes=True)
        if not gemm.symmetry or not _sees_symmetry(launch, gemm.symmetry):
            yield from () if family.needs_symmetry else (launch,)
            continue
        if family.mirrors:
            yield _mirrored_by(launch, "kernel", _BY_KERNEL)
        if not family.needs_symmetry:  # Some of its tiles may be unable to cover a triangle.
            time = streaming_time(gpu, _PASS_COST * launch.out.bytes)
            yield _mirrored_by(launch, "pass", Work("pass: the lower triangle is mirrored", time))


def _commutes(family: Family, gemm: Gemm) -> bool:
    if not (gemm.symmetry and gemm.symmetry.is_gram):
        return False
    is_kept = gemm.symmetry.survives(gemm.epilogue or Epilogue(), gemm.out.labels)
    return is_kept and arithmetic(gemm) in family.commutes_in


def _mirrored_by(launch: Launch, mirror: str, work: Work) -> Launch:
    attributes = {**launch.attributes, "mirror": mirror}
    return dataclasses.replace(launch, attributes=attributes, work=(*launch.work, work))


def _sees_symmetry(launch: Launch, symmetry: Symmetry) -> bool:
    """Whether the call's rows and columns are the axes that mirror each other."""
    view, sizes = launch.out.view, launch.out.tensor.sizes
    sides = [tuple(x for x in side if sizes[x] != 1) for side in (symmetry.rows, symmetry.cols)]
    has_mirror = launch.is_one_product or launch.target == library.SPLIT_GEMM
    has_mirror &= not launch.gemm.is_complex  # Its real form is not symmetric.
    return has_mirror and [view.group("r"), view.group("c")] == sides
