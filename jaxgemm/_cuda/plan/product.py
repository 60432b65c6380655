"""The one description of a product: dense, scaled or grouped. It names no kernel."""

import dataclasses
import enum
import math
from typing import Any

import jax
import numpy as np

from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.layer_step import LayerStep
from jaxgemm._spec.axes import Axes, Labels, M
from jaxgemm._spec.formats import Format
from jaxgemm._spec.precision import Precision

Shape = tuple[int, ...]
_NOMINAL_SIZE = 512


def nominal(size: int) -> int:
    """What plans and costs assume of a size, which in an exported function may be symbolic."""
    return _NOMINAL_SIZE if jax.export.is_symbolic_dim(size) else size


def size_in_bytes(shape: Shape, dtype: np.dtype) -> float:
    return math.prod(map(nominal, shape)) * jax.dtypes.itemsize_bits(dtype) / 8


class Pass(enum.Enum):
    """Makes another form of an operand, before the product's own call. The text is `explain`'s."""

    CAST = "copy: {0} is converted to {1.dtype}"
    DECODE = "copy: {0} is decoded to {1.dtype}"
    PLAIN = "copy: a prepared operand goes back to its plain order"
    TURN = "copy: {0} is transposed, since FP8 is read only along K"
    ROW_SCALES = "copy: the scales of {0} are repeated for each row"
    BLOCK_SCALES = "copy: the scales of {0} are repeated for each block of a row"
    WIDEN = "copy: {0} is widened to FP8"
    FACTORS = "epilogue: the scales of {0} multiply the sums"
    SQUARE_SCALES = "pass: the scales of {0} move into its exponents, to leave square blocks"
    TWO_PARTS = "copy: {0} is split into two bf16 parts"
    PAD = "padding: {0} is copied to {1}"
    SLICE = ""  # Of K, into a batch. It moves nothing.


@dataclasses.dataclass(frozen=True)
class Tensor:
    labels: Labels
    shape: Shape
    dtype: np.dtype  # Of the values.
    format: Format | None = None  # Its blocks lie along the last axis.
    prepared: bool = False
    factors: Shape | None = None  # Of what multiplies the sums: one in all, or one for each row.
    position: int = 0  # Among the caller's operands.
    made_by: "tuple[Pass, Tensor] | None" = None  # Unless it is the caller's own.
    is_gathered: bool = False  # Indices pick its rows from a source.

    def __str__(self) -> str:
        return f"{self.format or self.dtype} {list(self.shape)}"

    @property
    def sizes(self) -> dict[int, int]:
        return dict(zip(self.labels, self.shape, strict=True))

    @property
    def bytes(self) -> float:
        return size_in_bytes(self.shape, self.dtype)

    @property
    def interleaved(self) -> bool:
        return self.prepared and self.format is not None and self.format.has_nibbles

    @property
    def is_square(self) -> bool:
        return self.format is not None and self.format.block_rows > 1

    @property
    def is_widened(self) -> bool:
        return bool(self.made_by and (self.made_by[0] is Pass.WIDEN or self.made_by[1].is_widened))

    def after(self, step: Pass, **changes: Any) -> "Tensor":
        return dataclasses.replace(self, made_by=(step, self), **changes)


@dataclasses.dataclass(frozen=True)
class Product:
    a: Tensor
    b: Tensor
    out: Tensor
    precision: Precision
    epilogue: Epilogue | None = None  # With a ShapeDtypeStruct for each term.
    groups: int | None = None  # Of the axis M. Where blocks lie along it, each starts on one.
    coarse_scales: bool = False  # Both are in powers of two, and may lose their smallest elements.
    step: LayerStep | None = None  # A gate's weight and terms are just like b's.
    spares_c: bool = False  # Nothing else needs the epilogue's `c`.

    def replace(self, **changes: Any) -> "Product":
        return dataclasses.replace(self, **changes)

    def swapped(self) -> "Product":
        return self.replace(a=self.b, b=self.a)

    @property
    def axes(self) -> Axes:
        return Axes(self.a.labels, self.b.labels, self.out.labels)

    @property
    def sizes(self) -> dict[int, int]:
        return self.a.sizes | self.b.sizes | self.out.sizes

    @property
    def formats(self) -> list[Format]:
        return [x.format for x in (self.a, self.b) if x.format]

    @property
    def c_bytes(self) -> int:
        """Of an element of `c`, if it is as large as the result."""
        c = self.epilogue.c if self.epilogue else None
        return c.dtype.itemsize if c is not None and c.shape == self.out.shape else 0

    @property
    def gathers(self) -> int | None:
        """The position of an operand whose rows the kernel must pick."""
        return next((x.position for x in (self.a, self.b) if x.is_gathered), None)

    @property
    def is_grouped(self) -> bool:
        return self.groups is not None

    @property
    def row_groups(self) -> int:
        return 0 if self.groups is None or self.sums_groups else nominal(self.groups)

    @property
    def sums_groups(self) -> bool:
        return self.is_grouped and M not in self.out.labels

    @property
    def sums_groups_of_blocks(self) -> bool:
        return self.sums_groups and bool(self.formats)

    # Before a layout settles which axes merge.

    @property
    def members(self) -> int:
        return self._extent(self.axes.shared)

    @property
    def rows(self) -> int:
        """Of the first operand, that meet one matrix of the second."""
        return self._extent(tuple(x for x in self.a.labels if x not in self.b.labels))

    @property
    def cols(self) -> int:
        return self._extent(tuple(x for x in self.out.labels if x not in self.a.labels))

    @property
    def depth(self) -> int:
        return self._extent(self.axes.summed)

    def _extent(self, labels: Labels) -> int:
        return math.prod(nominal(self.sizes[label]) for label in labels)
