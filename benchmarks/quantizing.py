"""How long `quantize_weights` takes to calibrate a model of Llama-3-8B's size, with random weights.

The time includes all compiling.
"""

import argparse
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgemm
from benchmarks import llama
from benchmarks.contenders import BF16, normal

WINDOW = 512


def logits(params: llama.Weights, tokens: jax.Array) -> jax.Array:
    def block(x: jax.Array, weights: llama.Weights) -> tuple[jax.Array, None]:
        def attend(*qkv: jax.Array) -> tuple[jax.Array, None]:
            return jax.nn.dot_product_attention(*qkv, is_causal=True), None

        return llama.plain_block(weights, x, jnp.arange(x.shape[1]), attend)

    x, layers = params["table"][tokens], params["layers"]
    if isinstance(layers, list):
        for weights in layers:
            x, _ = block(x, weights)
    else:
        x, _ = lax.scan(block, x, layers)
    return x @ params["head"]


def random_parameters(options: argparse.Namespace) -> llama.Weights:
    width, vocabulary = options.width, options.vocabulary
    layers = [
        llama.separated(llama.random_weights(width, options.hidden, BF16, seed))
        for seed in range(options.layers)
    ]
    if not options.unrolled:
        stacks = {name: jnp.stack([x.pop(name) for x in layers]) for name in list(layers[0])}
    table, head = normal((vocabulary, width), BF16), normal((width, vocabulary), BF16)
    return {"table": table, "layers": layers if options.unrolled else stacks, "head": head}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"layers": 32, "width": 4096, "hidden": 14336, "vocabulary": 128256, "tokens": 16384}
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=size, help=f"(default: {size})")
    parser.add_argument("--format", default="int4_1x128", help="integers get zero points")
    parser.add_argument("--unrolled", action="store_true", help="a list of layers, and no scan")
    options = parser.parse_args(arguments)

    params = jax.block_until_ready(random_parameters(options))
    shape = max(options.tokens // WINDOW, 1), 1, WINDOW
    windows = np.random.default_rng(0).integers(options.vocabulary, size=shape, dtype=np.int32)
    start = time.perf_counter()
    small = jaxgemm.quantize_weights(
        logits,
        params,
        windows[0],
        format=options.format,
        zero_points=options.format.startswith("int"),
        calibration=[(tokens,) for tokens in windows],
    )
    jax.block_until_ready(small)
    seconds, count = time.perf_counter() - start, sum(x.size for x in jax.tree.leaves(params))
    print(
        f"{count / 1e9:.2f} billion parameters to {options.format}, on {windows.size} tokens: "
        f"{seconds:.1f} s on {jax.devices()[0].device_kind}"
    )


if __name__ == "__main__":
    main()
