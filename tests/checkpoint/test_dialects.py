"""Known layouts under other writers' names, and scales that cover more than a block."""

import json
import shutil

import numpy as np
import pytest

from jaxgemm import dequantize, load_weights
from jaxgemm._spec.formats import BF16, E4M3, E8M0
from tests.checkpoint.files import expected, sample, write_model
from tests.checkpoint.test_integers import FOLDERS, config_of
from tests.reference import same_bits, to_float64

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MX = {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "group_size": 32, "symmetric": None}
MX |= {"scale_format": "e8m0", "scale_type": "float", "observer_cls": "PerBlockMXObserver"}
QUARK = {
    "quant_method": "quark",
    "quant_mode": "eager_mode",
    "exclude": ["lm_head"],
    "algo_config": [{"name": "autosmoothquant"}],
    "global_quant_config": {"weight": MX, "input_tensors": MX | {"is_dynamic": True}, "bias": None},
    "layer_quant_config": {"*attn*": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}}},
    "export": {"pack_method": "reorder", "weight_format": "real_quantized", "min_kv_scale": 0.0},
    "version": "0.11",
}


def renamed(folder, name, **settings):
    shutil.copy(FOLDERS / name / "model.safetensors", folder)
    config = {key: config_of(name)[key] for key in ("bits", "group_size")} | settings
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


@pytest.mark.parametrize(
    ("name", "method", "settings"),
    [
        ("awq_gemm_int4_g128", "awq_marlin", {"version": "gemm"}),
        ("awq_gemm_int4_g128", "auto-round", {"packing_format": "auto_round:auto_awq"}),
        ("gptq_v1_int4_sym_g128", "gptq_marlin", {"sym": True}),
        ("gptq_v1_int4_sym_g128", "auto-round", {"extra_config": {"head": {"bits": 16}}}),
        ("gptq_v1_int4_sym_g128", "intel/auto-round", {"backend": "auto_round:gptq:exllamav2"}),
        (
            "gptq_v1_int4_asym_g32_desc_act",
            "auto-round",
            {"packing_format": "auto_round:auto_gptq", "sym": False},
        ),
    ],
)
def test_a_known_layout_under_another_method(tmp_path, name, method, settings):
    loaded = load_weights(renamed(tmp_path, name, quant_method=method, **settings))
    key = "model.layers.0.mlp.up_proj.weight"
    same_bits(dequantize(loaded[key]), dequantize(load_weights(FOLDERS / name)[key]))


def test_autorounds_own_packing_stores_zero_points_as_they_are(tmp_path):
    name, settings = "gptq_v1_int4_asym_g32_desc_act", {"quant_method": "auto-round", "sym": False}
    own, older = (
        next(iter(load_weights(renamed(tmp_path, name, **settings, packing_format=x)).values()))
        for x in ("auto_round", "auto_round:auto_gptq")
    )
    same_bits(own.zero_points + 1, older.zero_points)


def quark_tensors():
    return {name.removesuffix("_packed"): x for name, x in sample("ct_mxfp4").items()}


def test_quarks_mxfp4(tmp_path):
    loaded = load_weights(write_model(tmp_path, quark_tensors(), QUARK))["p.weight"]
    assert loaded.format == "mxfp4"
    np.testing.assert_array_equal(to_float64(loaded), expected("ct_mxfp4"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algo_config": [{"name": "quarot"}]}, "quarot"),
        ({"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
        ({"export": {"tiles": 4}}, "tiles"),
        ({"export": 3}, "export must be a JSON object"),
        ({"global_quant_config": {"weight": MX | {"dtype": "uint4"}}}, "uint4"),
        ({"global_quant_config": {"weight": MX | {"ch_axis": 0}}}, "axis 0"),
        ({"global_quant_config": {"weight": MX | {"is_scale_quant": True}}}, "is_scale_quant"),
        ({"global_quant_config": {"weight": [MX, MX]}}, "several stages"),
        ({"layer_quant_config": {"x": {"weight": MX, "bias": MX}}}, "bias"),
    ],
)
def test_what_else_quark_writes_is_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        load_weights(write_model(tmp_path, quark_tensors(), QUARK | change))


@pytest.mark.parametrize("shape", [(64, 96), (70, 100)])
def test_fp8_in_squares_of_32(tmp_path, rng, shape):
    codes, scales = rng.standard_normal(shape).astype(E4M3), 2.0 ** rng.integers(-9, 9, (3, 4))
    scales = scales[: -(-shape[0] // 32), : -(-shape[1] // 32)]
    tensors = {"p.weight": codes, "p.scale": scales.astype(E8M0)}
    config = BLOCK_FP8 | {"weight_block_size": [32, 32]}
    loaded = load_weights(write_model(tmp_path, tensors, config))["p.weight"]
    factors = np.kron(scales, np.ones((32, 32)))[: shape[0], : shape[1]]
    np.testing.assert_array_equal(to_float64(loaded), to_float64(codes) * factors)
    with pytest.raises(ValueError, match="do not fit"):
        load_weights(write_model(tmp_path, tensors))


def test_a_tables_shards_share_its_scale(tmp_path, rng):
    shards = {f"t.shard_{i}.weight": rng.standard_normal((5, 160)).astype(E4M3) for i in range(2)}
    tensors = shards | {"t.weight_scale": np.array([0.375], BF16)}
    loaded = load_weights(write_model(tmp_path, tensors, BLOCK_FP8))
    assert loaded.keys() == shards.keys()
    for name, codes in shards.items():
        np.testing.assert_array_equal(to_float64(loaded[name]), 0.375 * to_float64(codes))
    with pytest.raises(ValueError, match="missing"):
        load_weights(write_model(tmp_path, shards | {"t.weight_scale": np.ones(5, BF16)}))
