"""examples/dense.py and examples/train_transformer.py."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_dense(capsys):
    runpy.run_path(str(EXAMPLES / "dense.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert output.count(": ok") == 7 and "axpy in place: ok, float64" in output


@pytest.fixture(scope="module")
def training():
    return runpy.run_path(str(EXAMPLES / "train_transformer.py"))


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
