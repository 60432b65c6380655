"""Fits the cost model's constants to times measured on random problems. Needs a GPU, and SciPy."""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from benchmarks.fitting import Sample, fit, regrets
from jaxgemm._cuda import cost_model, device
from jaxgemm._cuda.kernel_table import LIGHT, VECTOR, kernel_table
from jaxgemm._cuda.launch import problems
from jaxgemm._cuda.problem import has_few_rows, is_shallow
from jaxgemm._cuda.tuning import jobs, search, timing
from jaxgemm._formats import ceil_div

_COSTS = Path(cost_model.__file__).with_name("costs.json")

# The operands' types or formats, and the precision, that lead to each family.
_FAMILIES = {
    "half": (jnp.bfloat16, jnp.bfloat16, None),
    "tf32": (jnp.float32, jnp.float32, None),
    "half_skewed": (jnp.bfloat16, jnp.bfloat16, None),
    "tf32_skewed": (jnp.float32, jnp.float32, None),
    "vector": (jnp.bfloat16, jnp.bfloat16, None),
    "light": (jnp.bfloat16, jnp.bfloat16, None),
    "fp8": ("mxfp8", "mxfp8", None),
    "fp8_block": ("fp8_1x128", "fp8_128x128", None),
    "fp8_rows": ("fp8_1x128", "fp8_1x128", None),
    "bf16_rows": ("fp8_1x128", "fp8_128x128", "highest"),
    "weights4": (jnp.bfloat16, "mxfp4", None),
    "weights8": (jnp.bfloat16, "mxfp8", None),
}


def random_sizes(rng: random.Random, multiple: int = 64) -> tuple[int, int, int, int]:
    """Batch, M, N and K, spread evenly in their logarithms over products of 3 to 300 us."""
    while True:
        batch, m = rng.choice([1, 1, 1, 1, 4, 16, 128]), int(2 ** rng.uniform(0, 13.5))
        n, k = (
            int(2 ** rng.uniform(6, 14.5)) // each * each for each in (min(multiple, 8), multiple)
        )
        largest = batch * max((m + n) * k, m * n)
        if 3e7 < batch * max(m, 32) * n * k < 1.5e11 and largest < 2e8:
            return batch, m, n, k


def as_in_models(rng: random.Random, sizes: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    """Rounded up to two or three significant bits, and to whole cache lines."""

    def rounded(size: int, least: int) -> int:
        unit = max(2 ** (size.bit_length() - rng.choice([2, 3])), least)
        return ceil_div(size, int(unit)) * int(unit)

    batch, m, n, k = sizes
    return batch, rounded(m, 1), rounded(n, 128), rounded(k, 128)


def random_case(rng: random.Random, family: str) -> tuple[tuple[int, int, int, int], bool]:
    """Sizes that the family might be chosen for, and whether B is K-major."""
    while True:
        sizes = random_sizes(rng, 1 if family.endswith("skewed") else rng.choice([1, 8, 64, 64]))
        if not family.endswith("skewed") and rng.random() < 0.4:
            sizes = as_in_models(rng, sizes)
        if {VECTOR: has_few_rows(sizes[1]), LIGHT: is_shallow(sizes[3])}.get(family, True):
            return sizes, isinstance(_FAMILIES[family][1], str) or rng.random() < 0.5


def measure(family: str, sizes: tuple[int, int, int, int], b_is_k_major: bool) -> Iterator[Sample]:
    (batch, m, n, k), (a_kind, b_kind, precision) = sizes, _FAMILIES[family]
    name = next(name for name, kernel in kernel_table().items() if kernel.family == family)

    def operand(kind: Any, *shape: int) -> Any:
        dense = jnp.zeros((batch, *shape), jnp.float32 if isinstance(kind, str) else kind)
        return jaxgemm.prepare(jaxgemm.quantize(dense, kind)) if isinstance(kind, str) else dense

    def product(a: Any, b: Any) -> jax.Array:
        dtype = jnp.float32 if a_kind == jnp.float32 else jnp.bfloat16
        b = b.mT if b_is_k_major else b
        return jaxgemm.matmul(a, b, precision=precision, preferred_element_type=dtype, kernel=name)

    b_shape = (n, k) if b_is_k_major else (k, n)
    types = jax.eval_shape(lambda: (operand(a_kind, m, k), operand(b_kind, *b_shape)))
    traced = jax.jit(product).trace(*types)
    with jobs.lowered.listen() as lowered, problems.listen() as launched:
        traced.lower(lowering_platforms=("cuda",))
    job, problem = lowered[0][0], launched[0]
    choices = [
        x
        for x in cost_model.candidates(problem, job.gpu)
        if kernel_table()[x.kernel].family == family
    ]
    timings = timing.time_in_turns(search.compile_calls(job, choices), repeats=3)
    for choice, timed in zip(choices, timings, strict=True):
        own = next(time for kernel, time in timed.kernels if "gemm_kernel" in kernel)
        yield Sample(job.gpu, problem, choice, own)


def main() -> None:
    from tqdm import tqdm

    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("--problems", type=int, default=30, help="for each family (default: 30)")
    parser.add_argument("--write", action="store_true", help=f"replace {_COSTS.name}")
    options = parser.parse_args()
    if (gpu := device.local_gpu()) is None or not gpu.is_hopper:
        parser.error("calibration needs a Hopper GPU")
    rng = random.Random(0)
    cases = [
        (family, *random_case(rng, family)) for family in _FAMILIES for _ in range(options.problems)
    ]
    samples = [sample for case in tqdm(cases) for sample in measure(*case)]
    old = cost_model.fitted_costs()
    new = fit(samples, old)
    for name, costs in (("old", old), ("new", new)):
        found = regrets(samples, costs)
        print(f"{name}: on average {np.mean(found):.3f}x the best, at most {max(found):.2f}x")
    if options.write:
        _COSTS.write_text(json.dumps(new, indent=2) + "\n")


if __name__ == "__main__":
    main()
