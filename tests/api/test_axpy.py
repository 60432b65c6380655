"""`axpy`: its values and transformations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.meshes import make_mesh
from tests.reference import BF16, F16, F32, assert_close, normal, same_bits, to_float64


@pytest.mark.parametrize("dtype", [BF16, F16, F32, np.float64])
@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (3, 1031)])
def test_values(backend, rng, dtype, shape):
    with jax.enable_x64(dtype == np.float64):
        x, y = normal(rng, shape, dtype), normal(rng, shape, dtype)
        out = jaxgemm.axpy(0.3, x, y)
    assert out.dtype == dtype
    assert_close(out, 0.3 * to_float64(x) + to_float64(y), 1e-15 if dtype == np.float64 else 1e-6)


def test_rounds_once(backend):
    out = jaxgemm.axpy(np.float32(257), jnp.ones(8, BF16), jnp.full(8, -256, BF16))
    same_bits(out, np.ones(8, BF16))


def test_only_a_donated_y_is_overwritten(backend):
    x, y = jnp.ones(1024), jnp.full(1024, 3.0)
    np.testing.assert_array_equal(jaxgemm.axpy(2, x, y), 5)
    np.testing.assert_array_equal(y, 3)
    x, y = x + 0, y + 0  # NumPy's view of the old buffer would keep it from being donated.
    address = y.unsafe_buffer_pointer()
    out = jax.jit(jaxgemm.axpy, donate_argnums=2)(2, x, y)
    assert out.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(out, 5)


@pytest.mark.parametrize("in_axes", list(itertools.product([None, 0], [None, 1], [None, 0]))[1:])
def test_vmap(backend, rng, in_axes):
    stacked = normal(rng, (3,), F32), normal(rng, (5, 3)), normal(rng, (3, 5))
    shared = 0.5, normal(rng, (5,)), normal(rng, (5,))
    arguments = [shared[i] if axis is None else stacked[i] for i, axis in enumerate(in_axes)]
    alpha, x, y = map(to_float64, arguments)
    assert_close(
        jax.vmap(jaxgemm.axpy, in_axes)(*arguments), alpha[..., None] * x.T + y + np.zeros((3, 5))
    )


def test_nested_vmap(backend, rng):
    alpha, x, y = normal(rng, (3,), F32), normal(rng, (2, 3, 5)), normal(rng, (2, 5))
    out = jax.vmap(jax.vmap(jaxgemm.axpy, (0, 0, None)), (None, 0, 0))(alpha, x, y)
    assert_close(out, to_float64(alpha)[:, None] * to_float64(x) + to_float64(y)[:, None])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_derivatives_on_meshes(backend, rng, axis_type):
    axpy = jaxgemm.axpy
    if axis_type == AxisType.Manual:
        axpy = jax.shard_map(axpy, in_specs=(P(), P("x"), P("x")), out_specs=P("x"))
    with jax.set_mesh(make_mesh(AxisType.Auto if axis_type == AxisType.Manual else axis_type)):
        x, y, v = (jax.device_put(normal(rng, (8, 5)), P("x")) for _ in range(3))
        out, pullback = jax.vjp(jax.jit(axpy), 0.3, x, y)
        dalpha, dx, dy = pullback(v)
    x, y, v = map(to_float64, (x, y, v))
    assert_close(out, 0.3 * x + y)
    assert_close(dalpha, np.sum(x * v))
    assert_close(dx, 0.3 * v)
    assert_close(dy, v)


def test_linear_transpose(backend, rng):
    x, v = normal(rng, (6,), F32), normal(rng, (6,), F32)
    dx, dy = jax.linear_transpose(lambda x, y: jaxgemm.axpy(3, x, y), x, x)(v)
    assert_close(dx, 3 * to_float64(v))
    assert_close(dy, to_float64(v))
    dalpha, _ = jax.linear_transpose(lambda alpha, y: jaxgemm.axpy(alpha, x, y), 1.0, x)(v)
    assert_close(dalpha, to_float64(x) @ to_float64(v))


def test_bad_arguments():
    x = jnp.ones(4)
    with pytest.raises(ValueError, match=r"\(4,\) and \(2,\)"):
        jaxgemm.axpy(1, x, x[:2])
    with pytest.raises(TypeError, match="float32 and bfloat16"):
        jaxgemm.axpy(1, x, x.astype(BF16))
    with pytest.raises(TypeError, match="int32 and int32"):
        jaxgemm.axpy(1, x.astype(int), x.astype(int))
    for alpha in (x, 1j):
        with pytest.raises(TypeError, match="real scalar"):
            jaxgemm.axpy(alpha, x, x)
