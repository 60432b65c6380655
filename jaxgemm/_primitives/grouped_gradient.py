"""The gradient of a grouped product's weights, under a recipe.

It sums along the rows, so blocks must start anew with each group. Each device pads its own groups
to whole blocks as it quantizes them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._cuda.device import Gpu
from jaxgemm._portable.routing import padded
from jaxgemm._primitives import grouped
from jaxgemm._primitives.conversions import dequantize
from jaxgemm._primitives.define import Operation
from jaxgemm._primitives.expert_steps import steps_for
from jaxgemm._primitives.quantized_product import Recipe
from jaxgemm._spec.axes import broadcast_size
from jaxgemm._spec.formats import BF16, F32, F64, FP8_ROWS
from jaxgemm._spec.precision import Precision, is_highest


def weights_gradient(
    x: Operand, dy: jax.Array, sizes: jax.Array, recipe: Recipe, **options: Any
) -> jax.Array:
    """As the outer product of `grouped.product`. No kernel has groups of MX blocks."""
    common = F32 if is_highest(options["precision"]) else BF16
    # The scales are powers of two, so new blocks change only elements that underflow in them.
    x = dequantize(x, common, False) if isinstance(x, Blocks) else x.astype(common)
    has_work = all(isinstance(n, int) and n for n in (*x.shape, *dy.shape, *sizes.shape))
    if recipe.activations == FP8_ROWS and common == BF16 and options["dtype"] != F64 and has_work:
        return _in_blocks(x, dy.astype(BF16), sizes, rounding=recipe.rounding, **options)
    return grouped.product(x, dy.astype(common), sizes, **options)


def _lower(
    *operands: jax.Array,
    gpu: Gpu | None = None,
    rounding: str,
    dtype: np.dtype,
    precision: Precision,
) -> jax.Array:
    def member(x: jax.Array, dy: jax.Array, sizes: jax.Array) -> jax.Array:
        steps = steps_for(gpu, (sizes.size, x.shape[1], dy.shape[1]), rounding, precision)
        order = padded(sizes, x.shape[0], FP8_ROWS.block_length(1))
        return steps.outer_product(steps.columns(x, order), steps.columns(dy, order), order, dtype)

    if (count := broadcast_size(x.shape[0] for x in operands)) == 1:
        return member(*(x[0] for x in operands))[None]
    # An index past the end of a shared operand is clamped to its only member.
    return lax.map(lambda i: member(*(x[i] for x in operands)), jnp.arange(count))


_in_blocks = Operation("grouped_gradient", grouped.result_type, _lower, _lower)
grouped.define_like_outer_product(_in_blocks)
