"""What a suffix in the kernel table adds to a family: a fused step, or the gathering of rows."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.block_fp8 import Fp8Block
from jaxgemm._cuda.families.persistent import Persistent, Tile
from jaxgemm._cuda.plan.costs import Costs, rewrites
from jaxgemm._cuda.plan.family import StepLists
from jaxgemm._cuda.plan.gemm import Gemm, Shape
from jaxgemm._cuda.plan.launch import Launch, Work, is_aligned
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel, all_kernels
from jaxgemm._program.steps.add import Add
from jaxgemm._program.steps.column_sums import ColumnSums
from jaxgemm._program.steps.exponentials import Exponentials
from jaxgemm._program.steps.gate import Gate
from jaxgemm._program.steps.gate_gradient import GateGradient, QuantizingGateGradient
from jaxgemm._program.steps.pre_activation import SavePreActivation
from jaxgemm._program.steps.quantize import QuantizeRows
from jaxgemm._spec.axes import positions
from jaxgemm._spec.formats import BF16, E4M3, F16, F32, FP8_ROWS, I32, ceil_div

_BLOCK = 128
_SUMMED_ROWS = 16  # A partial sum of a column covers this many: see csrc/epilogue/layer_step.h.


class _WithStep(Persistent):
    """The steps' stores are in csrc/sm90/store."""

    has_gate: ClassVar[bool] = True  # Whether its Gate or GateGradient is for a layer with a gate.

    def tile(self, kernel: Kernel) -> Tile:
        tile = super().tile(kernel)
        return tile if self.swapped else tile._replace(slot_bytes=512 * tile.m)

    def is_built_for(self, gemm: Gemm) -> bool:
        if not super().is_built_for(gemm):
            return False
        if not isinstance(step := gemm.steps[0], Gate | GateGradient):
            return True
        return step.gating.has_gate == self.has_gate and (self.has_gate or not gemm.is_grouped)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for launch in super().launches(gemm, gpu):  # type: ignore[safe-super]
            out, layout, step = launch.out, launch.out.view.layout, gemm.steps[0]
            has_rows = layout[-1] == "c" and out.shape[-1] % 8 == 0
            has_rows &= not step.row_sums or out.view.groups[-1] == out.view.labels[-1:]
            if out.dtype == BF16 and has_rows and launch.gemm.epilogue == gemm.epilogue:
                workspace = dict.fromkeys(step.arrays, (out.shape, BF16, layout))
                blocks = FP8_ROWS.scales_shape(out.shape), F32, layout
                workspace |= dict.fromkeys(step.row_sums, blocks)
                yield dataclasses.replace(launch, workspace=workspace)

    def priced(self, problem: Problem) -> Problem:
        """The product without a step that takes about as long."""
        return problem

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        return super().time(self.priced(problem), gpu, choice, costs)


class SavingPreActivation(_WithStep):
    suffix, step_lists = "keeping", ((SavePreActivation,),)

    def priced(self, problem: Problem) -> Problem:
        return dataclasses.replace(problem, result_bytes=4)


class WithExponentials(_WithStep):
    suffix, step_lists = "exponentiating", ((Exponentials,),)

    def tile(self, kernel: Kernel) -> Tile:
        slots = 1 if isinstance(self, Fp8Block) else 2
        return super().tile(kernel)._replace(slot_bytes=slots * 128 * kernel.tile_m)

    def is_built_for(self, gemm: Gemm) -> bool:
        step = gemm.steps[0] if super().is_built_for(gemm) else None
        if not isinstance(step, Exponentials) or not isinstance(step.width, int):
            return False
        return isinstance(self, Fp8Block) or not step.quantizes

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        (step,) = gemm.steps
        assert isinstance(step, Exponentials)
        for launch in super().launches(gemm, gpu):
            blocks, _, layout = launch.workspace["row_sums"]
            dtypes = {"maxima": F32, "argmaxima": I32} if step.objective.finds_argmax else {}
            dtypes |= {"out_scales": F32} if step.quantizes else {}
            workspace = {name: (blocks, dtype, layout) for name, dtype in dtypes.items()}
            workspace["label_logits"] = (*blocks[:-1], 1), F32, layout
            if step.offsets is None:
                workspace["out"] = (*blocks[:-1], 1), BF16, layout
                launch = dataclasses.replace(launch, attributes={"cols": launch.out.shape[-1]})
            out = launch.out._replace(dtype=E4M3) if step.quantizes else launch.out
            yield dataclasses.replace(launch, out=out, workspace={**launch.workspace, **workspace})

    def priced(self, problem: Problem) -> Problem:
        """An exponential takes about as long as an activation."""
        return dataclasses.replace(problem, result_bytes=2, gates=True)


class WithGateGradient(_WithStep):
    suffix = "sloping"
    step_lists: ClassVar[StepLists] = ((GateGradient,),)

    def is_built_for(self, gemm: Gemm) -> bool:
        takes_scores = "scored" in self.name or self.gathers is not None
        return super().is_built_for(gemm) and bool(gemm.steps[0].row_sums) == takes_scores

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """The step runs under the next tile's mainloop, so it costs only its traffic."""
        size = 4 if self.has_gate else 2
        heavy = dataclasses.replace(problem, result_bytes=size, c_bytes=size, accumulates=True)
        return super().time(heavy, gpu, choice, {**costs, "fuse_sum": 0})


class WithScores(WithGateGradient):
    suffix = "scored_sloping"


class WithActivationGradient(WithGateGradient):
    suffix, has_gate = "differentiating", False
    step_lists = (GateGradient,), (GateGradient, ColumnSums)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        """The kernel sums its rows, so those must be just the axes that the step sums."""
        for launch in super().launches(gemm, gpu):
            (tensor, view, shape, *_), step = launch.out, gemm.steps[-1]
            if not isinstance(step, ColumnSums):
                yield launch
                continue
            summed = {tensor.labels[axis] for axis in step.axes if tensor.shape[axis] != 1}
            if summed == set(view.group("r")) and not view.transposes(tensor.sizes):
                sizes = zip(shape, view.layout, strict=True)
                parts = tuple(ceil_div(n, _SUMMED_ROWS) if x == "r" else n for n, x in sizes)
                yield dataclasses.replace(
                    launch, workspace={"column_sums": (parts, F32, view.layout)}
                )


class Adding(_WithStep):
    suffix, step_lists = "paired", ((Add,),)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for launch in super().launches(gemm, gpu):
            if not any(x.repacked or x.tensor.factors for x in (launch.a, launch.b)):
                yield launch

    def most_splits(self, problem: Problem, multicast_size: int) -> int:
        return 1

    def priced(self, problem: Problem) -> Problem:
        return dataclasses.replace(problem, k=2 * problem.k)


class WithGate(_WithStep):
    suffix = "gated"
    step_lists: ClassVar[StepLists] = ((Gate,),)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for launch in super().launches(gemm, gpu):
            # Only b can have a second weight beside it, and the call has no workspace for that.
            a, b = launch.a.tensor, launch.b.tensor
            if b.position == 1 and not launch.b.repacked and not (self.swapped and a.factors):
                again = (Work(f"{text}, for the gate", time) for text, time in rewrites(b, gpu))
                yield dataclasses.replace(launch, work=(*launch.work, *again))

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        """A tile that quantizes must hold one whole block of each hidden row."""
        if problem.result_bytes == 2 or kernel.tile_n == 2 * _BLOCK:
            yield from super().schedules(self.priced(problem), gpu, kernel)

    def priced(self, problem: Problem) -> Problem:
        return dataclasses.replace(problem, n=2 * problem.n, result_bytes=2)


class WithActivation(_WithStep):
    suffix, has_gate = "activating", False
    step_lists: ClassVar[StepLists] = ((Gate,),)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        """The kernel's columns must be the hidden features, and its bias one row."""
        for launch in super().launches(gemm, gpu):
            view, terms = launch.out.view, gemm.epilogue.terms if gemm.epilogue else {}
            rows = positions(view.group("r"), view.labels)
            is_one_row = all(x.shape[axis] == 1 for x in terms.values() for axis in rows)
            if is_one_row and view.group("c") == view.labels[-1:]:
                yield launch

    def priced(self, problem: Problem) -> Problem:
        """Only in bf16 does the step run under the next tile's mainloop."""
        return dataclasses.replace(problem, result_bytes=2, gates=isinstance(self, Fp8Block))


def _in_block_fp8(launch: Launch) -> Launch:
    out = launch.out
    scales = FP8_ROWS.scales_shape(out.shape), F32, out.view.layout
    workspace = {**launch.workspace, "out_scales": scales}
    return dataclasses.replace(launch, out=out._replace(dtype=E4M3), workspace=workspace)


class _Quantizing(_WithStep):
    """It may also quantize the hidden rows."""

    priced_as = Fp8Block.name
    step_lists: ClassVar[StepLists] = (Gate,), (Gate, QuantizeRows)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for launch in super().launches(gemm, gpu):
            if not gemm.steps[1:]:
                yield launch
            elif launch.out.tensor.shape[-1] % _BLOCK == 0:
                yield _in_block_fp8(launch)


class Fp8BlockWithActivation(_Quantizing, WithActivation, Fp8Block):
    name = "fp8_block_activating"


class Fp8BlockWithActivationGradient(_WithStep, Fp8Block):
    """It takes one matrix: see csrc/sm90/store/quantized_derivatives.cuh."""

    name, priced_as = "fp8_block_differentiating", Fp8Block.name
    step_lists, has_gate = ((QuantizingGateGradient,),), False

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        (step,), (*batch, m, n) = gemm.steps, gemm.out.shape
        assert isinstance(step, QuantizingGateGradient)
        fits = not batch and is_aligned(m, E4M3) and n % _BLOCK == 0 and step.rounding == "exact_up"
        for launch in super().launches(gemm, gpu) if fits else ():
            shape, blocks = (1, 1, n, m), ceil_div(m, _BLOCK)
            arrays: dict[str, tuple[Shape, np.dtype]] = {}
            if step.sums_columns:
                arrays["column_sums"] = (1, 1, blocks, n), F32
            for name in ("transposed", "hidden"):
                arrays[f"{name}_values"] = shape, E4M3
                arrays[f"{name}_scales"] = FP8_ROWS.scales_shape(shape), F32
            workspace = {name: (*x, "ijrc") for name, x in arrays.items()}
            yield _in_block_fp8(dataclasses.replace(launch, workspace=workspace))

    def most_splits(self, problem: Problem, multicast_size: int) -> int:
        return 1

    def priced(self, problem: Problem) -> Problem:
        return dataclasses.replace(problem, result_bytes=3, c_bytes=2)

    def _store_cycles(self, problem: Problem, tile: Tile, choice: Choice, costs: Costs) -> float:
        return costs["quantized_derivatives"]


class Fp8BlockWithGate(_Quantizing, WithGate, Fp8Block):
    name = "fp8_block_gated"

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """The wide tile has too few stages to keep memory busy. Without groups, the next product's
        head start makes up for that."""
        starves = problem.row_groups > 0 and all_kernels()[choice.kernel].tile_n > _BLOCK
        efficiency = costs["memory_efficiency"] * (1 - costs["wide_gate"] * starves)
        return super().time(problem, gpu, choice, {**costs, "memory_efficiency": efficiency})


class WithResidual(Persistent):
    """A product with no step, whose Epilogue is a residual in bf16 and perhaps a bias."""

    suffix, sums_groups_of_blocks = "residual", False

    def is_built_for(self, gemm: Gemm) -> bool:
        if gemm.is_grouped or not gemm.epilogue or not super().is_built_for(gemm):
            return False
        (c, bias), shape = (gemm.epilogue.c, gemm.epilogue.bias), gemm.out.shape
        is_row = bias is None or bias.size == bias.shape[-1] == shape[-1]
        is_whole = c is not None and (c.shape, c.dtype, gemm.out.dtype) == (shape, BF16, BF16)
        return is_row and is_whole and gemm.epilogue == Epilogue(c=c, bias=bias)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for launch in super().launches(gemm, gpu):  # type: ignore[safe-super]
            out, (a, b) = launch.out, (launch.a, launch.b)
            is_matrix = out.view.layout[-1] == "c" and out.size("i") == out.size("j") == 1
            is_plain = a.dtype != F16 and not any(x.tensor.factors for x in (a, b))
            has_rows = out.view.group("c") == out.view.labels[-1:] and is_aligned(
                out.size("c"), BF16
            )
            if (
                is_matrix
                and is_plain
                and has_rows
                and launch.gemm.epilogue
                and not b.tensor.is_widened
            ):
                yield dataclasses.replace(launch, attributes={"step": "residual"})

    def most_splits(self, problem: Problem, multicast_size: int) -> int:
        return 1

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """The residual loads during the mainloop, so it costs only its traffic."""
        return super().time(problem, gpu, choice, {**costs, "fuse_c": 0})


class Gathering(Persistent):
    """It picks the rows of a grouped product's first operand: see csrc/sm90/load/gather.cuh."""

    suffix, gathers = "gathering", 0

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for launch in super().launches(gemm, gpu):  # type: ignore[safe-super]
            gathered = (x for x in (launch.a, launch.b) if x.tensor.is_gathered)
            if not any(x.repacked or x.tensor.made_by for x in gathered):
                yield launch

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        """Only TMA can share a load between blocks."""
        every = super().schedules(problem, gpu, kernel)
        return (x for x in every if (x.cluster_m if self.gathers else x.cluster_n) == 1)


class GatheringSecond(Gathering):
    suffix, gathers = "b_gathering", 1
