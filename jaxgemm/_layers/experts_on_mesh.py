"""A layer of experts on Explicit mesh axes, where each device routes only its own tokens."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxgemm._api.blocked_axis import users_level
from jaxgemm._api.quantize import quantized
from jaxgemm._arrays import meshes
from jaxgemm._layers.layer import Options, Projection, Weights
from jaxgemm._primitives.bilinear import exchanged_dtype, result_sharding
from jaxgemm._program.recipe import Recipe
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._sharding.shard import MeshAxes
from jaxgemm._spec.axes import oriented


def on_mesh(layer: Callable[..., jax.Array], options: Options, *arguments: Any) -> jax.Array:
    """`layer(x, experts, scores, weights)`. The result's tokens are split as those of `x` are."""
    arguments = meshes.not_reduced(arguments)
    x, leaves = arguments[0], jax.tree.leaves(arguments)
    labels = tuple(range(x.ndim))
    wanted = result_sharding([(x, labels)], (*labels[:-1], x.ndim), options.out_sharding)
    mesh = meshes.mesh_of(list(map(jax.typeof, leaves)))
    if not any(any(meshes.explicit_spec(leaf)) for leaf in leaves):
        out = layer(*arguments)
    else:
        wanted = wanted or NamedSharding(mesh, PartitionSpec())
        # The user's own activation may look along a whole row, or hold arrays of the mesh.
        if options.activation.name is None or not _can_be_manual(mesh):
            out = meshes.placed_by_xla(layer, mesh, meshes.unmarked(wanted))(*arguments)
        else:
            with jax.sharding.use_abstract_mesh(mesh):
                out = _in_shards(layer, options, mesh, *arguments)
    return out if wanted is None else jax.reshard(out, wanted)


def _can_be_manual(mesh: AbstractMesh) -> bool:
    """Whether all its axes can be. `vmap` along one withholds it, which only an error shows."""
    names = {*mesh.explicit_axes, *mesh.auto_axes}
    try:
        jax.shard_map(lambda: (), mesh=mesh, in_specs=(), out_specs=(), axis_names=names)()
    except ValueError:
        return False
    return meshes.auto_devices(mesh) == 1


def _in_shards(
    layer: Callable[..., jax.Array],
    options: Options,
    mesh: AbstractMesh,
    x: jax.Array,
    *others: Any,
) -> jax.Array:
    *choices, weights = others
    tokens, experts, hidden = _splits(x, weights)
    if options.recipe is not None:
        weights = _quantized_before_gathering(weights, options.recipe, experts, hidden, mesh)
    try:
        weight_specs = _specs(weights, experts, hidden, mesh)
    except ValueError as cut:
        warnings.warn(f"Devices repeat moe's work, since {cut}", stacklevel=users_level())
        hidden, weight_specs = (), _specs(weights, experts, (), mesh)

    def local(x: jax.Array, chosen: jax.Array, scores: jax.Array, own: Weights) -> jax.Array:
        if experts:
            count = own.up.weight.shape[0]
            chosen = chosen - (lax.axis_index(experts) * count).astype(chosen.dtype)
        if hidden and own.down.bias is not None:
            bias = jnp.where(lax.axis_index(hidden) == 0, own.down.bias, 0)
            own = own._replace(down=own.down._replace(bias=bias))
        partial = layer(x, chosen, scores, own).astype(exchanged_dtype(x.dtype, options.precision))
        return lax.psum(partial, experts + hidden).astype(x.dtype)

    rows = PartitionSpec(*(names or None for names in tokens), None)
    specs, axes = (rows, rows, rows, weight_specs), {*mesh.explicit_axes, *mesh.auto_axes}
    function = jax.shard_map(local, in_specs=specs, out_specs=rows, axis_names=axes)
    return function(*jax.reshard((x, *choices, weights), specs))


def _splits(x: jax.Array, weights: Weights) -> tuple[list[MeshAxes], MeshAxes, MeshAxes]:
    """The mesh axes that split the tokens, the experts and the hidden features. None serves two."""
    up = weights.up.weight
    experts, _, hidden = _axes_of(up)
    tokens = list(_axes_of(x)[:-1])

    def without(names: MeshAxes, taken: object) -> MeshAxes:
        return tuple(name for name in names if name not in jax.tree.leaves(taken))

    # Where one axis splits both, the smaller are gathered. Results return, so tokens count twice.
    weights_size = sum(each.weight.size for each in weights if each)
    if not jax.export.is_symbolic_dim(x.size + weights_size) and 2 * x.size < weights_size:
        return [without(names, (experts, hidden)) for names in tokens], experts, hidden
    return tokens, without(experts, tokens), without(hidden, tokens)


def _quantized_before_gathering(
    weights: Weights, recipe: Recipe, experts: MeshAxes, hidden: MeshAxes, mesh: AbstractMesh
) -> Weights:
    """Weights that are gathered go in 8 bits, where one form of them serves both passes."""
    block = recipe.weights.block_rows
    if block == 1 or meshes.may_cut(weights.up.weight.shape[-1], hidden, mesh, block):
        return weights

    def of(projection: Projection) -> Projection:
        w, splits = projection.weight, _axes_of(projection.weight)
        stays = {*jax.tree.leaves(splits)} <= {*experts, *hidden}
        cuts = any(meshes.may_cut(w.shape[axis], splits[axis], mesh, block) for axis in (1, 2))
        if isinstance(w, ScaledArray) or stays or cuts:
            return projection
        form = quantized(lax.stop_gradient(w), recipe.weights, recipe.rounding, transposed=True)
        return projection._replace(quantized=form)

    return Weights._make(each and of(each) for each in weights)


def _axes_of(x: jax.Array | ScaledArray) -> tuple[MeshAxes, ...]:
    if isinstance(x, ScaledArray):
        return oriented(_axes_of(x._blocks.values), x._transposed)
    return meshes.explicit_axes_of(jax.typeof(x).sharding.spec, x.ndim)


def _specs(weights: Weights, experts: MeshAxes, hidden: MeshAxes, mesh: AbstractMesh) -> Weights:
    def of(projection: Projection | None, rows: MeshAxes, cols: MeshAxes) -> Any:
        if projection is None:
            return None
        weight, bias, form = projection
        spec: Any = PartitionSpec(experts or None, rows or None, cols or None)
        return Projection(
            weight.partition_specs(spec, mesh) if isinstance(weight, ScaledArray) else spec,
            None if bias is None else PartitionSpec(spec[0], spec[2]),  # type: ignore[arg-type]
            None if form is None else form.partition_specs(spec, mesh),
        )

    return Weights(
        of(weights.gate, (), hidden), of(weights.up, (), hidden), of(weights.down, hidden, ())
    )
