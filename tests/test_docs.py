"""The manual's snippets and the examples run."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if snippets(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page):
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
