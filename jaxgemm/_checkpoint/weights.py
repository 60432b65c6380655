"""The public function that reads a checkpoint onto the devices."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxgemm._checkpoint.contents import open_checkpoint
from jaxgemm._checkpoint.conversion import Conversion, Convert, Converted
from jaxgemm._checkpoint.entry import Entry
from jaxgemm._checkpoint.file import Deferred, with_progress
from jaxgemm._checkpoint.like import fault
from jaxgemm._checkpoint.placement import Place, reader
from jaxgemm._checkpoint.safetensors import Leaf, Quantized, named_leaves
from jaxgemm._spec.formats import F32
from jaxgemm._transform.arguments import is_array, is_quantized, leaves_with_paths
from jaxgemm._transform.packing import Packed


def load_weights(
    path: str | os.PathLike[str],
    *,
    like: object = None,
    convert: Convert | None = None,
    sharding: Place | Callable[[str, tuple[int, ...]], Place] = None,
    swizzled_scales: bool | None = None,
) -> Any:
    """Reads a checkpoint as `load_safetensors` does, but prepared, and onto the devices.

    Only one tensor at a time is in host memory. Unless `jax_enable_x64` is set, 64-bit tensors stay
    there as NumPy arrays, because a device would narrow them. One that has a sharding, and whose
    numbers 32 bits hold exactly, is placed.

    Args:
        path: A safetensors file, an index, or a model's folder with its shards and config.
        like: A pytree, which may be abstract. The result is that tree, with each leaf read from the
            name that `save_safetensors` gives it. A dense leaf takes a quantized weight of its
            shape, or a tensor that its dtype can hold. Other tensors are left unread.
        convert: Maps a dict of the tensors to the model's parameters, which are then the result.
            It is traced, sees a quantized weight as bf16 `[out, in]`, and may transpose, reshape,
            cast, slice, stack and concatenate those. `like` and `sharding` apply to its results.
        sharding: One sharding, or a function `(key, shape) -> sharding`. With None, a tensor is
            placed as its leaf of `like` is, or else on the default device.
        swizzled_scales: As in `load_safetensors`.

    Returns:
        The tensors by name, or else a tree with the structure of `like` or of `convert`'s result.

    Raises:
        FileNotFoundError: If the path or a shard is missing.
        TypeError: If `convert` is no function.
        ValueError: Where `load_safetensors` raises it, if leaves of `like` are missing or differ,
            or if `convert` does to a quantized weight what it cannot take. It names them.

    Examples:
        >>> w = jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4")
        >>> jaxgemm.save_safetensors("example.safetensors", {"up.weight": w})
        >>> jaxgemm.load_weights("example.safetensors")
        {'up.weight': ScaledArray('mxfp4', shape=(2, 64), prepared)}
        >>> jaxgemm.load_weights("example.safetensors", convert=lambda t: {"w": t["up.weight"].T})
        {'w': ScaledArray('mxfp4', shape=(64, 2), prepared).mT}
    """
    path = Path(path).expanduser()
    if convert is not None and not callable(convert):
        raise TypeError(f"`convert` must be a function of a dict of arrays, not {convert!r:.80}.")
    entries = open_checkpoint(path, swizzled_scales)
    tree, source, computed = like, str(path), dict[str, Converted]()
    if convert is not None:
        converted = Conversion(convert, entries, lambda x: reader(x, None, None)()).tree
        made: dict[str, Any] = named_leaves(
            pair for pair in leaves_with_paths(converted) if _is_parameter(pair[1])
        )
        computed = {key: x for key, x in made.items() if isinstance(x, Converted)}
        entries = {key: _entry_of(key, x) for key, x in made.items()}
        tree, source = converted if like is None else like, f"What `convert` makes of {path}"
    wanted: Mapping[str, Leaf | None] = (
        dict.fromkeys(entries) if like is None else named_leaves(leaves_with_paths(like))
    )

    def check(faults: Iterable[str | None]) -> None:
        if found := list(filter(None, faults)):
            raise ValueError(f"{source} does not fit `like`:\n  " + "\n  ".join(found))

    def placing(key: str, entry: Entry) -> Callable[[], Leaf]:
        place = sharding(key, entry.value.shape) if callable(sharding) else sharding
        return reader(entry, wanted[key], place)

    def compute(key: str) -> Leaf:
        entry = _entry_of(key, computed[key].make(getattr(wanted[key], "packing", None)))
        check([fault(key, wanted[key], entry)])
        return placing(key, entry)()

    # Until a parameter is computed, only its shape is known, and not its format.
    early = {key: _as_dense(x) if key in computed else x for key, x in wanted.items()}
    check(fault(key, x, entries.get(key)) for key, x in early.items())
    readers = {
        key: functools.partial(compute, key) if key in computed else placing(key, entries[key])
        for key in wanted
    }
    sizes = {key: computed.get(key, entries[key]).size for key in wanted}
    keys = with_progress(f"Loading {path.name}", sizes)
    # A transfer keeps its host memory until it ends.
    loaded = {key: jax.block_until_ready(readers[key]()) for key in keys}
    if like is None and convert is None:
        return loaded
    (leaves, structure), rest = jax.tree.flatten(tree, is_quantized), iter(loaded.values())
    filled = (x if like is None and not _is_parameter(x) else next(rest) for x in leaves)
    return jax.tree.unflatten(structure, filled)


def _as_dense(like: Leaf | None) -> Leaf | None:
    return jax.ShapeDtypeStruct(like.shape, F32) if isinstance(like, Quantized) else like


def _is_parameter(x: object) -> bool:
    return isinstance(x, Converted) or is_quantized(x) or is_array(x)


def _entry_of(key: str, x: Leaf | Converted) -> Entry:
    """One of `convert`'s results, as if a file held it."""

    def deferred(array: Any) -> Deferred:
        return Deferred(tuple(array.shape), array.dtype, lambda: array)

    if isinstance(x, Packed):
        return Entry(key, (), jax.tree.map(deferred, x.weight), x.packing)
    return Entry(key, (), jax.tree.map(deferred, x), is_unpacked=True)
