"""Draws products in float64: large ones, batches, and thin ones, in every layout."""

import math
import random

from benchmarks.cases import Case

# With M as "m", N as "n" and K as "z", a case's sizes are in the usual order.
_LAYOUTS = "bmz,bzn->bmn", "bmz,bnz->bmn", "bzm,bzn->bmn", "bzm,bnz->bmn"
_MULTIPLES = 1, 8, 64, 256
_SHORTEST_SIDE, _LONGEST_SIDE = 200, 6000
_THIN_SIDES = 1, 4, 16, 48
_LEAST_WORK, _MOST_WORK = 1e9, 6e10  # These count multiply-adds.
_MOST_ELEMENTS = 4e7


def draw(seed: int = 0, count: int = 60) -> list[Case]:
    """A third are batches. A fifth have one thin side, and a quarter have sides of any length."""
    rng = random.Random(seed)

    def case(is_batch: bool, is_thin: bool, multiple: int) -> Case:
        lengths = (_SHORTEST_SIDE * (_LONGEST_SIDE / _SHORTEST_SIDE) ** rng.random() for _ in "mnk")
        sides = [multiple * math.ceil(length / multiple) for length in lengths]
        batch = rng.randint(2, 200) if is_batch else 1
        work = batch * math.prod(sides)
        if is_thin:
            sides[rng.randrange(3)] = rng.choice(_THIN_SIDES)
        m, n, k = sides
        if _LEAST_WORK <= work <= _MOST_WORK and batch * (m * n + m * k + n * k) <= _MOST_ELEMENTS:
            return Case("float64", (batch, m, n, k), subscripts=rng.choice(_LAYOUTS))
        return case(is_batch, is_thin, multiple)

    return [case(i % 3 == 2, i % 5 == 4, _MULTIPLES[i % 4]) for i in range(count)]
