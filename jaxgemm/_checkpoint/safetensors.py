"""The public functions that read and write checkpoints."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgemm._checkpoint import conventions, folder, native, schemes
from jaxgemm._checkpoint.conventions import Entry
from jaxgemm._checkpoint.progress import progress_bar
from jaxgemm._checkpoint.write import Pending, write_file
from jaxgemm._scaled_array import ScaledArray


def load_safetensors(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a safetensors file, or a model folder with its shards, index and config.

    Each quantized weight becomes one ScaledArray `[..., out, in]`, keyed `<prefix>.weight` (for
    gpt-oss, the name before `_blocks` or `.blocks`). Every other tensor is a NumPy array.

    The leaves stay on the host, read-only and mapped from the file, until `jax.device_put` places
    them. FP4 values are unpacked into memory, because NumPy holds one to a byte.

    Raises:
        FileNotFoundError: The path or a shard is missing.
        ValueError: A file is damaged, a scale tensor is missing, or the scheme is unknown.
    """
    path = Path(path).expanduser()
    try:
        entries = _entries(path)
    except ValueError as error:
        raise ValueError(f"Cannot load {path}. {error}") from None
    sizes = [sum(part.data.size for part in entry.parts) for entry in entries]
    loaded = {}
    with progress_bar(f"Loading {path.name}", sum(sizes)) as bar:
        for entry, size in zip(entries, sizes, strict=True):
            loaded[entry.key] = entry.build()
            bar.update(size)
    return loaded


def save_safetensors(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Writes arrays and ScaledArrays to one file, which `load_safetensors` reads bit for bit.

    The file appears whole or not at all. Prepared arrays are written in their plain form.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"`tensors` must map names to arrays, not be a {type(tensors).__name__}.")
    pending: list[Pending] = []
    for key, value in tensors.items():
        if not isinstance(key, str):
            raise TypeError(f"Tensor names must be strings, not {key!r}.")
        if isinstance(value, ScaledArray):
            pending += native.parts_to_write(key, value)
        elif isinstance(value, jax.Array | np.ndarray | np.generic):
            pending.append(Pending.of(key, value))
        else:
            raise TypeError(
                f"{key!r} is a {type(value).__name__}, not an array or a ScaledArray. Flatten "
                "nested dicts into dotted names, and convert numbers with `np.asarray`."
            )
    scaled = {key: value for key, value in tensors.items() if isinstance(value, ScaledArray)}
    write_file(Path(path).expanduser(), pending, native.metadata(scaled))


def _entries(path: Path) -> list[Entry]:
    """Makes every check before any weight is read, so that errors are quick."""
    files = folder.open_shards(path)
    entries = [x for file in files if native.is_native(file) for x in native.scaled_arrays(file)]
    foreign = [file for file in files if not native.is_native(file)]
    if foreign:
        tensors = {name: tensor for file in foreign for name, tensor in file.tensors.items()}
        block = schemes.declared_block(folder.quantization_configs(path))
        schemes.check_files(foreign, tensors)
        entries += conventions.quantized_weights(tensors, block)

    used = {part.name for entry in entries for part in entry.parts}
    for file in files:
        entries += (
            Entry(x.name, (x,), x.array) for x in file.tensors.values() if x.name not in used
        )
    by_key: dict[str, Entry] = {}
    for entry in entries:
        other = by_key.setdefault(entry.key, entry)
        if other is not entry:
            raise ValueError(f"{other.parts[0]} and {entry.parts[0]} would both be {entry.key!r}.")
    return [by_key[key] for key in sorted(by_key)]
