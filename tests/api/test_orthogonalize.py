"""Muon's step, against the same iteration in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests.reference import BF16, F16, F32, normal, relative_error, same_bits, to_float64

MUON = [(3.4445, -4.775, 2.0315)] * 5
# Each step has its own polynomial, and the first ones are steep.
STEEP = [
    (8.1, -22.5, 15.9),
    (4.0, -2.8, 0.5),
    (3.9, -2.8, 0.5),
    (3.3, -2.4, 0.46),
    (2.3, -1.7, 0.42),
]


def iteration(x, triples=MUON, eps=1e-8, dtype=np.float64):
    """Every array is rounded to `dtype`."""

    def rounded(x):
        return x.astype(dtype).astype(np.float64)

    x = to_float64(x)
    if x.shape[-2] > x.shape[-1]:
        return iteration(x.swapaxes(-1, -2), triples, eps, dtype).swapaxes(-1, -2)
    x = rounded(x / (np.linalg.norm(x, axis=(-2, -1), keepdims=True) + eps))
    for a, b, c in triples:
        gram = rounded(x @ x.swapaxes(-1, -2))
        x = rounded(a * x + rounded(b * gram + c * gram @ gram) @ x)
    return x


def with_spectrum(rng, shape, values):
    left, right = (np.linalg.qr(rng.standard_normal((n, len(values))))[0] for n in shape)
    return (left * values) @ right.T


def spectra(rng, shape):
    """Flat, falling by up to 1e6, and of rank one with and without a floor."""
    count = min(shape)
    falling = [np.logspace(0, -power, count) for power in (0, 1, 3, 6)]
    spiked = [np.where(np.arange(count), floor, 1) for floor in (0, 1e-2)]
    return np.stack([with_spectrum(rng, shape, values) for values in falling + spiked])


def assert_as_close_as_bf16(out, x, triples=MUON):
    expected = iteration(x, triples)
    errors = (
        relative_error(y, expected, (-2, -1)) for y in (out, iteration(x, triples, dtype=BF16))
    )
    np.testing.assert_array_less(*errors)


@pytest.mark.parametrize("shape", [(48, 48), (32, 128), (90, 35), (1, 40)])
@pytest.mark.parametrize(("dtype", "triples"), [(BF16, MUON), (F32, STEEP)])
def test_it_is_closer_to_float64_than_bf16_is(backend, rng, shape, dtype, triples):
    x = spectra(rng, shape).astype(dtype)
    out = jaxgemm.orthogonalize(x, coefficients=triples)
    assert out.dtype == dtype
    if min(shape) > 1:
        assert_as_close_as_bf16(out, x, triples)
    else:  # One singular value is too few to compare two roundings by.
        assert relative_error(out, iteration(x, triples)) < 2e-2


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(384, 384), (768, 256)])
def test_large_matrices_are_too(rng, shape):
    x = spectra(rng, shape).astype(F32)
    out = jaxgemm.orthogonalize(np.tile(x, (32, 1, 1)))
    assert_as_close_as_bf16(out[-len(x) :], x)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((32, 32), F32), ((16, 64), BF16), ((64, 16), F16), ((16, 64), np.float64)]
)
def test_any_magnitude_will_do(backend, rng, shape, dtype):
    limits = jnp.finfo(dtype)
    tiny, huge = float(limits.tiny), float(limits.max)
    sizes = np.array([huge, huge**0.6, 1, max(1e-9, tiny), tiny**0.6, tiny * 1e3])[:, None, None]
    x = (rng.uniform(-1, 1, shape) * sizes).astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        for eps in (1e-8, 0.0):
            out = jaxgemm.orthogonalize(np.concatenate([x, 0 * x[:1]]), eps=eps)
            assert out.dtype == dtype
            out = to_float64(out)
            assert not out[-1].any()
            for actual, given, size in zip(out, to_float64(x), sizes.ravel(), strict=False):
                expected = iteration(given / size, eps=eps / size)
                top = np.abs(expected).max()
                assert relative_error(actual / top, expected / top) < 1.5e-2


@pytest.mark.parametrize("steps", [0, 1, 2, 14])
def test_any_number_of_steps_will_do(rng, steps):
    """The second matrix is so far below `eps` that it grows by `a` at every step."""
    x = to_float64(normal(rng, (16, 48))) * np.array([1, 1e-20])[:, None, None]
    out = jaxgemm.orthogonalize(x.astype(F32), steps=steps, coefficients=(2.5, -2.5, 1.0))
    expected = iteration(x, [(2.5, -2.5, 1.0)] * steps)
    assert relative_error(out, expected, (1, 2)).max() < 1e-2


def test_vmap_is_a_batch_and_nan_stays_in_its_matrix(backend, rng):
    x = normal(rng, (24, 3, 64), F32).at[5, 1, 7].set(np.nan)
    out = jax.vmap(jaxgemm.orthogonalize, 1)(x)
    assert np.isnan(out[1]).all()
    assert relative_error(out[::2], iteration(x.swapaxes(0, 1)[::2])) < 1e-2


def test_its_gradient_is_the_iterations(rng):
    x, direction, weights = (to_float64(normal(rng, (8, 24))) for _ in range(3))
    ends = (np.vdot(iteration(x + h * direction, MUON[:2]), weights) for h in (1e-6, -1e-6))
    gradient = jax.grad(lambda x: jnp.vdot(jaxgemm.orthogonalize(x, steps=2), weights))(x)
    assert np.vdot(gradient, direction) == pytest.approx((next(ends) - next(ends)) / 2e-6, rel=2e-2)


def test_derivatives_may_have_any_magnitude(rng):
    x, direction = (normal(rng, (8, 24), F32) for _ in range(2))
    function = functools.partial(jaxgemm.orthogonalize, steps=3)

    @jax.jit
    def derivatives(size):
        tangent = jax.jvp(function, (x,), (size * direction,))[1]
        return jnp.stack([tangent, *jax.vjp(function, x)[1](size * direction)]) / size

    for size in (1e-9, 1e9):
        assert relative_error(derivatives(size), to_float64(derivatives(1.0))) < 1e-2


@pytest.mark.filterwarnings("error")
def test_no_recipe_reaches_it():
    fast = jaxgemm.accelerate(jaxgemm.orthogonalize, "fp8_block")
    assert "f8_e4m3" not in str(jax.make_jaxpr(fast)(jax.ShapeDtypeStruct((128, 256), F32)))


def test_an_empty_array_stays_empty():
    same_bits(jaxgemm.orthogonalize(jnp.ones((2, 0, 4))), np.ones((2, 0, 4), F32))


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.ones(5), {}, ValueError, r"shape \(5,\)"),
        (1.0, {}, ValueError, r"shape \(\)"),
        (np.ones((2, 2), np.int32), {}, TypeError, "int32"),
        (np.ones((2, 2), np.complex64), {}, TypeError, "complex64"),
        (np.ones((2, 2)), {"steps": -1}, ValueError, "is -1"),
        (np.ones((2, 2)), {"steps": 2.5}, TypeError, "2.5"),
        (np.ones((2, 2)), {"coefficients": MUON[:4]}, ValueError, r"\(4, 3\).* is 5"),
        (np.ones((2, 2)), {"eps": -1.0}, ValueError, "-1.0"),
        (np.ones((2, 2)), {"eps": None}, ValueError, "`eps`.*None"),
        (np.ones((2, 2)), {"eps": np.ones(2)}, ValueError, "one number"),
        ({"w": np.ones((2, 2))}, {}, TypeError, "jax.tree.map"),
    ],
)
def test_bad_arguments_are_named(x, options, error, message):
    with pytest.raises(error, match=message):
        functools.partial(jaxgemm.orthogonalize, **options)(x)
