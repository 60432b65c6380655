"""Fits the cost model's constants to the stored timings. Needs SciPy."""

import argparse
import json
import random
import statistics
from pathlib import Path

from benchmarks import samples, sampling
from benchmarks.fitting import fit, prices, regrets
from jaxgemm._cuda.families import family_of, single
from jaxgemm._cuda.plan import costs
from jaxgemm._cuda.plan.table import all_kernels


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrate", description=__doc__)
    add = parser.add_argument
    add("timings", type=Path, nargs="?", default=samples.TIMINGS, help="default: the repository's")
    add("--products", type=int, default=0, help="first time this many more, on a Hopper GPU")
    add("--processes", type=int, default=10, help="each needs 6 GB of the GPU (default: 10)")
    add("--layers", action="store_true", help="time and fit only the kernels of layers")
    add("--single", action="store_true", help="fit only the constants of single 16-bit products")
    add("--seed", type=int, default=0, help="of those products")
    add("--write", action="store_true", help=f"replace {costs.COSTS.name}")
    options = parser.parse_args()
    if options.products:
        drawn = sampling.random_products(
            random.Random(options.seed), options.products, options.layers
        )
        batches = sampling.measure(drawn, options.processes)
        samples.append([sample for batch in batches for sample in batch], options.timings)
    timed, old = samples.read(options.timings), costs.fitted_costs()
    # A kernel with a step has three constants of its own, beside those of its base family.
    names = {
        family_of(x.choice.kernel).name
        for x in timed
        if all_kernels()[x.choice.kernel].is_for_layers
    }
    own = {f"{name}.{x}": 1.0 for name in sorted(names) for x in ("cycles", "factor", "latency")}
    own = {name: old.get(name, start) for name, start in own.items()}
    if options.layers:
        timed = [x for x in timed if all_kernels()[x.choice.kernel].is_for_layers]
    only = own if options.layers else None
    if options.single:
        only = {name: x for name, x in old.items() if name.startswith(single.PREFIX)}
        timed = [x for x in timed if x.problem.batch == 1 and x.problem.element_bits == (16, 16)]
    new = fit(timed, old if options.single else {**old, **own}, only)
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
