"""The MLP, with or without a gate."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxgemm._api.gemm import check_term
from jaxgemm._api.linear import linear
from jaxgemm._api.signatures import OutSharding, matmul_axes
from jaxgemm._arrays.meshes import sharding_like
from jaxgemm._layers import fused
from jaxgemm._layers.activation import Activation, GatingFunction
from jaxgemm._layers.layer import (
    Options,
    Projection,
    Transposed,
    Weights,
    checked_weights,
    floats,
    note_layer,
    unfused,
)
from jaxgemm._layers.recording import layer_jit
from jaxgemm._primitives.bilinear import ANY_SHARDING
from jaxgemm._program.steps.gate import g_and_u
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import oriented


def mlp(
    x: ArrayLike,
    gate: ArrayLike | ScaledArray | None,
    up: ArrayLike | ScaledArray,
    down: ArrayLike | ScaledArray,
    *,
    activation: str | GatingFunction = "silu",
    limit: float | None = None,
    biases: tuple[ArrayLike | None, ArrayLike | None, ArrayLike | None] | None = None,
    residual: ArrayLike | None = None,
    recipe: str | None = None,
    precision: PrecisionLike = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """`(activation(x @ gate) * (x @ up)) @ down + residual`.

    The hidden rows have `x`'s dtype, to which dense weights are cast. A ScaledArray is used as it
    is, and has no gradient. All else differentiates once, in reverse mode.

    Args:
        x: `[..., d]`. The layer is fused only in bfloat16.
        gate: `[d, n]`. With None, the layer is `activation(x @ up) @ down + residual`.
        up: `[d, n]`.
        down: `[n, d_out]`.
        activation: "silu", "gelu" (the tanh form), "gelu_exact" (the erf form) or "relu". With a
            gate, also "gpt_oss", which is `g * sigmoid(1.702 * g) * (u + 1)`, or a function
            `(g, u) -> hidden`.
        limit: A positive number, which needs a gate. First caps `g` from above, and `u` on both
            sides.
        biases: The gate's, up's and down's, any of them None.
        residual: Broadcasts to the result, and promotes it as `c` does in `gemm`.
        recipe: Quantizes the activations and the dense weights, as `quantized_dot_general` does.
        precision: As in `matmul`.
        out_sharding: As in `matmul`.

    Returns:
        `[..., d_out]`, in `x`'s dtype unless `residual` promotes it.

    Raises:
        ShapeError: If the shapes do not fit.
        TypeError: If `x`, a bias or a dense weight does not hold floats of 16 bits or more,
            `biases` is no triple, or `limit` is traced.
        ValueError: If `activation`, `recipe` or `precision` is unknown, `limit` is not positive,
            or an option needs a gate and there is none.

    Examples:
        >>> x = jnp.ones((8, 64), jnp.bfloat16)
        >>> gate, up, down = jnp.ones((64, 128)), jnp.ones((64, 128)), jnp.ones((128, 64))
        >>> y = jaxgemm.mlp(x, gate, up, down, residual=x)
        >>> y.shape, y.dtype.name
        ((8, 64), 'bfloat16')
    """
    function = Activation.checked(activation, limit, gate is not None)
    options = Options.checked(function, recipe, precision, out_sharding)
    x = floats("x", x)
    weights = checked_weights(x, (gate, up, down), biases, stacked=False)
    if residual is not None:
        check_term("residual", residual, (*x.shape[:-1], weights.down.weight.shape[-1]))
        if jnp.iscomplexobj(residual):
            raise TypeError(f"`residual` must be real, not {jnp.result_type(residual)}.")
        residual = jnp.asarray(residual, jnp.result_type(x.dtype, residual))
    return run(options, x, weights, residual)


@layer_jit("mlp")
def run(options: Options, x: jax.Array, weights: Weights, residual: jax.Array | None) -> jax.Array:
    weights = Weights._make(each and each.cast(x.dtype) for each in weights)
    dtype = x.dtype if residual is None else residual.dtype

    def down(hidden: jax.Array, weights: Weights, residual: jax.Array | None) -> jax.Array:
        return _project(options, hidden, weights.down, dtype, options.out_sharding, c=residual)

    def composed(x: jax.Array, weights: Weights, residual: jax.Array | None) -> jax.Array:
        return down(_hidden(options, x, weights), weights, residual)

    reason = fused.obstacle(options, x, weights)
    if reason and weights.gate is None and options.recipe is None:
        note_layer("mlp", x, weights, options, "the activation is the first product's epilogue")
    elif reason:
        note_layer("mlp", x, weights, options, unfused(reason), "pass: the activation")
    else:
        line = "fused, unless the first product below says otherwise"
        note_layer("mlp", x, weights, options, line)
        if fused.is_on_mesh(options, x, weights):
            return down(fused.hidden(options, x, weights), weights, residual)
        return fused.mlp(options, composed, x, weights, residual)
    return composed(x, weights, residual)


def _hidden(options: Options, x: jax.Array, weights: Weights) -> jax.Array:
    activation, project = options.activation, functools.partial(_project, options)
    if weights.gate is None and options.recipe is None:
        return project(x, weights.up, x.dtype, activation=activation.name)
    dtype = activation.input_dtype(x.dtype)
    u = project(x, weights.up, dtype)
    g = weights.gate and project(x, weights.gate, dtype, sharding_like(jax.typeof(u)))
    g, u = g_and_u(activation.names.of_pre_activations(jax.tree.leaves((g, u))))
    return activation.names.of_hidden(activation.hidden(g, u, x.dtype))


def _project(
    options: Options,
    x: jax.Array,
    projection: Projection,
    dtype: np.dtype,
    out_sharding: OutSharding = None,
    **more: object,
) -> jax.Array:
    weight, bias, _ = projection
    sharding = ANY_SHARDING if out_sharding is None else out_sharding
    epilogue = fused.terms(x.ndim, bias=bias, **more)
    is_transposed = isinstance(projection, Transposed)
    axes = matmul_axes(x.shape, oriented(weight.shape, is_transposed))
    axes = axes._replace(rhs=oriented(axes.rhs, is_transposed))
    choices = options.recipe, options.precision, dtype, sharding, options.yields
    return linear(x, weight, axes, epilogue, *choices)
