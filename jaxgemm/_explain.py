"""Seeing and choosing the kernels of a function's products."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxgemm._cuda import device
from jaxgemm._cuda.launch import XLA
from jaxgemm._cuda.tuning import cache, jobs, search


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Some lines for each distinct product. Print it."""

    heading: str
    products: dict[str, list[str]]

    def __str__(self) -> str:
        lines = [self.heading if self.products else "The function has no jaxgemm product."]
        for number, (description, details) in enumerate(self.products.items(), 1):
            lines += [f"{number}. {description}", *(f"   {detail}" for detail in details)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<report on {len(self.products)} products: print it>"


def explain(fn: Callable[..., Any], *args: Any) -> Report:
    """Prints how each jaxgemm product in `fn(*args)` runs on a GPU, and returns that report.

    It gives the shapes, the kernel, why it was chosen, and any padding, copy or hand-over to XLA.
    Nothing runs, so `args` may be `jax.ShapeDtypeStruct`s. With no GPU, it answers for an H100.
    """
    gpu = device.local_gpu()
    heading = f"On this {gpu.name}:" if gpu else f"On an {device.H100.name} (there is no GPU here):"
    report = Report(heading, {title: notes for title, (_, notes) in _jobs_of(fn, args).items()})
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
    products = {title: [_tune(job)] for title, (job, _) in progress}
    # Functions that were compiled before must be lowered again to meet the winners.
    jax.clear_caches()
    return Report(f"Tuned on this {gpu.name}; the results are in {cache.path()}:", products)


def _tune(job: jobs.Job) -> str:
    if not job.is_tunable:
        return "not tuned: `kernel=` names its kernel" if job.forced else "not tuned: it is empty"
    winner = cache.look_up(job.gpu, job.description)
    if winner is not None and search.can_run(job, winner.pick):
        source = "from the cache"
    else:
        winner, default, times = search.tune(job)
        source = f"the quickest of {len(times)}; the default took {default:.1f} us"
    name = "XLA's own product" if winner.pick == XLA else winner.pick
    return f"{name}: {winner.microseconds:.1f} us ({source})"


def _jobs_of(
    fn: Callable[..., Any], args: tuple[Any, ...]
) -> dict[str, tuple[jobs.Job, list[str]]]:
    leaves, tree = jax.tree.flatten(args)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

    # A new function, which JAX has no lowering of yet. What is not an array stays as it is.
    def on_arrays(arrays: dict[int, Any]) -> list[Any]:
        out = fn(*jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]))
        return [leaf for leaf in jax.tree.leaves(out) if isinstance(leaf, jax.Array)]

    traced = jax.jit(on_arrays).trace(arrays)
    with jobs.lowered.listen() as found:
        traced.lower(lowering_platforms=("cuda",))
    return {
        job.description + (f", kernel={job.forced!r}" if job.forced else ""): (job, notes)
        for job, notes in found
    }
