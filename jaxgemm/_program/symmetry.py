"""Which axes of a result mirror each other, and that mirroring in plain JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.meshes import sharding_like
from jaxgemm._spec.axes import Axes, Labels, positions


class Symmetry(NamedTuple):
    """The result is its lower triangle, mirrored. Several labels count as one flattened axis."""

    rows: Labels
    cols: Labels
    # Whether both operands are one array, so that the symmetry is a fact and not a promise.
    is_gram: bool = False

    @classmethod
    def of_gram(
        cls, axes: Axes, dtype: np.dtype, terms: Epilogue | None = None
    ) -> "Symmetry | None":
        """The symmetry of a product of an array with itself, if it has any that is worth using.

        A complex product runs as a real one that is not symmetric, so mirroring would only cost.
        """
        pairs = [(x, y) for x, y in zip(axes.lhs, axes.rhs, strict=True) if x != y]
        free = [label for pair in pairs for label in pair]
        is_free = all((axes.lhs + axes.rhs).count(x) == 1 and x in axes.out for x in free)
        if not (pairs and is_free and jnp.issubdtype(dtype, jnp.floating)):
            return None
        pairs.sort(key=lambda pair: axes.out.index(pair[0]))
        sides = sorted(zip(*pairs, strict=True), key=lambda side: axes.out.index(side[-1]))
        symmetry = cls(sides[0], sides[1], is_gram=True)
        return symmetry if symmetry.survives(terms or Epilogue(), axes.out) else None

    @classmethod
    def of_last_two(cls, out: Labels) -> "Symmetry":
        return cls(out[-2:-1], out[-1:])

    @property
    def labels(self) -> Labels:
        return self.rows + self.cols

    def survives(self, epilogue: Epilogue, out: Labels) -> bool:
        """Whether the terms are the same all over a matrix, and so leave it symmetric."""
        axes = positions(self.labels, out)
        return all(term.shape[axis] == 1 for term in epilogue.terms.values() for axis in axes)

    def transposed(self, x: jax.Array, out: Labels) -> jax.Array:
        images = dict(zip(self.labels, self.cols + self.rows, strict=True))
        image = x.transpose(positions([images.get(label, label) for label in out], out))
        sharding = sharding_like(jax.typeof(x))
        return image if sharding is None else jax.reshard(image, sharding)

    def mirrored(self, x: jax.Array, out: Labels) -> jax.Array:
        def index(labels: Labels) -> jax.Array:
            axes = positions(labels, out)
            shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
            flat = jnp.zeros(shape, np.int32)
            for axis in axes:
                flat = flat * shape[axis] + lax.broadcasted_iota(np.int32, shape, axis)
            return flat

        return jnp.where(index(self.rows) >= index(self.cols), x, self.transposed(x, out))
