"""Times every kernel that can run a job, and XLA."""

import concurrent.futures
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._blocks import Blocks
from jaxgemm._cuda import cost_model, device
from jaxgemm._cuda.kernel_table import LIGHT, SCALAR, VECTOR, WARP, kernel_table
from jaxgemm._cuda.launch import XLA, CannotRun, Pick, problems
from jaxgemm._cuda.notes import note
from jaxgemm._cuda.problem import (
    Choice,
    Problem,
    has_few_rows,
    is_shallow,
    is_valid,
    suits_threads,
    suits_warps,
)
from jaxgemm._cuda.tuning import cache, timing
from jaxgemm._formats import E8M0_CODES

if TYPE_CHECKING:
    from jaxgemm._cuda.tuning.jobs import Job

_SCHEDULES_PER_KERNEL = 3
_FINALISTS = 3
_NOISE = 2**20 + 7  # Random numbers, repeated to fill an operand. Zeros would run too fast.


class Outcome(NamedTuple):
    winner: cache.Winner
    default_microseconds: float
    times: dict[Choice | str, float]


def can_measure(gpu: device.Gpu) -> bool:
    return gpu == device.local_gpu() and gpu.has_kernels


def can_run(job: "Job", pick: Choice | str) -> bool:
    if isinstance(pick, str):
        return True
    its_problems = launched(job, pick.kernel)
    return bool(its_problems) and all(is_valid(problem, pick) for problem in its_problems)


def is_worth_timing(problem: Problem) -> bool:
    """A direct kernel can run far more than it can win."""
    if VECTOR in problem.families:
        return has_few_rows(problem.m, problem.row_groups)
    if WARP in problem.families:
        return suits_warps(problem.batch, problem.k)
    if SCALAR in problem.families:
        return suits_threads(problem.batch, problem.m, problem.n, problem.k)
    return LIGHT not in problem.families or is_shallow(problem.k)


def candidates(job: "Job") -> list[Choice | str]:
    """The default first, then XLA, then the most promising schedules of each kernel."""
    defaults = [cost_model.choose(problem, job.gpu) for problem in launched(job, None)[:1]]
    picks: list[Choice | str] = [*defaults, XLA]
    for name in kernel_table() if defaults else ():
        for problem in filter(is_worth_timing, launched(job, name)[:1]):
            predict = functools.partial(cost_model.predict, problem, job.gpu)
            ranked = sorted(cost_model.candidates(problem, job.gpu, name), key=predict)
            picks += ranked[:_SCHEDULES_PER_KERNEL]
    return list(dict.fromkeys(picks))


def tune(job: "Job") -> Outcome:
    # On a thread of its own, which is outside any trace, mesh or setting that the caller is in.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(measure, job, candidates(job)).result()
    cache.store(job.gpu, job.description, outcome.winner)
    return outcome


def measure(job: "Job", picks: list[Choice | str]) -> Outcome:
    calls = dict(zip(picks, compile_calls(job, picks), strict=True))

    def times(chosen: list[Choice | str], repeats: int) -> dict[Choice | str, float]:
        timings = timing.time_in_turns([calls[pick] for pick in chosen], repeats)
        return {pick: t.microseconds for pick, t in zip(chosen, timings, strict=True)}

    rough = times(picks, 3)
    finalists = [picks[0], *sorted(rough, key=rough.__getitem__)[:_FINALISTS]]
    fine = times(list(dict.fromkeys(finalists)), timing.REPEATS)
    best = min(fine, key=fine.__getitem__)
    return Outcome(cache.Winner(best, fine[best]), fine[picks[0]], rough | fine)


def compile_calls(job: "Job", picks: list[Any]) -> list[Callable[[], object]]:
    """For each pick, a call that runs the job on random operands and waits for it."""
    wide = any(x.dtype.itemsize >= 8 for x in jax.tree.leaves(job.operands))
    with jax.enable_x64(wide or jax.config.read("jax_enable_x64")):
        operands = random_operands(job.operands)
        lowerings = [
            jax.jit(functools.partial(job.lowering, kernel=pick)).lower(*operands) for pick in picks
        ]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda lowering: lowering.compile(), lowerings))

    def run(program: Callable[..., jax.Array]) -> object:
        with jax.enable_x64(wide):
            return program(*operands).block_until_ready()

    return [functools.partial(run, program) for program in programs]


def launched(job: "Job", pick: Pick) -> list[Problem]:
    """What the job launches with this pick: nothing, if that cannot run it."""
    with problems.listen() as heard, note.listen():
        try:
            jax.eval_shape(functools.partial(job.lowering, kernel=pick), *job.operands)
        except CannotRun:
            return []
    return heard


def random_operands(types: tuple[Any, ...]) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)

    def filled(type: Any, noise: np.ndarray) -> jax.Array:
        def repeated(x: jax.Array) -> jax.Array:
            size = math.prod(type.shape)
            return jnp.tile(x, size // x.size + 1)[:size].reshape(type.shape).astype(type.dtype)

        return jax.jit(repeated)(noise.astype(np.float32))

    def random(x: Any) -> Any:
        if not isinstance(x, Blocks):
            return filled(x, rng.standard_normal(_NOISE))
        top = 7 if x.interleaved else float(jnp.finfo(x.format.element).max)
        values = filled(x.values, np.clip(rng.standard_normal(_NOISE) * top / 3, -top, top))
        one = np.array([127 if x.scales.dtype == E8M0_CODES else 1])
        tensor_scale = jax.tree.map(lambda type: filled(type, one), x.tensor_scale)
        return x.replace(values=values, scales=filled(x.scales, one), tensor_scale=tensor_scale)

    operands = jax.tree.map(random, types, is_leaf=lambda x: isinstance(x, Blocks))
    if isinstance(types[-1], jax.ShapeDtypeStruct) and len(types) == 3:
        # Group sizes: uneven, and covering every row.
        members, groups = types[-1].shape
        sizes = rng.multinomial(types[0].shape[1], rng.dirichlet([4] * groups), members)
        operands = (*operands[:2], jnp.asarray(sizes, jnp.int32))
    return operands
