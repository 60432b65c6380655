"""Times the kernels that might win on random products. Needs a Hopper GPU."""

import collections
import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import os
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import products
from benchmarks.fitting import Sample
from benchmarks.products import BF16, F32, Kind, Sizes
from jaxgemm._cuda import cost_model
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.kernel_table import VECTOR, kernel_table
from jaxgemm._cuda.problem import Choice, Problem
from jaxgemm._cuda.repack import is_aligned
from jaxgemm._cuda.tuning import jobs, search, timing

Product = tuple[Kind, Sizes]

# With how often each is drawn.
_KINDS = {
    Kind(BF16, BF16): 4,
    Kind(BF16, BF16, b_is_k_major=True): 3,
    Kind(F32, F32): 3,
    Kind(F32, F32, b_is_k_major=True): 2,
    Kind(BF16, BF16, is_grouped=True): 1,
    Kind("mxfp8", "mxfp8"): 1,
    Kind("fp8_1x128", "fp8_128x128"): 2,
    Kind("fp8_1x128", "fp8_1x128"): 0.5,
    Kind("fp8_1x128", "fp8_128x128", precision="highest"): 0.2,
    Kind(BF16, "mxfp4", is_prepared=True): 2,
    Kind(BF16, "mxfp8"): 1,
}
_SIZES = products.random_sizes, products.as_in_models, products.many_small_members
_PER_FAMILY = 3, 10  # The fewest choices of a family within reach, and the most.
_REACH = 2.5, 1.3  # Of the quickest prediction: for a family's first few, and for its others.
_AT_ONCE = 5  # Products whose operands a process holds together.


def random_products(rng: random.Random, count: int) -> list[Product]:
    kinds = rng.choices(list(_KINDS), list(_KINDS.values()), k=count)
    return [(kind, rng.choice(_SIZES[:2] if kind.is_grouped else _SIZES)(rng)) for kind in kinds]


def _is_open(product: Product, family: str) -> bool:
    """Whether the default choice could fall on it. Block FP8 is decoded only on request."""
    kind, (_, _, n, k) = product
    if kind.a == "fp8_1x128":
        return family.endswith(("block", "rows", VECTOR))
    if not family.endswith("skewed"):
        return True
    lines = k, k if kind.transposes else n
    return not isinstance(kind.b, str) and not all(is_aligned(x, np.dtype(kind.b)) for x in lines)


def contenders(product: Product) -> tuple[jobs.Job, dict[Choice, Problem]]:
    kind, sizes = product
    with jobs.lowered.listen() as lowered:
        jax.jit(lambda *x: kind.ours(*x)).trace(*kind.types(sizes)).lower(
            lowering_platforms=("cuda",)
        )
    job = lowered[0][0]
    one_of_each = {x.family: x.name for x in kernel_table().values() if x.needs_hopper}
    ranked = {}
    for family in filter(functools.partial(_is_open, product), one_of_each):
        for problem in filter(
            search.is_worth_timing, search.launched(job, one_of_each[family])[:1]
        ):
            times = {
                x: cost_model.predict(problem, job.gpu, x)
                for x in cost_model.candidates(problem, job.gpu)
                if kernel_table()[x.kernel].family == family
            }
            if times:
                ranked[problem, family] = sorted(times.items(), key=lambda pair: pair[1])
    least = min(pairs[0][1] for pairs in ranked.values())
    return job, {
        choice: problem
        for (problem, _), pairs in ranked.items()
        for rank, (choice, time) in enumerate(pairs[: _PER_FAMILY[1]])
        if time < least * _REACH[rank >= _PER_FAMILY[0]]
    }


def measure(all_products: list[Product], path: Path, processes: int) -> None:
    """Appends to `path`. Lowering takes the longest, so several processes share it."""
    size = processes * _AT_ONCE
    rounds = [all_products[first : first + size] for first in range(0, len(all_products), size)]
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(0.8 / processes)
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # Its own timings would disturb ours.
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(processes, context) as pool,
    ):
        turns = manager.Barrier(processes), manager.Lock()
        shares = [[each[index::processes] for each in rounds] for index in range(processes)]
        for future in [pool.submit(_work, share, path, *turns) for share in shares]:
            future.result()


def _work(rounds: list[list[Product]], path: Path, barrier: Any, lock: Any) -> None:
    """While one process times its calls, the others leave the GPU alone."""
    try:
        for some in rounds:
            calls = _compiled(some)
            barrier.wait()
            with lock, path.open("a") as file:
                timings = timing.time_in_turns(list(calls.values()), repeats=3) if calls else []
                for entry, timed in zip(calls, timings, strict=True):
                    sample = Sample(*entry, timed.microseconds, outside_the_kernel(timed))
                    print(json.dumps(sample, default=dataclasses.astuple), file=file)
            del calls
            barrier.wait()
    except BaseException:
        barrier.abort()
        raise


def outside_the_kernel(timed: timing.Timing) -> float:
    """A kernel may start early and wait for the one before it, so their times do not add up."""
    names, times = zip(*timed.kernels, strict=True)
    own = next(index for index, name in enumerate(names) if "gemm_kernel" in name)
    return max(sum(times[:own]), timed.microseconds - times[own])


def _compiled(some: list[Product]) -> dict[tuple[str, Gpu, Problem, Choice], Callable[[], object]]:
    """Ordered so that a kernel seldom follows itself, which would find its code in the cache."""
    calls, uses = [], collections.Counter[str]()
    for product in some:
        job, problems = contenders(product)
        for choice, call in zip(problems, search.compile_calls(job, list(problems)), strict=True):
            call()
            uses[choice.kernel] += 1
            entry = repr(product), job.gpu, problems[choice], choice
            calls.append((uses[choice.kernel], choice.kernel, entry, call))
    return {entry: call for *_, entry, call in sorted(calls, key=lambda x: x[:2])}


def read(path: Path) -> Iterator[Sample]:
    def tuples(x: Any) -> Any:
        return tuple(map(tuples, x)) if isinstance(x, list) else x

    for line in path.read_text().splitlines():
        product, gpu, problem, choice, *times = tuples(json.loads(line))
        yield Sample(product, Gpu(*gpu), Problem(*problem), Choice(*choice), *times)
