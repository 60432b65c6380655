"""The passes between dense and block-scaled arrays, which have at least two axes."""

import math
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.node import Node, static, typed
from jaxgemm._arrays.resize import resized
from jaxgemm._portable.dequantize import dequantize
from jaxgemm._portable.quantize import quantize
from jaxgemm._program.op import Op, Outputs, Run, type_name
from jaxgemm._spec.axes import Labels, oriented, swap_last_two
from jaxgemm._spec.formats import BF16, E4M3, F16, F32, I8, Format

Entry = TypeVar("Entry")
# The forms that `Quantize` makes. Each number counts the axes that the last one moves in front of.
AS_STORED, TRANSPOSED, BOTH = (0,), (1,), (0, 1)
RUN_LENGTH = 16  # The kernels move so many elements of a row at once: see csrc/passes/quantize.


def in_form(per_axis: tuple[Entry, ...], form: int) -> tuple[Entry, ...]:
    start = len(per_axis) - 1 - form
    return (*per_axis[:start], per_axis[-1], *per_axis[start:-1])


def quantizable(x: jax.Array) -> jax.Array:
    """`x` in a type that `Quantize` takes. float64 saturates."""
    if x.dtype.itemsize > F32.itemsize:
        largest = float(jnp.finfo(F32).max)
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, -largest, largest), x)
    return x if x.dtype in (BF16, F16) else x.astype(F32)


class Affine(Node):
    """`((x - shift) * factor * gain + bias).astype(dtype)`: a norm's last step, or a bare cast.

    The shift and the factor are `[rows, 1]` in float32. The gain and the bias are
    `[examples, columns]`, and each example has an equal share of the rows.
    """

    dtype: np.dtype = static()
    shift: jax.Array | None = None
    factor: jax.Array | None = None
    gain: jax.Array | None = None
    bias: jax.Array | None = None

    @property
    def terms(self) -> dict[str, jax.Array]:
        return {name: x for name, x in vars(self).items() if name != "dtype" and x is not None}

    def apply(self, x: jax.Array) -> jax.Array:
        y = x.astype(F32)
        for name, term in self.terms.items():
            operation = {"shift": jnp.subtract, "bias": jnp.add}.get(name, jnp.multiply)
            y = operation(y.reshape(len(term), -1, x.shape[-1]), term[:, None].astype(F32))
        return y.reshape(x.shape).astype(self.dtype)


class Quantize(Op[tuple[Blocks, ...]]):
    """Quantizes `x`, `x.mT`, or both from one read.

    With both, the rows may lie along several axes, of which the last is a multiple of the block.
    """

    title = "quantize"

    x: jax.Array
    format: Format = static()
    rounding: str = static()
    forms: tuple[int, ...] = static(default=AS_STORED)
    zero_points: bool = static(default=False)
    # A shard needs the whole tensor's largest magnitude, and the mesh axes that cut its blocks.
    amax: jax.Array | None = None
    row_split: tuple[str, ...] = static(default=())
    affine: Affine | None = None  # It is applied first. Only the lowering for a GPU sets it.

    def __str__(self) -> str:
        if self.affine is None:
            return super().__str__()
        terms = "".join(f"{name}, " for name in self.affine.terms)
        return f"read {type_name(self.x)}, {terms}round to {self.affine.dtype}, {super().__str__()}"

    @property
    def takes_affine(self) -> bool:
        """Whether the kernel that applies one can make these forms, with no padding."""
        blocked = [self.x.shape[-1], *(self.x.shape[-2] for form in self.forms if form)]
        is_recipe = self.format.element == E4M3 and bool(self.format.block_cols)
        return is_recipe and max(self.forms) < 2 and not any(n % RUN_LENGTH for n in blocked)

    @property
    def outputs(self) -> tuple[Blocks, ...]:
        def blocks(shape: tuple[int, ...], format: Format) -> Blocks:
            scales = typed(format.scales_shape(shape), format.scale_dtypes[0])
            tensor_scale = typed(shape[:-2], F32) if format.has_tensor_scale else None
            zero_points = typed(scales.shape, I8) if self.zero_points else None
            return Blocks(typed(shape, format.element), scales, tensor_scale, format, zero_points)

        return tuple(blocks(in_form(self.x.shape, form), self.format) for form in self.forms)

    def expand(self, run: Run) -> tuple[Blocks, ...]:
        x, axes = self.x, self.forms[-1]
        if self.affine is not None:
            return run(self.replace(x=self.affine.apply(x), affine=None))
        if axes > 1:
            shape = *x.shape[: -1 - axes], math.prod(x.shape[-1 - axes : -1]), x.shape[-1]
            both = run(self.replace(x=x.reshape(shape), forms=BOTH))
            return jax.tree.map(lambda leaf, wanted: leaf.reshape(wanted.shape), both, self.outputs)
        if self.forms == BOTH and self.format.block_rows == self.format.block_cols:
            (blocks,) = self.replace(forms=AS_STORED).expand(run)
            return blocks, jax.tree.map(jnp.matrix_transpose, blocks)
        options = self.format, self.rounding, self.zero_points, self.amax, self.row_split
        return tuple(quantize(x.mT if form else x, *options) for form in self.forms)

    def untransposed(self, operand: object, order: Labels) -> Self | None:
        swaps = max(self.forms) < 2 and order == swap_last_two(tuple(sorted(order)))
        if not swaps or (self.affine and self.affine.terms):
            return None
        return self.replace(forms=tuple(1 - form for form in self.forms))


class QuantizeAndSum(Op[Outputs]):
    """Makes both forms of a product's cotangent, and its columns' sums for a bias's gradient."""

    title = "quantize, and sum each column"

    quantize: Quantize

    @property
    def outputs(self) -> Outputs:
        *batch, _, cols = self.quantize.x.shape
        return *self.quantize.outputs, typed((*batch, 1, cols), F32)

    def expand(self, run: Run) -> Outputs:
        return *run(self.quantize), self.quantize.x.sum(-2, F32, keepdims=True)


class Dequantize(Op[jax.Array]):
    title = "dequantize"

    blocks: Blocks
    dtype: np.dtype = static()
    transposed: bool = static(default=False)  # Whether the result's last two axes are swapped.

    @property
    def outputs(self) -> jax.Array:
        return typed(oriented(self.blocks.shape, self.transposed), self.dtype)

    def expand(self, run: Run) -> jax.Array:
        dense = dequantize(self.blocks, self.dtype)
        return dense.mT if self.transposed else dense


class Requantize(Op[Blocks]):
    """Quantizes the transpose of a matrix in `fp8_1x128`, padded with zeros to aligned rows."""

    title = "requantize"

    blocks: Blocks
    format: Format = static()
    rounding: str = static()

    @property
    def _padded_shape(self) -> tuple[int, int]:
        rows, cols = self.blocks.shape
        return rows + -rows % 16, cols

    def _quantize(self, dense: jax.Array) -> Quantize:
        return Quantize(dense, self.format, self.rounding, TRANSPOSED)

    @property
    def outputs(self) -> Blocks:
        return self._quantize(typed(self._padded_shape, BF16)).outputs[0]

    def expand(self, run: Run) -> Blocks:
        dense = resized(run(Dequantize(self.blocks, BF16)), self._padded_shape)
        return run(self._quantize(dense))[0]
