"""Chooses one matrix's scales and values, to keep its products with the inputs that it has seen.

With `H = x.T @ x`, a row of the matrix whose error is `e` adds `e @ H @ e` to the products' squared
error. First each block's scale is searched for on the diagonal of H. Then the columns are rounded
one by one, the largest inputs first, and each makes up for the errors of those before it. That is
GPTQ (Frantar et al., 2022), in the form that needs no inverse (LDLQ; Chee et al., 2023). The scales
are fixed by then, so the order of the columns need not be stored.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._arrays.blocks import Blocks, repeated
from jaxgemm._arrays.resize import resized
from jaxgemm._portable.dequantize import dequantize, scales_as_float32
from jaxgemm._portable.float_bits import INFINITY, from_bits, to_bits
from jaxgemm._spec.formats import BF16, E2M1, E4M3, F32, Rule, ceil_div
from jaxgemm._transform.calibration.recording import Moments

_DAMPING = 0.01  # Of the mean diagonal. It keeps a dead input's weights, and H invertible.
_DEAD = 1e-12  # Of the largest diagonal entry.
# Rounding can leave a singular H indefinite in spite of the damping. Its diagonal alone never is.
_RETREATS = np.array([1, 0.99, 0.9, 0], np.float32)
# A few huge tokens can rule H. To make up for an outlier's error on those, a row would move all its
# other weights far, which harms every other token. So a row's own error may grow only this much.
# That is a sum of magnitudes, since the outlier would rule a sum of squares.
_MOST_GROWTH = 4
_PANEL = 64  # Columns. Errors pass from panel to panel in a matrix product.
_INTEGER_CLIPPINGS = np.linspace(1, 0.55, 16, dtype=np.float32)
# These are steps through a scale's own codes, of which E4M3 has eight to an octave.
_NEIGHBOURS = {
    Rule.MX: np.array([0, -1, 1, -2], np.int32),
    Rule.NVFP4: np.array([0, *range(-3, 0), *range(1, 8)], np.int32),
}


class Hessian(NamedTuple):
    """An estimate of H, as a triangular factor: `H[order][:, order]` is `upper @ upper.T`."""

    diagonal: jax.Array
    order: jax.Array
    upper: jax.Array
    has_inputs: jax.Array


def hessian_of(moments: Moments) -> Hessian:
    """Few rows show correlations by chance, and to exploit those would harm all other inputs.

    So they shrink by the part that chance explains, as in Ledoit and Wolf's estimator.
    """
    rows, largest = jnp.maximum(moments.rows, 1), jnp.diagonal(moments.sums).max()
    sums = moments.sums / jnp.where(largest > 0, largest, 1)
    diagonal = jnp.diagonal(sums)
    order = jnp.argsort(diagonal, descending=True)
    ordered, is_diagonal = diagonal[order], jnp.eye(len(sums), dtype=bool)
    others = jnp.where(is_diagonal, 0, sums[order][:, order])

    is_live = ordered > _DEAD
    inverse = jnp.where(is_live, lax.rsqrt(ordered), 0)
    correlation = jnp.sum((others * inverse * inverse[:, None]) ** 2)
    by_chance = is_live.sum(dtype=F32) ** 2 / rows
    trust = jnp.maximum(1 - by_chance / jnp.maximum(correlation, 1), 0)
    # The diagonal is uncertain too, with a relative variance of 2 / rows if the inputs are normal.
    damping = (_DAMPING + 2 / rows) * jnp.maximum(diagonal.mean(), _DEAD)

    def factor(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        attempt, _ = state
        matrix = jnp.where(
            is_diagonal, ordered + damping, trust * others * jnp.take(_RETREATS, attempt)
        )
        lower = lax.linalg.cholesky(jnp.flip(matrix), symmetrize_input=False)
        return attempt + 1, jnp.flip(lower)

    def goes_on(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        attempt, upper = state
        return (attempt < len(_RETREATS)) & ~(jnp.diagonal(upper) > 0).all()

    _, upper = lax.while_loop(goes_on, factor, (jnp.int32(0), jnp.zeros_like(others)))
    return Hessian(diagonal + damping, order, upper, largest > 0)


def fitted(weight: jax.Array, rounded: Blocks, hessian: Hessian) -> Blocks:
    """`rounded`, with each row replaced where that lowers its error. `weight` is `[out, in]`."""
    plain, dense, format = rounded.plain(), weight.astype(F32), rounded.format
    scales = _searched_scales(dense, plain, hessian.diagonal)
    grid = _Grid.of(plain.replace(scales=scales))
    grid = _Grid._make(repeated(x, format, dense.shape) for x in grid)
    levels, error = _rounded_in_turn(dense, grid, format.element, hessian)

    # A row with NaN or Inf, or one that would decode to Inf, also stays as it was.
    missed, decoded = dense - dequantize(plain, F32), levels * grid.scales
    before = jnp.sum((missed[:, hessian.order] @ hessian.upper) ** 2, 1)
    largest = min(float(jnp.finfo(x).max) for x in (weight.dtype, BF16))
    is_finite = jnp.abs(decoded).max(1) <= largest
    is_near = jnp.abs(dense - decoded).sum(1) <= _MOST_GROWTH * jnp.abs(missed).sum(1)
    is_better = ((error < before) & is_finite & is_near & hessian.has_inputs)[:, None]
    codes = jnp.where(is_better, levels + grid.zero_points, plain.values.astype(F32))
    values = (codes.astype(jnp.int8) if format.is_integer else codes).astype(format.element)
    if format.block_rows == 1:  # Square blocks keep their scales, which suit either kind of row.
        scales = jnp.where(is_better, scales, plain.scales)
    return plain.replace(values=values, scales=scales).with_layout(rounded.layout)


class _Grid(NamedTuple):
    """An element can be its scale times a level, which is a code less the zero point."""

    scales: jax.Array
    zero_points: jax.Array

    @classmethod
    def of(cls, blocks: Blocks) -> "_Grid":
        """With one entry for each block."""
        scales, zeros = scales_as_float32(blocks.scales), blocks.zero_points
        scales = scales if blocks.tensor_scale is None else scales * blocks.tensor_scale
        return cls(scales, jnp.zeros_like(scales) if zeros is None else zeros.astype(F32))

    def nearest_level(self, x: jax.Array, element: np.dtype) -> jax.Array:
        x = jnp.where(self.scales > 0, x / self.scales, 0)
        if jnp.issubdtype(element, jnp.integer):
            least, most = jnp.iinfo(element).min, jnp.iinfo(element).max
            return jnp.clip(jnp.round(x), least - self.zero_points, most - self.zero_points)
        # This is arithmetic, because XLA may drop a conversion to a narrow type and back.
        floats = jnp.finfo(element)
        x = jnp.clip(x, -float(floats.max), float(floats.max))
        power = jnp.maximum(from_bits(to_bits(x) & INFINITY), float(floats.smallest_normal))
        spacing = power * float(floats.eps)
        return jnp.round(x / spacing) * spacing


def _candidate_scales(blocks: Blocks) -> jax.Array | None:
    """The first is rounding's own. FP8 values have so much range that no other is better."""
    format, scales = blocks.format, blocks.scales
    if format.is_integer:
        return (scales.astype(F32) * _INTEGER_CLIPPINGS[:, None, None]).astype(scales.dtype)
    if format.element != E2M1:
        return None
    codes = lax.bitcast_convert_type(scales, jnp.uint8) + _NEIGHBOURS[format.rule][:, None, None]
    finite = (1, 126) if scales.dtype == E4M3 else (0, 254)
    return lax.bitcast_convert_type(jnp.clip(codes, *finite).astype(jnp.uint8), scales.dtype)


def _searched_scales(dense: jax.Array, blocks: Blocks, importance: jax.Array) -> jax.Array:
    if (candidates := _candidate_scales(blocks)) is None:
        return blocks.scales
    count, length = blocks.scales.shape[1], blocks.format.block_length(dense.shape[1])
    dense, importance = (
        resized(x, (len(x), count * length)).reshape(-1, count, length)
        for x in (dense, importance[None])
    )

    def errors(scales: jax.Array) -> jax.Array:
        grid = _Grid._make(x[..., None] for x in _Grid.of(blocks.replace(scales=scales)))
        decoded = grid.nearest_level(dense, blocks.format.element) * grid.scales
        return jnp.sum((dense - decoded) ** 2 * importance, -1)

    best = jnp.argmin(lax.map(errors, candidates), 0)
    return jnp.take_along_axis(candidates, best[None], 0)[0]


def _rounded_in_turn(
    dense: jax.Array, grid: _Grid, element: np.dtype, hessian: Hessian
) -> tuple[jax.Array, jax.Array]:
    """The elements' levels, and each row's `e @ H @ e`."""
    outputs, width = dense.shape
    padded = ceil_div(width, _PANEL) * _PANEL
    pivots = jnp.diagonal(hessian.upper)

    def in_panels(x: jax.Array) -> jax.Array:
        return resized(x, (padded, x.shape[1])).reshape(-1, _PANEL, x.shape[1])

    # Row k says how much of each earlier column's error column k takes up.
    feedback = in_panels(resized((jnp.triu(hessian.upper, 1) / pivots).T, (width, padded)))
    columns = jax.tree.map(lambda x: in_panels(x.T[hessian.order]), (dense, grid))

    def round_panel(errors: jax.Array, panel: tuple) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        first, feedback, (weights, grids) = panel

        def round_column(targets: jax.Array, column: tuple) -> tuple[jax.Array, jax.Array]:
            index, shares, weight, grid = column
            level = grid.nearest_level(targets[index], element)
            return targets + shares[:, None] * (weight - level * grid.scales), level

        within = lax.dynamic_slice_in_dim(feedback, first, _PANEL, 1).T
        each = jnp.arange(_PANEL), within, weights, grids
        targets, levels = lax.scan(round_column, weights + feedback @ errors, each)
        decoded = levels * grids.scales
        errors = lax.dynamic_update_slice_in_dim(errors, weights - decoded, first, 0)
        return errors, (levels, targets - decoded)

    panels = jnp.arange(0, padded, _PANEL), feedback, columns
    _, results = lax.scan(round_panel, jnp.zeros((padded, outputs), F32), panels)
    levels, misses = (x.reshape(padded, outputs)[:width] for x in results)
    return levels[jnp.argsort(hessian.order)].T, jnp.sum((misses * pivots[:, None]) ** 2, 0)
