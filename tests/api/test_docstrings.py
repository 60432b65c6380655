"""Every public name documents its arguments and its result, and has an example that runs."""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import pytest

import jaxgemm
import jaxgemm.flax

NAMES = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxgemm, jaxgemm.flax)
    for name in module.__all__
}
MEMBERS = {
    f"{owner}.{name}": getattr(cls, name)
    for owner, cls in NAMES.items()
    if inspect.isclass(cls)
    for name in vars(cls)
    if not name.startswith("_") or name in ("__call__", "__getitem__")
}
# A private function under a public name only refuses an operation.
CALLABLES = NAMES | {
    name: member
    for name, member in MEMBERS.items()
    if inspect.isroutine(member) and name.endswith(f".{member.__name__}")
}


def sections(function):
    """The text under each heading of a docstring, with one level of indentation."""
    return dict(re.findall(r"^(\w+):\n((?: .*\n|\n)+)", f"{inspect.getdoc(function)}\n", re.M))


@pytest.mark.parametrize("name", CALLABLES)
def test_arguments_result_and_example_have_entries(name):
    x = CALLABLES[name]
    signature, found = inspect.signature(x.__init__ if inspect.isclass(x) else x), sections(x)
    entries = re.findall(r"^    \**(\w+): \S", found.get("Args", ""), re.M)
    assert entries == [parameter for parameter in signature.parameters if parameter != "self"]
    assert ("Returns" in found) == (signature.return_annotation is not None)
    assert ">>> " in found.get("Examples", "")


def test_properties_have_docstrings():
    properties = {name: x for name, x in MEMBERS.items() if isinstance(x, property)}
    assert properties and not [name for name, x in properties.items() if not x.__doc__]


@pytest.mark.sized
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", CALLABLES)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imported = {"jax": jax, "jnp": jnp, "jaxgemm": jaxgemm}
    test = doctest.DocTestParser().get_doctest(CALLABLES[name].__doc__, imported, name, None, 0)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    results = runner.run(test, out=report.append)
    assert results.attempted and not results.failed, "".join(report)
