"""Fits the cost model's constants to times measured on random products. Needs SciPy."""

import argparse
import json
import random
import statistics
from pathlib import Path

from benchmarks import sampling
from benchmarks.fitting import fit, regrets
from jaxgemm._cuda import cost_model

_COSTS = Path(cost_model.__file__).with_name("costs.json")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("samples", type=Path, help="a file of timings, which new ones are added to")
    parser.add_argument(
        "--products", type=int, default=2000, help="to time; 0 needs no GPU (default: 2000)"
    )
    parser.add_argument(
        "--processes", type=int, default=12, help="each needs 5 GB of the GPU (default: 12)"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", action="store_true", help=f"replace {_COSTS.name}")
    options = parser.parse_args()
    if options.products:
        drawn = sampling.random_products(random.Random(options.seed), options.products)
        sampling.measure(drawn, options.samples, options.processes)
    samples = list(sampling.read(options.samples))
    old = cost_model.fitted_costs()
    new = fit(samples, old)
    for name, costs in (("old", old), ("new", new)):
        found = regrets(samples, costs)
        print(
            f"{name}: on average {statistics.mean(found):.3f}x the best, at most {max(found):.2f}x"
        )
    if options.write:
        _COSTS.write_text(json.dumps(new, indent=2) + "\n")


if __name__ == "__main__":
    main()
