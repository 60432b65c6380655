"""A pure function from an Op and a GPU to a Plan. It alone decides what is fused, by price."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from jaxgemm._cuda import offers
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.einsum.offer import EinsumOffer, einsum_offer
from jaxgemm._cuda.families.memory_bound import Spelling, xla_offer
from jaxgemm._cuda.families.unsorted import unsorted_work
from jaxgemm._cuda.families.xla import why_xla_is_quicker
from jaxgemm._cuda.offers import EINSUM, XLA, Pick
from jaxgemm._cuda.plan.chains import can_chain, independent_runs
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Offer, Work
from jaxgemm._cuda.plan.passes import has_kernel, pass_time
from jaxgemm._cuda.side_by_side import side_by_side
from jaxgemm._program.experts import Experts
from jaxgemm._program.op import Op, Repeated, parts_of
from jaxgemm._program.product import Chain, Product
from jaxgemm._program.series import Series

Picks = Callable[[Product], Pick]
_BY_XLA = "XLA: computes the product, since"
# So much is saved as a layer's second product sets up under the first's end, and by any other link.
_CHAIN_MICROSECONDS, _LINK_MICROSECONDS = 2, 0.6
# Predictions are off by up to this much, and a pass by XLA is priced at the speed of memory. So
# a product leaves all its steps unfused only if that is predicted to win by more.
_UNFUSED_MARGIN = 1.1
# The einsum kernel's price is the least sure, and it must not be slower than JAX's own dot.
_EINSUM_MARGIN = 1.12


class Plan(NamedTuple):
    """How an Op runs: as one custom call, as a program of parts, or else in XLA."""

    op: Op  # It has types in place of its arrays.
    work: tuple[Work, ...]  # The parts have their own.
    parts: tuple["Plan", ...] = ()
    offer: Offer | None = None  # The call runs this one product.
    is_chained: bool = False  # The call runs all the parts.
    has_kernel: bool = False  # The call runs a pass, or a layer of experts with no sort.
    einsum: EinsumOffer | None = None  # The call runs the einsum kernel.
    spelling: Spelling | None = None  # XLA gets the product in this form.

    @property
    def microseconds(self) -> float:
        own, times = sum(time for _, time in self.work), 1
        if isinstance(self.op, Repeated):
            times = self.op.times
        return own + times * sum(part.microseconds for part in self.parts)


def as_named(product: Product) -> Pick:
    return product.kernel


def plan(op: Op, gpu: Gpu, picks: Picks = as_named) -> Plan:
    """The quickest way to run `op`. For any product in it, `picks` may overrule the prices."""
    pick = picks(op) if type(op) is Product else None
    best = min(_ways(op, gpu, pick), key=_price)
    # Ways compete by the model's own choices, so that only the winner's products need tuning.
    return _in_parts(best.op, gpu, picks) if best.parts and picks is not as_named else best


def _price(way: Plan) -> float:
    is_unfused = isinstance(way.op, Product) and len(way.op.steps) == 1 and way.parts[1:]
    return way.microseconds * (_UNFUSED_MARGIN if is_unfused else 1)


def _ways(op: Op, gpu: Gpu, pick: Pick) -> Iterator[Plan]:
    """Each kernel that runs all of `op`, and then each program of smaller Ops that might win."""
    if has_kernel(op, gpu):
        yield Plan(op, (Work("pass: a kernel runs it", pass_time(op, gpu)),), has_kernel=True)
        return
    if type(op) is Experts and (unsorted := unsorted_work(op, gpu)):
        yield Plan(op, (unsorted,), has_kernel=True)
    if type(op) is Product and fits_one_kernel(op):
        gemm = Gemm.of(op)
        if pick == EINSUM and (einsum := einsum_offer(gemm, gpu)):
            yield Plan(op, einsum.work, einsum=einsum)
            return
        found = [] if pick == XLA else list(offers.offers(gemm, gpu, pick))
        # A complex product is XLA's own too, but XLA has no grouped one.
        yields = op.yields or (gemm.is_complex and not gemm.is_grouped)
        if yields and found and not pick and not gemm.formats:
            best = min(found, key=lambda offer: offer.microseconds)
            if (reason := why_xla_is_quicker(best, gpu)) and not op.steps:
                whole = op.replace(symmetry=None)  # JAX's own Gram matrix was not mirrored either.
                yield Plan(whole, (Work(f"{_BY_XLA} {reason}", best.microseconds),))
                return
            found = [] if reason else found
        yield from (Plan(op, offer.work, offer=offer) for offer in found)
        if found and not pick:
            yield from _rivals(op, gemm, gpu, min(offer.microseconds for offer in found))
        if pick not in (None, XLA) and not found:
            raise offers.refusal(gemm, gpu, pick)
        if found and (pick or not op.steps):
            return
        if not op.steps and not parts_of(op):
            reason = "no kernel gains on this complex product" if gemm.is_complex else None
            reason = offers.why_no_kernel(gemm, gpu) or reason or f"an {gpu.name} has {gpu.support}"
            reason = "it was measured to be quicker" if pick else reason
            xla = xla_offer(gemm, gpu) if pick else None
            yield Plan(op, (Work(f"{_BY_XLA} {reason}"),), spelling=xla.spelling if xla else None)
            return
    op = op.on_gpu(lambda product: bool(plan(product, gpu).offer))
    yield from (_in_parts(variant, gpu, as_named) for variant in op.variants)


def _rivals(op: Product, gemm: Gemm, gpu: Gpu, to_beat: float) -> Iterator[Plan]:
    """The ways that compete with the GEMM kernels where memory sets the pace."""
    if xla := xla_offer(gemm, gpu):
        work = Work(f"{_BY_XLA} {xla.spelling.value}", xla.microseconds)
        yield Plan(op, (work,), spelling=xla.spelling)
        margin = _EINSUM_MARGIN if xla.spelling is Spelling.DOT else 1
        to_beat = min(to_beat, xla.microseconds / margin)
    if einsum := einsum_offer(gemm, gpu, to_beat):
        yield Plan(op, einsum.work, einsum=einsum)


def fits_one_kernel(product: Product) -> bool:
    """Any two inputs or weights must be alike, but for their biases."""
    alike = {*product.inputs}, {(w.values, w.labels) for w in product.weights}
    terms = [x for w in product.weights for x in w.epilogue.terms.values()]
    if product.weights[1:]:
        takes_terms = product.group_sizes is not None or all(x.size == x.shape[-1] for x in terms)
    else:  # Only a gate's kernel takes a bias for each group.
        takes_terms = all(x.ndim == len(product.shape) for x in terms)
    return _has_work(product) and max(map(len, alike)) == 1 and takes_terms


def _has_work(op: Op) -> bool:
    return all(0 not in leaf.shape for leaf in jax.tree.leaves(op))


def _in_parts(op: Op, gpu: Gpu, picks: Picks) -> Plan:
    parts = tuple(plan(part, gpu, picks) for part in parts_of(op))
    if isinstance(op, Chain | Series) and can_chain(op.series, [part.offer for part in parts]):
        return _chained(op, list(parts), gpu, picks)
    if isinstance(op, Product) and op.steps:
        text = f"unfused: the step '{op.steps[-1]}' runs after the product"
        # With only one part, the step has become a term of its Epilogue.
        return Plan(op, (Work(text),) if parts[1:] else (), parts)
    uses_xla = not parts or (isinstance(op, Product) and (op.epilogue.terms or op.symmetry))
    work = Work("pass: XLA runs it", pass_time(op, gpu))
    return Plan(op, (work,) if uses_xla and _has_work(op) else (), parts)


def _chained(op: Chain | Series, parts: list[Plan], gpu: Gpu, picks: Picks) -> Plan:
    text = f"chained: one call runs {f'all {len(parts)}' if parts[2:] else 'both'}"
    work = [Work(text, -_CHAIN_MICROSECONDS - _LINK_MICROSECONDS * (len(parts) - 2))]
    for run in independent_runs(op.series):
        own = [parts[index] for index in run]
        if any(isinstance(x.op, Product) and picks(x.op) for x in own):
            continue
        found, saved = side_by_side([x.offer for x in own if x.offer], gpu)
        for index, offer in zip(run, found, strict=True):
            parts[index] = parts[index]._replace(work=offer.work, offer=offer)
        work += [Work(f"side by side: {len(run)} products run at once", -saved)] if saved else []
    return Plan(op, tuple(work), tuple(parts), is_chained=True)
