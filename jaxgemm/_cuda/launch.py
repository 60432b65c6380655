"""From buffers to a kernel and its schedule."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgemm._cuda import cost_model, repack
from jaxgemm._cuda.call import Buffer, nominal
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.kernel_table import LIGHT, SCALAR, VECTOR, WARP, Kernel, kernel_table
from jaxgemm._cuda.notes import Channel, note
from jaxgemm._cuda.problem import (
    Choice,
    Problem,
    able_kernels,
    has_few_rows,
    is_shallow,
    suits_threads,
    suits_warps,
)

XLA = "xla"
# What replaces the cost model's choice: a kernel's name, a kernel with its schedule, or XLA.
Pick = str | Choice | None

problems = Channel[Problem]("problems")


class CannotRun(ValueError):
    pass


class Request(NamedTuple):
    gpu: Gpu
    dtype: np.dtype  # The result's.
    pick: Pick

    @property
    def forced(self) -> Kernel | None:
        name = self.pick.kernel if isinstance(self.pick, Choice) else self.pick
        return None if name is None else kernel_table()[name]

    def allows(self, *families: str) -> bool:
        """Whether a route through one of these families of Hopper's is open."""
        return self.gpu.is_hopper and (self.forced is None or self.forced.family in families)

    def weighs_vector(self, rows: int, groups: int = 0) -> bool:
        return self.allows(VECTOR) and (self.forced is not None or has_few_rows(rows, groups))

    def weighs_light(self, rows: int, depth: int) -> bool:
        """`rows` are those of the thinner side. A single one is the vector kernel's."""
        return self.allows(LIGHT) and (self.forced is not None or (rows > 1 and is_shallow(depth)))

    def weighs_warp(self, members: int, depth: int) -> bool:
        return self.allows(WARP) and (self.forced is not None or suits_warps(members, depth))

    def weighs_scalar(self, members: int, m: int, n: int, depth: int) -> bool:
        is_suited = suits_threads(members, m, n, depth)
        return self.allows(SCALAR) and (self.forced is not None or is_suited)

    @property
    def is_portable(self) -> bool:
        return not self.gpu.is_hopper or (self.forced is not None and self.forced.is_portable)


def problem_of(
    families: tuple[str, ...], a: Buffer, b: Buffer, out: Buffer, **details: Any
) -> Problem:
    def members(x: Buffer) -> int:
        return nominal(x.size("i") * x.size("j"))

    def alignment(x: Buffer) -> int:
        bits = nominal(x.array.shape[-1]) * jax.dtypes.itemsize_bits(x.array.dtype)
        return math.gcd(bits // 8, 128)

    depths = a.size("c"), b.size("c")
    problem = Problem(
        families=families,
        batch=members(out),
        m=nominal(out.size("r")),
        n=nominal(out.size("c")),
        k=min(map(nominal, depths)),
        a_batch=members(a),
        b_batch=members(b),
        result_bytes=out.array.dtype.itemsize,
        alignments=tuple(map(alignment, (a, b, out))),
        element_bits=tuple(jax.dtypes.itemsize_bits(x.array.dtype) for x in (a, b)),
        b_is_k_major=b.layout[-1] == "c",
        result_is_m_major=out.layout[-1] == "r",
        may_split=all(isinstance(depth, int) for depth in depths),
    )
    return dataclasses.replace(problem, **details)


def time_of(problem: Problem, arguments: Mapping[str, Buffer], gpu: Gpu) -> float:
    """Of the whole call."""
    moved = repack.bytes_moved(arguments.values())
    return cost_model.least_time(problem, gpu) + cost_model.repacking_time(gpu, moved)


def rehearse(time: Callable[[], float]) -> float:
    """Calls it apart from the program and its notes, so that a way not taken leaves nothing."""
    times = []
    with note.listen():
        jax.eval_shape(lambda: times.append(time()))
    return times[0]


def schedule(problem: Problem, request: Request) -> dict[str, int | str]:
    """The attributes that name a kernel and its schedule."""
    gpu, forced = request.gpu, request.forced
    able = able_kernels(problem, gpu)
    if forced is not None and forced not in able:
        raise CannotRun(
            f"Kernel {forced.name!r} cannot run this product on an {gpu.name}. Pass `kernel=None`, "
            f"or one of {[kernel.name for kernel in able]}."
        )
    if isinstance(request.pick, Choice):
        choice = request.pick
    else:
        choice = cost_model.choose(problem, gpu, request.pick)
    problems(problem)
    note(
        f"kernel: {choice}, on {problem.batch} x {problem.m} x {problem.n} x {problem.k} "
        f"(batch, M, N, K); predicted {cost_model.predict(problem, gpu, choice):.1f} us"
    )
    return dataclasses.asdict(choice)
