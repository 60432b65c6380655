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

    # How csrc/sm90/tile_shape.h and the mainloops divide a tile.

    @property
    def row_passes(self) -> int:
        return 2 if self.tile_m == 256 else 1

    @property
    def col_passes(self) -> int:
        return 2 if self.tile_n > 208 and self.family != "half" else 1

    @property
    def consumers(self) -> int:
        return self.tile_m // (64 * self.row_passes)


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
