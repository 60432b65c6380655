"""The steps that a layer of experts is made of. Sorted rows and weights have a batch axis of 1."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.gating import Gating
from jaxgemm._arrays.layer_step import LayerStep
from jaxgemm._arrays.order import Gathered, Order
from jaxgemm._cuda import lower
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit import conversions as cuda_conversions
from jaxgemm._cuda.emit import routing as cuda
from jaxgemm._cuda.emit.product import Arrays
from jaxgemm._portable import quantize as portable_quantize
from jaxgemm._portable import routing as portable
from jaxgemm._primitives import conversions, grouped
from jaxgemm._spec.axes import Axes, K, Labels, grouped_axes, swap_last_two
from jaxgemm._spec.formats import BF16, F32, FP8_ROWS
from jaxgemm._spec.precision import Precision

# With fewer rows, copying them costs less than the gathering kernels' large tiles would.
_LEAST_GATHERED_ROWS = 64  # For each expert.
_LEAST_GATHERED_BYTES = 8 << 20
# Gathering slows a product by about a tenth, which in wider experts also costs more than a copy.
_WIDEST_GATHERING = 1024


@dataclasses.dataclass(frozen=True)
class Steps:
    """In plain JAX and grouped products. With a `rounding`, rows are in block FP8."""

    count: int  # Of experts.
    width: int  # Of a hidden row.
    rounding: str | None
    precision: Precision

    def sort(
        self, experts: jax.Array, scores: jax.Array, multiple: int, x: jax.Array, weight: Any
    ) -> tuple[Order, Any]:
        """With the rows of `x`, for a product with `weight`."""
        order = portable.sort(experts, scores, self.count, multiple)
        return order, self.rows(x, order, weight)

    def rows(self, x: jax.Array, order: Order, weight: Any = None) -> Any:
        return self.narrow(portable.take(x, order.tokens)[None], transposed=False)

    def columns(self, x: jax.Array, order: Order) -> Any:
        """For `outer_product`."""
        return self.narrow(portable.take(x, order.tokens)[None], transposed=True)

    def narrow(self, x: jax.Array, transposed: bool, **_: Any) -> Any:
        return conversions.quantize(x, FP8_ROWS, self.rounding, transposed) if self.rounding else x

    def combine(self, y: jax.Array, *choices: Any) -> jax.Array:
        return portable.combine(y[0], *choices)

    def product(self, lhs: Any, rhs: Any, order: Order, axes: Axes, dtype: np.dtype = BF16) -> Any:
        options: Any = {"dtype": dtype, "precision": self.precision}
        return grouped.product(lhs, rhs, order.sizes[None], rhs_is_nk=axes.rhs[-1] == K, **options)

    def outer_product(self, lhs: Any, rhs: Any, order: Order, dtype: np.dtype = BF16) -> jax.Array:
        if isinstance(lhs, Blocks):
            lhs, rhs = (conversions.dequantize(x, BF16, transposed=True) for x in (lhs, rhs))
        options: Any = {"dtype": dtype, "precision": self.precision}
        return grouped.product(lhs, rhs, order.sizes[None], **options)[0]

    def stepped(
        self, *operands: Any, order: Order, step: LayerStep, axes: Axes, gate_labels: Labels
    ) -> tuple[Any, ...]:
        def multiply(lhs: Any, rhs: Any, terms: Epilogue, axes: Axes, dtype: np.dtype) -> Any:
            out = self.product(lhs, rhs, order, axes, F32 if terms.terms else dtype)
            if terms.bias is not None:
                experts = portable.experts_of_rows(order.sizes, out.shape[1])
                terms = Epilogue(bias=portable.take(terms.bias[0, :, 0], experts)[None])
            return terms.apply(out).astype(dtype)

        params: Any = {"axes": axes, "gate_labels": gate_labels, "dtype": BF16}
        return step.composed(multiply, self.narrow, *operands, **params)

    def chain(self, first: Any, params: Any, down: Any, order: Order, axes: Axes) -> jax.Array:
        """`stepped`, and then a product of its result."""
        return self.product(self.stepped(*first, order=order, **params)[0], down, order, axes)

    def quantize_slopes(self, *arrays: jax.Array, gating: Gating) -> tuple[Any, ...]:
        assert self.rounding
        return portable_quantize.quantize_slopes(*arrays, gating=gating, rounding=self.rounding)


@dataclasses.dataclass(frozen=True)
class KernelSteps(Steps):
    gpu: Gpu

    def sort(
        self, experts: jax.Array, scores: jax.Array, multiple: int, x: jax.Array, weight: Any
    ) -> tuple[Order, Any]:
        if not cuda.can_sort(self.count, self.gpu):
            return super().sort(experts, scores, multiple, x, weight)
        spreads = _has_vectors(x) and not self._gathers(x, experts.size, weight)
        order, rows = cuda.sort(
            experts, scores, self.count, multiple, x if spreads else None, self.rounding
        )
        return order, rows if spreads else self.rows(x, order, weight)

    def rows(self, x: jax.Array, order: Order, weight: Any = None) -> Any:
        if not _has_vectors(x):
            return super().rows(x, order)
        if self._gathers(x, order.tokens.size, weight):
            return Gathered(x, order.tokens)
        return cuda.spread(x, order, self.rounding)

    def columns(self, x: jax.Array, order: Order) -> Any:
        if not _has_vectors(x):
            return super().columns(x, order)
        if self.rounding:
            return cuda.spread_transposed(x, order, self.rounding)
        return self.rows(x, order)

    def combine(self, y: jax.Array, *choices: Any) -> jax.Array:
        return (cuda if _has_vectors(y) else portable).combine(y[0], *choices)

    def product(self, lhs: Any, rhs: Any, order: Order, axes: Axes, dtype: np.dtype = BF16) -> Any:
        return self._multiply(order)(lhs, rhs, axes=axes, dtype=dtype)

    def outer_product(self, lhs: Any, rhs: Any, order: Order, dtype: np.dtype = BF16) -> jax.Array:
        axes, is_narrow = grouped_axes(None), isinstance(lhs, Blocks)
        if is_narrow and not lower.can_sum_groups_of_blocks(self.gpu):
            return super().outer_product(lhs, rhs, order, dtype)
        if is_narrow:
            axes = Axes(swap_last_two(axes.lhs), swap_last_two(axes.rhs), axes.out)
        return self._multiply(order)(lhs, rhs, axes=axes, dtype=dtype, coarse_scales=is_narrow)[0]

    def stepped(self, *operands: Any, order: Order, **params: Any) -> tuple[Any, ...]:
        fused = lower.with_step(*operands, gpu=self.gpu, **self._options(order), **params)
        return fused or super().stepped(*operands, order=order, **params)

    def chain(self, first: Any, params: Any, down: Any, order: Order, axes: Axes) -> jax.Array:
        shape = params["axes"].out_shape(first[0].shape, first[1].shape)
        narrow = functools.partial(self.narrow, transposed=False)
        hidden = jax.eval_shape(narrow, jax.ShapeDtypeStruct(shape, BF16))
        then, own = Arrays(hidden, down, None, order.sizes[None]), params | self._options(order)
        out = lower.chain(
            first, own, then, self.gpu, axes=axes, dtype=BF16, precision=self.precision
        )
        return super().chain(first, params, down, order, axes) if out is None else out

    def quantize_slopes(self, *arrays: jax.Array, gating: Gating) -> tuple[Any, ...]:
        options: Any = {"gpu": self.gpu, "gating": gating, "rounding": self.rounding}
        return cuda_conversions.quantize_slopes(*arrays, **options)

    def _gathers(self, x: jax.Array, rows: int, weight: Any) -> bool:
        is_large = rows * x.shape[1] * x.dtype.itemsize >= _LEAST_GATHERED_BYTES
        is_dense = not (self.rounding or isinstance(weight, Blocks))
        fills_tiles = rows >= _LEAST_GATHERED_ROWS * self.count
        pays = is_dense and is_large and fills_tiles and self.width <= _WIDEST_GATHERING
        return pays and lower.can_gather(self.gpu)

    def _multiply(self, order: Order) -> Any:
        options = {"group_sizes": order.sizes[None], "precision": self.precision}
        return functools.partial(lower.grouped_product, gpu=self.gpu, **options)

    def _options(self, order: Order) -> dict[str, Any]:
        return {"group_sizes": order.sizes[None], "dtype": BF16, "precision": self.precision}


def _has_vectors(x: jax.Array) -> bool:
    return x.shape[-1] % cuda.VECTOR == 0


def steps_for(
    gpu: Gpu | None, down: tuple[int, ...], rounding: str | None, precision: Precision
) -> Steps:
    count, width, _ = down
    if gpu and gpu.has_kernels:
        return KernelSteps(count, width, rounding, precision, gpu)
    return Steps(count, width, rounding, precision)
