"""examples/moe.py learns its task, and keeps it in MXFP4."""

import runpy
from pathlib import Path


def test_trains_and_serves():
    losses = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "moe.py"))["main"]()
    assert losses["bf16"] < losses["mxfp4"] < losses["untrained"] / 4
