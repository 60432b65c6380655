"""The pass that says which elements of its parameter each weight is.

A `View` says only how the axes lie. Calibration must also know where a slice starts, since each
layer of a stack has inputs of its own.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxgemm._arrays.meshes import explicit_axes_of
from jaxgemm._transform.graph import Graph, Op, Value
from jaxgemm._transform.moves import MOVES
from jaxgemm._transform.view import Part, Unsupported, View
from jaxgemm._transform.weights import carrier

# A number that is known only at run time: an index, a `scan`'s step, or a place along mesh axes.
Counter = Value | Op | tuple[str, ...]


class Shift(NamedTuple):
    """`stride` elements for each unit of the counter, which is clamped between 0 and `last`."""

    counter: Counter
    last: int
    stride: int


class Index(NamedTuple):
    """`start`, plus the shifts, plus each combination of the `(stride, size)` ranges in turn."""

    start: int
    shifts: tuple[Shift, ...]
    ranges: tuple[tuple[int, int], ...]


class Location(NamedTuple):
    view: View  # Its strides are those of the whole parameter.
    starts: tuple[tuple[int, int | Shift], ...] = ()  # Each moves along an axis of the parameter.
    scaled_axes: frozenset[int] = frozenset()  # A factor on the weight varies along these.

    def transposed(self, order: Sequence[int]) -> "Location":
        return self._replace(view=self.view.transposed(order))

    def reshaped(self, shape: Sequence[int]) -> "Location":
        return self._replace(view=self.view.reshaped(shape))

    def sliced(self, axis: int, start: int | Counter, size: int, stride: int = 1) -> "Location":
        if size == self.view.shape[axis]:
            return self
        cut, _ = self.view.resized(axis, size)
        if isinstance(start, Value) and start.constant is not None:
            start = min(max(int(start.constant), 0), cut.size - size)
        move: int | Shift
        if isinstance(start, int):
            move = start * cut.stride
        elif isinstance(start, tuple):
            move = Shift(start, cut.size // size - 1, size * cut.stride)
        else:
            move = Shift(start, cut.size - size, cut.stride)
        view = self._with_axis(axis, Part(cut.axis, stride * cut.stride, size))
        return self._replace(view=view, starts=(*self.starts, (cut.axis, move)))

    def gathered(self, axis: int, names: tuple[str, ...], size: int) -> "Location":
        """Undoes the split of an axis over those mesh axes."""
        shard = self.view.shape[axis]
        for start in self.starts:
            stored, move = start
            if isinstance(move, Shift) and move.counter == names:
                part = Part(stored, move.stride // shard, shard)
                if self._with_axis(axis, part) == self.view:
                    view = self._with_axis(axis, part._replace(size=size))
                    others = tuple(x for x in self.starts if x is not start)
                    return self._replace(view=view, starts=others)
        raise Unsupported("it is gathered along another axis than it was split")

    def stored_axes(self, axes: Sequence[int]) -> set[int]:
        return {part.axis for axis in axes for part in self.view.axes[axis]}

    def flat_index(self, axes: Sequence[int], stored: Sequence[int], shape: Sequence[int]) -> Index:
        """Where the elements along `axes` lie, once the parameter's `stored` axes are merged."""
        sizes = [shape[axis] for axis in stored]
        units = {axis: math.prod(sizes[i + 1 :]) for i, axis in enumerate(stored)}
        moves = [(units[axis], move) for axis, move in self.starts if axis in units]
        parts = [part for axis in axes for part in self.view.axes[axis]]
        return Index(
            sum(unit * x for unit, x in moves if isinstance(x, int)),
            tuple(x._replace(stride=unit * x.stride) for unit, x in moves if isinstance(x, Shift)),
            tuple((units.get(part.axis, 0) * part.stride, part.size) for part in parts),
        )

    def _with_axis(self, axis: int, part: Part) -> View:
        parts = (part,) if part.size > 1 else ()
        return View((*self.view.axes[:axis], parts, *self.view.axes[axis + 1 :]))


Locations = dict[Value, Location]


def locate_weights(graph: Graph) -> Locations:
    """In the graph and in its bodies. A weight that cannot be followed is left out."""
    found = {x: Location(View.of(x.aval.shape)) for x in graph.inputs if x.weight}
    _locate(graph, found)
    return found


def _locate(graph: Graph, found: Locations) -> None:
    for op in graph.ops:
        if op.kind:
            _through_bodies(op, found)
        elif (position := carrier(op)) is not None and op.inputs[position] in found:
            with contextlib.suppress(Unsupported):
                results = _through(op, found[op.inputs[position]], position)
                found.update(zip(op.outputs, results, strict=True))


def _through(op: Op, location: Location, position: int) -> list[Location]:
    if op.name in MOVES:
        return MOVES[op.name](op, location, *op.inputs[1:])
    if op.name == "all_gather":
        if not op.params["tiled"] or op.params["axis_index_groups"]:
            raise Unsupported("it is not gathered back to its own shape")
        axis, names = op.params["all_gather_dimension"], tuple(op.params["axis_name"])
        return [location.gathered(axis, names, op.outputs[0].aval.shape[axis])]
    if op.name in ("mul", "div"):
        varying = [axis for axis, size in enumerate(op.inputs[1 - position].aval.shape) if size > 1]
        return [location._replace(scaled_axes=location.scaled_axes | location.stored_axes(varying))]
    return [location]


def _through_bodies(op: Op, found: Locations) -> None:
    for body in op.bodies[:1] if op.kind == "while" else op.bodies:
        for position, (outer, inner) in enumerate(
            zip(op.operands_of(body), body.inputs, strict=True)
        ):
            if inner.weight and outer in found:
                with contextlib.suppress(Unsupported):
                    found[inner] = _inside(op, position, found[outer], inner.aval.shape)
        _locate(body, found)
        results = zip(op.outputs, body.outputs, strict=True)
        found.update({x: found[inner] for x, inner in results if x.weight and inner in found})


def _inside(op: Op, position: int, location: Location, shape: Sequence[int]) -> Location:
    if op.kind == "scan" and position >= op.loop_layout()[1]:
        return location.sliced(0, op, 1).reshaped(shape)
    if op.kind == "shard_map":
        for axis, names in enumerate(explicit_axes_of(op.params["in_specs"][position], len(shape))):
            location = location.sliced(axis, names, shape[axis])
    return location
