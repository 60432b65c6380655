"""Training's weight gradient on the kernel for square blocks, which is far quicker.

A scale that is a power of two can move into its elements' exponents. So each scale of a row becomes
the row's largest, times one for its square block, times a rest that goes into the elements. They
lose bits only if that rest takes them below E4M3's range.
"""

import jax.numpy as jnp

from jaxgemm._cuda import library
from jaxgemm._cuda.call import Buffer, call, pad_to_multiples
from jaxgemm._cuda.notes import note
from jaxgemm._cuda.sides import Side

_BLOCK = 128
_SCALE_OF_ZEROS = 2.0**-126


def with_square_blocks(side: Side) -> Side:
    note("pass: the second operand's scales move into its exponents, to leave square blocks")
    scales = side.scales
    # Zeros and NaN stay out of the larger scales. NaN goes into its own elements.
    counted = jnp.where(scales > _SCALE_OF_ZEROS, scales, 0)
    factors = jnp.maximum(counted.max(-1, keepdims=True), _SCALE_OF_ZEROS)
    relative = jnp.maximum(counted / factors, _SCALE_OF_ZEROS)
    padded = pad_to_multiples(relative, _BLOCK, 1)
    squares = padded.reshape(*padded.shape[:-2], -1, _BLOCK, padded.shape[-1]).max(-2)
    rest = relative / side._replace(scales=squares, scale_rows=_BLOCK).with_row_scales().scales
    rest = jnp.where(scales > _SCALE_OF_ZEROS, rest, jnp.where(jnp.isnan(scales), scales, 0))

    values = pad_to_multiples(side.values, _BLOCK)
    arguments = {
        name: Buffer(x.reshape(1, 1, -1, x.shape[-1]))
        for name, x in (("values", values), ("factors", rest))
    }
    results = {"out": arguments["values"].like(values.dtype)}
    values = call(library.RESCALE, arguments, results, {}, overwrites="values")["out"].reshape(
        values.shape
    )
    return side._replace(values=values, scales=squares, scale_rows=_BLOCK, factors=factors)
