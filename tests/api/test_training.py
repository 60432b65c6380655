"""`quantized_dot_general` against NumPy's quantization and products, and `dots_saveable`."""

import functools
import itertools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxgemm
from jaxgemm._primitives.conversions import quantize
from jaxgemm._program.conversions import AS_STORED, BOTH, TRANSPOSED, Quantize
from jaxgemm._spec.formats import FORMATS
from tests import recipes
from tests.jaxprs import equations, primitives
from tests.meshes import make_mesh
from tests.recipes import PRODUCT, assert_rows_close, quantized_alike
from tests.reference import (
    BF16,
    F32,
    cuda_text,
    normal,
    relative_error,
    same_bits,
    to_float64,
)

BLOCKS = {"fp8_block": ((1, 128), (128, 128)), "mxfp8": ((1, 32), (1, 32))}
each_recipe = pytest.mark.parametrize("recipe", BLOCKS)


def rounded(x, block):
    """A matrix after rounding to E4M3, with the least power-of-two scales that do not clip."""
    out = np.empty_like(x)
    for i in range(0, x.shape[0], block[0]):
        for j in range(0, x.shape[1], block[1]):
            tile = np.s_[i : i + block[0], j : j + block[1]]
            scale = 2.0 ** np.ceil(np.log2(max(np.abs(x[tile]).max() / 448, 2.0**-126)))
            out[tile] = to_float64((x[tile] / scale).astype(jnp.float8_e4m3fn)) * scale
    return out


def reference(recipe, x, w, dy):
    rows, tiles = BLOCKS[recipe]
    a, w, b = (to_float64(v).reshape(-1, v.shape[-1]) for v in (x, w, dy))
    out = rounded(a, rows) @ rounded(w.T, tiles).T
    dx = rounded(b, rows) @ rounded(w, tiles).T
    return out.reshape(dy.shape), dx.reshape(x.shape), rounded(a.T, rows) @ rounded(b.T, rows).T


def dense(recipe, **options):
    dot = jaxgemm.quantized_dot_general(recipe)
    return lambda x, w: dot(x, w, (((x.ndim - 1,), (0,)), ((), ())), **options)


def with_gradients(function, x, w, dy):
    out, pullback = jax.vjp(function, x, w)
    return out, *pullback(dy)


def run(function, *arguments):
    return jax.jit(functools.partial(with_gradients, function))(*arguments)


def problem(rng, tokens=(10,), k=100, n=24, dtype=F32):
    return [normal(rng, shape, dtype) for shape in ((*tokens, k), (k, n), (*tokens, n))]


@each_recipe
@pytest.mark.parametrize(
    "sizes", [((10,), 100, 24, F32), ((3, 50), 256, 136, BF16), ((), 7, 1, F32)]
)
def test_each_product_quantizes_along_its_own_sum(backend, rng, recipe, sizes):
    arguments = problem(rng, *sizes)
    results = run(dense(recipe), *arguments)
    assert [x.dtype for x in results] == [sizes[-1]] * 3
    assert_rows_close(results, reference(recipe, *arguments))
    same_bits(dense(recipe)(*arguments[:2]), results[0])


@pytest.mark.parametrize(
    ("shapes", "numbers"),
    [
        (((2, 9, 4, 10), (4, 10, 3, 8)), (((2, 3), (0, 1)), ((), ()))),
        (((40, 9), (24, 40)), (((0,), (1,)), ((), ()))),
        (((9, 2, 5, 8), (8, 12, 5, 2)), (((3, 2), (0, 2)), ((1,), (3,)))),
        (((40,), (30,)), (((), ()), ((), ()))),
        (((0, 8), (8, 4)), (((1,), (0,)), ((), ()))),
    ],
)
def test_dimension_numbers(backend, rng, shapes, numbers):
    x, w = normal(rng, shapes[0], BF16), normal(rng, shapes[1], F32)
    exact = functools.partial(jax.lax.dot_general, dimension_numbers=numbers, precision="highest")
    dy = normal(rng, jax.eval_shape(exact, x, w).shape, F32)
    results = run(lambda x, w: jaxgemm.quantized_dot_general("fp8_block")(x, w, numbers), x, w, dy)
    assert [x.dtype for x in results] == [F32, BF16, F32]
    assert_rows_close(results, run(quantized_alike(exact), x.astype(F32), w, dy))


@each_recipe
def test_tiny_gradients_and_a_huge_token(backend, rng, recipe):
    x, w, dy = problem(rng, (40,), 160, 136)
    x, dy = x.at[3].multiply(1e6), dy.at[3].multiply(1e6) * 1e-20
    results, expected = run(dense(recipe), x, w, dy), reference(recipe, x, w, dy)
    assert_rows_close(results, expected)
    for ours, theirs in zip(results[:2], expected, strict=False):  # Each token, however small.
        assert relative_error(ours, theirs, axis=1).max() <= PRODUCT[1]


@pytest.mark.parametrize("format", ["fp8_1x128", "fp8_128x128"])
def test_exact_up_rounding(backend, format):
    above = np.nextafter(np.float32(448), np.inf)
    amax = np.array([448, above, 0, 2.0**-130, 2.0**-100, 2.0**127, np.inf, np.nan], np.float32)
    x = np.zeros((8, 3, 130), np.float32)
    x[:, 0, 1] = -amax
    (blocks,) = quantize(Quantize(jnp.asarray(x), FORMATS[format], "exact_up"))
    exponents = np.array([0, 1, -126, -126, -108, 119, np.nan, np.nan])
    same_bits(blocks.scales[:, 0, 0], (2.0**exponents).astype(np.float32))
    np.testing.assert_array_equal(blocks.scales[..., 1], 2.0**-126)
    np.testing.assert_array_equal(
        -to_float64(blocks.values)[:, 0, 1], [448, 224, 0, 1 / 16, 256, 256, 0, 0]
    )


@pytest.mark.parametrize(
    ("format", "rounding"),
    [("fp8_1x128", "exact_up"), ("fp8_128x128", "exact_up"), ("mxfp8", "up")],
)
def test_quantize_both_is_two_quantizations(backend, rng, format, rounding):
    x, rule = normal(rng, (2, 150, 260)).at[0, 5, 7].set(jnp.inf), (FORMATS[format], rounding)
    apart = tuple(quantize(Quantize(x, *rule, form))[0] for form in (AS_STORED, TRANSPOSED))
    jax.tree.map(same_bits, quantize(Quantize(x, *rule, BOTH)), apart)


def in_both_forms(jaxpr):
    """How many arrays are quantized along both axes, each into values and scales."""
    return sum(
        x.primitive.name == "jaxgemm_quantize" and len(x.outvars) == 4 for x in equations(jaxpr)
    )


@each_recipe
def test_reads_each_tensor_once_and_saves_8_bits(rng, recipe):
    x, w, dy = problem(rng, (2, 128), 256, 128, BF16)
    jaxpr = jax.make_jaxpr(functools.partial(with_gradients, dense(recipe)))(x, w, dy)
    names = [name for name in primitives(jaxpr) if name.endswith(("product", "quantize"))]
    assert (
        sorted(names) == ["jaxgemm_product"] * 3 + ["jaxgemm_quantize"] * 3
        and in_both_forms(jaxpr) == 3
    )
    assert re.findall(r"coarse_scales=(\w+)", str(jaxpr)) == [
        "False",
        "False",
        str(recipe == "fp8_block"),
    ]
    saved = jax.tree.leaves(jax.vjp(dense(recipe), x, w)[1])
    assert sum(leaf.nbytes for leaf in saved) < 1.04 * (x.size + w.size)
    assert in_both_forms(jax.make_jaxpr(dense(recipe))(x, w)) == 0


def test_one_gradient_alone(backend, rng):
    x, w, dy = problem(rng)
    for wrt in (0, 1, 0):  # The third finds the first's trace in JAX's cache.
        gradient = jax.grad(lambda x, w: (dense("fp8_block")(x, w) * dy).sum(), wrt)
        assert_rows_close(jax.jit(gradient)(x, w), reference("fp8_block", x, w, dy)[1 + wrt])
        assert in_both_forms(jax.make_jaxpr(gradient)(x, w)) == 1


@each_recipe
def test_vmap_scan_and_remat(backend, rng, recipe):
    x, w, dy = problem(rng, (3, 10))
    layer = dense(recipe)
    elements = (reference(recipe, a, w, b) for a, b in zip(x, dy, strict=True))
    out, dx, dw = map(np.stack, zip(*elements, strict=True))
    per_example = jax.vmap(functools.partial(run, layer), (0, None, 0))
    assert_rows_close(per_example(x, w, dy), (out, dx, dw))

    def scanned(x, w):
        return jax.lax.map(jax.checkpoint(lambda x: layer(x, w), policy=jaxgemm.dots_saveable), x)

    for function in (jax.vmap(layer, (0, None)), scanned):
        assert_rows_close(run(function, x, w, dy), (out, dx, dw.sum(0)))


@pytest.mark.parametrize(
    "layer",
    [
        dense("fp8_block"),
        jaxgemm.matmul,
        jnp.matmul,
        lambda x, w: jaxgemm.ragged_dot(x, w[None], np.array([10])),
    ],
)
def test_dots_saveable(rng, layer):
    x, w, _ = problem(rng)

    def products(policy):
        loss = jax.checkpoint(lambda x, w: jnp.sin(layer(x, w)).sum(), policy=policy)
        jaxpr = jax.make_jaxpr(jax.grad(loss, (0, 1)))(x, w)
        return sum(name.endswith(("product", "dot_general")) for name in primitives(jaxpr))

    assert (products(jaxgemm.dots_saveable), products(None)) == (3, 4)


@pytest.mark.parametrize(
    ("axis_type", "specs"),
    [
        (AxisType.Auto, (P("x"), P(), P("x"))),
        (AxisType.Explicit, (P("x"), P(), P("x"))),
        (AxisType.Explicit, (P("x"), P("x"), P("x"))),
        (AxisType.Explicit, (P(), P(None, "x"), P(None, None, "x"))),
        (AxisType.Explicit, (P(None, None, "x"), P("x"), P(None, "x"))),
        (AxisType.Manual, (P("x"), P(), P("x"))),
    ],
)
def test_meshes(backend, rng, axis_type, specs):
    arguments = problem(rng, (4, 128), 64, 32)
    layer = dense("fp8_block", out_sharding=specs[2] if specs[2] == P(None, "x") else None)
    if axis_type == AxisType.Manual:
        layer = jax.shard_map(layer, in_specs=specs[:2], out_specs=specs[2])
    with jax.set_mesh(make_mesh(AxisType.Auto if axis_type == AxisType.Manual else axis_type)):
        x, w, dy = jax.device_put(tuple(arguments), specs)
        results = run(layer, x, w, dy)
    assert_rows_close(results, reference("fp8_block", *arguments))
    assert [jax.typeof(v) for v in results] == [jax.typeof(v) for v in (dy, x, w)]


def test_an_unplaced_weight_beside_sharded_tokens(backend, rng):
    x, w, dy = problem(rng, (4, 8))
    expected = reference("mxfp8", x, w, dy)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        x, dy = jax.device_put((x, dy), P("x"))
        assert_rows_close(run(dense("mxfp8"), x, np.asarray(w), dy), expected)


def test_flax_layers(backend, rng):
    nnx = pytest.importorskip("flax.nnx")
    x, dy = normal(rng, (2, 9, 4, 16)), normal(rng, (2, 9, 3, 8))

    def alike(x, w, numbers, **_):
        exact = functools.partial(
            jax.lax.dot_general, dimension_numbers=numbers, precision="highest"
        )
        return quantized_alike(exact)(x.astype(F32), w.astype(F32))

    def gradients(dot_general):
        options = {"axis": (-2, -1), "dtype": BF16, "dot_general": dot_general}
        layer = nnx.LinearGeneral((4, 16), (3, 8), rngs=nnx.Rngs(0), **options)
        return nnx.jit(nnx.grad(lambda m: (m(x) * dy).sum()))(layer)["kernel"][...].astype(BF16)

    assert_rows_close(gradients(jaxgemm.quantized_dot_general("mxfp8")), gradients(alike))


def test_identity_and_bad_arguments(rng):
    dot = jaxgemm.quantized_dot_general("mxfp8")
    assert dot is jaxgemm.quantized_dot_general(recipe="mxfp8") is pickle.loads(pickle.dumps(dot))
    x, w, _ = problem(rng)
    with pytest.raises(ValueError, match="'fp8_block' or 'mxfp8'"):
        jaxgemm.quantized_dot_general("fp8")
    for bad in (w.astype(int), jaxgemm.quantize(w, "mxfp8")):
        with pytest.raises(TypeError, match=r"rhs is .*jaxgemm\.dot_general"):
            dense("mxfp8")(x, bad)
    with pytest.raises(TypeError, match="cannot be int32"):
        dense("mxfp8", preferred_element_type=np.int32)(x, w)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(dense("mxfp8"), (x, w), (x, w))


@each_recipe
def test_ragged_dot_quantizes_each_group_as_dot_general_does(backend, rng, recipe):
    x, _, dy = problem(rng, (50,), 136, 40, BF16)
    w, sizes = normal(rng, (3, 136, 40), F32), np.array([30, 0, 15])
    dot = pickle.loads(pickle.dumps(jaxgemm.quantized_ragged_dot(recipe)))
    assert dot is jaxgemm.quantized_ragged_dot(recipe)
    out, dx, dw = run(lambda x, w: dot(x, w, sizes, preferred_element_type=BF16), x, w, dy)
    for group, rows in ((0, np.s_[:30]), (2, np.s_[30:45])):
        assert_rows_close((out[rows], dx[rows]), reference(recipe, x[rows], w[group], dy[rows])[:2])
        saved = rounded(to_float64(x[rows]), BLOCKS[recipe][0])
        factors = saved.T, to_float64(dy[rows]).T
        a, b = (rounded(x, BLOCKS[recipe][0]) if recipe == "fp8_block" else x for x in factors)
        assert_rows_close(dw[group], a @ b.T)
    assert not (out[45:].any() or dx[45:].any() or dw[1].any())
    with pytest.raises(TypeError, match=r"rhs is int32. Use `jaxgemm\.ragged_dot`"):
        dot(x, w.astype(jnp.int32), sizes)


@pytest.mark.parametrize("sizes", [[130, 0, 1, 128], [-3, 500, 7, 7], [0, 0, 0, 0]])
def test_the_ragged_weight_gradient_runs_in_fp8(backend, rng, sizes):
    x, w, dy = normal(rng, (2, 300, 136)), normal(rng, (4, 136, 44), F32), normal(rng, (300, 44))
    sizes, dy = np.int32(sizes), dy * 1e-20

    def gradient(dot, x):
        return jax.vjp(lambda w: dot(x, w, sizes, preferred_element_type=F32), w)[1](dy.astype(F32))

    ours = functools.partial(gradient, jaxgemm.quantized_ragged_dot("fp8_block"))
    (dw,) = jax.jit(jax.vmap(ours))(x)
    bounds = np.minimum(np.maximum([0, *sizes], 0).cumsum(), 300)
    spans = [slice(*pair) for pair in itertools.pairwise(bounds)]
    x8, dy8 = (to_float64(recipes.rounded(v)) for v in (x, dy))
    assert_rows_close(dw, np.stack([x8[:, s].mT @ dy8[s] for s in spans], 1))
    assert backend != "portable" or 'grouped_axis = "blocks"' in cuda_text(ours, x[0])


def test_the_check_of_a_layer_notices_one_wrong_row(rng):
    expected = normal(rng, (2000, 32), F32)
    spoilt = expected.at[7].set(0)
    assert relative_error(spoilt, to_float64(expected)) < recipes.LAYER[0]
    with pytest.raises(AssertionError):
        assert_rows_close(spoilt, expected, recipes.LAYER)
