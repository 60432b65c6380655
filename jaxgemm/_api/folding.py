"""Folds a product's axes into M, K and N, so that blocks run across them, and unfolds its result.

Where Explicit mesh axes split an inner axis, such as the sequence of `[batch, sequence]`, the
folded axis takes one device's elements after another's. That moves no data between devices, and
changes only which elements share a block. Auto axes do not show their splits, so there the outer
axes of tokens stay apart, for each device to fold.
"""

import math
from collections.abc import Sequence

import jax
from jax import lax
from jax.sharding import NamedSharding

from jaxgemm._arrays.meshes import (
    auto_devices,
    explicit_spec,
    may_cut,
    mesh_of,
    shard_count,
    sharding_like,
    where_even,
    with_partitions,
)
from jaxgemm._primitives.row_major import row_major
from jaxgemm._spec.axes import Axes, K, Labels, M, N, positions

_Sharding = NamedSharding | None


class Folding:
    def __init__(
        self, x: jax.Array, w: jax.Array, axes: Axes, sharding: NamedSharding | None, block: int
    ) -> None:
        self._axes, self._sharding = axes, sharding
        self._shape = axes.out_shape(x.shape, w.shape)
        self._sizes = axes.sizes(x.shape, w.shape)
        self._folds = {
            M: tuple(label for label in axes.lhs if label not in axes.rhs),
            K: axes.summed,
            N: tuple(label for label in axes.rhs if label not in axes.lhs),
        }
        # A sharded inner axis is cut in two. This maps its label to that of the index of its shard.
        self._outer: dict[int, int] = {}
        self._block = block
        self._mesh = sharding.mesh if sharding else mesh_of([jax.typeof(x), jax.typeof(w)])
        self._apart: Labels = ()
        if auto_devices(self._mesh) > 1:
            self._apart, self._folds[M] = self._folds[M][:-1], self._folds[M][-1:]
        self.out = (*axes.shared, *self._apart, M, N)
        self.out_sharding = None
        if sharding is not None:
            labels = axes.out + axes.rhs + axes.lhs
            splits = *sharding.spec.partitions, *explicit_spec(w), *explicit_spec(x)
            specs = zip(labels, splits, strict=True)
            shards = {label: shard_count(split, sharding.mesh) for label, split in specs if split}
            for fold in (M, K, N):
                self._put_shards_first(fold, shards)
            self.out_sharding = self._folded_sharding(sharding, axes.out, self.out)

    def folded(self, x: jax.Array, labels: Labels, own: int) -> tuple[jax.Array, Labels]:
        """Returns `x` as a batch of matrices with the axes K and `own`, and its new labels.

        The last axis stays last, so that nothing is transposed without need.
        """
        sharding = None if self._sharding is None else sharding_like(jax.typeof(x))
        parts = self._parts(labels)
        x = self._reshaped(x, parts, self._parts_sharding(sharding, labels))
        pair = (own, K) if own == M else (K, own)
        last_axes = {fold: positions(self._folds[fold], parts)[-1:] or (-1,) for fold in pair}
        apart = self._apart if own == M else ()
        matrix = pair if apart else sorted(pair, key=last_axes.__getitem__)
        folded = (*self._axes.shared, *apart, *matrix)
        x = x.transpose(positions(self._within(folded), parts))
        return self._reshaped(x, folded, self._folded_sharding(sharding, labels, folded)), folded

    def row(self, bias: jax.Array) -> jax.Array:
        """Folds a bias that has the result's features, on one device, into `[1, N]`."""
        features = tuple(label for label in self._axes.out if label in self._folds[N])
        return bias.transpose(positions(self._folds[N], features)).reshape(1, -1)

    def may_cut_blocks(self, *folded: tuple[jax.Array, Labels]) -> bool:
        """Says whether some device's shard of M, K or N may start inside a block."""
        specs = [(explicit_spec(x), labels) for x, labels in folded]
        if self.out_sharding is not None:
            specs.append((self.out_sharding.spec.partitions, self.out))
        sizes = dict(zip((M, K, N), self._shape_of((M, K, N)), strict=True))
        return (bool(self._apart) and sizes[M] % self._block != 0) or any(
            may_cut(sizes[label], split, self._mesh, self._block)
            for spec, labels in specs
            for split, label in zip(spec[-2:], labels[-2:], strict=True)
        )

    def unfolded(self, out: jax.Array) -> jax.Array:
        labels, order = self._axes.out, self._within(self.out)
        parts = self._parts(labels)
        sharding = self._parts_sharding(self._sharding, labels)
        if sharding is not None:
            spec = (sharding.spec.partitions[axis] for axis in positions(order, parts))
            sharding = with_partitions(sharding, spec)
        out = row_major(self._reshaped(out, order, sharding)).transpose(positions(parts, order))
        return lax.reshape(out, self._shape, out_sharding=self._sharding)

    def _put_shards_first(self, fold: int, shards: dict[int, int]) -> None:
        labels = self._folds[fold]
        split = [label for label in labels if shards.get(label, 1) > 1]
        if not split or split == [labels[0]]:
            return
        for label in split:
            outer = self._outer[label] = max(self._sizes) + 1
            self._sizes[outer] = shards[label]
            self._sizes[label] //= shards[label]
        self._folds[fold] = (*(self._outer[label] for label in split), *labels)

    def _parts(self, labels: Labels) -> Labels:
        return tuple(
            x for label in labels for x in (self._outer.get(label), label) if x is not None
        )

    def _within(self, folded: Labels) -> Labels:
        return tuple(part for label in folded for part in self._folds.get(label, (label,)))

    def _shape_of(self, labels: Labels) -> tuple[int, ...]:
        return tuple(math.prod(self._sizes[x] for x in self._within((label,))) for label in labels)

    def _reshaped(self, x: jax.Array, labels: Labels, sharding: _Sharding) -> jax.Array:
        return lax.reshape(x, self._shape_of(labels), out_sharding=sharding)

    def _parts_sharding(self, sharding: _Sharding, labels: Labels) -> _Sharding:
        if sharding is None:
            return None
        pairs = zip(labels, sharding.spec.partitions, strict=True)
        splits = {self._outer.get(label, label): split for label, split in pairs}
        parts = self._parts(labels)
        return self._even(sharding, [splits.get(part) for part in parts], parts)

    def _folded_sharding(self, sharding: _Sharding, labels: Labels, folded: Labels) -> _Sharding:
        if (sharding := self._parts_sharding(sharding, labels)) is None:
            return None
        spec = sharding.spec.partitions
        splits = dict(zip(self._parts(labels), spec, strict=True))
        merged = (jax.tree.leaves([splits[x] for x in self._within((label,))]) for label in folded)
        return self._even(sharding, [tuple(names) or None for names in merged], folded)

    def _even(
        self, sharding: NamedSharding, spec: Sequence[object], labels: Labels
    ) -> NamedSharding:
        return with_partitions(sharding, where_even(spec, self._shape_of(labels), sharding.mesh))
