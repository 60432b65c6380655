"""`accelerate` on scientific code, whose products have no weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm
from jaxgemm._cuda.device import H100
from jaxgemm._transform.sizes import Size
from tests.gpus import L40S, pretend
from tests.reference import BF16, F32, assert_close, cuda_text, custom_calls, normal
from tests.transform.helpers import count, outcomes

C64 = np.dtype(np.complex64)
highest = functools.partial(jnp.matmul, precision="highest")


def accelerated(function, **options):
    return jaxgemm.accelerate(function, weights=(), **options)


def types(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


@pytest.fixture
def all_gain(monkeypatch):
    monkeypatch.setattr(Size, "saving", lambda *_: 1e9)


def draw(rng, dtype, *shape):
    x = normal(rng, shape, F32) / 4
    return x + 1j * normal(rng, shape, F32) / 4 if dtype == C64 else x


def in_scan(a, x):
    return lax.scan(lambda x, _: (a @ x, x.sum()), x, length=3)[0]


def in_while_loop(a, x):
    return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, a.conj().T @ s[1]), (0, x))[1]


def in_cond(a, x):
    return lax.cond(x.real.sum() > 0, jnp.matmul, lambda a, x: a.T @ x, a, x)


def in_checkpoint(a, x):
    return jax.checkpoint(lambda a: jnp.sin(a @ a) @ x)(a)


def in_vmap(a, x):
    return jax.vmap(jnp.matmul, (None, 1), 1)(a, x)


def in_gradient(a, x):
    return jax.grad(lambda x: jnp.square(jnp.abs(a @ x)).sum())(x)


def in_solver(a, x):
    def times(x):
        return a.conj().T @ (a @ x) + 8 * x

    return jax.scipy.sparse.linalg.cg(times, x, maxiter=4)[0]


def real_factor(a, x):
    return a.real @ x


PROGRAMS = in_scan, in_while_loop, in_cond, in_checkpoint, in_vmap, in_gradient, in_solver


@pytest.mark.parametrize(
    ("program", "dtype"), [*((x, C64) for x in (*PROGRAMS, real_factor)), (in_solver, F32)]
)
@pytest.mark.filterwarnings("error")
def test_results_and_derivatives_are_jaxs(all_gain, rng, program, dtype):
    a, x = draw(rng, dtype, 16, 16), draw(rng, dtype, 16, 8)

    def with_derivative(function):
        if program is in_while_loop:
            return jax.jvp(function, (a, x), (a, x))
        out, pullback = jax.vjp(function, a, x)
        return out, *pullback(x)

    with jax.default_matmul_precision("highest"):
        fast = accelerated(program)
        assert set(outcomes(fast, a, x)) == {"converted"}
        assert count("jaxgemm_product", fast, a, x) > 0
        ours, theirs = (jax.jit(with_derivative, static_argnums=0)(f) for f in (fast, program))
    for actual, expected in zip(ours, theirs, strict=True):
        assert jax.typeof(actual) == jax.typeof(expected)
        assert np.linalg.norm(actual - expected) <= 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(("dtype", "weights"), [(F32, ()), (F32, 0), (C64, 1)])
def test_a_ragged_dot_moves_whatever_its_operands_are(rng, dtype, weights):
    def ours(x, w):
        return lax.ragged_dot(x, w, np.array([5, 11]), "highest")

    def theirs(x, w):
        return jnp.concatenate([highest(x[:5], w[0]), highest(x[5:], w[1])])

    def with_gradients(function):
        out, pullback = jax.vjp(function, x, w)
        return out, *pullback(x)

    x, w = draw(rng, dtype, 16, 8), draw(rng, dtype, 2, 8, 8)
    fast = jaxgemm.accelerate(ours, weights=weights)
    assert outcomes(fast, x, w) == ["converted"]
    found = (jax.jit(with_gradients, static_argnums=0)(f) for f in (fast, theirs))
    for actual, expected in zip(*found, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_no_recipe_reaches_them(all_gain, rng):
    w, x = normal(rng, (128, 128), F32), normal(rng, (128, 128), F32)
    fast = jaxgemm.accelerate(lambda w, x: (highest(x, x), highest(w, w)), "fp8_block")
    assert outcomes(fast, w, x) == ["converted"] * 2
    for actual, y in zip(fast(w, x), (x, w), strict=True):
        assert_close(actual, np.float64(y) @ np.float64(y), 1e-5)


def test_where_keeps_a_product_of_two_weights(all_gain):
    fast = jaxgemm.accelerate(lambda w, x: (highest(w, w), highest(x, x)), where=lambda *_: False)
    expected = ["left, since `where` does not pick the weight", "converted"]
    assert outcomes(fast, *types(F32, (64, 64), (64, 64))) == expected


def test_other_types_stay(all_gain):
    for dtype in BF16, np.int32:
        (outcome,) = outcomes(accelerated(highest), *types(dtype, (64, 64), (64, 64)))
        assert outcome.startswith("left")


def attention(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def shifted(a, b):
    return jnp.matmul(a, b) + 1


def reshaped(a, b):
    return (a.reshape(-1, 1024) @ b.reshape(1024, -1)).ravel()


SQUARES, AS_QUICK = [(4096, 4096)] * 2, "left, since XLA is as quick at this size"


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("program", "precision", "arrays", "expected"),
    [
        (shifted, "highest", types(F32, *SQUARES), "converted"),
        (shifted, "highest", types(C64, (1024, 1024), (1024, 1024)), "converted"),
        (jnp.matmul, "default", types(F32, (8192, 8192), (8192, 8192)), "converted"),
        (
            shifted,
            "default",
            types(F32, (16384, 1024), (1024, 16384)),
            "left, since XLA gains more",
        ),
        (reshaped, "default", types(F32, (2**24,), (2**24,)), "converted"),
        (jnp.matmul, "highest", types(F32, (256, 256), (256, 256)), AS_QUICK),
        (jnp.matmul, "highest", types(C64, (16384, 16384), (16384,)), AS_QUICK),
        (attention, "default", types(F32, *[(4, 2048, 8, 128)] * 3), AS_QUICK),
        (jnp.matmul, "BF16_BF16_F32_X6", types(F32, *SQUARES), "left, since its precision names"),
    ],
)
@pytest.mark.filterwarnings("ignore:accelerate found no product")
def test_the_price_decides(program, precision, arrays, expected):
    with jax.default_matmul_precision(precision):
        fast = accelerated(program)
        assert all(outcome.startswith(expected) for outcome in outcomes(fast, *arrays))
        calls = custom_calls(cuda_text(fast, *arrays))
    assert calls == ["split_gemm"] * (expected == "converted")


@pytest.mark.hopper
def test_an_outer_vmap_makes_a_matrix_of_vectors():
    fast = jax.vmap(accelerated(highest), (None, 0))
    assert custom_calls(cuda_text(fast, *types(C64, *SQUARES))) == ["split_gemm"]


@pytest.mark.hopper
@pytest.mark.sized
def test_a_weights_product_moves_at_a_size_where_only_full_precision_gains(monkeypatch):
    pretend(monkeypatch, H100)
    arrays = types(F32, (1280, 1280), (1280, 1280))
    assert custom_calls(cuda_text(jaxgemm.accelerate(highest), *arrays)) == ["split_gemm"]
    assert count("dot_general", jaxgemm.accelerate(jnp.matmul), *arrays) == 1


@pytest.mark.sized
def test_a_gpu_without_prices_keeps_jaxs_equations(monkeypatch):
    pretend(monkeypatch, L40S)
    arrays = types(F32, *SQUARES)
    for fast in (accelerated(highest), jaxgemm.accelerate(highest)):
        assert count("dot_general", fast, *arrays) == 1
        assert "quicker in float32 on an NVIDIA L40S" in outcomes(fast, *arrays)[0]
