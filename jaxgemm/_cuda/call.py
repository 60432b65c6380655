"""Custom calls, in the convention that csrc/ffi/call.h describes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ROW_MAJOR = "ijrc"
COLUMN_MAJOR = "ijcr"


class Buffer(NamedTuple):
    """Four axes: i and j are batch levels, r the rows and c the columns, in `layout`'s order."""

    array: Any  # For a result, a ShapeDtypeStruct.
    layout: str = ROW_MAJOR

    def size(self, axis: str) -> int:
        return self.array.shape[self.layout.index(axis)]

    def like(self, dtype: np.dtype, cols: int | None = None) -> "Buffer":
        """A result with the same rows, in the same layout."""
        shape = [cols if axis == "c" and cols else self.size(axis) for axis in self.layout]
        return Buffer(jax.ShapeDtypeStruct(shape, dtype), self.layout)


def call(
    target: str,
    arguments: Mapping[str, Buffer],
    results: Mapping[str, Buffer],
    attributes: Mapping[str, int | str],
) -> dict[str, jax.Array]:
    buffers = ",".join(f"{name}:{x.layout}" for name, x in {**arguments, **results}.items())
    typed: dict[str, Any] = {
        name: value if isinstance(value, str) else np.int32(value)
        for name, value in attributes.items()
    }
    function = jax.ffi.ffi_call(target, [result.array for result in results.values()])
    arrays = function(*(x.array for x in arguments.values()), buffers=buffers, **typed)
    return dict(zip(results, arrays, strict=True))


def pad_to_multiples(x: jax.Array, *multiples: int) -> jax.Array:
    """Pads the last axes of `x` with zeros, each to a multiple of its entry."""
    sizes = x.shape[x.ndim - len(multiples) :]
    padding = [(0, -size % multiple) for size, multiple in zip(sizes, multiples, strict=True)]
    if not any(after for _, after in padding):
        return x
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(multiples)) + padding)
