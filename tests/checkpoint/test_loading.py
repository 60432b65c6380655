"""`load_safetensors` on other libraries' checkpoints."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm import load_safetensors
from jaxgemm._checkpoint import file as container
from tests.checkpoint.files import (
    MANIFEST,
    SAMPLES,
    expected,
    join,
    sample,
    split,
    write,
    write_index,
    write_model,
)
from tests.reference import BF16, F16, F32, same_bits, to_float64

E4M3 = jnp.float8_e4m3fn
FORMAT_OF = {
    "deepseek_fp8": "fp8_128x128",
    "qwen_fp8_bf16_scale": "fp8_128x128",
    "fp8_e8m0_scale": "fp8_128x128",
    "gpt_oss_hf": "mxfp4",
    "modelopt_nvfp4": "nvfp4",
    "ct_nvfp4": "nvfp4",
    "ct_mxfp4": "mxfp4",
    "ct_mxfp8": "mxfp8",
}


def assert_is_sample(q, name):
    assert q.format == FORMAT_OF[name]
    np.testing.assert_allclose(jaxgemm.dequantize(q), expected(name), rtol=3e-7, strict=True)


@pytest.mark.parametrize("name", MANIFEST)
def test_files(name):
    loaded = load_safetensors(str(SAMPLES / f"{name}.safetensors"))
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(loaded))
    assert_is_sample(
        loaded.pop(MANIFEST[name]["prefix"] + ".weight" * (name != "gpt_oss_hf")), name
    )
    assert all(".input_" in key for key in loaded)


@pytest.mark.parametrize("name", MANIFEST)
def test_folders_with_parts_in_different_shards(tmp_path, name):
    norm = np.arange(4).astype(BF16)
    write_model(
        tmp_path, sample(name) | {"norm.weight": norm}, MANIFEST[name]["quantization_config"]
    )
    if "hf_quant_config" in MANIFEST[name]:
        (tmp_path / "hf_quant_config.json").write_text(
            json.dumps(MANIFEST[name]["hf_quant_config"])
        )
    loaded = load_safetensors(tmp_path)
    assert_is_sample(loaded["p" if name == "gpt_oss_hf" else "p.weight"], name)
    same_bits(loaded["norm.weight"], norm)


def test_shards_may_be_links_as_in_the_hugging_face_cache(tmp_path):
    (tmp_path / "shard.safetensors").symlink_to(SAMPLES / "ct_mxfp8.safetensors")
    key = MANIFEST["ct_mxfp8"]["prefix"] + ".weight"
    assert_is_sample(load_safetensors(tmp_path)[key], "ct_mxfp8")
    write_index(tmp_path, {key: "shard.safetensors"})
    assert_is_sample(load_safetensors(tmp_path)[key], "ct_mxfp8")


@pytest.mark.parametrize(
    ("name", "new_names", "key"),
    [
        ("gpt_oss_hf", {"p_blocks": "w.blocks", "p_scales": "w.scales"}, "w"),
        ("ct_mxfp8", {"p.weight": "weight", "p.weight_scale": "weight_scale_inv"}, "weight"),
        ("deepseek_fp8", {"p.weight_scale_inv": "p.weight_scale"}, "p.weight"),
        ("qwen_fp8_bf16_scale", {"p.weight_scale_inv": "p.weight_scale"}, "p.weight"),
    ],
)
def test_other_names(tmp_path, name, new_names, key):
    tensors = {new_names.get(old, old): x for old, x in sample(name).items()}
    assert_is_sample(load_safetensors(write(tmp_path / "w", tensors))[key], name)


def test_fp4_as_int8_and_as_f4(tmp_path):
    packed, scales = (sample("ct_mxfp4")[f"p.weight_{part}"] for part in ("packed", "scale"))
    path = write(tmp_path / "w", {"weight": packed.view(np.int8), "weight_scale_inv": scales})
    assert_is_sample(load_safetensors(path)["weight"], "ct_mxfp4")
    header, data = split(path.read_bytes())
    header["weight"] |= {"dtype": "F4", "shape": [40, 96]}
    (tmp_path / "f4").write_bytes(join(header, data))
    assert_is_sample(load_safetensors(tmp_path / "f4")["weight"], "ct_mxfp4")


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize(
    ("shape", "scales_shape"),
    [((6, 300), s) for s in ((), (1,), (1, 1), (6,), (6, 1), (6, 3))]
    + [((2, 6, 300), s) for s in ((2,), (2, 1, 1), (2, 6, 1))],
)
def test_per_channel_and_per_tensor_fp8(tmp_path, rng, dtype, shape, scales_shape):
    values = rng.standard_normal(shape).astype(E4M3)
    scales = np.asarray(rng.uniform(1, 2, scales_shape)).astype(dtype)
    path = write(tmp_path / "w", {"p.weight": values, "p.weight_scale": scales})
    q = load_safetensors(path)["p.weight"]
    factors = to_float64(scales).reshape(scales_shape + (1,) * (len(shape) - len(scales_shape)))
    if factors.shape[-1] > 1:
        factors = factors.repeat(128, -1)[..., :300]
    assert q.format == ("fp8_1x128" if scales_shape == (6, 3) else "fp8_row")
    np.testing.assert_array_equal(to_float64(jax.device_put(q)), to_float64(values) * factors)


def test_leaves_are_mapped_and_not_read(tmp_path):
    tensors = {
        "p.weight": np.zeros((4096, 4096), E4M3),
        "p.weight_scale": np.ones((4096, 1), np.float32),
        "embedding": np.zeros((2048, 4096), BF16),
    }
    path = write(tmp_path / "w", tensors)
    load_safetensors(path)  # So that imports are not counted.
    tracemalloc.start()
    loaded = load_safetensors(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1e6
    assert not any(leaf.flags.writeable for leaf in jax.tree.leaves(loaded))


def test_progress_shows_only_when_loading_is_slow(capsys, monkeypatch):
    monkeypatch.setattr(container, "QUIET_SECONDS", 600)
    load_safetensors(SAMPLES / "ct_mxfp4.safetensors")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(container, "QUIET_SECONDS", 0)
    load_safetensors(SAMPLES / "ct_mxfp4.safetensors")
    assert "Loading ct_mxfp4.safetensors: 100%" in capsys.readouterr().err
