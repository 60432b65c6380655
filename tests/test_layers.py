"""The source keeps the order of its layers, as docs/architecture.md lists them."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from jaxgemm._cuda.plan.table import kernel_table

ROOT = Path(__file__).parents[1]
# From the bottom up. A file belongs to the longest entry that starts its path.
PYTHON = (
    *("_version", "_spec", "_arrays", "_portable", "_program"),
    *(
        "_cuda/library",
        "_cuda/device",
        "_cuda/plan/",
        "_cuda/einsum",
        "_cuda/families",
        "_cuda/offers",
        "_cuda/side_by_side",
        "_cuda/planner",
    ),
    *("_cuda/emit", "_cuda/tuning", "_cuda"),
    *("_sharding", "_primitives", "_scaled", "_api", "_layers", "_transform", "_checkpoint"),
    *("_compat", "__init__", "__main__", "flax"),
)
CUDA = (
    "common",
    "formats",
    "epilogue",
    "product",
    "sm80",
    "sm90",
    "direct",
    "einsum",
    "unsorted",
    "passes",
    "ffi",
)


def python_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                names = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                stems = (ROOT.joinpath(*names[:end]) for end in range(len(names), 0, -1))
                files = (Path(f"{stem}{end}") for stem in stems for end in (".py", "/__init__.py"))
                if names[0] == "jaxgemm":
                    yield next(filter(Path.is_file, files))


def cuda_includes(path):
    return (
        ROOT / "csrc" / name for name in re.findall(r'#include "(?!xla)([^"@]+)"', path.read_text())
    )


@pytest.mark.parametrize(
    ("folder", "pattern", "layers", "uses"),
    [("jaxgemm", "*.py", PYTHON, python_imports), ("csrc", "*.*", CUDA, cuda_includes)],
    ids=["python", "cuda"],
)
def test_a_file_uses_only_its_layer_and_those_below_with_no_circle(folder, pattern, layers, uses):
    def height(path):
        name = path.relative_to(ROOT / folder).as_posix()
        return layers.index(max(filter(name.startswith, layers), key=len))

    graph = {path: set(uses(path)) - {path} for path in (ROOT / folder).rglob(pattern)}
    assert [(x, y) for x, used in graph.items() for y in used if height(y) > height(x)] == []
    graphlib.TopologicalSorter(graph).prepare()


def test_primitives_and_layers_reach_the_gpu_only_through_its_lowering():
    folders = (ROOT / "jaxgemm" / name for name in ("_primitives", "_layers", "_sharding"))
    used = {x for folder in folders for path in folder.rglob("*.py") for x in python_imports(path)}
    assert {x for x in used if "_cuda" in x.parts} == {ROOT / "jaxgemm" / "_cuda" / "lower.py"}


def files_that_match(pattern):
    sources = (ROOT / "jaxgemm").rglob("*.py")
    found = (path for path in sources if re.search(pattern, path.read_text()))
    return {path.relative_to(ROOT / "jaxgemm").as_posix() for path in found}


def test_only_families_name_a_family_or_ask_for_hopper():
    # These are also the names of a training recipe and of types.
    names = {x.family for x in kernel_table().values()} - {"fp8_block", "fp8", "f32", "f64"}
    found = files_that_match(rf"\"({'|'.join(names)})\"|\.is_hopper|\"sm[89]0")
    assert found and all(re.match("_cuda/(families/|plan/family)", name) for name in found), found


def test_plans_are_made_without_tracing():
    tracing = files_that_match(r"eval_shape|make_jaxpr|jax\.jit|ffi_call|jnp\.(zeros|pad)")
    assert not [name for name in tracing if re.match(r"_spec|_cuda/(plan|families)", name)]
