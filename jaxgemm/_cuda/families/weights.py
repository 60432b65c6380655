"""bf16 times scaled weights, decoded in registers: see csrc/sm90/load/feed_weights.cuh."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import jax

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.persistent import Persistent, Tile
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.family import ranked
from jaxgemm._cuda.plan.launch import Launch, Step, arrange
from jaxgemm._cuda.plan.product import Product
from jaxgemm._cuda.plan.table import Kernel

_LAUNCH_MICROSECONDS = 2.9


class _Weights(Persistent):
    step, rate = 128, 2048
    swapped = True
    most_sliced_rows: ClassVar[int]

    def tile(self, kernel: Kernel) -> Tile:
        slices = 256 // kernel.tile_n if kernel.tile_m <= self.most_sliced_rows else 1
        return super().tile(kernel)._replace(slices=slices)

    def launches(self, product: Product, gpu: Gpu) -> Iterator[Launch]:
        for form in forms.with_weights_second(product):
            if jax.dtypes.itemsize_bits(form.b.dtype) == self.bits[1]:
                yield arrange(form, k_major="ab", free_result=True)


class Weights8(_Weights):
    name, bits, most_sliced_rows = "weights8", (16, 8), 32


class Weights4(_Weights):
    name, bits, most_sliced_rows = "weights4", (16, 4), 16

    def tile(self, kernel: Kernel) -> Tile:
        return super().tile(kernel)._replace(step=256 if kernel.tile_m <= 32 else 128)

    def launches(self, product: Product, gpu: Gpu) -> Iterator[Launch]:
        for launch in super().launches(product, gpu):
            weights, problem = launch.b.tensor, launch.problem
            if not weights.interleaved:  # Tall tiles hide most of what that adds.
                share = (0.15 if problem.m <= 128 else 0.04) + 0.12 * bool(weights.factors)
                time = share * (ranked(self, problem, gpu)[0][0] - _LAUNCH_MICROSECONDS)
                text = "pass: the kernel sorts the bits of weights that are not prepared"
                launch = dataclasses.replace(launch, steps=(Step(text, time),))
            yield launch
