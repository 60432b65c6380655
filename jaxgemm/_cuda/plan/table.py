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
    tile_n: int


@functools.cache
def kernel_table() -> dict[str, Kernel]:
    return {
        name: Kernel(name, folder, family, int(tile_m), int(tile_n))
        for name, folder, family, tile_m, tile_n in csv.reader(TABLE.read_text().splitlines()[1:])
    }


def kernels() -> tuple[str, ...]:
    """The names that `kernel=` takes, each `<oldest GPU>_<family>_<tile rows>x<tile columns>`."""
    return tuple(kernel_table())
