"""`mlp` and `moe` as the programs of `_program/gated.py`, whose steps the planner can fuse."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxgemm._api.multiply import stored
from jaxgemm._api.recipes import activations_of
from jaxgemm._api.straight_through import with_derivative_of
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.meshes import auto_devices, mesh_of, varying_alike
from jaxgemm._arrays.node import types_of
from jaxgemm._layers.layer import Options, Projection, Transposed, Weights
from jaxgemm._layers.recording import is_composed
from jaxgemm._primitives.bilinear import ANY_SHARDING
from jaxgemm._primitives.deferred import Mapped, deferred, reverse_only
from jaxgemm._primitives.experts import operation
from jaxgemm._primitives.gradient_layout import layout_of, marked, transposed_layout
from jaxgemm._primitives.product import bind
from jaxgemm._primitives.row_major import row_major
from jaxgemm._program.conversions import BOTH
from jaxgemm._program.experts import Experts, ExpertsBackward
from jaxgemm._program.gated import OUT, Gated
from jaxgemm._program.gating import Gating
from jaxgemm._program.op import Outputs
from jaxgemm._program.product import Weight
from jaxgemm._program.recipe import Recipe
from jaxgemm._program.steps.gate import g_and_u
from jaxgemm._program.steps.gate_gradient import GateGradient
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import G, K, Labels, M, N, oriented
from jaxgemm._spec.formats import BF16, F32, I32
from jaxgemm._spec.precision import is_highest

# This is the same layer as separate products, which JAX can differentiate.
Composed = Callable[..., jax.Array]
MoeArguments = tuple[jax.Array, jax.Array, jax.Array, Weights]  # x, experts, scores and weights.
_Stored = tuple[Gated, tuple[bool, ...]]  # The types, and whether up and down are Transposed.
_LABELS = (K, N), (K, N), (N, OUT)


def terms(ndim: int, **given: object) -> Epilogue:
    epilogue = Epilogue().replace(**given)
    return jax.tree.map(lambda x: jnp.expand_dims(x, range(ndim - x.ndim)), epilogue)


def is_on_mesh(options: Options, x: jax.Array, weights: Weights) -> bool:
    mesh = mesh_of([jax.typeof(leaf) for leaf in jax.tree.leaves((x, weights))])
    return bool(mesh.explicit_axes) or auto_devices(mesh) > 1 or options.out_sharding is not None


def obstacle(
    options: Options, x: jax.Array, weights: Weights, experts: jax.Array | None = None
) -> str | None:
    """Why those programs cannot express the layer, if they cannot."""
    present = [w for w, *_ in filter(None, weights)]
    frozen = [w for w in present if isinstance(w, ScaledArray)]
    sizes = [size for leaf in jax.tree.leaves((x, experts, weights)) for size in leaf.shape]
    recipe, on_mesh = options.recipe, is_on_mesh(options, x, weights)
    of_experts = {
        "it has no gate": weights.gate is None,
        "XLA places its routing on the mesh": on_mesh,
        "a size is symbolic, or zero": not all(isinstance(size, int) and size for size in sizes),
        "its recipe is summed exactly": recipe and is_highest(options.precision),
    }
    reasons = ({} if experts is None else of_experts) | {
        "it is being calibrated": is_composed.value,
        "its activation is a function": options.activation.name is None,
        f"only bfloat16 is fused, not {x.dtype}": x.dtype != BF16,
        "a weight has an order of its own, or blocks along the wrong axis": any(
            w._blocks.order is not None or not (w._transposed or w._blocks.format.block_rows > 1)
            for w in frozen
        ),
        "only 'fp8_block' is fused": recipe and not recipe.activations.is_block_fp8,
        "gate and up differ in their formats or layouts": weights.gate
        and jax.tree.flatten(types_of(weights.gate._replace(bias=None)))
        != jax.tree.flatten(types_of(weights.up._replace(bias=None))),
        "a recipe is fused only if all weights are dense, or none": recipe
        and 0 < len(frozen) < len(present),
        "a recipe is fused only on one device, or inside `shard_map`": recipe and on_mesh,
    }
    return next((text for text, holds in reasons.items() if holds), None)


def _gated(options: Options, tokens: Labels, weights: Weights, c: jax.Array | None = None) -> Gated:
    """`c` is the residual. The weights of experts have a third axis, G."""

    def weight(projection: Projection, labels: Labels, c: jax.Array | None) -> Weight:
        w, bias, quantized = projection
        if w.ndim == 2:
            labels = oriented(labels, isinstance(projection, Transposed))
            return Weight(*stored(w, labels), terms(len(tokens) + 1, bias=bias, c=c))
        w = w if quantized is None else quantized
        return Weight(*stored(w, (G, *labels)), Epilogue(bias=bias))

    activation = options.activation
    assert activation.name
    gating = Gating(activation.name, activation.limit, weights.gate is not None, activation.names)
    given = zip(weights, _LABELS, (None, None, c), strict=True)
    each = tuple(weight(w, labels, c) for w, labels, c in given if w)
    dtype = getattr(c, "dtype", BF16)
    return Gated(each, tokens, gating, options.recipe, options.precision, dtype, options.yields)


def hidden(options: Options, x: jax.Array, weights: Weights) -> jax.Array:
    return bind(_gated(options, tuple(range(x.ndim - 1)), weights).hidden(x), ANY_SHARDING)[0]


def mlp(
    options: Options, composed: Composed, x: jax.Array, weights: Weights, residual: jax.Array | None
) -> jax.Array:
    recipe = options.recipe

    def forward(x: jax.Array, weights: Weights, residual: jax.Array | None) -> jax.Array:
        if recipe and x.ndim == 1:
            return forward(x[None], weights, residual)[0]
        rows = x if recipe is None else activations_of(recipe, x)._blocks
        layer = _gated(options, tuple(range(x.ndim - 1)), weights, residual)
        return layer.forward(bind, rows, saves=False)[0]

    if recipe is None:
        return forward(x, weights, residual)
    if isinstance(weights.up.weight, ScaledArray):
        return with_derivative_of(composed, forward, True, *varying_alike((x, weights, residual)))
    if residual is not None:
        residual = jnp.expand_dims(residual, range(x.ndim - residual.ndim))
    return deferred(_trained_mlp, (x, residual), weights, options)[0]


def _trained_mlp(
    _: Mapped, rows: tuple[jax.Array, jax.Array | None], weights: Weights, options: Options
) -> jax.Array:
    (x, residual), tokens = rows, rows[0].shape[:-1]
    if residual is not None:
        width = residual.shape[-1:] or (1,)
        is_row = residual.size == width[0]
        residual = residual if is_row else jnp.broadcast_to(residual, tokens + width)
        residual = residual.reshape(1 if is_row else math.prod(tokens), *width)
    swapped = tuple(isinstance(each, Transposed) for each in weights[1:])
    weights = Weights._make(each and each.plain() for each in weights)
    layer, x = _gated(options, (M,), weights, residual), x.reshape(math.prod(tokens), x.shape[-1])
    arguments = varying_alike(reverse_only((x, layer)))
    out = _mlp_in_fp8(options.recipe, (types_of(layer), swapped), *arguments)
    return row_major(out.reshape(*tokens, out.shape[-1]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mlp_in_fp8(recipe: Recipe, _: _Stored, x: jax.Array, layer: Gated) -> jax.Array:
    layer = layer.quantized(bind, for_gradients=False)[0]
    return layer.forward(bind, bind(recipe.rows(x))[0], saves=False)[0]


def _mlp_forward(
    recipe: Recipe, _: _Stored, x: jax.Array, layer: Gated
) -> tuple[jax.Array, Outputs]:
    rows, columns = bind(recipe.rows(x, BOTH))
    columns = columns, [layout_of(w.values) for w in layer.weights[-2:]]
    layer, backward = layer.quantized(bind, for_gradients=True)
    out, *pre_activations = layer.forward(bind, rows, saves=True)
    without_terms = tuple(Weight(w.values, w.labels) for w in backward.weights)
    return out, (
        columns,
        backward.replace(weights=without_terms),
        *g_and_u(layer.gating.names.of_pre_activations(pre_activations)),
    )


def _mlp_backward(
    recipe: Recipe, stored: _Stored, saved: Outputs, dy: jax.Array
) -> tuple[jax.Array, Gated]:
    ((x, layouts), layer, g, u), (dy_rows, dy_columns) = saved, bind(recipe.rows(dy, BOTH))
    types, swapped = stored
    layouts = (transposed_layout() if s else x for s, x in zip(swapped, layouts, strict=True))
    x, dy_columns = map(marked, (x, dy_columns), layouts)
    step, columns = GateGradient(g, u, None, layer.gating), {"x": x, "dy": dy_columns}
    has_biases = any(w.epilogue.terms for w in types.weights[:-1])
    gradients = layer.backward(bind, step, dy_rows, columns.__getitem__, has_biases)

    def of_weight(w: Weight, dw: jax.Array, cotangent: jax.Array) -> Weight:
        def summed(term: jax.Array) -> jax.Array:
            axes = [axis for axis, size in enumerate(term.shape) if size == 1]
            return cotangent.sum(axes, F32, keepdims=True).astype(term.dtype)

        return Weight(dw, w.labels, jax.tree.map(summed, w.epilogue))

    # Without biases there are no sums, and no terms to read what stands in for them.
    cotangents = *(gradients.biases or [dy] * len(types.weights[1:])), dy
    weights = tuple(map(of_weight, types.weights, gradients.weights, cotangents))
    return gradients.x, types.replace(weights=weights)


_mlp_in_fp8.defvjp(_mlp_forward, _mlp_backward)


def moe(options: Options, composed: Composed, arguments: MoeArguments) -> jax.Array:
    """With frozen weights, `composed` gives the gradients."""
    x, experts, scores, weights = arguments
    count = weights.up.weight.shape[0]
    if experts.dtype != I32:
        experts = jnp.where((experts >= 0) & (experts < count), experts, count).astype(I32)
    cast = (w._replace(bias=jax.tree.map(lambda b: b.astype(BF16), w.bias)) for w in weights if w)
    tokens, weights = (x, experts, scores), Weights._make(cast)
    return deferred(_moe_of_rows, tokens, weights, options, composed)[0]


def _moe_of_rows(
    _: Mapped, tokens: tuple[jax.Array, ...], weights: Weights, options: Options, composed: Composed
) -> jax.Array:
    rows = (x.reshape(-1, x.shape[-1]) for x in tokens)
    out = _experts(options, composed, varying_alike(reverse_only((*rows, weights))))
    return out.reshape(*tokens[0].shape[:-1], out.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _experts(options: Options, _: Composed, arguments: MoeArguments) -> jax.Array:
    x, experts, scores, weights = arguments
    layer = _gated(options, (), weights).quantized(bind, for_gradients=False)[0]
    return operation(Experts(layer, x, experts, False, scores, saves=False))[0]


def _experts_forward(
    options: Options, composed: Composed, primals: object
) -> tuple[jax.Array, object]:
    """Returns the result and its pullback, which JAX takes as a pytree of what it saves."""
    x, experts, scores, weights = arguments = custom_vjp_primal_tree_values(primals)
    if any(isinstance(each.weight, ScaledArray) for each in weights):

        def function(moving: object) -> jax.Array:
            return composed(*jax.tree.map(lambda x, y: x if y is None else y, arguments, moving))

        return jax.vjp(function, jax.tree.map(lambda x: x.value if x.perturbed else None, primals))
    layer, backward = _gated(options, (), weights).quantized(bind, for_gradients=True)
    out, order, g, u = operation(Experts(layer, x, experts, False, scores, saves=True))
    op = ExpertsBackward(backward, x, experts, False, order, g, u, dy=out).replace(dy=None)
    return out, jax.tree_util.Partial(functools.partial(_pullback, scores.dtype), op)


def _pullback(scores_dtype: jnp.dtype, op: ExpertsBackward, dy: jax.Array) -> Outputs:
    of_weights, of_biases, dx, of_scores = operation(op.replace(dy=dy))
    of_projections = Weights._make(map(Projection, of_weights, of_biases))
    return ((dx, None, of_scores.astype(scores_dtype), of_projections),)


_experts.defvjp(
    _experts_forward,
    lambda _, __, pullback, dy: (None,) if isinstance(dy, SymbolicZero) else pullback(dy),
    symbolic_zeros=True,
)
