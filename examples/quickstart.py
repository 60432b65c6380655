"""A batched product, a block-scaled product, a vmap and a Flax training step.

Each is checked against plain JAX in float32, and timed beside what a JAX user would write.
Needs the `flax` extra.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.flatten_util import ravel_pytree

import jaxgemm

ON_GPU = jax.default_backend() == "gpu"
SIZE = 4096 if ON_GPU else 256
rng = np.random.default_rng(0)


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(rng.standard_normal(shape, np.float32), jnp.bfloat16)


def exact_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")


def batched_product() -> None:
    a, b = normal(4, SIZE, SIZE // 2), normal(4, SIZE // 2, SIZE)
    compare("batched bf16", jaxgemm.matmul, jnp.matmul, exact_matmul, a, b)


def block_scaled_product() -> None:
    x = jaxgemm.quantize(normal(SIZE, 2 * SIZE), "fp8_1x128")
    w = jaxgemm.quantize(normal(SIZE, 2 * SIZE), "fp8_128x128")  # Stored [out, in].

    def ours(x: jaxgemm.ScaledArray, w: jaxgemm.ScaledArray) -> jax.Array:
        return jaxgemm.matmul(x, w.mT, preferred_element_type=jnp.bfloat16)

    def decode_first(x: jaxgemm.ScaledArray, w: jaxgemm.ScaledArray, dtype: Any) -> jax.Array:
        a = x.values.astype(jnp.float32) * x.scales.repeat(128, axis=1)
        b = w.values.astype(jnp.float32) * w.scales.repeat(128, axis=0).repeat(128, axis=1)
        multiply = exact_matmul if dtype == jnp.float32 else jnp.matmul
        return multiply(a.astype(dtype), b.astype(dtype).T)

    plain, exact = (functools.partial(decode_first, dtype=t) for t in (jnp.bfloat16, jnp.float32))
    compare("block FP8", ours, plain, exact, x, w)


def vmap_with_a_shared_weight() -> None:
    ours, plain = (jax.vmap(f, in_axes=(0, None)) for f in (jaxgemm.matmul, jnp.matmul))
    compare("vmap", ours, plain, exact_matmul, normal(16, SIZE // 8, SIZE), normal(SIZE, SIZE))


def flax_training_step() -> None:
    def make_model(dot_general: Any, dtype: Any, precision: str | None = None) -> nnx.Module:
        options = {"dot_general": dot_general, "dtype": dtype, "precision": precision}
        linear = functools.partial(nnx.Linear, SIZE, SIZE, rngs=nnx.Rngs(0), **options)
        return nnx.Sequential(linear(), nnx.gelu, linear())

    def step(graph: Any, weights: Any, x: jax.Array, y: jax.Array) -> Any:
        """One step of gradient descent: the change to each weight."""

        def loss(weights: Any) -> jax.Array:
            return jnp.mean((nnx.merge(graph, weights)(x).astype(jnp.float32) - y) ** 2)

        return jax.tree.map(lambda gradient: -0.1 * gradient, jax.grad(loss)(weights))

    models = (
        make_model(jaxgemm.dot_general, jnp.bfloat16),
        make_model(jax.lax.dot_general, jnp.bfloat16),
        make_model(jax.lax.dot_general, jnp.float32, "highest"),
    )
    steps = (functools.partial(step, nnx.graphdef(model)) for model in models)
    batch = normal(SIZE, SIZE), normal(SIZE, SIZE)
    compare("Flax step", *steps, nnx.state(models[0]), *batch, tolerance=2e-2)


def compare(
    name: str, ours: Any, plain: Any, exact: Any, *args: Any, tolerance: float = 3e-3
) -> None:
    # The reference is not timed, so XLA need not spend long on tuning it.
    untuned = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    actual = ravel_pytree(jax.jit(ours)(*args))[0]
    expected = ravel_pytree(jax.jit(exact, compiler_options=untuned)(*args))[0]
    error = float(jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected))
    if not error <= tolerance:
        raise SystemExit(f"{name}: the error is {error:.1e}, over the limit of {tolerance:.0e}")
    launches = jax.jit(ours).lower(*args).as_text().count("custom_call @jaxgemm_")
    ours_us, plain_us = microseconds(ours, *args), microseconds(plain, *args)
    print(
        f"{name:<14}{f'{launches} of our kernels' if launches else 'portable JAX':<18}{error:>8.1e}"
        f"{ours_us:>11.0f}{plain_us:>11.0f}{plain_us / ours_us:>9.2f}x"
    )


def microseconds(function: Callable[..., Any], *args: Any) -> float:
    """Wall-clock time of one jitted call in ten, dispatch included: the best of three rounds."""
    compiled = jax.jit(function)
    jax.block_until_ready(compiled(*args))
    rounds = []
    for _ in range(3):
        time.sleep(0.05)  # A GPU that has just been busy runs slower.
        start = time.perf_counter()
        jax.block_until_ready([compiled(*args) for _ in range(10)])
        rounds.append(time.perf_counter() - start)
    return min(rounds) / 10 * 1e6


if __name__ == "__main__":
    print(f"jaxgemm {jaxgemm.__version__} on {jax.devices()[0].device_kind}, size {SIZE}\n")
    print(f"{'':<14}{'ran as':<18}{'error':>8}{'ours, us':>11}{'JAX, us':>11}{'speed-up':>10}")
    batched_product()
    block_scaled_product()
    vmap_with_a_shared_weight()
    flax_training_step()
    print("\nAll four match the reference.")
    if not ON_GPU:
        print("The kernels, and the speed, need an NVIDIA GPU: see docs/gpus.md.")
