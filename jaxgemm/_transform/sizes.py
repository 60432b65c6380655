"""The sizes at which one of JAX's dense products has something to gain."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxgemm._arrays.node import typed
from jaxgemm._cuda import planner
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.xla import may_gain, time_to_beat
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._program import product as program
from jaxgemm._program.symmetry import Symmetry
from jaxgemm._spec.axes import Axes, B, K, M, N, positions
from jaxgemm._spec.precision import Precision
from jaxgemm._transform.products import Product, origin_of

MOST_NARROW, MANY_TOKENS = 512, 8192


class Size(NamedTuple):
    batch: int
    tokens: int
    inputs: int
    outputs: int  # Products of one input run as one, and so count each other's.

    @property
    def is_known(self) -> bool:
        return all(isinstance(size, int) for size in self)

    @property
    def is_narrow(self) -> bool:
        """Whether memory bounds it, so that FP8 would only add passes.

        A small model keeps its recipe, and so shows the numbers that a large one would.
        """
        return self.is_known and min(self[2:]) <= MOST_NARROW and self.tokens >= MANY_TOKENS

    def may_gain(self, gpu: Gpu, dtype: np.dtype, precision: Precision) -> bool:
        return not self.is_known or may_gain(gpu, *self) or self.saving(gpu, dtype, precision) > 0

    def saving(
        self, gpu: Gpu, dtype: np.dtype, precision: Precision, symmetry: Symmetry | None = None
    ) -> float:
        """The microseconds that the kernels save on the product alone, in the best of layouts."""
        types = self.types(dtype, precision, symmetry)
        bar = time_to_beat(Gemm.of(types), gpu)
        plan = planner.plan(types, gpu) if bar else None
        return bar - plan.microseconds if plan and plan.offer else 0

    def types(
        self, dtype: np.dtype, precision: Precision, symmetry: Symmetry | None
    ) -> program.Product:
        a, b = (typed((self.batch, rows, self.inputs), dtype) for rows in self[1::2])
        axes = Axes((B, M, K), (B, N, K), (B, M, N))
        return program.Product.of(a, b, axes, dtype, precision, symmetry=symmetry)


def why_no_gain(
    gpu: Gpu, dtype: np.dtype, precision: Precision, symmetry: Symmetry | None = None
) -> str:
    """The size is the reason only if a large product of that kind could gain."""
    large = Size(1, 8192, 8192, 8192)
    has_price = time_to_beat(Gemm.of(large.types(dtype, precision, symmetry)), gpu)
    if has_price or (not symmetry and may_gain(gpu, *large)):
        return "XLA is as quick at this size"
    return f"no kernel is known to be quicker in {dtype} on an {gpu.name}"


def sizes_of(products: Sequence[Product]) -> dict[Product, Size]:
    def extent(product: Product, labels: Sequence[int]) -> int:
        return math.prod(product.result.shape[i] for i in positions(labels, product.axes.out))

    dense = [x for x in products if x.op.name == "dot_general" and not x.parameter.is_quantized]
    outputs = collections.Counter[object]()
    for product in dense:
        outputs[origin_of(product.x)] += extent(product, product.features)

    def size(product: Product) -> Size:
        axes = product.axes
        tokens = product.examples * extent(
            product, [label for label in axes.out if label not in axes.rhs]
        )
        return Size(
            extent(product, axes.shared), tokens, product.depth, outputs[origin_of(product.x)]
        )

    return {product: size(product) for product in dense}
