"""For each table: its cases, and who competes."""

import functools
from collections.abc import Callable

from benchmarks import (
    accelerated,
    cases,
    decoding,
    dense,
    einsums,
    float32,
    float64,
    grouped,
    layers,
    loss,
    models,
    portable,
    scaled,
    symmetric,
    training,
    whole_layers,
)
from benchmarks.cases import Case
from benchmarks.contenders import COPY, OURS, Suite

_GROUPED_AXES = "groups x M x N x K"
_BLOCK_AXES = "batch x tokens x MLP x width"
_LAYER_AXES = "1 x tokens x out x in"
_draw_bf16 = functools.partial(layers.draw, list(dense.LAYER_PRODUCTS))
_draw_fp8 = functools.partial(layers.draw, ["block FP8"])


def _of_einsums(title: str, draw: Callable[..., list[Case]], **options: object) -> Suite:
    draw = functools.partial(draw, **options)
    return Suite(title, draw(), einsums.contenders, ("JAX", "cuBLAS"), (COPY,), draw=draw)


SUITES = {
    "real": Suite(
        "Real layers in bf16",
        _draw_bf16(),
        dense.layer,
        ("JAX", "cuBLAS"),
        axes=_LAYER_AXES,
        draw=_draw_bf16,
    ),
    "real-fp8": Suite(
        "Real layers in block FP8",
        _draw_fp8(),
        scaled.block_fp8,
        ("cuBLASLt",),
        axes=_LAYER_AXES,
        draw=_draw_fp8,
    ),
    "dense": Suite("Dense", cases.DENSE, dense.matmul, ("jnp.matmul", "cuBLAS")),
    "float32": Suite("float32 and complex64", cases.FLOAT32, float32.matmul, (float32.PEER,)),
    "float64": Suite("float64", cases.FLOAT64, dense.matmul, ("jnp.matmul", "cuBLAS")),
    "drawn-float64": _of_einsums("Drawn products in float64", float64.draw),
    "batches": _of_einsums("Small matrices under vmap", einsums.draw_batches),
    "batch-calls": _of_einsums(
        "Small matrices, called in other ways", einsums.draw_batches, calls=einsums.CALLS
    ),
    "batch-gradients": _of_einsums(
        "Gradients of small matrices",
        einsums.draw_batches,
        calls=("vmap", *einsums.CALLS, "vmap"),
        trains=True,
    ),
    "einsums": Suite(
        "einsum", cases.EINSUMS, einsums.contenders, ("JAX",), ("cuBLAS", COPY), "sizes, a to z"
    ),
    "drawn-einsums": _of_einsums("Drawn einsums", einsums.draw_einsums),
    "einsum-gradients": _of_einsums(
        "Gradients of drawn einsums", einsums.draw_einsums, trains=True
    ),
    "gemm": Suite("gemm with bias and GELU", cases.BIAS_AND_GELU, dense.bias_and_gelu, ("JAX",)),
    "accumulate": Suite(
        "gemm into a float32 sum", cases.ACCUMULATE, dense.accumulate, ("JAX", "cuBLAS")
    ),
    "symmetric": Suite(
        "x @ x.mT",
        cases.SYMMETRIC,
        symmetric.gram,
        ("JAX",),
        axes="B x M x N",
        ours=(OURS, "accelerate"),
    ),
    "orthogonalize": Suite(
        "orthogonalize", cases.ORTHOGONALIZE, symmetric.orthogonalize, ("JAX",), axes="B x M x N"
    ),
    "axpy": Suite("axpy in place", cases.AXPY, dense.axpy, ("JAX",)),
    "fp8": Suite(
        "Block FP8", cases.BLOCK_FP8, scaled.block_fp8, ("cuBLASLt",), ("JAX decode", "bf16")
    ),
    "layers": Suite(
        "Block FP8 in real models' layers", cases.MODEL_LAYERS, scaled.block_fp8, ("cuBLASLt",)
    ),
    "mx": Suite(
        "Microscaling",
        cases.MICROSCALING,
        scaled.both_in_format,
        ("JAX decode", "lax.scaled_dot"),
        ("bf16",),
    ),
    "weights": Suite(
        "bf16 x quantized weights",
        cases.QUANTIZED_WEIGHTS,
        scaled.quantized_weights,
        ("bf16",),
        ("JAX decode",),
    ),
    "four-bits": Suite(
        "4-bit weights",
        cases.FOUR_BITS,
        scaled.four_bits,
        ("bf16",),
        ours=("mxfp4", "int4", "fp8_row x mxfp4", "FP8 x mxfp4", "FP8 x int4"),
    ),
    "row-scales": Suite(
        "FP8 with a scale for each row",
        cases.ROW_SCALES,
        scaled.both_in_format,
        ("torch._scaled_mm",),
    ),
    "quantize": Suite("Quantize", cases.QUANTIZE, scaled.quantize, ("copy",), in_chart=False),
    "grouped": Suite(
        "Grouped",
        cases.GROUPED,
        grouped.ragged_dot,
        ("torch._grouped_mm",),
        ("lax.ragged_dot",),
        _GROUPED_AXES,
    ),
    "experts": Suite(
        "Grouped and quantized",
        cases.QUANTIZED_EXPERTS,
        grouped.quantized_experts,
        ("jaxgemm bf16",),
        axes=_GROUPED_AXES,
    ),
    "portable": Suite(
        "Portable kernels, bf16 x quantized weights", cases.PORTABLE, portable.weights, ("bf16",)
    ),
    "portable-grouped": Suite(
        "Portable kernels, grouped",
        cases.PORTABLE_GROUPED,
        portable.groups,
        ("dense",),
        axes=_GROUPED_AXES,
        in_chart=False,
    ),
    "training": Suite("Forward and both gradients", cases.TRAINING, training.products, ("bf16",)),
    "mlp": Suite("mlp", cases.MLP, whole_layers.mlp, ("jnp",), axes="1 x tokens x n x d"),
    "moe": Suite("moe", cases.MOE, whole_layers.moe, ("JAX",), axes="experts x tokens x n x d"),
    "moe-decoding": Suite(
        "moe on a few tokens",
        cases.FEW_TOKENS,
        whole_layers.moe,
        (whole_layers.READ,),
        axes="experts x tokens x n x d",
        one_at_a_time=True,
        in_chart=False,
    ),
    "loss": Suite(
        "linear_cross_entropy",
        cases.LOSS,
        loss.cross_entropy,
        ("JAX",),
        axes="1 x tokens x V x d",
    ),
    "heads": Suite(
        "linear_cross_entropy, on other heads",
        cases.HEADS,
        loss.cross_entropy,
        ("JAX",),
        axes="1 x tokens x V x d",
    ),
    "decoding": Suite(
        f"Decoding step, {decoding.LAYERS} Llama-3-8B blocks",
        cases.DECODING,
        decoding.step,
        ("jaxgemm bf16", "JAX bf16"),
        axes=_BLOCK_AXES,
    ),
    "accelerate": Suite(
        "accelerate, on Llama-3-8B blocks in plain JAX",
        cases.ACCELERATE,
        accelerated.model,
        accelerated.PEERS,
        axes=_BLOCK_AXES,
    ),
    "models": Suite(
        "accelerate, on whole training steps",
        cases.MODELS,
        models.training_step,
        (models.PEER,),
        axes=_BLOCK_AXES,
    ),
    "tokens": Suite(
        f"accelerate, on decoding {models.DECODED_TOKENS} tokens",
        cases.WHOLE_DECODING,
        models.decoded_tokens,
        (models.PEER,),
        axes="batch x cache x MLP x width",
        one_at_a_time=True,
    ),
    "ensembles": Suite(
        "accelerate, on the gradients of MLPs under vmap",
        cases.ENSEMBLES,
        models.ensemble,
        (models.PEER,),
        axes="models x rows x in x out",
    ),
}
SUITES |= {
    name: SUITES[name]._replace(one_at_a_time=True)
    for name in ("portable", "portable-grouped", "moe", "loss", "decoding", "accelerate", "models")
}
