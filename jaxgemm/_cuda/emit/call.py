"""Custom calls, in the convention that csrc/ffi/call.h describes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxgemm._arrays.limits import check_limit
from jaxgemm._spec.formats import Format

ROW_MAJOR = "ijrc"
COLUMN_MAJOR = "ijcr"
Attribute = int | float | str
WHOLE_ROW = 2**30  # This block length stands for a whole row: see csrc/formats/blocks.h.


class Buffer(NamedTuple):
    """Four axes: i and j are batch levels, r the rows and c the columns, in `layout`'s order."""

    array: Any  # A result has a ShapeDtypeStruct here.
    layout: str = ROW_MAJOR

    def size(self, axis: str) -> int:
        return self.array.shape[self.layout.index(axis)]

    def like(self, dtype: np.dtype) -> "Buffer":
        return Buffer(jax.ShapeDtypeStruct(self.array.shape, dtype), self.layout)


def call(
    target: str,
    arguments: Mapping[str, Buffer],
    results: Mapping[str, Buffer],
    attributes: Mapping[str, Attribute],
    overwrites: str | None = None,
) -> dict[str, jax.Array]:
    """The first result takes the memory of the argument `overwrites`, where XLA can spare it.

    Likewise, any result takes that of the argument with its name after "earlier_".
    """
    for name, x in {**arguments, **results}.items():
        for size in x.array.shape:
            check_limit(f"An axis of the kernel's array {name!r}, {x.array.shape},", size)
    buffers = ",".join(f"{name}:{x.layout}" for name, x in {**arguments, **results}.items())
    kinds = {str: str, float: np.float32}
    typed: Any = {name: kinds.get(type(x), np.int32)(x) for name, x in attributes.items()}
    types = [result.array for result in results.values()]
    aliases = {list(arguments).index(overwrites): 0} if overwrites else {}
    earlier = [f"earlier_{name}" for name in results]
    aliases |= {i: earlier.index(name) for i, name in enumerate(arguments) if name in earlier}
    function = jax.ffi.ffi_call(target, types, input_output_aliases=aliases)
    arrays = function(*(x.array for x in arguments.values()), buffers=buffers, **typed)
    return dict(zip(results, arrays, strict=True))


def block_cols(format: Format) -> int:
    return format.block_cols or WHOLE_ROW


def pad_to_multiples(x: jax.Array, *multiples: int) -> jax.Array:
    """Pads the last axes of `x` with zeros, each to a multiple of its entry."""
    pairs = zip(x.shape, (1,) * (x.ndim - len(multiples)) + multiples, strict=True)
    return padded(x, [size + -size % multiple for size, multiple in pairs])


def padded(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    growth = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return x if tuple(shape) == x.shape else lax.pad(x, np.zeros((), x.dtype), growth)
