"""Random products, for the sweep and the calibration."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxgemm
from jaxgemm._formats import FORMATS, ceil_div

BF16, F32 = jnp.bfloat16, jnp.float32
Sizes = tuple[int, int, int, int]  # Batch, M, N and K.


def random_sizes(rng: random.Random) -> Sizes:
    """Spread evenly in their logarithms over products of 3 to 300 us. A fifth have odd sizes."""
    multiple = rng.choice([1, 8, 64, 64, 64])
    while True:
        batch, m = rng.choice([1, 1, 1, 1, 4, 16, 128]), int(2 ** rng.uniform(0, 13.5))
        n, k = (
            int(2 ** rng.uniform(6, 14.5)) // each * each for each in (min(multiple, 8), multiple)
        )
        largest = batch * max((m + n) * k, m * n)
        if 3e7 < batch * max(m, 32) * n * k < 1.5e11 and largest < 2e8:
            return batch, m, n, k


def as_in_models(rng: random.Random) -> Sizes:
    """Rounded up to two or three significant bits, and to whole cache lines."""

    def rounded(size: int, least: int) -> int:
        unit = max(2 ** (size.bit_length() - rng.choice([2, 3])), least)
        return ceil_div(size, int(unit)) * int(unit)

    batch, m, n, k = random_sizes(rng)
    return batch, rounded(m, 1), rounded(n, 128), rounded(k, 128)


def many_small_members(rng: random.Random) -> Sizes:
    """256 to 65,536 members, with sides of up to 256. A fifth have odd sizes."""
    rounded = rng.choice(
        [int, *2 * [lambda size: ceil_div(size, 8) * 8, lambda size: 2 ** (size.bit_length() - 1)]]
    )
    while True:
        batch, m = int(2 ** rng.uniform(8, 16)), rounded(int(2 ** rng.uniform(0, 8)))
        n, k = (rounded(int(2 ** rng.uniform(2, 8))) for _ in range(2))
        if 1e6 < batch * (m * k + n * k + m * n) < 1.5e8:
            return batch, m, n, k


class Kind(NamedTuple):
    """Dense second operands are `[B, K, N]`, and scaled ones `[B, N, K]`."""

    a: Any  # A type, or the name of a format.
    b: Any
    is_grouped: bool = False  # Then the batch counts the groups, and M is their mean size.
    b_is_k_major: bool = False  # For a dense one: `[B, N, K]` too.
    is_prepared: bool = False
    precision: str | None = None

    @property
    def transposes(self) -> bool:
        return self.b_is_k_major or isinstance(self.b, str)

    def types(self, sizes: Sizes) -> tuple[Any, ...]:
        batch, m, n, k = sizes

        def operand(kind: Any, *shape: int, prepare: Callable[[Any], Any] = lambda x: x) -> Any:
            if not isinstance(kind, str):
                return jax.ShapeDtypeStruct(shape, kind)
            return jax.eval_shape(lambda: prepare(jaxgemm.quantize(jnp.zeros(shape, BF16), kind)))

        shape = batch, *((n, k) if self.transposes else (k, n))
        b = operand(self.b, *shape, prepare=jaxgemm.prepare if self.is_prepared else lambda x: x)
        if self.is_grouped:
            return operand(self.a, 1, batch * m, k), b, operand(jnp.int32, 1, batch)
        return operand(self.a, batch, m, k), b

    def ours(self, a: Any, b: Any, sizes: Any = None) -> jax.Array:
        b = b.mT if self.transposes else b
        if self.is_grouped:
            return jaxgemm.ragged_dot(a[0], b, sizes[0])
        dtype = BF16 if isinstance(self.b, str) else None
        return jaxgemm.matmul(a, b, precision=self.precision, preferred_element_type=dtype)

    def jax_alone(self, a: Any, b: Any, sizes: Any = None) -> jax.Array:
        a, b = _decoded(a), _decoded(b).mT if self.transposes else b
        if self.is_grouped:
            return jax.lax.ragged_dot(a[0], b, sizes[0])
        return jnp.matmul(a, b, precision=self.precision)


def _decoded(x: Any) -> jax.Array:
    if not isinstance(x, jaxgemm.ScaledArray):
        return x
    format, (_, rows, cols) = FORMATS[x.format], x.shape
    scales = x.scales.astype(F32).repeat(format.block_rows, 1).repeat(format.block_cols, 2)
    return (x.values.astype(F32) * scales[:, :rows, :cols]).astype(BF16)
