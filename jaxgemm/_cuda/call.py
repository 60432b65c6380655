"""Custom calls, in the convention that csrc/ffi/call.h describes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxgemm._cuda.notes import note

ROW_MAJOR = "ijrc"
COLUMN_MAJOR = "ijcr"
_NOMINAL_SIZE = 512


def nominal(size: int) -> int:
    """What plans and costs assume of a size, which in an exported function may be symbolic."""
    return _NOMINAL_SIZE if jax.export.is_symbolic_dim(size) else size


class Buffer(NamedTuple):
    """Four axes: i and j are batch levels, r the rows and c the columns, in `layout`'s order."""

    array: Any  # For a result, a ShapeDtypeStruct.
    layout: str = ROW_MAJOR
    source: Any = None  # What the call fills it from, if it is workspace: see repack.py.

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
    overwrites: str | None = None,
) -> dict[str, jax.Array]:
    """The first result takes the memory of the argument `overwrites`, where XLA can spare it."""
    buffers = ",".join(f"{name}:{x.layout}" for name, x in {**arguments, **results}.items())
    typed: dict[str, Any] = {
        name: value if isinstance(value, str) else np.int32(value)
        for name, value in attributes.items()
    }
    function = jax.ffi.ffi_call(
        target,
        [result.array for result in results.values()],
        input_output_aliases={list(arguments).index(overwrites): 0} if overwrites else None,
    )
    arrays = function(*(x.array for x in arguments.values()), buffers=buffers, **typed)
    return dict(zip(results, arrays, strict=True))


def pad_to_multiples(x: jax.Array, *multiples: int) -> jax.Array:
    """Pads the last axes of `x` with zeros, each to a multiple of its entry."""
    sizes = x.shape[x.ndim - len(multiples) :]
    extra = [0] * (x.ndim - len(multiples))
    extra += [-size % multiple for size, multiple in zip(sizes, multiples, strict=True)]
    if all(size == 0 for size in extra):
        return x
    padded = lax.pad(x, np.zeros((), x.dtype), [(0, size, 0) for size in extra])
    note(f"padding: {x.dtype} {list(x.shape)} is copied to {list(padded.shape)}")
    return padded
