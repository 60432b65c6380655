"""A product's axes, labelled as in einsum: axes with equal labels correspond."""

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, SupportsIndex, TypeVar

_T = TypeVar("_T")
Labels = tuple[int, ...]
DimensionNumbers = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]


class Axes(NamedTuple):
    """Each label is in two or three of the fields, once in each. Those not in `out` are summed."""

    lhs: Labels
    rhs: Labels
    out: Labels

    @property
    def summed(self) -> Labels:
        return tuple(label for label in self.lhs if label not in self.out)

    @property
    def shared(self) -> Labels:
        return tuple(label for label in self.out if label in self.lhs and label in self.rhs)

    def swapped(self) -> "Axes":
        return Axes(self.rhs, self.lhs, self.out)

    def unused_label(self) -> int:
        return max(self.lhs + self.rhs, default=-1) + 1

    def with_tokens(self, count: int) -> "Axes":
        """With that many new axes at the front of `lhs` and of the result."""
        more = tuple(range(start := max(self.unused_label(), 0), start + count))
        return Axes(more + self.lhs, self.rhs, more + self.out)

    def sizes(self, lhs_shape: Sequence[int], rhs_shape: Sequence[int]) -> dict[int, int]:
        return dict(zip(self.lhs + self.rhs, (*lhs_shape, *rhs_shape), strict=True))

    def out_shape(self, lhs_shape: Sequence[int], rhs_shape: Sequence[int]) -> tuple[int, ...]:
        sizes = self.sizes(lhs_shape, rhs_shape)
        return tuple(sizes[label] for label in self.out)

    def dimension_numbers(self) -> DimensionNumbers:
        summed = positions(self.summed, self.lhs), positions(self.summed, self.rhs)
        return summed, (positions(self.shared, self.lhs), positions(self.shared, self.rhs))


def as_axis(axis: SupportsIndex) -> int:
    try:
        return operator.index(axis)
    except TypeError:
        raise TypeError(f"`axis` must be one integer, and not traced, but is {axis!r}.") from None


def positions(labels: Sequence[int], within: Sequence[int]) -> tuple[int, ...]:
    return tuple(within.index(label) for label in labels)


def are_adjacent(labels: Labels, within: Labels) -> bool:
    places = positions(labels, within)
    return not places or max(places) - min(places) < len(places)


def dot_general_order(lhs: Labels, rhs: Labels, shared: Labels) -> Labels:
    """The labels of `lax.dot_general`'s result."""
    return shared + tuple(label for label in lhs + rhs if (label in lhs) != (label in rhs))


def swap_last_two(per_axis: tuple[_T, ...]) -> tuple[_T, ...]:
    return per_axis[:-2] + per_axis[-2:][::-1]


def oriented(per_axis: tuple[_T, ...], transposed: bool) -> tuple[_T, ...]:
    return swap_last_two(per_axis) if transposed else per_axis


# The labels of a batch, the groups and a matrix product's own axes. Other axes have labels from 0.
B, G, M, K, N = range(-5, 0)


def grouped_axes(rhs_is_nk: bool | None) -> Axes:
    """None stands for the outer product."""
    if rhs_is_nk is None:
        return Axes((B, M, K), (B, M, N), (B, G, K, N))
    return Axes((B, M, K), oriented((B, G, K, N), rhs_is_nk), (B, M, N))


def broadcast_size(sizes: Iterable[int]) -> int:
    return next((size for size in sizes if size != 1), 1)
