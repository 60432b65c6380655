"""Reads one tensor onto the devices."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxgemm._arrays.nibbles import Layout
from jaxgemm._checkpoint.casts import cast
from jaxgemm._checkpoint.entry import Entry
from jaxgemm._checkpoint.file import Deferred
from jaxgemm._checkpoint.like import described
from jaxgemm._checkpoint.safetensors import Leaf, Quantized, is_random_key
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import oriented
from jaxgemm._transform.packing import Packed, Packing

Place: TypeAlias = Sharding | PartitionSpec | jax.Device | None


def reader(entry: Entry, like: Leaf | None, place: Place) -> Callable[[], Leaf]:
    """Checks the placement now, and returns a function that reads the tensor."""
    stored, packing = entry.value, entry.packing
    if isinstance(like, Packed):
        packing, like = like.packing, like.weight
    try:
        places = _places(stored, _place_of(like, packing) if place is None else place)
    except ValueError as error:
        raise ValueError(f"Cannot place {entry.key!r}, {described(stored)}. {error}") from None

    def dense() -> Leaf:
        assert isinstance(stored, Deferred) and not isinstance(like, Quantized)
        if like is not None and is_random_key(like):
            key_dtype: Any = like.dtype  # JAX's annotations call it a NumPy dtype.
            return jax.random.wrap_key_data(_put(stored.read(), *places), dtype=key_dtype)
        dtype = np.dtype((stored if like is None else like).dtype)
        # Unless `jax_enable_x64` is set, a device silently narrows 64-bit types.
        narrowed = jax.dtypes.canonicalize_dtype(dtype)
        if narrowed == dtype or np.can_cast(stored.dtype, narrowed):
            return _put(cast(entry.key, stored.read(), narrowed), *places)
        whole = np.array(cast(entry.key, stored.read(), dtype))  # The copy outlives the file.
        with np.errstate(all="ignore"):
            can_be_placed = places[0] is not None and (whole.astype(narrowed) == whole).all()
        return _put(whole.astype(narrowed), *places) if can_be_placed else whole

    def scaled() -> Leaf:
        (values, *leaves), tree = jax.tree.flatten(stored)
        placed = [_put(x.read(), to) for x, to in zip(leaves, places[1:], strict=True)]
        q = jax.tree.unflatten(tree, [values, *placed])
        if entry.prepared_values:
            values, stored_layout = _unpacked(entry.prepared_values, places[0]), Layout.V2
        else:
            values, stored_layout = _put(values.read(), places[0]), q._blocks.layout
        q = q._with(q._blocks.replace(values=values, layout=stored_layout), q._transposed)
        model = like if isinstance(like, ScaledArray) else q
        # A device interleaves much faster than the host would.
        layout = model._blocks.layout if model._blocks.prepared else Layout.V2
        blocks = q._blocks.with_layout(layout)
        if places[0] is not None:
            blocks = blocks.replace(values=jax.device_put(blocks.values, places[0]))
        q = model._with(blocks, q._transposed)
        return Packed(q, packing) if packing else q

    return scaled if isinstance(stored, ScaledArray) else dense


def _put(x: np.ndarray, place: Place) -> jax.Array:
    # On a CPU, an alias would leave the result mapped from the file.
    return jax.device_put(x, place, may_alias=False)


def _unpacked(prepare: Callable[..., jax.Array], place: Place) -> jax.Array:
    """Words are not split as their codes are, so one device unpacks them all."""
    device = place
    if isinstance(place, Sharding):
        device = min(place.addressable_devices or jax.local_devices(), key=lambda x: x.id)
    with jax.set_mesh(None):
        values = prepare(lambda words: _put(words, device))
    return jax.device_put(values, place)


def _place_of(like: Leaf | None, packing: Packing | None) -> Place:
    """Where a leaf of `like` is, in terms of the stored tensor's axes."""
    array = like._blocks.values if isinstance(like, ScaledArray) else like
    place = getattr(array, "sharding", None)
    if like is None or not isinstance(place, NamedSharding):
        return place
    spec = (*place.spec.partitions, *[None] * like.ndim)[: like.ndim]
    if isinstance(like, ScaledArray):
        place = place.update(spec=PartitionSpec(*oriented(spec, like._transposed)))
    elif packing:
        place = place.update(spec=PartitionSpec(*packing.merged_spec(spec)))
    return place if isinstance(place.mesh, Mesh) else None if place.mesh.empty else place.spec


def _places(stored: Deferred | ScaledArray, place: Place) -> list[Place]:
    """Where each leaf goes."""
    if isinstance(place, PartitionSpec):
        if jax.sharding.get_mesh().empty:
            raise ValueError(f"{place} needs a mesh: call `jax.set_mesh`, or pass a NamedSharding.")
        place = NamedSharding(jax.sharding.get_mesh(), place)
    if not isinstance(place, Sharding | jax.Device | None):
        raise TypeError(f"`sharding` must be or give a sharding, not {type(place).__name__}.")
    if not isinstance(place, NamedSharding):
        return [place] * len(jax.tree.leaves(stored))
    if isinstance(stored, ScaledArray):
        prepared = ScaledArray._wrap(stored._blocks.replace(layout=Layout.V2), stored._transposed)
        specs = jax.tree.leaves(prepared.partition_specs(place.spec, place.mesh))
        return [place.update(spec=spec) for spec in specs]
    if len(place.spec) > stored.ndim:
        raise ValueError(f"{place.spec} has too many entries. Pass a function as `sharding`.")
    place.shard_shape(stored.shape)
    return [place]
