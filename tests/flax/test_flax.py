"""Loading Flax, and `dot_general=jaxgemm.dot_general` in its layers."""

import builtins
import importlib
import sys

import flax.linen as linen
import jax
import jax.flatten_util
import pytest
from flax import nnx

import jaxgemm
from tests.reference import BF16, F32, assert_close, cuda_text, custom_calls, normal, to_float64


def hooks(dot, *names):
    return dict.fromkeys(names, dot) if dot else {}


NNX_LAYERS = {
    "linear": lambda dot, **kw: nnx.Linear(32, 24, **hooks(dot, "dot_general"), **kw),
    "general": lambda dot, **kw: nnx.LinearGeneral(
        (8, 32), (3, 8), axis=(-2, -1), **hooks(dot, "dot_general"), **kw
    ),
    "attention": lambda dot, **kw: nnx.MultiHeadAttention(
        2, 32, decode=False, **hooks(dot, "qkv_dot_general", "out_dot_general"), **kw
    ),
    "einsum": lambda dot, **kw: nnx.Einsum(
        "bsd,dhk->bshk", (32, 2, 8), **hooks(dot and jaxgemm.einsum, "einsum_op"), **kw
    ),
}
LINEN_LAYERS = {
    "dense": lambda dot: linen.Dense(24, dtype=BF16, dot_general=dot),
    "general": lambda dot: linen.DenseGeneral((3, 8), (-2, -1), dtype=BF16, dot_general=dot),
    "attention": lambda dot: linen.MultiHeadAttention(
        2, dtype=BF16, qkv_dot_general=dot, out_dot_general=dot
    ),
}


def assert_same_step(ours, theirs, parameters):
    def step(apply):
        def loss(parameters):
            return (apply(parameters).astype(F32) ** 2).mean()

        return jax.jit(lambda p: (apply(p), jax.flatten_util.ravel_pytree(jax.grad(loss)(p))[0]))

    for actual, expected in zip(step(ours)(parameters), step(theirs)(parameters), strict=True):
        assert_close(actual, to_float64(expected), 1e-2)
    assert "gemm" in custom_calls(cuda_text(ours, parameters))


@pytest.mark.parametrize("name", NNX_LAYERS)
def test_nnx(rng, name):
    x = normal(rng, (2, 8, 32))
    (ours, state), (theirs, _) = (
        nnx.split(NNX_LAYERS[name](dot, dtype=BF16, rngs=nnx.Rngs(0)))
        for dot in (jaxgemm.dot_general, None)
    )
    assert_same_step(lambda s: nnx.merge(ours, s)(x), lambda s: nnx.merge(theirs, s)(x), state)


@pytest.mark.parametrize("name", LINEN_LAYERS)
def test_linen(rng, name):
    x = normal(rng, (2, 8, 32))
    ours, theirs = LINEN_LAYERS[name](jaxgemm.dot_general), LINEN_LAYERS[name](None)
    variables = ours.init(jax.random.key(0), x)
    assert_same_step(lambda v: ours.apply(v, x), lambda v: theirs.apply(v, x), variables)


@pytest.mark.parametrize(
    "cause, message",
    [
        (ModuleNotFoundError("No module named 'flax'", name="flax"), "needs Flax"),
        (ImportError("cannot import name '_registry'"), f"does not load on jax {jax.__version__}"),
    ],
)
def test_a_flax_that_does_not_load_gives_the_fix(cause, message, monkeypatch):
    def failing_import(name, *arguments, real_import=builtins.__import__, **options):
        if name.partition(".")[0] == "flax":
            raise cause
        return real_import(name, *arguments, **options)

    monkeypatch.delitem(sys.modules, "jaxgemm.flax", raising=False)
    monkeypatch.setattr(builtins, "__import__", failing_import)
    with pytest.raises(type(cause), match=f"{message}.*pip install") as raised:
        importlib.import_module("jaxgemm.flax")
    assert raised.value.__cause__ is cause
