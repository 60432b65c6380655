"""What every step declares: its inputs, its outputs, its plain JAX and its derivative."""

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from jaxgemm._arrays.node import Node, static, typed
from jaxgemm._program.op import Op, Outputs, Run
from jaxgemm._spec.axes import Labels
from jaxgemm._spec.formats import F32

# `accumulator(dtype, **changes)` runs one weight's product, with those changes to its Epilogue.
Accumulator = Callable[..., jax.Array]


class Step(Node):
    """Makes a product's result, and perhaps more outputs, from its accumulators.

    The first step gets one accumulator for each weight, and a later step gets the result so far.
    Its array fields are its inputs, which broadcast to the result. Kernels know them, and the
    outputs, by these names, which exported functions store.
    """

    @property
    def attributes(self) -> dict[str, str | float]:
        """What the custom call of a kernel that fuses the step says about it."""
        raise NotImplementedError

    @property
    def arrays(self) -> tuple[str, ...]:
        """The names of further outputs that have the result's type."""
        return ()

    @property
    def row_sums(self) -> tuple[str, ...]:
        """The names of further outputs that sum along the last axis, to one float32 a row."""
        return ()

    @property
    def summed_axes(self) -> list[tuple[int, ...]]:
        """For each further output, the axes of the result that it sums."""
        return [*[()] * len(self.arrays), *[(-1,)] * len(self.row_sums)]

    @property
    def inputs(self) -> dict[str, jax.Array]:
        return {name: x for name, x in vars(self).items() if hasattr(x, "dtype")}

    def output_labels(self, result: Labels) -> list[Labels]:
        """Those of each further output."""
        return [result] * len(self.summed_axes)

    def outputs(self, result: jax.Array) -> Outputs:
        sums = (typed((*result.shape[:-1], 1), F32) for _ in self.row_sums)
        return result, *(result for _ in self.arrays), *sums

    def of_blocks(self, named: Mapping[str, jax.Array]) -> Outputs:
        """The outputs that have one number a row, from a kernel's for each block of each row."""
        return tuple(named[name].sum(-1, keepdims=True) for name in self.row_sums)

    def apply(self, dtype: np.dtype, *values: jax.Array) -> Outputs:
        """The step in plain JAX."""
        raise NotImplementedError

    def compose(self, run: Run, accumulators: Sequence[Accumulator], dtype: np.dtype) -> Outputs:
        """Runs the step where no kernel fuses it."""
        return run(Apply(self, tuple(each(dtype) for each in accumulators), dtype))

    def jvp(
        self, fused: Callable[["Step"], Outputs], tangents: Sequence[jax.Array]
    ) -> tuple[Outputs, Outputs] | None:
        """The outputs and their tangents, from the accumulators' tangents and one `fused(step)`.

        With None, JAX differentiates `compose` instead.
        """
        return None


class Apply(Op[Outputs]):
    """A step as a pass of its own."""

    title = "step"

    step: Step
    values: tuple[jax.Array, ...]
    dtype: np.dtype = static()

    @property
    def outputs(self) -> Outputs:
        return self.step.outputs(typed(self.values[0].shape, self.dtype))

    def expand(self, run: Run) -> Outputs:
        return self.step.apply(self.dtype, *self.values)
