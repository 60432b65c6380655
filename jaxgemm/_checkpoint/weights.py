"""The public function that reads a checkpoint onto the devices."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxgemm._arrays.nibbles import Layout
from jaxgemm._checkpoint.casts import can_hold, cast
from jaxgemm._checkpoint.contents import open_checkpoint
from jaxgemm._checkpoint.entry import Entry
from jaxgemm._checkpoint.file import Deferred, with_progress
from jaxgemm._checkpoint.safetensors import Leaf, Quantized, is_random_key, named_leaves
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import oriented
from jaxgemm._spec.formats import F32
from jaxgemm._transform.arguments import leaves_with_paths
from jaxgemm._transform.packing import Packed, Packing

Place: TypeAlias = Sharding | PartitionSpec | jax.Device | None


def load_weights(
    path: str | os.PathLike[str],
    *,
    like: object = None,
    sharding: Place | Callable[[str, tuple[int, ...]], Place] = None,
    swizzled_scales: bool | None = None,
) -> Any:
    """Reads a checkpoint as `load_safetensors` does, but prepared, and onto the devices.

    Only one tensor at a time is in host memory. Unless `jax_enable_x64` is set, 64-bit tensors stay
    there as NumPy arrays, because a device would narrow them. One that has a sharding, and whose
    numbers 32 bits hold exactly, is placed.

    Args:
        like: A pytree, which may be abstract. The result is that tree, with each leaf read from the
            name that `save_safetensors` gives it. A dense leaf takes a quantized weight of its
            shape, or a tensor that its dtype can hold. Other tensors are left unread.
        sharding: One sharding, or a function `(key, shape) -> sharding`. With None, a tensor is
            placed as its leaf of `like` is, or else on the default device.
        swizzled_scales: As in `load_safetensors`.

    Raises:
        ValueError: As `load_safetensors` does, or naming all of `like` that is missing or differs.
    """
    path = Path(path).expanduser()
    entries = open_checkpoint(path, swizzled_scales)
    wanted: Mapping[str, Leaf | None] = (
        dict.fromkeys(entries) if like is None else named_leaves(leaves_with_paths(like))
    )
    if faults := [x for key in wanted if (x := _fault(key, wanted[key], entries.get(key)))]:
        raise ValueError(f"{path} does not fit `like`:\n  " + "\n  ".join(faults))
    readers = {}
    for key, leaf in wanted.items():
        place = sharding(key, entries[key].value.shape) if callable(sharding) else sharding
        readers[key] = _reader(entries[key], leaf, place)
    keys = with_progress(f"Loading {path.name}", {key: entries[key].size for key in wanted})
    # A transfer keeps its host memory until it ends.
    loaded = {key: jax.block_until_ready(readers[key]()) for key in keys}
    if like is None:
        return loaded
    tree = jax.tree.structure(like, lambda x: isinstance(x, Quantized))
    return jax.tree.unflatten(tree, loaded.values())


def _fault(key: str, like: Leaf | None, entry: Entry | None) -> str | None:
    if entry is None:
        return f"{key!r} is missing."
    if like is None:
        return None
    stored: Deferred | Quantized = entry.value
    if isinstance(stored, ScaledArray) and entry.packing:
        stored = Packed(stored, entry.packing)
    elif isinstance(like, Packed) and not entry.is_unpacked:
        # Other libraries and jaxgemm 0.2.0 store only the `[..., out, in]` matrices, so the caller
        # supplies the packing.
        like = like.weight
    if not _fits(stored, like):
        return f"{key!r} is {_described(stored)}, not {_described(like)}."
    if entry.may_be_packed and not isinstance(like, Quantized):
        return (
            f"{key!r} is {_described(stored)}, but its file is too old to say whether "
            "`quantize_weights` reordered those axes. Give `like` the quantized leaf that was "
            "saved, as that function returns it."
        )
    return None


def _fits(stored: Deferred | Quantized, like: Leaf) -> bool:
    if isinstance(like, Quantized):
        return _described(stored) == _described(like)
    if is_random_key(like):
        return _described(stored) == _described(jax.eval_shape(jax.random.key_data, like))
    if stored.shape != tuple(like.shape):
        return False
    if isinstance(stored, Deferred):
        return can_hold(like.dtype, stored.dtype)
    q = stored.weight if isinstance(stored, Packed) else stored
    return can_hold(like.dtype, F32) or like.dtype == q._blocks.format.element


def _described(x: Leaf | Deferred) -> str:
    if isinstance(x, Packed):
        axes = f"out = {list(x.packing.out_axes)} and in = {list(x.packing.in_axes)}"
        return f"{_described(x.weight)} packed from {list(x.shape)} with the axes {axes}"
    if isinstance(x, ScaledArray):
        return f"{x.format}{list(x.shape)}{' blocked along axis -2' * x._transposed}"
    return f"{x.dtype}{list(x.shape)}"


def _reader(entry: Entry, like: Leaf | None, place: Place) -> Callable[[], Leaf]:
    """Checks the placement now, and returns a function that reads the tensor."""
    stored, packing = entry.value, entry.packing
    if isinstance(like, Packed):
        packing, like = like.packing, like.weight
    try:
        places = _places(stored, _place_of(like, packing) if place is None else place)
    except ValueError as error:
        raise ValueError(f"Cannot place {entry.key!r}, {_described(stored)}. {error}") from None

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
        leaves, tree = jax.tree.flatten(stored)
        placed = [_put(x.read(), to) for x, to in zip(leaves, places, strict=True)]
        q = jax.tree.unflatten(tree, placed)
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
