"""The call of the einsum kernel."""

import jax

from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._cuda import library
from jaxgemm._cuda.einsum.offer import EinsumOffer
from jaxgemm._cuda.emit.call import Buffer, call
from jaxgemm._program.op import Outputs
from jaxgemm._program.product import Product


def emit_einsum(offer: EinsumOffer, product: Product) -> Outputs:
    """The attributes describe the axes, so each buffer is one row."""
    a, b = (product.rhs, product.lhs) if offer.swaps else (product.lhs, product.rhs)
    arguments = {"a": Buffer(a.reshape(1, 1, 1, -1)), "b": Buffer(b.reshape(1, 1, 1, -1))}
    parts, (result,) = offer.tiling.parts, product.outputs
    is_final = parts == 1 and not product.epilogue.or_none()
    dtype = product.dtype if is_final else accumulator_dtype(a.dtype)
    results = {"out": Buffer(jax.ShapeDtypeStruct((1, 1, parts, result.size), dtype))}
    out = call(library.EINSUM, arguments, results, offer.tiling.attributes)["out"]
    out = (out.sum(2) if parts > 1 else out).reshape(result.shape)
    return (out if is_final else product.epilogue.apply(out).astype(product.dtype),)
