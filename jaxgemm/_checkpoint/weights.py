"""The public function that reads a checkpoint onto the devices."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxgemm._arrays.nibbles import Layout
from jaxgemm._checkpoint.contents import open_checkpoint
from jaxgemm._checkpoint.entry import Deferred, Entry
from jaxgemm._checkpoint.progress import progress_bar
from jaxgemm._checkpoint.trees import by_name, is_random_key, is_scaled, named_leaves
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import oriented


def load_weights(
    path: str | os.PathLike[str],
    *,
    like: Any = None,
    sharding: Any = None,
    swizzled_scales: bool | None = None,
) -> Any:
    """Reads a checkpoint as `load_safetensors` does, but prepared, and onto the devices.

    Each weight keeps its own format, so per-channel FP8 is "fp8_row". Only one tensor at a time is
    in host memory.

    Args:
        like: A pytree, which may be abstract. The result is that tree, with each leaf read from the
            name that `save_safetensors` gives it. A dense leaf takes a ScaledArray of its shape, or
            is cast to its dtype. Other tensors are left unread.
        sharding: One sharding, or a function `(key, shape) -> sharding`. With None, a tensor is
            placed as its leaf of `like` is, or else on the default device.
        swizzled_scales: As in `load_safetensors`.

    Raises:
        ValueError: As `load_safetensors` does, or naming all of `like` that is missing or differs.
    """
    path = Path(path).expanduser()
    entries = open_checkpoint(path, swizzled_scales)
    wanted = dict.fromkeys(entries) if like is None else by_name(named_leaves(like))
    if faults := [x for key in wanted if (x := _fault(key, wanted[key], entries.get(key)))]:
        raise ValueError(f"{path} does not fit `like`:\n  " + "\n  ".join(faults))
    readers = {key: _reader(entries[key], leaf, sharding) for key, leaf in wanted.items()}

    loaded = {}
    with progress_bar(f"Loading {path.name}", sum(entries[key].size for key in wanted)) as bar:
        for key, read in readers.items():
            # A transfer keeps its host memory until it ends.
            loaded[key] = jax.block_until_ready(read())
            bar.update(entries[key].size)
    if like is None:
        return loaded
    return jax.tree.unflatten(jax.tree.structure(like, is_scaled), loaded.values())


def _fault(key: str, like: Any, entry: Entry | None) -> str | None:
    if entry is None:
        return f"{key!r} is missing."
    if like is None:
        return None
    stored = entry.value
    if is_scaled(like):
        fits = is_scaled(stored) and _described(stored) == _described(like)
    elif is_random_key(like):
        fits = _described(stored) == _described(jax.eval_shape(jax.random.key_data, like))
    else:
        fits = stored.shape == tuple(like.shape)
    return None if fits else f"{key!r} is {_described(stored)}, not {_described(like)}."


def _described(x: Any) -> str:
    if not is_scaled(x):
        return f"{x.dtype}{list(x.shape)}"
    return f"{x.format}{list(x.shape)}{' blocked along axis -2' * x._transposed}"


def _reader(entry: Entry, like: Any, sharding: Any) -> Callable[[], Any]:
    """Checks the placement now, and reads later."""
    stored = entry.value
    layout = like._blocks.layout if is_scaled(like) and like._blocks.prepared else Layout.V2
    place = sharding(entry.key, stored.shape) if callable(sharding) else sharding
    try:
        places = _places(stored, _place_of(like) if place is None else place)
    except ValueError as error:
        raise ValueError(f"Cannot place {entry.key!r}, {_described(stored)}. {error}") from None

    def dense() -> jax.Array:
        assert isinstance(stored, Deferred)
        if like is not None and is_random_key(like):
            return jax.random.wrap_key_data(_put(stored.read(), *places), dtype=like.dtype)
        return _put(
            stored.read().astype((stored if like is None else like).dtype, copy=False), *places
        )

    def scaled() -> ScaledArray:
        leaves, tree = jax.tree.flatten(stored)
        placed = [_put(x.read(), to) for x, to in zip(leaves, places, strict=True)]
        q = jax.tree.unflatten(tree, placed)
        # A device interleaves much faster than the host would.
        blocks = q._blocks.with_layout(layout)
        if places[0] is not None:
            blocks = blocks.replace(values=jax.device_put(blocks.values, places[0]))
        return (like if is_scaled(like) else q)._with(blocks, q._transposed)

    return scaled if is_scaled(stored) else dense


def _put(x: np.ndarray, place: Any) -> jax.Array:
    return jax.device_put(x, place, may_alias=False)  # The CPU's array would be the file itself.


def _place_of(like: Any) -> Any:
    place = getattr(like._blocks.values if is_scaled(like) else like, "sharding", None)
    if not isinstance(place, NamedSharding):
        return place
    if is_scaled(like):
        spec = (*place.spec.partitions, *[None] * like.ndim)[: like.ndim]
        place = place.update(spec=PartitionSpec(*oriented(spec, like._transposed)))
    return place if isinstance(place.mesh, Mesh) else None if place.mesh.empty else place.spec


def _places(stored: Any, place: Any) -> list[Any]:
    """Where each leaf goes."""
    if isinstance(place, PartitionSpec):
        if jax.sharding.get_mesh().empty:
            raise ValueError(f"{place} needs a mesh: call `jax.set_mesh`, or pass a NamedSharding.")
        place = NamedSharding(jax.sharding.get_mesh(), place)
    if not isinstance(place, Sharding | jax.Device | None):
        raise TypeError(f"`sharding` must be or give a sharding, not {type(place).__name__}.")
    if not isinstance(place, NamedSharding):
        return [place] * len(jax.tree.leaves(stored))
    if is_scaled(stored):
        prepared = ScaledArray._wrap(stored._blocks.replace(layout=Layout.V2), stored._transposed)
        specs = jax.tree.leaves(prepared.partition_specs(place.spec, place.mesh))
        return [place.update(spec=spec) for spec in specs]
    if len(place.spec) > stored.ndim:
        raise ValueError(f"{place.spec} has too many entries. Pass a function as `sharding`.")
    place.shard_shape(stored.shape)
    return [place]
