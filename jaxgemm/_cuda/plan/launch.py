"""One GEMM call as data: the buffers that it reads and writes, but not yet its kernel."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.epilogue import EXACT_GELU, Epilogue, accumulator_dtype
from jaxgemm._cuda import library
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.gemm import Gemm, Rewrite, Shape, Tensor, nominal, size_in_bytes
from jaxgemm._cuda.plan.layout import View, lay_out
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._spec.formats import BF16, C64, F16, F32, ceil_div

_UNIT_BYTES = 16  # TMA and vector loads need each contiguous row to be a multiple of this.
_CACHE_LINE_BYTES = 128


class Padding(enum.Enum):
    NONE = enum.auto()
    ROWS = enum.auto()  # The contiguous axis is padded to a multiple of 16 bytes or more.
    TIGHT = enum.auto()  # It is padded to the very next multiple of 16 bytes.
    PORTABLE = enum.auto()  # K is padded as well, and XLA does it.


UNPADDED = Padding.NONE, Padding.NONE


class Buffer(NamedTuple):
    """What a kernel sees of a tensor."""

    tensor: Tensor
    view: View
    shape: Shape  # It includes any padding.
    dtype: np.dtype
    repacked: bool = False  # The call pads or decodes it first: see csrc/passes/repack/repack.h.

    def size(self, axis: str) -> int:
        return self.shape[self.view.layout.index(axis)]

    @property
    def bytes(self) -> float:
        return size_in_bytes(self.shape, self.dtype)

    @property
    def unpadded(self) -> Shape:
        return self.view.shape(self.tensor.sizes)

    @property
    def is_decoded(self) -> bool:
        return self.dtype != self.tensor.dtype

    def doubled(self, axes: str) -> "Buffer":
        sizes = zip(self.shape, self.view.layout, strict=True)
        return self._replace(shape=tuple(n * (1 + (x in axes)) for n, x in sizes), dtype=F32)


class Work(NamedTuple):
    """One line of `explain`: a launch or a part of one, and its predicted time."""

    text: str
    microseconds: float = 0


@dataclasses.dataclass(frozen=True)
class Launch:
    gemm: Gemm  # It is in the form that the call takes, and has an epilogue only if that is fused.
    a: Buffer
    b: Buffer
    out: Buffer
    is_reserve: bool  # Such a launch is taken only on request, or where nothing else runs.
    # The rest is for a call that runs more than its kernel.
    target: str = library.GEMM
    workspace: Mapping[str, tuple[Shape, np.dtype, str]] = dataclasses.field(default_factory=dict)
    attributes: Mapping[str, int | float | str] = dataclasses.field(default_factory=dict)
    work: tuple[Work, ...] = ()
    exact: "Offer | None" = None  # It runs instead if the widened weights are not exact.
    commutes: bool = False  # Its Gram matrix needs no mirroring, provided that K is not split.

    @property
    def overwrites_c(self) -> bool:
        """XLA would otherwise copy a sum back in each turn of a loop."""
        c = self.gemm.epilogue.c if self.gemm.epilogue and self.gemm.c_bytes else None
        is_like_c = c is not None and c.dtype == self.out.dtype
        return self.gemm.spares_c and is_like_c and self.is_one_product

    @property
    def leaves_mirroring(self) -> bool:
        """Whether a symmetric result is not yet mirrored when the call ends."""
        return bool(self.gemm.symmetry) and not (self.commutes or "mirror" in self.attributes)

    @property
    def is_one_product(self) -> bool:
        return self.target == library.GEMM and not self.b.tensor.is_widened

    @property
    def real_buffers(self) -> tuple[Buffer, Buffer, Buffer]:
        """The operands and the result, with the sizes of a complex product's real form."""
        if not self.gemm.is_complex:
            return self.a, self.b, self.out
        depth = "c" * (self.a.dtype == C64)
        return self.a.doubled(depth), self.b.doubled("r" + depth), self.out.doubled("c")

    @property
    def problem(self) -> Problem:
        def batch_size(x: Buffer) -> int:
            return nominal(x.size("i") * x.size("j"))

        def alignment(x: Buffer) -> int:
            return math.gcd(int(size_in_bytes(x.shape[-1:], x.dtype)), _CACHE_LINE_BYTES)

        def layout(x: Buffer) -> str:
            return "".join(axis for axis in x.view.layout if x.size(axis) != 1)

        a, b, out = self.real_buffers
        depths = a.size("c"), b.size("c")
        is_depth_known = all(isinstance(depth, int) for depth in depths)
        sums_groups, epilogue = self.gemm.sums_groups, self.gemm.epilogue or Epilogue()
        only_adds = epilogue.terms.keys() <= {"alpha", "c"} and not epilogue.activation
        return Problem(
            batch=batch_size(out),
            m=nominal(out.size("r")),
            n=nominal(out.size("c")),
            k=ceil_div(min(map(nominal, depths)), nominal(out.size("j")) if sums_groups else 1),
            a_batch=batch_size(a),
            b_batch=batch_size(b),
            result_bytes=out.dtype.itemsize,
            alignments=tuple(map(alignment, (a, b, out))),
            element_bits=tuple(jax.dtypes.itemsize_bits(x.dtype) for x in (a, b)),
            b_is_k_major=b.view.layout[-1] == "c",
            result_is_m_major=out.view.layout[-1] == "r",
            row_groups=self.gemm.row_groups,
            may_split=is_depth_known and not (sums_groups or self.commutes),
            gates=epilogue.activation in ("gelu", "silu"),
            c_bytes=self.gemm.c_bytes,
            accumulates=self.overwrites_c and only_adds and out.dtype == F32,
            symmetric=self.attributes.get("mirror") == "kernel",
            is_gram=bool(self.gemm.symmetry and self.gemm.symmetry.is_gram),
            layouts=tuple(map(layout, (a, b, out))),
            inner=nominal(out.size("j")),
            epilogue_terms=len(epilogue.terms),
        )


class Offer(NamedTuple):
    """A launch with its kernel and schedule, and all the work that it takes."""

    gemm: Gemm  # This is the product as it was described, before any rewrite.
    work: tuple[Work, ...]
    launch: Launch
    choice: Choice

    @property
    def microseconds(self) -> float:
        return sum(work.microseconds for work in self.work)


def arrange(
    gemm: Gemm,
    paddings: tuple[Padding, Padding] = (Padding.ROWS, Padding.ROWS),
    *,
    k_major: str = "",
    free_result: bool = False,
    column: int | None = None,
    any_strides: bool = False,
    is_reserve: bool = False,
) -> Launch:
    """A product whose operands have the kernel's types, as a call. `lay_out` has the options."""
    # The kernels gain from square blocks only along N.
    a, b = forms.with_row_scales(gemm.a), gemm.b
    if b.is_square and b.labels[-2] in a.labels:
        b = forms.with_row_scales(b)
    gemm = gemm.replace(a=a, b=b)
    column = b.labels[-2] if b.is_square else column
    layout = lay_out(gemm, k_major, free_result, column, any_strides)

    accumulator, wanted = accumulator_dtype(C64 if gemm.is_complex else a.dtype), gemm.out.dtype
    is_stored = wanted in ((BF16, F16, F32) if accumulator == F32 else (accumulator,))
    fuses = is_stored and _is_fusible(gemm.epilogue, layout.out)
    dtype = wanted if fuses else accumulator
    return Launch(
        gemm if fuses else gemm.replace(epilogue=None),
        _buffer(a, layout.a, paddings[0]),
        _buffer(b, layout.b, paddings[1]),
        Buffer(gemm.out, layout.out, layout.out.shape(gemm.out.sizes), dtype),
        is_reserve,
    )


def is_aligned(length: int, dtype: np.dtype) -> bool:
    return length * jax.dtypes.itemsize_bits(dtype) % (8 * _UNIT_BYTES) == 0


def needs_no_padding(x: Tensor) -> bool:
    """Whether `x` is aligned in its stored layout, or is padded anyway as it is decoded to bf16."""
    length = next((size for size in reversed(x.shape) if size != 1), 1)
    return _source_to_decode(x) is not None or is_aligned(length, x.dtype)


def _source_to_decode(x: Tensor) -> Tensor | None:
    return x.made_by[1] if x.made_by and (x.made_by[0], x.dtype) == (Rewrite.DECODE, BF16) else None


def _is_fusible(epilogue: Epilogue | None, view: View) -> bool:
    """Kernels take one alpha and one beta for each batch element, no complex term, and no erf."""
    if epilogue and epilogue.activation == EXACT_GELU:
        return False
    in_matrix = [x for axis in "rc" for x in view.groups[view.layout.index(axis)]]
    return not any(jnp.iscomplexobj(term) for term in jax.tree.leaves(epilogue)) and all(
        weight is None or all(weight.shape[view.labels.index(x)] == 1 for x in in_matrix)
        for weight in ((epilogue.alpha, epilogue.beta) if epilogue else ())
    )


def _buffer(x: Tensor, view: View, padding: Padding) -> Buffer:
    shape, bits = view.shape(x.sizes), jax.dtypes.itemsize_bits(x.dtype)
    # Where XLA transposes, it pads in the same pass.
    if padding is not Padding.PORTABLE and not view.transposes(x.sizes) and _can_repack(shape):
        row = padded_row(ceil_div(shape[-1] * bits, 8), padding is Padding.TIGHT) * 8 // bits
        if (source := _source_to_decode(x)) and shape[-1] == x.shape[-1]:
            return Buffer(forms.readable(source, True), view, (*shape[:-1], row), BF16, True)
        if padding is not Padding.NONE and not is_aligned(shape[-1], x.dtype):
            return Buffer(x, view, (*shape[:-1], row), x.dtype, True)
    padded = view.layout[-1] * (padding is not Padding.NONE) + "c" * (padding is Padding.PORTABLE)
    unit = 8 * _UNIT_BYTES // bits
    sizes = zip(shape, view.layout, strict=True)
    return Buffer(x, view, tuple(n + -n % unit if y in padded else n for n, y in sizes), x.dtype)


def _can_repack(shape: Shape) -> bool:
    return all(isinstance(size, int) for size in shape) and math.prod(shape[:-1]) < 2**31


def padded_row(size: int, tight: bool = False) -> int:
    """A row's padded size in bytes. Unless `tight`, a long row fills whole cache lines."""
    multiple = _UNIT_BYTES
    while not tight and 2 * multiple <= min(_CACHE_LINE_BYTES, size // 4):
        multiple *= 2
    return ceil_div(size, multiple) * multiple
