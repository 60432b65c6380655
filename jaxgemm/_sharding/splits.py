"""Which mesh axes split each labelled axis of an operation, so that each device can work alone."""

import functools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._sharding.scaled import indivisible_unit
from jaxgemm._sharding.shard import MeshAxes, Shard
from jaxgemm._spec.axes import Labels

Spec = tuple[MeshAxes, ...]  # An entry for each axis of an array.
Splits = dict[int, MeshAxes]  # The mesh axes that split each label.
Votes = dict[int, list[tuple[MeshAxes, int]]]
# How an operation is split, and where each leaf of its operands and its results must be for that.
Placement = tuple[Shard, list[PartitionSpec], list[PartitionSpec]]


class Labelled(NamedTuple):
    """The labels of each operand and result. Those in no result are summed.

    The operands are an Op's arrays, Blocks and Epilogues, in the order of its leaves. A leaf takes
    as many of its labels as it has axes. An axis without one is never split.
    """

    operands: Sequence[tuple[Any, Labels]]
    results: Sequence[Labels]
    # The mesh axes that split the first labels may all move to one of the second labels, if devices
    # then receive less data.
    detour: tuple[Labels, Labels] = (), ()
    # Some labels, each with a unit that no split may cut. Blocks have their own.
    units: Sequence[tuple[int, int]] = ()


class LabelledLeaf(NamedTuple):
    shape: tuple[int, ...]
    labels: tuple[int | None, ...]
    # Whether its sharding has a say in the splits. Scales and an epilogue's terms are cheap to
    # move, so they follow the other leaves.
    leads: bool
    is_term: bool  # An epilogue's term meets the result after any sum across devices.

    def spec(self, splits: Mapping[int, MeshAxes]) -> PartitionSpec:
        return PartitionSpec(*(None if x is None else splits.get(x) or None for x in self.labels))


class LabelledOperation:
    """An operation's leaves with their labels, and the unit of each label that no split may cut."""

    def __init__(self, labelled: Labelled, outputs: object) -> None:
        self.sizes: dict[int, int] = {}
        self.units = dict(labelled.units)
        arrays = jax.tree.leaves(outputs, lambda x: isinstance(x, Blocks))
        results = list(zip(arrays, labelled.results, strict=True))
        for x, labels in (*labelled.operands, *results):
            if isinstance(x, Epilogue):
                continue
            for axis, (label, size) in enumerate(zip(labels, x.shape, strict=False)):
                if self.sizes.get(label, 1) == 1:
                    self.sizes[label] = size
                unit = indivisible_unit(x, axis)[0] if isinstance(x, Blocks) else 1
                self.units[label] = math.lcm(self.units.get(label, 1), unit)
        self.operands = [leaf for pair in labelled.operands for leaf in _leaves(*pair)]
        self.results = [leaf for pair in results for leaf in _leaves(*pair)]
        self.summed = [x for x in self.sizes if not any(x in out for out in labelled.results)]
        self._detour = labelled.detour

    def place(
        self, mesh: Mapping[str, int], operand_specs: Sequence[Spec], result_specs: Sequence[Spec]
    ) -> Placement:
        """The splits that move least, given where the operands are and the results should be."""
        held, wanted = _votes(self.operands, operand_specs), _votes(self.results, result_specs)
        splits: Splits = {}
        refused: list[tuple[int, MeshAxes]] = []

        def extend(label: int, names: MeshAxes) -> None:
            names = tuple(name for name in names if mesh[name] > 1)
            own = splits.get(label, ())
            if names[: len(own)] != own:
                return
            for name in names[len(own) :]:
                if name in jax.tree.leaves(splits):
                    return
                if not self._divides(label, (*own, name), mesh):
                    refused.append((label, names))
                    return
                splits[label] = own = (*own, name)

        # As in XLA's own dot, the splits that the operands agree on come first, then the result's,
        # and then the rest.
        for label, votes in held.items():
            if len(votes) > 1:
                extend(label, _common_prefix([names for names, _ in votes]))
        for label, votes in wanted.items():
            extend(label, votes[0][0])
        largest = max(_size(leaf) for leaf in self.operands + self.results)
        for label, votes in held.items():
            for names, size in votes:
                # Gathering a small operand moves less than summing the result would.
                if label not in self.summed or size == largest:
                    extend(label, names)
        for label, names in refused:
            if not set(names) <= set(jax.tree.leaves(splits)):
                self._warn_of_cut(label, math.prod(mesh[name] for name in names))
        traffic = functools.partial(self._traffic, mesh, operand_specs, result_specs)
        least = min([splits, *self._detours(splits, mesh)], key=traffic)
        return self._with_reductions(least, wanted, mesh)

    def _detours(self, splits: Splits, mesh: Mapping[str, int]) -> Iterator[Splits]:
        """The other splits that the detour allows."""
        sources, targets = self._detour
        moved = tuple(name for label in sources for name in splits.get(label, ()))
        for label in targets:
            if self._divides(label, names := splits.get(label, ()) + moved, mesh):
                yield {x: own for x, own in splits.items() if x not in sources} | {label: names}

    def _traffic(
        self, mesh: Mapping[str, int], held: Sequence[Spec], wanted: Sequence[Spec], splits: Splits
    ) -> float:
        """The number of elements that each device receives with these splits."""

        def own(leaf: LabelledLeaf) -> Spec:
            return tuple(() if label is None else splits.get(label, ()) for label in leaf.labels)

        def shard_size(leaf: LabelledLeaf, spec: Spec) -> float:
            return _size(leaf) / math.prod(mesh[name] for names in spec for name in names)

        moves = [(x, spec, own(x)) for x, spec in zip(self.operands, held, strict=True)]
        moves += [(x, own(x), spec) for x, spec in zip(self.results, wanted, strict=True)]
        total = sum(
            shard_size(leaf, after)
            for leaf, before, after in moves
            if any(new[: len(old)] != old for old, new in zip(before, after, strict=True))
        )
        is_summed = any(splits.get(label) for label in self.summed)
        return total + is_summed * sum(shard_size(x, own(x)) for x in self.results)

    def _warn_of_cut(self, label: int, shards: int) -> None:
        size, unit = self.sizes[label], self.units[label]
        if unit == 1 or jax.export.is_symbolic_dim(size):
            return
        least = shards * unit
        fitting = (x for x in (size // least * least, (size // least + 1) * least) if x)
        fewer = max((x for x in range(2, shards) if size % (x * unit) == 0), default=None)
        warnings.warn(
            f"An axis of size {size} is split {shards} ways, which cuts its blocks of {unit}, so "
            f"devices gather it and repeat each other's work. A size of "
            f"{' or '.join(map(str, fitting))} would fit{f', or {fewer} shards' if fewer else ''}.",
            stacklevel=1,
        )

    def _with_reductions(self, splits: Splits, wanted: Votes, mesh: Mapping[str, int]) -> Placement:
        """Completes `splits` with the sums across devices, scattered where the result allows."""
        summed = tuple(name for label in self.summed for name in splits.get(label, ()))
        after_sum, scattered = dict(splits), {}
        for axis, label in enumerate(self.results[0].labels if summed else ()):
            if label is None:
                continue
            own, names = splits.get(label, ()), wanted[label][0][0]
            names = tuple(name for name in names if mesh[name] > 1)
            more = names[len(own) :]
            fits = names[: len(own)] == own and self._divides(label, names, mesh)
            if more and fits and set(more) <= set(summed):
                after_sum[label], scattered[axis] = names, more
        operands = [leaf.spec(after_sum if leaf.is_term else splits) for leaf in self.operands]
        return Shard(splits, summed, scattered), operands, [x.spec(after_sum) for x in self.results]

    def _divides(self, label: int, names: MeshAxes, mesh: Mapping[str, int]) -> bool:
        """XLA pads an uneven split with garbage, which a sum or a block's scale would take in."""
        shards = math.prod(mesh[name] for name in names)
        return self.sizes[label] % (shards * self.units[label]) == 0


def _leaves(x: Operand | Epilogue, labels: Labels) -> Iterator[LabelledLeaf]:
    is_term = isinstance(x, Epilogue)
    for position, shape in enumerate(leaf.shape for leaf in jax.tree.leaves(x)):
        padded = (*labels, *(None,) * len(shape))
        # An axis of size 1 may broadcast.
        own = tuple(None if n == 1 else label for n, label in zip(shape, padded, strict=False))
        leads = position == 0 and len(labels) >= len(shape) and not is_term
        yield LabelledLeaf(shape, own, leads, is_term)


def _votes(leaves: Sequence[LabelledLeaf], specs: Sequence[Spec]) -> Votes:
    """For each label, how each leading leaf splits it, and that leaf's size."""
    votes: Votes = {}
    for leaf, spec in zip(leaves, specs, strict=True):
        for label, names in zip(leaf.labels, spec, strict=True):
            if leaf.leads and label is not None:
                votes.setdefault(label, []).append((names, _size(leaf)))
    return votes


def _size(leaf: LabelledLeaf) -> int:
    """Symbolic sizes do not compare, so they count as 1: they are batches, and often small."""
    return math.prod(n for n in leaf.shape if not jax.export.is_symbolic_dim(n))


def _common_prefix(entries: Sequence[MeshAxes]) -> MeshAxes:
    prefix = min(entries, key=len)
    while any(names[: len(prefix)] != prefix for names in entries):
        prefix = prefix[:-1]
    return prefix
