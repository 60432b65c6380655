"""What a checkpoint holds. Every check is made before any weight is read, so errors are quick."""

import warnings
from pathlib import Path

import numpy as np

from jaxgemm._checkpoint import conventions, folder, native, schemes
from jaxgemm._checkpoint.entry import Deferred, Entry
from jaxgemm._checkpoint.file import File
from jaxgemm._checkpoint.integer_configs import integer_scheme
from jaxgemm._checkpoint.integers import integer_weights
from jaxgemm._checkpoint.leftovers import check_leftovers


def open_checkpoint(path: Path, swizzled_scales: bool | None) -> dict[str, Entry]:
    if not isinstance(swizzled_scales, bool | np.bool_ | None):
        raise TypeError(f"`swizzled_scales` must be True, False or None, not {swizzled_scales!r}.")
    try:
        files = folder.open_shards(path)
        entries = _entries(path, files, bool(swizzled_scales))
    except ValueError as error:
        raise ValueError(f"Cannot load {path}. {error}") from None
    # That key is the only trace that ModelOpt's swizzling leaves, and plain exports have it too.
    in_doubt = swizzled_scales is None and any("quantization_config" in x.metadata for x in files)
    if in_doubt and any(map(conventions.may_be_swizzled, entries.values())):
        warnings.warn(
            f"The NVFP4 scales in {path} may be swizzled, and are read as plain. Pass "
            "swizzled_scales=True if ModelOpt exported them with enable_swizzle_layout, or False.",
            stacklevel=3,
        )
    return entries


def _entries(path: Path, files: list[File], swizzled: bool) -> dict[str, Entry]:
    entries = [x for file in files if native.is_native(file) for x in native.scaled_arrays(file)]
    if foreign := [file for file in files if not native.is_native(file)]:
        entries += _foreign_weights(path, foreign, swizzled)
    used = {part.name for entry in entries for part in entry.parts}
    for file in files:
        rest = (x for x in file.tensors.values() if x.name not in used)
        entries += (Entry(x.name, (x,), Deferred.of(x)) for x in rest)
    by_key: dict[str, Entry] = {}
    for entry in entries:
        other = by_key.setdefault(entry.key, entry)
        if other is not entry:
            raise ValueError(f"{other.parts[0]} and {entry.parts[0]} would both be {entry.key!r}.")
    return {key: by_key[key] for key in sorted(by_key)}


def _foreign_weights(path: Path, files: list[File], swizzled: bool) -> list[Entry]:
    tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
    configs = folder.quantization_configs(path, tensors)
    block, scheme = schemes.declared_block(configs), integer_scheme(configs)
    weights = list(integer_weights(tensors, scheme)) if scheme else []
    used = {part.name for entry in weights for part in entry.parts}
    rest = {name: tensor for name, tensor in tensors.items() if name not in used}
    schemes.check_files(files, rest)
    weights += conventions.quantized_weights(rest, block, swizzled)
    check_leftovers(tensors, weights)
    return weights
