"""A Product as the families of kernels see it: two tensors, which rewrites may change."""

import dataclasses
import enum
import math
from typing import Any

import jax
import numpy as np

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import Epilogue, accumulator_dtype
from jaxgemm._program.product import Product
from jaxgemm._program.routing import Gathered
from jaxgemm._program.steps.step import Step
from jaxgemm._program.symmetry import Symmetry
from jaxgemm._spec.axes import Axes, Labels, M
from jaxgemm._spec.formats import BF16, C64, F16, F32, F64, Format
from jaxgemm._spec.precision import Precision

Shape = tuple[int, ...]
_NOMINAL_SIZE = 512


def nominal(size: int) -> int:
    """What plans and costs assume of a size, which in an exported function may be symbolic."""
    return _NOMINAL_SIZE if jax.export.is_symbolic_dim(size) else size


def size_in_bytes(shape: Shape, dtype: np.dtype) -> float:
    return math.prod(map(nominal, shape)) * jax.dtypes.itemsize_bits(dtype) / 8


class Rewrite(enum.Enum):
    """Makes another form of an operand before the product's call. `explain` prints the text."""

    CAST = "copy: {0} is converted to {1.dtype}"
    DECODE = "copy: {0} is decoded to {1.dtype}"
    PLAIN = "copy: a prepared operand goes back to its plain order"
    TRANSPOSE = "copy: {0} is transposed, since FP8 is read only along K"
    ROW_SCALES = "copy: the scales of {0} are repeated for each row"
    BLOCK_SCALES = "copy: the scales of {0} are repeated for each block of a row"
    WIDEN = "copy: {0} is widened to FP8"
    FACTORS = "epilogue: the scales of {0} multiply the accumulator"
    SQUARE_SCALES = "pass: the scales of {0} move into its exponents, to leave square blocks"
    TWO_PARTS = "copy: {0} is split into two bf16 parts"
    PAD = "padding: {0} is copied to {1}"
    SLICE = ""  # This cuts K into a batch, which moves nothing.


@dataclasses.dataclass(frozen=True)
class Tensor:
    labels: Labels
    shape: Shape
    dtype: np.dtype  # For a scaled tensor, this is the dtype of its values.
    format: Format | None = None  # Its blocks lie along the last axis.
    prepared: bool = False
    factors: Shape | None = None  # This is the shape of any factors of the accumulator.
    position: int = 0  # It is 0 for the Product's input, and 1 for its weight.
    made_by: "tuple[Rewrite, Tensor] | None" = None  # The caller's own operand has None.
    is_gathered: bool = False  # Indices pick its rows from a source.
    keeps_order: bool = True  # If not, its axes are folded as suits the others, and it is copied.
    is_conjugate: bool = False  # The product takes its conjugate.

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
        how = self.made_by
        return how is not None and (how[0] is Rewrite.WIDEN or how[1].is_widened)

    def in_any_order(self) -> "Tensor":
        return dataclasses.replace(self, keeps_order=False)

    def after(self, rewrite: Rewrite, **changes: Any) -> "Tensor":
        return dataclasses.replace(self, made_by=(rewrite, self), **changes)


@dataclasses.dataclass(frozen=True)
class Gemm:
    a: Tensor
    b: Tensor
    out: Tensor
    precision: Precision
    epilogue: Epilogue | None = None  # It has a ShapeDtypeStruct for each term.
    groups: int | None = None  # They divide M. Where blocks lie along M, each group starts on one.
    coarse_scales: bool = False  # The scales are powers of two, and the least elements may be lost.
    steps: tuple[Step, ...] = ()  # Any further weight has the type and the layout of b.
    spares_c: bool = False  # Nothing else needs the epilogue's `c`.
    symmetry: Symmetry | None = None
    spares_memory: bool = False  # No kernel should take a workspace only to be quicker.

    @classmethod
    def of(cls, product: Product) -> "Gemm":
        """`product` has types in place of its arrays."""
        (lhs, rhs, out), sizes = product.axes, product.group_sizes
        return cls(
            _tensor(product.lhs, lhs, 0, product.conjugates[0]),
            _tensor(product.rhs, rhs, 1, product.conjugates[1]),
            Tensor(out, product.shape, product.dtype),
            product.precision,
            product.epilogue.or_none(),
            None if sizes is None else sizes.shape[1],
            product.coarse_scales,
            product.steps,
            product.spares_c,
            product.symmetry,
            product.spares_memory,
        )

    def replace(self, **changes: Any) -> "Gemm":
        return dataclasses.replace(self, **changes)

    def swapped(self) -> "Gemm":
        return self.replace(a=self.b, b=self.a)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.a, self.b, self.out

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
    def is_plain(self) -> bool:
        """Whether it is a product of two dense arrays of known sizes, and nothing more."""
        is_known = all(isinstance(size, int) for size in self.sizes.values())
        return is_known and not (self.formats or self.is_grouped or self.steps or self.symmetry)

    @property
    def has_one_real_type(self) -> bool:
        """Whether both operands have one real type, and the result that or their accumulator's."""
        dtype = self.a.dtype
        is_real = dtype == self.b.dtype and dtype in (BF16, F16, F32, F64)
        return is_real and self.out.dtype in (dtype, accumulator_dtype(dtype))

    @property
    def bytes(self) -> float:
        return self.a.bytes + self.b.bytes + self.out.bytes

    @property
    def is_complex(self) -> bool:
        return C64 in (self.a.dtype, self.b.dtype)

    @property
    def c_bytes(self) -> int:
        """The size of an element of `c`, or 0 unless `c` is as large as the result."""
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

    # These sizes hold before a layout has settled which axes merge.

    @property
    def batch_size(self) -> int:
        return self._extent(self.axes.shared)

    @property
    def rows(self) -> int:
        """How many rows of the first operand meet one matrix of the second."""
        return self._extent(tuple(x for x in self.a.labels if x not in self.b.labels))

    @property
    def cols(self) -> int:
        return self._extent(tuple(x for x in self.out.labels if x not in self.a.labels))

    @property
    def depth(self) -> int:
        return self._extent(self.axes.summed)

    def _extent(self, labels: Labels) -> int:
        return math.prod(nominal(self.sizes[label]) for label in labels)


def _tensor(
    x: Operand | Gathered, labels: Labels, position: int, conjugates: bool = False
) -> Tensor:
    if isinstance(x, Gathered):
        return dataclasses.replace(_tensor(x.types, labels, position), is_gathered=True)
    if not isinstance(x, Blocks):
        return Tensor(
            labels, x.shape, x.dtype, position=position, is_conjugate=conjugates and x.dtype == C64
        )
    factors = None if x.tensor_scale is None else (*x.tensor_scale.shape, *[1] * x.ndim)[: x.ndim]
    return Tensor(labels, x.shape, x.format.element, x.format, x.prepared, factors, position)
