"""What jaxgemm costs the host: importing it, and calling a jitted tiny product."""

import importlib
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

_CALLS = 500


def microseconds_a_call(function: Callable[..., jax.Array], x: jax.Array) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        out = function(x, x)
    out.block_until_ready()
    return (time.perf_counter() - start) / _CALLS * 1e6


def main() -> None:
    start = time.perf_counter()
    jaxgemm = importlib.import_module("jaxgemm")
    print(f"import jaxgemm, after jax: {time.perf_counter() - start:.3f} s")

    x = jnp.ones((64, 64), jnp.bfloat16)
    functions = {"jaxgemm.matmul": jax.jit(jaxgemm.matmul), "jnp.matmul": jax.jit(jnp.matmul)}
    rounds = [[microseconds_a_call(f, x) for f in functions.values()] for _ in range(15)]
    for name, times in zip(functions, zip(*rounds, strict=True), strict=True):
        print(f"{name} on {jax.default_backend()}: {statistics.median(times):.1f} us a call")


if __name__ == "__main__":
    main()
