"""The step that also sums the result over its tokens, which gives the gradient of a bias."""

from typing import ClassVar

import jax
import numpy as np

from jaxgemm._arrays.node import static, typed
from jaxgemm._program.op import Outputs
from jaxgemm._program.steps.step import Step
from jaxgemm._spec.formats import F32


class ColumnSums(Step):
    attributes: ClassVar = {}

    axes: tuple[int, ...] = static()  # They count from the end, so that `vmap` leaves them alone.

    def __str__(self) -> str:
        return "with each column's sum"

    @property
    def summed_axes(self) -> list[tuple[int, ...]]:
        return [self.axes]

    def outputs(self, result: jax.Array) -> Outputs:
        sizes = enumerate(result.shape, -result.ndim)
        return result, typed(tuple(1 if axis in self.axes else n for axis, n in sizes), F32)

    def apply(self, dtype: np.dtype, *values: jax.Array) -> Outputs:
        return values[0], values[0].sum(self.axes, F32, keepdims=True)
