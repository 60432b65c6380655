"""ScaledArray as a container: construction, the pytree, indexing and concatenate."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm import ScaledArray
from tests.reference import EACH_KIND_OF_FORMAT, operand, same_bits, to_float64

s_ = np.s_


def assert_holds(q, expected):
    q._checked_blocks()
    np.testing.assert_array_equal(to_float64(q), expected, strict=True)


@pytest.mark.parametrize("format", EACH_KIND_OF_FORMAT)
def test_rebuilds_from_its_parts(rng, format):
    q = operand(rng, (2, 130, 100), format)
    for copy in (
        ScaledArray(q.values, q.scales, format, q.tensor_scale, zero_points=q.zero_points),
        pickle.loads(pickle.dumps(q)),
    ):
        jax.tree.map(same_bits, copy, q)
    assert (q.mT.shape, q.mT.ndim, q.mT.mT.shape) == ((2, 100, 130), 3, (2, 130, 100))
    assert q.mT.values is q.values
    assert (q.size, q[0].T.shape, q[0, 0].T.shape) == (26000, (100, 130), (100,))
    with pytest.raises(ValueError, match=r"Use `\.mT`"):
        _ = q.T


def test_e8m0_scales_are_stored_as_codes(rng):
    q = operand(rng, (4, 64), "mxfp4")
    assert q.scales.dtype == jnp.float8_e8m0fnu
    assert [leaf.dtype for leaf in jax.tree.leaves(q)] == [jnp.float4_e2m1fn, jnp.uint8]
    assert q.nbytes == 4 * 64 // 2 + 4 * 2
    assert jax.eval_shape(lambda: q).scales.dtype == jnp.float8_e8m0fnu


def test_orientation_is_in_the_key_paths(rng):
    q = operand(rng, (32, 32), "nvfp4")
    plain, transposed = (
        [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(x)] for x in (q, q.mT)
    )
    assert plain == [".values", ".scales", ".tensor_scale"]
    assert transposed == [".transposed_values", ".transposed_scales", ".transposed_tensor_scale"]


def test_host_leaves_stay_on_the_host(rng):
    q = jax.device_get(operand(rng, (2, 256, 128), "fp8_128x128"))
    for derived in (q[1, 3:9], jaxgemm.concatenate([q[:, :5], q], 1)):
        assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(derived))


VALUES, CODES = np.zeros((4, 40), jnp.float8_e4m3fn), np.zeros((4, 2), np.uint8)
FP4 = (np.zeros((4, 16), jnp.float4_e2m1fn), np.zeros((4, 1), jnp.float8_e4m3fn), "nvfp4")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((VALUES, CODES[:, :1], "mxfp8"), ValueError, r"\(4, 2\).*\(4, 1\)"),
        ((VALUES, CODES, "mxfp4"), TypeError, "float4_e2m1fn values.*float8_e4m3fn"),
        ((VALUES, CODES.astype(np.float32), "mxfp8"), TypeError, "e8m0fnu scales.*float32"),
        ((VALUES, CODES, "mxfp8", 1.0), ValueError, "no tensor scale"),
        ((VALUES, [1], "mxfp8"), TypeError, "not list"),
        ((*FP4, np.ones(3, np.float32)), ValueError, r"\(4,\) \(one a row\).*\(3,\)"),
        ((*FP4, np.ones(4, np.float16)), TypeError, "float32"),
    ],
)
def test_constructor_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        ScaledArray(*arguments)


def test_mapping_the_rows_of_a_transposed_view_raises(rng):
    with pytest.raises(ValueError, match="stored order"):
        jax.vmap(jaxgemm.dequantize)(operand(rng, (32, 32), "mxfp8").mT)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_128x128"])
def test_indexing(rng, format):
    q = operand(rng, (3, 260, 300), format)
    for index in (
        s_[1],
        s_[-1, 200],
        s_[:, 7],
        s_[::2, 128:257],
        s_[None, :, 5:140:3],
        s_[..., 128:290],
        s_[0, ::-1, 256:],
        s_[:, 9:9],
        s_[[2, 0]],
        s_[:, np.array([[1, 259], [130, 0]])],
        s_[[0, 1], [5, 200], :10],
        s_[..., None, :],
    ):
        assert_holds(q[index], to_float64(q)[index])
    for index in (
        s_[1],
        s_[:, 128:, 3:9],
        s_[..., 200],
        s_[2, :, 1],
        s_[..., [4, 131]],
        s_[[1, 0]],
    ):
        assert_holds(q.mT[index], to_float64(q.mT)[index])
    assert_holds(jax.jit(lambda q, i: q[i, i + 129])(q, 2), to_float64(q)[2, 131])
    assert q[:, 128:].format == format
    assert len(list(q)) == 3


@pytest.mark.parametrize(
    "index",
    [s_[..., 3], s_[..., 8:40], s_[..., ::2], s_[..., None], s_[2], s_[0, 0, 0, 0], s_[True]],
)
def test_inexact_indexing_raises(rng, index):
    with pytest.raises(IndexError):
        operand(rng, (2, 4, 64), "mxfp8")[index]


@pytest.mark.parametrize("format", EACH_KIND_OF_FORMAT)
@pytest.mark.parametrize(("axis", "sizes"), [(0, (1, 2)), (1, (576, 130)), (-2, (128, 5))])
def test_concatenate(rng, format, axis, sizes):
    shapes = [np.where(np.arange(3) == axis % 3, size, (2, 130, 40)) for size in sizes]
    parts = [operand(rng, tuple(shape), format) for shape in shapes]
    expected = np.concatenate([to_float64(part) for part in parts], axis)
    joined = jaxgemm.concatenate(parts, axis)
    assert_holds(joined, expected)
    assert joined.format == ("fp8_1x128" if format == "fp8_128x128" and axis == 1 else format)
    transposed = jaxgemm.concatenate([part.mT for part in parts], 2 if axis else 0)
    assert_holds(transposed, expected.swapaxes(1, 2))


@pytest.mark.parametrize("format", EACH_KIND_OF_FORMAT)
def test_concatenate_along_blocks(rng, format):
    q = operand(rng, (130, 300), format)
    assert_holds(jaxgemm.concatenate([q[:, :128], q[:, 128:]], -1), to_float64(q))
    with pytest.raises(ValueError, match=r"whole blocks.*\[300, 300\]"):
        jaxgemm.concatenate([q, operand(rng, q.shape, format)], -1)


def test_concatenate_mixes_block_fp8(rng):
    a, b = operand(rng, (128, 128), "fp8_128x128"), operand(rng, (3, 128), "fp8_1x128")
    b = ScaledArray(b.values, b.scales.astype(jnp.bfloat16), b.format)
    assert_holds(jaxgemm.concatenate([a, b], 0), np.concatenate([to_float64(a), to_float64(b)]))


def test_concatenate_refuses_what_is_not_exact(rng):
    a, b, mx = (operand(rng, (32, 32), format) for format in ("nvfp4", "nvfp4", "mxfp4"))
    for arrays, axis, message in (
        ([a, b], 1, "tensor scales"),
        ([a, mx], 0, "formats"),
        ([a, b.mT], 0, "different axes"),
        ([a, b[:8]], 1, "must agree"),
        ([a, b], 2, "out of range"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxgemm.concatenate(arrays, axis)


def test_a_jitted_call_takes_an_array_apart_only_once(monkeypatch):
    q, function = (
        jaxgemm.quantize(np.ones((2, 64), np.float32), "mxfp4"),
        jax.jit(lambda q: q @ q.mT),
    )
    first = function(q)
    monkeypatch.delattr(jaxgemm.ScaledArray, "tree_flatten_with_keys")
    np.testing.assert_array_equal(function(q), first)
