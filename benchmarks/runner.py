"""Checks each case's contenders, times those that pass, and makes the table."""

import collections
import contextlib
import dataclasses
import gc
import itertools
import math
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import NamedTuple

import jax

from benchmarks import cublas
from benchmarks.cases import Case, shrunk
from benchmarks.contenders import COPY, OURS, Contender, Suite
from benchmarks.page import BY_XLA, row
from jaxgemm._cuda.tuning.timing import REPEATS, Timing, time_in_turns

_SHORTEST = 10  # Microseconds. A drawn case that is quicker than this times mostly its launch.
_THREADS = 8
_Prepared = tuple[Case, dict[str, Contender]]  # It has the contenders whose results are right.


class _Draw(NamedTuple):
    over_peers: float
    over_copy: float
    is_ours: bool  # A product that is left to XLA counts in no mean.


@dataclasses.dataclass
class Runner:
    """Prints each failure and goes on."""

    quick: bool = False
    show_kernels: bool = False
    repeats: int = REPEATS
    gigabytes: float = 4  # Once the prepared cases hold this much, no more are started.
    failures: list[str] = dataclasses.field(default_factory=list)

    def check(self, suite: Suite) -> Iterator[str]:
        """Tiny cases, untimed."""
        for case in shrunk(suite.cases):
            with self._running(suite, case):
                for name, (contender, error) in self._passing(suite, case).items():
                    memory = f", {contender.peak_bytes()} bytes" if contender.peak_bytes else ""
                    yield f"{_describe(case)}, {name}: {error:.2f} of the allowed error{memory}"

    def table(self, suite: Suite) -> Iterator[str]:
        columns, ours = self._columns(suite), suite.ours[0]
        speed_ups: dict[str, dict[Case, float]] = {name: {} for name in suite.ours}
        peers = [name for name in suite.peers if name in columns]
        yield row("case", suite.axes, *columns, f"over {' or '.join(peers) or '(no peer)'}")
        yield row(*["---"] * 2, *["---:"] * (len(columns) + 1))
        own_cases = [case for case in suite.cases if case.in_mean]
        for case, cells, times in self._measured(suite):
            if BY_XLA in cells[ours] and case.in_mean:
                own_cases.remove(case)
            # Without its fastest peer a case would look better than it is.
            if all(name in times for name in peers) and peers:
                for name in times.keys() & speed_ups.keys():
                    speed_ups[name][case] = min(times[peer] for peer in peers) / times[name]
            yield row(
                case.name,
                _sizes(case),
                *(cells[name] for name in columns),
                f"{speed_ups[ours][case]:.3f}x" if case in speed_ups[ours] else "",
            )
        yield ""
        without = "".join(f", without {case.label}" for case in suite.cases if not case.in_mean)
        for name, own in speed_ups.items():
            averaged = [own.get(case, 0) for case in own_cases]
            if len(averaged) > 1 and all(averaged):
                of = f" of {name}" * (len(speed_ups) > 1)
                yield f"Geometric mean{of}{without}: {statistics.geometric_mean(averaged):.3f}x."
        yield f"Microseconds on {_machine()}."

    def summary(self, suite: Suite) -> Iterator[str]:
        """A row for each kind of case, and one for all. The cases themselves go to stderr."""
        peers = [name for name in suite.peers if name in self._columns(suite)]
        rows = collections.defaultdict(list)
        for case, cells, times in self._measured(suite):
            print(_describe(case), cells, file=sys.stderr, flush=True)
            is_whole = peers and all(name in times for name in (OURS, *peers))
            if is_whole and (quickest := min(times[name] for name in peers)) >= _SHORTEST:
                ratios = (x / times[OURS] for x in (quickest, times.get(COPY, math.nan)))
                rows[case.kind].append(_Draw(*ratios, is_ours=BY_XLA not in cells[OURS]))
        if len(rows) > 1:
            rows["all"] = list(itertools.chain(*rows.values()))
        columns: dict[str, Callable[[list[_Draw]], str]] = {
            "left to XLA": lambda draws: str(sum(not x.is_ours for x in draws)),
            "under 1.0x": lambda draws: str(sum(x.over_peers < 1 for x in draws if x.is_ours)),
            "under 0.95x": lambda draws: str(sum(x.over_peers < 0.95 for x in draws)),
            "worst": lambda draws: f"{min(x.over_peers for x in draws):.3f}x",
            "over a copy": lambda draws: _mean([x.over_copy for x in draws if x.is_ours]),
            f"over {' or '.join(peers) or '(no peer)'}": lambda draws: _mean(
                [x.over_peers for x in draws if x.is_ours]
            ),
        }
        if all(x.is_ours for draws in rows.values() for x in draws):
            del columns["left to XLA"]
        if COPY not in self._columns(suite):
            del columns["over a copy"]
        yield row("product", "cases", *columns)
        yield row(*["---"] * 2, *["---:"] * len(columns))
        for kind, draws in rows.items():
            yield row(kind, f"{len(draws)} draws", *(cell(draws) for cell in columns.values()))
        yield ""
        yield f"Geometric means on {_machine()}."

    def _columns(self, suite: Suite) -> tuple[str, ...]:
        names = (*suite.ours, *suite.peers, *(() if self.quick else suite.others))
        return tuple(name for name in names if name not in cublas.NAMES or cublas.available())

    def _measured(self, suite: Suite) -> Iterator[tuple[Case, dict[str, str], dict[str, float]]]:
        """Each case, the text of each contender's cell, and the times of those that have one."""
        waiting = collections.deque(suite.cases)
        while waiting:
            yield from self._timed(suite, self._prepared(suite, waiting))

    def _prepared(self, suite: Suite, waiting: collections.deque[Case]) -> list[_Prepared]:
        """Compiles and checks the next cases in threads, as many as the memory holds."""

        def prepare(case: Case) -> _Prepared:
            with self._running(suite, case):
                return case, {name: found[0] for name, found in self._passing(suite, case).items()}
            return case, {}

        gc.collect()  # The arrays of earlier cases may be held by cycles.
        limit, started = _bytes_in_use() + self.gigabytes * 1e9, []
        with futures.ThreadPoolExecutor(_THREADS) as pool:
            while waiting and not (started and (suite.one_at_a_time or _bytes_in_use() > limit)):
                started.append(pool.submit(prepare, waiting.popleft()))
                # One more thread joins for each case that ends, by when its memory is known.
                running = [x for x in started if not x.done()]
                if len(running) >= min(_THREADS, 2 + len(started) - len(running)):
                    futures.wait(running, return_when=futures.FIRST_COMPLETED)
        return [x.result() for x in started]

    def _timed(
        self, suite: Suite, group: list[_Prepared]
    ) -> Iterator[tuple[Case, dict[str, str], dict[str, float]]]:
        """One profile serves all the cases, since starting one takes longer than most of them."""
        # A kernel that has just run starts up to a microsecond sooner, and two contenders may
        # launch the same one. So each goes through all the cases before the next one starts.
        calls = {
            (index, name): _mode(case)(passing[name].run)
            for name in self._columns(suite)
            for index, (case, passing) in enumerate(group)
            if name in passing
        }
        timings = dict[tuple[int, str], Timing]()
        with self._surviving(f"{suite.title}, timing {len(group)} cases"):
            found = time_in_turns(list(calls.values()), self.repeats) if calls else []
            timings = dict(zip(calls, found, strict=True))
        for index, (case, passing) in enumerate(group):
            cells, times = dict.fromkeys(self._columns(suite), "failed"), {}
            with self._running(suite, case):
                for name, contender in passing.items() if timings else ():
                    timing = timings[index, name]
                    times[name], cells[name] = timing.microseconds, f"{timing.microseconds:.1f}"
                    if contender.peak_bytes:
                        cells[name] += f" (peak {contender.peak_bytes() / 2**30:.2f} GiB)"
                    cells[name] += BY_XLA * contender.is_left_to_xla() + contender.remark()
                    if self.show_kernels and name in suite.ours:
                        for kernel, microseconds in timing.kernels:
                            print(f"    {microseconds:8.1f}  {kernel[:150]}", file=sys.stderr)
            yield case, cells, times

    def _passing(self, suite: Suite, case: Case) -> dict[str, tuple[Contender, float]]:
        """The contenders whose results are right, with their errors."""
        contenders, passing = suite.contenders(case), {}
        for name in self._columns(suite):
            with self._surviving(f"{suite.title}, {_describe(case)}, {name}"):
                contender = contenders[name]
                if not (error := contender.error(contender.run())) <= 1:
                    raise AssertionError(f"The result is wrong: {error:.3g} times the bound.")
                passing[name] = contender, error
        return passing

    @contextlib.contextmanager
    def _running(self, suite: Suite, case: Case) -> Iterator[None]:
        what = f"{suite.title}, {_describe(case)}"
        with self._surviving(what), _mode(case):
            yield

    @contextlib.contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.failures.append(what)
            print(f"FAILED: {what}\n{traceback.format_exc(limit=-4)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _mode(case: Case) -> Iterator[None]:
    """JAX keeps this switch for each thread. As a decorator, it is set at each call."""
    with jax.enable_x64(case.kind == "float64"):
        yield


def _bytes_in_use() -> int:
    return (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)


def _mean(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.3f}x" if ratios else ""


def _machine() -> str:
    return f"an {jax.devices()[0].device_kind} with jax {jax.__version__}"


def _sizes(case: Case) -> str:
    return " x ".join(map(str, case.sizes))


def _describe(case: Case) -> str:
    return f"{case.name} {_sizes(case)}"
