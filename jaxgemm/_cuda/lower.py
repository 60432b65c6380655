"""The primitives' one way onto a GPU: plan an Op from its types, and emit the plan."""

import contextvars
import functools
import os
import warnings
from typing import cast

from jaxgemm._arrays.node import types_of
from jaxgemm._cuda import device, planner
from jaxgemm._cuda.emit.plan import emit
from jaxgemm._cuda.offers import Pick
from jaxgemm._cuda.plan.table import kernels
from jaxgemm._cuda.tuning import search, timing
from jaxgemm._program.op import AnOp, Op, Result, Run, parts_of
from jaxgemm._program.product import Product

# While this holds a list, the plan of each Op that is lowered joins it, and nothing is tuned.
lowered = contextvars.ContextVar[list[planner.Plan] | None]("lowered", default=None)


def on_gpu() -> Run:
    """The `Run` of the GPU that functions are being lowered for."""
    return functools.partial(run, gpu=device.lowering_target())


def run(op: Op[Result], gpu: device.Gpu) -> Result:
    plan = planner.plan(types_of(op), gpu, functools.partial(_pick, gpu))
    if (listener := lowered.get()) is not None:
        listener.append(plan)
    return emit(plan, op, gpu)


def as_planned(op: AnOp) -> AnOp:
    """The Op's types, in the form that the GPU that functions are being lowered for runs."""
    return cast(AnOp, planner.plan(types_of(op), device.lowering_target()).op)


def is_one_call(op: Op) -> bool:
    """Whether the GPU that functions are being lowered for runs all its parts as a chain."""
    gpu, types = device.lowering_target(), types_of(op)
    products = (part for part in parts_of(types) if type(part) is Product)
    return _is_chained(types, gpu, tuple((x, _pick(gpu, x)) for x in products))


@functools.lru_cache(maxsize=256)
def _is_chained(op: Op, gpu: device.Gpu, picks: tuple[tuple[Product, Pick], ...]) -> bool:
    """Each of a model's layers asks the same. Tuning may change the answer, by way of `picks`."""
    return planner.plan(op, gpu, lambda x: dict(picks).get(x, x.kernel)).is_chained


def check_kernel(product: Product) -> None:
    """Raises at trace time, and on every device alike, if its kernel cannot run the product."""
    if product.kernel not in kernels():
        raise ValueError(f"Unknown kernel {product.kernel!r}. `jaxgemm.kernels()` lists them.")
    planner.plan(types_of(product), device.H100)


def _pick(gpu: device.Gpu, product: Product) -> Pick:
    winner = search.known_winner(product, gpu)
    tunes = os.environ.get("JAXGEMM_AUTOTUNE", "0") not in ("", "0") and lowered.get() is None
    if tunes and winner is None and search.is_tunable(product) and search.can_measure(gpu):
        try:
            winner = search.tune(product, gpu).winner
        except timing.ProfilerBusy as error:
            warnings.warn(f"{error} Until then, the cost model chooses.", stacklevel=1)
    return winner.pick if winner else product.kernel
