"""What `gemm` does to a product's accumulator before it is rounded."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.node import Node, static
from jaxgemm._spec.formats import F32

EXACT_GELU = "gelu_exact"  # Kernels have this one as a layer's step, but not in an Epilogue.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    EXACT_GELU: functools.partial(jax.nn.gelu, approximate=False),
}


def accumulator_dtype(result: np.dtype) -> np.dtype:
    """The dtype of the arithmetic that is rounded to `result`."""
    return result if result in (np.float64, np.complex64, np.complex128) else F32


def derivative_of(activation: str, x: jax.Array) -> jax.Array:
    """In `x`'s dtype. If a gradient ended in a cast, XLA would write out its float32 form."""
    wide = x.astype(accumulator_dtype(x.dtype))
    return jax.jvp(ACTIVATIONS[activation], (wide,), (jnp.ones_like(wide),))[1].astype(x.dtype)


class Epilogue(Node):
    """`activation(alpha * accumulator + beta * c + bias)`, without the parts that are None.

    Each array has the result's rank, and each of its axes the result's size or 1. `alpha` and
    `beta` have the result's `accumulator_dtype`; `c` and `bias` have any. `beta` needs `c`.
    """

    alpha: jax.Array | None = None
    beta: jax.Array | None = None
    c: jax.Array | None = None
    bias: jax.Array | None = None
    activation: str | None = static(default=None)

    @property
    def terms(self) -> dict[str, jax.Array]:
        named = {"alpha": self.alpha, "beta": self.beta, "c": self.c, "bias": self.bias}
        return {name: term for name, term in named.items() if term is not None}

    def or_none(self) -> "Epilogue | None":
        return self if self.terms or self.activation else None

    def apply(self, accumulator: jax.Array) -> jax.Array:
        """The result, still in the dtype of `accumulator`."""
        out = accumulator if self.alpha is None else self.alpha * accumulator
        if self.c is not None:
            c = self.c_as_read(accumulator.dtype)
            out += c if self.beta is None else self.beta * c
        if self.bias is not None:
            out += self.bias.astype(accumulator.dtype)
        return out if self.activation is None else ACTIVATIONS[self.activation](out)

    def after(self, multiply: Callable[..., jax.Array], dtype: np.dtype) -> jax.Array:
        """The result in `dtype`, from a product that cannot fuse it: `multiply(dtype=...)`."""
        if not self.or_none():
            return multiply(dtype=dtype)
        return self.apply(multiply(dtype=accumulator_dtype(dtype))).astype(dtype)

    def c_as_read(self, dtype: np.dtype) -> jax.Array:
        """Where `beta` is 0, NaN and Inf are 0. Finite values stay: they are its derivative."""
        assert self.c is not None
        c = self.c.astype(dtype)
        return c if self.beta is None else jnp.where((self.beta != 0) | jnp.isfinite(c), c, 0)
