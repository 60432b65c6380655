"""Reads an operand from before its transposition, as XLA's own dot does.

A custom call fixes its operands' layouts, so `matmul(x, w.mT)` would first copy all of `w`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.interpreters import mlir

from jaxgemm._arrays.meshes import with_partitions
from jaxgemm._primitives.slices import guarded, made_by

# rule(operand's position, order, **params) gives the parameters that change if the operand comes
# with its axes in that order instead, or None if the operation cannot read it so.
Rule = Callable[..., dict[str, Any] | None]


def lower_without(
    rule: Rule,
    bind: Callable[..., Any],
    dense: Mapping[int, int],
    context: Any,
    *args: Any,
    **params: Any,
) -> Any:
    """Lowers `bind`, past any transposes. `dense` maps each dense operand to its leaf."""
    values, avals, stripped = list(args), list(context.avals_in), set()
    for operand, position in dense.items():
        # Grouped products give their operands a batch axis first.
        added = int(_adds_leading_axis(values[position]))
        value = values[position].owner.operands[0] if added else values[position]
        while (permutation := _permutation(value)) is not None:
            order = tuple(map(permutation.index, range(len(permutation))))
            changes = rule(operand, (0,) * added + tuple(axis + added for axis in order), **params)
            if changes is None:
                break
            params |= changes
            values[position] = value = value.owner.operands[0]
            skipped = avals[position].ndim - len(order)
            avals[position] = _reordered(avals[position], [axis + skipped for axis in order])
            stripped |= {position} if added else set()

    def function(*leaves: Any) -> Any:
        return bind(*(x[None] if i in stripped else x for i, x in enumerate(leaves)), **params)

    lower = mlir.lower_fun(guarded(function, values, avals), multiple_results=True)
    return lower(context.replace(avals_in=avals), *values)


def _adds_leading_axis(value: Any) -> bool:
    if made_by(value) != "broadcast_in_dim":
        return False
    kept = list(value.owner.attributes["broadcast_dimensions"])
    source = value.owner.operands[0].type.shape
    return value.type.shape == [1, *source] and kept == list(range(1, len(source) + 1))


def _permutation(value: Any) -> list[int] | None:
    if made_by(value) != "transpose":
        return None
    return list(value.owner.attributes["permutation"])


def _reordered(aval: Any, order: Sequence[int]) -> Any:
    spec = (*aval.sharding.spec.partitions, *[None] * aval.ndim)
    sharding = with_partitions(aval.sharding, (spec[axis] for axis in order))
    return aval.update(shape=tuple(aval.shape[axis] for axis in order), sharding=sharding)
