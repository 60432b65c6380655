"""The products that are no layer's: those with no weight or with two, and complex ones.

No recipe reaches them, and nothing fuses into them. Each moves alone, where its price says so.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._api.multiply import multiply
from jaxgemm._api.promotion import ResultType, lax_rule
from jaxgemm._api.ragged_dot import ragged_product
from jaxgemm._arrays.limits import MAX_AXIS
from jaxgemm._arrays.meshes import sharding_like
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.xla import PRICED
from jaxgemm._cuda.plan.costs import streaming_time
from jaxgemm._program.symmetry import Symmetry
from jaxgemm._spec.axes import Axes, K, Labels
from jaxgemm._spec.formats import F32
from jaxgemm._spec.precision import Precision
from jaxgemm._transform.graph import LINEAR_SOLVE, Evaluator, Op, Operand, Value
from jaxgemm._transform.sizes import Size, why_no_gain

# XLA's product fuses none of these, so the arrays around them are in memory whoever multiplies.
_APART = (
    *("cond", "scan", "while"),
    *("dot_general", "ragged_dot_general", "pallas_call", "optimization_barrier"),
    *("conv_general_dilated", "ffi_call", "fft", "gather", "sort"),
    *("reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin", "top_k"),
    *("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve", LINEAR_SOLVE),
    *("all_gather", "all_to_all", "ppermute", "psum", "psum_invariant", "reduce_scatter"),
)
# These move no data, so XLA has nothing to gain by fusing them.
_VIEWS = "name", "reshape", "squeeze", "stop_gradient"


@dataclasses.dataclass(eq=False)
class PlainProduct:
    """One of JAX's `dot_general`s, of dense operands."""

    op: Op
    reader: Op | None  # It alone reads the result.
    axes: Axes
    precision: Precision
    kind: str  # Why it is no layer's.
    outcome: str = "converted"  # `explain` prints it.

    @property
    def is_priced(self) -> bool:
        """Whether it has the types in which a product gains on its own."""
        *operands, result = (x.aval.dtype for x in (*self.op.inputs[:2], *self.op.outputs))
        return {*operands} <= {*PRICED} and result == max(operands, key=PRICED.index)

    def why_it_stays(self, gpu: Gpu, examples: int) -> str | None:
        if not self.is_priced:
            return self.kind
        if not isinstance(self.precision, lax.Precision):
            return "its precision names an algorithm"
        size, dtype = self._size, self.op.outputs[0].aval.dtype
        if not size.is_known or max(size) * examples > MAX_AXIS:
            return "its size is symbolic or past the kernels' limits"
        if (saved := self._saving(gpu, examples)) <= 0:
            return why_no_gain(gpu, *self._arithmetic)
        written = sum(x.aval.size for x in _fused_values(self.op, self.reader)) * dtype.itemsize
        if written and saved <= streaming_time(gpu, 2 * written * examples):
            return "XLA gains more by fusing it with its neighbours"
        return None

    def _saving(self, gpu: Gpu, examples: int) -> float:
        # A `vmap` around the function may map either operand, or both.
        size, fields = self._size, ("batch", "tokens", "outputs")
        sizes = {size._replace(**{x: getattr(size, x) * examples}) for x in fields}
        return max(x.saving(gpu, *self._arithmetic) for x in sizes)

    def _factors(self, operands: list[Operand]) -> tuple[jax.Array, jax.Array | None]:
        return jnp.asarray(operands[0]), jnp.asarray(operands[1])

    @property
    def _arithmetic(self) -> tuple[np.dtype, Precision, Symmetry | None]:
        """What its price depends on, besides its size."""
        return self.op.outputs[0].aval.dtype, self.precision, None

    @property
    def _operands(self) -> Sequence[Value]:
        """The arrays that `axes` labels."""
        return self.op.inputs

    @property
    def _size(self) -> Size:
        lhs, rhs, out = axes = self.axes
        sizes = axes.sizes(*(x.aval.shape for x in self._operands))

        def extent(labels: Labels, without: Labels = ()) -> int:
            return math.prod(sizes[label] for label in labels if label not in without)

        return Size(extent(axes.shared), extent(lhs, rhs), extent(axes.summed), extent(out, lhs))

    def __call__(self, evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
        result = op.outputs[0].aval
        options = self.precision, result.dtype, sharding_like(result), None, lax_rule, None, True
        out: jax.Array = multiply(*self._factors(operands), self.axes, *options)
        return [ResultType(out.dtype, result.weak_type).mark(out)]


class PlainGroups(PlainProduct):
    """One of JAX's `ragged_dot`s. It always gains, since XLA multiplies each row by all groups."""

    def why_it_stays(self, gpu: Gpu, examples: int) -> str | None:
        return None if self.is_priced else self.kind

    def __call__(self, evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
        (x, matrices, sizes), result = map(jnp.asarray, operands), op.outputs[0].aval
        matrices = matrices if self.axes.rhs[1] == K else matrices.mT
        options = self.precision, result.dtype, sharding_like(result), None
        out = ragged_product(x, matrices, sizes, *options)
        return [ResultType(out.dtype, result.weak_type).mark(out)]


def reader_of(value: Value, readers: Mapping[Value, Op]) -> Op | None:
    """The operation that alone reads `value`, past any views of it."""
    reader = readers.get(value) if value.uses == 1 else None
    return reader_of(reader.outputs[0], readers) if reader and reader.name in _VIEWS else reader


def _fused_values(op: Op, reader: Op | None) -> Iterator[Value]:
    """The operands and the result, if XLA's own product might never write them to memory.

    It computes the operands itself only in real numbers.
    """
    (result,) = op.outputs
    for value in op.inputs if result.aval.dtype == F32 else ():
        while value.uses == 1 and value.producer and value.producer.name in (*_VIEWS, "transpose"):
            value = value.producer.inputs[0]  # The kernels read it in place, too.
        if value.uses == 1 and _may_fuse(value.producer):
            yield value
    if _may_fuse(reader):
        yield result


def _may_fuse(op: Op | None) -> bool:
    return op is not None and op.name not in _APART
