"""The benchmark of perplexity, on a tiny model."""

import re

import pytest

from benchmarks import perplexity
from tests.test_examples import load, write_llama


def test_calibration_lowers_the_divergence_on_its_own_text(tmp_path, capsys):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")
    write_llama(tmp_path)
    text = str(load("llama")["TEXT"])
    perplexity.main([text, text, "--model", str(tmp_path), "--formats", "mxfp4"])
    rows = re.findall(r"^\| (.*?) \| \S+ \((\S+)\)", capsys.readouterr().out, re.MULTILINE)
    divergence = {name: float(value) for name, value in rows}
    assert divergence["bf16"] == 0
    assert 0 < divergence["mxfp4, calibrated"] < 0.5 * divergence["mxfp4, rounded"]
