"""`jax.jit` for the public functions: one dispatch when eager, and nothing when traced."""

import functools

import jax

# From jax 0.11 on, `inline=True` waits for the lowering, and hides an operand's transposition.
_WHILE_TRACING = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)

inlined_jit = functools.partial(jax.jit, inline=_WHILE_TRACING)
