"""The contenders on the vocabulary loss: its mean, for a table `[V, d]`.

A case's kind is a dtype or a recipe. Its label starts with the reduction that jaxgemm is given.
A case that trains has both gradients too.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from benchmarks import checks
from benchmarks.cases import Case
from benchmarks.contenders import F32, OURS, Contender, normal, peak_bytes

# JAX's own result is the yardstick, and it rounds the logits to bf16.
_BOUND, _RECIPE_BOUND = 2e-2, 0.1


def _plain(x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (x @ table.T).astype(F32)
    of_labels = jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]
    return (jax.nn.logsumexp(logits, -1) - of_labels).mean()


def cross_entropy(case: Case) -> dict[str, Contender]:
    _, tokens, size, d = case.sizes
    labels = jnp.array(np.random.default_rng(0).integers(size, size=tokens, dtype=np.int32))
    recipe = case.kind if "fp8" in case.kind else None
    dtype = jnp.bfloat16 if recipe else case.kind
    arguments = normal((tokens, d), dtype), normal((size, d), dtype, 1, d**-0.5), labels

    def ours(x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
        reduction = case.label.split(",")[0]
        loss = jaxgemm.linear_cross_entropy(x, table.T, labels, reduction=reduction, recipe=recipe)
        return loss.mean()

    def contender(function: Callable[..., object], bound: float) -> Contender:
        jitted = jax.jit(function)
        compiled = functools.cache(lambda: jitted.lower(*arguments).compile())
        return Contender(
            lambda: jax.block_until_ready(compiled()(*arguments)),
            lambda out: checks.distance(out, plain.run()) / bound,
            lambda: peak_bytes(compiled()),
        )

    def step(loss: Callable[..., jax.Array]) -> Callable[..., object]:
        return jax.value_and_grad(loss, (0, 1)) if case.trains else loss

    plain = contender(step(_plain), _BOUND)
    return {OURS: contender(step(ours), _RECIPE_BOUND if recipe else _BOUND), "JAX": plain}
