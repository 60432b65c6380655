"""Compares a function with its accelerated form."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from jaxgemm._transform.arguments import is_quantized
from jaxgemm._transform.packing import Packed
from tests.jaxprs import primitives
from tests.reference import F32, assert_close, normal, to_float64


def every(path, weight):
    """The tests' weights are so small that the defaults would spare them as thin."""
    return True


def quantized(function, *args, **options):
    return jaxgemm.quantize_weights(function, *args, where=every, **options)


def weights(rng, dtype=F32, **shapes):
    return {name: normal(rng, shape, dtype) * 0.2 for name, shape in shapes.items()}


def decoded(params, like):
    def dense(q, leaf):
        if isinstance(q, Packed):
            return q.packing.unpack(q.weight, leaf.dtype)
        return jaxgemm.dequantize(q, leaf.dtype) if is_quantized(q) else q

    return jax.tree.map(dense, params, like, is_leaf=is_quantized)


def count(name, function, *args):
    return primitives(jax.make_jaxpr(function)(*args).jaxpr).count(name)


def outcomes(function, *args):
    """What `explain` says of each of JAX's products."""
    return re.findall(
        r"\] at .*?: ((?:converted|fused|left).*)", str(jaxgemm.explain(function, *args))
    )


def with_gradients(function, argnums):
    def loss(*args):
        out = jax.tree.leaves(function(*args))
        return sum(jnp.sin(x.astype(F32) + 1).sum() for x in out), out

    return jax.jit(jax.grad(loss, argnums, has_aux=True))


def assert_alike(actual, expected, bound):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        if jnp.issubdtype(ours.dtype, jnp.floating):
            assert_close(ours, to_float64(theirs), bound)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check(function, params, x, *, bound=3e-3, left=0, differentiates=True):
    """With dense and with quantized weights, which nothing may decode whole. Returns the latter."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fast = jaxgemm.accelerate(function, where=lambda *_: "dense")
        assert count("dot_general", fast, params, x) == left
        small = quantized(function, params, x, format="mxfp8")
        cases = (params, params, (0, 1)), (small, decoded(small, params), 1)
        for ours, theirs, argnums in cases:
            run = (lambda f: with_gradients(f, argnums)) if differentiates else jax.jit  # noqa: B023
            assert_alike(run(fast)(ours, x), run(function)(theirs, x), bound)
    return small
