"""float32 on the f16 tensor cores, in one part or in two: see csrc/passes/split/route.h."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from jaxgemm._cuda import library
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families import dense, portable
from jaxgemm._cuda.families.persistent import Tile
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import Costs, streaming_time
from jaxgemm._cuda.plan.family import Family
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.gemm import Gemm, Shape
from jaxgemm._cuda.plan.launch import (
    UNPADDED,
    Buffer,
    Launch,
    Work,
    arrange,
    is_aligned,
    padded_row,
)
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel
from jaxgemm._spec.formats import C64, F16, F32, ceil_div

Workspace = dict[str, tuple[Shape, np.dtype, str]]
_RUN = 16  # High and low parts take turns along K in runs of this length.
_MOST_DEPTH, _MOST_ROWS = 2**27, 2**28 - 1  # The pass counts these in 32 bits.
_LEAST_SIDE = 64  # With a shorter one, the pass alone takes longer than a float32 product.
# The repair's launch usually ends at once.
_GUARD = Work("guard: TF32 redoes any element that f16's range may have spoiled", 2)
_REAL_FORM = Work("route: the complex product is a real one of twice the width", 2)
_BLOCK_BYTES = 20_000  # One block of the pass reads this much of long rows in a microsecond.


class _Split(Family):
    """Goes ahead of a 16-bit family, whose schedules and cost model it keeps."""

    parts: ClassVar[int]
    arithmetic: ClassVar[Arithmetic]
    priced_as = "half"
    takes_complex = True

    def suits(self, gemm: Gemm) -> bool:
        return min(gemm.rows, gemm.cols, gemm.depth) >= _LEAST_SIDE and not gemm.spares_memory

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        if gemm.is_complex and gemm.sums_groups:  # The groups would have to double too.
            return
        for form in forms.dense(gemm, self.arithmetic):
            launch = arrange(form, UNPADDED, is_reserve=self._is_reserve(gemm, gpu))
            a, b, _ = launch.real_buffers
            if not (_can_split(a) and _can_split(b)):
                continue
            operands = {"a": a} | ({} if _has_one_operand(launch) else {"b": b})
            workspace: Workspace = {"doubted": ((1,), np.dtype(np.uint32), "ijrc")}
            for name, x in operands.items():
                workspace |= self._workspace(name, x)
            passes = (self._pass(x, gpu) for x in operands.values())
            work = *[_REAL_FORM] * gemm.is_complex, *passes, _GUARD
            if launch.overwrites_c:  # The repair needs `c`, so in a loop XLA copies the sum back.
                time = streaming_time(gpu, 2 * launch.out.bytes)
                work = *work, Work("memory: the result cannot take the place of c", time)
            yield dataclasses.replace(
                launch, target=library.SPLIT_GEMM, workspace=workspace, work=work
            )

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """Predicts only the product of the parts."""
        of_parts = dataclasses.replace(
            problem,
            k=_depth(problem.k, self.parts),
            element_bits=(16, 16),
            alignments=(128, 128, problem.alignments[2]),
        )
        return super().time(of_parts, gpu, choice, costs)  # type: ignore[safe-super]

    def _is_reserve(self, gemm: Gemm, gpu: Gpu) -> bool:
        return False

    def _workspace(self, name: str, x: Buffer) -> Workspace:
        layout = x.view.layout
        # A repair stores a real form, or an aligned copy of an unaligned operand, over the parts.
        is_stored = x.tensor.dtype == C64 or not is_aligned(x.shape[-1], F32)
        parts = 2 if is_stored else self.parts
        sizes = {axis: x.size(axis) for axis in layout} | {"c": _depth(x.size("c"), parts)}
        sizes[layout[-1]] = padded_row(F16.itemsize * sizes[layout[-1]]) // F16.itemsize
        return {
            f"{name}_parts": (tuple(sizes.values()), F16, layout),
            f"{name}_rows": ((*map(x.size, "ijr"), 4), F32, "ijrc"),
        }

    def _pass(self, x: Buffer, gpu: Gpu) -> Work:
        """A block takes a whole row, or in a cluster of 8 it takes 32 rows that lie across K."""
        row_bytes = x.size("c") * F32.itemsize
        longest = row_bytes * (1 if x.view.layout[-1] == "c" else 32 // 8) / _BLOCK_BYTES
        time = max(streaming_time(gpu, x.bytes * (1 + self.parts / 2)), longest)
        into = "one f16 part" if self.parts == 1 else "a high and a low f16 part"
        return Work(f"pass: each row of {x.tensor} is scaled, and rounded to {into}", time)


class OnePart(_Split, dense.Half):
    name, parts, arithmetic = "one_part", 1, Arithmetic.TF32

    def _is_reserve(self, gemm: Gemm, gpu: Gpu) -> bool:
        """With groups along K its rivals are reserves, which it must beat by price."""
        return gemm.sums_groups


class TwoParts(_Split, dense.Half):
    name, parts, arithmetic = "two_parts", 2, Arithmetic.FLOAT32
    priced_as = name  # Its consumers also promote the sums, which those of `half` do not.
    rate = dense.Half.rate * 2 // 3  # Two parts of each operand make three products.
    skips_idle_rows = False

    def tile(self, kernel: Kernel) -> Tile:
        totals = 2 * kernel.tile_m * kernel.tile_n
        return super().tile(kernel)._replace(runs_ahead=True, scale_bytes=totals)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        """A group along K could start in the middle of a run."""
        return iter(()) if gemm.sums_groups else super().launches(gemm, gpu)


class PortableOnePart(_Split, portable.Half):
    folder, name, parts, arithmetic = "sm80/parts", "one_part", 1, Arithmetic.TF32

    def _is_reserve(self, gemm: Gemm, gpu: Gpu) -> bool:
        return gpu.is_hopper


class PortableTwoParts(_Split, portable.Half):
    folder, name, parts, arithmetic = "sm80/parts", "two_parts", 2, Arithmetic.FLOAT32
    priced_as, tile_k = "two_parts", 64


def _depth(depth: int, parts: int) -> int:
    return parts * ceil_div(depth, _RUN) * _RUN


def _can_split(x: Buffer) -> bool:
    if not all(isinstance(size, int) for size in x.shape):
        return False
    return x.size("c") <= _MOST_DEPTH and x.size("i") * x.size("j") * x.size("r") <= _MOST_ROWS


def _has_one_operand(launch: Launch) -> bool:
    """Whether the call sees one array in the same way twice, as in `x @ x.T`."""

    def axes(x: Buffer) -> list[list[int]]:
        return [[x.view.labels.index(label) for label in group] for group in x.view.groups]

    a, b, symmetry = launch.a, launch.b, launch.gemm.symmetry
    is_gram = symmetry is not None and symmetry.is_gram and not launch.gemm.is_complex
    return is_gram and (axes(a), a.view.layout, a.shape) == (axes(b), b.view.layout, b.shape)
