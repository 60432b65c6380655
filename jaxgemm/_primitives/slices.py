"""Keeps XLA from passing a slice in place where a kernel could not use it there.

From jax 0.11.2 on, a custom call gets a pointer into the larger array, however the slice starts,
and may have its result written over that array. The handlers then copy for themselves, in memory
that XLA cannot plan. So where the slice is in sight, a barrier has XLA make the copy.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.mlir import ir

from jaxgemm._spec.jax_probes import is_kept_by_caller

_ALIGNMENT_BITS = 128
_VIEWS = ("reshape", "transpose", "broadcast_in_dim", "bitcast_convert")


class _Origin(NamedTuple):
    array: Any  # The operand is a view of this value,
    cut_from: tuple[Any, ...] = ()  # which is a contiguous slice of each of these.
    is_aligned: bool = True


def guarded(
    function: Callable[..., Any], values: Sequence[Any], avals: Sequence[Any]
) -> Callable[..., Any]:
    """Wraps `function` in the barriers that it needs if its operands are these MLIR values."""
    bits = (jax.dtypes.itemsize_bits(aval.dtype) for aval in avals)
    origins = list(map(_origin, values, bits))
    # XLA's compiler fails on a slice of another operand, if that is itself a slice.
    copied = [not x.is_aligned or any(y.array in x.cut_from for y in origins) for x in origins]

    def with_barriers(*leaves: jax.Array) -> Any:
        pairs = zip(leaves, copied, strict=True)
        results = function(*(lax.optimization_barrier(x) if copies else x for x, copies in pairs))
        return lax.optimization_barrier(results) if any(x.cut_from for x in origins) else results

    return with_barriers


def made_by(value: Any) -> str | None:
    """The name of the StableHLO operation, unless `value` is an argument."""
    is_argument = isinstance(value.owner, ir.Block)
    return None if is_argument else value.owner.operation.name.removeprefix("stablehlo.")


def adds_leading_axis(value: Any) -> bool:
    if made_by(value) != "broadcast_in_dim":
        return False
    kept = list(value.owner.attributes["broadcast_dimensions"])
    source = value.owner.operands[0].type.shape
    return value.type.shape == [1, *source] and kept == list(range(1, len(source) + 1))


def permutation_of(value: Any) -> list[int] | None:
    if made_by(value) != "transpose":
        return None
    return list(value.owner.attributes["permutation"])


def is_spare(value: Any) -> bool:
    """Whether nothing has read `value` so far, and the caller does not keep it."""
    if made_by(value) is None and is_kept_by_caller(value):
        return False
    return made_by(value) not in (*_VIEWS, "slice", "dynamic_slice") and not any(value.uses)


def cut_axes(value: Any) -> list[int] | None:
    """The axes that this slice shortens, or None if it is not contiguous. XLA then copies it."""
    whole, part = value.owner.operands[0].type.shape, value.type.shape
    cut = [axis for axis, size in enumerate(part) if size != whole[axis]]
    return None if cut and math.prod(part[: cut[-1]]) != 1 else cut


def _origin(value: Any, bits: int) -> _Origin:
    while made_by(value) in _VIEWS:
        value = value.owner.operands[0]
    if made_by(value) not in ("slice", "dynamic_slice") or (cut := cut_axes(value)) is None:
        return _Origin(value)
    whole = value.owner.operands[0].type.shape
    # A start that the device computes may be any index, so assume the worst, which is 1.
    starts = value.owner.attributes["start_indices"] if made_by(value) == "slice" else None
    offsets = (math.prod(whole[x + 1 :]) * (starts[x] if starts else 1) for x in cut)
    source = _origin(value.owner.operands[0], bits)
    is_aligned = source.is_aligned and all(x * bits % _ALIGNMENT_BITS == 0 for x in offsets)
    return _Origin(value, (source.array, *source.cut_from), is_aligned)
