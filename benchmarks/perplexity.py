"""A Llama, Qwen or GPT-2 model's perplexity in each format, rounded and calibrated.

Beside it stands the KL divergence from the bf16 model, in nats a token, which varies far less with
the text. Integer formats get zero points. Needs `pip install huggingface_hub tokenizers`, and for
GPT-2 the `flax` extra.
"""

import argparse
import functools
import json
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from jaxgemm._spec.formats import FORMATS

WINDOW, MOST_CALIBRATED, MOST_SCORED = 512, 16384, 2048  # Tokens.


@functools.cache
def example(name: str) -> dict:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def model_in(folder: Path) -> tuple[Callable[..., jax.Array], object]:
    """A function from the parameters and one window's tokens to its logits, and the parameters."""
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") == "gpt2":
        gpt2, tensors = example("gpt2"), jaxgemm.load_safetensors(folder)
        return gpt2["logits_of"], gpt2["load"](config, tensors, jnp.bfloat16)
    llama = example("llama")
    config = llama["read_config"](folder)
    forward = functools.partial(llama["forward"], config)
    return functools.partial(llama["logits_of"], config, forward), llama["load"](folder, config)


def decoded(params: object) -> object:
    """So that one program scores every format, and the figures show the weights' error alone."""

    def is_scaled(x: object) -> bool:
        return isinstance(x, jaxgemm.ScaledArray)

    return jax.tree.map(
        lambda x: jaxgemm.dequantize(x, jnp.bfloat16) if is_scaled(x) else x,
        params,
        is_leaf=is_scaled,
    )


@jax.jit
def losses(logits: jax.Array, reference: jax.Array, tokens: jax.Array) -> tuple[jax.Array, ...]:
    """The mean cross-entropy, and the mean KL divergence."""
    ours, theirs = jax.nn.log_softmax(logits), jax.nn.log_softmax(reference)
    picked = jnp.take_along_axis(ours[:-1], tokens[1:, None], 1)
    return -picked.mean(), jnp.sum(jnp.exp(theirs) * (theirs - ours), 1).mean()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="a text to calibrate on")
    parser.add_argument("texts", type=Path, nargs="+", help="others to score")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args(arguments)
    folder, tokenizer = example("llama")["fetch"](options.model)

    def windows(path: Path, most: int) -> list[np.ndarray]:
        tokens = example("llama")["read_tokens"](tokenizer, path, most)
        if len(tokens) < WINDOW:
            parser.error(f"{path} holds {len(tokens)} tokens, but a window takes {WINDOW}")
        return [tokens[end - WINDOW : end] for end in range(WINDOW, len(tokens) + 1, WINDOW)]

    batches = [(tokens,) for tokens in windows(options.calibration, MOST_CALIBRATED)]
    texts = [windows(path, MOST_SCORED) for path in options.texts]
    model, params = model_in(folder)
    logits = jax.jit(model)
    references = [[(tokens, logits(params, tokens)) for tokens in text] for text in texts]

    def report(name: str, weights: object) -> None:
        found = [
            [losses(logits(weights, tokens), reference, tokens) for tokens, reference in text]
            for text in references
        ]
        means = (np.mean(x, 0) for x in (np.concatenate(found), *found))
        cells = (f"{np.exp(entropy):.2f} ({divergence:.4f})" for entropy, divergence in means)
        print("|", " | ".join((name, *cells)), "|", flush=True)

    print("| weights | all |", " | ".join(path.name for path in options.texts), "|")
    print("|---|" + "---:|" * (1 + len(texts)))
    report("bf16", params)
    quantize = functools.partial(jaxgemm.quantize_weights, model, params, *batches[0])
    for name in options.formats:
        for how, calibration in (("rounded", None), ("calibrated", batches)):
            small = quantize(
                format=name, zero_points=name.startswith("int"), calibration=calibration
            )
            report(f"{name}, {how}", decoded(small))


if __name__ == "__main__":
    main()
