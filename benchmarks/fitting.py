"""Finds the cost model's constants from measured times. Needs SciPy."""

import collections
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.samples import Sample, by_product
from jaxgemm._cuda.families import family_of
from jaxgemm._cuda.plan.costs import Costs
from jaxgemm._cuda.plan.family import Family

_CONTENDERS = 1.6  # Choices slower than this many times the best do not matter to the fit.
_LONG_MICROSECONDS = 20  # Longer products are fewer, and count for more.
_TIE = 0.01  # Predictions this close, in their logarithms, split the choice.
_ERROR_WEIGHT = 2  # Right times matter too, since routes and families compete by them.
_INERTIA = 0.002  # Holds the constants that the samples say little about.
_REACH = 0.3  # Of a round's linear model, in the constants' logarithms.


def fit(
    samples: list[Sample], start: Costs, only: Costs | None = None, rounds: int = 4
) -> dict[str, float]:
    """Minimises the time of the model's choices, over that of the best, and its errors a little.

    With `only`, all other constants stay as they are.
    """
    from scipy import optimize

    groups = [
        [x for x in group if x.microseconds < _CONTENDERS * group[0].microseconds]
        for group in by_product(samples)
    ]
    names = [name for name in start if only is None or name in only]
    values = np.array([start[name] for name in names])
    for _ in range(rounds):
        loss = _linearised_loss(groups, dict(zip(names, values, strict=True)), start)
        bounds = optimize.Bounds(-_REACH, _REACH)
        found = optimize.minimize(loss, np.zeros(len(values)), jac=True, bounds=bounds)
        values = values * np.exp(found.x)
    return {**start, **{name: float(f"{x:.4g}") for name, x in zip(names, values, strict=True)}}


def _linearised_loss(
    groups: list[list[Sample]], costs: Costs, fixed: Costs, step: float = 1e-4
) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    """A function from changes in the constants' logarithms to the loss and its gradient."""
    # The model takes arrays of constants, so one pass finds every derivative.
    nudges = np.exp(step * np.eye(len(costs), len(costs) + 1))
    rows = np.array(list(costs.values()))[:, None] * nudges
    rows.setflags(write=False)  # Or a model's `*=` would change a constant.
    nudged: Any = {**fixed, **dict(zip(costs, rows, strict=True))}
    samples = [x for group in groups for x in group]
    logs = np.log([np.broadcast_to(x.predicted(nudged), len(costs) + 1) for x in samples])
    derivatives, times = (
        (logs[:, :-1] - logs[:, -1:]) / step,
        np.array([x.microseconds for x in samples]),
    )
    lengths = np.array([len(group) for group in groups])
    firsts = lengths.cumsum() - lengths

    def by_group(reduce: np.ufunc, x: np.ndarray) -> np.ndarray:
        return reduce.reduceat(x, firsts).repeat(lengths)

    best = by_group(np.minimum, times)
    weights = np.sqrt(1 + best / _LONG_MICROSECONDS)
    weights /= weights[firsts].sum()
    nearness = (best / times) ** 3
    nearness *= _ERROR_WEIGHT / by_group(np.add, nearness)

    def loss(changes: np.ndarray) -> tuple[float, np.ndarray]:
        predicted = logs[:, -1] + derivatives @ changes
        chances = np.exp((by_group(np.minimum, predicted) - predicted) / _TIE)
        chances /= by_group(np.add, chances)
        regret, errors = chances * times / best, predicted - np.log(times)
        gradient = (chances * by_group(np.add, regret) - regret) / _TIE + 2 * nearness * errors
        total = weights @ (regret + nearness * errors**2) + _INERTIA * changes @ changes
        return total, (weights * gradient) @ derivatives + 2 * _INERTIA * changes

    return loss


def regrets(samples: list[Sample], costs: Costs) -> list[float]:
    """For each product, the time of the model's choice over that of the best."""

    # Ties fall by the schedule, not to the one that was measured to be quicker.
    return [
        min(group, key=lambda x: (x.predicted(costs), str(x.choice))).microseconds
        / group[0].microseconds
        for group in by_product(samples)
    ]


def prices(samples: list[Sample], costs: Costs) -> dict[Family, float]:
    """For each family, the median of its kernels' predicted times over their measured ones."""
    ratios = collections.defaultdict(list)
    for x in samples:
        ratio = (x.predicted(costs) - x.others) / (x.microseconds - x.others)
        ratios[family_of(x.choice.kernel)].append(ratio)
    return {family: statistics.median(own) for family, own in ratios.items()}
