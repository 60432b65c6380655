"""A product of dense matrices that runs in 8 bits, as do both of its gradients.

Each tensor meets two of the three products, and is blocked along the axis that each one sums:

    out[M, N] = x[M, K] w[K, N]      dx[M, K] = dy[M, N] w[K, N]      dw[K, N] = x[M, K] dy[M, N]

On a mesh, `x` and `dy` may have more axes of tokens just before M, which only each device merges.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.meshes import (
    auto_devices,
    explicit_spec,
    mesh_of,
    sharding_like,
    varying_alike,
)
from jaxgemm._primitives.conversions import quantizable, quantize, quantize_both
from jaxgemm._primitives.local_product import local_product
from jaxgemm._primitives.product import product
from jaxgemm._spec.axes import Axes, Labels, oriented
from jaxgemm._spec.formats import Format
from jaxgemm._spec.precision import Precision

M, K, N = -3, -2, -1  # The labels of each array's last two axes. Those of other axes are from 0.


class Recipe(NamedTuple):
    name: str
    activations: Format  # And their gradients.
    weights: Format
    rounding: str


class Role(NamedTuple):
    """The result, or the gradient of x or w. Labels and dtypes are also those of x, w and dy."""

    labels: Labels
    dtype: np.dtype
    sharding: Any


class Plan(NamedTuple):
    recipe: Recipe
    precision: Precision
    x: Role
    w: Role
    out: Role
    # Square blocks serve both sums, so a weight that may be gathered has one form to send.
    turns_weight: bool
    # Where a split may cut a block, the operands stay dense until each device has its share.
    starts_afresh: bool = False

    @classmethod
    def of(
        cls,
        x: jax.Array,
        w: jax.Array,
        axes: Axes,
        recipe: Recipe,
        precision: Precision,
        dtype: np.dtype,
        out_sharding: Any,
    ) -> "Plan":
        types = jax.typeof(x), jax.typeof(w)
        x_role, w_role = (
            Role(labels, own.dtype, sharding_like(own.to_ct_aval(), *types))
            for own, labels in zip(types, axes, strict=False)
        )
        may_travel = any(explicit_spec(w)[-2:]) or auto_devices(mesh_of(types)) > 1
        turns = may_travel and recipe.weights.block_rows > 1
        return cls(recipe, precision, x_role, w_role, Role(axes.out, dtype, out_sharding), turns)

    @property
    def outer_tokens(self) -> Labels:
        return tuple(x for x in self.x.labels[:-2] if x not in self.w.labels)

    def weight_forms(self, w: jax.Array, along: Labels) -> dict[int, Blocks]:
        forms = self.forms(
            w, self.w, self.recipe.weights, along[:1] if self.turns_weight else along
        )
        return dict.fromkeys(along, forms[along[0]]) | forms

    def forms(self, array: jax.Array, role: Role, format: Format, along: Labels) -> dict[int, Any]:
        """`array` in blocks along each of the labels `along`."""
        array, labels, rounding = quantizable(array), role.labels, self.recipe.rounding
        if self.starts_afresh:
            return dict.fromkeys(along, array)
        row_axes = 1 + len(self.outer_tokens) * (M in along)
        if len(along) == 2 or row_axes > 1:
            both = quantize_both(array, format, rounding, row_axes)
            return dict(zip(labels[:-3:-1], both, strict=True))
        return {label: quantize(array, format, rounding, label != labels[-1]) for label in along}

    def stored(self, role: Role, along: int) -> Labels:
        """The labels of that form."""
        if self.starts_afresh:
            return role.labels
        if along == M and self.outer_tokens:
            batch = role.labels[: -2 - len(self.outer_tokens)]
            return (*batch, role.labels[-1], *self.outer_tokens, M)
        if role == self.w and self.turns_weight:
            along = next(label for label in role.labels[-2:] if label in self.x.labels)
        return oriented(role.labels, role.labels[-1] != along)


def quantized_product(
    x: jax.Array,
    w: jax.Array,
    axes: Axes,
    recipe: Recipe,
    *,
    dtype: np.dtype,
    precision: Precision,
    out_sharding: Any,
    starts_afresh: bool,
) -> jax.Array:
    """Each array has the same batch axes, and then its two of M, K and N in either order."""
    plan = Plan.of(x, w, axes, recipe, precision, dtype, out_sharding)
    return _multiply(plan._replace(starts_afresh=starts_afresh), *varying_alike([x, w]))


def _sum_along(
    plan: Plan, label: int, lhs: tuple[Operand, Role], rhs: tuple[Operand, Role], out: Role
) -> jax.Array:
    _, activations, weights, rounding = plan.recipe
    axes = Axes(plan.stored(lhs[1], label), plan.stored(rhs[1], label), out.labels)
    params: dict[str, Any] = {"dtype": out.dtype, "out_sharding": out.sharding}
    params |= {
        "precision": plan.precision,
        "coarse_scales": label == M and activations.is_block_fp8,
    }
    if plan.starts_afresh or len(axes.summed) > 1:
        formats = activations, activations if label == M else weights
        return local_product(lhs[0], rhs[0], axes, formats=formats, rounding=rounding, **params)
    return product(lhs[0], rhs[0], axes, **params)


def _forward(
    plan: Plan, x: jax.Array, w: jax.Array, needs_dx: bool = False, needs_dw: bool = False
) -> tuple[jax.Array, tuple[Operand, Operand]]:
    xs = plan.forms(x, plan.x, plan.recipe.activations, (K, M) if needs_dw else (K,))
    ws = plan.weight_forms(w, (K, N) if needs_dx else (K,))
    out = _sum_along(plan, K, (xs[K], plan.x), (ws[K], plan.w), plan.out)
    for_dw = xs[M] if needs_dw else nothing_like(xs[K])
    for_dx = ws[N] if needs_dx else nothing_like(ws[K])
    return out, (for_dw, for_dx)


def nothing_like(blocks: Blocks) -> Blocks:
    """Not None: JAX keeps one structure of residuals, whichever gradients a cached trace is for."""
    return jax.tree.map(lambda leaf: np.zeros(0, leaf.dtype), blocks)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    return _forward(plan, x, w)[0]


def _forward_and_save(plan: Plan, x: CustomVJPPrimal, w: CustomVJPPrimal) -> Any:
    return _forward(plan, x.value, w.value, x.perturbed, w.perturbed)


def _backward(plan: Plan, saved: Any, dy: Any) -> tuple[jax.Array | None, jax.Array | None]:
    if isinstance(dy, SymbolicZero):
        return None, None
    (x, w), dx, dw = saved, None, None
    along = tuple(label for label, form in ((M, x), (N, w)) if form.ndim > 1)
    dys = plan.forms(dy, plan.out, plan.recipe.activations, along)
    if N in along:
        dx = _sum_along(plan, N, (dys[N], plan.out), (w, plan.w), plan.x)
    if M in along:
        # The operand that has the gradient's rows comes first.
        factors = oriented(((x, plan.x), (dys[M], plan.out)), plan.w.labels[-1] == K)
        dw = _sum_along(plan, M, factors[0], factors[1], plan.w)
    return dx, dw


_multiply.defvjp(_forward_and_save, _backward, symbolic_zeros=True)
