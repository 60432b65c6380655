"""Times every kernel that can run a job, and XLA."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._cuda import device, planner
from jaxgemm._cuda.emit.product import Arrays, emit
from jaxgemm._cuda.families import all_families
from jaxgemm._cuda.plan.family import ranked
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.planner import XLA
from jaxgemm._cuda.tuning import cache, timing
from jaxgemm._cuda.tuning.jobs import Job
from jaxgemm._spec.formats import E8M0_CODES

_SCHEDULES_PER_KERNEL = 3
_FINALISTS = 3
_NOISE = 2**20 + 7  # Random numbers, repeated to fill an operand. Zeros would run too fast.
_tuning = threading.Lock()  # A process has one profiler.


class Outcome(NamedTuple):
    winner: cache.Winner
    default_microseconds: float
    times: dict[Choice | str, float]


def can_measure(gpu: device.Gpu) -> bool:
    return gpu == device.local_gpu() and gpu.has_kernels


def known_winner(job: Job) -> cache.Winner | None:
    winner = cache.look_up(job.gpu, job.description) if job.is_tunable else None
    if winner and winner.pick != XLA and not any(planner.offers(job.product, job.gpu, winner.pick)):
        cache.reject(job.description, winner)
        return None
    return winner


def candidates(job: Job) -> list[Choice | str]:
    """The default first, then XLA, then the most promising schedules of each kernel."""
    product, gpu = job.product, job.gpu
    picks: list[Choice | str] = [planner.plan(product, gpu).choice or XLA, XLA]
    for family in (x for x in all_families() if x.suits(product)):
        for kernel in family.kernels:
            offers = planner.offers(product, gpu, kernel.name)
            if (best := min(offers, key=lambda x: x.microseconds, default=None)) and best.launch:
                choices = (x for _, x in ranked(family, best.launch.problem, gpu))
                picks += [x for x in choices if x.kernel == kernel.name][:_SCHEDULES_PER_KERNEL]
    return list(dict.fromkeys(picks))


def tune(job: Job) -> Outcome:
    # On a thread of its own, which is outside any trace, mesh or setting that the caller is in.
    with _tuning, concurrent.futures.ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(measure, job, candidates(job)).result()
    cache.store(job.gpu, job.description, outcome.winner)
    return outcome


def measure(job: Job, picks: list[Choice | str]) -> Outcome:
    calls = dict(zip(picks, compile_calls(job, picks), strict=True))

    def times(chosen: list[Choice | str], repeats: int) -> dict[Choice | str, float]:
        own = [calls[pick] for pick in chosen]  # Other threads may be running programs too.
        timings = timing.time_in_turns(own, repeats, lambda x: "jaxgemm_trial" in x.program)
        return {pick: t.microseconds for pick, t in zip(chosen, timings, strict=True)}

    rough = times(picks, 3)
    finalists = [picks[0], *sorted(rough, key=rough.__getitem__)[:_FINALISTS]]
    fine = times(list(dict.fromkeys(finalists)), timing.REPEATS)
    best = min(fine, key=fine.__getitem__)
    return Outcome(cache.Winner(best, fine[best]), fine[picks[0]], rough | fine)


def compile_calls(job: Job, picks: list[Any]) -> list[Callable[[], object]]:
    """For each pick, a call that runs the job on random operands and waits for it."""
    wide = any(x.dtype.itemsize >= 8 for x in jax.tree.leaves(job.types))

    def jaxgemm_trial(pick: planner.Pick, arrays: Arrays) -> jax.Array:
        product = job.product.replace(spares_c=False)  # Every call needs the same operands.
        return emit(planner.plan(product, job.gpu, pick), arrays, job.gpu)

    with jax.enable_x64(wide or jax.config.read("jax_enable_x64")):
        operands = jax.device_put(random_operands(job.types))
        lowerings = [jax.jit(functools.partial(jaxgemm_trial, x)).lower(operands) for x in picks]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda lowering: lowering.compile(), lowerings))

    def run(program: Callable[..., jax.Array]) -> object:
        with jax.enable_x64(wide):
            return program(operands).block_until_ready()

    return [functools.partial(run, program) for program in programs]


def random_operands(types: Arrays) -> Arrays:
    """On the host."""
    noise = (rng := np.random.default_rng(0)).standard_normal(_NOISE)

    def filled(type: Any, noise: np.ndarray) -> np.ndarray:
        return np.resize(noise.astype(np.float32).astype(type.dtype), type.shape)

    def random(x: Any) -> Any:
        if not isinstance(x, Blocks):
            return filled(x, noise)
        is_float = jnp.issubdtype(x.values.dtype, jnp.floating)
        top = float((jnp.finfo if is_float else jnp.iinfo)(x.values.dtype).max)
        spread = noise * top / 3 + (top / 2 if x.has_bytes else 0)
        values = filled(x.values, np.clip(spread, 0 if x.has_bytes else -top, top))
        one = np.full(_NOISE, 127 if x.scales.dtype == E8M0_CODES else 1)
        others = jax.tree.map(lambda type: filled(type, one), x.replace(values=None))
        return others.replace(values=values)

    operands = jax.tree.map(random, types, is_leaf=lambda x: isinstance(x, Blocks))
    if types.group_sizes is None:
        return operands
    # Uneven, and covering every row.
    members, groups = types.group_sizes.shape
    sizes = rng.multinomial(types.lhs.shape[1], rng.dirichlet([4] * groups), members)
    return operands._replace(group_sizes=sizes.astype(np.int32))
