"""Seeing and choosing the kernels of a function's products."""

import dataclasses
from collections.abc import Callable

import jax

from jaxgemm._api import notes
from jaxgemm._cuda import device, lower, planner
from jaxgemm._cuda.offers import XLA, Pick
from jaxgemm._cuda.planner import Plan
from jaxgemm._cuda.tuning import cache, search
from jaxgemm._program.product import Product


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `explain` and `autotune` return. Print it.

    Attributes:
        heading: The line that names the GPU.
        products: For each distinct product, pass and layer, its description and its lines.
    """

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


def explain(fn: Callable[..., object], *args: object) -> Report:
    """Prints how each jaxgemm product in `fn(*args)` runs on a GPU.

    It gives the shapes, the kernel, why it was chosen, any pass, copy or hand-over to XLA, and the
    predicted time of each and of all. For an accelerated function it first says which products
    were converted, and why others were not. With no GPU, it answers for an H100.

    Args:
        fn: A function that `jax.jit` can trace. It does not run.
        *args: Its arguments, where a `jax.ShapeDtypeStruct` may stand for an array.

    Returns:
        The report that it printed.

    Examples:
        >>> x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
        >>> report = jaxgemm.explain(jaxgemm.matmul, x, x)
        On ...:
        1. ab,bc->ac: bfloat16[4096,4096] x bfloat16[4096,4096] -> bfloat16
           kernel: ...
           total: predicted ... us
           why: the cost model's quickest
    """
    gpu = device.local_gpu()
    heading = f"On this {gpu.name}:" if gpu else f"On an {device.H100.name} (there is no GPU here):"
    with notes.collected() as said:
        plans = _plans_of(fn, args)
    entries = {_title(plan): _lines(plan, gpu or device.H100) for plan in plans}
    report = Report(heading, entries, tuple(said.texts))
    print(report)
    return report


def autotune(fn: Callable[..., object], *args: object) -> Report:
    """Times the kernels, and XLA, on each jaxgemm product in `fn(*args)`, and keeps the winners.

    They are used from then on, and saved for later processes. Products that have a winner already
    are not timed again. It clears JAX's caches, so that functions jitted before use the winners
    too. With no GPU it does none of this, and the report says so.

    Args:
        fn: A function that `jax.jit` can trace. It does not run. To tune a gradient, pass the
            gradient's function.
        *args: Its arguments, where a `jax.ShapeDtypeStruct` may stand for an array.

    Returns:
        A report with each product's winner and its time. Print it.

    Raises:
        ProfilerBusy: If JAX's profiler, through which it times, is in use.

    Examples:
        >>> x, w = jnp.ones((24, 136), jnp.bfloat16), jnp.ones((136, 72), jnp.bfloat16)
        >>> jaxgemm.autotune(jaxgemm.matmul, x, w)
        <report on 1 products: print it>
    """
    from tqdm import tqdm

    plans, gpu = _plans_of(fn, args), device.local_gpu()
    if gpu is None or not search.can_measure(gpu):
        untuned = {_title(plan): ["not tuned"] for plan in plans}
        return Report("There is no GPU with jaxgemm kernels here, so nothing was timed:", untuned)
    products: dict[str, list[str]] = {}

    def pick(product: Product) -> Pick:
        winner, line = _tuned(product, gpu)
        products.setdefault(_title(Plan(product, ())), [line])
        return winner

    # The planner asks about each product that it uses, inside a layer too.
    for plan in tqdm(plans, desc="jaxgemm: tuning", unit="product", leave=False):
        planner.plan(plan.op, gpu, pick)
    # Functions that were compiled before must be lowered again to meet the winners.
    jax.clear_caches()
    return Report(f"Tuned on this {gpu.name}; the results are in {cache.path()}:", products)


def _title(plan: Plan) -> str:
    kernel = getattr(plan.op, "kernel", None)
    return f"{plan.op}, kernel={kernel!r}" if kernel else str(plan.op)


def _lines(plan: Plan, gpu: device.Gpu) -> list[str]:
    lines = [
        f"{text}; predicted {'to save ' * (time < 0)}{abs(time):.1f} us" if time else text
        for text, time in plan.work
    ]
    for part in plan.parts:
        lines += [_title(part), *(f"   {line}" for line in _lines(part, gpu))]
    if is_ours := plan.offer or plan.einsum or plan.parts:
        lines.append(f"total: predicted {plan.microseconds:.1f} us")
    if type(op := plan.op) is Product:
        if winner := search.known_winner(op, gpu):
            lines.append(f"why: tuned: measured at {winner.microseconds:.1f} us, the quickest")
        elif is_ours:
            why = "named by `kernel=`" if op.kernel else "the cost model's quickest"
            lines.append(f"why: {why}")
    return lines


def _tuned(product: Product, gpu: device.Gpu) -> tuple[Pick, str]:
    if not search.is_tunable(product):
        reason = "`kernel=` names its kernel" if product.kernel else "it is empty, or has no kernel"
        return product.kernel, f"not tuned: {reason}"
    if winner := search.known_winner(product, gpu):
        source = "from the cache"
    else:
        winner, default, times = search.tune(product, gpu)
        source = f"the quickest of {len(times)}; the default took {default:.1f} us"
    apart = "unfused" if product.steps else "XLA's own product"
    name = apart if winner.pick == XLA else winner.pick
    return winner.pick, f"{name}: {winner.microseconds:.1f} us ({source})"


def _plans_of(fn: Callable[..., object], args: tuple[object, ...]) -> list[Plan]:
    leaves, tree = jax.tree.flatten(args)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

    # A new function, which JAX has no lowering of yet. What is not an array stays as it is.
    def on_arrays(arrays: dict[int, jax.Array]) -> list[jax.Array]:
        out = fn(*jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]))
        return [leaf for leaf in jax.tree.leaves(out) if isinstance(leaf, jax.Array)]

    traced = jax.jit(on_arrays).trace(arrays)
    found: list[Plan] = []
    token = lower.lowered.set(found)
    try:
        traced.lower(lowering_platforms=("cuda",))
    finally:
        lower.lowered.reset(token)
    return found
