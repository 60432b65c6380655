"""A grouped product of dense arrays that runs in 8 bits, as do its gradients."""

import functools
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.meshes import explicit_spec, may_cut, mesh_of, varying_alike
from jaxgemm._primitives import grouped
from jaxgemm._primitives.grouped_gradient import weights_gradient
from jaxgemm._primitives.quantized_product import Plan, Recipe, Role, nothing_like
from jaxgemm._spec.axes import K, N, grouped_axes
from jaxgemm._spec.precision import Precision

QUANTIZED_WEIGHTS = "jaxgemm quantized weights"  # For a policy of `jax.checkpoint`.


def quantized_product(
    x: jax.Array,
    w: jax.Array,
    sizes: jax.Array,
    w_blocks: Blocks | None,
    *,
    recipe: Recipe,
    dtype: np.dtype,
    precision: Precision,
    out_sharding: Any,
) -> jax.Array:
    """`[B, M, K]` x `[B, G, K, N]`, as in `grouped.product`.

    `w_blocks` is `w.mT` in the recipe's square blocks. With it, `w` only takes the gradient.
    """
    plan = Plan.of(x, w, grouped_axes(False), recipe, precision, dtype, out_sharding)
    mesh, block = mesh_of([jax.typeof(x), jax.typeof(w)]), recipe.activations.block_length(1)
    features = (x.shape[-1], *w.shape[-2:]), (explicit_spec(x)[-1], *explicit_spec(w)[-2:])
    cuts = any(may_cut(size, split, mesh, block) for size, split in zip(*features, strict=True))
    plan = plan._replace(starts_afresh=cuts, turns_weight=plan.turns_weight or w_blocks is not None)
    leaves, tree = jax.tree.flatten((x, w, sizes, w_blocks))
    return _multiply(plan, *jax.tree.unflatten(tree, varying_alike(leaves)))


def _product(plan: Plan, label: int, rows: Any, w: Any, sizes: jax.Array, out: Role) -> jax.Array:
    """Sums the weights along `label`."""
    _, activations, weights, rounding = plan.recipe
    params: dict[str, Any] = {"rhs_is_nk": plan.stored(plan.w, label)[-1] == label}
    if plan.starts_afresh:
        params |= {"formats": (activations, weights), "rounding": rounding}
    return grouped.product(rows, w, sizes, **_options(plan, out), **params)


def _options(plan: Plan, out: Role) -> dict[str, Any]:
    return {"dtype": out.dtype, "precision": plan.precision, "out_sharding": out.sharding}


def _rows(plan: Plan, x: jax.Array, role: Role) -> Blocks:
    return plan.forms(x, role, plan.recipe.activations, role.labels[-1:])[role.labels[-1]]


def _forward(
    plan: Plan,
    x: jax.Array,
    w: jax.Array,
    sizes: jax.Array,
    w_blocks: Blocks | None,
    needs_dx: bool = False,
    needs_dw: bool = False,
) -> tuple[jax.Array, Any]:
    rows, along = _rows(plan, x, plan.x), (K, N) if needs_dx else (K,)
    ws = plan.weight_forms(w, along) if w_blocks is None else dict.fromkeys(along, w_blocks)
    out = _product(plan, K, rows, ws[K], sizes, plan.out)
    named = functools.partial(checkpoint_name, name=QUANTIZED_WEIGHTS)
    for_dx = jax.tree.map(named, ws[N]) if needs_dx else nothing_like(ws[K])
    return out, (rows if needs_dw else nothing_like(rows), for_dx, sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(plan: Plan, x: jax.Array, w: jax.Array, sizes: jax.Array, w_blocks: Any) -> jax.Array:
    return _forward(plan, x, w, sizes, w_blocks)[0]


def _forward_and_save(plan: Plan, x: CustomVJPPrimal, w: CustomVJPPrimal, *others: Any) -> Any:
    sizes, w_blocks = custom_vjp_primal_tree_values(others)
    return _forward(plan, x.value, w.value, sizes, w_blocks, x.perturbed, w.perturbed)


def _backward(plan: Plan, saved: Any, dy: Any) -> tuple[jax.Array | None, ...]:
    (x, w, sizes), dx, dw = saved, None, None
    if isinstance(dy, SymbolicZero):
        return None, None, None, None
    if w.ndim > 1:
        dx = _product(plan, N, _rows(plan, dy, plan.out), w, sizes, plan.x)
    if x.ndim > 1:
        dw = weights_gradient(x, dy, sizes, plan.recipe, **_options(plan, plan.w))
    return dx, dw, None, None


_multiply.defvjp(_forward_and_save, _backward, symbolic_zeros=True)
