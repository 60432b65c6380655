"""The mixture-of-experts layer."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxgemm._api.multiply import as_factor
from jaxgemm._api.ragged_dot import ragged_product
from jaxgemm._api.signatures import OutSharding
from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._arrays.meshes import auto_devices, mesh_of, varying_alike
from jaxgemm._layers import fused
from jaxgemm._layers.activation import Activation, GatingFunction
from jaxgemm._layers.experts_on_mesh import on_mesh
from jaxgemm._layers.layer import (
    Options,
    Projection,
    Weights,
    checked_weights,
    floats,
    note_layer,
    unfused,
)
from jaxgemm._layers.recording import is_composed, layer_jit
from jaxgemm._layers.routed import Routed, routed_product
from jaxgemm._layers.routing import Routing
from jaxgemm._primitives.quantized_product import QUANTIZED_WEIGHTS
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.errors import ShapeError


def moe(
    x: ArrayLike,
    experts: ArrayLike,
    scores: ArrayLike,
    gate: ArrayLike | ScaledArray | None,
    up: ArrayLike | ScaledArray,
    down: ArrayLike | ScaledArray,
    *,
    activation: str | GatingFunction = "silu",
    limit: float | None = None,
    biases: tuple[ArrayLike | None, ArrayLike | None, ArrayLike | None] | None = None,
    recipe: str | None = None,
    precision: PrecisionLike = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Sends each row of `x` to its experts, and sums their `mlp` results times its scores.

    No token is dropped, and the routing stays on the device. The weights are used as in `mlp`.

    Args:
        x: `[..., d]`. The layer is fused only in bfloat16.
        experts: `[..., k]` integers, which may repeat. One outside `[0, E)` adds nothing.
        scores: `[..., k]`, the factor of each chosen expert's result.
        gate: `[E, d, n]`, or None for experts without a gate.
        up: `[E, d, n]`.
        down: `[E, n, d_out]`.
        activation: As in `mlp`.
        limit: As in `mlp`.
        biases: As in `mlp`, each with a leading axis of E.
        recipe: As in `mlp`.
        precision: As in `matmul`.
        out_sharding: As in `matmul`.

    Returns:
        `[..., d_out]`, in `x`'s dtype.

    Raises:
        ShapeError: If the shapes do not fit, or E is 0.
        TypeError: If `experts` does not hold integers or `scores` floats, or where `mlp` raises it.
        ValueError: Where `mlp` raises it.

    Examples:
        >>> x, router = jnp.ones((8, 64), jnp.bfloat16), jnp.ones((64, 4), jnp.bfloat16)
        >>> gate = up = down = jnp.ones((4, 64, 64), jnp.bfloat16)
        >>> logits, experts = jax.lax.top_k(x @ router, 2)
        >>> jaxgemm.moe(x, experts, jax.nn.softmax(logits), gate, up, down).shape
        (8, 64)
    """
    function = Activation.checked(activation, limit, gate is not None)
    options = Options.checked(function, recipe, precision, out_sharding)
    x, chosen, scores = floats("x", x), as_factor(experts), floats("scores", scores)
    weights = checked_weights(x, (gate, up, down), biases, stacked=True)
    if weights.up.weight.shape[0] == 0:
        raise ShapeError(
            f"The layer needs an expert, but `up` has shape {weights.up.weight.shape}."
        )
    if isinstance(chosen, ScaledArray) or not jnp.issubdtype(chosen.dtype, jnp.integer):
        raise TypeError(
            f"`experts` must be integers, not {getattr(chosen, 'dtype', chosen)}. They come before "
            "`scores`, though `lax.top_k` returns them second."
        )
    if chosen.shape != scores.shape or chosen.ndim != x.ndim or chosen.shape[:-1] != x.shape[:-1]:
        raise ShapeError(
            f"For x of shape {x.shape}, `experts` and `scores` must both be "
            f"({''.join(f'{n}, ' for n in x.shape[:-1])}k), not {chosen.shape} and {scores.shape}."
        )
    chosen = chosen.astype(jnp.int32) if chosen.itemsize < 4 else chosen  # E may not fit in less.
    return _moe(options, x, chosen, scores, weights)


@layer_jit("moe")
def _moe(
    options: Options, x: jax.Array, experts: jax.Array, scores: jax.Array, weights: Weights
) -> jax.Array:
    weights = Weights._make(each and each.cast(x.dtype) for each in weights)
    return on_mesh(functools.partial(_on_device, options), options, x, experts, scores, weights)


def _on_device(
    options: Options, x: jax.Array, experts: jax.Array, scores: jax.Array, weights: Weights
) -> jax.Array:
    """Runs the layer on one device's shard, or on a whole mesh where XLA places it."""
    mesh = mesh_of([jax.typeof(leaf) for leaf in jax.tree.leaves((x, weights))])
    is_dense = not any(isinstance(each.weight, ScaledArray) for each in weights if each)
    if is_dense and auto_devices(mesh) > 1 and not mesh.explicit_axes and not is_composed.value:
        passes = "pass: each device sorts and gathers its own rows, and XLA runs the activation"
        note_layer("moe", x, weights, options, unfused("the mesh has Auto axes"), passes)
        return _in_order_of_tokens(options, x, experts, scores, weights)
    shape, tokens = (*x.shape[:-1], weights.down.weight.shape[-1]), math.prod(x.shape[:-1])
    rows, chosen, scores = (each.reshape(tokens, each.shape[-1]) for each in (x, experts, scores))
    composed = functools.partial(_composed, options)
    if reason := fused.obstacle(options, x, weights, experts):
        passes = "pass: XLA sorts and gathers the rows, runs the activation, and sums the results"
        note_layer("moe", x, weights, options, unfused(reason), passes)
        return composed(rows, chosen, scores, weights).reshape(shape)
    note_layer("moe", x, weights, options, "fused, unless a product below says otherwise")
    return fused.moe(options, composed, (rows, chosen, scores, weights)).reshape(shape)


def _in_order_of_tokens(
    options: Options, x: jax.Array, experts: jax.Array, scores: jax.Array, weights: Weights
) -> jax.Array:
    wide = accumulator_dtype(x.dtype)

    def project(rows: jax.Array, scale: jax.Array, projection: Projection, dtype: np.dtype) -> Any:
        w, biases = jnp.asarray(projection.weight), projection.bias
        out = routed_product(Routed(rows, w, experts, dtype, options.recipe, options.precision))
        if biases is None:
            return out
        # The bias is a product with a K of 1, whose gradients sum in a fixed order.
        factors = scale.astype(wide), biases.astype(x.dtype).astype(wide)[:, None]
        added = routed_product(Routed(*factors, experts, wide, None, lax.Precision.HIGHEST))
        return (out.astype(wide) + added).astype(dtype)

    ones, dtype = jnp.ones((*x.shape[:-1], 1)), options.activation.input_dtype(x.dtype)
    g = weights.gate and project(x, ones, weights.gate, dtype)
    u = project(x, ones, weights.up, dtype)
    is_chosen = (experts >= 0) & (experts < weights.up.weight.shape[0])
    scale = jnp.where(is_chosen, scores, 0)[..., None]
    # The user's own activation gets matrices, as it does on one device.
    shape = (-1, u.shape[-1]) if options.activation.name is None and u.size else u.shape
    g, rows = jax.tree.map(lambda each: each.reshape(shape), (g, u))
    hidden = options.activation.hidden(g, rows, x.dtype, scale.reshape(*shape[:-1], 1))
    return project(hidden.reshape(u.shape), scale, weights.down, x.dtype)


def _composed(
    options: Options, x: jax.Array, experts: jax.Array, scores: jax.Array, weights: Weights
) -> jax.Array:
    # In `shard_map` their gradients are then summed once a token, not for each row and product.
    x, scores, *_ = varying_alike([x, scores, experts, *jax.tree.leaves(weights)])
    routing = Routing.of(experts, weights.up.weight.shape[0])
    project = functools.partial(_project, options, routing)

    def first_products(x: jax.Array) -> list[Any]:
        rows, dtype = routing.spread(x), options.activation.input_dtype(x.dtype)
        return [each and project(rows, each, dtype) for each in (weights.gate, weights.up)]

    # The weights' gradients gather the rows again, rather than keep k copies of each token.
    if not all(isinstance(each.weight, ScaledArray) for each in weights[:2] if each):
        policy = jax.checkpoint_policies.save_only_these_names(QUANTIZED_WEIGHTS)
        first_products = jax.checkpoint(first_products, policy=policy)
    # With the scores on the hidden rows, their gradient does not need the experts' results either.
    (g, u), scale = first_products(x), routing.sorted(scores)
    hidden = options.activation.hidden(g, u, x.dtype, scale)
    return routing.collect(project(hidden, weights.down, x.dtype, scale))


def _project(
    options: Options,
    routing: Routing,
    rows: jax.Array,
    projection: Projection,
    dtype: np.dtype,
    bias_scale: jax.Array | None = None,
) -> jax.Array:
    weight, biases, quantized = projection
    out = ragged_product(
        rows, weight, routing.sizes, options.precision, dtype, None, options.recipe, quantized
    )
    if biases is None:
        return out
    added = routing.bias(biases.astype(rows.dtype), bias_scale)
    return (out.astype(added.dtype) + added).astype(dtype)
