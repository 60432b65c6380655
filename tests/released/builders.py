"""The kinds of case that are exported or tuned: a function, its operands and its reference."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from tests.reference import BF16, EXACT, F32, FP8_SUM
from tests.released import layers, trees
from tests.released.arrays import Scaled, as_integers, quantized
from tests.released.layers import ACTIVATIONS

F64 = np.float64
ROUNDING = 1e-6  # A few roundings to float32.


class Dense(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    gain: Any = 1  # A number, or one for each column.

    def make(self, rng):
        array = np.asarray(rng.standard_normal(self.shape) * self.gain).astype(self.dtype)
        return array, array.astype(F64)


class Sizes(NamedTuple):
    sizes: Any

    def make(self, rng):
        return (np.array(self.sizes, np.int32),) * 2


class Choices(NamedTuple):
    """Two experts for each token. Some are out of range, and so are none."""

    tokens: int
    count: int

    def make(self, rng):
        return (rng.randint(-1, self.count + 1, (self.tokens, 2)).astype(np.int32),) * 2


class Labels(NamedTuple):
    """A class for each token. Some are out of range, and so are ignored."""

    tokens: int
    count: int

    def make(self, rng):
        return (rng.randint(-9, self.count + 9, self.tokens).astype(np.int32),) * 2


class Parameters(NamedTuple):
    """A tree like the one that `quantize_weights` returns for `trees.model`."""

    name: str

    def make(self, rng):
        types = jax.eval_shape(lambda: trees.quantized_tree(self.name))
        options = {"layout": 2, "exponents": -1} | trees.TREES[self.name][1]
        stored = {"columns": (5, 64), "heads": (6, 64), "merged": (64, 6), "rows": (5, 64)}
        made = [Scaled(shape=shape, **options).make(rng) for shape in stored.values()]
        arrays, (columns, heads, merged, rows) = zip(*made, strict=True)
        wide = columns.T, heads.T.reshape(64, 2, 3), merged.T.reshape(2, 3, 64), rows
        tree = jax.tree.unflatten(jax.tree.structure(types), jax.tree.leaves(arrays))
        return tree, dict(zip(stored, wide, strict=True))


class Case(NamedTuple):
    function: Callable
    reference: Callable  # Takes the operands in float64.
    operands: tuple[Dense | Scaled | Sizes | Choices | Labels | Parameters, ...]
    bound: float
    winner: dict | str | None = None  # The tuning cache's pick for each of its products.
    # These kernels run wherever they can. With any, the case also takes a large one's passes.
    forced: tuple[str, ...] = ()


def operand(kind, *shape):
    """`kind` is a dtype, a format, or a `Scaled` that lacks its shape."""
    if isinstance(kind, str):
        return Scaled(kind, shape)
    return kind._replace(shape=shape) if isinstance(kind, Scaled) else Dense(kind, shape)


def scaled(format, **details):
    return Scaled(format, (), **details)


def transpose(x):
    return x.swapaxes(-1, -2)


def product(a, b, bound, sizes=(72, 136, 288), *, terms=None, winner=None, **options):
    """`a[..., m, k] @ b[..., n, k].mT`. `terms` has the operands of an epilogue."""
    *batch, m, n, k = sizes
    terms = terms or {}
    options = {"preferred_element_type": F64 if a is F64 else F32} | options

    def function(a, b, *rest):
        rest = dict(zip(terms, rest, strict=True))
        return jaxgemm.gemm(a, b, transpose_b=True, **rest, **options)

    def reference(a, b, *rest):
        term = dict(zip(terms, rest, strict=True)).get
        x = term("alpha", 1) * (a @ transpose(b)) + term("beta", 1) * term("c", 0) + term("bias", 0)
        x = ACTIVATIONS[options.get("activation")](x)
        return np.tril(x) + transpose(np.tril(x, -1)) if options.get("symmetric") else x

    factors = operand(a, *batch, m, k), operand(b, *batch, n, k)
    return Case(function, reference, (*factors, *terms.values()), bound, winner)


def gram(dtype, bound, **options):
    def function(x):
        return jaxgemm.matmul(x, x.mT, **options)

    return Case(function, lambda x: x @ transpose(x), (Dense(dtype, (2, 264, 72)),), bound)


def complex_product(bound, first=jax.lax.complex, **options):
    """`first(x, y)` makes the first operand. The second is conjugated."""

    def function(x, y, real, imag):
        out = jaxgemm.matmul(first(x, y), jax.lax.complex(real, imag).conj().mT, **options)
        return out.real, out.imag

    def reference(x, y, real, imag):
        out = np.asarray(first(x.astype(F32), y.astype(F32))) @ (real - 1j * imag).T
        return out.real, out.imag

    return Case(
        function, reference, (*[Dense(F32, (72, 96))] * 2, *[Dense(F32, (136, 96))] * 2), bound
    )


def all_terms(m, n, dtype=F32):
    weight = Dense(F64 if dtype is F64 else F32, ())
    return {"alpha": weight, "beta": weight, "c": Dense(dtype, (m, n)), "bias": Dense(dtype, (n,))}


def contraction(subscripts, a, b, dtype=BF16, result=F32, bound=EXACT, **choice):
    function = functools.partial(jaxgemm.einsum, subscripts, preferred_element_type=result)
    reference = functools.partial(np.einsum, subscripts, optimize=True)
    return Case(function, reference, (Dense(dtype, a), Dense(dtype, b)), bound, **choice)


def membership(sizes, rows):
    """[..., group, row, 1]"""
    ends = sizes.cumsum(-1)[..., None, None]
    row = np.arange(rows)[:, None]
    return (ends - sizes[..., None, None] <= row) & (row < ends)


def grouped(a, b, bound, k, kernel, sizes=(70, 0, 3, 20), **schedule):
    """The last rows are in no group. Sizes with two axes are mapped."""
    *batch, groups = np.shape(sizes)

    def function(x, w, sizes):
        return jaxgemm.ragged_dot(x, w.mT, sizes, preferred_element_type=F32)

    def reference(x, w, sizes):
        return (x[..., None, :, :] * membership(sizes, 100) @ transpose(w)).sum(-3)

    specs = operand(a, *batch, 100, k), operand(b, *batch, groups, 72, k), Sizes(sizes)
    winner = {"kernel": kernel, **schedule}
    return Case(jax.vmap(function) if batch else function, reference, specs, bound, winner)


def grouped_gradient(k, kernel):
    """That of the weights, which sums over each group's rows."""

    def function(x, dy, w, sizes):
        return jax.vjp(lambda w: jaxgemm.ragged_dot(x, w, sizes), w)[1](dy)[0]

    def reference(x, dy, w, sizes):
        return transpose(x * membership(sizes, 100)) @ dy

    specs = [Dense(BF16, shape) for shape in ((100, k), (100, 72), (4, k, 72))]
    return Case(function, reference, (*specs, Sizes((70, 0, 3, 20))), EXACT, {"kernel": kernel})


def quantizing(format, rounding, dtype, shape=(2, 136, 160), axis=-1):
    def reference(x):
        members = [quantized(member, format, rounding) for member in x.swapaxes(axis, -1)]
        return np.stack(members).swapaxes(axis, -1)

    function = functools.partial(
        jaxgemm.quantize, format=format, axis=axis, scale_rounding=rounding
    )
    return Case(function, reference, (Dense(dtype, shape),), ROUNDING)


def quantizing_integers(format, dtype, zero_points):
    options = {"format": format, "zero_points": zero_points}
    functions = (functools.partial(each, **options) for each in (jaxgemm.quantize, as_integers))
    return Case(*functions, (Dense(dtype, (136, 160)),), ROUNDING)


def dequantizing(kind, dtype):
    function = functools.partial(jaxgemm.dequantize, dtype=dtype)
    return Case(function, lambda q: q, (operand(kind, 2, 136, 160),), ROUNDING)


def axpy(dtype, bound=ROUNDING, batch=()):
    specs = Dense(F64 if dtype is F64 else F32, batch), *[Dense(dtype, (3, 1000))] * 2
    function = jax.vmap(jaxgemm.axpy) if batch else jaxgemm.axpy
    return Case(function, lambda alpha, x, y: alpha[..., None] * x + y, specs, bound)


def training(recipe, rows, tiles):
    def function(x, w, dy):
        dot = jaxgemm.quantized_dot_general(recipe)
        out, pullback = jax.vjp(lambda x, w: dot(x, w, (((1,), (0,)), ((), ()))), x, w)
        return out, *pullback(dy)

    def reference(x, w, dy):
        products = (x, w.T, tiles), (dy, w, tiles), (x.T, dy.T, rows)
        return [quantized(a, rows, "up") @ quantized(b, of_b, "up").T for a, b, of_b in products]

    return Case(function, reference, (Dense(F32, (256, 256)),) * 3, FP8_SUM)


def normed_training(dtype, has_bias):
    """A norm of the rows and a master's cast, which join the passes that quantize."""

    def function(x, w, dy, *terms):
        rows = layers.norm(x.astype(F32), *terms, xp=jnp).astype(dtype)
        return whole.function(rows, w.astype(dtype), dy)

    def reference(x, w, dy, *terms):
        return whole.reference(layers.norm(x, *terms).astype(dtype), w.astype(dtype), dy)

    whole, square = training("fp8_block", "fp8_1x128", "fp8_128x128"), (256, 256)
    specs = Dense(dtype, square), Dense(F32, square), Dense(dtype, square)
    # A few elements may fall on a neighbouring FP8 number.
    return Case(
        function,
        reference,
        (*specs, *[Dense(F32, (256,))] * (1 + has_bias)),
        1e-2,
        None,
        ("sm90_fp8_block_128x128",),
    )


def joined_training():
    """Two products of one input, whose biases' gradients the pass that quantizes `dy` sums."""

    def model(params, x):
        return [x @ w + bias for w, bias in zip(params[:2], params[2:], strict=True)]

    def function(x, dy, *params):
        out, pullback = jax.vjp(jaxgemm.accelerate(model, "fp8_block"), params, x)
        return out, pullback([dy, dy])

    def reference(x, dy, *params):
        of_weight = layers.in_fp8(x.T, dy, "fp8_1x128")
        out = [layers.in_fp8(x, w) + bias for w, bias in zip(params[:2], params[2:], strict=True)]
        dx = sum(layers.in_fp8(dy, w.T) for w in params[:2])
        return out, of_weight, of_weight, dy.sum(0), dy.sum(0), dx

    specs = *[Dense(BF16, (256, 256))] * 4, *[Dense(BF16, (256,))] * 2
    return Case(function, reference, specs, 1e-2)


def scheduled(a, b, bound, sizes, kernel, **schedule):
    """The cache is keyed on the sizes, so no other case may have these."""
    return product(a, b, bound, sizes, winner={"kernel": kernel, **schedule})


def layer(kind, forced=(), sizes=(40, 256, 256), experts=0, trains=False, gated=True, **options):
    """`mlp`, or with `experts` `moe`, with biases. If it `trains`, the gradients follow its result.

    The bounds are those of docs/layers.md. With a recipe the reference quantizes too, so at worst
    the last operand is rounded independently of its own, which gives 1.4 times FP8's 2.6%.
    """
    (tokens, d, n), stack = sizes, (experts,) if experts else ()
    shapes = [(d, n), (d, n), (n, d)][not gated :]
    if kind is BF16:
        weights = [Dense(BF16, (*stack, *shape), shape[0] ** -0.5) for shape in shapes]
    else:
        weights = [operand(kind, *stack, *shape[::-1]) for shape in shapes]
        weights = [w._replace(transposed=True, exponents=-3) for w in weights]
    biases = [Dense(BF16, (*stack, shape[1])) for shape in shapes]
    routing = [Choices(tokens, experts), Dense(F32, (tokens, 2))] if experts else []
    rows, count = Dense(BF16, (tokens, d)), len(shapes)

    def arranged(x, dy, *rest):
        return x, dy, rest[:count], rest[count : 2 * count], rest[2 * count :]

    def function(*arrays):
        x, dy, weights, biases, routing = arranged(*arrays)

        def run(x, weights, biases, *scores):
            weights, biases = ((None, *each)[-3:] for each in (weights, biases))
            ours = jaxgemm.moe if experts else jaxgemm.mlp
            return ours(x, *routing[:1], *scores, *weights, biases=biases, **options)

        if not trains:
            return run(x, weights, biases, *routing[1:])
        y, pullback = jax.vjp(run, x, weights, biases, *routing[1:])
        return y, *pullback(dy)

    def reference(*arrays):
        x, dy, weights, biases, routing = arranged(*arrays)
        own = dict(options, multiply=layers.exact)
        if own.pop("recipe", None):
            own["multiply"] = layers.in_fp8 if kind is BF16 else layers.with_fp8_inputs
        theirs = layers.moe if experts else layers.mlp
        out = theirs(x, *routing, weights, biases, dy if trains else None, **own)
        return out[:-1] if trains and not experts else out

    bound = 4e-2 if "recipe" in options else 2e-2 if trains else 1e-2
    forced = tuple(f"sm90_{name}" for name in forced)
    return Case(function, reference, (rows, rows, *weights, *biases, *routing), bound, None, forced)


def with_residual(case):
    """For an `mlp` with default options. Its second operand becomes the residual."""

    def function(x, residual, *rest):
        return jaxgemm.mlp(x, *rest[:3], biases=rest[3:], residual=residual)

    return case._replace(function=function, reference=lambda *xs: case.reference(*xs) + xs[1])


def loss(*forced, trains=True, recipe=None, **options):
    """The mean of `linear_cross_entropy`. If it `trains`, the gradients follow."""

    def mean(x, w, bias, labels):
        own = {"bias": bias, "reduction": "mean", "recipe": recipe}
        return jaxgemm.linear_cross_entropy(x, w, labels, **own, **options)

    def reference(*arrays):
        return layers.cross_entropy(*arrays, **options)[: 4 if trains else 1]

    function = jax.value_and_grad(mean, (0, 1, 2)) if trains else mean
    specs = Dense(BF16, (144, 128)), Dense(BF16, (128, 301), 0.15), Dense(F32, (301,))
    bound = 0.1 if recipe else 1e-2 if trains else 1e-4
    forced = tuple(f"sm90_{name}" for name in forced)
    return Case(function, reference, (*specs, Labels(144, 301)), bound, None, forced)


def loss_with_accuracy(kernel):
    """Only `accelerate` has the kernel find each token's largest logit."""

    def plain(w, x, labels):
        logits = jnp.matmul(x, w, preferred_element_type=F32)
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 301)).sum(), logits.argmax(-1)

    def reference(w, x, labels):
        counted = ((labels >= 0) & (labels < 301)).sum()
        return layers.cross_entropy(x, w, 0, labels)[0] * counted, (x @ w).argmax(-1)

    x, w, _, labels = loss().operands
    return Case(jaxgemm.accelerate(plain), reference, (w, x, labels), 1e-4, None, (kernel,))


def decoding(kind, has_bias, widths=(136,)):
    """A projection, its residual, a norm and more projections, which `accelerate` chains."""
    count = 1 + len(widths)

    def model(weights, x, *terms, xp=jnp):
        x = x + x @ weights[0].T
        wide = x.astype(jnp.promote_types(x.dtype, F32))
        normal = layers.norm(wide, *terms, xp=xp).astype(x.dtype)
        return x, *(normal @ w.T for w in weights[1:])

    def function(*operands):
        return jaxgemm.accelerate(model)(operands[:count], *operands[count:])

    def reference(*operands):
        return model(operands[:count], *operands[count:], xp=np)

    weights = (operand(kind, rows, 1024)._replace(exponents=-4) for rows in (1024, *widths))
    specs = *weights, Dense(BF16, (3, 1024)), *[Dense(BF16, (1024,))] * (1 + has_bias)
    return Case(function, reference, specs, 1e-2)
