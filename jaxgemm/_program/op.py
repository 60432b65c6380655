"""An Op is one product, one pass over some arrays, or a short program of other Ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.node import Node, static, types_of
from jaxgemm._spec.axes import Labels

Result = TypeVar("Result")
AnOp = TypeVar("AnOp", bound="Op")
Outputs = tuple[Any, ...]  # Arrays, or Blocks where the Op quantizes.


class Run(Protocol):
    """Computes an Op: in plain JAX, with custom calls, or by binding a primitive."""

    def __call__(self, op: "Op[Result]", /) -> Result: ...


class Op(Node, Generic[Result]):
    """It holds its operands. The planner gets it with their types in their place."""

    title: ClassVar[str]  # What `explain` calls it.

    @property
    def outputs(self) -> Result:
        """The result, with a ShapeDtypeStruct for each array."""
        raise NotImplementedError

    def expand(self, run: Run) -> Result:
        """Computes the result from plain JAX, and from smaller Ops that it passes to `run`."""
        raise NotImplementedError

    @property
    def variants(self) -> Sequence[Self]:
        """The Ops with this one's operands and result, among which the planner may choose."""
        return (self,)

    def on_gpu(self, fuses: Callable[["Op"], bool]) -> Self:
        """The Op for a GPU on which `fuses` says whether a product runs as one kernel."""
        return self

    def untransposed(self, operand: object, order: Labels) -> Self | None:
        """The same Op if that dense operand came with its axes in `order`, or None if it cannot."""
        return None

    def __str__(self) -> str:
        arrays = jax.tree.leaves(self.outputs, lambda x: isinstance(x, Blocks))
        return f"{self.title} -> {', '.join(map(type_name, arrays))}"


class Repeated(Op[Result]):
    """An Op in the body of a loop, which usually runs that many times. Only prices depend on it."""

    op: Op[Result]
    times: int = static()

    @property
    def outputs(self) -> Result:
        return self.op.outputs

    def expand(self, run: Run) -> Result:
        return run(self.op)

    def __str__(self) -> str:
        return (
            f"repeated {self.times} times:" if self.times else "only where needed, which is rare:"
        )


def repeated(run: Run, times: int) -> Run:
    """The `Run` for the body of a loop."""
    return run if times == 1 else lambda op: run(Repeated(op, times))


def in_plain_jax(op: Op[Result]) -> Result:
    """The `Run` of every device that has no kernels."""
    return op.expand(in_plain_jax)


@functools.lru_cache(maxsize=1024)
def parts_of(types: Op[Result]) -> tuple[Op, ...]:
    """The program that an Op expands to: the types of the Ops that it runs, in order."""
    parts = []

    def record(part: Op[Result]) -> Result:
        parts.append(types_of(part))
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), part.outputs)

    jax.eval_shape(lambda op: op.expand(record), types)  # type: ignore[arg-type]
    return tuple(parts)


def type_name(x: jax.Array | Blocks) -> str:
    shape = f"[{','.join(map(str, x.shape))}]"
    if not isinstance(x, Blocks):
        return f"{x.dtype}{shape}"
    scales = "" if x.scales.dtype == x.format.scale_dtypes[0] else f" with {x.scales.dtype} scales"
    zero_points = "" if x.zero_points is None else " with zero points"
    return f"{'prepared ' * x.prepared}{x.format}{shape}{scales}{zero_points}"
