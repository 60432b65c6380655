"""Fits the einsum kernel's constants to the stored timings of its tilings. Needs SciPy."""

import argparse
import dataclasses
import json
import lzma
import random
import statistics
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks import einsums
from benchmarks.cases import Case
from benchmarks.contenders import jitted, normal
from benchmarks.fitting import fit, regrets
from jaxgemm._cuda import device
from jaxgemm._cuda.einsum import offer, search
from jaxgemm._cuda.einsum.price import kernel_time
from jaxgemm._cuda.einsum.tiling import Core, Einsum, Tile, Tiling
from jaxgemm._cuda.emit.einsum import emit_einsum
from jaxgemm._cuda.plan import costs
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.tuning.timing import time_in_turns
from jaxgemm._program.product import Product
from jaxgemm._spec.axes import Axes
from jaxgemm._spec.precision import resolve_precision

TIMINGS = Path(__file__).with_name("einsum_timings.jsonl.xz")
_LIKELIEST, _OTHERS = 8, 8  # So many tilings of each product are timed.


class Sample(NamedTuple):
    gpu: device.Gpu
    choice: Tiling
    kernel_microseconds: float

    @property
    def product(self) -> Einsum:
        return self.choice.tile.einsum

    @property
    def microseconds(self) -> float:
        return self.kernel_microseconds + offer.summing_time(self.choice, self.gpu)

    def predicted(self, constants: costs.Costs) -> float:
        others = offer.summing_time(self.choice, self.gpu)
        return kernel_time(self.choice, self.gpu, constants) + others


def append(samples: list[Sample], path: Path = TIMINGS) -> None:
    with lzma.open(path, "at") as file:
        for gpu, (tile, *schedule), microseconds in samples:
            line = gpu, tile.einsum, tile.extents, schedule, round(microseconds, 1)
            print(json.dumps(line, default=dataclasses.astuple), file=file)


def read(path: Path = TIMINGS) -> list[Sample]:
    def as_tuples(x: Any) -> Any:
        return tuple(map(as_tuples, x)) if isinstance(x, list) else x

    with lzma.open(path, "rt") as file:
        lines = [as_tuples(json.loads(line)) for line in file]
    return [
        Sample(device.Gpu(*gpu), Tiling(Tile(Einsum(*einsum), box), Core(*core), *rest), time)
        for gpu, einsum, box, (core, *rest), time in lines
    ]


def product_of(case: Case) -> Product:
    """It has types in place of its arrays."""
    dtype, _, precision = case.kind.partition(" ")
    a, b, _ = (jax.ShapeDtypeStruct(shape, dtype) for shape in einsums.shapes(case))
    axes = Axes(*(tuple(map(ord, term)) for term in einsums.terms(case)))
    return Product.of(a, b, axes, a.dtype, resolve_precision(precision or None))


def likely_tilings(einsum: Einsum, gpu: device.Gpu, rng: random.Random) -> list[Tiling]:
    found = sorted(search.tilings(einsum, gpu), key=lambda x: offer.total_time(x, gpu))
    others = found[_LIKELIEST:]
    return found[:_LIKELIEST] + rng.sample(others, min(_OTHERS, len(others)))


def measure(case: Case, gpu: device.Gpu, rng: random.Random) -> list[Sample]:
    types = product_of(case)
    if (best := offer.einsum_offer(Gemm.of(types), gpu)) is None:
        return []
    tilings = likely_tilings(best.tiling.tile.einsum, gpu, rng)
    product = jax.tree.map(lambda x: normal(x.shape, x.dtype), types)
    offers = (best._replace(tiling=tiling) for tiling in tilings)
    calls = [jitted(lambda x, own=own: emit_einsum(own, x), product) for own in offers]
    with futures.ThreadPoolExecutor() as pool:
        futures.wait([pool.submit(call) for call in calls])
    timings = time_in_turns(calls, 3, lambda x: "einsum_kernel" in x.name)
    return [Sample(gpu, x, time.microseconds) for x, time in zip(tilings, timings, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibrate_einsums", description=__doc__)
    add = parser.add_argument
    add("--products", type=int, default=0, help="first time this many more, on a Hopper GPU")
    add("--seed", type=int, default=100, help="of those products (default: 100)")
    add("--write", action="store_true", help=f"update {costs.COSTS.name}")
    options = parser.parse_args()
    for case in einsums.draw_einsums(options.seed, options.products):
        append(measure(case, device.lowering_target(), random.Random(options.seed)))
    timed: Any = read()
    old = {name: x for name, x in costs.fitted_costs().items() if name.startswith("einsum.")}
    new = fit(timed, old)
    for name, constants in (("old", old), ("new", new)):
        mean = statistics.mean(found := regrets(timed, constants))
        print(f"{name}: choices take {mean:.3f}x the best's time, at most {max(found):.2f}x")
    if options.write:
        text = json.dumps({**costs.fitted_costs(), **new}, indent=2)
        Path(str(costs.COSTS)).write_text(text + "\n")


if __name__ == "__main__":
    main()
