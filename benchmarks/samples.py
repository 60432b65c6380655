"""The measured times that the cost model is fitted to: compressed JSON, a line for each."""

import collections
import dataclasses
import json
import lzma
from pathlib import Path
from typing import Any, NamedTuple

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families import family_of
from jaxgemm._cuda.plan.costs import Costs
from jaxgemm._cuda.plan.problem import Choice, Problem

TIMINGS = Path(__file__).with_name("timings.jsonl.xz")


class Sample(NamedTuple):
    product: str  # The samples of one product compete, whatever their families.
    gpu: Gpu
    problem: Problem
    choice: Choice
    microseconds: float = 0  # Of the whole call.
    others: float = 0  # What it spent outside the kernel, as in padding.

    def predicted(self, costs: Costs) -> float:
        family = family_of(self.choice.kernel)
        return family.time(self.problem, self.gpu, self.choice, costs) + self.others


def by_product(samples: list[Sample]) -> list[list[Sample]]:
    """Each with the quickest first."""
    groups = collections.defaultdict(list)
    for sample in samples:
        groups[sample.gpu, sample.product].append(sample)
    return [sorted(group, key=lambda sample: sample.microseconds) for group in groups.values()]


def append(samples: list[Sample], path: Path) -> None:
    with lzma.open(path, "at") as file:
        for *entry, microseconds, others in samples:
            line = [*entry, round(microseconds, 2), round(others, 2)]
            print(json.dumps(line, default=dataclasses.asdict), file=file)


def read(path: Path = TIMINGS) -> list[Sample]:
    def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}

    with lzma.open(path, "rt") as file:
        lines = [json.loads(line, object_hook=with_tuples) for line in file]
    return [
        Sample(product, Gpu(**gpu), Problem(**problem), Choice(**choice), *times)
        for product, gpu, problem, choice, *times in lines
    ]
