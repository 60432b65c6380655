"""One product as the tuner and `explain` see it: its operands' types, and how to lower it."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.launch import Pick
from jaxgemm._cuda.notes import Channel, note
from jaxgemm._cuda.tuning import cache, search
from jaxgemm._cuda.tuning.describe import describe


@dataclasses.dataclass(frozen=True)
class Job:
    description: str  # All that sets one product's speed apart from another's, but for the GPU.
    lowering: Callable[..., jax.Array]  # Takes the operands, and `kernel`.
    operands: tuple[Any, ...]  # With a ShapeDtypeStruct for each leaf.
    gpu: Gpu
    forced: Pick

    @property
    def is_tunable(self) -> bool:
        sizes = (size for leaf in jax.tree.leaves(self.operands) for size in leaf.shape)
        return self.forced is None and all(isinstance(size, int) and size for size in sizes)


# Each job that is lowered, with its notes.
lowered = Channel[tuple[Job, list[str]]]("jobs")


def tunable(name: str, lowering: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`lowering`, with the tuner's winner as its kernel unless the caller has named one."""

    def lower(*operands: Any, gpu: Gpu, kernel: Pick = None, **params: Any) -> jax.Array:
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        bound = functools.partial(lowering, gpu=gpu, **params)
        job = Job(describe(name, types, params), bound, types, gpu, kernel)
        winner = _winner(job) if job.is_tunable else None
        with note.listen() as notes:
            out = bound(*operands, kernel=winner.pick if winner else kernel)
        if winner:
            reason = f"tuned: measured at {winner.microseconds:.1f} us, the quickest"
        else:
            reason = "named by `kernel=`" if kernel else "the cost model's quickest"
        if winner or any(text.startswith("kernel") for text in notes):
            notes.append(f"why: {reason}")
        lowered((job, notes))
        return out

    return lower


def _winner(job: Job) -> cache.Winner | None:
    winner = cache.look_up(job.gpu, job.description)
    if winner is not None and not search.can_run(job, winner.pick):
        cache.reject(job.description, winner)
        winner = None
    eager = os.environ.get("JAXGEMM_AUTOTUNE", "0") not in ("", "0")
    if winner is None and eager and not lowered.is_heard and search.can_measure(job.gpu):
        return search.tune(job).winner
    return winner
