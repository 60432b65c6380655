"""Operands with a scale for each 128 of K: see csrc/sm90/mainloop/promoted.cuh."""

import dataclasses
import math
from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.persistent import Persistent, Tile
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import Costs
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.gemm import Gemm, Rewrite, Tensor
from jaxgemm._cuda.plan.launch import Launch, arrange
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel, all_kernels
from jaxgemm._spec.formats import BF16, E4M3, FP8_ROWS, FP8_SQUARES


class Promoted(Persistent):
    """Partial sums pass through the CUDA cores after every tile of K."""

    bits, tile_k, rate = (8, 8), 128, 4096
    rounds_to_bf16 = False

    def tile(self, kernel: Kernel) -> Tile:
        return super().tile(kernel)._replace(col_passes=2 if kernel.tile_n > 208 else 1)

    def time(self, problem: Problem, gpu: Gpu, choice: Choice, costs: Costs) -> float:
        """A second pass down the tile reads B again, and other scales."""
        is_tall = all_kernels()[choice.kernel].tile_m == 256
        return super().time(problem, gpu, choice, costs) * (1 + costs["tall_promotion"] * is_tall)

    def on_fp8_cores(self, gemm: Gemm) -> Iterator[Gemm]:
        if forms.arithmetic(gemm) is Arithmetic.HALF and forms.can_both_stay_narrow(gemm):
            a, b = (forms.narrow(x, gemm) for x in (gemm.a, gemm.b))
            yield forms.oriented(gemm.replace(a=a, b=b))
        yield from forms.widened(gemm)


class _WithScales(Promoted):
    def tile(self, kernel: Kernel) -> Tile:
        scale_bytes = (128 if kernel.tile_n >= 192 else 64) * kernel.tile_m
        return super().tile(kernel)._replace(scale_bytes=scale_bytes)


class Fp8Block(_WithScales):
    """Needs square blocks in its second operand, or one scale for each of its rows."""

    name, sums_groups_of_blocks = "fp8_block", True

    def tile(self, kernel: Kernel) -> Tile:
        groups = kernel.tile_n // math.gcd(kernel.tile_n, 128)
        pairs_k_tiles = kernel.tile_m == 128 >= kernel.tile_n
        return super().tile(kernel)._replace(scale_groups=groups, runs_ahead=pairs_k_tiles)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for form in map(forms.with_factors, self.on_fp8_cores(gemm)):
            b = form.b
            if form.coarse_scales and b.position == 1 and not b.is_square:
                b = _in_squares(b)
            launch = arrange(form.replace(b=b), k_major="ab")
            if launch.gemm.b.is_square or not b.format:
                # With no scales at all, the family of MX does less work.
                yield dataclasses.replace(launch, is_reserve=not launch.gemm.formats)


class Fp8BlockTransposing(Fp8Block):
    """For a weight's gradient: see csrc/sm90/store/transposing.cuh."""

    name, priced_as, sums_groups_of_blocks = "fp8_block_transposing", Fp8Block.name, False

    def tile(self, kernel: Kernel) -> Tile:
        return super().tile(kernel)._replace(slot_bytes=0)

    def _store_cycles(self, problem: Problem, tile: Tile, choice: Choice, costs: Costs) -> float:
        return costs["transposed_store"]

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for form in self.on_fp8_cores(gemm) if gemm.coarse_scales and not gemm.is_grouped else ():
            if form.a.format == form.b.format == FP8_ROWS and not form.epilogue:
                swapped = form.replace(a=form.b, b=_in_squares(form.a))
                yield arrange(swapped, k_major="ab", free_result=True)


def _in_squares(x: Tensor) -> Tensor:
    shape, factors = (*x.shape[:-1], x.shape[-1] + -x.shape[-1] % 128), (*x.shape[:-1], 1)
    return x.after(Rewrite.SQUARE_SCALES, shape=shape, format=FP8_SQUARES, factors=factors)


class Fp8Rows(_WithScales):
    name, sums_groups_of_blocks = "fp8_rows", True

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for form in map(forms.with_factors, self.on_fp8_cores(gemm)):
            launch = arrange(form, k_major="ab")
            # The family above does less work for the same result.
            is_reserve = launch.gemm.b.is_square or not form.b.format
            yield dataclasses.replace(launch, is_reserve=is_reserve)


class Bf16Rows(_WithScales):
    """Decoding would round. The codes are exact in bf16, and the scales meet the accumulator."""

    name = "bf16_rows"
    bits, tile_k, rate = (16, 16), 64, 2048

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        operands = gemm.a, gemm.b
        inexact = [x for x in operands if x.format and not x.format.is_exact_in_bf16]
        if (
            forms.arithmetic(gemm) is Arithmetic.FLOAT32
            and all(x.format or x.dtype == BF16 for x in operands)
            and not any(forms.has_summed_factors(x, gemm) for x in operands)
            and all(x.dtype == E4M3 and forms.can_stay_narrow(x, gemm) for x in inexact)
        ):
            codes = {x: forms.cast(forms.in_blocks(forms.narrow(x, gemm)), BF16) for x in inexact}
            a, b = (codes.get(x) or forms.decoded(x, BF16) for x in operands)
            yield arrange(forms.oriented(gemm.replace(a=a, b=b)), k_major="ab")
