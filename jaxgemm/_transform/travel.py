"""The steps that a weight stays a weight through: casts, scaling and changes of shape.

Each rule takes the step, the weight and the other operands. For a dense weight it moves only the
view, since the step itself gives the value.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._arrays.meshes import explicit_spec, mesh_of, placed_by_xla
from jaxgemm._sharding.scaled import indivisible_unit
from jaxgemm._spec.formats import F32
from jaxgemm._transform.program import Step
from jaxgemm._transform.view import Lost
from jaxgemm._transform.weight import Weight, is_weight


def traveller(step: Step, values: list[Any]) -> int | None:
    """Which operand's weight the results are, if any."""
    positions = [position for position, value in enumerate(values) if is_weight(value)]
    result = step.outputs[0].aval if step.outputs else None
    if step.name not in RULES or len(positions) != 1 or result is None:
        return None
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return None
    if step.name in ("mul", "div"):
        own, other = (step.inputs[i].aval.shape for i in (positions[0], 1 - positions[0]))
        scales = own == result.shape != other and (step.name, positions[0]) != ("div", 1)
        return positions[0] if scales else None
    return positions[0]


def _cast(step: Step, weight: Weight) -> Weight:
    dtype = step.outputs[0].aval.dtype
    if weight.is_scaled and dtype.itemsize < 2:
        raise Lost(f"it is cast to {dtype}")
    return weight.replace(dtype=dtype)


def _scale(step: Step, weight: Weight, by: Any = -1) -> Weight:
    if not weight.is_scaled:
        return weight
    if jnp.size(by) != 1:
        raise Lost(f"it is scaled by an array of shape {jnp.shape(by)}")
    by, factor = jnp.asarray(by, F32).reshape(()), 1 if weight.factor is None else weight.factor
    return weight.replace(factor=factor / by if step.name == "div" else factor * by)


def _reshape(step: Step, weight: Weight, *_: Any) -> Weight:
    if step.name == "reshape" and step.params["dimensions"] is not None:
        weight = weight.transposed(step.params["dimensions"])
    return weight.reshaped(step.outputs[0].aval.shape)


def _broadcast(step: Step, weight: Weight, *_: Any) -> Weight:
    kept, result = step.params["broadcast_dimensions"], step.outputs[0].aval
    if result.size != step.inputs[0].aval.size:
        raise Lost(f"it is repeated to the shape {result.shape}")
    return weight.transposed(sorted(range(len(kept)), key=kept.__getitem__)).reshaped(result.shape)


def _slice(step: Step, weight: Weight) -> Weight:
    starts, strides = step.params["start_indices"], step.params["strides"]
    for axis, size in enumerate(step.outputs[0].aval.shape):
        weight = weight.sliced(axis, starts[axis], size, strides[axis] if strides else 1)
    return weight


def _dynamic_slice(step: Step, weight: Weight, *starts: Any) -> Weight:
    sizes = zip(step.inputs[0].aval.shape, step.outputs[0].aval.shape, starts, strict=False)
    for axis, (whole, size, start) in enumerate(sizes):
        if size != whole:
            is_known = not isinstance(start, jax.core.Tracer) and isinstance(size, int)
            start = (
                min(max(int(start), 0), whole - size)
                if is_known
                else jnp.clip(start, 0, whole - size)
            )
            weight = weight.sliced(axis, start, size)
    return weight


def _split(step: Step, weight: Weight) -> list[Weight]:
    axis, shapes = step.params["axis"], [node.aval.shape for node in step.outputs]
    sizes = list(map(int, step.params.get("sizes", [1] * len(shapes))))
    parts = zip(itertools.accumulate(sizes, initial=0), sizes, shapes, strict=False)
    return [weight.sliced(axis, start, size).reshaped(shape) for start, size, shape in parts]


def _place(step: Step, weight: Weight) -> Weight:
    """Where a split would cut the blocks, the weight is whole on each device."""
    is_hint = step.name == "sharding_constraint"
    sharding = step.params["sharding"] if is_hint else step.outputs[0].aval.sharding
    if not weight.is_scaled or not isinstance(sharding, NamedSharding):
        return weight
    try:
        specs = weight.specs(sharding.spec, sharding.mesh)
    except Lost:
        specs = weight.specs(PartitionSpec(), sharding.mesh)
    place = lax.with_sharding_constraint if is_hint else jax.reshard
    return jax.tree.map(lambda leaf, spec: place(leaf, sharding.update(spec=spec)), weight, specs)


def _vary(step: Step, weight: Weight) -> Weight:
    def varying(leaf: jax.Array) -> jax.Array:
        names = set(step.params["axes"]) - jax.typeof(leaf).manual_axis_type.varying
        return lax.pcast(leaf, tuple(sorted(names, key=str)), to="varying")

    return jax.tree.map(varying, weight) if weight.is_scaled else weight


def _all_gather(step: Step, weight: Weight) -> Weight:
    axis, shape = step.params["all_gather_dimension"], step.outputs[0].aval.shape
    if not step.params["tiled"]:
        raise Lost("it is gathered along a new axis")
    if not weight.is_scaled:
        return weight.with_shape(shape)
    blocks, stored = weight.data._blocks, weight.outermost(axis).axis
    is_shared = blocks.tensor_scale is not None or blocks.order is not None
    is_shared |= stored == blocks.ndim - 1 and blocks.format.block_cols is None
    if is_shared or blocks.shape[stored] % indivisible_unit(blocks, stored)[0]:
        raise Lost("it is gathered from shares that are not whole blocks with their own scales")
    options = {name: step.params[name] for name in ("axis_name", "axis_index_groups", "tiled")}
    data = jax.tree.map(lambda leaf: lax.all_gather(leaf, axis=stored, **options), weight.data)
    return weight.replace(data=data).with_shape(shape)


def looked_up(step: Step, weight: Weight, indices: jax.Array) -> jax.Array:
    """A `gather` along one axis of a quantized weight, which decodes only what it picks."""
    numbers, shape = step.params["dimension_numbers"], step.inputs[0].aval.shape
    cut = [axis for axis, size in enumerate(step.params["slice_sizes"]) if size != shape[axis]]
    is_lookup = len(cut) == 1 and cut[0] in numbers.start_index_map
    if not is_lookup or step.params["slice_sizes"][cut[0]] != 1:
        raise Lost("a gather takes parts of its rows")
    axis, column = cut[0], numbers.start_index_map.index(cut[0])
    fills = step.params["mode"] is lax.GatherScatterMode.FILL_OR_DROP

    def lookup(weight: Weight, indices: jax.Array) -> jax.Array:
        indices = indices.astype(jnp.int32) if indices.itemsize < 4 else indices
        wanted = indices[..., column]
        rows = jnp.clip(wanted, 0, shape[axis] - 1)
        # The same gather, from the rows that it would pick, puts them in their places.
        places = jnp.arange(rows.size, dtype=rows.dtype).reshape(rows.shape)
        places = jnp.where(rows == wanted, places, rows.size) if fills else places
        picked = weight.taken(axis, rows.ravel()).dense()
        sizes = step.params["slice_sizes"]
        options = {name: step.params[name] for name in ("mode", "fill_value")}
        return lax.gather(picked, indices.at[..., column].set(places), numbers, sizes, **options)

    leaves = jax.tree.leaves((weight, indices))
    if not any(any(explicit_spec(leaf)) for leaf in leaves):
        return lookup(weight, indices)
    mesh = mesh_of(list(map(jax.typeof, leaves)))
    return placed_by_xla(lookup, mesh, step.outputs[0].aval.sharding.spec)(weight, indices)


RULES: dict[str, Callable[..., Weight | list[Weight]]] = {
    **dict.fromkeys(("copy", "name", "stop_gradient"), lambda step, weight: weight),
    **dict.fromkeys(("mul", "div", "neg"), _scale),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(("split", "unstack"), _split),
    **dict.fromkeys(("reshard", "sharding_constraint"), _place),
    "all_gather": _all_gather,
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _cast,
    "dynamic_slice": _dynamic_slice,
    "pvary": _vary,
    "slice": _slice,
    "transpose": lambda step, weight: weight.transposed(step.params["permutation"]),
}
