"""The table of GEMM kernels, which the build reads too."""

import csv
import functools
from importlib import resources
from typing import NamedTuple

TABLE = resources.files("jaxgemm._cuda") / "kernels.csv"


class Kernel(NamedTuple):
    name: str
    folder: str  # Of csrc.
    family: str
    tile_m: int
    tile_n: int  # In a gated kernel, of both weights.

    @property
    def has_step(self) -> bool:
        return self.family.endswith(("_gated", "_keeping", "_sloping"))


@functools.cache
def all_kernels() -> dict[str, Kernel]:
    return {
        name: Kernel(name, folder, family, int(tile_m), int(tile_n))
        for name, folder, family, tile_m, tile_n in csv.reader(TABLE.read_text().splitlines()[1:])
    }


@functools.cache
def kernel_table() -> dict[str, Kernel]:
    """Those of a product with no LayerStep."""
    return {name: kernel for name, kernel in all_kernels().items() if not kernel.has_step}


def kernels() -> tuple[str, ...]:
    """The names that `kernel=` takes, each `<oldest GPU>_<family>_<tile rows>x<tile columns>`."""
    return tuple(kernel_table())
