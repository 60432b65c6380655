"""The manual's snippets and the examples run."""

import re
import runpy
from pathlib import Path

import jax.numpy as jnp
import pytest
from flax import nnx

import jaxgemm
from tests.reference import assert_close, to_float64

ROOT = Path(__file__).parents[1]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if snippets(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(snippets(page)), names)
    assert "jaxgemm" in names


def test_block_scaled_example(capsys):
    example = runpy.run_path(str(ROOT / "examples" / "block_scaled.py"))
    example["plain_and_swizzled_scales"]()
    example["every_format"](256)
    output = capsys.readouterr().out
    assert output.count("scales: ok") == 2
    assert all(f"\n{format} " in output for format in example["FORMATS"])


def test_gpt2_example_on_a_small_random_model():
    example = runpy.run_path(str(ROOT / "examples" / "gpt2.py"))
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
