"""What the cost model adds for one plain 16-bit product, as most of a model's layers are.

Dozens of schedules come within a few percent of each other there. Constants that must also fit
batches, groups, steps and other formats cannot rank them, so such products have their own.
"""

from collections.abc import Iterator, Mapping

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.persistent import Tile
from jaxgemm._cuda.plan.costs import Costs
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._spec.formats import ceil_div

PREFIX = "single."
_GPC_ORDER_SMS, _PAIRS_IN_A_GPC = 132, 8
_KEPT_IN_L2 = 12 * 2**20  # An operand of up to this many bytes stays there from wave to wave.


class Refined(Mapping[str, float]):
    """The constants, each replaced by the one with `PREFIX` before its name if there is one."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs

    def __getitem__(self, name: str) -> float:
        return self._costs[PREFIX + name if PREFIX + name in self._costs else name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name.removeprefix(PREFIX) for name in self._costs))

    def __len__(self) -> int:
        return len(list(iter(self)))


def goes_by_gpc(gpu: Gpu, choice: Choice) -> bool:
    """Whether a GPC gets neighbouring tiles: see csrc/sm90/schedule/gpc_order.h."""
    is_pair = choice.cluster_m * choice.cluster_n * choice.splits == 2
    is_across_pair = (choice.cluster_m if choice.band > 1 else choice.cluster_n) == 1
    return (
        is_pair and is_across_pair and (gpu.sm_count, choice.blocks_per_sm) == (_GPC_ORDER_SMS, 1)
    )


def may_go_by_rows(problem: Problem, gpu: Gpu, choice: Choice) -> bool:
    """A band of one row lets a GPC share A. It is worth trying if B is still read only once."""
    reads_b_once = (
        2 * problem.n * problem.k <= _KEPT_IN_L2 or choice.blocks(problem) <= gpu.sm_count
    )
    return reads_b_once and goes_by_gpc(gpu, choice)


def readers(problem: Problem, tile: Tile, choice: Choice, costs: Costs) -> tuple[float, float]:
    """How many blocks one read from L2 serves, for A and for B, if the tiles go by GPC."""
    down, across = ceil_div(problem.m, tile.m), ceil_div(problem.n, tile.n)
    if choice.band > 1:
        return choice.cluster_n, min(down, _PAIRS_IN_A_GPC) ** costs["gpc_shares_b"]
    return min(across, _PAIRS_IN_A_GPC) ** costs["gpc_shares_a"], choice.cluster_m


def corrected(
    time: float, problem: Problem, gpu: Gpu, tile: Tile, choice: Choice, costs: Costs
) -> float:
    """Applies what is measured of each tile and each cluster, and what the waves leave out."""
    cluster = f"cluster_{choice.cluster_m}x{choice.cluster_n}"
    time = time * costs.get(choice.kernel, 1) * costs[f"{cluster}.factor"]
    time = time * costs["by_rows"] ** (choice.band == 1) + costs[f"{cluster}.latency"]
    time = time * costs["idle_sms"] ** max(1 - choice.blocks(problem) / gpu.sm_count, 0)
    # Two tiles then read each of B's cache lines, and the first one's read evicts it early.
    splits_lines = tile.n % 64 != 0 and not problem.b_is_k_major
    return time * costs["split_lines"] ** (splits_lines and problem.m <= tile.m * choice.cluster_m)
