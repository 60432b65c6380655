"""Shares the SMs among the products of a chain that run at the same time, as Q, K and V do."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxgemm._cuda import offers
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families import family_of
from jaxgemm._cuda.families.persistent import Persistent
from jaxgemm._cuda.plan.family import ranked
from jaxgemm._cuda.plan.launch import Offer
from jaxgemm._cuda.plan.problem import Choice

# A product that waits only for free SMs saves about so many microseconds of its start.
_SAVED_START = 2.5
_STAGGER = 1.2  # Each kernel starts so many microseconds after the one before it.
_USABLE = 0.9  # Clusters of more than two blocks can fill only so much, as each lies in one GPC.


class _Option(NamedTuple):
    end: float  # It counts microseconds from the first product's start.
    blocks: int
    choice: Choice


def side_by_side(alone: Sequence[Offer], gpu: Gpu) -> tuple[Sequence[Offer], float]:
    """Their offers, and the microseconds that are saved.

    Alone, each would split its K to fill the GPU. With fewer blocks they may all fit at once.
    """
    if not all(isinstance(family_of(x.choice.kernel), Persistent) for x in alone):
        return alone, 0
    ways = [(alone, _SAVED_START * (len(alone) - 1))]
    if ends := _all_at_once([_options(x, i * _STAGGER, gpu) for i, x in enumerate(alone)], gpu):
        pairs = zip(alone, ends, strict=True)
        shared = [offers.offer(x.gemm, gpu, x.launch, own.choice) for x, own in pairs]
        ways.append((shared, _total(shared) - max(x.end for x in ends)))
    return min(ways, key=lambda way: _total(way[0]) - way[1])


def _options(offer: Offer, start: float, gpu: Gpu) -> list[_Option]:
    """The first ends soonest."""
    problem = offer.launch.problem
    choices = ranked(family_of(offer.choice.kernel), problem, gpu)
    return [_Option(start + time, x.blocks(problem), x) for time, x in choices]


def _all_at_once(options: Sequence[list[_Option]], gpu: Gpu) -> list[_Option]:
    """One for each product, such that all fit and the last ends soonest. It is empty if none do."""
    soonest = max(own[0].end for own in options)
    for limit in sorted({x.end for own in options for x in own if x.end >= soonest}):
        found = [min((x for x in own if x.end <= limit), key=lambda x: x.blocks) for own in options]
        if _fit(found, gpu):
            for i, own in enumerate(options):  # Any SMs that are left over make them quicker.
                found[i] = next(x for x in own if _fit([*found[:i], x, *found[i + 1 :]], gpu))
            return found
    return []


def _fit(found: Sequence[_Option], gpu: Gpu) -> bool:
    largest = max(x.choice.cluster_m * x.choice.cluster_n * x.choice.splits for x in found)
    return sum(x.blocks for x in found) <= gpu.sm_count * (1 if largest <= 2 else _USABLE)


def _total(found: Sequence[Offer]) -> float:
    return sum(x.microseconds for x in found)
