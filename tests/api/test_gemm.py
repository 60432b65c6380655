"""`gemm`: its values, types and transformations."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.meshes import make_mesh
from tests.reference import (
    BF16,
    F16,
    F32,
    ROUNDED_TO_BF16,
    assert_close,
    bound_for,
    cuda_text,
    custom_calls,
    normal,
    operand,
    to_float64,
)

ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: z * (z.real > 0),
    "gelu": lambda z: z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))),
    "silu": lambda z: z / (1 + np.exp(-z)),
}


def ours(a, b, c, alpha, beta, bias, **options):
    return jaxgemm.gemm(a, b, c, alpha=alpha, beta=beta, bias=bias, **options)


def reference(*arguments, activation=None):
    a, b, c, alpha, beta, bias = map(to_float64, arguments)
    return ACTIVATIONS[activation](alpha * (a @ b) + beta * c + bias)


def reference_gradients(arguments, cotangent, activation=None):
    a, b, c, alpha, beta, _ = map(to_float64, arguments)
    # A complex step differentiates to full precision.
    derivative = ACTIVATIONS[activation](reference(*arguments) + 1e-30j).imag * 1e30
    dz = to_float64(cotangent) * derivative
    full = (alpha * dz) @ b.mT, a.mT @ (alpha * dz), beta * dz, dz * (a @ b), dz * c, dz

    def summed_to(x, shape):
        x = x.sum(tuple(range(x.ndim - len(shape))))
        return x.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)

    return [summed_to(x, np.shape(like)) for x, like in zip(full, arguments, strict=True)]


def problem(rng, dtype=BF16, batch=()):
    a, b, c, bias = (normal(rng, s, dtype) for s in ((*batch, 24, 40), (40, 16), (24, 16), (16,)))
    return a, b, c, 0.25, -0.5, bias


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    "kinds", [(BF16, BF16), (F16, F16), (F32, F32), (BF16, "nvfp4"), ("fp8_1x128", "fp8_128x128")]
)
def test_values(backend, rng, kinds, activation):
    a, b = operand(rng, (2, 33, 160), kinds[0]), operand(rng, (160, 27), kinds[1], axis=-2)
    arguments = a, b, normal(rng, (33, 27), F32), 0.1, 2.0, normal(rng, (27,))
    out = ours(*arguments, activation=activation)
    assert out.dtype == F32
    assert_close(out, reference(*arguments, activation=activation), bound_for(*kinds))


@pytest.mark.parametrize("shape", [(), (16,), (24, 1), (3, 1, 1), (3, 24, 16)])
def test_every_term_broadcasts(backend, rng, shape):
    arguments = (*problem(rng, batch=(3,))[:2], *(normal(rng, shape, F32) for _ in range(4)))
    assert_close(ours(*arguments), reference(*arguments))


@pytest.mark.parametrize("kind", [BF16, "mxfp4"])
def test_transposes_and_vectors(backend, rng, kind):
    a, b, bias = normal(rng, (2, 64, 24)), operand(rng, (16, 64), kind), normal(rng, (16,))
    out = jaxgemm.gemm(a, b, transpose_a=True, transpose_b=True)
    assert_close(out, to_float64(a).mT @ to_float64(b).T)
    out = jaxgemm.gemm(a[0, :, 0], b, bias=bias, transpose_b=True)
    assert_close(out, to_float64(b) @ to_float64(a[0, :, 0]) + to_float64(bias))


def test_an_empty_sum_leaves_the_other_terms(backend, rng):
    a, b, *terms = problem(rng)
    arguments = a[:, :0], b[:0], *terms
    assert_close(ours(*arguments, activation="relu"), reference(*arguments, activation="relu"))
    z = reference(*arguments)
    exact = z / 2 * np.vectorize(math.erfc)(-z / 2**0.5)
    assert_close(ours(*arguments, activation="gelu_exact"), exact)


def test_result_types(rng):
    a, b, c, *_ = problem(rng, F16)
    assert jaxgemm.gemm(a, b, c, alpha=2, activation="gelu").dtype == F16
    assert jax.jit(lambda alpha: jaxgemm.gemm(a, b, alpha=alpha))(2.0).dtype == F16
    assert jaxgemm.gemm(a, b, beta=np.float32(2)).dtype == F16
    assert jaxgemm.gemm(a, b, alpha=np.float32(2)).dtype == F32
    assert jaxgemm.gemm(a, b, c.astype(F32), beta=0).dtype == F32
    assert jaxgemm.gemm(a, b, c.astype(F32), preferred_element_type=BF16).dtype == BF16


def test_rounds_once(backend):
    a, b = jnp.ones((8, 257), BF16), jnp.ones((257, 8), BF16)  # bf16 has no 257.
    np.testing.assert_array_equal(jaxgemm.gemm(a, b, bias=jnp.full(8, -256, BF16)), 1)


def test_float64_integers_and_complex_numbers(rng):
    with jax.enable_x64():
        arguments = (*(rng.standard_normal((8, 8)) for _ in range(3)), 0.1, 0.3, rng.random(8))
        assert_close(ours(*arguments), reference(*arguments), 1e-13)
    i = rng.integers(-9, 9, (4, 4), np.int32)
    np.testing.assert_array_equal(ours(i, i, i, 2, 3, 1), 2 * i @ i + 3 * i + 1, strict=True)
    np.testing.assert_array_equal(jaxgemm.gemm(i, i, alpha=0.5), i @ i / 2)
    np.testing.assert_array_equal(jaxgemm.gemm(i * 1j, i, i, alpha=1j), i - i @ i)


def test_a_beta_of_zero_ignores_c_but_has_a_gradient(backend, rng):
    a, b, c, *_ = problem(rng)
    spoilt = c.at[0].set(jnp.nan).at[1].set(jnp.inf)
    for beta in (0, jnp.zeros((), BF16)):
        assert_close(jaxgemm.gemm(a, b, spoilt, beta=beta), to_float64(a) @ to_float64(b))
    gradient = jax.grad(lambda beta: jaxgemm.gemm(a, b, spoilt, beta=beta).astype(F32).sum())(0.0)
    assert_close(gradient, to_float64(c)[2:].sum())


@pytest.mark.parametrize(
    ("activation", "wrt"),
    [(None, (2,)), ("silu", tuple(range(6))), *((name, (0, 1, 5)) for name in ACTIVATIONS)],
)
def test_gradients(backend, rng, activation, wrt):
    arguments, cotangent = problem(rng, F16, (2,)), abs(normal(rng, (2, 24, 16), F16))

    def loss(*arguments):
        out = ours(*arguments, activation=activation)
        return (out * cotangent).astype(F32).sum(), out

    gradient = jax.jit(jax.grad(loss, wrt, has_aux=True))
    gradients, out = gradient(*arguments)
    assert_close(out, reference(*arguments, activation=activation))
    expected = reference_gradients(arguments, cotangent, activation)
    for position, actual in zip(wrt, gradients, strict=True):
        assert_close(actual, expected[position], 1e-3)
    if backend != "emulated":
        assert len(custom_calls(cuda_text(gradient, *arguments))) == 1 + len({0, 1} & set(wrt))


@pytest.mark.parametrize("shape", [(3, 1, 1), (24, 1), (16,)])
def test_gradients_where_alpha_varies(backend, rng, shape):
    a, b, c, _, beta, bias = problem(rng, batch=(3,))
    arguments = a, b, c, normal(rng, shape, F32), beta, bias
    cotangent = normal(rng, (3, 24, 16)).astype(F32)
    gradients = jax.vjp(ours, *arguments)[1](cotangent)
    for actual, expected in zip(gradients, reference_gradients(arguments, cotangent), strict=True):
        assert_close(actual, expected, ROUNDED_TO_BF16)


def test_gradients_pass_frozen_weights(backend, rng):
    x, w, y = normal(rng, (8, 64)), operand(rng, (16, 64), "nvfp4"), normal(rng, (8, 16))
    layer = functools.partial(jaxgemm.gemm, b=w.mT, alpha=0.5)
    dx, dbias = jax.vjp(lambda x, bias: layer(x, bias=bias), x, y[0])[1](y)
    assert_close(dx, to_float64(y) @ to_float64(w) / 2)
    assert_close(dbias, to_float64(y).sum(0))
    assert_close(jax.linear_transpose(layer, x)(y)[0], to_float64(dx))


def test_second_derivatives(rng):
    a, b = normal(rng, (2, 3), F32), normal(rng, (3, 3), F32)

    def fused(a, alpha):
        options = {"activation": "silu", "precision": "highest"}
        return ours(a, b, a, alpha, alpha, a[0], **options).sum()

    def plain(a, alpha):
        return jax.nn.silu(alpha * (jnp.matmul(a, b, precision="highest") + a) + a[0]).sum()

    actual, expected = (jax.jit(jax.hessian(f, (0, 1)))(a, 0.5) for f in (fused, plain))
    jax.tree.map(lambda x, y: assert_close(x, to_float64(y)), actual, expected)


@pytest.mark.parametrize("mapped", [(0,), (1, 5), (3,), (2, 4), (0, 1, 2, 3, 4, 5)])
def test_vmap(backend, rng, mapped):
    shared = problem(rng)
    elements = [
        [normal(rng, np.shape(x)) if i in mapped else x for i, x in enumerate(shared)]
        for _ in range(3)
    ]
    stacked = [
        jnp.stack([m[i] for m in elements], -1) if i in mapped else x for i, x in enumerate(shared)
    ]
    in_axes = [-1 if i in mapped else None for i in range(6)]
    function = jax.vmap(functools.partial(ours, activation="gelu"), in_axes)
    assert_close(function(*stacked), np.stack([reference(*m, activation="gelu") for m in elements]))
    if backend != "emulated":
        assert len(custom_calls(cuda_text(function, *stacked))) == 1


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_meshes(backend, rng, axis_type):
    a, *rest = arguments = problem(rng, F16, (4,))
    cotangent = abs(normal(rng, (4, 24, 16), F16))
    layer = functools.partial(ours, activation="silu")
    if axis_type == AxisType.Manual:
        layer = jax.shard_map(layer, in_specs=(P("x"), *[P()] * 5), out_specs=P("x"))
    with jax.set_mesh(make_mesh(AxisType.Auto if axis_type == AxisType.Manual else axis_type)):
        a, cotangent = jax.device_put((a, cotangent), P("x"))
        out, pullback = jax.vjp(jax.jit(layer), a, *rest)
        gradients = pullback(cotangent)
    assert_close(out, reference(*arguments, activation="silu"))
    expected = reference_gradients(arguments, cotangent, "silu")
    for actual, wanted in zip(gradients, expected, strict=True):
        assert_close(actual, wanted, 2e-3)


def test_bad_arguments(rng):
    a, b, c, *_ = problem(rng)
    with pytest.raises(ValueError, match=r"'tanh'.*'relu'"):
        jaxgemm.gemm(a, b, activation="tanh")
    with pytest.raises(ValueError, match=r"`bias` has shape \(24,\).*\(24, 16\)"):
        jaxgemm.gemm(a, b, bias=c[:, 0])
    with pytest.raises(TypeError, match="`c` must be a dense array"):
        jaxgemm.gemm(a, b, jaxgemm.quantize(c, "mxfp8"))
    with pytest.raises(ValueError, match="Unknown kernel"):
        jaxgemm.gemm(a, b, c, kernel="fastest")
    with pytest.raises(NotImplementedError, match=r"jax\.vjp"):
        jax.linear_transpose(lambda a, c: jaxgemm.gemm(a, b, c, activation="relu"), a, c)(c)


LINEAR = {
    "a and c": lambda f, v, k: f(v, k["b"], v, beta=k["beta"]),
    "b and the bias": lambda f, v, k: f(k["a"], v, bias=v[0], alpha=k["beta"]),
    "alpha": lambda f, v, k: f(k["a"], k["b"], alpha=v[:1]),
    "alpha and beta": lambda f, v, k: f(k["a"], k["b"], k["a"], alpha=v[0, 0], beta=v[:, :1]),
}


@pytest.mark.parametrize("name", LINEAR)
def test_it_transposes_in_every_term_that_it_is_linear_in(rng, name):
    def plain(a, b, c=0, alpha=1, beta=1, bias=0):
        return alpha * jnp.matmul(a, b, precision="highest") + beta * c + bias

    v, dy, a, b = (normal(rng, (8, 8), F32) for _ in range(4))
    known = {"a": a, "b": b, "beta": jnp.float32(3)}
    ours = functools.partial(jaxgemm.gemm, precision="highest")
    (actual,) = jax.linear_transpose(lambda v: LINEAR[name](ours, v, known), v)(dy)
    (expected,) = jax.vjp(lambda v: LINEAR[name](plain, v, known), v)[1](dy)
    assert_close(actual, to_float64(expected), 1e-5)
