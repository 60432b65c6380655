"""The products of an array with its own transpose, of which the kernels compute only half."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from jaxgemm._cuda import device
from jaxgemm._cuda.device import Gpu
from jaxgemm._program.symmetry import Symmetry
from jaxgemm._spec.axes import Axes, Labels, M, N, positions
from jaxgemm._spec.precision import Precision
from jaxgemm._transform.graph import Operand, Value
from jaxgemm._transform.plain import PlainProduct
from jaxgemm._transform.products import origin_of

_SQUEEZED = -1  # No axis of a `dot_general` has this label.


@dataclasses.dataclass(eq=False)
class Gram(PlainProduct):
    """Both operands of `axes` are the equation's first one."""

    outcome: str = "converted, as a symmetric product"

    @property
    def is_priced(self) -> bool:
        return True

    def why_it_stays(self, gpu: Gpu, examples: int) -> str | None:
        """Its gradient saves a product on any device. A GPU's planner can still hand it back."""
        return super().why_it_stays(gpu, examples) if device.local_gpu() else None

    def _saving(self, gpu: Gpu, examples: int) -> float:
        size = self._size._replace(batch=self._size.batch * examples)
        return size.saving(gpu, *self._arithmetic)

    @property
    def _arithmetic(self) -> tuple[np.dtype, Precision, Symmetry | None]:
        return self.op.inputs[0].aval.dtype, self.precision, Symmetry((M,), (N,), is_gram=True)

    @property
    def _operands(self) -> Sequence[Value]:
        return [self.op.inputs[0]] * 2

    def _factors(self, operands: list[Operand]) -> tuple[jax.Array, jax.Array | None]:
        return super()._factors(operands)[0], None


def as_gram(product: PlainProduct) -> Gram | None:
    (lhs, rhs), axes = product.op.inputs, product.axes
    (source, left), (other, right) = _source_of(lhs, axes.lhs), _source_of(rhs, axes.rhs)
    if source != other or [x == _SQUEEZED for x in left] != [x == _SQUEEZED for x in right]:
        return None
    axes = Axes(axes.lhs, tuple(right[axis] for axis in positions(axes.lhs, left)), axes.out)
    if not Symmetry.of_gram(axes, lhs.aval.dtype):
        return None
    return Gram(product.op, product.reader, axes, product.precision, product.kind)


def _source_of(x: Value, labels: Labels) -> tuple[Hashable, Labels]:
    """The array of which `x` is a rearranged cast, with those casts, and that array's labels."""
    casts: list[np.dtype] = []
    while (op := x.producer) and op.name in ("transpose", "squeeze", "convert_element_type"):
        if op.name == "transpose":
            order = positions(range(len(labels)), op.params["permutation"])
            labels = tuple(labels[axis] for axis in order)
        elif op.name == "squeeze":  # `jnp.matmul` drops a batch axis of size 1 from each operand.
            for axis in sorted(op.params["dimensions"]):
                labels = (*labels[:axis], _SQUEEZED, *labels[axis:])
        else:
            casts.append(x.aval.dtype)
        x = op.inputs[0]
    return (origin_of(x), *casts), labels
