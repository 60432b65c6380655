"""The families of kernels. A class here counts once the kernel table has rows with its name."""

import functools
import importlib
import pkgutil

from jaxgemm._arrays.layer_step import Kind
from jaxgemm._cuda.plan.family import Family
from jaxgemm._cuda.plan.table import all_kernels


@functools.cache
def _by_kernel() -> dict[str, Family]:
    modules = (
        importlib.import_module(f".{x.name}", __name__) for x in pkgutil.iter_modules(__path__)
    )
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    found = {
        (x.folder, x.name): x() for x in classes if issubclass(x, Family) and hasattr(x, "name")
    }
    return {name: found[x.folder, x.family] for name, x in all_kernels().items()}


def family_of(kernel: str) -> Family:
    return _by_kernel()[kernel]


def all_families(step: Kind | None = None, gathers: int | None = None) -> list[Family]:
    """In the table's order, which breaks ties."""
    return [
        x
        for x in dict.fromkeys(_by_kernel().values())
        if (x.layer_step, x.gathers) == (step, gathers)
    ]
