"""The table of GEMM kernels, which the build reads too."""

import csv
import functools
from importlib import resources
from typing import NamedTuple

TABLE = resources.files("jaxgemm._cuda") / "kernels.csv"


class Kernel(NamedTuple):
    name: str
    folder: str  # It is a folder of csrc.
    family: str
    tile_m: int
    tile_n: int  # In a gated kernel, it counts the columns of both weights.

    @property
    def is_for_layers(self) -> bool:
        """Whether it fuses a step, gathers rows or mirrors. The end of its family's name says."""
        return self.family.endswith(("ing", "_gated", "_paired", "_residual"))


@functools.cache
def _rows() -> dict[str, Kernel]:
    """A row that repeats an earlier one's kernel gives it the name of one that it has replaced."""
    first: dict[tuple[str, ...], Kernel] = {}
    return {
        name: first.setdefault((folder, family, m, n), Kernel(name, folder, family, int(m), int(n)))
        for name, folder, family, m, n in csv.reader(TABLE.read_text().splitlines()[1:])
    }


def current_name(name: str) -> str:
    return _rows()[name].name if name in _rows() else name


@functools.cache
def all_kernels() -> dict[str, Kernel]:
    return {kernel.name: kernel for kernel in _rows().values()}


@functools.cache
def kernel_table() -> dict[str, Kernel]:
    """The kernels for a product with no steps, and nothing to gather."""
    return {name: kernel for name, kernel in all_kernels().items() if not kernel.is_for_layers}


def kernels() -> tuple[str, ...]:
    """Lists the kernels that `matmul` and `gemm` take as `kernel=`.

    Returns:
        Their names, each `<oldest GPU>_<family>_<tile rows>x<tile columns>`. They are the same on
            every device.

    Examples:
        >>> jaxgemm.kernels()
        (...'sm90_half_128x256', ...)
    """
    return tuple(name for name, kernel in _rows().items() if not kernel.is_for_layers)
