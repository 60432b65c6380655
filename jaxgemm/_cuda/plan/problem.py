"""A launch in the sizes that set its speed, and a kernel's schedule for it."""

import dataclasses
import math

from jaxgemm._cuda.plan.table import all_kernels
from jaxgemm._spec.formats import ceil_div

# Only the device knows the groups' sizes. These are typical ones, as multiples of the mean.
_GROUP_SIZES = (0.32, 0.48, 0.59, 0.69, 0.78, 0.88, 0.98, 1.09, 1.22, 1.37, 1.6, 2.03)


@dataclasses.dataclass(frozen=True)
class Problem:
    batch: int
    m: int
    n: int
    k: int
    a_batch: int  # This counts distinct matrices, so it is below `batch` if the operand is shared.
    b_batch: int
    result_bytes: int
    alignments: tuple[int, ...] = (128, 128, 128)  # The rows of A, B and the result have these.
    element_bits: tuple[int, ...] = (16, 16)  # A's come first, and then B's.
    b_is_k_major: bool = True
    result_is_m_major: bool = False
    row_groups: int = 0  # So many groups divide M, and each has its own B.
    may_split: bool = True  # It is False if only the device knows K, or the sum's order matters.
    gates: bool = False  # Whether the epilogue has a GELU or a SiLU.
    c_bytes: int = 0
    accumulates: bool = False  # The result's memory holds `c`, and nothing follows the addition.
    symmetric: bool = False  # Whether the kernel computes only the tiles of the lower triangle.
    is_gram: bool = False  # Whether A and B are one array.
    # These order the axes of A, B and the result as a View does, but leave out those of size 1.
    layouts: tuple[str, ...] = ("jrc", "jrc", "jrc")
    inner: int = 1  # This is the size of the batch level j.
    epilogue_terms: int = 0

    def rows_of_tiles(self, height: int) -> int:
        if not self.row_groups or height == 1:
            return ceil_div(self.m, height)
        groups = min(self.row_groups, self.m)
        spread = math.sqrt(1 - 1 / groups)  # The sizes add up to M, so few of them vary less.
        sizes = (round((1 + spread * (size - 1)) * self.m / groups) for size in _GROUP_SIZES)
        each = [ceil_div(size, height) for size in sizes]
        return max(ceil_div(sum(each) * groups, len(each)), ceil_div(self.m, height))

    @property
    def operands_size(self) -> int:
        """The bytes that the kernel must read."""
        b_batch = min(self.b_batch, self.batch * self.m)  # An empty group reads nothing.
        b_batch *= not self.is_gram
        a_bits, b_bits = self.element_bits
        size = (self.a_batch * self.m * a_bits + b_batch * self.n * b_bits) * self.k // 8
        return size + self.batch * self.m * self.n * self.c_bytes

    @property
    def result_size(self) -> int:
        return self.batch * self.m * self.n * self.result_bytes


@dataclasses.dataclass(frozen=True)
class Choice:
    """A kernel and its schedule: see `Schedule` in csrc/product/gemm.h."""

    kernel: str
    cluster_m: int = 1
    cluster_n: int = 1
    splits: int = 1
    band: int = 1
    blocks_per_sm: int = 1

    def __str__(self) -> str:
        parts = {
            f"{self.cluster_m}x{self.cluster_n} clusters": self.cluster_m * self.cluster_n > 1,
            f"K split {self.splits} ways": self.splits > 1,
            f"{self.blocks_per_sm} blocks an SM": self.blocks_per_sm > 1,
        }
        return ", ".join([self.kernel, *(text for text, holds in parts.items() if holds)])

    @property
    def makes_squares(self) -> bool:
        """Whether its clusters of tiles can cover a triangle."""
        kernel = all_kernels()[self.kernel]
        sides = kernel.tile_m * self.cluster_m, kernel.tile_n * self.cluster_n
        return max(sides) % min(sides) == 0

    def blocks(self, problem: Problem) -> int:
        kernel = all_kernels()[self.kernel]
        if problem.symmetric:  # See `of_triangle` in csrc/product/tile_scheduler.h.
            side = max(kernel.tile_m * self.cluster_m, kernel.tile_n * self.cluster_n)
            squares = math.comb(ceil_div(problem.n, side) + 1, 2) * problem.batch
            return squares * (side // kernel.tile_m) * (side // kernel.tile_n) * self.splits
        down = problem.rows_of_tiles(kernel.tile_m * self.cluster_m) * self.cluster_m
        across = ceil_div(problem.n, kernel.tile_n * self.cluster_n) * self.cluster_n
        return problem.batch * down * across * self.splits
