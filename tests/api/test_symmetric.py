"""Symmetric products: where they are found, what a promise gives, and their derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm
from jaxgemm._cuda.device import H100
from tests import gpus
from tests.jaxprs import equations
from tests.reference import (
    BF16,
    EXACT,
    F16,
    F32,
    TF32,
    assert_close,
    cuda_text,
    normal,
    operand,
    same_bits,
    to_float64,
)

promised = functools.partial(jaxgemm.gemm, symmetric=True)


def mirrored(x):
    return np.tril(x) + np.tril(x, -1).swapaxes(-1, -2)


def products(function, *args):
    """The symmetry of each of jaxgemm's products."""
    found = equations(jax.make_jaxpr(function)(*args).jaxpr)
    return [x.params.get("symmetry") for x in found if x.primitive.name == "jaxgemm_product"]


def on_cpu(function, *args):
    """There XLA does not autotune, and multiplies in full float32."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*jax.device_get(args))


def accelerated(function):
    return jaxgemm.accelerate(function, weights=())


# Each has the same product in `jnp`, for an `x` of three axes.
GRAMS = {
    "matmul": (lambda x: jaxgemm.matmul(x, x.mT), lambda x: x @ x.mT),
    "columns": (lambda x: jaxgemm.matmul(x.swapaxes(1, 2), x), lambda x: x.mT @ x),
    "gemm": (lambda x: jaxgemm.gemm(x, x, alpha=0.5, transpose_a=True), lambda x: x.mT @ x / 2),
    "einsum": (lambda x: jaxgemm.einsum("bik,bjk->bji", x, x), lambda x: x @ x.mT),
    "tokens": (
        lambda x: jaxgemm.einsum("bti,btj->ij", x, x),
        lambda x: jnp.einsum("bti,btj->ij", x, x),
    ),
    "dot_general": (
        lambda x: jaxgemm.dot_general(x, x, (((2,), (2,)), ((0,), (0,)))),
        lambda x: x @ x.mT,
    ),
    "batch of one": (lambda x: jaxgemm.matmul(y := x[:1], y.mT), lambda x: x[:1] @ x[:1].mT),
    "vmap": (jax.vmap(lambda x: jaxgemm.matmul(x, x.T)), lambda x: x @ x.mT),
    "vmap inside": (
        jax.vmap(lambda x: jaxgemm.matmul(x.T, x), 1),
        lambda x: jnp.einsum("kbi,kbj->bij", x, x),
    ),
}


@pytest.mark.parametrize("name", GRAMS)
def test_a_gram_matrix_is_found_and_its_gradient_is_one_product(backend, rng, name):
    ours, theirs = GRAMS[name]
    x = normal(rng, (3, 40, 24), F32)
    weights = normal(rng, jax.eval_shape(theirs, x).shape, F32)
    (symmetry,) = products(ours, x)
    assert symmetry.is_gram
    gradient = jax.grad(lambda x: jnp.vdot(ours(x), weights))
    assert products(gradient, x) == [symmetry, None]
    expected, expected_gradient = on_cpu(
        lambda x, weights: (theirs(x), *jax.vjp(theirs, x)[1](weights)), x, weights
    )
    out = jax.jit(ours)(x)
    same_bits(out, out.mT)
    assert_close(out, to_float64(expected), TF32)
    assert_close(jax.jit(gradient)(x), to_float64(expected_gradient), TF32)


@pytest.mark.parametrize(
    "spec", ["abk,cdk->abcd", "abk,cdk->acbd", "abk,cdk->cbad", "bik,bjk->ibj"]
)
def test_the_mirrored_axes_may_be_several_and_anywhere(backend, rng, spec):
    x = normal(rng, (3, 10, 16))
    function = functools.partial(jaxgemm.einsum, spec, preferred_element_type=F32)
    assert all(products(lambda x: function(x, x), x))
    assert_close(function(x, x), np.einsum(spec, *[to_float64(x)] * 2))


@pytest.mark.hopper
def test_two_vmaps_make_a_gram_matrix_too():
    def gram(x):
        return jax.vmap(jax.vmap(jaxgemm.matmul, (None, 0)), (0, None))(x, x)

    assert "mirroring" in cuda_text(gram, jax.ShapeDtypeStruct((8192, 4096), BF16))


LOOKALIKES = {
    "square": lambda f, x: f(x, x),
    "both transposed": lambda f, x: f(x.T, x.T),
    "shifted": lambda f, x: f(x, (x + 1).T),
    "held": lambda f, x: f(x, lax.stop_gradient(x).T),
    "another derivative": lambda f, x: f(x, (2 * x - lax.stop_gradient(x)).T),
    "rounded": lambda f, x: f(x, lax.reduce_precision(x, 8, 3).T),
    "bias": lambda f, x: f(x, x.T) + x[0],
    "residual": lambda f, x: f(x, x.T) + x,
    "conjugate": lambda f, x: f(z := lax.complex(x, x * x), z.conj().T).imag,
    "complex": lambda f, x: f(z := lax.complex(x, x * x), z.T).imag,
    "two mapped axes": lambda f, x: jax.vmap(lambda a, b: f(a, b.T), (0, 1))(
        y := x.reshape(4, 4, 16), y
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
@pytest.mark.filterwarnings("ignore:accelerate found no product")
def test_what_only_looks_symmetric_is_left_whole(rng, name):
    x, function = normal(rng, (16, 16), F32), LOOKALIKES[name]

    def with_gradient(f, x):
        return f(x), jax.grad(lambda x: jnp.sin(f(x) / 16).sum())(x)

    theirs = functools.partial(function, jnp.matmul)
    expected = on_cpu(functools.partial(with_gradient, theirs), x)
    for ours in (functools.partial(function, jaxgemm.matmul), accelerated(theirs)):
        actual = on_cpu(functools.partial(with_gradient, ours), x)
        for array, wanted in zip(actual, expected, strict=True):
            assert_close(array, to_float64(wanted))


@pytest.mark.parametrize("term", ["c", "bias", "alpha"])
def test_a_term_is_mirrored_only_by_promise(backend, rng, term):
    x, values = normal(rng, (40, 24)), normal(rng, (40,), F32)
    gram = to_float64(x) @ to_float64(x).T
    expected = gram * to_float64(values) if term == "alpha" else gram + to_float64(values)
    assert_close(jax.jit(lambda x: jaxgemm.gemm(x, x.T, **{term: values}))(x), expected)
    assert_close(jax.jit(lambda x: promised(x, x.T, **{term: values}))(x), mirrored(expected))


@pytest.mark.parametrize(
    ("kind", "precision", "bound"),
    [
        (BF16, None, EXACT),
        (F16, None, EXACT),
        (F32, None, TF32),
        (F32, "highest", 1e-6),
        (np.float64, None, 1e-13),
        ("mxfp8", None, 1e-3),
    ],
)
@pytest.mark.parametrize("shape", [(5, 7, 3), (2, 200, 64)])
def test_a_promise_gives_the_lower_triangle_mirrored(backend, rng, kind, precision, bound, shape):
    with jax.enable_x64(kind == np.float64):
        a, b = operand(rng, shape, kind), operand(rng, shape, kind)
        c = normal(rng, (*shape[:-1], shape[-2]), F32)
        out = promised(a, b, c, alpha=0.5, beta=-2.0, transpose_b=True, precision=precision)
        same_bits(out, out.mT)
    whole = 0.5 * to_float64(a) @ to_float64(b).swapaxes(-1, -2) - 2 * to_float64(c)
    assert_close(out, mirrored(whole), bound)


@pytest.mark.parametrize("dtype", [np.int32, np.complex64])
def test_a_promise_holds_for_any_dtype(backend, rng, dtype):
    a, b, c = (rng.integers(-9, 9, (6, 6)).astype(dtype) for _ in range(3))
    np.testing.assert_array_equal(promised(a, b, c), mirrored(a @ b + c))


@pytest.mark.parametrize("is_gram", [False, True])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_promise_has_the_derivatives_of_what_it_computes(rng, is_gram, activation):
    def ours(a, b, c, alpha):
        b = a if is_gram else b
        return promised(a, b, c, alpha=alpha, transpose_b=True, activation=activation)

    def theirs(a, b, c, alpha):
        out = alpha * a @ (a if is_gram else b).T + c
        out = jax.nn.silu(out) if activation else out
        return jnp.tril(out) + jnp.tril(out, -1).T

    def results(f, *args):
        out, pullback = jax.vjp(f, *args)
        over_c = jax.vmap(f, (None, None, 0, None))(*args[:2], jnp.stack([args[2], out]), args[3])
        linear = jax.jvp(lambda a: f(a, *args[1:]), args[:1], args[1:2])
        return out, over_c, *linear, *pullback(args[1])

    args = *(normal(rng, (12, 12), F32) for _ in range(3)), jnp.float32(0.3)
    found = (on_cpu(functools.partial(results, f), *args) for f in (ours, theirs))
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, to_float64(expected))


def test_a_promise_can_be_transposed(backend, rng):
    a, b, cotangent = (normal(rng, (8, 8), F32) for _ in range(3))
    function = functools.partial(promised, b=b, precision="highest")
    (actual,) = jax.linear_transpose(function, a)(cotangent)
    folded = np.tril(to_float64(cotangent)) + np.triu(to_float64(cotangent), 1).T
    assert_close(actual, folded @ to_float64(b).T)


@pytest.mark.parametrize(("a", "b"), [((4, 8), (8, 6)), ((8,), (8,)), ((4, 4, 8), (8,))])
def test_a_promise_needs_square_matrices(a, b):
    with pytest.raises(ValueError, match="symmetric=True") as error:
        promised(jnp.ones(a), jnp.ones(b))
    assert f"{a} and {b}" in str(error.value)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x.T,
        lambda x: (y := x[None]) @ y.mT,
        lambda x: x.T.astype(F16) @ x.astype(F16),
        lambda x: jnp.einsum("ik,jk->ij", x, x, preferred_element_type=F32),
        lambda x: jax.vmap(lambda x: x.T @ x)(x.reshape(2, -1, 4096)),
    ],
)
@pytest.mark.parametrize("weights", [0, ()])
@pytest.mark.hopper
def test_accelerate_finds_a_gram_matrix_of_a_weight_or_of_data(function, weights):
    x, fast = (
        jax.ShapeDtypeStruct((8192, 4096), BF16),
        jaxgemm.accelerate(function, weights=weights),
    )
    assert "mirroring" in cuda_text(fast, x)
    assert len(products(jax.grad(lambda x: fast(x).sum()), x)) == 2


@pytest.mark.parametrize("shape", [(4096, 14336), (14336, 4096), (1, 4096, 14336)])
def test_accelerate_prices_an_oblong_gram_matrix_at_its_own_size(monkeypatch, shape):
    gpus.pretend(monkeypatch, H100)
    fast = jaxgemm.accelerate(lambda x: x @ x.mT)
    assert "mirroring" in cuda_text(fast, jax.ShapeDtypeStruct(shape, BF16))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_accelerate_leaves_a_small_gram_matrix_to_xla(dtype):
    text = cuda_text(accelerated(lambda x: x @ x.T), jax.ShapeDtypeStruct((256, 64), dtype))
    assert "jaxgemm_gemm" not in text and "select" not in text


def test_a_complex_gram_matrix_pays_for_no_mirroring():
    z = jax.ShapeDtypeStruct((4096, 512), np.complex64)
    for function in (lambda z: jaxgemm.matmul(z, z.T), accelerated(lambda z: z @ z.T)):
        assert "select" not in cuda_text(function, z)


def test_accelerate_keeps_a_promise(backend, rng):
    w, x = normal(rng, (64, 64)), normal(rng, (64, 64))
    out = jaxgemm.accelerate(promised)(w, x)
    assert_close(out, mirrored(to_float64(w) @ to_float64(x)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "precision", "bound"),
    [(BF16, None, EXACT), (F32, None, TF32), (F32, "highest", 1e-6), (np.float64, None, 1e-13)],
)
@pytest.mark.parametrize("shape", [(1800, 512), (136, 40000)])
def test_large_gram_matrices_with_a_falling_spectrum(rng, dtype, precision, bound, shape):
    values = rng.standard_normal(shape) * np.logspace(0, -6, shape[1])
    with jax.enable_x64(dtype == np.float64):
        x = jnp.asarray(values.astype(dtype))
        out = np.asarray(jax.jit(lambda x: jaxgemm.matmul(x, x.T, precision=precision))(x))
    same_bits(out, out.T)
    assert_close(out, to_float64(x) @ to_float64(x).T, bound)
