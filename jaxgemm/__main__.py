"""`python -m jaxgemm`: what is installed, and whether it works."""

import platform
import sys

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

import jaxgemm
from jaxgemm._cuda import device, library


def _describe_gpu() -> str:
    gpu = device.local_gpu()
    if gpu is None:
        return "none that JAX can use"
    major, minor = gpu.compute_capability
    return f"{gpu.name} (sm_{major}{minor}), which has {gpu.support}"


def _describe_library() -> str:
    try:
        library.load()
    except library.LibraryError as error:
        return f"unavailable, which matters only on a GPU. {error}"
    return f"{library.find()} ({len(jaxgemm.kernels())} GEMM kernels)"


def _check_product() -> bool:
    # Small integers, so the product is exact.
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 128, 128))
    out = jaxgemm.matmul(
        jnp.asarray(a, jnp.bfloat16), jnp.asarray(b, jnp.bfloat16), preferred_element_type="float32"
    )
    error = np.abs(np.asarray(out) - a @ b).max()
    verdict = "ok" if error == 0 else f"WRONG, by up to {error}"
    print(f"product  bf16 128x128x128 on {jax.default_backend()}: {verdict}")
    return error == 0


def _main() -> int:
    print(f"jaxgemm  {jaxgemm.__version__}")
    print(f"jax      {jax.__version__} (jaxlib {jaxlib.__version__})")
    print(f"python   {platform.python_version()}")
    try:
        print(f"gpu      {_describe_gpu()}")
        print(f"library  {_describe_library()}")
        return 0 if _check_product() else 1
    except RuntimeError as error:
        print(f"error    {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(_main())
