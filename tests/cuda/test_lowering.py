"""What the CUDA lowering launches. None of it needs a GPU."""

import functools

import jax
import numpy as np
import pytest

import jaxgemm
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._primitives.product import bind
from jaxgemm._program.product import Product
from jaxgemm._spec.axes import grouped_axes
from tests.reference import (
    BF16,
    F32,
    FORMATS,
    assert_close,
    cuda_text,
    custom_calls,
    data_movement,
    normal,
    to_float64,
)


def array(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def scaled(format, *shape):
    return jax.eval_shape(lambda x: jaxgemm.quantize(x, format), array(*shape))


def times_transposed(a, b, **options):
    return jaxgemm.einsum("mk,nk->mn", a, b, **options)


def assert_only_launches(calls, function, *args):
    text = cuda_text(function, *args)
    assert custom_calls(text) == calls
    assert data_movement(text) == []
    return text


@pytest.mark.parametrize(
    ("subscripts", "a_layout", "b_layout"),
    [
        ("mk,nk->mn", "ijrc", "ijrc"),
        ("mk,kn->mn", "ijrc", "ijcr"),
        ("km,nk->mn", "ijcr", "ijrc"),
        ("km,kn->mn", "ijcr", "ijcr"),
        ("mk,kn->nm", "ijcr", "ijrc"),
        ("bmhk,bnhk->bhmn", "irjc", "irjc"),
        ("bhmk,bkhn->bmhn", "ijrc", "icjr"),
    ],
)
def test_layouts_need_no_copy(subscripts, a_layout, b_layout):
    for depth in (16, 2048):  # Only the second rules out the light kernel, which may swap them.
        sizes = {"b": 2, "h": 3, "m": 64, "n": 32, "k": depth}
        a, b = (array(*map(sizes.get, term)) for term in subscripts.split("->")[0].split(","))
        text = assert_only_launches(["gemm"], functools.partial(jaxgemm.einsum, subscripts), a, b)
    assert f"a:{a_layout},b:{b_layout}" in text


@pytest.mark.parametrize(
    ("in_axes", "a", "b"),
    [
        ([(0, None)], array(3, 64, 16), array(16, 32)),
        ([(None, 0)], array(64, 16), array(3, 16, 32)),
        ([(1, 1)], array(64, 3, 16), array(16, 3, 32)),
        ([(0, 0), (0, None)], array(2, 3, 64, 16), array(3, 16, 32)),
        ([(0, None), (None, 0)], array(3, 64, 16), array(2, 16, 32)),
        ([(0, None), (0, 0), (0, 0)], array(2, 3, 4, 64, 16), array(2, 3, 16, 32)),
    ],
)
def test_vmap_is_one_launch_with_no_copy(in_axes, a, b):
    function = functools.reduce(jax.vmap, in_axes, jaxgemm.matmul)
    assert_only_launches(["gemm"], function, a, b)


@pytest.mark.parametrize("result", [BF16, F32])
def test_gradients_are_two_launches(result):
    def pullback(x, w, y):
        product = functools.partial(jaxgemm.matmul, preferred_element_type=result)
        return jax.vjp(product, x, w)[1](y)

    arguments = array(4, 64, 16), array(16, 32), array(4, 64, 32, dtype=result)
    assert_only_launches(["gemm", "gemm"], pullback, *arguments)


@pytest.mark.parametrize(
    ("formats", "precision", "calls", "family"),
    [
        (("fp8_1x128", "fp8_128x128"), None, ["gemm"], "fp8_block"),
        (("fp8_1x128", "fp8_1x128"), None, ["gemm"], "fp8_rows"),
        (("fp8_1x128", "fp8_128x128"), "highest", ["gemm"], "bf16_rows"),
        (("mxfp8", "mxfp4"), None, ["mx_gemm"], "fp8"),
        (("mxfp8_e5m2", "mxfp8"), None, ["mx_gemm"], "fp8"),
        (("mxfp8", "mxfp8"), "highest", ["gemm"], "half"),
        (("mxfp8", "fp8_128x128"), None, ["gemm"], "half"),
    ],
)
@pytest.mark.hopper
def test_routes(formats, precision, calls, family):
    function = jax.vmap(functools.partial(times_transposed, precision=precision), (0, None))
    a, b = scaled(formats[0], 3, 4096, 4096), scaled(formats[1], 8256, 4096)
    assert f' kernel = "sm90_{family}_' in assert_only_launches(calls, function, a, b)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("axis", [-1, -2])
def test_conversions_need_no_transpose(format, axis):
    def round_trip(x):
        return jaxgemm.dequantize(jaxgemm.quantize(x, format, axis=axis), BF16)

    text = cuda_text(jax.vmap(round_trip), array(3, 256, 384))
    assert custom_calls(text) == ["quantize", "dequantize"]
    assert not {"transpose", "pad"} & set(data_movement(text))


@pytest.mark.parametrize(
    ("function", "shape", "buffer"),
    [
        (lambda x, w: jaxgemm.matmul(x, w.mT), (32, 16), "b:ijrc"),
        (lambda x, w: jaxgemm.gemm(w.T.T, x.T, activation="relu"), (32, 16), "a:ijrc,b:ijrc"),
        (lambda x, w: jaxgemm.matmul(x, w.transpose(1, 2, 0)), (32, 3, 16), "b:irjc"),
        (lambda x, w: jaxgemm.quantize(w.mT, "mxfp8"), (32, 64), "dense:ijcr"),
        (lambda x, w: jaxgemm.ragged_dot(x, w.mT, np.array([9, 55])), (2, 32, 16), "b:ijrc"),
    ],
)
def test_a_transposed_operand_is_read_as_it_lies(function, shape, buffer):
    assert buffer in cuda_text(function, array(64, 16), array(*shape))


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.hopper
def test_a_large_operand_is_padded_only_where_that_pays(dtype):
    few, w = array(8, 4001, dtype=dtype), array(4001, 4001, dtype=dtype)
    for pair in ((few, w), (w, few)):
        text = assert_only_launches(["gemm"], times_transposed, *pair)
        assert "b_source" not in text and ("skewed" in text or "unaligned" in text)
    if dtype == F32:  # The pass that splits it reads any alignment.
        assert "_source" not in assert_only_launches(["split_gemm"], jaxgemm.matmul, w, w)
    else:
        assert "a_source:ijrc,b_source" in assert_only_launches(["gemm"], jaxgemm.matmul, w, w)


@pytest.mark.hopper
def test_only_the_misaligned_operand_is_padded():
    text = assert_only_launches(["gemm"], jaxgemm.matmul, array(4000, 1001), array(1001, 4096))
    assert "a_source" in text and "b_source" not in text


@pytest.mark.parametrize("format", FORMATS)
def test_decoding_and_padding_need_no_call_of_their_own(format):
    w = jax.eval_shape(jaxgemm.prepare, scaled(format, 520, 96))
    forced = functools.partial(jaxgemm.matmul, kernel="sm90_half_64x64")
    for b in (w, scaled(format, 520, 99)):
        text = cuda_text(lambda a, b: forced(a, b.mT), array(64, b.shape[1]), b)
        assert custom_calls(text) == ["gemm"] and "b_source_scales" in text
        assert set(data_movement(text)) <= {"broadcast_in_dim"}


@pytest.mark.parametrize("dtype", ["int8", "int32", "complex64"])
def test_other_types_go_to_xla(dtype):
    text = cuda_text(jaxgemm.matmul, array(8, 8, dtype=dtype), array(8, 8, dtype=dtype))
    assert (custom_calls(text), data_movement(text)) == ([], ["dot_general"])


def test_a_forced_kernel_is_used():
    forced = functools.partial(jaxgemm.matmul, kernel="sm90_half_128x192")
    assert 'kernel = "sm90_half_128x192"' in cuda_text(forced, array(8, 8), array(8, 8))


@pytest.mark.parametrize(
    ("dtype", "precision", "kernel"),
    [
        (F32, None, "sm90_tf32"),
        (F32, "highest", "sm90_two_parts"),
        ("float64", None, "sm90_f64_tall"),
    ],
)
@pytest.mark.hopper
def test_wide_types_have_kernels(dtype, precision, kernel):
    function = functools.partial(jaxgemm.matmul, precision=precision)
    with jax.enable_x64(True):
        x = array(512, 512, dtype=dtype)
        calls = ["split_gemm" if precision else "gemm"]
        assert f'kernel = "{kernel}_' in assert_only_launches(calls, function, x, x)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.hopper
def test_few_rows_read_their_weights_undecoded(format):
    def layer(x, w, bias):
        return jaxgemm.gemm(x, w.mT, bias=bias, activation="silu")

    w = jax.eval_shape(jaxgemm.prepare, scaled(format, 4096, 4096))
    text = cuda_text(layer, array(16, 4096), w, array(4096))
    assert custom_calls(text) == ["gemm"]
    assert 'kernel = "sm90_weights' in text and 'activation = "silu"' in text
    assert "4096x4096xbf16" not in text


def test_grouped_products_and_their_gradients_are_one_launch_each():
    def pullback(x, w, sizes):
        out, vjp = jax.vjp(lambda x, w: jaxgemm.ragged_dot(x, w, sizes), x, w)
        return vjp(out)

    text = cuda_text(pullback, array(512, 64), array(4, 64, 128), array(4, dtype="int32"))
    assert custom_calls(text) == ["gemm"] * 3
    assert set(data_movement(text)) <= {"broadcast_in_dim"}


def test_a_long_sum_with_a_small_result_is_cut_into_a_batch():
    text = cuda_text(jaxgemm.matmul, array(32, 2**16), array(2**16, 32))
    assert custom_calls(text) == ["gemm"] and "stablehlo.reduce" in text


@pytest.mark.parametrize("precision", [jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGHEST])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_grouped_product_takes_an_epilogue(backend, rng, dtype, precision):
    x, w = normal(rng, (1, 300, 64), dtype), normal(rng, (1, 3, 64, 72), dtype)
    c, bias = normal(rng, (1, 300, 72), F32), normal(rng, (1, 1, 72), F32)
    options = {"dtype": c.dtype, "precision": precision, "group_sizes": np.int32([[130, 0, 150]])}
    epilogue = Epilogue(c=c, bias=bias, activation="relu")
    (out,) = jax.jit(bind)(Product.of(x, w, grouped_axes(False), epilogue=epilogue, **options))

    x, w = to_float64(x)[0], to_float64(w)[0]
    sums = np.concatenate([x[:130] @ w[0], x[130:280] @ w[2]])
    assert_close(out[0, :280], np.maximum(sums + to_float64(c + bias)[0, :280], 0), 1e-3)
    assert not np.asarray(out)[0, 280:].any()
