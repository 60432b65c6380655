"""Fits the price of XLA's dot to its stored timings. Needs SciPy."""

import argparse
import dataclasses
import json
import lzma
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import einsums
from benchmarks.calibrate_einsums import product_of
from benchmarks.cases import Case
from benchmarks.contenders import jitted, normal
from jaxgemm._cuda import device
from jaxgemm._cuda.families.xla_dot import dot_time
from jaxgemm._cuda.plan import costs
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.tuning.timing import time_in_turns

TIMINGS = Path(__file__).with_name("xla_timings.jsonl.xz")
_LEAST_SIDE = 8  # With shorter sides XLA has other kernels, and is far behind ours.
# A price that is too high makes us slower than JAX, but one that is too low only forgoes a gain.
_WEIGHT_OF_EXCESS = 3
_OUTLYING = 0.05  # Greater errors, in the logarithm, count by their size and not by its square.


class Sample(NamedTuple):
    gpu: device.Gpu
    case: Case
    microseconds: float

    def error(self, constants: costs.Costs) -> float:
        with jax.enable_x64(True):
            gemm = Gemm.of(product_of(self.case))
        return np.log(dot_time(gemm, self.gpu, constants) / self.microseconds)


def append(sample: Sample, path: Path = TIMINGS) -> None:
    gpu, case, time = sample
    line = dataclasses.astuple(gpu), case.kind, case.sizes, case.subscripts, round(time, 1)
    with lzma.open(path, "at") as file:
        print(json.dumps(line), file=file)


def read(path: Path = TIMINGS) -> list[Sample]:
    with lzma.open(path, "rt") as file:
        lines = [json.loads(line) for line in file]
    return [
        Sample(device.Gpu(*gpu), Case(kind, tuple(sizes), subscripts=subscripts), time)
        for gpu, kind, sizes, subscripts, time in lines
    ]


def measure(case: Case, gpu: device.Gpu) -> Sample:
    with jax.enable_x64(case.kind == "float64"):
        arrays = (normal(x.shape, x.dtype) for x in jax.tree.leaves(product_of(case)))
        (timing,) = time_in_turns([jitted(einsums.function(case, jnp), *arrays)], 3)
    return Sample(gpu, case, timing.microseconds)


def fit(samples: list[Sample], start: costs.Costs) -> dict[str, float]:
    from scipy import optimize

    def errors(logs: np.ndarray) -> np.ndarray:
        found = np.array([x.error(dict(zip(start, np.exp(logs), strict=True))) for x in samples])
        return np.where(found > 0, _WEIGHT_OF_EXCESS * found, found)

    first = np.log(list(start.values()))
    logs = optimize.least_squares(errors, first, loss="soft_l1", f_scale=_OUTLYING).x
    return {name: float(f"{x:.4g}") for name, x in zip(start, np.exp(logs), strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibrate_xla", description=__doc__)
    add = parser.add_argument
    add("--products", type=int, default=0, help="first draw this many more, and time them on a GPU")
    add("--seed", type=int, default=100, help="of those products (default: 100)")
    add("--write", action="store_true", help=f"update {costs.COSTS.name}")
    options = parser.parse_args()
    for case in einsums.draw_batches(options.seed, options.products):
        if min(case.sizes) >= _LEAST_SIDE:
            append(measure(case, device.lowering_target()))
    timed = read()
    old = {name: x for name, x in costs.fitted_costs().items() if name.startswith("xla_")}
    new = fit(timed, old)
    for name, constants in (("old", old), ("new", new)):
        low, middle, high = np.exp(np.percentile([x.error(constants) for x in timed], [5, 50, 95]))
        print(f"{name}: prices are {middle:.2f}x the times, most from {low:.2f}x to {high:.2f}x")
    if options.write:
        text = json.dumps({**costs.fitted_costs(), **new}, indent=2)
        Path(str(costs.COSTS)).write_text(text + "\n")


if __name__ == "__main__":
    main()
