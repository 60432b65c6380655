"""One chart of a page's tables, with a bar for each."""

import statistics
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from benchmarks.contenders import Suite
from benchmarks.page import BY_XLA, has_table, read_table
from benchmarks.suites import SUITES

_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8, "font.family": "sans-serif"}


class SpeedUp(NamedTuple):
    mean: float
    worst: float


def speed_ups(page: str) -> dict[str, SpeedUp]:
    """Each table that has figures gets a title, which names its peers."""
    found = {}
    for name, suite in SUITES.items():
        table = read_table(page, name) if suite.in_chart and has_table(page, name) else []
        if table and (speed_up := _summed_up(suite, *table)):
            found[f"{suite.title}, {table[0][-1]}"] = speed_up
    return found


def _summed_up(suite: Suite, heading: list[str], *rows: list[str]) -> SpeedUp | None:
    timed = [row for row in rows if row[-1]]
    if suite.draw:
        # The last row of a table of draws covers them all.
        averaged, worst = timed[-1:], heading.index("worst")
    else:
        apart = {case.name for case in suite.cases if not case.in_mean}
        averaged, worst = [row for row in timed if row[0] not in apart and BY_XLA not in row[2]], -1
    if not averaged:
        return None
    mean = statistics.geometric_mean(_ratio(row[-1]) for row in averaged)
    return SpeedUp(mean, min(_ratio(row[worst]) for row in timed))


def _ratio(cell: str) -> float:
    return float(cell.removesuffix("x"))


def draw(page: str, path: Path) -> None:
    found = speed_ups(page)
    if not found:
        raise ValueError("The page has no speed-ups to draw. Fill its tables with --write.")
    means, worsts = zip(*found.values(), strict=True)
    with matplotlib.rc_context({**_STYLE, "font.sans-serif": ["DejaVu Sans", "Verdana"]}):
        figure = Figure((9, 0.18 * len(found) + 0.8), layout="constrained")
        axes = figure.subplots()
        colors = ["#5b9fd0" if mean >= 1 else "#b4c4d1" for mean in means]
        bars = axes.barh(list(found), means, 0.75, color=colors, label="geometric mean")
        (dots,) = axes.plot(worsts, list(found), "k.", label="worst case")
        for place, mean in enumerate(means):
            axes.text(max(mean, 1) + 0.05, place, f"{mean:.2f}x", va="center")
        axes.axvline(1, color="0.2", linewidth=0.8)
        axes.set(xlim=(0, 1.15 * max(*means, 2)), ylim=(len(found) - 0.4, -0.6))
        axes.set_xlabel("speed-up (the line marks equal speed)")
        axes.tick_params(left=False)
        axes.spines[["left", "right", "top"]].set_visible(False)
        figure.legend(handles=[bars, dots], loc="outside upper right", ncols=2, frameon=False)
        figure.savefig(path, metadata={"Date": None})
