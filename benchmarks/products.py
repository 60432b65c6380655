"""Random products, for the sweep and the calibration."""

import random
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxgemm
from benchmarks.portable import as_ampere
from jaxgemm._cuda import device, lower
from jaxgemm._cuda.offers import offers
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._program.op import Op, parts_of
from jaxgemm._program.product import Product
from jaxgemm._spec.formats import FORMATS, ceil_div

BF16, F32 = jnp.bfloat16, jnp.float32
Sizes = tuple[int, int, int, int]  # Batch, M, N and K.


def random_sizes(rng: random.Random, multiples: Sequence[int] = (1, 8, 64, 64, 64)) -> Sizes:
    """Spread evenly in their logarithms over products of 3 to 300 us. A fifth have odd sizes."""
    multiple = rng.choice(multiples)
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


def many_small_matrices(rng: random.Random) -> Sizes:
    """256 to 65,536 matrices, with sides of up to 256. A fifth have odd sizes."""
    rounded = rng.choice(
        [int, *2 * [lambda size: ceil_div(size, 8) * 8, lambda size: 2 ** (size.bit_length() - 1)]]
    )
    while True:
        batch, m = int(2 ** rng.uniform(8, 16)), rounded(int(2 ** rng.uniform(0, 8)))
        n, k = (rounded(int(2 ** rng.uniform(2, 8))) for _ in range(2))
        if 1e6 < batch * (m * k + n * k + m * n) < 1.5e8:
            return batch, m, n, k


def many_alike_sides(rng: random.Random) -> Sizes:
    """10 to 60 million elements, in matrices whose sides are alike. A fifth have one column."""
    centre = rng.uniform(1, 7.5)
    m, n, k = (round(2 ** (centre + rng.uniform(-0.8, 0.8))) for _ in range(3))
    m, n, k = (size if size < 20 else size // 8 * 8 for size in (m, n, k))
    n = 1 if rng.random() < 0.2 else n
    return int(rng.uniform(1e7, 6e7)) // (m * k + n * k + m * n), m, n, k


def like_a_layer(rng: random.Random) -> Sizes:
    """Tokens times the weights of a model's layer, for up to three milliseconds."""
    while True:
        tokens, (n, k) = random_tokens(rng), (_width(rng) for _ in range(2))
        if 4e8 < tokens * n * k < 1.2e12 and max(n * k, tokens * n, tokens * k) < 2.5e8:
            return 1, tokens, n, k


def like_decoding(rng: random.Random) -> Sizes:
    """Up to 64 tokens times a layer that takes 8 us or more to read in 8 bits."""
    while True:
        n, k = (_width(rng) for _ in range(2))
        if 2e7 < n * k < 3e8:
            return 1, round(2 ** rng.uniform(0, 6)), n, k


def like_experts(rng: random.Random) -> Sizes:
    """The batch counts the groups."""
    while True:
        groups, (_, tokens, n, k) = rng.choice([4, 8, 16, 32, 64]), like_a_layer(rng)
        if groups * max(n * k, tokens * n, tokens * k) < 2.5e8 and groups * tokens * n * k < 6e11:
            return groups, tokens, n, k


def like_a_gram_matrix(rng: random.Random) -> Sizes:
    while True:
        batch = rng.choice([1, 1, 1, 4, 16, 64])
        n, k = (64 * int(2 ** rng.uniform(2, most)) for most in (7, 8))
        if 2e9 < batch * n * n * k < 3e11 and batch * n * max(n, k) < 8e7:
            return batch, n, n, k


def like_a_weight_gradient(rng: random.Random) -> Sizes:
    _, tokens, n, k = like_a_layer(rng)
    return 1, k, n, tokens


def random_tokens(rng: random.Random) -> int:
    """From 32 to 16384 in multiples of 32, spread evenly in their logarithms."""
    return round(2 ** rng.uniform(0, 9)) * 32


def _width(rng: random.Random) -> int:
    unit = rng.choice([256, 512, 1024])
    return ceil_div(int(2 ** rng.triangular(9, 15, 12)), unit) * unit


class Job(NamedTuple):
    product: Product
    gpu: device.Gpu


def _lowered(program: Any, *types: Any) -> list[Op]:
    token = lower.lowered.set(found := [])
    program.trace(*types).lower(lowering_platforms=("cuda",))
    lower.lowered.reset(token)
    return [plan.op for plan in found]


class Kind(NamedTuple):
    """Dense second operands are `[B, K, N]`, and scaled ones `[B, N, K]`."""

    a: Any  # A type, or the name of a format.
    b: Any
    is_grouped: bool = False  # Then the batch counts the groups, and M is their mean size.
    b_is_k_major: bool = False  # For a dense one: `[B, N, K]` too.
    is_prepared: bool = False
    precision: str | None = None
    a_is_m_major: bool = False  # `[B, K, M]`.
    epilogue: str | None = None  # "gelu" with a bias, a "residual", or a float32 "sum".
    is_portable: bool = False  # Planned as for Ampere.
    is_symmetric: bool = False  # It is promised to be, and M must equal N.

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
        terms = {"gelu": (BF16, n), "residual": (BF16, batch, m, n), "sum": (F32, batch, m, n)}
        a = operand(self.a, batch, *((k, m) if self.a_is_m_major else (m, k)))
        return a, b, *([operand(*terms[self.epilogue])] if self.epilogue else [])

    def job(self, sizes: Sizes) -> Job:
        """The product as the planner gets it."""
        donated = [2] * (self.epilogue == "sum")
        program = jax.jit(lambda *x: self.ours(*x), donate_argnums=donated)
        gpu = device.lowering_target()
        return Job(
            _lowered(program, *self.types(sizes))[0], as_ampere(gpu) if self.is_portable else gpu
        )

    def ours(self, a: Any, b: Any, third: Any = None) -> jax.Array:
        a, b = a.mT if self.a_is_m_major else a, b.mT if self.transposes else b
        if self.is_grouped:
            return jaxgemm.ragged_dot(a[0], b, third[0])
        if self.epilogue == "gelu":
            return jaxgemm.gemm(a, b, bias=third, activation="gelu")
        if self.epilogue or self.is_symmetric:
            return jaxgemm.gemm(a, b, third, precision=self.precision, symmetric=self.is_symmetric)
        dtype = BF16 if isinstance(self.b, str) else None
        return jaxgemm.matmul(a, b, precision=self.precision, preferred_element_type=dtype)

    def jax_alone(self, a: Any, b: Any, sizes: Any = None) -> jax.Array:
        a, b = _decoded(a), _decoded(b).mT if self.transposes else b
        if self.is_grouped:
            return jax.lax.ragged_dot(a[0], b, sizes[0])
        return jnp.matmul(a, b, precision=self.precision)


def like_a_vocabulary(rng: random.Random) -> Sizes:
    tokens, d = 128 * int(2 ** rng.uniform(1, 5)), 256 * int(2 ** rng.uniform(1, 4.1))
    return 1, tokens, 128 * int(2 ** rng.uniform(6, 10)), d


class InLayer(NamedTuple):
    """Those products of a layer that can use the kernels whose names match `family`."""

    family: str
    weights: Any = BF16
    recipe: str | None = None
    trains: bool = False
    is_grouped: bool = False  # Then the batch counts the experts, and M is their mean size.
    a: Any = BF16

    def job(self, sizes: Sizes) -> Job:
        count, m, n, d = sizes
        batch, tokens = ((count,), ceil_div(count * m, 4)) if self.is_grouped else ((), m)

        def layer(x: jax.Array, *weights: Any) -> jax.Array:
            if self.family == "exponentiating":
                labels = jnp.zeros(tokens, jnp.int32)
                options: Any = {"reduction": "sum", "recipe": self.recipe}
                return jaxgemm.linear_cross_entropy(x, weights[2].T, labels, **options)
            if self.family == "keeping":
                return jaxgemm.gemm(x, weights[1], activation="gelu")
            if self.family.endswith(("activating", "differentiating")):
                options = {"biases": (None, weights[1][0], None), "recipe": self.recipe}
                return jaxgemm.mlp(x, None, *weights[1:], activation="gelu", **options)
            if self.family == "residual":
                options = {"residual": x, "recipe": self.recipe}
                return jaxgemm.mlp(x, None, *weights[1:], **options)
            if self.is_grouped:
                choices = jnp.zeros((tokens, 4), jnp.int32), x[:, :4]
                return jaxgemm.moe(x, *choices, *weights, recipe=self.recipe)
            return jaxgemm.mlp(x, *weights, recipe=self.recipe)

        def step(*arrays: Any) -> Any:
            out, pullback = jax.vjp(layer, *arrays)
            return out, pullback(out)

        def weight(*shape: int) -> Any:
            w = jnp.zeros((*batch, *shape), BF16)
            is_dense = not isinstance(self.weights, str)
            return w if is_dense else jaxgemm.prepare(jaxgemm.quantize(w, self.weights, axis=-2))

        types = jax.eval_shape(
            lambda: (jnp.zeros((tokens, d), BF16), weight(d, n), weight(d, n), weight(n, d))
        )
        gpu = device.lowering_target()
        ops = _lowered(jax.jit(step if self.trains else layer), *types)
        for op in ops:  # This goes on through the parts that it appends.
            ops += [part for variant in op.on_gpu(bool).variants for part in parts_of(variant)]
        products = [op for op in dict.fromkeys(ops) if type(op) is Product and self._fits(op, gpu)]
        return Job(products[sum(sizes) // 32 % len(products)], gpu)

    def _fits(self, product: Product, gpu: device.Gpu) -> bool:
        return any(re.search(self.family, x.choice.kernel) for x in offers(Gemm.of(product), gpu))


def _decoded(x: Any) -> jax.Array:
    if not isinstance(x, jaxgemm.ScaledArray):
        return x
    format, (_, rows, cols) = FORMATS[x.format], x.shape
    scales = x.scales.astype(F32).repeat(format.block_rows, 1).repeat(format.block_cols, 2)
    return (x.values.astype(F32) * scales[:, :rows, :cols]).astype(BF16)
