"""Times jaxgemm beside its peers on a GPU, and prints the tables of benchmarks/README.md."""

import argparse
import os
from pathlib import Path

# PyTorch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks.page import has_table, replace_table
from benchmarks.runner import Runner
from benchmarks.suites import SUITES

_PAGE = Path(__file__).with_name("README.md")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    add("--quick", action="store_true", help="leave out the contenders that are not peers")
    add("--seed", type=int, default=0, help="of the suites that draw their cases (default: 0)")
    add("--draws", type=int, default=60, help="cases in each of those (default: 60)")
    add("--repeats", type=int, default=Runner.repeats, help="of each call (default: %(default)s)")
    add(
        "--memory",
        type=float,
        default=Runner.gigabytes,
        metavar="GB",
        help="cases are prepared until they hold this much, and then timed (default: %(default)s)",
    )
    add("--kernels", action="store_true", help="list what each call launched")
    add("--check", action="store_true", help="check tiny cases and time nothing; needs no GPU")
    add("--write", type=Path, metavar="PAGE", help="replace this page's tables")
    add(
        "--chart",
        type=Path,
        metavar="FILE",
        help="draw the tables of PAGE, or of benchmarks/README.md, as an SVG; alone, runs nothing",
    )
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}: choose from {', '.join(SUITES)}")
    if options.check and options.write:
        parser.error("--check times nothing, so it has no tables for --write")
    if not options.suites and (options.write or options.check or not options.chart):
        options.suites = list(SUITES)
    options.page = options.write or _PAGE
    if (options.write or options.chart) and not options.page.is_file():
        parser.error(f"there is no page {options.page}")
    if options.write:
        page = options.write.read_text()
        if missing := [name for name in options.suites if not has_table(page, name)]:
            parser.error(
                f"{options.write} needs the lines <!-- NAME --> and <!-- end --> for "
                f"{', '.join(missing)}"
            )
    if options.suites and not options.check and jax.default_backend() != "gpu":
        parser.error("timing needs a GPU, and JAX sees none; --check runs without one")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    runner = Runner(options.quick, options.kernels, options.repeats, options.memory)
    for name in options.suites:
        suite, text = SUITES[name], ""
        if suite.draw:
            suite = suite._replace(cases=suite.draw(options.seed, options.draws))
        print(f"\n## {suite.title}\n")
        for line in (
            runner.check if options.check else runner.summary if suite.draw else runner.table
        )(suite):
            print(line, flush=True)
            text += line + "\n"
        if options.write:
            options.write.write_text(replace_table(options.write.read_text(), name, text))
    if options.chart:
        from benchmarks.chart import draw  # Only this needs Matplotlib.

        draw(options.page.read_text(), options.chart)
    if runner.failures:
        raise SystemExit("\n  ".join(["These failed:", *runner.failures]))


if __name__ == "__main__":
    main()
