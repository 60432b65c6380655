"""A Llama or Qwen model in plain JAX, which `jaxgemm.accelerate` runs as it is.

It loads a Hugging Face name or folder (bf16, FP8, AWQ or GPTQ), optionally quantizes and
calibrates it, continues a batch of prompts, and prints memory, speed and perplexity.
Needs `pip install huggingface_hub tokenizers`.
"""

import argparse
import functools
import json
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgemm

BF16, F32 = jnp.bfloat16, jnp.float32
MODEL_TYPES = ("llama", "qwen2", "qwen3")
FULL = "full_attention"
ROPE_KEYS = {
    *("type", "rope_type", "rope_theta", "partial_rotary_factor", "factor"),
    *("low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
UNSUPPORTED = (
    *("use_sliding_window", "rope_interleaved"),
    *("attn_logit_softcapping", "final_logit_softcapping", "auto_map"),
)
LAYER_TENSOR = re.compile(
    r"((input|post_attention)_layernorm|self_attn\.[qk]_norm)\.weight"
    r"|(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj\.(weight|bias)"
)
# Abraham Lincoln's Gettysburg Address (1863), which is in the public domain.
TEXT = Path(__file__).with_name("gettysburg_address.txt")
MOST_SCORED = 2048  # Tokens of `--text`.
WINDOW, MOST_CALIBRATED = 512, 16384  # Tokens of `--calibrate`.

# The model. Nothing here knows of jaxgemm, or that a weight may be quantized.


def linear(p, name, x):
    y = x @ p[f"{name}.weight"].T
    return y + p[f"{name}.bias"] if f"{name}.bias" in p else y


def normalize(config, gain, x):
    wide = x.astype(F32)
    wide *= lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + config["rms_norm_eps"])
    return gain * wide.astype(x.dtype)


def head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def rope_of(config):
    """As in transformers, `rope_scaling` overrides `rope_parameters`."""
    parameters = config.get("rope_parameters") or {}
    rope = config.get("rope_scaling") or parameters
    original = "original_max_position_embeddings"
    return {
        "rope_type": rope.get("type", "default"),
        "rope_theta": config.get("rope_theta") or parameters.get("rope_theta", 10_000),
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
        **rope,
        original: config.get(original) or rope.get(original, config.get("max_position_embeddings")),
    }


def rotate(config, x, positions):
    rope = rope_of(config)
    rates = float(rope["rope_theta"]) ** -np.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    if rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] * rates / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        rates *= kept + (1 - kept) / rope["factor"]
    angles = positions[..., None, None] * rates.astype(np.float32)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def attend(cache, positions, q, k, v):
    """Writes K and V at each sequence's own positions. The cache has each head's tokens together,
    as the two products read them, so that nothing has to transpose it."""
    batch, length, heads, size = k.shape
    places = jnp.arange(batch)[:, None, None], jnp.arange(heads), positions[..., None]
    keys, values = cache = cache[0].at[places].set(k), cache[1].at[places].set(v)
    q = q.reshape(batch, length, heads, -1, size)
    scores = jnp.einsum("bthgd,bhsd->bhtgs", q, keys, preferred_element_type=F32) * size**-0.5
    visible = jnp.arange(keys.shape[2]) <= positions[:, None, :, None, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(values.dtype)
    return jnp.einsum("bhtgs,bhsd->bthgd", weights, values).reshape(batch, length, -1), cache


def block(config, p, x, cache, positions):
    normal = normalize(config, p["input_layernorm.weight"], x)
    q, k, v = (
        linear(p, f"self_attn.{name}_proj", normal).reshape(*x.shape[:2], -1, head_size(config))
        for name in "qkv"
    )
    if "self_attn.q_norm.weight" in p:
        q = normalize(config, p["self_attn.q_norm.weight"], q)
        k = normalize(config, p["self_attn.k_norm.weight"], k)
    q, k = rotate(config, q, positions), rotate(config, k, positions)
    mixed, cache = attend(cache, positions, q, k, v)
    x += linear(p, "self_attn.o_proj", mixed)

    normal = normalize(config, p["post_attention_layernorm.weight"], x)
    hidden = jax.nn.silu(linear(p, "mlp.gate_proj", normal)) * linear(p, "mlp.up_proj", normal)
    return x + linear(p, "mlp.down_proj", hidden), cache


def forward(config, params, tokens, cache, start):
    """The logits for `tokens[batch, length]`, or for one sequence, and the new cache.

    The tokens continue `cache` at the position `start`, of which each sequence may have its own.
    """
    x = params["embedding"][jnp.atleast_2d(tokens)]
    positions = jnp.broadcast_to(jnp.reshape(start, (-1, 1)) + jnp.arange(x.shape[1]), x.shape[:2])
    cache = list(cache)
    for i, p in enumerate(params["layers"]):
        x, cache[i] = block(config, p, x, cache[i], positions)
    x, head = normalize(config, params["norm"], x), params.get("head", params["embedding"])
    return jnp.dot(x, head.T, preferred_element_type=F32).reshape(*tokens.shape, -1), cache


def empty_cache(config, length, batch=1):
    """Keys and values for each layer. From one stack of them, XLA would copy a layer to read it."""
    heads = config.get("num_key_value_heads") or config["num_attention_heads"]
    zeros = functools.partial(jnp.zeros, (batch, heads, length, head_size(config)), BF16)
    return [(zeros(), zeros()) for _ in range(config["num_hidden_layers"])]


# Loading and running it.


def read_config(folder):
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except ValueError as error:
        raise SystemExit(f"{folder / 'config.json'} is not valid JSON: {error}.") from None
    defaults = {"head_dim": 128} if config.get("model_type") == "qwen3" else {}
    config, rope = {"rms_norm_eps": 1e-6} | defaults | config, rope_of(config)
    # Each of these changes the numbers, so a value that the model above lacks must stop it.
    needs = {
        "model_type": (config.get("model_type"), MODEL_TYPES),
        "rope_type": (rope["rope_type"], ("default", "llama3")),
        "partial_rotary_factor": (rope["partial_rotary_factor"], (1,)),
        "further RoPE parameters": (sorted(rope.keys() - ROPE_KEYS), ([],)),
        "hidden_act": (config.get("hidden_act", "silu"), ("silu", "swish")),
        "layer_types": (set(config.get("layer_types") or [FULL]), ({FULL},)),
        "is_causal": (config.get("is_causal", True), (True,)),
        **{name: (config.get(name) or False, (False,)) for name in UNSUPPORTED},
    }
    for name, (found, known) in needs.items():
        if found not in known:
            raise SystemExit(f"{folder} has {name} {found!r}, but this example has only {known}.")
    return config


def load(folder, config):
    tensors = jaxgemm.load_weights(folder)

    def take(name):
        if name not in tensors:
            raise SystemExit(f"{folder} has no tensor {name}.")
        x = tensors.pop(name)
        return x if isinstance(x, jaxgemm.ScaledArray) else x.astype(BF16)

    def layer(prefix):
        own = [x for x in tensors if x.startswith(prefix) and x.endswith((".weight", ".bias"))]
        if unused := [x for x in own if not LAYER_TENSOR.fullmatch(x.removeprefix(prefix))]:
            raise SystemExit(f"{folder} has the tensor {unused[0]}, which this example lacks.")
        return {name.removeprefix(prefix): take(name) for name in own}

    def layout(p):
        return jax.tree.structure(p), [(x.shape, x.dtype) for x in jax.tree.leaves(p)]

    def identical(a, b):
        return layout(a) == layout(b) and jax.tree.all(jax.tree.map(jnp.array_equal, a, b))

    layers = [layer(f"model.layers.{i}.") for i in range(config["num_hidden_layers"])]
    params = {"layers": layers, "norm": take("model.norm.weight")}
    tables = {"embedding": "model.embed_tokens.weight", "head": "lm_head.weight"}
    if config.get("tie_word_embeddings"):
        # As in transformers, either name may hold the shared table, and two that differ stay apart.
        stored = [name for name in tables.values() if name in tensors] or [tables["embedding"]]
        if len(stored) == 1 or identical(*map(tensors.get, stored)):
            tables = {"embedding": stored[0]}
    return params | {key: take(name) for key, name in tables.items()}


def windows(config, tokens):
    """`forward`'s arguments other than the parameters, for each whole window of a text."""
    size = min(WINDOW, len(tokens))
    cache = empty_cache(config, size)
    return [(tokens[end - size : end], cache, 0) for end in range(size, len(tokens) + 1, size)]


def logits_of(config, model, params, tokens):
    return jax.jit(model)(params, tokens, empty_cache(config, len(tokens)), 0)[0]


def perplexity(logits, tokens):
    log_probabilities = jax.nn.log_softmax(logits[:-1])
    return float(jnp.exp(-log_probabilities[jnp.arange(len(tokens) - 1), tokens[1:]].mean()))


def generate(config, model, params, prompts, count):
    """Greedy decoding. Returns each prompt's new tokens, and the seconds that a step took.

    The host reads a step's tokens only after it has started the next step, as a server would to
    stream them. So the device never waits for it.
    """

    @functools.partial(jax.jit, donate_argnums=1)
    def step(params, cache, tokens, start, last):
        logits, cache = model(params, tokens, cache, start)
        chosen = jnp.take_along_axis(logits.argmax(-1), last[:, None], 1)
        return cache, chosen, start + last + 1

    # A short prompt's padding comes after it, where its new tokens overwrite it in the cache.
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    padded = np.array([np.pad(x, (0, lengths.max() - len(x))) for x in prompts], np.int32)
    cache, zeros = empty_cache(config, lengths.max() + count, len(prompts)), jnp.zeros_like(lengths)
    cache, tokens, start = step(params, cache, padded, zeros, lengths - 1)
    read, times = [], []
    for _ in range(count):
        cache, following, start = step(params, cache, tokens, start, zeros)
        read.append(np.asarray(tokens))
        times.append(time.perf_counter())
        tokens = following
    # The first step also compiles, and loads the kernels.
    tokens.block_until_ready()
    return np.hstack(read).tolist(), float(np.median(np.diff([*times, time.perf_counter()])))


def megabytes(params):
    bits = (x.size * jax.dtypes.itemsize_bits(x.dtype) for x in jax.tree.leaves(params))
    return sum(bits) / 8e6


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    add("--format", help="quantize the dense weights to this, such as mxfp4 or int4_1x64")
    add("--zero-points", action="store_true", help="for an integer --format")
    add("--calibrate", type=Path, help=f"fit them to a file's first {MOST_CALIBRATED} tokens")
    add("--recipe", choices=("fp8_block", "mxfp8"), help="quantize the activations too")
    add("--prompt", nargs="+", default=["The best way to learn a language is"], help="one or more")
    add("--tokens", type=int, default=32, help="to generate (default: 32)")
    add("--text", type=Path, default=TEXT, help=f"a file to score, up to {MOST_SCORED} tokens")
    options = parser.parse_args(arguments)
    if options.tokens < 1 or not all(options.prompt) or not options.text.is_file():
        parser.error("--tokens must be positive, --prompt not empty, and --text a file")
    if options.calibrate and not (options.format and options.calibrate.is_file()):
        parser.error("--calibrate takes a text file, and needs a --format")
    return options


def fetch(name):
    """The model's folder, and its tokenizer."""
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer

    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return folder, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0.


def read_tokens(tokenizer, path, most):
    try:
        tokens = tokenizer.encode(path.read_text("utf-8-sig").strip()).ids[:most]
    except UnicodeDecodeError as error:
        raise SystemExit(f"Save {path} as UTF-8: {error}.") from None
    if len(tokens) < 2:
        raise SystemExit(f"{path} must hold two tokens or more.")
    return np.array(tokens, np.int32)


def main(arguments=None):
    options = parse(arguments)
    folder, tokenizer = fetch(options.model)
    config, text = read_config(folder), read_tokens(tokenizer, options.text, MOST_SCORED)
    prompts = [tokenizer.encode(prompt).ids for prompt in options.prompt]

    plain, params = functools.partial(forward, config), load(folder, config)
    if options.format:
        data = jnp.array(prompts[0]), empty_cache(config, len(prompts[0])), 0
        how = {"format": options.format, "zero_points": options.zero_points}
        if options.calibrate:
            sample = read_tokens(tokenizer, options.calibrate, MOST_CALIBRATED)
            how["calibration"] = windows(config, sample)
        params = jaxgemm.quantize_weights(plain, params, *data, **how)
    model = jaxgemm.accelerate(plain, options.recipe)

    answers, seconds = generate(config, model, params, prompts, options.tokens)
    score = perplexity(logits_of(config, model, params, text), text)
    for prompt, tokens in zip(options.prompt, answers, strict=True):
        print(prompt + tokenizer.decode(tokens))
    print(f"\nweights     {megabytes(params):.0f} MB")
    print(f"speed       {len(prompts) / seconds:.1f} tokens/s on {jax.devices()[0].device_kind}")
    print(f"perplexity  {score:.2f} on {len(text)} tokens of {options.text.name}")
    return score


if __name__ == "__main__":
    main()
