"""Seeing and choosing the kernels of a function's products."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxgemm._api import notes
from jaxgemm._cuda import device, lower
from jaxgemm._cuda.plan.launch import Plan
from jaxgemm._cuda.planner import XLA
from jaxgemm._cuda.tuning import cache, search
from jaxgemm._cuda.tuning.jobs import Job

_Lowered = tuple[Job, Plan, cache.Winner | None]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Some lines for each distinct layer and product. Print it."""

    heading: str
    products: dict[str, list[str]]
    _notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        heading = self.heading if self.products else "The function has no jaxgemm product."
        lines = [*self._notes, heading]
        for number, (description, details) in enumerate(self.products.items(), 1):
            lines += [f"{number}. {description}", *(f"   {detail}" for detail in details)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<report on {len(self.products)} products: print it>"


def explain(fn: Callable[..., Any], *args: Any) -> Report:
    """Prints how each jaxgemm product in `fn(*args)` runs on a GPU, and returns that report.

    It gives the shapes, the kernel, why it was chosen, any padding, copy or hand-over to XLA, and
    the predicted time of each and of all.
    Nothing runs, so `args` may be `jax.ShapeDtypeStruct`s. With no GPU, it answers for an H100.
    """
    gpu = device.local_gpu()
    heading = f"On this {gpu.name}:" if gpu else f"On an {device.H100.name} (there is no GPU here):"
    with notes.collected() as said:
        jobs = _jobs_of(fn, args)
    report = Report(heading, {title: _lines(*x) for title, x in jobs.items()}, tuple(said.texts))
    print(report)
    return report


def autotune(fn: Callable[..., Any], *args: Any) -> Report:
    """Times every kernel, and XLA, on each jaxgemm product in `fn(*args)`. Returns a report.

    The winners are used from then on, and saved for later processes. Products that have a winner
    already are not timed again. `fn` itself does not run; to tune a gradient, pass its function.
    """
    from tqdm import tqdm

    found, gpu = _jobs_of(fn, args), device.local_gpu()
    if gpu is None or not search.can_measure(gpu):
        untuned = {title: ["not tuned"] for title in found}
        return Report("There is no GPU with jaxgemm kernels here, so nothing was timed:", untuned)
    progress = tqdm(found.items(), desc="jaxgemm: tuning", unit="product", leave=False)
    products = {title: [_tune(job)] for title, (job, *_) in progress}
    # Functions that were compiled before must be lowered again to meet the winners.
    jax.clear_caches()
    return Report(f"Tuned on this {gpu.name}; the results are in {cache.path()}:", products)


def _lines(job: Job, plan: Plan, winner: cache.Winner | None) -> list[str]:
    lines = [f"{text}; predicted {time:.1f} us" if time else text for text, time in plan.steps]
    if plan.choice:
        lines.append(f"total: predicted {plan.microseconds:.1f} us")
    if winner:
        lines.append(f"why: tuned: measured at {winner.microseconds:.1f} us, the quickest")
    elif plan.choice:
        lines.append("why: named by `kernel=`" if job.forced else "why: the cost model's quickest")
    return lines


def _tune(job: Job) -> str:
    if job.is_of_a_layer:
        return "not tuned: the cost model chooses inside a fused layer"
    if not job.is_tunable:
        return "not tuned: `kernel=` names its kernel" if job.forced else "not tuned: it is empty"
    if winner := search.known_winner(job):
        source = "from the cache"
    else:
        winner, default, times = search.tune(job)
        source = f"the quickest of {len(times)}; the default took {default:.1f} us"
    name = "XLA's own product" if winner.pick == XLA else winner.pick
    return f"{name}: {winner.microseconds:.1f} us ({source})"


def _jobs_of(fn: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, _Lowered]:
    leaves, tree = jax.tree.flatten(args)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

    # A new function, which JAX has no lowering of yet. What is not an array stays as it is.
    def on_arrays(arrays: dict[int, Any]) -> list[Any]:
        out = fn(*jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]))
        return [leaf for leaf in jax.tree.leaves(out) if isinstance(leaf, jax.Array)]

    traced = jax.jit(on_arrays).trace(arrays)
    found: list[_Lowered] = []
    token = lower.lowered.set(found)
    try:
        traced.lower(lowering_platforms=("cuda",))
    finally:
        lower.lowered.reset(token)
    return {x[0].description + f", kernel={x[0].forced!r}" * bool(x[0].forced): x for x in found}
