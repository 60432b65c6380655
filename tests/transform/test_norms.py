"""A norm is recognised in any spelling, and nothing else is taken for one."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxgemm._program.norm import Norm
from jaxgemm._program.op import in_plain_jax
from jaxgemm._transform.graph import Graph
from jaxgemm._transform.norms import find_norm
from tests.reference import BF16, F16, F32, normal
from tests.transform.helpers import assert_alike
from tests.transform.test_chains import BOUND, WIDTH, accelerated, links

COLS, EPSILON = 24, 0.25
SHAPES = [(COLS,), (1, COLS), (COLS, COLS), (2, 3, COLS)]


def mean(x):
    return x.mean(-1, keepdims=True)


def rms(x):
    return x * lax.rsqrt(mean(x * x) + EPSILON)


def by_rows(x, g, b):
    if x.ndim > 1:
        return jax.vmap(by_rows, (0, None, None))(x, g, b)
    return x / jnp.sqrt((x * x).mean() + EPSILON) * g


NORMS = {
    "bare": lambda x, g, b: rms(x),
    "rounded before its gain": lambda x, g, b: rms(x).astype(BF16) * g.astype(BF16),
    "divided": lambda x, g, b: g * x / jnp.sqrt(mean(x**2) + EPSILON),
    "power": lambda x, g, b: x * (mean(x**2.0) + EPSILON) ** -0.5,
    "reciprocal": lambda x, g, b: x * jnp.reciprocal(jnp.sqrt(mean(jnp.square(x)) + EPSILON)),
    "root as a power": lambda x, g, b: x / (mean(x * x) + EPSILON) ** 0.5,
    "rounded root": lambda x, g, b: x / jnp.sqrt(mean(x * x) + EPSILON).astype(BF16),
    "mapped": by_rows,
    "repeated terms": lambda x, g, b: (
        rms(x) * jnp.broadcast_to(g, x.shape) + jnp.broadcast_to(b, x.shape)
    ),
    "shifted": lambda x, g, b: (lambda scale: x * scale + (-mean(x) * scale + b))(
        lax.rsqrt(x.var(-1, keepdims=True) + EPSILON) * g
    ),
    "summed": lambda x, g, b: x * lax.rsqrt((x * x).sum(-1)[..., None] / COLS + EPSILON) * g,
    "variance": lambda x, g, b: (x - mean(x)) * lax.rsqrt(x.var(-1, keepdims=True) + EPSILON) + b,
    "centred": lambda x, g, b: rms(x - mean(x)) * g + b,
    "one pass": lambda x, g, b: (
        (x - mean(x)) * (g * lax.rsqrt(jnp.maximum(mean(x * x) - mean(x) ** 2, 0) + EPSILON)) + b
    ),
}
OTHERS = {
    "scaled": lambda x, g, b: 2 * rms(x),
    "length": lambda x, g, b: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + EPSILON),
    "epsilon outside": lambda x, g, b: x / (jnp.sqrt(mean(x * x)) + EPSILON),
    "learned epsilon": lambda x, g, b: x * lax.rsqrt(mean(x * x) + g[0] ** 2),
    "half centred": lambda x, g, b: x * lax.rsqrt(x.var(-1, keepdims=True) + EPSILON),
    "unbiased": lambda x, g, b: (x - mean(x)) * lax.rsqrt(x.var(-1, ddof=1, keepdims=True)),
    "columns": lambda x, g, b: x * lax.rsqrt((x * x).mean(0, keepdims=True) + EPSILON),
    "transposed factors": lambda x, g, b: x * lax.rsqrt((x * x).mean(-1) + EPSILON),
    "transposed roots": lambda x, g, b: x / jnp.sqrt((x * x).mean(-1) + EPSILON),
    "times the root": lambda x, g, b: x * jnp.sqrt(mean(x * x) + EPSILON),
    "gain for each row": lambda x, g, b: rms(x) * lax.broadcast_in_dim(g, x.shape, (0,)),
    "weighted": lambda x, g, b: x * lax.rsqrt(mean(x * x * g * g) + EPSILON),
    "squared gain": lambda x, g, b: rms(x) * g * b,
    "bias first": lambda x, g, b: (rms(x) + b) * g,
    "residual": lambda x, g, b: rms(x) + x,
    "clamped": lambda x, g, b: x * lax.rsqrt(jnp.maximum(mean(x * x), 1)),
    "f16": lambda x, g, b: rms(x).astype(F16),
}


def matched(function, *args):
    """The function's result and, if it is a norm of its own arguments, that norm's."""

    def rounded(x, *terms):
        return function(x.astype(F32), *terms).astype(BF16)

    graph = Graph(jax.make_jaxpr(rounded)(*args))
    if not (found := find_norm(*graph.outputs)):
        return rounded(*args), None
    arrays = map(dict(zip(graph.inputs, args, strict=True)).__getitem__, found.inputs)
    operands = (next(arrays) if value else None for value in found[:3])
    return rounded(*args), in_plain_jax(Norm(*operands, found.epsilon, found.centers))[0]


def arguments(rng, shape):
    return normal(rng, shape, BF16) + 1, normal(rng, (COLS,), F32), normal(rng, (COLS,), F32)


@pytest.mark.parametrize("name", NORMS)
def test_a_spelling(rng, name):
    for shape in SHAPES:
        x, gain, bias = arguments(rng, shape)
        gain = gain.astype(BF16) if "rounded" in name else gain
        expected, actual = matched(NORMS[name], x, gain, bias)
        assert_alike(actual, expected, BOUND)


@pytest.mark.parametrize("name", OTHERS)
def test_what_is_no_norm(rng, name):
    assert matched(OTHERS[name], *arguments(rng, (COLS, COLS)))[1] is None


def check_between_products(backend, rng, norm, params, chains=(3,)):
    def model(p, x):
        return norm(p["norm"], x + x @ p["first"]).astype(BF16) @ p["second"]

    p = {name: normal(rng, (WIDTH, WIDTH), BF16) / 32 for name in ("first", "second")}
    p["norm"] = jax.tree.map(lambda x: normal(rng, x.shape, x.dtype), params)
    fast, x = accelerated(model), normal(rng, (3, WIDTH), BF16) + 1
    if backend != "emulated":
        assert links(fast, p, x) == list(chains)
    assert_alike(fast(p, x), jax.jit(model)(p, x), BOUND)


@pytest.mark.hopper
def test_a_float32_gain_under_strict_promotion(rng):
    def model(p, x):
        return (rms((x @ p["w"]).astype(F32)) * p["gain"]).astype(BF16) @ p["w"]

    p = {"w": jnp.zeros((WIDTH, WIDTH), BF16), "gain": jnp.ones(WIDTH, F32)}
    with jax.numpy_dtype_promotion("strict"):
        assert links(accelerated(model), p, normal(rng, (2, WIDTH), BF16)) == [3]


@pytest.mark.hopper
def test_xla_keeps_a_norm_whose_gain_it_computes(backend, rng):
    def norm(gain, x):
        return rms(x.astype(F32)) * (1 + gain.astype(F32))

    check_between_products(backend, rng, norm, jnp.zeros(WIDTH, BF16), chains=())


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_the_layers_of_flax(backend, rng, name):
    layer = getattr(pytest.importorskip("flax.linen"), name)(dtype=BF16)
    params = layer.init(jax.random.key(0), jnp.ones(WIDTH))
    check_between_products(backend, rng, layer.apply, params)


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_the_layers_of_equinox(backend, rng, name):
    layer = getattr(pytest.importorskip("equinox").nn, name)(WIDTH, dtype=BF16)
    check_between_products(backend, rng, lambda layer, x: jax.vmap(layer)(x), layer)
