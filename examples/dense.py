"""Dense BLAS operations: a scaled batched product, an in-place axpy, and asynchronous calls.

Each result is checked against NumPy in float64.
"""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm

SIZE = 1024 if jax.default_backend() == "gpu" else 128
rng = np.random.default_rng(0)


def normal(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jnp.array(rng.standard_normal(shape).astype(dtype))


def exact(x: jax.Array) -> np.ndarray:
    return np.array(x, np.float64)


def check(name: str, actual: jax.Array, expected: np.ndarray, bound: float) -> None:
    error = np.linalg.norm(exact(actual) - expected) / np.linalg.norm(expected)
    if not error <= bound:
        raise SystemExit(f"{name}: the error is {error:.1e}, over the limit of {bound:.0e}")
    print(f"{name}: ok, {actual.dtype}{list(actual.shape)} with an error of {error:.1e}")


def scaled_batched_product() -> None:
    a, b = normal((4, SIZE, SIZE // 2), jnp.float16), normal((4, SIZE // 4, SIZE // 2), jnp.float16)
    out = jaxgemm.gemm(a, b, alpha=0.3, transpose_b=True, preferred_element_type=jnp.float32)
    check("alpha * A @ B^T from f16", out, 0.3 * exact(a) @ exact(b).swapaxes(1, 2), 1e-4)


def axpy_in_place(dtype: Any) -> None:
    update = jax.jit(jaxgemm.axpy, donate_argnums=2)
    with jax.enable_x64(dtype == jnp.float64):
        x, y = normal((SIZE, SIZE), dtype), normal((SIZE, SIZE), dtype)
        # A copy, because on a CPU NumPy may keep hold of y's own memory.
        expected, address = 2.5 * exact(x) + exact(y.copy()), y.unsafe_buffer_pointer()
        y = update(2.5, x, y)
        if y.unsafe_buffer_pointer() != address:
            raise SystemExit("axpy: the result did not take the place of y")
        check("axpy in place", y, expected, float(jnp.finfo(dtype).eps))


def asynchronous_products(count: int = 4) -> None:
    multiply = jax.jit(functools.partial(jaxgemm.matmul, preferred_element_type=jnp.float32))
    weight, *inputs = (normal((2 * SIZE, 2 * SIZE), jnp.bfloat16) for _ in range(count + 1))
    jax.block_until_ready((inputs, multiply(inputs[0], weight)))  # Compiles it.

    start = time.perf_counter()
    results = [multiply(x, weight) for x in inputs]  # Each call returns once its work is queued.
    queued = time.perf_counter() - start
    jax.block_until_ready(results)
    finished = time.perf_counter() - start
    print(f"{count} products: queued in {queued * 1e6:.0f} us, done in {finished * 1e6:.0f} us")
    for index, (x, out) in enumerate(zip(inputs, results, strict=True)):
        check(f"  product {index}", out, exact(x) @ exact(weight), 1e-4)


if __name__ == "__main__":
    scaled_batched_product()
    axpy_in_place(jnp.float32)
    axpy_in_place(jnp.float64)
    asynchronous_products()
