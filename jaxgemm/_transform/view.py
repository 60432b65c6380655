"""Where each axis of a reshaped, transposed or sliced weight lies in the array that is stored."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax


class Unsupported(Exception):
    """Why a weight or a layer cannot be converted, or the stored array follow an operation."""


class Part(NamedTuple):
    """`size` elements of a stored axis, `stride` apart."""

    axis: int
    stride: int
    size: int


Parts = tuple[Part, ...]  # The outermost first. An axis of size 1 has none.


class View(NamedTuple):
    axes: tuple[Parts, ...]

    @classmethod
    def of(cls, shape: Sequence[int]) -> "View":
        return cls(tuple(_joined([Part(axis, 1, size)]) for axis, size in enumerate(shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(part.size for part in parts) for parts in self.axes)

    def parts_of(self, stored_axis: int) -> Parts:
        own = (part for parts in self.axes for part in parts if part.axis == stored_axis)
        return tuple(sorted(own, reverse=True))

    def stored_order(self) -> list[int]:
        """Its axes from the outermost in memory to the innermost. Those of size 1 stay in place."""
        long = [axis for axis, parts in enumerate(self.axes) if parts]
        found = iter(sorted(long, key=lambda i: (self.axes[i][-1].axis, -self.axes[i][-1].stride)))
        return [next(found) if parts else axis for axis, parts in enumerate(self.axes)]

    def flattened(self) -> Parts:
        return _joined(part for parts in self.axes for part in parts)

    def transposed(self, order: Iterable[int]) -> "View":
        return View(tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Sequence[int]) -> "View":
        if 0 in shape or any(map(jax.export.is_symbolic_dim, (*shape, *self.shape))):
            raise Unsupported(f"it takes the shape {tuple(shape)}")
        waiting, axes = list(self.flattened()), []
        for size in shape:
            parts = []
            while size > 1:
                part = waiting.pop(0)
                if size % part.size and part.size % size:
                    raise Unsupported(
                        f"a reshape from {self.shape} to {tuple(shape)} mixes its axes"
                    )
                if part.size > size:
                    waiting.insert(0, part._replace(size=part.size // size))
                    part = Part(part.axis, part.stride * waiting[0].size, size)
                parts.append(part)
                size //= part.size
            axes.append(tuple(parts))
        return View(tuple(axes))

    def resized(self, axis: int, size: int) -> tuple[Part, "View"]:
        """The part that is all of `axis`, and the view once it is stored with another size."""
        if len(self.axes[axis]) != 1 or size == 0:
            raise Unsupported(f"its axis {axis} of {self.shape} is cut to {size}")
        (cut,) = self.axes[axis]

        def moved(part: Part) -> Part:
            if part.axis == cut.axis and part.stride > cut.stride:
                return part._replace(stride=part.stride // cut.size * size)
            return part._replace(size=size) if part == cut else part

        return cut, View(tuple(_joined(map(moved, parts)) for parts in self.axes))

    def sliced(self, axis: int, start: object, size: int, stride: int = 1) -> "View":
        return self if size == self.shape[axis] else self.resized(axis, size)[1]

    def with_shape(self, shape: Sequence[int]) -> "View":
        """For a shard of the array, or for the array that it is a shard of."""
        view = self
        for axis, size in enumerate(shape):
            view = view.sliced(axis, 0, size)
        return view

    def renumbered(self, stored_axes: Sequence[int]) -> "View":
        """For a stored array that has these of its axes, in this order."""

        def moved(part: Part) -> Part:
            return part._replace(axis=stored_axes.index(part.axis))

        return View(tuple(tuple(map(moved, parts)) for parts in self.axes))


def is_matrix(shape: Sequence[int]) -> bool:
    return sum(size != 1 for size in shape) >= 2


def _joined(parts: Iterable[Part]) -> Parts:
    joined: list[Part] = []
    for part in (part for part in parts if part.size != 1):
        if joined and joined[-1][:2] == (part.axis, part.stride * part.size):
            part = part._replace(size=joined.pop().size * part.size)
        joined.append(part)
    return tuple(joined)


Factor = TypeVar("Factor", bound=Hashable)
Groups = Sequence[Sequence[Factor]]


def regrouped(
    x: jax.Array, old: Groups[Factor], new: Groups[Factor], sizes: Mapping[Factor, int]
) -> jax.Array:
    """`x`, whose axes are the `old` groups of some factors, with the `new` groups as its axes."""
    if list(map(tuple, old)) == list(map(tuple, new)):
        return x
    before, after = ([factor for group in groups for factor in group] for groups in (old, new))
    if before != after:
        x = x.reshape([sizes[factor] for factor in before]).transpose(*map(before.index, after))
    return x.reshape([math.prod(sizes[factor] for factor in group) for group in new])
