"""The table of GEMM kernels, which the build reads too."""

import csv
import dataclasses
import functools
from importlib import resources


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    family: str  # Its mainloop: see csrc/sm90/families.cuh.
    tile_m: int
    tile_n: int


@functools.cache
def kernel_table() -> dict[str, Kernel]:
    text = resources.files(__package__).joinpath("kernels.csv").read_text()
    return {
        row["name"]: Kernel(row["name"], row["family"], int(row["tile_m"]), int(row["tile_n"]))
        for row in csv.DictReader(text.splitlines())
    }


def kernels() -> tuple[str, ...]:
    """The names that `kernel=` takes, each `<architecture>_<family>_<tile rows>x<tile columns>`."""
    return tuple(kernel_table())
