"""Measuring two functions side by side: their times, their memory and their results."""

import collections
import dataclasses
import functools
import math
import re
import statistics
import time
import timeit
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._api.quantize import dequantize
from jaxgemm._cuda.tuning import timing
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.errors import ShapeError

_FEWEST_CALLS, _MOST_CALLS, _SECONDS = 5, 100, 1.0
_PROFILED_CALLS, _SHOWN, _WIDTH = 3, 8, 140
_NUMBERS = jax.Array, np.ndarray, np.number, int, float, complex
# On a CPU these operations have events of their own, which span those of their bodies.
_CONTROL_FLOW = re.compile(r"(while|cond|conditional|call)(\.|$)")


@dataclasses.dataclass(frozen=True)
class Measurement:
    """What one call of a function costs.

    Attributes:
        microseconds: The median time, on the wall clock.
        busy_microseconds: The part of a call in which some kernel runs.
        temporary_bytes: The memory besides the arguments and the results.
        kernels: Each kernel's total microseconds, the costliest first.
    """

    microseconds: float
    busy_microseconds: float
    temporary_bytes: int
    kernels: dict[str, float]


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. Print it.

    Attributes:
        reference: What the reference costs.
        candidate: What the candidate costs.
        distances: Under each result's path, `|candidate - reference| / |reference|` in percent, in
            the Euclidean norm.
    """

    reference: Measurement
    candidate: Measurement
    distances: dict[str, float]

    @property
    def speedup(self) -> float:
        """The reference's time over the candidate's, on the wall clock."""
        return self.reference.microseconds / self.candidate.microseconds

    def __repr__(self) -> str:
        both = {"reference": self.reference, "candidate": self.candidate}
        lines = [f"The candidate runs at {self.speedup:.2f}x the reference's speed."]
        for name, own in both.items():
            lines.append(
                f"{name}: {own.microseconds:.1f} us a call, {own.busy_microseconds:.1f} us of it "
                f"in kernels; {own.temporary_bytes / 2**20:.1f} MiB of temporary memory"
            )
            lines += _largest(own.kernels, "{:12.1f} us")
        lines.append("distance of each result from the reference's:")
        return "\n".join([*lines, *_largest(self.distances, "{:12.3g} % ")])


def compare(
    reference: Callable[..., object],
    candidate: Callable[..., object],
    *args: object,
    candidate_args: Sequence[object] | None = None,
) -> Comparison:
    """Compiles two functions, runs them in turns, and reports what each costs and how they differ.

    `print(compare(model, accelerate(model), params, tokens))` shows what `accelerate` gains.

    Args:
        reference: A function or a module that `jax.jit` can trace.
        candidate: Another, whose results have the same paths and shapes.
        *args: Their arguments. Those that are no arrays stay as they are. None is donated or
            updated.
        candidate_args: The candidate's own arguments, if they differ, as quantized weights do.

    Returns:
        Each function's time, temporary memory and kernels, and for each array that they return,
            `|candidate - reference| / |reference|` in percent, in the Euclidean norm.

    Raises:
        ShapeError: If the results differ in their paths or shapes.
        TypeError: If either is no function, an argument is abstract or traced, or
            `candidate_args` is no tuple.
        ValueError: If the reference returns no array.
        ProfilerBusy: If JAX's profiler, through which it times the kernels, is in use.

    Examples:
        >>> x, w = jnp.ones((8, 64), jnp.bfloat16), jnp.ones((64, 16), jnp.bfloat16)
        >>> comparison = jaxgemm.compare(jnp.matmul, jaxgemm.matmul, x, w)
        >>> print(comparison)
        The candidate runs at ...x the reference's speed.
        ...
        >>> comparison.distances
        {'result': 0.0}
    """
    for role, fn in ("reference", reference), ("candidate", candidate):
        if not callable(fn):
            raise TypeError(f"The {role} is a {type(fn).__name__}. Pass a function or a module.")
    if not isinstance(candidate_args, tuple | list | None):
        raise TypeError(
            f"candidate_args is a {type(candidate_args).__name__}. Pass a tuple of all the "
            "candidate's arguments, such as `(quantized_params, tokens)`."
        )
    own_args = args if candidate_args is None else candidate_args
    traced = _lowered("reference", reference, args), _lowered("candidate", candidate, own_args)
    _check_results(*({k: x.shape for k, x in lowered.out_info.items()} for lowered, _ in traced))
    programs = [(lowered.compile(), arrays) for lowered, arrays in traced]

    def run(program: jax.stages.Compiled, arrays: object) -> dict[str, jax.Array]:
        return jax.block_until_ready(program(arrays))

    calls = [functools.partial(run, *program) for program in programs]
    distances = _distances(*(call() for call in calls))
    measured = []
    for (program, _), call, wall in zip(programs, calls, _wall_microseconds(calls), strict=True):
        memory = program.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
        busy, kernels = _kernels(call)
        measured.append(Measurement(wall, busy, memory, kernels))
    return Comparison(measured[0], measured[1], distances)


@jax.jit
def distance(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """The relative distance. It is not finite if they differ where either is not."""
    kinds = (x.dtype for x in (actual, expected) if x.dtype.itemsize >= 4 and x.dtype.kind in "fc")
    dtype = jnp.result_type(jnp.float32, *kinds)
    actual, expected = actual.astype(dtype), expected.astype(dtype)
    agree = (actual == expected) | (jnp.isnan(actual) & jnp.isnan(expected))

    difference = abs(jnp.where(agree, 0, actual - expected))
    size = abs(jnp.where(jnp.isfinite(expected), expected, 0))
    # Scaling first keeps the squares of very large or small values in range.
    exponents = [jnp.frexp(x.max(initial=0))[1] for x in (difference, size)]
    squares = [
        jnp.square(jnp.ldexp(x, -exponent)).sum()
        for x, exponent in zip((difference, size), exponents, strict=True)
    ]
    ratio = jnp.ldexp(jnp.sqrt(squares[0] / squares[1]), exponents[0] - exponents[1])
    return jnp.where(agree.all(), 0, ratio)


def _lowered(
    role: str, fn: Callable[..., object], args: Sequence[object]
) -> tuple[jax.stages.Lowered, dict[int, jax.Array]]:
    """A program that returns `fn`'s results under their paths, and its argument."""
    # A module's weights become arguments too. As constants, XLA would fold work on them away.
    leaves, tree = jax.tree.flatten((fn, args))
    for leaf in leaves:
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.Ref | jax.core.Tracer):
            raise TypeError(
                f"compare runs the {role} many times, which it cannot do on a "
                f"{type(leaf).__name__}. Pass concrete arrays, outside any transformation."
            )
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}

    def program(arrays: dict[int, jax.Array]) -> dict[str, jax.Array]:
        fn, args = jax.tree.unflatten(tree, (arrays.get(i, x) for i, x in enumerate(leaves)))
        results = collections.OrderedDict()
        for path, x in jax.tree.leaves_with_path(fn(*args), is_leaf=_is_scaled):
            x = dequantize(x) if _is_scaled(x) else x
            if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
                x = jax.random.key_data(x)
            # An integer's gradient has the type float0, and no values.
            if isinstance(x, _NUMBERS) and getattr(x, "dtype", None) != jax.dtypes.float0:
                results[f"result{jax.tree_util.keystr(path)}"] = jnp.asarray(x)
        return results

    arrays = jax.device_put(arrays)  # Otherwise each call would copy NumPy's arrays again.
    return jax.jit(program).lower(arrays), arrays


def _is_scaled(x: object) -> bool:
    return isinstance(x, ScaledArray)


def _check_results(
    expected: dict[str, tuple[int, ...]], actual: dict[str, tuple[int, ...]]
) -> None:
    if not expected:
        raise ValueError(
            "The reference returns no array, so XLA would compute nothing. Return its results."
        )
    for path in expected | actual:
        if expected.get(path) != actual.get(path):
            first, second = (
                f"has shape {x[path]}" if path in x else "is missing" for x in (expected, actual)
            )
            raise ShapeError(
                f"{path} {first} in the reference, and {second} in the candidate. Return the "
                "same results from both."
            )


def _distances(expected: dict[str, jax.Array], actual: dict[str, jax.Array]) -> dict[str, float]:
    return {
        path: 100 * float(distance(jax.device_put(actual[path], x.sharding), x))
        for path, x in expected.items()
    }


def _wall_microseconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Taking turns gives each function the same clock speeds and the same state of the cache."""
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + _SECONDS
    while len(times[0]) < (_MOST_CALLS if time.perf_counter() < end else _FEWEST_CALLS):
        for call, own in zip(calls, times, strict=True):
            own.append(timeit.timeit(call, number=1) * 1e6)
    return [statistics.median(own) for own in times]


def _kernels(call: Callable[[], object]) -> tuple[float, dict[str, float]]:
    """The busy microseconds of one call, and those of each kernel."""
    activities = timing.record([call] * _PROFILED_CALLS)
    run = sorted(x for x in activities if not _CONTROL_FLOW.match(x.name))
    totals: dict[str, float] = collections.defaultdict(float)
    for activity in run:
        totals[activity.name] += (activity.end - activity.start) / 1e3 / _PROFILED_CALLS
    return timing.busy_microseconds(run) / _PROFILED_CALLS, dict(_descending(totals))


def _descending(values: dict[str, float]) -> list[tuple[str, float]]:
    """NaN comes first, so that a report never hides one."""
    return sorted(values.items(), key=lambda item: -math.inf if math.isnan(item[1]) else -item[1])


def _largest(values: dict[str, float], template: str) -> list[str]:
    lines = [f"{template.format(x)}  {name}" for name, x in _descending(values)[:_SHOWN]]
    more = [f"{'':17}and {len(values) - _SHOWN} more, none larger"] * (len(values) > _SHOWN)
    return [line if len(line) <= _WIDTH else f"{line[: _WIDTH - 3]}..." for line in lines] + more
