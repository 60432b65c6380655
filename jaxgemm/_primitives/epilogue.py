"""The part that an epilogue plays in a product's sharding and differentiation."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._arrays.epilogue import Epilogue, accumulator_dtype, derivative_of
from jaxgemm._arrays.meshes import not_reduced, sharding_like
from jaxgemm._primitives.bilinear import total
from jaxgemm._spec.axes import Labels, positions


def placed(epilogue: Epilogue, sharding: NamedSharding | None) -> Epilogue:
    """The terms split as the result is, so that Explicit axes let plain JAX combine them."""
    if sharding is None:
        return not_reduced(epilogue)
    splits = sharding.spec.partitions

    def place(term: jax.Array) -> jax.Array:
        spec = (None if n == 1 else x for n, x in zip(term.shape, splits, strict=True))
        return jax.reshard(term, sharding.update(spec=PartitionSpec(*spec)))

    return jax.tree.map(place, epilogue)


def jvp(
    multiply: Callable[..., jax.Array],
    saving: Callable[[str], tuple[jax.Array, ...]] | None,
    epilogue: Epilogue,
    tangents: Epilogue,
    operands_term: jax.Array | None,
    dtype: np.dtype,
    is_jaxs: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """The result and its tangent, from one call of `multiply(epilogue=..., dtype=...)`.

    `saving(activation)` may serve instead: it gives the result, and the same before its activation.
    `operands_term` is `alpha` times the accumulator's tangent. None stands for zero. If the product
    `is_jaxs` own, it and its terms' gradients are rounded as there, so XLA fuses them alike.
    """
    wide, activation = accumulator_dtype(dtype), epilogue.activation
    affine = epilogue.replace(activation=None)
    terms = [operands_term, tangents.bias]
    if tangents.c is not None:
        terms.append(
            tangents.c if epilogue.beta is None else tangents.c.astype(wide) * epilogue.beta
        )
    if tangents.beta is not None:
        terms.append(tangents.beta * epilogue.c_as_read(wide))

    # Fuse all that the derivative does not look inside. ReLU's derivative shows in its result.
    result = None
    if tangents.alpha is not None:
        accumulator = multiply(epilogue=Epilogue(), dtype=wide)
        terms.append(tangents.alpha * accumulator)
        out = affine.apply(accumulator)
    elif activation is None or activation == "relu":
        result = out = multiply(epilogue=epilogue, dtype=dtype)
    elif saving is not None:
        result, out = saving(activation)
    else:
        out = multiply(epilogue=affine, dtype=dtype if is_jaxs else wide)

    like_out = functools.partial(
        jnp.broadcast_to, shape=out.shape, out_sharding=sharding_like(jax.typeof(out))
    )
    given = [x for x in terms if x is not None]
    summed_in = dtype if is_jaxs and {x.dtype for x in given} == {dtype} else wide
    tangent = total(like_out(x.astype(summed_in)) for x in given)
    if result is None:
        result = Epilogue(activation=activation).apply(out.astype(wide)).astype(dtype)
    if tangent is not None and activation is not None:
        tangent = _through(activation, out, tangent.astype(out.dtype))
    return result, None if tangent is None else tangent.astype(dtype)


# The backward pass then saves the pre-activation, and not its float32 derivative.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)
def _through(activation: str, saved: jax.Array, tangent: jax.Array) -> jax.Array:
    return tangent * derivative_of(activation, saved)


def transposed_terms(
    epilogue: Epilogue, cotangent: jax.Array, multiply: Callable[..., jax.Array]
) -> Epilogue:
    """The cotangents of the terms in which the result is linear, and None for the others."""
    if epilogue.activation is not None:
        raise NotImplementedError(
            f"`gemm` with activation={epilogue.activation!r} is not linear. Use `jax.vjp`."
        )
    linear = {name: x.aval for name, x in epilogue.terms.items() if ad.is_undefined_primal(x)}
    wide = cotangent.astype(accumulator_dtype(cotangent.dtype))
    product = multiply(dtype=wide.dtype) if "alpha" in linear else jnp.zeros_like(wide)
    zeros = {name: ad.zeros_like_aval(aval) for name, aval in linear.items()}
    _, pullback = jax.vjp(lambda terms: epilogue.replace(**terms).apply(product), zeros)
    return Epilogue(**pullback(wide)[0])


def transposed(
    epilogue: Epilogue, cotangent: jax.Array, out: Labels, gradient: Labels
) -> tuple[jax.Array, Epilogue | None]:
    """The cotangent and the epilogue of a gradient's product. `alpha` is in one of the two."""
    if (alpha := epilogue.alpha) is None:
        return cotangent, None
    sizes = dict(zip(out, alpha.shape, strict=True))
    if any(size != 1 and label not in gradient for label, size in sizes.items()):
        return (alpha * cotangent.astype(alpha.dtype)).astype(cotangent.dtype), None
    order = [label for label in gradient if label in out]
    order += [label for label in out if label not in gradient]
    shape = [sizes.get(label, 1) for label in gradient]
    return cotangent, Epilogue(alpha.transpose(positions(order, out)).reshape(shape))
