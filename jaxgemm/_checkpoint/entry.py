"""The items of a checkpoint: known in type and checked, but not yet read."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.nibbles import Layout
from jaxgemm._checkpoint.file import DTYPES, Tensor
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.formats import Format


@dataclasses.dataclass(frozen=True)
class Deferred:
    """An array that comes into host memory only when its turn does."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @classmethod
    def of(cls, x: Any) -> "Deferred":
        if isinstance(x, Tensor):
            return cls(x.shape, DTYPES[x.dtype], x.array)
        return cls(tuple(x.shape), x.dtype, lambda: np.asarray(x))


@dataclasses.dataclass(frozen=True)
class Entry:
    key: str
    parts: tuple[Tensor, ...]
    value: Deferred | ScaledArray  # Whose leaves are all Deferred.
    is_native: bool = False

    @property
    def size(self) -> int:
        """In the file."""
        return sum(part.data.size for part in self.parts)


def packed_array(
    format: Format,
    shape: tuple[int, ...],
    values: Callable[[], np.ndarray],
    *,
    scales: Deferred,
    transposed: bool = False,
    **others: Deferred | None,
) -> ScaledArray:
    """`values` gives 4-bit ones two to a byte. NumPy would take twice the memory for them apart."""
    layout, dtype, cols = Layout.PACKED, format.element, shape[-1]
    if format.has_nibbles:
        shape, dtype = (*shape[:-1], layout.length(cols)), layout.dtype(dtype)
    leaves: Any = {"values": Deferred(shape, dtype, values), "scales": scales, "tensor_scale": None}
    odd = format.has_nibbles and cols % 2 == 1
    blocks = Blocks(**leaves | others, format=format, layout=layout, odd=odd)
    return ScaledArray._wrap(blocks, transposed)
