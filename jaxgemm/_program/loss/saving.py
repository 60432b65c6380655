"""How much of the softmax a forward pass saves, if temporary memory is at most 2 bytes a logit.

The exponentials in bf16 take all of those. So whatever else needs memory beside them must lie in a
gradient that is not written yet, or some tokens' logits are computed again in its place.
"""

import itertools
from typing import NamedTuple

from jaxgemm._program.loss.pieces import LEAST_GPU_BUDGET

PARTS = 16  # An axis of the tokens is cut at multiples of this fraction of it.
# Saving fewer parts would spare little, and add up the weight's gradient in too many steps.
_FEWEST_PARTS = 6
# These are bytes for a logit. FP8 has its scales, and the partial sums are a few for each tile.
_BF16, _FP8, _PARTIAL_SUMS = 2, 1.04, 1 / 32
_WORKING = 0.07  # This is for those sums, and for arrays with a few numbers for each token.


class Saving(NamedTuple):
    """The softmax is saved in portions, each an array. The tokens after the last one are not."""

    ends: tuple[int, ...] = ()  # Each portion ends after so many of the axis's parts.
    axis: int = -1  # This counts from the last of the tokens' axes, since `vmap` adds first ones.

    @property
    def cuts(self) -> bool:
        return self.ends not in ((), (PARTS,))

    def shapes(self, tokens: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Those of the portions' tokens. They hold as many of the flattened tokens, in order."""
        axis, ends = len(tokens) + self.axis, (tokens[self.axis] * x // PARTS for x in self.ends)
        pairs = itertools.pairwise((0, *ends))
        return [(*tokens[:axis], end - start, *tokens[axis + 1 :]) for start, end in pairs]


class Footprint(NamedTuple):
    tokens: int
    features: int
    vocabulary: int
    is_fp8: bool
    copies: int  # The weight's copies and other forms take these bytes for each element.
    has_wide_dx: bool  # Whether x's gradient is in float32 before it is finished.
    dw_itemsize: int  # This is 0 for a frozen weight.

    def ends(self) -> tuple[int, ...]:
        """Those of the quickest portions that keep to the bound."""
        if self._hides_the_rest():
            return (PARTS,)
        counts = (1, 2, 3, 4) if self.is_fp8 else (1,)
        whole = (tuple(PARTS * (i + 1) // count for i in range(count)) for count in counts)
        partial = ((end,) for end in reversed(range(_FEWEST_PARTS, PARTS)))
        return next(filter(self._fits, itertools.chain(whole, partial)), ())

    def _hides_the_rest(self) -> bool:
        """XLA keeps one array at a time in a gradient, and lets the largest ones pick first."""
        tokens, features, vocabulary = self[:3]
        if self.is_fp8:  # The exponentials lie there until their transpose is made.
            return self.copies == 2 and features <= tokens <= self.dw_itemsize * features
        room = features * max(2 * tokens, self.dw_itemsize * vocabulary)
        return not (self.copies or self.has_wide_dx) and _PARTIAL_SUMS * tokens * vocabulary <= room

    def _fits(self, ends: tuple[int, ...]) -> bool:
        tokens, features, vocabulary = self[:3]
        longest = max(b - a for a, b in itertools.pairwise((0, *ends))) / PARTS
        saved = ends[-1] / PARTS * (_FP8 if self.is_fp8 else _BF16)
        transposed = longest * _FP8 * (self.is_fp8 and self.dw_itemsize > 0)
        # A portion has a copy of its x, a scaled or quantized one, and its gradient.
        of_x = longest * (6 + 4 * self.has_wide_dx) * tokens * features
        # FP8 has a form of the weight for the logits, which only a second computation needs again.
        of_w = (self.copies - (self.is_fp8 and ends[-1] == PARTS)) * features * vocabulary
        logits = tokens * vocabulary
        needed = (saved + transposed + _WORKING) * logits + of_x + of_w
        return needed <= max(_BF16 * logits, LEAST_GPU_BUDGET)
