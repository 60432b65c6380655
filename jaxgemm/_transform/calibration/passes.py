"""Calibrates a model's weights, in as many passes over the batches as the memory asks for.

Each pass runs the unquantized model, records the inputs of some matrices, and fits those. So the
result does not depend on the number of passes.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding

from jaxgemm._api.blocked_axis import users_level
from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.nibbles import Layout
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.formats import ceil_div
from jaxgemm._transform.calibration.batches import Batch, Model, TracedBatches
from jaxgemm._transform.calibration.fitting import Hessian, fitted, hessian_of
from jaxgemm._transform.calibration.recording import Moments, Recorder, Slots
from jaxgemm._transform.calibration.taps import Tap, taps_of, uses_in
from jaxgemm._transform.graph import Path, path_name
from jaxgemm._transform.packing import Packing

MOST_INPUTS = 32768  # One matrix's moments then take 4 GiB, and fitting it several times that.
_HOST_BUDGET = 2**31
_QUIET_SECONDS = 2
Key = TypeVar("Key")


class Target(NamedTuple):
    path: Path
    packing: Packing
    rounded: ScaledArray  # Calibration uses up its buffers.


class _Statistic(NamedTuple):
    """The moments of that many matrices, which all the `fits` share."""

    fits: list["_Fit"]
    matrices: int
    slots: Slots
    taps: tuple[tuple[Tap, ...], ...]  # For each trace.


def calibrated(
    model: Model, batches: Sequence[Batch] | None, targets: Mapping[Key, Target]
) -> dict[Key, ScaledArray]:
    """Each target's `rounded`, with other scales and values if there are batches."""
    if batches is None or not targets:
        return {key: target.rounded for key, target in targets.items()}
    from tqdm import tqdm

    traced = TracedBatches.of(model, batches)
    fits = {key: _Fit(target, traced.dense) for key, target in targets.items()}
    statistics = _statistics(traced, list(fits.values()))
    recorders = [
        Recorder(trace.graph, [(tap, x.slots) for x in statistics for tap in x.taps[index]])
        for index, trace in enumerate(traced.traces)
    ]
    budget = memory_budget(next(iter(targets.values())).rounded._blocks.values)
    passes, capacities = _passes(statistics, budget)

    steps = passes * len(batches) + sum(x.matrices * len(x.fits) for x in statistics)
    with tqdm(desc="jaxgemm: calibrating", total=steps, unit="step", delay=_QUIET_SECONDS) as bar:
        for number in range(passes):
            pools = {width: Moments.zeros(count, width) for width, count in capacities.items()}
            for index, operands in traced.runs:
                pools = recorders[index].record(pools, np.int32(number), operands)
                jax.block_until_ready(pools)
                bar.update()
            with jax.set_mesh(None):
                pools = jax.tree.map(_on_auto_axes, pools)
                _check_finite(statistics, pools, number)
                for statistic in statistics:
                    pool = pools[statistic.slots.width]
                    for done in _fit_statistic(statistic, pool, number, budget):
                        bar.update(done)
            del pools, pool  # The next pass needs their memory.
    return {key: fit.result() for key, fit in fits.items()}


def memory_budget(weight: jax.Array) -> int:
    """The bytes that one pass's moments may take. Fitting takes about as many again."""
    devices: Iterable[Any] = weight.sharding.addressable_devices
    reports = [device.memory_stats() for device in devices]
    free = [x["bytes_limit"] - x["bytes_in_use"] for x in reports if x]
    return min(free) // 4 if free else _HOST_BUDGET


def _statistics(traced: TracedBatches, fits: Sequence["_Fit"]) -> list[_Statistic]:
    """They are in the order of their first products."""
    if not any(0 not in x.x.aval.shape for trace in traced.traces for x in trace.products):
        raise ValueError(
            f"`calibration` is empty, so {fits[0]} has no inputs to fit. Pass at least one batch "
            "with tokens in it. An iterator is empty once it has been used."
        )
    uses = [uses_in(trace) for trace in traced.traces]
    turns = {path: turn for turn, path in enumerate(dict.fromkeys(itertools.chain(*uses)))}
    shared, ends, lines = dict[object, _Statistic](), dict[int, int](), ""
    for fit in sorted(fits, key=lambda fit: turns.get(fit.target.path, 0)):
        path, packing, rounded = fit.target
        count, width = math.prod(rounded.shape[:-2]), packing.matrix[1]
        taps = tuple(taps_of(each.get(path, []), packing) for each in uses)
        if not rounded.size:
            continue
        if width > MOST_INPUTS:
            lines += f"\n  {fit}: it has {width} inputs, and the limit is {MOST_INPUTS}"
        elif not any(taps):
            lines += f"\n  {fit}: no batch gives it inputs that can be traced to its columns"
        elif (key := (count, width, taps)) in shared:
            shared[key].fits.append(fit)
        else:
            shared[key] = _Statistic([fit], count, Slots(width, ends.get(width, 0)), taps)
            ends[width] = ends.get(width, 0) + count
    if lines:
        warnings.warn(
            f"quantize_weights rounds these without calibration:{lines}", stacklevel=users_level()
        )
    return list(shared.values())


def _passes(statistics: Sequence[_Statistic], budget: int) -> tuple[int, dict[int, int]]:
    """The fewest passes that the budget allows, and how many moments of each width one holds."""
    counts = {x.slots.width: x.slots.first + x.matrices for x in statistics}
    passes, capacities = 0, dict[int, int]()
    for passes in range(1, max(counts.values(), default=0) + 1):
        capacities = {width: ceil_div(count, passes) for width, count in counts.items()}
        if sum(4 * count * width**2 for width, count in capacities.items()) <= budget:
            break
    return passes, capacities


def _held(statistic: _Statistic, pool: Moments, number: int) -> tuple[np.ndarray, np.ndarray]:
    """Those of its matrices that the pass of that number records, and their places in the pool."""
    places = statistic.slots.first + np.arange(statistic.matrices) - number * len(pool.rows)
    (matrices,) = np.nonzero((places >= 0) & (places < len(pool.rows)))
    return matrices, places[matrices]


def _check_finite(statistics: Sequence[_Statistic], pools: dict[int, Moments], number: int) -> None:
    """It names the earliest layer, since a NaN spreads to all that follow."""
    are_finite, spoiled = jax.device_get(_are_finite(pools)), []
    for statistic in statistics:
        width = statistic.slots.width
        matrices, places = _held(statistic, pools[width], number)
        spoiled += [(matrix, statistic) for matrix in matrices[~are_finite[width][places]]]
    if spoiled:
        matrix, statistic = min(spoiled, key=lambda pair: pair[0])
        where = f", in matrix {matrix} of {statistic.matrices}," if statistic.matrices > 1 else ""
        raise ValueError(
            f"The inputs of {', '.join(map(str, statistic.fits))}{where} are not finite, or "
            "their squares overflow float32. Check the batches of `calibration`, and that the "
            "unquantized model gives finite results for them."
        )


@jax.jit
def _are_finite(pools: dict[int, Moments]) -> dict[int, jax.Array]:
    return {width: jnp.isfinite(x.sums).all((1, 2)) for width, x in pools.items()}


def _fit_statistic(statistic: _Statistic, pool: Moments, number: int, budget: int) -> Iterator[int]:
    """Yields how many matrices each step has fitted.

    A column of one small matrix is too little work for a GPU, so several matrices go side by side.
    """
    matrices, places = _held(statistic, pool, number)
    most, width = min(statistic.matrices, len(pool.rows)), statistic.slots.width
    outputs = max(fit.target.packing.matrix[0] for fit in statistic.fits)
    workspace = 4 * width * (4 * width + 8 * outputs)  # For each matrix, in float32 temporaries.
    size = ceil_div(most, ceil_div(most, max(budget // workspace, 1)))
    for start in range(0, len(matrices), size):
        # A short last group repeats its last matrix, so that it needs no program of its own.
        picked = np.minimum(start + np.arange(size), len(matrices) - 1)
        hessians = _hessians(pool, places[picked])
        for fit in statistic.fits:
            fit.update(matrices[picked], hessians)
            yield min(size, len(matrices) - start)


@jax.jit
def _hessians(pool: Moments, places: jax.Array) -> Hessian:
    # They go one by one, because cuSOLVER's batched Cholesky suits only small matrices.
    return lax.map(lambda place: hessian_of(Moments(pool.sums[place], pool.rows[place])), places)


class _Fit:
    """A quantized weight, whose matrices are replaced as their moments arrive."""

    def __init__(self, target: Target, dense: Mapping[Path, jax.Array]) -> None:
        self.target, self._dense, blocks = target, dense, target.rounded._blocks
        self._shardings = jax.tree.map(lambda x: x.sharding if x.committed else None, blocks)
        self._blocks = blocks.with_layout(Layout.V2)  # Its 4-bit values are held in whole bytes.

    def __str__(self) -> str:
        return path_name(self.target.path)

    def update(self, matrices: np.ndarray, hessians: Hessian) -> None:
        blocks, dense = jax.tree.map(_on_auto_axes, (self._blocks, self._dense[self.target.path]))
        self._blocks = _updated(blocks, dense, self.target.packing, matrices, hessians)
        jax.block_until_ready(self._blocks)

    def result(self) -> ScaledArray:
        rounded = self.target.rounded
        with jax.set_mesh(None):
            blocks = self._blocks.with_layout(rounded._blocks.layout)
        return rounded._with(jax.device_put(blocks, self._shardings), rounded._transposed)


@functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
def _updated(
    blocks: Blocks, dense: jax.Array, packing: Packing, matrices: jax.Array, hessians: Hessian
) -> Blocks:
    def fit(index: tuple[jax.Array, ...], hessian: Hessian) -> Blocks:
        weight = dense
        for axis, position in zip(packing.leading_axes(dense.ndim), index, strict=True):
            weight = lax.dynamic_index_in_dim(weight, position, axis)
        rounded = jax.tree.map(lambda leaf: leaf[index], blocks)
        return fitted(packing.merged(weight).reshape(packing.matrix), rounded, hessian)

    indices = jnp.unravel_index(matrices, blocks.shape[:-2])
    new = jax.vmap(fit)(indices, hessians)
    return jax.tree.map(lambda x, own: x.at[indices].set(own) if indices else own[0], blocks, new)


def _on_auto_axes(x: jax.Array) -> jax.Array:
    """The same shards, on a mesh whose types do not refuse the fit's gathers and reshapes."""
    sharding = getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        return x
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    return jax.device_put(x, sharding.update(mesh=mesh))
