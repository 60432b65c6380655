"""A block-scaled product with plain and with swizzled scales, then every format's error and speed.

The first part is the job of NVIDIA's cuTile block-scaled sample, which needs a Blackwell GPU.
"""

import timeit

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm

FORMATS = {
    "mxfp8": "mxfp8",
    "mxfp8_e5m2": "mxfp8_e5m2",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
    "fp8_1x128": "fp8_1x128",
    "fp8_128x128": "fp8_1x128",  # Weights in square blocks meet activations in rows.
}
rng = np.random.default_rng(0)


def decoded_product(a: jaxgemm.ScaledArray, b: jaxgemm.ScaledArray) -> np.ndarray:
    x, w = (np.asarray(jaxgemm.dequantize(q), np.float64) for q in (a, b))
    return x @ w.T


def plain_and_swizzled_scales() -> None:
    a, b = (jaxgemm.quantize(rng.random((512, 768), np.float32), "mxfp8") for _ in range(2))
    expected = decoded_product(a, b)
    for name, arrange in (("plain", jnp.asarray), ("swizzled", jaxgemm.swizzle_scales)):
        out = jaxgemm.scaled_matmul(a.values, b.values, arrange(a.scales), arrange(b.scales))
        np.testing.assert_allclose(out, expected, atol=1e-4, rtol=1e-3)
        worst = np.abs(np.asarray(out) / expected - 1).max()
        print(f"MXFP8 512 x 512 x 768, {name} scales: ok (worst element {worst:.1e} off)")


def every_format(size: int) -> None:
    x, w = (jnp.asarray(rng.standard_normal((size, size)), jnp.bfloat16) for _ in range(2))
    corner = slice(0, 128)
    unquantized = np.asarray(x[corner], np.float64) @ np.asarray(w[corner], np.float64).T
    multiply = jax.jit(lambda a, b: jaxgemm.matmul(a, b.mT, preferred_element_type=jnp.bfloat16))

    def teraflops(a: object, b: object) -> float:
        def ten_calls() -> None:
            jax.block_until_ready([multiply(a, b) for _ in range(10)])

        return 10 * 2 * size**3 / min(timeit.repeat(ten_calls, number=1, repeat=4)) / 1e12

    print(f"\n{size} x {size} x {size}, normal inputs, wall-clock time")
    print(f"{'format':<13}{'quantization error':>20}{'product error':>15}{'TFLOP/s':>10}")
    print(f"{'bf16':<13}{'':>35}{teraflops(x, w):>10.4g}")
    for weights, activations in FORMATS.items():
        a, b = jaxgemm.quantize(x, activations), jaxgemm.quantize(w, weights)
        exact = decoded_product(a[corner], b[corner])
        noise = relative_error(exact, unquantized)
        error = relative_error(np.asarray((a @ b.mT)[corner, corner]), exact)
        print(f"{weights:<13}{noise:>20.1e}{error:>15.1e}{teraflops(a, b):>10.4g}")


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


if __name__ == "__main__":
    print(f"On {jax.devices()[0].device_kind}\n")
    plain_and_swizzled_scales()
    every_format(8192 if jax.default_backend() == "gpu" else 256)
