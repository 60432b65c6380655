"""Fits the cost model's constants to times measured on random problems. Needs a GPU, and SciPy."""

import argparse
import collections
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from jaxgemm._cuda import cost_model, device
from jaxgemm._cuda.kernel_table import kernel_table
from jaxgemm._cuda.launch import problems
from jaxgemm._cuda.problem import Choice, Problem
from jaxgemm._cuda.tuning import jobs, search, timing

_COSTS = Path(cost_model.__file__).with_name("costs.json")
_CONTENDERS = 1.6  # Choices slower than this many times the best do not matter to the fit.
_INERTIA = 0.05  # Constants that nothing tests stay put.
_LONG_MICROSECONDS = 50  # Longer products are fewer, and count for more.

# The operands' types or formats, and the precision, that lead to each family.
_FAMILIES = {
    "half": (jnp.bfloat16, jnp.bfloat16, None),
    "tf32": (jnp.float32, jnp.float32, None),
    "half_skewed": (jnp.bfloat16, jnp.bfloat16, None),
    "tf32_skewed": (jnp.float32, jnp.float32, None),
    "fp8": ("mxfp8", "mxfp8", None),
    "fp8_block": ("fp8_1x128", "fp8_128x128", None),
    "fp8_rows": ("fp8_1x128", "fp8_1x128", None),
    "bf16_rows": ("fp8_1x128", "fp8_128x128", "highest"),
    "weights4": (jnp.bfloat16, "mxfp4", None),
    "weights8": (jnp.bfloat16, "mxfp8", None),
}


class Sample(NamedTuple):
    gpu: device.Gpu
    problem: Problem
    choice: Choice
    microseconds: float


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


def measure(family: str, sizes: tuple[int, int, int, int]) -> Iterator[Sample]:
    (batch, m, n, k), (a_kind, b_kind, precision) = sizes, _FAMILIES[family]
    name = next(name for name, kernel in kernel_table().items() if kernel.family == family)

    def operand(rows: int, kind: Any) -> Any:
        dense = jnp.zeros((batch, rows, k), jnp.float32 if isinstance(kind, str) else kind)
        return jaxgemm.prepare(jaxgemm.quantize(dense, kind)) if isinstance(kind, str) else dense

    def product(a: Any, b: Any) -> jax.Array:
        dtype = jnp.float32 if family == "tf32" else jnp.bfloat16
        return jaxgemm.matmul(
            a, b.mT, precision=precision, preferred_element_type=dtype, kernel=name
        )

    types = jax.eval_shape(lambda: (operand(m, a_kind), operand(n, b_kind)))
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


def by_problem(samples: list[Sample]) -> list[list[Sample]]:
    groups = collections.defaultdict(list)
    for sample in samples:
        groups[sample.gpu, sample.problem].append(sample)
    return [sorted(group, key=lambda sample: sample.microseconds) for group in groups.values()]


def fit(samples: list[Sample], start: cost_model.Costs, rounds: int = 15) -> dict[str, float]:
    """Least squares on logarithms. The order within one problem counts most."""
    from scipy import optimize

    groups = [
        [x for x in group if x.microseconds < _CONTENDERS * group[0].microseconds]
        for group in by_problem(samples)
    ]

    times = [np.array([[x.microseconds] for x in group]) for group in groups]

    def residuals(logs: np.ndarray) -> np.ndarray:
        """Each column of `logs` is one set of constants: the model takes arrays of them."""
        costs: Any = {
            name: start[name] * np.exp(row) for name, row in zip(start, logs, strict=True)
        }
        parts = []
        for group, own in zip(groups, times, strict=True):
            predicted = [cost_model.predict(x.problem, x.gpu, x.choice, costs) for x in group]
            errors = np.log(predicted / own)
            weights = (own[0] / own) ** 3 * (1 + own[0] / _LONG_MICROSECONDS) ** 0.5
            parts.append(weights * (errors - 0.6 * (weights * errors).sum(0) / weights.sum()))
        return np.concatenate([*parts, _INERTIA * logs])

    def slopes(logs: np.ndarray, step: float = 1e-4) -> np.ndarray:
        found = residuals(logs[:, None] + step * np.eye(len(logs), len(logs) + 1))
        return (found[:, :-1] - found[:, -1:]) / step

    options = {"loss": "soft_l1", "f_scale": 0.03, "max_nfev": rounds}
    found = optimize.least_squares(
        lambda logs: residuals(logs[:, None])[:, 0], np.zeros(len(start)), slopes, **options
    )
    values = np.array(list(start.values())) * np.exp(found.x)
    return {name: float(f"{value:.4g}") for name, value in zip(start, values, strict=True)}


def regrets(samples: list[Sample], costs: cost_model.Costs) -> list[float]:
    """For each problem, the time of the model's choice over that of the best."""

    def predicted(x: Sample) -> tuple[float, int]:
        # Ties fall as they do in `choose`, not to the one that was measured to be quicker.
        order = list(cost_model.candidates(x.problem, x.gpu)).index(x.choice)
        return cost_model.predict(x.problem, x.gpu, x.choice, costs), order

    return [
        min(group, key=predicted).microseconds / group[0].microseconds
        for group in by_problem(samples)
    ]


def main() -> None:
    from tqdm import tqdm

    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("--problems", type=int, default=30, help="for each family (default: 30)")
    parser.add_argument("--write", action="store_true", help=f"replace {_COSTS.name}")
    options = parser.parse_args()
    if (gpu := device.local_gpu()) is None or not gpu.is_hopper:
        parser.error("calibration needs a Hopper GPU")
    rng = random.Random(0)
    cases = [(family, random_sizes(rng)) for family in _FAMILIES for _ in range(options.problems)]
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
