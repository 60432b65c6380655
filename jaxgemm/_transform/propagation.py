"""Runs an operation on a quantized weight without decoding it.

Each rule takes the operation, the weight and the other operands, or raises Unsupported.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._arrays.meshes import explicit_spec, mesh_of, placed_by_xla
from jaxgemm._sharding.scaled import indivisible_unit
from jaxgemm._transform.graph import Op, Operand
from jaxgemm._transform.moves import MOVES
from jaxgemm._transform.quantized import Quantized, clamped, stands_for_dense
from jaxgemm._transform.view import Unsupported
from jaxgemm._transform.weights import carrier

_Mode = lax.GatherScatterMode


def propagated(op: Op, operands: list[Operand]) -> list[Operand]:
    if op.name == "gather":
        return [_looked_up(op, *operands)]
    if [position := carrier(op)] != [i for i, x in enumerate(operands) if stands_for_dense(x)]:
        fix = ", which `jaxgemm.stack` can do once, beforehand" * (op.name == "stack")
        raise Unsupported(f"`{op.name}` takes it{fix}")
    assert position is not None
    weight, others = operands[position], operands[:position] + operands[position + 1 :]
    if op.name in MOVES:
        return MOVES[op.name](op, weight, *others)
    if (dtype := op.outputs[0].aval.dtype).itemsize < 2:
        raise Unsupported(f"it is cast to {dtype}")
    weight = weight.replace(dtype=dtype)
    return [_RULES[op.name](op, weight, *others) if op.name in _RULES else weight]


def _scale(op: Op, weight: Quantized, by: ArrayLike = -1) -> Quantized:
    if jnp.size(by) != 1:
        raise Unsupported(f"it is scaled by an array of shape {jnp.shape(by)}")
    by = jnp.asarray(by, accumulator_dtype(weight.dtype)).reshape(())
    factor = 1 if weight.factor is None else weight.factor.astype(by.dtype)
    return weight.replace(factor=factor / by if op.name == "div" else factor * by)


def _stop_gradient(op: Op, weight: Quantized) -> Quantized:
    return lax.stop_gradient(weight)


def _place(op: Op, weight: Quantized) -> Quantized:
    """Where a split would cut the blocks, the weight is whole on each device."""
    is_hint = op.name == "sharding_constraint"
    sharding = op.params["sharding"] if is_hint else op.outputs[0].aval.sharding
    if not isinstance(sharding, NamedSharding):
        return weight
    try:
        specs = weight.specs(sharding.spec, sharding.mesh)
    except Unsupported:
        specs = weight.specs(PartitionSpec(), sharding.mesh)
    place = lax.with_sharding_constraint if is_hint else jax.reshard
    return jax.tree.map(lambda leaf, spec: place(leaf, sharding.update(spec=spec)), weight, specs)


def _vary(op: Op, weight: Quantized) -> Quantized:
    def varying(leaf: jax.Array) -> jax.Array:
        names = set(op.params["axes"]) - jax.typeof(leaf).manual_axis_type.varying
        return lax.pcast(leaf, tuple(sorted(names, key=str)), to="varying")

    return jax.tree.map(varying, weight)


def _all_gather(op: Op, weight: Quantized) -> Quantized:
    if not op.params["tiled"]:
        raise Unsupported("it is gathered along a new axis")
    if weight.factor is not None and not _has_one_factor(weight, op.params["axis_name"]):
        raise Unsupported("it is gathered after it is scaled, maybe by each device's own factor")
    blocks, axis = weight.stored._blocks, weight.outermost(op.params["all_gather_dimension"]).axis
    is_shared = blocks.tensor_scale is not None or blocks.order is not None
    is_shared |= axis == blocks.ndim - 1 and blocks.format.block_cols is None
    if is_shared or blocks.shape[axis] % indivisible_unit(blocks, axis)[0]:
        raise Unsupported("it is gathered from shards that are not whole blocks with their scales")
    options = {name: op.params[name] for name in ("axis_name", "axis_index_groups", "tiled")}
    stored = jax.tree.map(lambda leaf: lax.all_gather(leaf, axis=axis, **options), weight.stored)
    return weight.replace(stored=stored, view=weight.view.with_shape(op.outputs[0].aval.shape))


def _has_one_factor(weight: Quantized, names: tuple[str, ...]) -> bool:
    """Without `check_vma` nothing is typed as varying, not even the weight's own shards."""
    values = jax.typeof(weight.stored._blocks.values).manual_axis_type.varying
    factor = jax.typeof(weight.factor).manual_axis_type.varying
    return values.issuperset(names) and factor.isdisjoint(names)


def _looked_up(op: Op, weight: Quantized, indices: jax.Array) -> jax.Array:
    """A `gather` along one axis, which decodes only what it picks."""
    numbers, sizes, mode = (op.params[x] for x in ("dimension_numbers", "slice_sizes", "mode"))
    shape = op.inputs[0].aval.shape
    cut = [axis for axis, size in enumerate(sizes) if size != shape[axis]]
    is_lookup = len(cut) == 1 and cut[0] in numbers.start_index_map and sizes[cut[0]] == 1
    if not is_lookup or mode not in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS):
        raise Unsupported("a gather takes parts of its rows")
    axis, column = cut[0], numbers.start_index_map.index(cut[0])

    def lookup(weight: Quantized, indices: jax.Array) -> jax.Array:
        indices = indices.astype(jnp.int32) if indices.itemsize < 4 else indices
        wanted = indices[..., column]
        rows = clamped(wanted, shape[axis] - 1)
        # The same gather, from the rows that it would pick, puts them in their places.
        places = jnp.arange(rows.size, dtype=wanted.dtype).reshape(rows.shape)
        if mode is _Mode.FILL_OR_DROP:
            places = jnp.where(rows.astype(wanted.dtype) == wanted, places, rows.size)
        picked = weight.taken(axis, rows.ravel()).dense()
        indices, fill = indices.at[..., column].set(places), op.params["fill_value"]
        return lax.gather(picked, indices, numbers, sizes, mode=mode, fill_value=fill)

    leaves = jax.tree.leaves((weight, indices))
    if not any(any(explicit_spec(leaf)) for leaf in leaves):
        return lookup(weight, jnp.asarray(indices))
    mesh = mesh_of(list(map(jax.typeof, leaves)))
    return placed_by_xla(lookup, mesh, op.outputs[0].aval.sharding.spec)(weight, indices)


_RULES: dict[str, Callable[..., Quantized]] = {
    **dict.fromkeys(("mul", "div", "neg"), _scale),
    **dict.fromkeys(("reshard", "sharding_constraint"), _place),
    "all_gather": _all_gather,
    "pvary": _vary,
    "stop_gradient": _stop_gradient,
}
