"""Scaled weights, decoded in registers: see the feeds in csrc/sm90/load."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.persistent import Persistent, Tile
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.family import ranked
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Launch, Work, arrange
from jaxgemm._cuda.plan.table import Kernel
from jaxgemm._spec.formats import E2M1, E4M3, E5M2, FORMATS, FP8_WHOLE_ROWS, I4, I8

_LAUNCH_MICROSECONDS = 2.9
_COARSE = FORMATS["int4_1x128"], FORMATS["int4_row"]


class _Weights(Persistent):
    tile_k, rate = 128, 2048
    swapped = True
    elements: ClassVar[tuple[np.dtype, ...]]

    def tile(self, kernel: Kernel) -> Tile:
        bits, rows = self.bits[1], kernel.tile_m
        slices = 256 // kernel.tile_n if rows <= 4 * bits else 1
        tile_k = 256 if bits == 4 and rows <= 32 else 128
        return super().tile(kernel)._replace(slices=slices, tile_k=tile_k)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for form in forms.with_weights_second(gemm):
            if form.b.dtype in self.elements:
                yield self.with_sorting(arrange(form, k_major="ab", free_result=True), gpu)

    def with_sorting(self, launch: Launch, gpu: Gpu) -> Launch:
        weights, problem = launch.b.tensor, launch.problem
        if weights.interleaved or self.bits[1] != 4:
            return launch
        # Tall tiles hide most of the time that sorting the bits adds.
        fraction = (0.15 if problem.m <= 128 else 0.04) + 0.12 * bool(weights.factors)
        time = fraction * (ranked(self, problem, gpu)[0][0] - _LAUNCH_MICROSECONDS)
        text = "pass: the kernel sorts the bits of weights that are not prepared"
        return dataclasses.replace(launch, work=(Work(text, time),))


class Weights8(_Weights):
    name, bits, elements = "weights8", (16, 8), (E4M3, E5M2)


class Weights4(_Weights):
    name, bits, elements = "weights4", (16, 4), (E2M1,)


class Integers8(_Weights):
    name, bits, elements, priced_as = "integers8", (16, 8), (I8,), Weights8.name


class Integers4(_Weights):
    name, bits, elements, priced_as = "integers4", (16, 4), (I4,), Weights4.name


class CoarseIntegers4(_Weights):
    """A few rows, whose sums take the scales: see csrc/sm90/mainloop/coarse.cuh."""

    name, bits, elements = "coarse_integers4", (16, 4), (I4,)

    def tile(self, kernel: Kernel) -> Tile:
        tile = super().tile(kernel)
        return tile._replace(slices=max(tile.slices, 2))

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for launch in super().launches(gemm, gpu):
            if launch.b.tensor.format in _COARSE:
                yield launch


class _OnFp8Cores(_Weights):
    """FP8 times 4-bit weights that are widened in registers, exactly for any scales."""

    bits, rate, rounds_to_bf16 = (8, 4), 4096, False

    def orders(self, gemm: Gemm) -> Iterator[Gemm]:
        for order in forms.with_four_bits_second(gemm):
            if order.b.dtype in self.elements:
                yield order.replace(b=forms.readable(order.b, True))


class _WithBlockFp8(_OnFp8Cores):
    backs_up_widening = True

    def tile(self, kernel: Kernel) -> Tile:
        return super().tile(kernel)._replace(scale_bytes=64 * kernel.tile_m)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for order in self.orders(gemm):
            yield arrange(order.replace(a=forms.in_blocks(order.a)), k_major="ab", free_result=True)


class Fp8Weights4(_WithBlockFp8):
    """See csrc/sm90/mainloop/shifted.cuh."""

    name, elements = "fp8_weights4", (E2M1,)


class Fp8Integers4(_WithBlockFp8):
    """See csrc/sm90/mainloop/widened.cuh."""

    name, elements = "fp8_integers4", (I4,)


class Fp8RowWeights4(_OnFp8Cores):
    """With no scales of its own to apply, Fp8Weights4's mainloop promotes less often."""

    name, elements = "fp8_row_weights4", (E2M1,)

    def launches(self, gemm: Gemm, gpu: Gpu) -> Iterator[Launch]:
        for order in self.orders(gemm):
            if order.a.format == FP8_WHOLE_ROWS:
                yield arrange(forms.with_factors(order), k_major="ab", free_result=True)
