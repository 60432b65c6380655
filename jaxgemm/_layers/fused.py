"""`mlp` on the primitives that take its steps into the kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxgemm._api.multiply import stored
from jaxgemm._api.recipes import activations_of
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.gating import Gating
from jaxgemm._arrays.layer_step import Kind, LayerStep
from jaxgemm._arrays.meshes import auto_devices, mesh_of, varying_alike
from jaxgemm._layers.layer import Options, Weights
from jaxgemm._primitives.bilinear import ANY_SHARDING, tangent_of
from jaxgemm._primitives.mlp import mlp
from jaxgemm._primitives.quantized_mlp import quantized_mlp
from jaxgemm._primitives.stepped import stepped
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import Axes
from jaxgemm._spec.formats import BF16


def terms(ndim: int, **given: Any) -> Epilogue:
    return jax.tree.map(lambda x: jnp.expand_dims(x, range(ndim - x.ndim)), Epilogue(**given))


def is_on_mesh(options: Options, x: jax.Array, weights: Weights) -> bool:
    mesh = mesh_of([jax.typeof(leaf) for leaf in jax.tree.leaves((x, weights))])
    return bool(mesh.explicit_axes) or auto_devices(mesh) > 1 or options.out_sharding is not None


def obstacle(options: Options, x: jax.Array, weights: Weights) -> str | None:
    """Why the layer must be composed of separate products, if it must."""
    frozen = [w for w, *_ in filter(None, weights) if isinstance(w, ScaledArray)]
    recipe = options.recipe
    reasons = {
        "its activation is a function": options.activation.name is None,
        f"only bfloat16 is fused, not {x.dtype}": x.dtype != BF16,
        "a weight has an order of its own, or blocks along the wrong axis": any(
            w._blocks.order is not None or not (w._transposed or w._blocks.format.block_rows > 1)
            for w in frozen
        ),
        "only 'fp8_block' is fused": recipe and not recipe.activations.is_block_fp8,
        "a recipe is fused only with a gate": weights.gate is None,
        "gate and up differ in their formats or layouts": weights.gate
        and _type(weights.gate.weight) != _type(weights.up.weight),
        "a recipe is fused only if all weights are dense, or none": recipe and 0 < len(frozen) < 3,
        "a recipe is fused only on one device, or inside `shard_map`": (
            recipe and is_on_mesh(options, x, weights)
        ),
    }
    return next((text for text, holds in reasons.items() if holds), None)


def _type(weight: Any) -> Any:
    return jax.tree.structure(weight), [(x.shape, x.dtype) for x in jax.tree.leaves(weight)]


def hidden(options: Options, x: jax.Array, weights: Weights) -> jax.Array:
    operands, params = _gated(options, x, weights)
    return stepped(*operands, dtype=BF16, out_sharding=ANY_SHARDING, **params)[0]


def layer(
    options: Options,
    composed: Callable[..., jax.Array],
    x: jax.Array,
    weights: Weights,
    residual: jax.Array | None,
) -> jax.Array:
    """With frozen weights and a recipe, `composed(x, weights, residual)` gives the derivatives."""
    if options.recipe is None:
        return _both_products(options, x, weights, residual)
    if isinstance(weights.up.weight, ScaledArray):
        leaves, tree = jax.tree.flatten((x, weights, residual))
        return _with_frozen_weights(
            options, composed, *jax.tree.unflatten(tree, varying_alike(leaves))
        )

    tokens, (gate, up, down) = x.shape[:-1], filter(None, weights)
    if residual is not None:
        width = residual.shape[-1:] or (1,)
        is_row = residual.size == width[0]
        residual = residual if is_row else jnp.broadcast_to(residual, tokens + width)
        residual = residual.reshape(1 if is_row else math.prod(tokens), *width)
    out = quantized_mlp(
        x.reshape(math.prod(tokens), x.shape[-1]),
        tuple(jnp.asarray(each.weight) for each in (gate, up, down)),
        (terms(2, bias=gate.bias), terms(2, bias=up.bias), terms(2, bias=down.bias, c=residual)),
        *(options.recipe, gating_of(options), options.precision),
        BF16 if residual is None else residual.dtype,
    )
    return out.reshape(*tokens, out.shape[-1])


def gating_of(options: Options) -> Gating:
    assert options.activation.name
    return Gating(options.activation.name, options.activation.limit)


def _gated(options: Options, x: Any, weights: Weights) -> tuple[list[Any], dict[str, Any]]:
    """The operands and the parameters of the gated product."""
    assert weights.gate
    *tokens, d, n = range(x.ndim + 1)
    (up, up_labels), (gate, gate_labels) = (
        stored(each.weight, (d, n)) for each in (weights.up, weights.gate)
    )
    up_terms, gate_terms = (terms(x.ndim, bias=each.bias) for each in (weights.up, weights.gate))
    step = LayerStep(
        Kind.GATE, gating_of(options), rounding=options.recipe and options.recipe.rounding
    )
    params: dict[str, Any] = {
        "axes": Axes((*tokens, d), up_labels, (*tokens, n)),
        "gate_labels": gate_labels,
    }
    params |= {"step": step, "precision": options.precision}
    return [stored(x, ())[0], up, up_terms, gate, gate_terms], params


def _both_products(options: Options, x: Any, weights: Weights, residual: Any) -> jax.Array:
    first, params = _gated(options, x, weights)
    *tokens, n = params["axes"].out
    down, labels = stored(weights.down.weight, (n, n + 1))
    epilogue = terms(x.ndim, bias=weights.down.bias, c=residual)
    axes, dtype = Axes((*tokens, n), labels, (*tokens, n + 1)), getattr(residual, "dtype", BF16)
    return mlp(first, down, epilogue, down_axes=axes, dtype=dtype, **params)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_frozen_weights(
    options: Options, _: Any, x: jax.Array, weights: Weights, residual: Any
) -> jax.Array:
    assert options.recipe
    if x.ndim == 1:
        return _with_frozen_weights(options, _, x[None], weights, residual)[0]
    return _both_products(options, activations_of(options.recipe, x), weights, residual)


@functools.partial(_with_frozen_weights.defjvp, symbolic_zeros=True)
def _jvp(_: Options, composed: Callable[..., jax.Array], primals: Any, tangents: Any) -> Any:
    moves = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)
    out, tangent = composed(*primals), tangent_of(composed, primals, moves)
    return out, jnp.zeros_like(out) if tangent is None else tangent
