"""GPU-busy time of whole calls, from CUPTI through JAX's profiler, each on a cold L2 cache."""

import contextlib
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgemm._spec.errors import ProfilerBusy

REPEATS = 12
_FLUSH_BYTES = 256 * 2**20


class Activity(NamedTuple):
    start: float  # Both times are in nanoseconds.
    end: float
    name: str
    program: str  # This names the jitted function that launched it, if any did.

    @property
    def is_flush(self) -> bool:
        return "flush_l2" in self.program


class Timing(NamedTuple):
    microseconds: float
    kernels: list[tuple[str, float]]  # One call launched these, each for so many microseconds.


@jax.jit
def flush_l2(filler: jax.Array) -> jax.Array:
    # Reading leaves the cache clean. Writing would charge the next call for the write-back.
    return filler.sum()


@functools.cache
def _filler() -> jax.Array:
    return jnp.ones(_FLUSH_BYTES // 4, jnp.float32)


def time_in_turns(
    calls: Sequence[Callable[[], object]],
    repeats: int = REPEATS,
    counts: Callable[[Activity], bool] = bool,
) -> list[Timing]:
    """The median of what `counts` in each call, which must wait for the GPU before it returns."""

    def flush() -> None:
        flush_l2(_filler()).block_until_ready()

    for call in *calls, flush:
        call()
    activities = record([step for call in calls for step in (flush, call)] * repeats)
    runs = split_at_flushes(x for x in activities if x.is_flush or counts(x))
    if len(runs) != len(calls) * repeats:
        raise RuntimeError(f"The profile shows {len(runs)} calls, not {len(calls) * repeats}.")

    def summarise(own: list[list[Activity]]) -> Timing:
        typical = sorted(own, key=busy_microseconds)[len(own) // 2]
        kernels = [(activity.name, (activity.end - activity.start) / 1e3) for activity in typical]
        return Timing(statistics.median(map(busy_microseconds, own)), kernels)

    return [summarise(runs[index :: len(calls)]) for index in range(len(calls))]


@contextlib.contextmanager
def profile(folder: str) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    try:
        jax.profiler.start_trace(folder, profiler_options=options)
    except RuntimeError as error:
        raise ProfilerBusy(
            f"jaxgemm times kernels with JAX's profiler, which is in use ({error}) Tune or "
            "compare before you start a profile."
        ) from None
    try:
        yield
    finally:
        jax.profiler.stop_trace()


def record(calls: Iterable[Callable[[], object]]) -> list[Activity]:
    """What the calls run on the GPU or, if that is nothing, XLA's operations on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        with profile(folder):
            for call in calls:
                call()
        (trace,) = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(trace))

    def activities(planes: str, lines: str) -> list[Activity]:
        return [
            Activity(x.start_ns, x.end_ns, x.name, dict(x.stats).get("hlo_module", ""))
            for plane in data.planes
            if plane.name.startswith(planes)
            for line in plane.lines
            if line.name.startswith(lines)
            for x in line.events
        ]

    return activities("/device:GPU", "Stream") or [x for x in activities("/host", "") if x.program]


def split_at_flushes(activities: Iterable[Activity]) -> list[list[Activity]]:
    runs: list[list[Activity]] = [[]]
    for activity in sorted(activities):
        if not activity.is_flush:
            runs[-1].append(activity)
        elif runs[-1]:
            runs.append([])
    return [run for run in runs if run]


def busy_microseconds(run: list[Activity]) -> float:
    """The time in which anything ran: gaps do not count, and overlaps count once."""
    busy, reached = 0.0, float("-inf")
    for activity in run:
        busy += max(activity.end - max(activity.start, reached), 0)
        reached = max(reached, activity.end)
    return busy / 1e3
