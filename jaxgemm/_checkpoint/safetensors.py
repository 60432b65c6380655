"""The public functions that read checkpoints onto the host, and write them."""

import itertools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgemm._checkpoint import native
from jaxgemm._checkpoint.contents import open_checkpoint
from jaxgemm._checkpoint.entry import Entry
from jaxgemm._checkpoint.file import Deferred, with_progress, write_file
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._transform.arguments import leaves_with_paths
from jaxgemm._transform.packing import Packed

Quantized = ScaledArray | Packed
Leaf = np.ndarray | jax.Array | jax.ShapeDtypeStruct | Quantized


def load_safetensors(
    path: str | os.PathLike[str], *, swizzled_scales: bool | None = None
) -> dict[str, Any]:
    """Reads a checkpoint onto the host, with each quantized weight as a ScaledArray.

    The leaves are read-only and mapped from the file, until `jax.device_put` places them. 4-bit
    and packed values are unpacked into memory: `load_weights` avoids that.

    Args:
        path: A safetensors file, an index, or a model's folder with its shards and config.
        swizzled_scales: Whether another library stored its NVFP4 scales in 128x4 tiles, which a
            file does not record. None reads them as plain, and raises where they may not be.

    Returns:
        The tensors by name. Each quantized weight is one ScaledArray `[..., out, in]`, keyed
            `<prefix>.weight` (for gpt-oss, the name before `_blocks` or `.blocks`). Fused experts
            keep the name and shape of their unquantized tensor. Every other tensor is a NumPy
            array. What `save_safetensors` wrote comes back under its name, a `Packed` as one.

    Raises:
        FileNotFoundError: If the path or a shard is missing.
        ValueError: If a file is damaged, a scale tensor is missing, or the scheme is unknown
            or ambiguous.

    Examples:
        >>> w = jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4")
        >>> jaxgemm.save_safetensors("example.safetensors", {"w": w, "b": jnp.zeros(2)})
        >>> tensors = jaxgemm.load_safetensors("example.safetensors")
        >>> tensors["w"], tensors["b"]
        (ScaledArray('mxfp4', shape=(2, 64)), array([0., 0.], dtype=float32))
    """
    path = Path(path).expanduser()
    entries = open_checkpoint(path, swizzled_scales)
    keys = with_progress(f"Loading {path.name}", {key: x.size for key, x in entries.items()})
    return {key: _on_the_host(entries[key]) for key in keys}


def save_safetensors(path: str | os.PathLike[str], tensors: object) -> None:
    """Writes a pytree of arrays and ScaledArrays to one file, which loads again bit for bit.

    Args:
        path: The file, which appears whole or not at all. It replaces any that is there.
        tensors: A pytree of arrays, numbers and quantized weights. Each is named by its key path,
            joined with dots; an NNX variable's `value` is left out. Prepared arrays are written
            in their plain form, and random keys as their `key_data`.

    Raises:
        TypeError: If a leaf is abstract or none of those, or `tensors` is a lone array.
        ValueError: If two paths give the same name.

    Examples:
        >>> w = jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4")
        >>> jaxgemm.save_safetensors("example.safetensors", {"up": {"w": w, "b": jnp.zeros(2)}})
        >>> sorted(jaxgemm.load_safetensors("example.safetensors"))
        ['up.b', 'up.w']
    """
    if isinstance(tensors, Mapping):  # JAX would sort a dict, and knows few other mappings.
        branches = (leaves_with_paths({key: x}) for key, x in tensors.items())
        leaves = named_leaves(itertools.chain(*branches))
    else:
        leaves = named_leaves(leaves_with_paths(tensors))
    parts: list[tuple[str, Deferred]] = []
    for name, x in leaves.items():
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x)):
            raise TypeError(f"{name!r} is abstract, so it has no values to save.")
        if isinstance(x, Quantized):
            parts += native.parts_to_write(name, x.weight if isinstance(x, Packed) else x)
        else:
            assert not isinstance(x, jax.ShapeDtypeStruct)
            parts.append((name, Deferred.of(jax.random.key_data(x) if is_random_key(x) else x)))
    scaled = {name: x for name, x in leaves.items() if isinstance(x, Quantized)}
    write_file(Path(path).expanduser(), parts, native.metadata(scaled))


def _on_the_host(entry: Entry) -> Leaf:
    x = jax.tree.map(lambda leaf: leaf.read(), entry.value)
    if isinstance(x, ScaledArray):
        x = ScaledArray._wrap(x._blocks.plain(), x._transposed)
    return Packed(x, entry.packing) if entry.packing else x


def is_random_key(x: np.ndarray | jax.Array | jax.ShapeDtypeStruct) -> bool:
    """A file holds such an array's `key_data`."""
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def named_leaves(pairs: Iterable[tuple[tuple[object, ...], Any]]) -> dict[str, Leaf]:
    """Takes each array or quantized weight with its path, and joins that by dots."""
    named: dict[str, Leaf] = {}
    for path, node in pairs:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not path:
            raise TypeError("A lone array has no name. Put it in a dict, as in {'weight': w}.")
        if isinstance(node, int | float):
            node = np.asarray(node)
        if not (isinstance(node, Quantized) or (hasattr(node, "shape") and hasattr(node, "dtype"))):
            raise TypeError(
                f"{name!r} is a {type(node).__name__}, not an array, a number or a ScaledArray. "
                "Replace it by None, which is left out."
            )
        if name in named:
            raise ValueError(f"Two paths in the tree both give the name {name!r}. Rename a key.")
        named[name] = node
    return named
