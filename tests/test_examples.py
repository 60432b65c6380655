"""Each example runs from its entry point. `make demo` runs the quickstart."""

import argparse
import functools
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import jaxgemm
from benchmarks import generating
from jaxgemm._cuda import library
from tests.gpu_compiler import compiled_for_gpu, needs_plugin
from tests.reference import assert_close, to_float64

EXAMPLES = Path(__file__).parents[1] / "examples"


def load(name, run_name=None):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=run_name)


def test_block_scaled(capsys):
    example = load("block_scaled", "__main__")
    output = capsys.readouterr().out
    assert output.count("scales: ok") == 2
    assert all(f"\n{format} " in output for format in example["FORMATS"])


def test_moe_learns_its_task_in_fp8_too_and_keeps_it_in_mxfp4():
    losses = load("moe")["main"]()
    assert losses["bf16"] < losses["mxfp4"] < losses["untrained"] / 4
    assert losses["fp8_block"] == pytest.approx(losses["bf16"], rel=0.05)
    assert losses["expert-parallel"] == pytest.approx(losses["mxfp4"], rel=1e-2)


def test_muon_trains_as_optax_does():
    untrained, theirs, ours = load("muon")["main"](steps=40).values()
    assert theirs < untrained / 3
    assert ours == pytest.approx(theirs, rel=0.01)


def test_evolution_keeps_the_accuracy_of_complex64():
    figures = load("evolution")["main"](qubits=10 if jax.default_backend() == "gpu" else 5)
    assert 0 < figures["jaxgemm, highest"][1] <= 1.5 * figures["JAX, highest"][1] < 1e-5


def test_tuning(tmp_path):
    # In a process of its own, so that what it tunes reaches no other test.
    environment = os.environ | {"JAXGEMM_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "examples.tuning"]
    output = subprocess.check_output(command, cwd=EXAMPLES.parent, env=environment, text=True)
    assert "The tuned gradient differs from the first by" in output


@pytest.mark.network
@pytest.mark.optimized
def test_gpt2(capsys):
    load("gpt2")["main"](["--formats", "mxfp8", "--tokens", "2"])
    rows = [line.split(maxsplit=4) for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[0] for row in rows] == ["float32", "bfloat16", "mxfp8"]
    assert [float(row[1]) for row in rows] == pytest.approx([25.3] * 3, rel=0.05)
    assert rows[0][4] == "' to learn'"


def test_gpt2_on_a_small_random_model():
    example = load("gpt2")
    config = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 16, "vocab_size": 50}
    dense = example["GPT2"](config, jnp.float32, nnx.Rngs(0))
    model = jaxgemm.flax.quantize_weights(dense, "mxfp8")
    assert example["megabytes"](model.h) < 0.3 * example["megabytes"](dense.h)

    prompt = jnp.array([3, 1, 4, 1])
    generated, _ = example["generate"](model, prompt, 3)
    tokens = jnp.array([*prompt, *generated])
    logits = example["logits_of"](model, tokens)
    assert logits[3:-1].argmax(-1).tolist() == generated
    assert_close(logits, to_float64(example["logits_of"](dense, tokens)), 0.1)


def write_awq(source, target, block):
    """Writes a model's folder again, with its layers' weights in AWQ's layout."""

    def words(codes):
        fields = (np.asarray(codes).astype(np.int32).T + 8).reshape(codes.shape[1], -1, 8)
        return np.bitwise_or.reduce(
            fields[..., [0, 2, 4, 6, 1, 3, 5, 7]] << 4 * np.arange(8, dtype=np.int32), -1
        )

    tensors = {}
    for name, x in jaxgemm.load_safetensors(source).items():
        if name.endswith("_proj.weight"):
            q, prefix = (
                jaxgemm.quantize(x, f"int4_1x{block}", zero_points=True),
                name.removesuffix("weight"),
            )
            tensors |= {
                f"{prefix}qweight": words(q.values),
                f"{prefix}qzeros": words(q.zero_points),
            }
            name, x = f"{prefix}scales", q.scales.T.astype(jnp.float16)
        tensors[name] = x
    save_file(
        {name: np.ascontiguousarray(x) for name, x in tensors.items()}, target / "model.safetensors"
    )
    awq = {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": block,
        "zero_point": True,
    }
    config = json.loads((source / "config.json").read_bytes()) | {"quantization_config": awq}
    (target / "config.json").write_text(json.dumps(config))


def write_llama(folder):
    """Writes a small random model as transformers would, with a token for each ASCII character."""
    width, hidden, layers, vocabulary = 128, 192, 2, 128
    shapes = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        **{f"self_attn.{name}_proj": (width, width) for name in "qo"},
        **{f"self_attn.{name}_proj": (width // 2, width) for name in "kv"},
        **{f"mlp.{name}_proj": (hidden, width) for name in ("gate", "up")},
        "mlp.down_proj": (width, hidden),
    }
    for i in range(layers):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": random.normal("norm" in name, 0.05, shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    }
    characters = {chr(code): code for code in range(vocabulary)}
    tokenizer = {"version": "1.0", "model": {"type": "BPE", "vocab": characters, "merges": []}}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.network
@pytest.mark.optimized
def test_llama(capsys):
    from huggingface_hub import errors, snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            pytest.skip(f"the hub does not supply {name}: {cause}")
        raise

    perplexity = load("llama")["main"]([name, "--tokens", "3"])
    assert perplexity == pytest.approx(8.4, rel=0.02)  # As in transformers.
    assert "a language is to immerse yourself" in capsys.readouterr().out


def test_llama_on_a_small_random_model_and_through_awq(tmp_path_factory, tmp_path):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")
    example, source = load("llama"), tmp_path_factory.mktemp("llama")
    write_llama(source)
    dense, quantized = (
        example["main"]([str(source), "--tokens", "2", *more])
        for more in ([], ["--format", "mxfp8"])
    )
    assert quantized != dense
    assert quantized == pytest.approx(dense, rel=0.05)
    how = ["--format", "mxfp8", "--calibrate", str(example["TEXT"])]
    calibrated = example["main"]([str(source), "--tokens", "2", *how])
    assert calibrated != quantized and calibrated == pytest.approx(dense, rel=0.05)

    write_awq(source, tmp_path, 64)
    config, tokens = example["read_config"](tmp_path), jnp.arange(100, 108)
    plain = functools.partial(example["forward"], config)
    direct = jaxgemm.quantize_weights(
        plain,
        example["load"](source, config),
        *(tokens, example["empty_cache"](config, 8), 0),
        format="int4_1x64",
        zero_points=True,
        where=lambda path, _: path[0] == "layers",
    )
    logits_of = functools.partial(example["logits_of"], config, jaxgemm.accelerate(plain))
    loaded = example["load"](tmp_path, config)
    assert_close(logits_of(loaded, tokens), to_float64(logits_of(direct, tokens)))


def test_llama_continues_each_prompt_of_a_batch_as_it_would_alone(tmp_path):
    write_llama(tmp_path)
    example = load("llama")
    config = example["read_config"](tmp_path)
    params = jax.tree.map(lambda x: x.astype(jnp.float32), example["load"](tmp_path, config))
    # In float32 no near tie falls another way.
    example["empty_cache"].__globals__["BF16"] = jnp.float32
    plain, prompts = functools.partial(example["forward"], config), [[5, 9, 70, 3], [41]]
    answers, _ = example["generate"](config, plain, params, prompts, 3)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = example["logits_of"](config, plain, params, jnp.array(prompt + answer))
        assert logits.argmax(-1)[len(prompt) - 1 : -1].tolist() == answer


@needs_plugin
@pytest.mark.library
@pytest.mark.hopper
@pytest.mark.parametrize("is_mapped", [False, True])
def test_llama_decodes_in_chains_and_copies_no_cache(is_mapped):
    library.register()
    example, sizes = (
        load("llama"),
        argparse.Namespace(width=1024, hidden=1024, layers=2, vocabulary=64),
    )
    config, batch = generating.config_of(sizes), 16
    params = jax.eval_shape(lambda: generating.random_parameters(sizes))
    cache = jax.eval_shape(lambda: example["empty_cache"](config, 1000, batch))
    step = jaxgemm.accelerate(
        functools.partial(example["forward"], config), where=lambda *_: "dense"
    )
    if is_mapped:
        step = jax.vmap(step, (None, 0, 0, 0))
        cache = jax.eval_shape(lambda all: jax.tree.map(lambda x: x[:, None], all), cache)
    data = jnp.zeros((batch, 1), int), cache, jnp.zeros(batch, int)
    compiled = compiled_for_gpu(step, params, *data, donate_argnums=2)
    assert compiled.as_text().count(f'"{library.CHAIN}"') == sizes.layers + 1
    assert compiled.memory_analysis().temp_size_in_bytes < cache[0][0].size


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


def llama_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | changes))
    return load("llama")["read_config"](folder)


def test_llama_prefers_rope_scaling(tmp_path):
    scaling, theta = LLAMA3 | {"original_max_position_embeddings": 16}, {"rope_theta": 500}
    configs = (
        {"rope_parameters": scaling | theta},
        {"rope_parameters": {"rope_type": "default"} | theta, "rope_scaling": scaling},
        {"rope_scaling": LLAMA3, "max_position_embeddings": 16} | theta,
        {"rope_scaling": LLAMA3, "original_max_position_embeddings": 16} | theta,
    )
    rotate, inputs = load("llama")["rotate"], (jnp.ones((4, 1, 16)), jnp.arange(4))
    first, *others = (rotate(llama_config(tmp_path, **x), *inputs) for x in configs)
    assert all((x == first).all() for x in others)
    assert (rotate(llama_config(tmp_path, **theta), *inputs) != first).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_theta": 1}, "rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"rope_parameters": {"full_attention": LLAMA3}}, "full_attention"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_interleaved": True}, "rope_interleaved"),
    ],
)
def test_llama_stops_at_settings_that_it_lacks(tmp_path, changes, message):
    with pytest.raises(SystemExit, match=message):
        llama_config(tmp_path, **changes)


def test_llama_names_a_file_that_it_cannot_read(tmp_path):
    example, config = load("llama"), tmp_path / "config.json"
    config.write_text('{"model_type": "llama",}')
    with pytest.raises(SystemExit, match=r"config\.json is not valid JSON.*line 1"):
        example["read_config"](tmp_path)
    (text := tmp_path / "text.txt").write_text("A café.", "cp1252")
    with pytest.raises(SystemExit, match=r"text\.txt as UTF-8"):
        example["read_tokens"](SimpleNamespace(encode=None), text, 8)


def test_llama_reads_every_stored_weight(tmp_path):
    write_llama(tmp_path)
    example, tensors = load("llama"), jaxgemm.load_safetensors(tmp_path)
    table = tensors.pop(name := "model.embed_tokens.weight")

    def params(more):
        jaxgemm.save_safetensors(tmp_path / "model.safetensors", tensors | more)
        return example["load"](tmp_path, example["read_config"](tmp_path))

    assert (params({name: table, "lm_head.weight": -table})["head"] == -table).all()
    for tied in (params({name: table, "lm_head.weight": table}), params({"lm_head.weight": table})):
        assert "head" not in tied and (tied["embedding"] == table).all()
    with pytest.raises(SystemExit, match=r"input_layernorm\.bias"):
        params({name: table, "model.layers.1.input_layernorm.bias": table[0]})


def test_dense(capsys):
    load("dense", "__main__")
    output = capsys.readouterr().out
    assert output.count(": ok") == 7 and "axpy in place: ok, float64" in output


@pytest.fixture(scope="module")
def training():
    return load("train_transformer")


def test_each_recipe_learns(training, tmp_path):
    sizes = ["--steps", "40", "--batch", "2", "--width", "32", "--layers", "1"]
    curves = training["main"]([*sizes, "--plot", str(tmp_path / "loss.svg")])
    assert curves["fp8_block"] != curves["bf16"] != curves["mxfp8"]
    assert all(curve[40] < 0.9 * curve[4] for curve in curves.values())
    assert "fp8_block" in (tmp_path / "loss.svg").read_text()


def test_held_out_text_is_never_trained_on(training, rng):
    batches, held_out = training["split_into_batches"](rng.bytes(6500), 100, 2)
    assert (batches.shape, held_out.shape) == ((100, 2, 65), (5, 2, 65))
    seen, unseen = ({bytes(row) for row in x.reshape(-1, 65)} for x in (batches, held_out))
    assert len(seen) == 90 and not seen & unseen
    with pytest.raises(SystemExit, match="lower --batch"):
        training["split_into_batches"](b"too short", 100, 2)
