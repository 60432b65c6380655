"""Under every scheme, a setting or a tensor that could change the numbers is never ignored."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxgemm import load_safetensors, load_weights
from tests.checkpoint.files import MANIFEST, join, sample, split, write, write_model
from tests.checkpoint.test_integers import FOLDERS, KEY, config_of
from tests.reference import to_float64

FLOATS = "deepseek_fp8", "modelopt_nvfp4", "ct_mxfp4"
INTEGERS = "gptq_v1_int4_sym_g128", "awq_gemm_int4_g128", "ct_w4a16_sym_g128"
ONE, VECTOR = np.ones(1, np.float32), np.full(32, 2, np.float32)
each_scheme = pytest.mark.parametrize("name", FLOATS + INTEGERS)


def model(name):
    """A sample's tensors, under the prefix `p`, and its config."""
    if name in MANIFEST:
        return sample(name), MANIFEST[name]["quantization_config"]
    tensors = load_file(FOLDERS / name / "model.safetensors")
    prefix = KEY.removesuffix(".weight")
    return {key.replace(prefix, "p"): x for key, x in tensors.items()}, config_of(name)


def assert_refused(path, message):
    for load in (load_safetensors, lambda path: load_weights(path, like={})):
        with pytest.raises(ValueError) as caught:
            load(path)
        assert message in str(caught.value).replace(str(path), "").partition("jaxgemm reads")[0]


@each_scheme
def test_unknown_settings(tmp_path, name):
    tensors, config = model(name)
    for change, message in [
        ({"scale_offset": 3}, "'scale_offset' to 3"),
        ({"weight_scale_semantics": "inverse"}, "inverse"),
        ({"rotation_config": {"block_size": 32}}, "rotated"),
        ({"spinquant_config": {"r4": True}}, "rotated"),
        ({"dynamic": {"p": {"rotation": "hadamard"}}}, "rotated"),
        ({"config_groups": {"0": {"weights": {"codebook": "nf4"}}}}, "codebook"),
        ({"quantized_layers": {"p": {"quant_algo": "NVFP4_SVD"}}}, "NVFP4_SVD"),
        ({"scale_fmt": "log2"}, "log2"),
        ({"format": "tiled"}, "tiled"),
        ({"quant_method": "aqlm"}, "AQLM"),
        ({"quant_method": "auto-round", "packing_format": "mlx"}, "AutoRound's 'mlx'"),
        ({"quant_method": None, "desc": "x"}, "desc" if "modelopt" in name else "no quant_method"),
    ]:
        assert_refused(write_model(tmp_path, tensors, config | change), message)


@each_scheme
def test_unknown_tensors(tmp_path, name):
    tensors, config = model(name)
    for other in [
        *("p.weight_chan_scale", "p.scale", "p.weight_offset", "p.input_scale", "p.perm"),
        *("p.lora_A.weight", "p.R4_input.weight", "mlp.act.scales", "mlp.gelu_impl.scales"),
        "norm.smooth_scale",
    ]:
        assert_refused(write_model(tmp_path, tensors | {other: VECTOR}, config), other)


@each_scheme
def test_harmless_settings_and_tensors(tmp_path, name):
    tensors, config = model(name)
    wanted = to_float64(load_safetensors(write_model(tmp_path, tensors, config))["p.weight"])
    config = config | {
        "modules_to_not_convert": ["lm_head"],
        "activation_scheme": "static",
        "kv_cache_scheme": {"num_bits": 8, "type": "int"},
        "damp_percent": 0.01,
        "exllama_config": {"version": 1},
        "autoround_version": "0.4.5",
        "extra_config": {"gate": {"bits": 16, "data_type": "float"}},
        "rotation": None,
        "transform_config": {},
        "a_feature_that_is_off": False,
    }
    others = {"p.bias": VECTOR, "p.input_scale": ONE, "p.k_scale": ONE, "p_norm.weight": VECTOR}
    loaded = load_safetensors(write_model(tmp_path, tensors | others, config))
    assert others.keys() < loaded.keys()
    np.testing.assert_array_equal(to_float64(loaded["p.weight"]), wanted)


INVERSE = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}


@pytest.mark.parametrize(
    ("file", "contents"),
    [
        ("config.json", {"quantization_config": INVERSE}),
        ("config.json", {"thinker_config": {"text_config": {"quantization_config": INVERSE}}}),
        ("quantize_config.json", INVERSE),
        ("quantization_config.json", INVERSE),
    ],
)
def test_every_config_beside_quantized_weights_is_read(tmp_path, file, contents):
    (tmp_path / file).write_text(json.dumps(contents))
    assert_refused(write(tmp_path / "any_name.safetensors", sample("deepseek_fp8")), "inverse")
    assert_refused(tmp_path, "inverse")
    assert load_safetensors(write(tmp_path / "adapter.safetensors", {"a": ONE})) == {"a": ONE}


def test_the_config_in_a_header_is_read(tmp_path):
    header, data = split(write(tmp_path / "w", sample("deepseek_fp8")).read_bytes())
    header["__metadata__"] = {"quantization_config": json.dumps(INVERSE)}
    (tmp_path / "w").write_bytes(join(header, data))
    assert_refused(tmp_path / "w", "inverse")


def test_codes_that_were_widened_keep_their_scales(tmp_path):
    tensors = {key: x.astype(np.float32) for key, x in sample("deepseek_fp8").items()}
    assert_refused(write(tmp_path / "w", tensors), "is not quantized, but has the scales")


def test_mlx_is_named(tmp_path):
    config = {"group_size": 64, "bits": 4, "mode": "affine", "gate": {"bits": 8}}
    assert_refused(write_model(tmp_path, {"a": ONE}, config), "scheme, MLX")
