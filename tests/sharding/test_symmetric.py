"""Symmetric products and `orthogonalize` on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.api.test_orthogonalize import iteration
from tests.api.test_symmetric import mirrored
from tests.meshes import cpu_mesh, on_host, run, typed_modes
from tests.reference import F32, assert_close, normal, same_bits, to_float64

SPLITS = [P("x"), P(None, "x"), P("y", None, "x")]


def placed(rng, mode, spec, shape=(4, 16, 40)):
    mesh = cpu_mesh(mode)
    return mesh, jax.device_put(on_host(normal(rng, shape, F32)), NamedSharding(mesh, spec))


@typed_modes
@pytest.mark.parametrize("spec", [P(("x", "y")), *SPLITS[1:]])
def test_orthogonalize_communicates_only_if_a_matrix_is_split(rng, mode, spec):
    mesh, x = placed(rng, mode, spec)
    with jax.set_mesh(mesh):
        out, collectives = run(jaxgemm.orthogonalize, x)
    assert_close(out, iteration(x), 1e-2)
    if len(spec) == 1:
        assert not collectives and out.sharding.is_equivalent_to(x.sharding, 3)


@typed_modes
@pytest.mark.parametrize("spec", SPLITS)
def test_a_promise_holds_whatever_is_split(rng, mode, spec):
    (mesh, a), (_, b) = (placed(rng, mode, spec) for _ in range(2))
    with jax.set_mesh(mesh):
        out = jax.jit(lambda a, b: jaxgemm.gemm(a, b.mT, symmetric=True))(a, b)
    same_bits(out, np.asarray(out).swapaxes(1, 2))
    assert_close(out, mirrored(to_float64(a) @ to_float64(b).swapaxes(1, 2)))


@typed_modes
@pytest.mark.parametrize("spec", SPLITS)
def test_a_gram_matrix_and_its_gradient(rng, mode, spec):
    (mesh, x), weights = placed(rng, mode, spec), on_host(normal(rng, (4, 16, 16), F32))

    def loss(x):
        return jnp.sum((out := jaxgemm.gemm(x, x.mT)) * weights), out

    with jax.set_mesh(mesh):
        gradient, out = jax.jit(jax.grad(loss, has_aux=True))(x)
    assert_close(out, to_float64(x) @ to_float64(x).swapaxes(1, 2))
    assert_close(gradient, (weights + weights.swapaxes(1, 2)) @ to_float64(x))
