"""The wall time of a decoding step in examples/llama.py, for random weights of Llama-3-8B's size.

It includes the host, which starts each step and reads its tokens.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxgemm
from benchmarks import llama
from benchmarks.contenders import BF16, normal
from benchmarks.page import row
from benchmarks.perplexity import example

PROMPT_TOKENS = 8


def config_of(options: argparse.Namespace) -> dict[str, Any]:
    heads, kv_heads = llama.head_counts(options.width)
    return {
        "hidden_size": options.width,
        "num_hidden_layers": options.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "rms_norm_eps": 1e-5,
    }


def random_parameters(options: argparse.Namespace) -> dict[str, Any]:
    """With the names and the shapes that transformers gives them."""
    width, hidden = options.width, options.hidden
    keys = llama.head_counts(width)[1] * llama.HEAD_SIZE
    outputs = {"q": width, "k": keys, "v": keys, "o": width}
    shapes = {f"self_attn.{name}_proj": (size, width) for name, size in outputs.items()}
    shapes |= {f"mlp.{name}_proj": (hidden, width) for name in ("gate", "up")}
    shapes |= {"mlp.down_proj": (width, hidden)}
    gain = jnp.ones(width, BF16)

    def layer(index: int) -> llama.Weights:
        return {f"{name}_layernorm.weight": gain for name in ("input", "post_attention")} | {
            f"{name}.weight": normal(shape, BF16, 8 * index + seed, shape[1] ** -0.5)
            for seed, (name, shape) in enumerate(shapes.items())
        }

    table = normal((options.vocabulary, width), scale=width**-0.5)
    return {"layers": list(map(layer, range(options.layers))), "norm": gain, "embedding": table}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generating", description=__doc__)
    sizes = {"layers": 32, "width": 4096, "hidden": 14336, "vocabulary": 128256, "tokens": 248}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--format", default="int4_1x128", help="default: %(default)s")
    options = parser.parse_args(arguments)

    script, config = example("llama"), config_of(options)
    plain, prompt = functools.partial(script["forward"], config), list(range(PROMPT_TOKENS))

    def report(name: str, model: object, params: object) -> None:
        generate = functools.partial(script["generate"], config, model, params)
        seconds = (generate([prompt] * batch, options.tokens)[1] for batch in options.batches)
        print(row(name, *(f"{1e3 * x:.2f}" for x in seconds)), flush=True)

    print(row("milliseconds a step", *(f"batch {batch}" for batch in options.batches)))
    print(row("---", *["---:"] * len(options.batches)))
    params = random_parameters(options)
    report("JAX, bf16", plain, params)
    report("`accelerate`, bf16", jaxgemm.accelerate(plain), params)
    data = jnp.array(prompt), script["empty_cache"](config, len(prompt)), 0
    how = {"format": options.format, "zero_points": options.format.startswith("int")}
    params = jaxgemm.quantize_weights(plain, params, *data, **how)
    report(f"`accelerate`, {options.format}", jaxgemm.accelerate(plain), params)
    print(f"\nOn an {jax.devices()[0].device_kind} with jax {jax.__version__}.")


if __name__ == "__main__":
    main()
