"""float32 on the f16 tensor cores, on inputs made to break it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda.emit import product
from jaxgemm._cuda.plan.problem import Choice
from tests.families import force
from tests.gpu_compiler import compiled_for_gpu, needs_plugin
from tests.reference import cuda_text, custom_calls, data_movement, same_bits

M, N, K = 200, 264, 1000
KERNELS = (
    "sm90_one_part_128x256",
    "sm90_two_parts_128x128",
    "sm80_one_part_128x128",
    "sm80_two_parts_128x64",
)
MIRRORING = "sm90_one_part_mirroring_128x256", "sm90_two_parts_mirroring_128x128"
PRECISIONS = {name: "default" if "one_part" in name else "highest" for name in KERNELS + MIRRORING}
BOUNDS = {"default": 1.5e-3, "highest": 3e-6}  # Each is a part of an element's sum of |a||b|.

on_each_route = pytest.mark.parametrize("kernel", KERNELS)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@functools.cache
def matmul(kernel, transposes=(False, False)):
    """It takes `a[..., m, k]` and `b[..., k, n]`, and hands them over in the given layouts."""
    options = dict(zip(("transpose_a", "transpose_b"), transposes, strict=True))
    gemm = functools.partial(jaxgemm.gemm, precision=PRECISIONS[kernel], kernel=kernel, **options)
    jitted = jax.jit(gemm)
    return lambda *xs: jitted(*(x.mT if t else x for x, t in zip(xs, transposes, strict=True)))


def assert_within_bound(out, a, b, kernel):
    a, b = np.float64(a), np.float64(b)
    error, size = np.abs(np.float64(out) - a @ b), np.abs(a) @ np.abs(b)
    # Float32 itself cannot hold a smaller result to that accuracy.
    worst = (error / np.maximum(size, 2.0**-105)).max()
    assert worst <= BOUNDS[PRECISIONS[kernel]]


def spread(rng, x, width, axes):
    """Scales `x` by powers of two that are drawn anew along `axes`."""
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    return np.ldexp(x, rng.integers(-width, width + 1, shape))


def drawn_operands(rng):
    width = rng.choice([0, 4, 8, 12, 16, 20, 25, 30, 40, 50])
    a, b = (np.abs(x) if rng.random() < 0.4 else x for x in (normal(rng, M, K), normal(rng, K, N)))
    if rng.random() < 0.3:  # One is large just where the other is small.
        scales = spread(rng, np.ones(K, np.float32), width, [0])
        a, b = a * scales, b / scales[:, None]
    else:
        a, b = (spread(rng, x, width, [(0,), (1,), (0, 1)][rng.integers(3)]) for x in (a, b))
    return (x * (rng.random(x.shape) < rng.choice([1, 1, 0.5, 0.03, 0.002])) for x in (a, b))


@pytest.mark.gpu
@on_each_route
@pytest.mark.parametrize("transposes", [(False, False), (True, True)])
def test_every_element_keeps_its_bound_over_exponent_ranges(request, rng, kernel, transposes):
    for _ in range(request.config.getoption("--cases")):
        a, b = drawn_operands(rng)
        assert_within_bound(matmul(kernel, transposes)(a, b), a, b, kernel)


@pytest.mark.gpu
@on_each_route
@pytest.mark.parametrize("exponents", [(120, -120), (-110, 115), (-50, -50), (55, 55), (-126, 100)])
def test_scales_at_the_ends_of_the_range(rng, kernel, exponents):
    a, b = (rng.uniform(1, 2, shape).astype(np.float32) for shape in ((M, K), (K, N)))
    a[:, 0], b[1] = np.nextafter(np.float32(2), 0), np.nextafter(np.float32(2), 0)
    a, b = map(np.ldexp, (a, b), exponents)
    assert_within_bound(matmul(kernel)(a, b), a, b, kernel)


@pytest.mark.gpu
@on_each_route
@pytest.mark.parametrize("is_wild", [False, True])
def test_equal_terms_of_a_long_sum_add_up_no_bias(rng, kernel, is_wild):
    a, b = (np.repeat(np.abs(normal(rng, 72, 1)), 65536, 1) for _ in "ab")
    if is_wild:
        a[:, 0], b[:, 0] = 2.0**40, 0
    assert_within_bound(matmul(kernel, (False, True))(a, b.T), a, b.T, kernel)


@pytest.mark.gpu
@on_each_route
@pytest.mark.parametrize("transposes", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("sizes", [(3, 67, 131, 77), (2, 72, 40, 520), (1, 33, 70, 20001)])
def test_any_layout_and_alignment(rng, kernel, transposes, sizes):
    batch, m, n, k = sizes
    a, b = normal(rng, batch, m, k), normal(rng, batch, k, n)
    a, b = spread(rng, a, 30, [0, 1]), spread(rng, b, 30, [0, 2])
    a[-1, 5, -1], b[-1, -1] = 2.0**70, 0  # The repair must compute this row.
    assert_within_bound(matmul(kernel, transposes)(a, b), a, b, kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [name for name in KERNELS if name.startswith("sm90")])
@pytest.mark.parametrize("schedule", [(2, 1, 1), (1, 2, 1), (1, 1, 4)])
def test_the_guard_holds_on_every_schedule(monkeypatch, rng, kernel, schedule):
    force(monkeypatch, Choice(kernel, *schedule))
    for _ in range(10):
        a, b = drawn_operands(rng)
        assert_within_bound(jaxgemm.matmul(a, b, precision=PRECISIONS[kernel]), a, b, kernel)


@pytest.mark.gpu
@on_each_route
def test_infinities_and_nan_come_out_as_in_numpy(rng, kernel):
    a, b = normal(rng, M, K), normal(rng, K, N)
    a[3, 7], a[4, 7:9], a[150, 0], a[9], b[7, 5], b[7, 6] = np.inf, np.inf, np.nan, 0, 0, 1e-30
    b[20, 200], b[21, 201] = -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = np.einsum("mk,kn->mn", np.float64(a), np.float64(b))
    out, is_finite = np.asarray(matmul(kernel)(a, b)), np.isfinite(expected)
    np.testing.assert_array_equal(out[~is_finite], expected[~is_finite])
    np.testing.assert_allclose(
        out[is_finite], expected[is_finite], atol=K * BOUNDS[PRECISIONS[kernel]]
    )


@pytest.mark.gpu
@on_each_route
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_one_batch_element_never_changes_another(rng, kernel, axes):
    """A shared operand lets the batch join M or N, so a tile holds several batch elements."""
    shapes = (40, K), (K, 40)
    tame = [normal(rng, *[3] * (axis == 0), *x) for axis, x in zip(axes, shapes, strict=True)]
    wild = [x.copy() for x in tame]
    for x in (x for x in wild if x.ndim == 3):
        x[1] = spread(rng, x[1], 50, [0, 1])
        x[1, 0, 0] = np.inf
    batched = jax.jit(jax.vmap(matmul(kernel), axes))
    same_bits(batched(*tame)[::2], batched(*wild)[::2])


@on_each_route
@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_repaired_element_gets_its_epilogue_from_the_original_c(backend, rng, kernel, activation):
    a, b, c, bias = normal(rng, M, K), normal(rng, K, N), normal(rng, M, N), normal(rng, N)
    a[77, 5], b[5] = 2.0**60, 0
    options = {"precision": PRECISIONS[kernel], "kernel": kernel, "activation": activation}
    gemm = functools.partial(jaxgemm.gemm, a, b, alpha=0.5, beta=2.0, bias=bias, **options)
    expected = 0.5 * np.float64(a) @ b + 2 * c + bias
    expected = np.maximum(expected, 0) if activation else expected
    out = jax.jit(gemm, donate_argnums=0)(jnp.asarray(c))
    np.testing.assert_allclose(out, expected, atol=K * BOUNDS[PRECISIONS[kernel]] / 2)


@on_each_route
def test_groups_of_rows(backend, monkeypatch, rng, kernel):
    force(monkeypatch, Choice(kernel))
    a, b, sizes = normal(rng, 300, 136), normal(rng, 4, 136, 72), np.array([131, 0, 5, 150])
    a[140, 5], b[:, 5], a[290], b[1] = 2.0**60, 0, np.nan, np.nan
    out = jaxgemm.ragged_dot(
        a, spread_b := spread(rng, b, 30, [0]), sizes, precision=PRECISIONS[kernel]
    )
    for group, (end, size) in enumerate(zip(sizes.cumsum(), sizes, strict=True)):
        if size:
            rows = slice(end - size, end)
            assert_within_bound(out[rows], a[rows], spread_b[group], kernel)
    assert not out[sizes.sum() :].any()


@pytest.mark.parametrize("kernel", [name for name in KERNELS if name != "sm90_two_parts_128x128"])
def test_groups_along_k_in_the_gradient_of_ragged_dot(backend, monkeypatch, rng, kernel):
    force(monkeypatch, Choice(kernel))
    a, b, sizes = normal(rng, 300, 136), normal(rng, 4, 136, 72), np.array([131, 0, 5, 150])
    cotangent = normal(rng, 300, 72)
    a[140, 5], cotangent[140] = 2.0**60, 0
    ragged_dot = functools.partial(jaxgemm.ragged_dot, a, precision=PRECISIONS[kernel])
    (out,) = jax.linear_transpose(lambda b: ragged_dot(b, sizes), b)(cotangent)
    for group, (end, size) in enumerate(zip(sizes.cumsum(), sizes, strict=True)):
        rows = slice(end - size, end)
        assert_within_bound(out[group], a[rows].T, cotangent[rows], kernel)


@pytest.mark.parametrize("kernel", [*KERNELS, *MIRRORING])
@pytest.mark.parametrize("subscripts", ["bmk,bnk->bmn", "bkm,bkn->bmn"])
def test_a_gram_matrix_is_exactly_symmetric_after_a_repair(
    backend, monkeypatch, rng, kernel, subscripts
):
    force(monkeypatch, Choice(kernel))
    x = normal(rng, 2, 300, 300)
    x[1, 140, 5], x[1, :140, 5], x[1, 5, 140], x[1, 5, :140] = 2.0**50, 0, 2.0**50, 0
    out = jax.jit(lambda x: jaxgemm.einsum(subscripts, x, x, precision=PRECISIONS[kernel]))(x)
    np.testing.assert_array_equal(out, out.mT)
    a = x if subscripts.startswith("bmk") else x.mT
    assert_within_bound(out, a, a.mT, kernel)


@pytest.mark.hopper
@pytest.mark.parametrize("precision", BOUNDS)
def test_the_planner_splits_every_large_product_of_a_gradient(precision):
    def loss(x, w):
        return jnp.square(jaxgemm.matmul(x, w, precision=precision)).sum()

    x, w = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((8192, 4096), (4096, 6144)))
    text = cuda_text(jax.grad(loss, (0, 1)), x, w)
    assert custom_calls(text) == 3 * ["split_gemm"] and "transpose" not in data_movement(text)


@pytest.mark.hopper
@pytest.mark.parametrize("precision", BOUNDS)
def test_a_gram_matrix_splits_its_operand_once(precision):
    x = jax.ShapeDtypeStruct((8192, 4096), np.float32)
    text = cuda_text(lambda x: jaxgemm.matmul(x, x.T, precision=precision), x)
    assert "a_parts" in text and "b_parts" not in text and "_mirroring" in text


@pytest.mark.library
@needs_plugin
@pytest.mark.parametrize(("precision", "fraction"), [("default", 0.5), ("highest", 1)])
def test_temporary_memory_is_at_most_that_of_the_operands(precision, fraction):
    x = jax.ShapeDtypeStruct((4096, 4096), np.float32)
    compiled = compiled_for_gpu(functools.partial(jaxgemm.matmul, precision=precision), x, x)
    assert 0.99 < compiled.memory_analysis().temp_size_in_bytes / (fraction * 8 * x.size) < 1.01


def softmax(rng, x):
    return np.asarray(jax.nn.softmax(2 * x))


ORDINARY = {
    "normal": lambda rng, x: x,
    "positive": lambda rng, x: np.abs(x),
    "rectified": lambda rng, x: np.maximum(x, 0),
    "softmax": softmax,
    "identity": lambda rng, x: np.eye(len(x), dtype=x.dtype),
    "diagonal": lambda rng, x: np.diag(spread(rng, x[0], 10, [0])),
    "triangular": lambda rng, x: np.tril(x),
    "sparse": lambda rng, x: x * (rng.random(x.shape) < 0.01),
    "rows of zeros": lambda rng, x: x * (rng.random((len(x), 1)) < 0.5),
}


@pytest.mark.gpu
@on_each_route
def test_only_wild_data_needs_the_repair(monkeypatch, rng, kernel):
    def with_doubt_for_result(*arguments, call=product.call):
        named = call(*arguments)
        return named | {"out": jnp.full_like(named["out"], named["doubted"][0])}

    monkeypatch.setattr(product, "call", with_doubt_for_result)
    jax.clear_caches()
    x, y = normal(rng, 512, 512), normal(rng, 512, 512)
    for name, make in ORDINARY.items():
        a, b = make(rng, x), make(rng, y)
        assert not any(matmul(kernel)(*pair).any() for pair in ((a, b), (a, y), (x, b))), name
    peaked = np.asarray(jax.nn.softmax(8 * x))  # Most of each row is out of f16's range.
    assert not matmul(kernel)(peaked, y).any() and not matmul(kernel)(y, peaked.T).any()
    x[3, 3] = 1e-12  # A dense product hides what is lost of this, but a sparse one does not.
    assert not matmul(kernel)(x, y).any()
    assert matmul(kernel)(x, np.eye(512, dtype=np.float32)).all()
