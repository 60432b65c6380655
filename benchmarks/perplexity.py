"""A Llama or Qwen model's perplexity in each format, rounded and calibrated.

Beside it stands the KL divergence from the bf16 model, in nats a token, which varies far less with
the text. Integer formats get zero points. Needs `pip install huggingface_hub tokenizers`.
"""

import argparse
import functools
import runpy
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from jaxgemm._spec.formats import FORMATS

EXAMPLE = Path(__file__).parents[1] / "examples" / "llama.py"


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
    parser.add_argument("text", type=Path, help="another one to score")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args(arguments)

    llama = runpy.run_path(str(EXAMPLE))
    folder, tokenizer = llama["fetch"](options.model)
    config = llama["read_config"](folder)
    params, model = llama["load"](folder, config), functools.partial(llama["forward"], config)
    batches, scored = (
        llama["windows"](config, llama["read_tokens"](tokenizer, path, llama[most]))
        for path, most in ((options.calibration, "MOST_CALIBRATED"), (options.text, "MOST_SCORED"))
    )
    logits = jax.jit(lambda *args: model(*args)[0])
    references = [logits(params, *window) for window in scored]

    def score(weights: object) -> str:
        each = zip(scored, references, strict=True)
        found = [losses(logits(weights, *x), reference, x[0]) for x, reference in each]
        entropy, divergence = np.mean(found, 0)
        return f"{np.exp(entropy):.2f} ({divergence:.3f})"

    print(f"In bf16: {score(params)}\n\n| format | rounded | calibrated |\n|---|---:|---:|")
    quantize = functools.partial(jaxgemm.quantize_weights, model, params, *batches[0])
    for name in options.formats:
        rounded, calibrated = (
            score(decoded(quantize(format=name, zero_points=name.startswith("int"), calibration=x)))
            for x in (None, batches)
        )
        print(f'| `"{name}"` | {rounded} | {calibrated} |', flush=True)


if __name__ == "__main__":
    main()
