"""The table of GEMM kernels, which the build reads too."""

import csv
import dataclasses
import functools
from importlib import resources
from typing import NamedTuple

VECTOR, LIGHT, WARP, SCALAR = "vector", "light", "warp", "scalar"
DIRECT = VECTOR, LIGHT  # The families that read any format at any alignment: see csrc/direct.


class Family(NamedTuple):
    """A mainloop: see families.cuh in each folder of csrc."""

    step: int  # Elements of K that one stage holds, in most tiles.
    a_bits: int
    b_bits: int
    rate: int  # Multiply-adds in one cycle of a Hopper SM's tensor cores.
    promotes: bool = False  # Partial sums pass through the CUDA cores at every step.
    swapped: bool = False  # B takes wgmma's 64-row side, through registers.


_FAMILIES = {
    ("sm90", "half"): Family(64, 16, 16, 2048),
    ("sm90", "fp8"): Family(128, 8, 8, 4096, promotes=True),
    ("sm90", "fp8_block"): Family(128, 8, 8, 4096, promotes=True),
    ("sm90", "fp8_rows"): Family(128, 8, 8, 4096, promotes=True),
    ("sm90", "bf16_rows"): Family(64, 16, 16, 2048, promotes=True),
    ("sm90", "tf32"): Family(32, 32, 32, 1024, swapped=True),
    ("sm90", "half_skewed"): Family(64, 16, 16, 2048, swapped=True),
    ("sm90", "tf32_skewed"): Family(32, 32, 32, 1024, swapped=True),
    ("sm90", "weights4"): Family(128, 16, 4, 2048, swapped=True),
    ("sm90", "weights8"): Family(128, 16, 8, 2048, swapped=True),
    ("gemv", "vector"): Family(256, 16, 16, 128),
    ("light", "light"): Family(64, 16, 16, 2048),
    ("warp", "warp"): Family(32, 16, 16, 1280),
    ("scalar", "scalar"): Family(1, 16, 16, 128),
    ("sm80", "half"): Family(32, 16, 16, 1280),
    ("sm80", "tf32"): Family(16, 32, 32, 640),
    ("sm80", "tf32_unaligned"): Family(16, 32, 32, 330),
    ("sm80", "f32"): Family(16, 32, 32, 160),
    ("sm80", "f64"): Family(16, 64, 64, 64),
    ("sm80", "f64_tall"): Family(16, 64, 64, 128),
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    folder: str  # Of csrc.
    family: str
    tile_m: int
    tile_n: int

    @property
    def traits(self) -> Family:
        return _FAMILIES[self.folder, self.family]

    @property
    def needs_hopper(self) -> bool:
        return self.name.startswith("sm90")

    @property
    def is_persistent(self) -> bool:
        return self.folder == "sm90"

    @property
    def is_portable(self) -> bool:
        return self.folder == "sm80"

    @property
    def is_skewed(self) -> bool:
        return self.family.endswith("skewed")

    # How csrc/sm90/tile_shape.h and the mainloops divide a tile.

    @property
    def down(self) -> int:
        return self.tile_n if self.traits.swapped else self.tile_m

    @property
    def across(self) -> int:
        return self.tile_m if self.traits.swapped else self.tile_n

    @property
    def row_passes(self) -> int:
        return 2 if self.down == 256 and not self.traits.swapped else 1

    @property
    def col_passes(self) -> int:
        return 2 if self.across > 208 and self.traits.promotes else 1

    @property
    def step(self) -> int:
        return self.traits.step * (2 if self.family == "weights4" and self.tile_m <= 32 else 1)

    @property
    def slices(self) -> int:
        """Teams of consumers that take turns at the steps."""
        most_rows = {"weights4": 16, "weights8": 32}.get(self.family, 0)
        return 256 // self.tile_n if self.tile_m <= most_rows else 1

    @property
    def consumers(self) -> int:
        """In one slice."""
        return self.down // (64 * self.row_passes)

    @property
    def most_blocks_per_sm(self) -> int:
        return 2 if self.consumers * self.slices == 1 else 1


@functools.cache
def kernel_table() -> dict[str, Kernel]:
    text = resources.files(__package__).joinpath("kernels.csv").read_text()
    return {
        name: Kernel(name, folder, family, int(tile_m), int(tile_n))
        for name, folder, family, tile_m, tile_n in csv.reader(text.splitlines()[1:])
    }


def kernels() -> tuple[str, ...]:
    """The names that `kernel=` takes, each `<oldest GPU>_<family>_<tile rows>x<tile columns>`."""
    return tuple(kernel_table())
