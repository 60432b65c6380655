"""Random einsums, and ways to send one to the einsum kernel or to a chosen fold."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

from jaxgemm._cuda import device, planner
from jaxgemm._cuda.einsum import offer, search
from tests.families import host_operand
from tests.reference import BF16, EXACT, F16, F32, TF32, to_float64

KINDS = [
    (BF16, None, EXACT),
    (F32, None, TF32),
    (F16, None, EXACT),
    (F32, "highest", 1e-5),
    (np.float64, None, 1e-13),
]


class Case(NamedTuple):
    subscripts: str
    sizes: dict[str, int]
    dtype: Any = BF16
    precision: str | None = None
    bound: float = EXACT

    @property
    def shapes(self):
        terms = self.subscripts.replace("->", ",").split(",")
        return [tuple(self.sizes[letter] for letter in term) for term in terms]

    @property
    def types(self):
        return [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes[:2]]

    def operands(self, rng):
        return [host_operand(rng, shape, self.dtype) for shape in self.shapes[:2]]

    def expected(self, a, b):
        return np.einsum(self.subscripts, to_float64(a), to_float64(b), optimize=True)


def drawn(seed, sides=(1, 2, 3, 5, 8, 12, 16, 17, 24, 40, 64, 100), most=2e6):
    """Up to six letters, each in two or three of the arrays, which have them in any order."""
    rng = np.random.default_rng(seed)
    while True:
        letters = list("abcdef"[: rng.integers(2, 7)])
        absent = dict(zip(letters, rng.integers(4, size=len(letters)), strict=True))
        terms = ["".join(x for x in rng.permutation(letters) if absent[x] != i) for i in range(3)]
        sizes = {letter: int(rng.choice(sides)) for letter in letters}
        case = Case("{},{}->{}".format(*terms), sizes, *KINDS[seed % len(KINDS)])
        if most / 50 < math.prod(sizes.values()) < most and math.prod(case.shapes[2]) >= 100:
            return case


def force_tiling(monkeypatch, choose):
    """Every product runs the tiling that `choose` takes from a list. Returns those that ran."""
    if not (device.local_gpu() or device.H100).is_hopper:
        pytest.skip("forces a kernel of Hopper's")
    chosen = []

    def quickest(einsum, gpu):
        chosen.append(choose(list(search.tilings(einsum, gpu))))
        return chosen[-1]

    def forced(gemm, gpu, to_beat=None):
        return offer.einsum_offer(gemm, gpu)._replace(work=(planner.Work("forced", -1e6),))

    monkeypatch.setattr(offer, "_quickest", quickest)
    monkeypatch.setattr(planner, "einsum_offer", forced)
    jax.clear_caches()
    return chosen
