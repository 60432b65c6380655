"""The rows of a layer of experts: one for each choice of a token, sorted by expert."""

from typing import Any, NamedTuple

import jax

from jaxgemm._spec.formats import F32, I32


class Order(NamedTuple):
    """Rows of no token pad each group to a multiple, and follow the last one."""

    sizes: Any  # Of each expert's group.
    rows: Any  # `[tokens, k]`: each choice's, or -1 if it is of no expert.
    tokens: Any  # Of each row, or -1.
    scores: Any  # Of each row, or 0.

    @classmethod
    def types(cls, choices: Any, experts: int, multiple: int) -> "Order":
        tokens, k = choices.shape
        rows = (tokens * k + min(experts, tokens * k) * (multiple - 1)) // multiple * multiple
        integers = (jax.ShapeDtypeStruct(x, I32) for x in ((experts,), (tokens, k), (rows,)))
        return cls._make((*integers, jax.ShapeDtypeStruct((rows,), F32)))


class Gathered(NamedTuple):
    """Stands for `source[None, indices]`, with zeros for -1, in a grouped product."""

    source: Any
    indices: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, *self.indices.shape, self.source.shape[-1]

    @property
    def dtype(self) -> Any:
        return self.source.dtype
