"""Fits a product with any axes to the kernels' five: two batch levels, M, N and K.

Neighbouring axes merge for free, and the kernels take any strides as long as a matrix axis is the
contiguous one. Where that is not enough, a fold transposes the fewest bytes it can, and `folds`
lists the others that may be worth their copies.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from jaxgemm._cuda.plan.gemm import Gemm, Tensor, nominal
from jaxgemm._spec.axes import B, G, Labels

# Each tensor's axes have these roles: the batch levels i and j, then its rows and its columns.
_ROLES = {"lhs": "ijmk", "rhs": "ijnk", "out": "ijmn"}
_LONG_DEPTH = 256  # The kernels read rows of this length as quickly wherever they lie.


class View(NamedTuple):
    """How one tensor's axes become a buffer's four."""

    labels: Labels
    groups: tuple[Labels, ...]  # These labels merge into each of the four.
    layout: str  # It orders i and j, the batch levels; r, the rows; and c, the columns.
    is_permuted: bool = False  # The kernel itself writes the tensor's own order, and not this one.

    @property
    def order(self) -> Labels:
        merged = tuple(itertools.chain(*self.groups))
        return tuple(label for label in self.labels if label not in merged) + merged

    def group(self, axis: str) -> Labels:
        return self.groups[self.layout.index(axis)]

    def shape(self, sizes: Mapping[int, int]) -> tuple[int, ...]:
        return tuple(math.prod(sizes[label] for label in group) for group in self.groups)

    def transposes(self, sizes: Mapping[int, int]) -> bool:
        return not self.is_permuted and _long(self.order, sizes) != _long(self.labels, sizes)


class Layout(NamedTuple):
    a: View
    b: View
    out: View
    copied: int = 0  # This many elements must be transposed.


def wants_swap(gemm: Gemm) -> bool:
    """The result's contiguous axis must be N, and so belong to the second operand."""
    out = _long(gemm.out.labels, gemm.sizes)
    return bool(out) and out[-1] not in gemm.b.labels


def stored_axes(gemm: Gemm) -> list[Labels]:
    """The product's axes, once those that are neighbours in every tensor have merged."""
    tensors = {name: _long(labels, gemm.sizes) for name, labels in gemm.axes._asdict().items()}
    return _merge(tensors, list(tensors), [])


def folds(gemm: Gemm) -> Iterator[Gemm]:
    """The product as it is, and then with each set of copies that would give it larger matrices.

    With the fewest copies, an axis of the rows or of the columns may be left as a batch level.
    """
    yield gemm
    if not gemm.is_plain or max(len(x.shape) for x in gemm.tensors) <= 2:
        return

    def sides(form: Gemm) -> tuple[int, ...]:
        out = lay_out(form, "", True, None).out
        return tuple(math.prod(form.sizes[label] for label in out.group(x)) for x in "rc")

    seen = [sides(gemm)]
    choices = itertools.product(*((x, x.in_any_order()) for x in gemm.tensors))
    for a, b, out in sorted(choices, key=lambda xs: sum(x.bytes for x in xs if not x.keeps_order)):
        if (gemm.rows, gemm.cols) in seen:
            return
        rows, cols = sides(form := gemm.replace(a=a, b=b, out=out))
        if all(rows > m or cols > n for m, n in seen):
            seen.append((rows, cols))
            yield form


def copied_for_a_dot(gemm: Gemm) -> list[Tensor]:
    """The least that XLA transposes for its dot.

    M, N and K must each merge into one axis, and no batch axis may be contiguous. The dot's result
    has its rows and its columns in the operands' order.
    """
    arrays = dict(zip(_ROLES, gemm.tensors, strict=True))
    tensors = {name: _long(x.labels, gemm.sizes) for name, x in arrays.items()}
    free = [x for x in tensors["lhs"] + tensors["rhs"] if x in tensors["out"]]
    sides = ([x for x in free if x not in tensors[name]] for name in ("lhs", "rhs"))
    keeps_result = all(side == [x for x in tensors["out"] if x in side] for side in sides)

    def fits(kept: Sequence[str]) -> bool:
        if "out" in kept and not keeps_result:
            return False
        groups = _merge(tensors, kept, [])
        counts = (sum(group[0] not in labels for group in groups) for labels in tensors.values())
        ends = {tensors[name][-1] for name in kept if tensors[name][1:]}
        return max(counts) <= 1 and ends.isdisjoint(gemm.axes.shared)

    fitting = filter(fits, _subsets(list(tensors)))
    copies = ([x for name, x in arrays.items() if name not in kept] for kept in fitting)
    return min(copies, key=lambda copied: sum(x.bytes for x in copied))


def lay_out(
    gemm: Gemm, k_major: str, free_result: bool, column: int | None, any_strides: bool = False
) -> Layout:
    """Plans the buffers of a product with no empty axis.

    Args:
        k_major: The operands, of "a" and "b", that must have K contiguous.
        free_result: The result's contiguous axis may also be M.
        column: N must be exactly this label of the second operand.
        any_strides: Any axis may be the contiguous one, a batch level too, but for `k_major`.
    """
    contiguous = {"lhs": "k" if "a" in k_major else "mk", "rhs": "k" if "b" in k_major else "nk"}
    contiguous["out"] = "mn" if free_result else "n"
    if any_strides:
        contiguous = {name: x if x == "k" else _ROLES[name] for name, x in contiguous.items()}
    if gemm.is_grouped:
        return _among_groups(gemm, contiguous)
    # The axes that a broadcast array tells apart stay apart, unless that costs a copy.
    broadcast = [(term.shape, gemm.out.labels) for term in jax.tree.leaves(gemm.epilogue)]
    broadcast += [(x.factors, x.labels) for x in (gemm.a, gemm.b) if x.factors]
    apart = [_long(labels, dict(zip(labels, shape, strict=True))) for shape, labels in broadcast]
    # With no axes apart there is always a layout, which at worst copies all three tensors.
    found = (_least_copying(gemm, contiguous, column, x) for x in ([apart, []] if apart else [[]]))
    return min(filter(None, found), key=lambda layout: layout.copied)


def _among_groups(gemm: Gemm, contiguous: Mapping[str, str]) -> Layout:
    """Every axis has its role already, with the groups as the inner batch level."""
    axes = gemm.axes
    roles = {
        "i": (B,),
        "j": (G,),
        "m": tuple(x for x in axes.lhs if x not in axes.rhs),
        "n": tuple(x for x in axes.rhs if x not in (*axes.lhs, G)),
        "k": axes.summed,
    }

    def view(name: str, labels: Labels) -> View:
        order = _ROLES[name]
        if labels[-1] in roles[order[2]] and order[2] in contiguous[name]:
            order = "ij" + order[:1:-1]
        return _view(name, labels, order, roles)

    return Layout(view("lhs", axes.lhs), view("rhs", axes.rhs), view("out", axes.out))


def _least_copying(
    gemm: Gemm, contiguous: Mapping[str, str], column: int | None, apart: Sequence[Labels]
) -> Layout | None:
    """Two labels merge only if each entry of `apart` has both or neither."""
    axes = gemm.axes._asdict()
    sizes = {label: nominal(size) for label, size in gemm.sizes.items()}
    apart = [*apart, *([(column,)] if column is not None else [])]
    tensors = {name: _long(labels, sizes) for name, labels in axes.items()}

    def copied_elements(kept: Sequence[str]) -> int:
        copied = (labels for name, labels in tensors.items() if name not in kept)
        return sum(math.prod(sizes[label] for label in labels) for labels in copied)

    fixed = [name for name, x in zip(tensors, gemm.tensors, strict=True) if x.keeps_order]
    for kept in sorted(_subsets(fixed), key=copied_elements):
        roles = _assign_roles(tensors, kept, sizes, column, apart)
        if roles is None:
            continue
        orders = {
            name: _order_of_roles(name, tensors[name], roles, name in kept) for name in tensors
        }
        if gemm.depth >= _LONG_DEPTH:
            # Moving only K to the end keeps the transposition's reads and writes close together.
            for name in {"lhs", "rhs"}.difference(kept):
                if tensors[name][-1] in gemm.axes.shared and gemm.is_plain:
                    stored = _order_of_roles(name, tensors[name], roles, kept=True)
                    orders[name] = stored.replace("k", "") + "k"
        if all(orders[name][-1] in contiguous[name] for name in tensors):
            lhs, rhs, out = (_view(name, axes[name], orders[name], roles) for name in axes)
            return Layout(lhs, rhs, out, copied_elements(kept))
    return None


def _subsets(names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return (kept for count in (3, 2, 1, 0) for kept in itertools.combinations(names, count))


def _long(labels: Sequence[int], sizes: Mapping[int, int]) -> Labels:
    """Axes of size 1 can go anywhere, so plans leave them out."""
    return tuple(label for label in labels if sizes[label] != 1)


def _merge(
    tensors: Mapping[str, Labels], kept: Sequence[str], apart: Sequence[Labels]
) -> list[Labels]:
    """Groups the labels that act alike, and follow each other in every tensor that stays put."""

    def follows(first: int, second: int) -> bool:
        return all(
            (first in labels) == (second in labels) for labels in (*tensors.values(), *apart)
        ) and all(
            tensors[name].index(second) == tensors[name].index(first) + 1
            for name in kept
            if first in tensors[name]
        )

    groups: list[Labels] = []
    for label in dict.fromkeys(itertools.chain(*(tensors[name] for name in (*kept, *tensors)))):
        at = next((i for i, group in enumerate(groups) if follows(group[-1], label)), None)
        if at is None:
            groups.append((label,))
        else:
            groups[at] += (label,)
    return groups


def _assign_roles(
    tensors: Mapping[str, Labels],
    kept: Sequence[str],
    sizes: Mapping[int, int],
    column: int | None,
    apart: Sequence[Labels],
) -> dict[str, Labels] | None:
    groups = _merge(tensors, kept, apart)

    def missing_from(name: str) -> list[Labels]:
        return [group for group in groups if group[0] not in tensors[name]]

    def best(candidates: list[Labels]) -> Labels:
        # A group that is contiguous in some tensor cannot be a batch level. Else the longest wins.
        ends = [tensors[name][-1] for name in kept if tensors[name]]
        return max(
            candidates,
            key=lambda group: (group[-1] in ends, math.prod(sizes[label] for label in group)),
            default=(),
        )

    summed = missing_from("out")
    roles = {
        "m": best(missing_from("rhs")),
        "n": best(missing_from("lhs")) if column is None else _long([column], sizes),
        "k": best(summed),
    }
    batch = [group for group in groups if group not in roles.values()]
    if len(summed) > 1 or len(batch) > 2:
        return None
    roles["i"], roles["j"] = [(), (), *batch][-2:]
    return roles


def _order_of_roles(name: str, labels: Labels, roles: Mapping[str, Labels], kept: bool) -> str:
    if not kept:
        return _ROLES[name]

    def position(role: str) -> int:
        if roles[role] and roles[role][0] in labels:
            return labels.index(roles[role][0])
        # A result with one column has that axis last, as the kernels want.
        return len(labels) if (name, role) == ("out", "n") else -1

    return "".join(sorted(_ROLES[name], key=position))


def _view(name: str, labels: Labels, order: str, roles: Mapping[str, Labels]) -> View:
    groups = tuple(tuple(label for label in roles[role] if label in labels) for role in order)
    return View(labels, groups, order.translate(str.maketrans(_ROLES[name], "ijrc")))
