"""The items of a checkpoint: known in type and checked, but not yet read."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.nibbles import Layout
from jaxgemm._checkpoint.file import Deferred, Tensor
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.formats import Format
from jaxgemm._transform.packing import Packing


@dataclasses.dataclass(frozen=True)
class Entry:
    key: str
    parts: tuple[Tensor, ...]
    value: Deferred | ScaledArray  # A ScaledArray's leaves are all Deferred.
    packing: Packing | None = None  # It is set for a weight that was saved as a Packed.
    may_be_packed: bool = False  # Whether the file is too old to say, and the shape cannot tell.
    is_unpacked: bool = False  # Whether the file says that it was not saved as a Packed.
    # It makes the values in layout 2 on a device, given a function that puts an array there.
    prepared_values: Callable[[Callable[[np.ndarray], jax.Array]], jax.Array] | None = None

    @property
    def size(self) -> int:
        """The bytes that it takes in the file."""
        return sum(part.data.size for part in self.parts)


def packed_array(
    format: Format,
    shape: tuple[int, ...],
    values: Callable[[], np.ndarray],
    *,
    scales: Deferred,
    transposed: bool = False,
    **optional_leaves: Deferred | None,
) -> ScaledArray:
    """`values` returns 4-bit elements two to a byte, since NumPy's own types take a byte each."""
    layout, dtype, cols = Layout.PACKED, format.element, shape[-1]
    if format.has_nibbles:
        shape, dtype = (*shape[:-1], layout.length(cols)), layout.dtype(dtype)
    codes = Deferred(shape, dtype, values)
    odd = format.has_nibbles and cols % 2 == 1
    blocks = Blocks(codes, scales, None, format, layout=layout, odd=odd).replace(**optional_leaves)
    return ScaledArray._wrap(blocks, transposed)
