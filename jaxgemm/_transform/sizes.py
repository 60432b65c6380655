"""The sizes at which one of JAX's dense products has something to gain."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.xla import may_gain
from jaxgemm._spec.axes import positions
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

    def may_gain(self, gpu: Gpu) -> bool:
        return not self.is_known or may_gain(gpu, *self)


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
