"""GPT-2 in NNX, converted to each format: perplexity, weight memory, speed and a sample.

Needs the `flax` extra and `pip install huggingface_hub tokenizers`. Downloads 550 MB, once.
"""

import argparse
import functools
import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxgemm

REPOSITORY = "openai-community/gpt2"
FORMATS = ("fp8_128x128", "fp8_1x128", "mxfp8", "mxfp8_e5m2", "nvfp4", "mxfp4")
PROMPT = "The best way to learn a language is"
# Abraham Lincoln's Gettysburg Address (1863), which is in the public domain.
TEXT = Path(__file__).with_name("gettysburg_address.txt")


class Block(nnx.Module):
    """Projections run in `dtype`, and the residual stream in float32."""

    def __init__(self, width, dtype, rngs):
        linear = functools.partial(nnx.Linear, dtype=dtype, param_dtype=dtype, rngs=rngs)
        self.ln_1, self.ln_2 = (nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn = nnx.Dict(c_attn=linear(width, 3 * width), c_proj=linear(width, width))
        self.mlp = nnx.Dict(c_fc=linear(width, 4 * width), c_proj=linear(4 * width, width))

    def __call__(self, x, cache, start):
        """`cache` is [keys and values, positions, heads, depth]; `x` continues it at `start`."""
        _, length, heads, depth = cache.shape
        qkv = self.attn["c_attn"](self.ln_1(x)).reshape(-1, 3, heads, depth).swapaxes(0, 1)
        cache = jax.lax.dynamic_update_slice_in_dim(cache, qkv[1:].astype(cache.dtype), start, 1)
        visible = jnp.arange(length) <= start + jnp.arange(len(x))[:, None]
        mixed = jax.nn.dot_product_attention(qkv[0].astype(cache.dtype), *cache, mask=visible)
        x += self.attn["c_proj"](mixed.reshape(x.shape))
        return x + self.mlp["c_proj"](jax.nn.gelu(self.mlp["c_fc"](self.ln_2(x)))), cache


class GPT2(nnx.Module):
    def __init__(self, config, dtype, rngs):
        width, layers, heads = config["n_embd"], config["n_layer"], config["n_head"]
        self.cache_shape = (layers, heads, width // heads)
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        keys = jax.random.split(rngs(), layers)
        self.h = nnx.vmap(lambda key: Block(width, dtype, nnx.Rngs(key)))(keys)
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def empty_cache(self, length):
        layers, heads, depth = self.cache_shape
        return jnp.zeros((layers, 2, length, heads, depth))

    def __call__(self, tokens, cache, start=0):
        def apply_block(x, layer):
            block, cache = layer
            return block(x, cache, start)

        x = self.wte(tokens) + self.wpe(start + jnp.arange(len(tokens)))
        x, cache = jax.lax.scan(apply_block, x, (self.h, cache))
        return self.wte.attend(self.ln_f(x)), cache


def load(config, tensors, dtype):
    graph, state = nnx.split(nnx.eval_shape(lambda: GPT2(config, dtype, nnx.Rngs(0))))
    for (*module, leaf), variable in nnx.to_flat_state(state):
        name = ".".join([*module, "bias" if leaf == "bias" else "weight"])
        if module[0] == "h":
            value = np.stack([tensors[f"h.{i}.{name[2:]}"] for i in range(config["n_layer"])])
        else:
            value = tensors[name]
        variable.set_value(jnp.asarray(value, variable.dtype))
    return nnx.merge(graph, state)


@jax.jit
def logits_of(model, tokens):
    return model(tokens, model.empty_cache(len(tokens)))[0]


def perplexity(model, tokens):
    log_probabilities = jax.nn.log_softmax(logits_of(model, tokens)[:-1])
    return float(jnp.exp(-log_probabilities[jnp.arange(len(tokens) - 1), tokens[1:]].mean()))


def generate(model, prompt, count):
    """Greedy decoding. Returns the new tokens, and how many it made a second."""

    def step(model, carry, position):
        token, cache = carry
        logits, cache = model(token[None], cache, position)
        return (logits[0].argmax(), cache), logits[0].argmax()

    def decode(model, token, cache):
        positions = len(prompt) - 1 + jnp.arange(count)
        return jax.lax.scan(functools.partial(step, model), (token, cache), positions)[1]

    _, cache = jax.jit(GPT2.__call__)(model, prompt[:-1], model.empty_cache(len(prompt) + count))
    arguments = jax.block_until_ready((model, prompt[-1], cache))
    compiled = jax.jit(decode).lower(*arguments).compile()
    if jax.default_backend() != "cpu":
        compiled(*arguments).block_until_ready()  # The first run loads the kernels.
    started = time.perf_counter()
    tokens = compiled(*arguments).tolist()
    return tokens, count / (time.perf_counter() - started)


def megabytes(module):
    leaves = jax.tree.leaves(module, is_leaf=lambda x: isinstance(x, jaxgemm.ScaledArray))
    return sum(leaf.nbytes for leaf in leaves) / 1e6


def check_against_transformers(model, tokens):
    import torch
    import transformers

    theirs = transformers.GPT2LMHeadModel.from_pretrained(REPOSITORY)
    with torch.no_grad(), jax.default_matmul_precision("highest"):
        expected = theirs(torch.tensor([tokens.tolist()])).logits[0].numpy()
        logits = np.asarray(logits_of(model, tokens))
    np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-3)
    print(f"float32 logits match transformers to {np.abs(logits - expected).max():.1e}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", type=int, help="to generate (default: 8 on a CPU, or 64)")
    parser.add_argument("--text", type=Path, help="a file to score, up to GPT-2's 1024 tokens")
    parser.add_argument("--check", action="store_true", help="compare logits with transformers")
    options = parser.parse_args(arguments)

    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer

    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(snapshot_download(REPOSITORY, allow_patterns=files))
    config = json.loads((folder / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From 1.0 on. transformers, for --check, needs an older one.
        tokenizer = tokenizer.compile()
    text, prompt = (
        jnp.array(tokenizer.encode(words).ids[: config["n_positions"]])
        for words in ((options.text or TEXT).read_text("utf-8-sig").strip(), PROMPT)
    )
    count = options.tokens or (8 if jax.default_backend() == "cpu" else 64)
    room = config["n_positions"] - len(prompt)
    if len(text) < 2 or not 0 < count <= room:
        parser.error(f"--text needs two tokens or more, and --tokens must be 1 to {room}")

    tensors = jaxgemm.load_safetensors(folder)
    dense = {name: load(config, tensors, jnp.dtype(name)) for name in ("float32", "bfloat16")}
    if options.check:
        check_against_transformers(dense["float32"], text)
    print(f"On {jax.devices()[0].device_kind}, scoring {len(text)} tokens. Prompt: {PROMPT!r}")
    print(f"The embeddings, {megabytes(dense['float32'].wte):.0f} MB, stay in float32.\n")
    print(f"{'weights':<13}{'perplexity':>10}{'blocks, MB':>12}{'tokens/s':>10}  sample")
    for name in (*dense, *options.formats):
        model = dense.get(name) or jaxgemm.flax.quantize_weights(dense["bfloat16"], name, layout=2)
        tokens, speed = generate(model, prompt, count)
        figures = f"{perplexity(model, text):>10.2f}{megabytes(model.h):>12.1f}{speed:>10.1f}"
        print(f"{name:<13}{figures}  {tokenizer.decode(tokens)[:60]!r}", flush=True)


if __name__ == "__main__":
    main()
