"""The step that saves the result before its Epilogue's activation, for the backward pass."""

from collections.abc import Sequence
from typing import ClassVar

import jax
import numpy as np

from jaxgemm._arrays.epilogue import ACTIVATIONS, accumulator_dtype
from jaxgemm._arrays.node import static
from jaxgemm._program.op import Outputs, Run
from jaxgemm._program.steps.step import Accumulator, Apply, Step


class SavePreActivation(Step):
    attributes: ClassVar = {"step": "keep"}
    arrays = ("u",)

    activation: str = static()  # The Epilogue names the same one.

    def __str__(self) -> str:
        return "saving the pre-activation"

    def apply(self, dtype: np.dtype, *values: jax.Array) -> Outputs:
        wide = values[0].astype(accumulator_dtype(dtype))
        return ACTIVATIONS[self.activation](wide).astype(dtype), wide.astype(dtype)

    def compose(self, run: Run, accumulators: Sequence[Accumulator], dtype: np.dtype) -> Outputs:
        wide = accumulators[0](accumulator_dtype(dtype), activation=None)
        return run(Apply(self, (wide,), dtype))
