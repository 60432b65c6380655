"""Looks for cliffs: times random shapes of each kind of product beside plain JAX. Needs a GPU."""

import argparse
import concurrent.futures
import functools
import random
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxgemm
from benchmarks.calibrate import random_sizes
from benchmarks.page import row
from jaxgemm._cuda.tuning import jobs, search, timing
from jaxgemm._formats import FORMATS

BF16, F32 = jnp.bfloat16, jnp.float32
KINDS = {
    "bf16": (BF16, BF16),
    "float32": (F32, F32),
    "block-fp8": ("fp8_1x128", "fp8_128x128"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "weights": (BF16, "mxfp4"),
    "grouped": (BF16, BF16),
}
_CLIFF = 0.9
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_AT_ONCE = 16  # Shapes that compile together, and whose operands share the GPU.


def decoded(x: Any) -> jax.Array:
    if not isinstance(x, jaxgemm.ScaledArray):
        return x
    format, (_, rows, cols) = FORMATS[x.format], x.shape
    scales = x.scales.astype(F32).repeat(format.block_rows, 1).repeat(format.block_cols, 2)
    return (x.values.astype(F32) * scales[:, :rows, :cols]).astype(BF16)


def contenders(kind: str) -> list[Callable[..., jax.Array]]:
    """Ours, then JAX's. Dense second operands are `[B, K, N]`, and scaled ones `[B, N, K]`."""
    if kind == "grouped":
        return [
            lambda x, w, sizes, f=f: f(x[0], w, sizes[0])
            for f in (jaxgemm.ragged_dot, jax.lax.ragged_dot)
        ]
    if not isinstance(KINDS[kind][1], str):
        return [jaxgemm.matmul, jnp.matmul]
    return [
        lambda a, b: jaxgemm.matmul(a, b.mT, preferred_element_type=BF16),
        lambda a, b: jnp.matmul(decoded(a), decoded(b).mT),
    ]


def operand_types(kind: str, sizes: tuple[int, int, int, int]) -> tuple[Any, ...]:
    (batch, m, n, k), (a, b) = sizes, KINDS[kind]

    def operand(kind: Any, *shape: int) -> Any:
        if not isinstance(kind, str):
            return jax.ShapeDtypeStruct(shape, kind)
        return jax.eval_shape(lambda: jaxgemm.quantize(jnp.zeros(shape, BF16), kind))._blocks

    if kind == "grouped":
        return operand(a, 1, batch * m, k), operand(b, batch, k, n), operand(jnp.int32, 1, batch)
    return operand(a, batch, m, k), operand(b, batch, *((n, k) if isinstance(b, str) else (k, n)))


def calls(
    kind: str, options: dict[str, Any], sizes: tuple[int, int, int, int]
) -> list[Callable[[], Any]]:
    operands = [
        x if isinstance(x, jax.Array) else jaxgemm.ScaledArray(x.values, x.scales, x.format.name)
        for x in search.random_operands(operand_types(kind, sizes))
    ]
    programs = [
        jax.jit(function).lower(*operands).compile(options) for function in contenders(kind)
    ]
    return [lambda program=program: program(*operands).block_until_ready() for program in programs]


def speed_ups(kind: str, shapes: list[Any], options: dict[str, Any]) -> list[float]:
    found = []
    for first in range(0, len(shapes), _AT_ONCE):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pairs = list(
                pool.map(functools.partial(calls, kind, options), shapes[first : first + _AT_ONCE])
            )
        times = timing.time_in_turns([call for pair in pairs for call in pair], repeats=5)
        for sizes, ours, theirs in zip(shapes[first:], times[::2], times[1::2], strict=False):
            found.append(theirs.microseconds / ours.microseconds)
            if found[-1] < _CLIFF:
                parts = " + ".join(f"{time:.1f}" for _, time in ours.kernels)
                print(f"cliff: {kind} {sizes}: {parts} us, against {theirs.microseconds:.1f}")
    return found


def default_over_best(sizes: tuple[int, int, int, int]) -> float:
    with jobs.lowered.listen() as lowered:
        jax.jit(lambda a, b: jaxgemm.matmul(a, b)).lower(*operand_types("bf16", sizes))
    job = lowered[0][0]
    outcome = search.measure(job, search.candidates(job))
    return outcome.default_microseconds / outcome.winner.microseconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(KINDS)} (default: all)")
    parser.add_argument("--shapes", type=int, default=100, help="of each kind (default: 100)")
    parser.add_argument("--tuned", type=int, default=20, help="bf16 shapes to tune (default: 20)")
    parser.add_argument(
        "--untuned",
        action="store_true",
        help="give JAX cuBLAS's first choice, which compiles much sooner",
    )
    parser.add_argument("--seed", type=int, default=2026)
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"no kind is called {', '.join(unknown)}: choose from {', '.join(KINDS)}")
    rng = random.Random(options.seed)

    def shapes(count: int) -> list[Any]:
        return [random_sizes(rng, rng.choice([1, 8, 64, 64, 64])) for _ in range(count)]

    for kind in (options.kinds or KINDS) if options.shapes else ():
        found = speed_ups(kind, shapes(options.shapes), _UNTUNED if options.untuned else {})
        cliffs = sum(x < _CLIFF for x in found)
        print(
            row(kind, f"{statistics.geometric_mean(found):.2f}x", f"{min(found):.2f}x", str(cliffs))
        )
    if options.tuned:
        ratios = []
        for sizes in shapes(options.tuned):
            ratios.append(default_over_best(sizes))
            print(f"{sizes}: the default takes {ratios[-1]:.3f}x the best's time")
        mean, worst = statistics.mean(ratios), max(ratios)
        print(f"The default takes {mean:.3f}x the best's time on average, at most {worst:.2f}x.")


if __name__ == "__main__":
    main()
