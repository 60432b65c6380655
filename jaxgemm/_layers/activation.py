"""What makes a layer's hidden rows from its first products."""

import dataclasses
import functools
import numbers
from typing import Self

import jax
import numpy as np

from jaxgemm._arrays.epilogue import ACTIVATIONS, accumulator_dtype
from jaxgemm._program.gating import GATINGS, Gating, GatingFunction, Names, capped
from jaxgemm._spec.errors import ShapeError


@dataclasses.dataclass(frozen=True)
class Activation:
    function: str | GatingFunction
    limit: float | None
    names: Names = dataclasses.field(default_factory=Names)

    @classmethod
    def checked(cls, function: str | GatingFunction, limit: float | None, has_gate: bool) -> Self:
        if not callable(function) and not (isinstance(function, str) and function in GATINGS):
            raise ValueError(
                f"Unknown activation {function!r}. Use {', '.join(map(repr, GATINGS))}, or a "
                "function of the gate's and the up projection's results."
            )
        if limit is not None and (isinstance(limit, bool) or not isinstance(limit, numbers.Real)):
            raise TypeError(f"`limit` must be None or a number that is not traced, not {limit!r}.")
        if limit is not None and not float(limit) > 0:
            raise ValueError(f"`limit` must be positive, not {limit}. For no limit, pass None.")
        if not has_gate and (callable(function) or function not in ACTIVATIONS):
            raise ValueError(
                f"activation={function!r} needs a gate, but `gate` is None. Pass one, or use "
                f"{', '.join(map(repr, ACTIVATIONS))}."
            )
        if not has_gate and limit is not None:
            raise ValueError(f"limit={limit} needs a gate, but `gate` is None. Pass `limit=None`.")
        return cls(function, None if limit is None else float(limit))

    def __str__(self) -> str:
        name = self.name or getattr(self.function, "__name__", "a function")
        return str(Gating(str(name), self.limit))

    @property
    def name(self) -> str | None:
        return self.function if isinstance(self.function, str) else None

    def input_dtype(self, dtype: np.dtype) -> np.dtype:
        """Rounding onto the limit would lose which side a value was on, and so its derivative."""
        return dtype if self.limit is None else accumulator_dtype(dtype)

    def hidden(
        self, g: jax.Array | None, u: jax.Array, dtype: np.dtype, scale: jax.Array | None = None
    ) -> jax.Array:
        """The hidden rows times `scale`, in `dtype`."""
        if g is not None:
            g, u = capped(g, u, self.limit, dtype)
        if callable(self.function):
            assert g is not None
            return _finished(None, dtype, None, _checked(self.function(g, u), u), scale)
        return _finished(self.function, dtype, g, u, scale)


def _checked(hidden: object, u: jax.Array) -> jax.Array:
    if not isinstance(hidden, jax.Array) or hidden.shape != u.shape:
        found = hidden.shape if isinstance(hidden, jax.Array) else type(hidden).__name__
        raise ShapeError(
            f"`activation` must return an array of its arguments' shape, {u.shape}, not {found}."
        )
    return hidden


# The backward pass then saves only the arguments, and none of the wider values in between.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=(0, 1))
def _finished(
    name: str | None, dtype: np.dtype, g: jax.Array | None, u: jax.Array, scale: jax.Array | None
) -> jax.Array:
    hidden = u.astype(accumulator_dtype(dtype))
    if name is not None:
        gated = GATINGS[name]
        hidden = ACTIVATIONS[name](hidden) if g is None else gated(g.astype(hidden.dtype), hidden)
    return (hidden if scale is None else hidden * scale.astype(hidden.dtype)).astype(dtype)
