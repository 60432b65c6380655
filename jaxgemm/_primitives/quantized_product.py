"""A product of dense matrices that runs in 8 bits, as do both of its gradients.

Each tensor meets two of the three products, and is blocked along the axis that each one sums:

    out[M, N] = x[M, K] w[K, N]      dx[M, K] = dy[M, N] w[K, N]      dw[K, N] = x[M, K] dy[M, N]
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaxgemm._axes import Axes, Labels, oriented
from jaxgemm._blocks import Blocks
from jaxgemm._formats import BF16, F16, F32, Format
from jaxgemm._meshes import sharding_like, varying_alike
from jaxgemm._precision import Precision
from jaxgemm._primitives.conversions import quantize, quantize_both
from jaxgemm._primitives.product import product

M, K, N = -3, -2, -1  # The labels of each array's last two axes. Those of batch axes are from 0.


class Recipe(NamedTuple):
    activations: Format  # And their gradients.
    weights: Format
    rounding: str


class _Role(NamedTuple):
    """One of x, w and the result. Its gradient is the same in all three respects."""

    labels: Labels
    dtype: np.dtype
    sharding: Any


class _Plan(NamedTuple):
    recipe: Recipe
    precision: Precision
    x: _Role
    w: _Role
    out: _Role


def quantized_product(
    x: jax.Array,
    w: jax.Array,
    axes: Axes,
    recipe: Recipe,
    *,
    dtype: np.dtype,
    precision: Precision,
    out_sharding: Any,
) -> jax.Array:
    """Each array has the same batch axes, and then its two of M, K and N in either order."""
    types = jax.typeof(x), jax.typeof(w)

    def role(array: jax.Array, labels: Labels) -> _Role:
        return _Role(labels, array.dtype, sharding_like(jax.typeof(array), *types))

    roles = role(x, axes.lhs), role(w, axes.rhs), _Role(axes.out, dtype, out_sharding)
    return _multiply(_Plan(recipe, precision, *roles), *varying_alike([x, w]))


def _blocked(
    array: jax.Array, labels: Labels, format: Format, rounding: str, along: Labels
) -> dict[int, Blocks]:
    """`array` in blocks along each of the labels `along`."""
    array = array if array.dtype in (BF16, F16) else array.astype(F32)
    if len(along) == 2:
        return dict(zip(labels[:-3:-1], quantize_both(array, format, rounding), strict=True))
    return {label: quantize(array, format, rounding, label != labels[-1]) for label in along}


def _sum_along(
    label: int, lhs: tuple[Blocks, _Role], rhs: tuple[Blocks, _Role], out: _Role, **params: Any
) -> jax.Array:
    stored = (oriented(role.labels, role.labels[-1] != label) for _, role in (lhs, rhs))
    axes = Axes(next(stored), next(stored), out.labels)
    return product(lhs[0], rhs[0], axes, dtype=out.dtype, out_sharding=out.sharding, **params)


def _forward(
    plan: _Plan, x: jax.Array, w: jax.Array, needs_dx: bool = False, needs_dw: bool = False
) -> tuple[jax.Array, tuple[Blocks, Blocks]]:
    activations, weights, rounding = plan.recipe
    xs = _blocked(x, plan.x.labels, activations, rounding, (K, M) if needs_dw else (K,))
    ws = _blocked(w, plan.w.labels, weights, rounding, (K, N) if needs_dx else (K,))
    out = _sum_along(K, (xs[K], plan.x), (ws[K], plan.w), plan.out, precision=plan.precision)
    return out, (
        xs[M] if needs_dw else _nothing_like(xs[K]),
        ws[N] if needs_dx else _nothing_like(ws[K]),
    )


def _nothing_like(blocks: Blocks) -> Blocks:
    """Not None: JAX keeps one structure of residuals, whichever gradients a cached trace is for."""
    return jax.tree.map(lambda leaf: np.zeros(0, leaf.dtype), blocks)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(plan: _Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    return _forward(plan, x, w)[0]


def _forward_and_save(plan: _Plan, x: CustomVJPPrimal, w: CustomVJPPrimal) -> Any:
    return _forward(plan, x.value, w.value, x.perturbed, w.perturbed)


def _backward(plan: _Plan, saved: Any, dy: Any) -> tuple[jax.Array | None, jax.Array | None]:
    if isinstance(dy, SymbolicZero):
        return None, None
    (x, w), (activations, _, rounding) = saved, plan.recipe
    along = tuple(label for label, blocks in ((M, x), (N, w)) if blocks.ndim > 1)
    dys = _blocked(dy, plan.out.labels, activations, rounding, along)
    sum_along = functools.partial(_sum_along, precision=plan.precision)
    dx = dw = None
    if N in along:
        dx = sum_along(N, (dys[N], plan.out), (w, plan.w), plan.x)
    if M in along:
        # The operand that has the gradient's rows comes first.
        factors = oriented(((x, plan.x), (dys[M], plan.out)), plan.w.labels[-1] == K)
        dw = sum_along(M, factors[0], factors[1], plan.w, coarse_scales=activations.is_block_fp8)
    return dx, dw


_multiply.defvjp(_forward_and_save, _backward, symbolic_zeros=True)
