"""The cases that each release has exported or tuned, by name."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from tests.reference import BF16, EXACT, F16, F32, FP8_SUM, ROUNDED_TO_BF16, TF32, relative_error
from tests.released import trees
from tests.released.arrays import E8M0, FORMATS, generator, quantized
from tests.released.builders import (
    F64,
    Case,
    Dense,
    Parameters,
    all_terms,
    axpy,
    complex_product,
    contraction,
    decoding,
    dequantizing,
    gram,
    grouped,
    grouped_gradient,
    joined_training,
    layer,
    loss,
    loss_with_accuracy,
    normed_training,
    product,
    quantizing,
    quantizing_integers,
    scaled,
    scheduled,
    training,
    with_residual,
)
from tests.released.layers import ACTIVATIONS


def operands(name):
    """A case's arguments, and the same in float64."""
    rng = generator(name)
    arguments, wide = zip(*(x.make(rng) for x in CASES[name].operands), strict=True)
    return arguments, wide


# For each family: its operands, its bound and its precision.
FAMILIES = {
    "half": (BF16, BF16, EXACT, None),
    "half_skewed": (BF16, BF16, EXACT, None),
    "vector": (BF16, BF16, EXACT, None),
    "light": (BF16, BF16, EXACT, None),
    "warp": (BF16, BF16, EXACT, None),
    "scalar": (BF16, BF16, EXACT, None),
    "tf32": (F32, F32, TF32, None),
    "tf32_skewed": (F32, F32, TF32, None),
    "tf32_unaligned": (F32, F32, TF32, None),
    "f32": (F32, F32, 1e-5, "highest"),
    "f64": (F64, F64, 1e-13, None),
    "f64_tall": (F64, F64, 1e-13, None),
    "fp8": ("mxfp8", "mxfp8", FP8_SUM, None),
    "fp8_block": ("fp8_1x128", "fp8_128x128", FP8_SUM, None),
    "fp8_rows": ("fp8_1x128", "fp8_1x128", FP8_SUM, None),
    "bf16_rows": ("fp8_1x128", "fp8_128x128", EXACT, "highest"),
    "weights4": (BF16, "mxfp4", EXACT, None),
    "weights8": (BF16, "mxfp8", EXACT, None),
    "half_swapped": (BF16, BF16, EXACT, None),
    "pingpong": (BF16, BF16, EXACT, None),
    "integers4": (BF16, scaled("int4_1x128", layout=2, zero_points=True), ROUNDED_TO_BF16, None),
    "integers8": (BF16, scaled("int8_1x64", zero_points=True), ROUNDED_TO_BF16, None),
    "fp8_weights4": ("fp8_1x128", scaled("mxfp4", layout=2), FP8_SUM, None),
    "fp8_integers4": ("fp8_1x128", scaled("int4_1x128", zero_points=True), FP8_SUM, None),
    "half_paced": (BF16, BF16, EXACT, None),
    "half_streamk": (BF16, BF16, EXACT, None),
    "one_part": (F32, F32, TF32, None),
    "two_parts": (F32, F32, 1e-5, "highest"),
    "small": (BF16, BF16, EXACT, None),
    "small_f32": (F32, F32, 1e-5, "highest"),
    "small_f64": (F64, F64, 1e-13, None),
    "tiny": (BF16, BF16, EXACT, None),
    "coarse_integers4": (BF16, scaled("int4_1x128", layout=2, zero_points=True), EXACT, None),
    "fp8_row_weights4": ("fp8_row", scaled("mxfp4", layout=2), FP8_SUM, None),
}


def family_of(kernel):
    return kernel.partition("_")[2].rpartition("_")[0]


def forced(kernel):
    family = family_of(kernel)
    a, b, bound, precision = FAMILIES[family]
    k = 289 if family.endswith(("skewed", "unaligned")) else 288
    return product(a, b, bound, (72, 136, k), kernel=kernel, precision=precision)


HALF, MX, LIGHT = "sm90_half_64x64", "sm90_fp8_128x128", "sm90_light_64x64"
VECTOR, WEIGHTS4 = "sm90_vector_1x8", "sm90_weights4_16x128"
PREPARED = scaled("mxfp4", layout=1)


def redone(m, n, k):
    """Each operand is large where the other is small, so only MX's exact route is right."""
    a, b = (scaled("mxfp8", exponents=np.resize([e, -e], k // 32)) for e in (20, -20))
    return product(a, b, FP8_SUM, (m, n, k), kernel=MX)


GEMM = {
    **{
        f"epilogue_{activation}": product(
            BF16, BF16, EXACT, terms=all_terms(72, 136), activation=activation, kernel=HALF
        )
        for activation in ACTIVATIONS
    },
    "bf16_result": product(
        BF16, BF16, EXACT, terms=all_terms(72, 136, BF16), preferred_element_type=BF16
    ),
    "f16": product(F16, F16, EXACT, preferred_element_type=F16),
    "alpha_for_each_member": product(
        BF16, BF16, EXACT, (3, 24, 40, 64), terms={"alpha": Dense(F32, (3, 1, 1))}
    ),
    "layout_mk_kn": contraction("mk,kn->mn", (72, 640), (640, 136)),
    "layout_km_nk": contraction("km,nk->mn", (640, 72), (136, 640)),
    "layout_swapped_result": contraction("km,kn->nm", (640, 72), (640, 136)),
    "layout_inner_batch": contraction("imjk,injk->ijmn", (2, 24, 3, 64), (2, 40, 3, 64)),
    "layout_inner_result": contraction("ijmk,ijkn->imjn", (2, 3, 24, 64), (2, 3, 64, 40)),
    "layout_shared": contraction("ikm,kn->imn", (3, 64, 24), (64, 40)),
    "padded": product(BF16, BF16, EXACT, (72, 136, 101), kernel=HALF),
    "padded_fp8": product(
        "fp8_1x128", "fp8_128x128", FP8_SUM, (72, 136, 201), kernel="sm90_fp8_block_64x64"
    ),
    "decoded": product("mxfp8_e5m2", "mxfp4", EXACT, kernel=HALF),
    "decoded_prepared": product(PREPARED, PREPARED, EXACT, kernel=HALF),
    "decoded_squares": product("fp8_128x128", "fp8_128x128", ROUNDED_TO_BF16, kernel=HALF),
    "factors": product("nvfp4", scaled("nvfp4", row_tensor_scale=True), EXACT, kernel=HALF),
    "row_factors": product(scaled("nvfp4", row_tensor_scale=True), "nvfp4", EXACT, kernel=HALF),
    "prepared_weights": product(BF16, PREPARED, EXACT, kernel=WEIGHTS4),
    "prepared_nvfp4": product(BF16, scaled("nvfp4", layout=1), EXACT, kernel=WEIGHTS4),
    "weights_first": product("mxfp4", BF16, EXACT, kernel=WEIGHTS4),
    "square_weights": product(BF16, "fp8_128x128", ROUNDED_TO_BF16, kernel="sm90_weights8_16x64"),
    "narrow_scales": product(
        scaled("fp8_1x128", scale_dtype=BF16),
        scaled("fp8_128x128", scale_dtype=E8M0),
        FP8_SUM,
        kernel="sm90_fp8_block_128x128",
    ),
    "vector_nvfp4": product("nvfp4", "nvfp4", EXACT, (2, 136, 288), kernel=VECTOR),
    "light_mxfp8": product("mxfp8", "mxfp8", EXACT, kernel=LIGHT),
    "cluster_m": scheduled(BF16, BF16, EXACT, (152, 168, 1168), HALF, cluster_m=2, band=2),
    "cluster_n": scheduled(BF16, BF16, EXACT, (152, 176, 1168), HALF, cluster_n=2, splits=2),
    "split": scheduled(BF16, BF16, EXACT, (152, 184, 1168), HALF, splits=8),
    "two_blocks": scheduled(BF16, BF16, EXACT, (152, 192, 1168), HALF, blocks_per_sm=2),
    "vector_split": scheduled(BF16, BF16, EXACT, (1, 136, 2048), VECTOR, splits=4),
    "scalar_team": scheduled(BF16, BF16, EXACT, (9, 4, 5, 64), "sm90_scalar_4x1", splits=8),
    "groups": grouped(BF16, BF16, EXACT, 272, HALF),
    "groups_padded": grouped(BF16, BF16, EXACT, 101, HALF),
    "groups_mapped": grouped(BF16, BF16, EXACT, 64, HALF, ((70, 0, 3), (1, 90, 9))),
    "groups_weights": grouped(BF16, scaled("nvfp4", layout=1), EXACT, 288, WEIGHTS4),
    "groups_fp8": grouped("fp8_1x128", "fp8_128x128", FP8_SUM, 256, "sm90_fp8_block_64x64"),
    "groups_vector": grouped(BF16, BF16, EXACT, 128, VECTOR),
    "groups_light": grouped(BF16, BF16, EXACT, 96, LIGHT),
    "groups_along_depth": grouped_gradient(136, HALF),
    "mx_mixed": product("mxfp8_e5m2", "mxfp4", FP8_SUM, (2, 72, 136, 288), kernel=MX),
    "mx_padded": product("mxfp4", "mxfp8", FP8_SUM, (72, 136, 100), kernel=MX),
    **{
        f"mx_epilogue_{activation}": product(
            "mxfp8", "mxfp8", FP8_SUM, terms=all_terms(72, 136), activation=activation, kernel=MX
        )
        for activation in ACTIVATIONS
    },
    "mx_redone": redone(72, 136, 256),
    # At these sizes the cost model gives the exact route clusters.
    "mx_redone_cluster_m": redone(1024, 2048, 1024),
    "mx_redone_cluster_n": redone(1024, 1024, 1024),
    "mx_cluster_m": scheduled("mxfp8", "mxfp8", FP8_SUM, (280, 296, 512), MX, cluster_m=2),
    "mx_cluster_n": scheduled(
        "mxfp8", "mxfp8", FP8_SUM, (136, 296, 4096), MX, cluster_n=2, splits=2
    ),
}

INT4 = scaled("int4_1x32", layout=2, zero_points=True)
INT8 = scaled("int8_1x128", zero_points=True, scale_dtype=F16)
INTEGERS4, PORTABLE4 = "sm90_integers4_16x128", "sm80_weights4_16x32"
ROUNDED = ROUNDED_TO_BF16


def widened(a, b, kernel):
    return product(a, b, FP8_SUM, (136, 136, 256), kernel=kernel)


def accumulated(a, b, c):
    """Nothing else needs this `c`, so the result takes its memory."""
    return jaxgemm.gemm(a, b, 2 * c, transpose_b=True, kernel=HALF)


def model_in_float64(params, x):
    heads = np.einsum("td,dhs->ths", x, params["heads"])
    x = x + np.einsum("ths,hsd->td", heads, params["merged"])
    return x @ (params["columns"] + params["rows"].T)


GEMM |= {  # Since 0.2.0.
    "v2_weights": product(BF16, scaled("mxfp4", layout=2), EXACT, kernel=WEIGHTS4),
    "v2_nvfp4_portable": product(BF16, scaled("nvfp4", layout=2), EXACT, kernel=PORTABLE4),
    "v2_decoded": product(*[scaled("mxfp4", layout=2)] * 2, EXACT, kernel=HALF),
    "int4_plain": product(BF16, "int4_1x64", ROUNDED, kernel=INTEGERS4),
    "int4_row": product(BF16, scaled("int4_row", zero_points=True), ROUNDED, kernel=INTEGERS4),
    "int4_ordered": product(BF16, INT4._replace(ordered=True), ROUNDED, kernel=INTEGERS4),
    "int4_portable": product(BF16, INT4, ROUNDED, kernel=PORTABLE4),
    "int8_portable": product(BF16, INT8, ROUNDED, kernel="sm80_weights8_16x32"),
    "int4_vector": product(BF16, INT4, ROUNDED, (1, 136, 288), kernel=VECTOR),
    "integers_decoded": product(INT4, INT8, ROUNDED, kernel=HALF),
    "integer_rows_decoded": product("int8_row", "int4_row", ROUNDED, kernel=HALF),
    "int4_second_decoded": product(
        "int8_1x64", INT4._replace(format="int4_1x64"), ROUNDED, kernel=HALF
    ),
    "row_weights": product(BF16, "fp8_row", ROUNDED, kernel="sm90_weights8_16x64"),
    "rows_by_rows": product("fp8_row", "fp8_row", FP8_SUM, kernel=MX),
    "rows_by_squares": product("fp8_row", "fp8_128x128", FP8_SUM, kernel="sm90_fp8_block_64x64"),
    "widened_mxfp4": widened("fp8_1x128", scaled("mxfp4", layout=2), "sm90_fp8_block_128x128"),
    "widened_int4": widened(
        "fp8_1x128", INT4._replace(format="int4_1x128", layout=0), "sm90_fp8_rows_128x128"
    ),
    "widened_int4_row": widened("fp8_row", scaled("int4_row", layout=2), MX),
    # FP8 cannot hold the odd blocks under the even ones' scale, and only the odd ones count.
    "widened_redone": widened(
        scaled("fp8_1x128", exponents=np.array([-20, 20])),
        scaled("mxfp4", exponents=np.repeat([12, -12], 4)),
        "sm90_fp8_block_128x128",
    ),
    "cluster_2x2": scheduled(BF16, BF16, EXACT, (152, 200, 1168), HALF, cluster_m=2, cluster_n=2),
    "in_place": Case(
        accumulated,
        lambda a, b, c: a @ b.T + 2 * c,
        (Dense(BF16, (72, 288)), Dense(BF16, (136, 288)), Dense(F32, (72, 136))),
        EXACT,
    ),
    "groups_integers": grouped(BF16, INT4, ROUNDED, 288, INTEGERS4),
    "groups_portable": grouped(BF16, BF16, EXACT, 80, "sm80_half_64x64"),
    "groups_portable_weights": grouped(BF16, INT4, ROUNDED, 160, PORTABLE4),
    # The model rounds to bf16 after each of its steps.
    "packed": Case(
        jaxgemm.accelerate(trees.model, where=trees.everything),
        model_in_float64,
        (Parameters("int4"), Dense(BF16, (3, 64))),
        1e-2,
    ),
}

ONE_PART, TWO_PARTS = "sm90_one_part_128x128", "sm90_two_parts_128x64"
HIGHEST = {"precision": "highest"}


def mirrored(dtype, bound, **options):
    terms = {"c": Dense(dtype, (264, 264))}
    options |= {"symmetric": True, "preferred_element_type": dtype}
    return product(dtype, dtype, bound, (2, 264, 264, 72), terms=terms, **options)


def repaired(bound, **options):
    """Each operand is large where the other is small, so that f16's range is too narrow."""
    case, gains = product(F32, F32, bound, **options), np.resize([2.0**25, 2.0**-25], 288)
    a, b = case.operands
    return case._replace(operands=(a._replace(gain=gains), b._replace(gain=1 / gains)))


# For each family that mirrors its result: its dtype, its bound, its options and its tiles.
MIRRORING = {
    "half": (BF16, EXACT, {}, "128x256 128x128 192x192"),
    "tf32": (F32, TF32, {}, "256x128 128x128"),
    "one_part": (F32, TF32, {}, "128x256"),
    "two_parts": (F32, 1e-5, HIGHEST, "128x128"),
}
GEMM |= {  # Since 0.3.0.
    **{
        name: mirrored(dtype, bound, **options)._replace(forced=(name,))
        for family, (dtype, bound, options, tiles) in MIRRORING.items()
        for name in (f"sm90_{family}_mirroring_{tile}" for tile in tiles.split())
    },
    "mirrored_by_a_pass": mirrored(BF16, EXACT, kernel=HALF),
    "gram_in_parts": gram(F32, 1e-5, **HIGHEST)._replace(
        forced=("sm90_two_parts_mirroring_128x128",)
    ),
    "parts_epilogue": product(
        F32, F32, 1e-5, terms=all_terms(72, 136), activation="silu", kernel=TWO_PARTS, **HIGHEST
    ),
    "one_part_repaired": repaired(TF32, kernel=ONE_PART),
    "two_parts_repaired": repaired(1e-5, kernel=TWO_PARTS, **HIGHEST),
    "groups_in_parts": grouped(F32, F32, TF32, 88, ONE_PART),
    "complex": complex_product(TF32, kernel=ONE_PART),
    "complex_conjugates": complex_product(
        1e-5, lambda x, y: jax.lax.complex(x, y).conj(), kernel=TWO_PARTS, **HIGHEST
    ),
    "real_by_complex": complex_product(1e-5, lambda x, _: x, kernel=TWO_PARTS, **HIGHEST),
    "stream_k": scheduled(
        BF16, BF16, EXACT, (264, 136, 4096), "sm90_half_streamk_128x256", splits=3
    ),
    "small_epilogue": product(
        BF16, BF16, EXACT, (9, 20, 24, 36), terms=all_terms(20, 24), kernel="sm80_small_16x16"
    ),
    "small_scaled": product("mxfp8", "mxfp4", EXACT, (9, 20, 24, 64), kernel="sm80_small_16x16"),
    "einsum_bf16": contraction("kbm,nkb->mbn", (150, 6, 40), (24, 150, 6), winner="einsum"),
    "einsum_float32": contraction(
        "nui,uv->nvi", (50, 21, 3), (21, 2), F32, bound=TF32, winner="einsum"
    ),
    **{
        name: contraction("abc,ade->bdce", (900, 7, 24), (900, 5, 40), result=BF16, forced=(name,))
        for name in ("sm90_pingpong_permuting_128x128", "sm90_pingpong_permuting_128x192")
    },
}

CONVERSIONS = {
    "quantize_mxfp8": quantizing("mxfp8", "up", BF16),
    "quantize_mxfp8_e5m2": quantizing("mxfp8_e5m2", "down", F16),
    "quantize_mxfp4": quantizing("mxfp4", "up", F32),
    "quantize_nvfp4": quantizing("nvfp4", "nearest", BF16),
    "quantize_nvfp4_rows": quantizing("nvfp4", "nearest", F32, (5, 1, 160)),
    "quantize_fp8_1x128": quantizing("fp8_1x128", "nearest", BF16),
    "quantize_fp8_128x128": quantizing("fp8_128x128", "up", F32),
    "quantize_columns": quantizing("mxfp4", "down", BF16, (2, 160, 136), axis=-2),
    **{f"dequantize_{format}": dequantizing(format, F32) for format in FORMATS},
    "dequantize_columns": dequantizing(scaled("mxfp8", transposed=True), BF16),
    "dequantize_row_scales": dequantizing(scaled("nvfp4", row_tensor_scale=True), F16),
    "dequantize_bf16_scales": dequantizing(scaled("fp8_1x128", scale_dtype=BF16), F32),
    "dequantize_e8m0_scales": dequantizing(scaled("fp8_128x128", scale_dtype=E8M0), F32),
    "quantize_fp8_row": quantizing("fp8_row", "nearest", BF16),
    "dequantize_fp8_row": dequantizing("fp8_row", F32),
    "dequantize_v2": dequantizing(scaled("mxfp4", layout=2), F32),
    "axpy_bf16": axpy(BF16),
    "axpy_f16": axpy(F16),
    "axpy_mapped": axpy(F32, batch=(3,)),
    "training_fp8_block": training("fp8_block", "fp8_1x128", "fp8_128x128"),
    "training_mxfp8": training("mxfp8", "mxfp8", "mxfp8"),
    # With no gradient, training rounds its own way in the plain quantize call.
    "training_forward": Case(
        lambda x, w: jaxgemm.quantized_dot_general("fp8_block")(x, w, (((1,), (1,)), ((), ()))),
        lambda x, w: quantized(x, "fp8_1x128", "up") @ quantized(w, "fp8_128x128", "up").T,
        (Dense(F32, (128, 256)),) * 2,
        FP8_SUM,
    ),
    "quantize_int4": quantizing_integers("int4_1x32", BF16, zero_points=False),
    "quantize_int4_zero_points": quantizing_integers("int4_1x128", F16, zero_points=True),
    "quantize_int8_row": quantizing_integers("int8_row", BF16, zero_points=True),
    "training_after_rms_norm": normed_training(BF16, has_bias=False),
    "training_after_layer_norm": normed_training(F32, has_bias=True),
    "training_joined": joined_training(),
}

# A family that is in no release yet needs no case.
KERNELS = {name: forced(name) for name in jaxgemm.kernels() if family_of(name) in FAMILIES}
FLOAT64 = {name: KERNELS.pop(name) for name in list(KERNELS) if "_f64_" in name} | {
    "f64_epilogue": product(F64, F64, 1e-13, terms=all_terms(72, 136, F64), activation="relu"),
    "f64_scalar": product(F64, F64, 1e-13, (9, 4, 5, 6), kernel="sm90_scalar_1x1"),
    "axpy_f64": axpy(F64, 1e-13),
    "f64_gram": gram(F64, 1e-13)._replace(forced=("sm90_f64_tall_64x64",)),
    "f64_einsum": contraction(
        "bix,iox->box", (5, 7, 40), (7, 6, 40), F64, F64, 1e-13, winner="einsum"
    ),
}

# The rows of the first operand are symbolic.
SYMBOLIC = {
    "any_rows": product(BF16, BF16, EXACT, (131, 24, 160), terms={"bias": Dense(F32, (24,))}),
    "any_rows_weights": product(BF16, PREPARED, EXACT, (131, 24, 160)),
    "any_rows_integers": product(BF16, INT4, ROUNDED, (131, 24, 160)),
    "any_rows_mx": product("mxfp8", "mxfp8", FP8_SUM, (131, 24, 160), kernel=MX),
}


FP8 = {"recipe": "fp8_block"}
GATINGS = (
    {},
    {"activation": "gelu"},
    {"activation": "gpt_oss", "limit": 1.3},
    {"activation": "relu"},
)
# For each family with a gate: its weights, the layer's options, and its tiles.
GATED = {
    "half": (BF16, {}, "128x256 128x128 64x128"),
    "fp8_block": ("fp8_128x128", FP8, "128x256 64x128"),
    "weights4": (scaled("mxfp4", layout=2), {}, "256x128 128x128 64x128 32x128 16x128 16x64"),
    "weights8": ("mxfp8", {}, "64x128 16x64"),
    "integers4": (INT4, {}, "256x128 64x128 16x128 16x64"),
    "integers8": (INT8, {}, "64x128 16x64"),
    "fp8_weights4": (scaled("mxfp4", layout=2), FP8, "128x128"),
    "fp8_integers4": (INT4._replace(format="int4_1x128"), FP8, "128x128"),
}
MANY = {"sizes": (900, 256, 264), "experts": 3, "trains": True}
LAYERS = {
    **{
        f"mlp_{family}_{tile}": layer(kind, [f"{family}_gated_{tile}"], **options, **GATINGS[i % 4])
        for family, (kind, options, tiles) in GATED.items()
        for i, tile in enumerate(tiles.split())
    },
    "mlp_nvfp4": layer("nvfp4", ["weights4_gated_16x64"]),
    "mlp_widened": layer(
        "mxfp4", ["fp8_block_gated_128x256", "fp8_block_128x128"], (136, 256, 256), **FP8
    ),
    **{
        f"mlp_training_{tile}": layer(
            BF16,
            [f"half_gated_{tile}", f"half_sloping_{tile}"],
            trains=True,
            **gating,
        )
        for tile, gating in (("128x256", {}), ("128x128", {"activation": "gpt_oss", "limit": 2}))
    },
    **{
        f"mlp_without_a_gate_{tile}": layer(
            BF16, [f"half_keeping_{tile}"], trains=True, gated=False, activation=activation
        )
        for tile, activation in (("128x256", "gelu"), ("128x128", "silu"))
    },
    **{
        f"mlp_fp8_training_{tile}": layer(
            BF16,
            ["fp8_block_gated_128x256", f"fp8_block_paired_{tile}"],
            (256, 256, 256),
            trains=True,
            **FP8,
            **gating,
        )
        for tile, gating in (("128x256", {}), ("128x128", {"activation": "gelu", "limit": 2}))
    },
    "mlp_residual": with_residual(layer(BF16, ["half_gated_64x128"], (40, 128, 256))),
    "moe": layer(BF16, ["half_gated_64x128", "half_64x64"], experts=4),
    "moe_widened": layer(
        INT4._replace(format="int4_1x128"),
        ["integers4_gated_16x128", "fp8_rows_128x128"],
        (136, 256, 256),
        experts=2,
        **FP8,
        **GATINGS[2],
    ),
    "mlp_widened_int4": layer(
        scaled("int4_row", zero_points=True),
        ["fp8_block_gated_128x256"],
        (136, 256, 256),
        **FP8,
        **GATINGS[2],
    ),
    "moe_mxfp4": layer(
        scaled("mxfp4", layout=2), ["weights4_gated_16x128"], experts=4, **GATINGS[2]
    ),
    "moe_fp8": layer("fp8_128x128", ["fp8_block_gated_128x256"], experts=4, **FP8),
    "moe_training": layer(BF16, ["half_scored_sloping_128x256", "half_paired_128x256"], **MANY),
    "moe_gathering": layer(
        BF16, ["half_gathering_sloping_128x256", "half_gathering_gated_128x256"], **MANY
    ),
    "moe_fp8_training": layer(
        BF16,
        ["fp8_block_gated_128x256", "fp8_block_paired_128x256"],
        **MANY | {"sizes": (300, 256, 256)},
        **FP8,
    ),
}

UNGATED = {"trains": True, "gated": False}
LAYERS |= {  # Since 0.3.0.
    **{
        f"mlp_ungated_{tile}": layer(
            BF16,
            [f"half_activating_{tile}", f"half_differentiating_{tile}"],
            **UNGATED,
            activation=activation,
        )
        for tile, activation in (("128x256", "gelu_exact"), ("128x128", "relu"))
    },
    **{
        f"mlp_fp8_ungated_{tile}": layer(
            BF16,
            [f"fp8_block_activating_{tile}", *more],
            (256, 256, 256),
            **UNGATED,
            **FP8,
            activation="gelu",
        )
        for tile, more in (
            ("128x256", ["fp8_block_differentiating_128x256", "fp8_block_transposing_128x256"]),
            ("128x128", []),
        )
    },
    **{
        f"mlp_coarse_integers4_{tile}": layer(
            INT4._replace(format="int4_1x128"), [f"coarse_integers4_gated_{tile}"]
        )
        for tile in ("16x128", "16x64")
    },
    "mlp_fp8_biases": layer(BF16, ["fp8_block_gated_128x256"], (256, 256, 256), trains=True, **FP8),
    "moe_fp8_narrow": layer(
        BF16, ["fp8_block_gated_128x256"], **MANY | {"sizes": (300, 256, 256)}, **FP8
    ),
    "mlp_large_residual": with_residual(layer(BF16, ["half_residual_128x256"], (136, 256, 256))),
    "fp8_residual": product(
        "fp8_1x128",
        "fp8_128x128",
        FP8_SUM,
        terms={"c": Dense(BF16, (72, 136), 16)},
        preferred_element_type=BF16,
    )._replace(forced=("sm90_fp8_block_residual_128x256",)),
    "moe_fp8_gathering": layer(
        BF16,
        ["fp8_block_gathering_128x256", "fp8_block_gated_gathering_128x256"],
        **MANY | {"sizes": (300, 256, 384)},
        **FP8,
    ),
    **{
        f"moe_unsorted_{name}": layer(kind, (), (3, 256, 160), experts=4, **options)
        for name, kind, options in (
            ("dense", BF16, {}),
            ("mxfp4", scaled("mxfp4", layout=2), GATINGS[2]),
            ("nvfp4", "nvfp4", {}),
            ("int4", INT4, {}),
            ("fp8", "fp8_128x128", FP8),
        )
    },
    "loss": loss("half_exponentiating_128x256", z_loss=0.01, label_smoothing=0.1),
    "loss_capped": loss("pingpong_exponentiating_128x128", softcap=3.0),
    "loss_alone": loss("half_exponentiating_128x256", trains=False),
    "loss_with_accuracy": loss_with_accuracy("sm90_pingpong_exponentiating_128x128"),
    "loss_fp8": loss("fp8_block_exponentiating_128x256", **FP8),
    "loss_fp8_capped": loss("fp8_block_exponentiating_128x128", softcap=3.0, **FP8),
    "decoding_rms_norm": decoding(INT4, has_bias=False),
    "decoding_layer_norm": decoding(scaled("mxfp4", layout=2), has_bias=True),
    "decoding_side_by_side": decoding(INT4, has_bias=False, widths=(256, 128, 128)),
}

EXPORTS = {
    "layers": LAYERS,
    "kernels": KERNELS,
    "gemm": GEMM,
    "conversions": CONVERSIONS,
    "float64": FLOAT64,
    "symbolic": SYMBOLIC,
}

TUNED = {
    "tuned_dense": scheduled(
        BF16, BF16, EXACT, (256, 384, 512), HALF, cluster_m=2, splits=2, band=4, blocks_per_sm=2
    ),
    "tuned_highest": product(F32, F32, 1e-5, precision="highest", winner="xla"),
    "tuned_batch": scheduled(F16, F16, EXACT, (9, 24, 40, 64), "sm80_half_128x128"),
    "tuned_mx": scheduled("mxfp8", "mxfp4", FP8_SUM, (8, 136, 288), MX),
    "tuned_prepared": scheduled(BF16, PREPARED, EXACT, (8, 136, 288), "sm90_weights4_256x128"),
    "tuned_narrow_scales": scheduled(
        scaled("fp8_1x128", scale_dtype=BF16),
        scaled("fp8_128x128", scale_dtype=E8M0),
        FP8_SUM,
        (8, 136, 288),
        "sm90_fp8_block_256x128",
    ),
    "tuned_epilogue": product(
        BF16,
        BF16,
        EXACT,
        (8, 136, 288),
        terms=all_terms(8, 136),
        activation="gelu",
        winner={"kernel": "sm90_half_192x192"},
    ),
    "tuned_v2": scheduled(BF16, scaled("nvfp4", layout=2), EXACT, (8, 136, 288), PORTABLE4),
    "tuned_zero_points": scheduled(BF16, INT8, ROUNDED, (8, 136, 288), "sm90_integers8_128x128"),
    "tuned_rows": scheduled("fp8_row", "fp8_row", FP8_SUM, (8, 136, 288), "sm90_fp8_256x128"),
    "tuned_2x2": scheduled(
        BF16, BF16, EXACT, (400, 384, 512), "sm90_half_swapped_96x64", cluster_m=2, cluster_n=2
    ),
    "tuned_groups": grouped(BF16, "mxfp4", EXACT, 512, "sm90_weights4_256x128"),
    "tuned_groups_along_depth": grouped_gradient(64, "sm90_half_256x128"),
    "tuned_einsum": contraction("kbm,nkb->mbn", (90, 6, 40), (24, 90, 6), winner="einsum"),
    "tuned_training": training("fp8_block", "fp8_1x128", "fp8_128x128")._replace(
        winner={"kernel": "sm90_fp8_block_256x128"}
    ),
}


def is_scaled(x):
    return isinstance(x, jaxgemm.ScaledArray)


def errors_and_bounds(name, results):
    """Of each of a case's results. A 16-bit one is allowed its own rounding on top."""
    actual = jax.tree.leaves(results, is_leaf=is_scaled)
    expected = jax.tree.leaves(CASES[name].reference(*operands(name)[1]))
    for out, wanted in zip(actual, expected, strict=True):
        is_half = not is_scaled(out) and out.dtype.itemsize == 2
        rounding = float(jnp.finfo(out.dtype).eps) / 2 if is_half else 0
        yield relative_error(out, wanted), CASES[name].bound + rounding


CASES = {name: case for cases in (*EXPORTS.values(), TUNED) for name, case in cases.items()}
