"""Fits the cost model's constants to the stored timings. Needs SciPy."""

import argparse
import json
import random
import statistics
from pathlib import Path

from benchmarks import samples, sampling
from benchmarks.fitting import fit, prices, regrets
from jaxgemm._cuda.plan import costs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrate", description=__doc__)
    add = parser.add_argument
    add("timings", type=Path, nargs="?", default=samples.TIMINGS, help="default: the repository's")
    add("--products", type=int, default=0, help="first time this many more, on a Hopper GPU")
    add("--processes", type=int, default=10, help="each needs 6 GB of the GPU (default: 10)")
    add("--seed", type=int, default=0, help="of those products")
    add("--write", action="store_true", help=f"replace {costs.COSTS.name}")
    options = parser.parse_args()
    if options.products:
        drawn = sampling.random_products(random.Random(options.seed), options.products)
        batches = sampling.measure(drawn, options.processes)
        samples.append([sample for batch in batches for sample in batch], options.timings)
    timed, old = samples.read(options.timings), costs.fitted_costs()
    new = fit(timed, old)
    for name, constants in (("old", old), ("new", new)):
        found, priced = regrets(timed, constants), prices(timed, constants).values()
        print(
            f"{name}: choices take {statistics.mean(found):.3f}x the best's time, at most "
            f"{max(found):.2f}x; families are priced at {min(priced):.2f}x to {max(priced):.2f}x"
        )
    if options.write:
        Path(str(costs.COSTS)).write_text(json.dumps(new, indent=2) + "\n")


if __name__ == "__main__":
    main()
