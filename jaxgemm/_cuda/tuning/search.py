"""Times every kernel that can run a product, and XLA."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._cuda import device, planner
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.einsum.offer import einsum_offer
from jaxgemm._cuda.emit.plan import emit
from jaxgemm._cuda.families import all_families
from jaxgemm._cuda.offers import EINSUM, XLA, Pick, offers
from jaxgemm._cuda.plan.family import ranked
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.tuning import cache, timing
from jaxgemm._program.op import Outputs
from jaxgemm._program.product import Product
from jaxgemm._program.routing import Gathered
from jaxgemm._spec.axes import M
from jaxgemm._spec.formats import E8M0_CODES, FP8_ROWS

_SCHEDULES_PER_KERNEL = 3
_FINALISTS = 3
_NOISE = 2**20 + 7  # So many random numbers repeat in an operand. Zeros would run too fast.
_tuning = threading.Lock()  # A process has one profiler.


class Outcome(NamedTuple):
    winner: cache.Winner
    default_microseconds: float
    times: dict[Choice | str, float]


def can_measure(gpu: Gpu) -> bool:
    return gpu == device.local_gpu() and gpu.has_kernels


def is_tunable(product: Product) -> bool:
    """Here and below, the product has types in place of its arrays."""
    sizes = (size for leaf in jax.tree.leaves(product) for size in leaf.shape)
    is_known = all(isinstance(size, int) and size for size in sizes)
    return is_known and product.kernel is None and planner.fits_one_kernel(product)


def known_winner(product: Product, gpu: Gpu) -> cache.Winner | None:
    winner = cache.look_up(gpu, str(product)) if is_tunable(product) else None
    if winner and not _can_run(Gemm.of(product), gpu, winner.pick):
        cache.reject(str(product), winner)
        return None
    return winner


def _can_run(gemm: Gemm, gpu: Gpu, pick: Choice | str) -> bool:
    if pick == EINSUM:
        return einsum_offer(gemm, gpu) is not None
    return pick == XLA or any(offers(gemm, gpu, pick))


def candidates(product: Product, gpu: Gpu) -> list[Choice | str]:
    """The default first, then XLA, then the most promising schedules of each kernel.

    For a product with steps, XLA stands for running the last step apart.
    """
    gemm, default = Gemm.of(product), planner.plan(product, gpu)
    picks: list[Choice | str] = [default.offer.choice, XLA] if default.offer else [XLA]
    if einsum_offer(gemm, gpu):
        picks.insert(0 if default.einsum else len(picks), EINSUM)
    for family in (x for x in all_families() if x.is_built_for(gemm) and x.suits(gemm)):
        for kernel in family.kernels:
            found = offers(gemm, gpu, kernel.name)
            if best := min(found, key=lambda x: x.microseconds, default=None):
                choices = (x for _, x in ranked(family, best.launch.problem, gpu))
                picks += [x for x in choices if x.kernel == kernel.name][:_SCHEDULES_PER_KERNEL]
    return list(dict.fromkeys(picks))


def tune(product: Product, gpu: Gpu) -> Outcome:
    # A thread of its own is outside any trace, mesh or setting that the caller is in.
    with _tuning, concurrent.futures.ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(lambda: measure(product, gpu, candidates(product, gpu))).result()
    cache.store(gpu, str(product), outcome.winner)
    return outcome


def measure(product: Product, gpu: Gpu, picks: list[Choice | str]) -> Outcome:
    calls = dict(zip(picks, compile_calls(product, gpu, picks), strict=True))

    def times(chosen: list[Choice | str], repeats: int) -> dict[Choice | str, float]:
        own = [calls[pick] for pick in chosen]  # Other threads may be running programs too.
        timings = timing.time_in_turns(own, repeats, lambda x: "jaxgemm_trial" in x.program)
        return {pick: t.microseconds for pick, t in zip(chosen, timings, strict=True)}

    rough = times(picks, 3)
    finalists = [picks[0], *sorted(rough, key=rough.__getitem__)[:_FINALISTS]]
    fine = times(list(dict.fromkeys(finalists)), timing.REPEATS)
    best = min(fine, key=fine.__getitem__)
    return Outcome(cache.Winner(best, fine[best]), fine[picks[0]], rough | fine)


def compile_calls(types: Product, gpu: Gpu, picks: Sequence[Pick]) -> list[Callable[[], object]]:
    """For each pick, a call that runs the product on random operands and waits for it."""
    types = types.replace(spares_c=False)  # Every call needs the same operands.
    wide = any(x.dtype.itemsize >= 8 for x in jax.tree.leaves(types))

    def jaxgemm_trial(pick: Pick, product: Product) -> Outputs:
        return emit(planner.plan(types, gpu, lambda x: pick if x == types else None), product, gpu)

    with jax.enable_x64(wide or jax.config.read("jax_enable_x64")):
        operands = jax.device_put(random_operands(types))
        lowerings = [jax.jit(functools.partial(jaxgemm_trial, x)).lower(operands) for x in picks]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda lowering: lowering.compile(), lowerings))

    def run(program: Callable[[Product], Outputs]) -> object:
        with jax.enable_x64(wide):
            return jax.block_until_ready(program(operands))

    return [functools.partial(run, program) for program in programs]


def random_operands(types: Product) -> Product:
    """The arrays are on the host."""
    noise = (rng := np.random.default_rng(0)).standard_normal(_NOISE)

    def filled(type: jax.Array, noise: np.ndarray) -> np.ndarray:
        return np.resize(noise.astype(np.float32).astype(type.dtype), type.shape)

    def random(x: jax.Array | Blocks | Gathered) -> object:
        if isinstance(x, Gathered):
            tokens = rng.integers(x.source.shape[0], size=x.tokens.shape, dtype=np.int32)
            return x.replace(source=random(x.source), tokens=tokens)
        if not isinstance(x, Blocks):
            return filled(x, noise)
        is_float = jnp.issubdtype(x.values.dtype, jnp.floating)
        top = float((jnp.finfo if is_float else jnp.iinfo)(x.values.dtype).max)
        spread = noise * top / 3 + (top / 2 if x.has_bytes else 0)
        values = filled(x.values, np.clip(spread, 0 if x.has_bytes else -top, top))
        one = np.full(_NOISE, 127 if x.scales.dtype == E8M0_CODES else 1)
        others = jax.tree.map(lambda type: filled(type, one), x.replace(values=None))
        return others.replace(values=values)

    operands = jax.tree.map(random, types, is_leaf=lambda x: isinstance(x, Blocks | Gathered))
    if types.group_sizes is None:
        return operands
    # The groups are uneven and cover every row. Where blocks lie along the rows, they stay whole.
    (batch, groups), gemm = types.group_sizes.shape, Gemm.of(types)
    unit = FP8_ROWS.block_length(1) if gemm.sums_groups_of_blocks else 1
    sizes = unit * rng.multinomial(gemm.sizes[M] // unit, rng.dirichlet([4] * groups), batch)
    return operands.replace(group_sizes=sizes.astype(np.int32))
