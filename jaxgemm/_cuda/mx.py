"""MX x MX on FP8 tensor cores, with its guard: see csrc/mx/route.h."""

import functools
import os
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._cuda import library
from jaxgemm._cuda.call import Buffer
from jaxgemm._cuda.launch import Request, problem_of, problems, schedule
from jaxgemm._cuda.notes import note
from jaxgemm._cuda.operands import Operands, lay_out
from jaxgemm._cuda.repack import call_repacking
from jaxgemm._cuda.sides import Padding
from jaxgemm._formats import BF16, E2M1, E4M3, F32, ceil_div


def guarded_gemm(operands: Operands, request: Request) -> jax.Array:
    # Members of a batch must not share N, or one could send another's rows to the exact route.
    plan = operands.plan("ab", column=operands.b.labels[-2])
    laid = lay_out(operands, plan, request, (Padding.TIGHT, Padding.TIGHT))
    results = {"out": laid.out}
    for name in "ab":
        values = laid.arguments[name]
        shifted = E4M3 if values.array.dtype == E2M1 else values.array.dtype
        results |= {
            f"{name}_shifted": values.like(shifted),
            f"{name}_factors": values.like(F32, cols=1),
            f"{name}_bounds": values.like(F32, cols=2),
            f"{name}_decoded": values.like(BF16),
        }
    members, rows = laid.out.size("i") * laid.out.size("j"), laid.out.size("r")
    results["redone"] = Buffer(jax.ShapeDtypeStruct((members, ceil_div(rows, 32)), jnp.uint32))
    results["any_redone"] = Buffer(jax.ShapeDtypeStruct((1,), jnp.uint32))

    note("route: both operands shift to FP8 with one scale a row; a guard redoes doubtful rows")
    problem = functools.partial(
        problem_of, a=laid.arguments["a"], b=laid.arguments["b"], out=laid.out
    )
    attributes = laid.attributes | schedule(problem(("fp8",)), request)
    with note.listen(), problems.listen():
        exact = schedule(problem(("half",), allows_portable=False), request._replace(pick=None))
    attributes |= {f"exact_{name}": value for name, value in exact.items()}
    arrays = call_repacking(library.MX_GEMM, laid.arguments, results, attributes)
    if _logs_routes():
        redone = lax.population_count(arrays["redone"]).sum()
        shape = operands.axes.out_shape(operands.a.values.shape, operands.b.values.shape)
        jax.debug.callback(functools.partial(_log, shape, members * rows), redone)
    return laid.result(arrays["out"], request)


def log_exact_route(shape: Sequence[int]) -> None:
    if _logs_routes():
        jax.debug.callback(functools.partial(_print, shape, "all rows exact, by choice"))


def _logs_routes() -> bool:
    return os.environ.get("JAXGEMM_LOG_ROUTES", "0") not in ("", "0")


def _log(shape: Sequence[int], rows: int, redone: int) -> None:
    _print(shape, f"{rows - redone} rows fast, {redone} rows exact")


def _print(shape: Sequence[int], text: str) -> None:
    print(f"jaxgemm: MX product {list(shape)}: {text}", file=sys.stderr)
