"""Times jaxgemm beside its peers on a GPU, and prints the tables of docs/performance.md."""

import argparse
import os
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

# PyTorch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks.cases import Case
from benchmarks.suites import SUITES, Suite
from jaxgemm._cuda.tuning.timing import Timing, time_in_turns

_START, _END = "<!-- {} -->\n", "<!-- end -->\n"


def measure(suite: Suite, case: Case) -> dict[str, Timing]:
    contenders = suite.contenders(case)
    for name, contender in contenders.items():
        if contender.error and not (error := contender.error(contender.run())) <= 1:
            raise AssertionError(f"{name} is wrong on {case}: {error:.3g} times the allowed error.")
    timings = time_in_turns([contender.run for contender in contenders.values()])
    return dict(zip(contenders, timings, strict=True))


def table(suite: Suite, show_kernels: bool) -> Iterator[str]:
    speed_ups = []
    for index, case in enumerate(suite.cases):
        timings = measure(suite, case)
        if index == 0:
            over = " or ".join(name for name in suite.peers if name in timings) or "(no peer)"
            yield _row("case", "B x M x N x K", *timings, f"over {over}", "goal")
            yield _row(*["---"] * 2, *["---:"] * (len(timings) + 2))
        peers = [timings[name].microseconds for name in suite.peers if name in timings]
        if peers:
            speed_ups.append(min(peers) / timings["jaxgemm"].microseconds)
        yield _row(
            f"{case.kind}, {case.label}" if case.label else case.kind,
            " x ".join(map(str, case.sizes)),
            *(f"{timing.microseconds:.1f}" for timing in timings.values()),
            f"{speed_ups[-1]:.3f}x" if peers else "",
            f"{case.goal:.2f}x" if case.goal else "",
        )
        if show_kernels:
            for name, microseconds in timings["jaxgemm"].kernels:
                print(f"    {microseconds:8.1f}  {name[:150]}", file=sys.stderr)
    if speed_ups:
        yield f"\nGeometric mean: {statistics.geometric_mean(speed_ups):.3f}x."
    yield f"Measured on an {jax.devices()[0].device_kind} with jax {jax.__version__}."


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def replace_table(page: str, name: str, text: str) -> str:
    before, start, rest = page.partition(_START.format(name))
    if not start or _END not in rest:
        raise ValueError(f"The page needs the lines {_START.format(name)!r} and {_END!r}.")
    return before + start + text + rest[rest.index(_END) :]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="replace this page's tables")
    parser.add_argument("--kernels", action="store_true", help="list what each call launched")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}: choose from {', '.join(SUITES)}")
    if jax.default_backend() != "gpu":
        parser.error("the benchmarks need a GPU, and JAX sees none")

    for name in options.suites or SUITES:
        print(f"\n## {SUITES[name].title}\n")
        text = ""
        for line in table(SUITES[name], options.kernels):
            print(line, flush=True)
            text += line + "\n"
        if options.write:
            options.write.write_text(replace_table(options.write.read_text(), name, text))


if __name__ == "__main__":
    main()
