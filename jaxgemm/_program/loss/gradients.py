"""The products that give the gradients, for one chunk of tokens and one slab of the vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.resize import resized
from jaxgemm._program.conversions import TRANSPOSED
from jaxgemm._program.loss.head import Labelled, Slab
from jaxgemm._spec.axes import K, Labels, M, N
from jaxgemm._spec.formats import BF16, F32


class Gradients(NamedTuple):
    x: jax.Array | None = None
    w: jax.Array | None = None
    bias: jax.Array | None = None
    factor: jax.Array | None = None


class LogitGradients(NamedTuple):
    """`scale * (factors * matrix - uniform)`, without the parts that are None."""

    slab: Slab
    matrix: Operand
    scale: jax.Array | None = None
    factors: jax.Array | None = None  # These three have a number for each token.
    uniform: jax.Array | None = None
    lost: jax.Array | None = None  # Rounding has taken this from the sum of a row of the matrix.
    # FP8 is read only along the axis that is summed, so it needs `(factors * matrix).T` too.
    transposed: Blocks | None = None

    def of_products(self, dtype: np.dtype) -> jax.Array:
        """The gradient of x, but for the head's factor. It may be wider than `dtype`."""
        slab, w = self.slab, (self.slab.for_dx.w, self.slab.for_dx.labels)
        # The factors come after this rounding, so it needs bf16's range, and nothing may cancel.
        is_narrow = self.factors is None or (dtype == BF16 and self.uniform is None)
        dx = slab.multiply((self.matrix, (M, N)), w, (M, K), dtype if is_narrow else F32)
        if self.lost is not None:
            dx = dx.astype(F32) + _times(self.lost, slab.mean_column)
        dx = _times(dx, self.factors)
        if self.uniform is not None:
            dx -= _times(self.uniform * jnp.asarray(slab.width, F32), slab.mean_column)
        return _times(dx, self.scale)

    def of_weight(
        self, x: jax.Array, labels: Labels, dtype: np.dtype, so_far: jax.Array | None
    ) -> jax.Array:
        """Adds this chunk's part to `so_far`, in place."""
        slab, method, factor, bias = self.slab, self.slab.method, self.slab.head.factor, None
        alpha = self.scale if factor is None else _times(factor.reshape(1, 1), self.scale)
        if self.uniform is not None:
            bias = -_times((self.uniform * x.astype(F32)).sum(0, keepdims=True), alpha)
            bias = bias.T if labels == (K, N) else bias
        pair: tuple[Labelled, Labelled]
        if method.recipe and (columns := self.transposed):
            rows = method.recipe.rows(resized(x, (columns.shape[1], x.shape[1])), TRANSPOSED)
            pair = (slab.run(rows)[0], (K, M)), (columns, (N, M))
        else:
            pair = (_times(x, self.factors).astype(method.dtype), (M, K)), (self.matrix, (M, N))
        options = {"spares_c": True, "coarse_scales": method.quantizes}
        epilogue = Epilogue(alpha, c=so_far, bias=bias)
        a, b = pair[::-1] if labels == (N, K) else pair
        return slab.multiply(a, b, labels, dtype, epilogue=epilogue, **options)

    def of_bias(self) -> jax.Array:
        if self.factors is None:
            return jnp.asarray(self.matrix).sum(0, F32)
        factors, matrix = self.factors.T.astype(BF16), (self.matrix, (M, N))
        if columns := self.transposed:
            factors, matrix = jnp.ones((1, columns.shape[1]), BF16), (columns, (N, M))
        sums = self.slab.multiply((factors, (K, M)), matrix, (K, N), F32)
        return _times(sums if self.uniform is None else sums - self.uniform.sum(), self.scale)[0]


def _times(x: jax.Array, factor: jax.Array | None) -> jax.Array:
    return x if factor is None else x.astype(F32) * factor


def rounded(x: jax.Array) -> jax.Array:
    """To bf16. XLA would drop a conversion there and back."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
