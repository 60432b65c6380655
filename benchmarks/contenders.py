"""What a suite is made of. A contender does its work when it runs, so that it can fail alone."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.cases import Case

BF16, F32 = jnp.bfloat16, jnp.float32
OURS, COPY = "jaxgemm", "copy"
CUBLAS = {"xla_gpu_enable_triton_gemm": False}  # These options leave products to cuBLAS.
_DRAWN_ON_HOST = 2**20
_NOISE = 4_194_319  # It is a prime, so that no two rows of an array are equal.


class Contender(NamedTuple):
    run: Callable[[], Any]
    error: Callable[[Any], float]  # Of the first run's result, as a multiple of what is allowed.
    peak_bytes: Callable[[], int] | None = None
    is_left_to_xla: Callable[[], bool] = bool  # Then its time does not count as ours.
    remark: Callable[[], str] = str  # This follows its time in a table.


class Suite(NamedTuple):
    title: str
    cases: list[Case]
    contenders: Callable[[Case], dict[str, Contender]]
    peers: tuple[str, ...]  # The speed-up is over the fastest of these.
    others: tuple[str, ...] = ()  # Shown for comparison.
    axes: str = "B x M x N x K"
    draw: Callable[[int, int], list[Case]] | None = None  # Other cases, from a seed and a count.
    ours: tuple[str, ...] = (OURS,)  # The table's speed-ups are the first one's.
    one_at_a_time: bool = False  # A case may fill the GPU, or changes what other threads see.
    in_chart: bool = True  # A peer that computes something else gives no speed-up to show.


def jitted(function: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Any]:
    compiled = jax.jit(lambda *args: function(*args), compiler_options=options or None)
    return lambda: jax.block_until_ready(compiled(*args))


def may_yield(function: Callable[..., Any], *args: Any, error: Callable[[Any], float]) -> Contender:
    """Our contender, for a product that the planner may leave to XLA."""
    return Contender(
        jitted(function, *args),
        error,
        is_left_to_xla=lambda: (
            "custom_call @jaxgemm" not in jax.jit(function).lower(*args).as_text()
        ),
    )


def peak_bytes(compiled: Any) -> int:
    use = compiled.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return held + use.temp_size_in_bytes


def carrying(step: Callable[..., Any], start: Callable[[], Any], *args: Any) -> Callable[[], Any]:
    """Runs `state, out = step(state, *args)`, for a step that updates its state in place."""
    carried = []

    def run() -> Any:
        state, out = jax.block_until_ready(step(carried.pop() if carried else start(), *args))
        carried.append(state)
        return state, out

    return run


@functools.cache
def _noise() -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(_NOISE, np.float32))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _repeated(noise: jax.Array, start: int, scale: float, shape: Any, dtype: Any) -> jax.Array:
    places = (lax.iota(jnp.uint32, math.prod(shape)) + jnp.uint32(start)) % noise.size
    return (scale * noise[places]).reshape(shape).astype(dtype)


def normal(shape: tuple[int, ...], dtype: Any = BF16, seed: int = 0, scale: float = 1) -> jax.Array:
    """Repeats of one draw: the generator takes longer to compile than a case takes to run."""
    if math.prod(shape) <= _DRAWN_ON_HOST:
        return jnp.array((scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype))
    # An odd stride, so that the rows of two arrays never line up.
    return _repeated(_noise(), seed * 1_000_003, float(scale), shape, jnp.dtype(dtype))
