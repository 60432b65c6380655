"""The pass that gives each weight its own product, where code joins weights only to cut the result.

`split(x @ concatenate([gate, up], 1), 2, -1)` becomes `x @ gate` and `x @ up`. Each parameter is
then a weight again, which can be quantized or fused, and nothing copies it.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._api.signatures import dot_general_axes
from jaxgemm._arrays.meshes import shard_count
from jaxgemm._arrays.node import Node, static
from jaxgemm._transform.graph import Graph, Op, Operand, Value
from jaxgemm._transform.moves import MOVES
from jaxgemm._transform.view import Unsupported


class _Joined(Node):
    """A concatenation that is not carried out."""

    parts: tuple[jax.Array, ...]
    axis: int = static()

    @property
    def shape(self) -> tuple[int, ...]:
        shape, size = self.parts[0].shape, sum(x.shape[self.axis] for x in self.parts)
        return *shape[: self.axis], size, *shape[self.axis + 1 :]

    @property
    def bounds(self) -> list[tuple[int, int]]:
        ends = itertools.accumulate((x.shape[self.axis] for x in self.parts), initial=0)
        return list(itertools.pairwise(ends))

    def transposed(self, order: Sequence[int]) -> Self:
        parts = tuple(x.transpose(order) for x in self.parts)
        return self.replace(parts=parts, axis=list(order).index(self.axis))

    def reshaped(self, shape: Sequence[int]) -> Self:
        if len(self.parts) == 1:
            return self.replace(parts=(self.parts[0].reshape(shape),))
        if tuple(shape) != self.shape:
            raise Unsupported("a reshape may mix the parts")
        return self

    def sliced(self, axis: int, start: Operand, size: int, stride: int = 1) -> Self:
        if size == self.shape[axis]:
            return self
        bounds = start, start + size
        if axis != self.axis or stride != 1 or bounds not in self.bounds:
            raise Unsupported("a slice is not one of the parts")
        return self.replace(parts=(self.parts[self.bounds.index(bounds)],))


def separate_weights(graph: Graph) -> bool:
    """Returns whether anything changed. A `shard_map`'s body would need its mesh entered."""
    changed = False
    for op in list(graph.ops):
        if op.kind and op.kind != "shard_map":
            changed |= any(list(map(separate_weights, op.bodies)))
        elif op.name in ("concatenate", "stack") and all(x.weight for x in op.inputs):
            with contextlib.suppress(Unsupported):
                _separate(graph, op)
                changed = True
    return changed


def _separate(graph: Graph, join: Op) -> None:
    """The graph changes only if all that is computed from `join` is cut into its parts again."""
    draft, joined, new = copy.copy(graph), dict[Value, _Joined](), dict[Value, Value]()
    draft.ops = []
    for op in graph.ops:
        if op is not join and joined.keys().isdisjoint(op.inputs):
            draft.ops.append(op)
            continue
        operands = [joined.get(x, x) for x in op.inputs]
        results = draft.add_in_place_of(op, functools.partial(_rule, op, op is join), operands)
        for old, result in zip(op.outputs, results, strict=True):
            if len(result.parts) == 1:
                (new[old],) = result.parts
            else:
                joined[old] = result
    if not joined.keys().isdisjoint(graph.outputs) or any(x.aval != new[x].aval for x in new):
        raise Unsupported("it is needed whole")
    for op in draft.ops:
        op.inputs = [new.get(x, x) for x in op.inputs]
    graph.ops, graph.outputs = draft.ops, [new.get(x, x) for x in graph.outputs]
    graph.prune()


def _rule(op: Op, is_first: bool, *operands: Operand) -> list[_Joined]:
    if is_first and op.name == "stack":
        axis = op.params["axis"]
        return [_Joined(tuple(jnp.expand_dims(x, axis) for x in operands), axis)]
    if is_first:
        return [_Joined(operands, op.params["dimension"])]
    side, *others = (i for i, x in enumerate(operands) if isinstance(x, _Joined))
    joined, rest = operands[side], operands[:side] + operands[side + 1 :]
    if op.name in MOVES and not rest:
        return MOVES[op.name](op, joined)
    if others or op.name not in ("convert_element_type", "name", "add", "dot_general"):
        raise Unsupported(f"`{op.name}` reads it whole")
    axis, rests = joined.axis, [rest] * len(joined.parts)
    if op.name == "dot_general":
        axes = dot_general_axes(op.params["dimension_numbers"], *(x.shape for x in operands))
        if (label := axes[side][axis]) in axes[1 - side]:
            raise Unsupported("the other operand has that axis too")
        axis = axes.out.index(label)
    sharding = op.outputs[0].aval.sharding
    shards = shard_count(sharding.spec.partitions[axis : axis + 1], sharding.mesh)
    if any((end - start) % shards for start, end in joined.bounds):
        raise Unsupported("the mesh does not split each part evenly")
    if op.name == "add" and rest[0].ndim and rest[0].shape[axis] != 1:
        rests = [
            (lax.slice_in_dim(rest[0], start, end, axis=axis),) for start, end in joined.bounds
        ]
    pairs = zip(joined.parts, rests, strict=True)
    return [_Joined(tuple(op.bind(*more[:side], x, *more[side:])[0] for x, more in pairs), axis)]
