"""Grouped products that pick one operand's rows: see csrc/sm90/load/gather.cuh."""

from collections.abc import Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families import dense, layer_steps
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import Kernel


class HalfGathering(dense.Half):
    name, priced_as, gathers = "half_gathering", dense.Half.name, 0

    def schedules(self, problem: Problem, gpu: Gpu, kernel: Kernel) -> Iterator[Choice]:
        """Only TMA can share a load."""
        every = super().schedules(problem, gpu, kernel)
        return (x for x in every if (x.cluster_m if self.gathers else x.cluster_n) == 1)


class HalfBGathering(HalfGathering):
    name, gathers = "half_b_gathering", 1


class HalfGatheringGated(HalfGathering, layer_steps.HalfGated):
    name = "half_gathering_gated"


class HalfGatheringSloping(HalfGathering, layer_steps.HalfScoredSloping):
    name = "half_gathering_sloping"
