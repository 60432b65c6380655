"""Sees which kernels a layer and its gradient get, and tunes them. Run it twice.

The first run times every kernel and saves the winners. The second finds them in the cache.
"""

import jax
import jax.numpy as jnp

import jaxgemm


def loss(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.square(jaxgemm.matmul(x, w).astype(jnp.float32)).mean()


def main() -> None:
    keys = jax.random.split(jax.random.key(0))
    w = jax.random.normal(keys[0], (2048, 1000), jnp.bfloat16)
    x = jax.random.normal(keys[1], (384, 2048), jnp.bfloat16)
    gradient = jax.jit(jax.grad(loss))
    before = gradient(w, x).astype(jnp.float32)

    jaxgemm.explain(gradient, w, x)
    print(jaxgemm.autotune(gradient, w, x))

    after = gradient(w, x).astype(jnp.float32)
    change = float(jnp.linalg.norm(after - before) / jnp.linalg.norm(before))
    print(f"The tuned gradient differs from the first by {change:.1e}.")
    if not change < 2**-7:
        raise SystemExit("That is more than bf16's rounding.")


if __name__ == "__main__":
    main()
