"""What a checkpoint holds. Every check is made before any weight is read, so errors are quick."""

from pathlib import Path

import numpy as np

from jaxgemm._checkpoint import conventions, folder, native
from jaxgemm._checkpoint.configs import check_config, declared_block, integer_scheme
from jaxgemm._checkpoint.dialects import translated
from jaxgemm._checkpoint.entry import Entry
from jaxgemm._checkpoint.file import Deferred, File
from jaxgemm._checkpoint.integers import integer_weights
from jaxgemm._checkpoint.leftovers import check_leftovers, check_other_schemes


def open_checkpoint(path: Path, swizzled_scales: bool | None) -> dict[str, Entry]:
    if not isinstance(swizzled_scales, bool | np.bool_ | None):
        raise TypeError(f"`swizzled_scales` must be True, False or None, not {swizzled_scales!r}.")
    try:
        return _entries(path, folder.open_shards(path), swizzled_scales)
    except ValueError as error:
        raise ValueError(f"Cannot load {path}. {error}") from None


def _entries(path: Path, files: list[File], swizzled: bool | None) -> dict[str, Entry]:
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


def _foreign_weights(path: Path, files: list[File], swizzled: bool | None) -> list[Entry]:
    tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
    configs = list(map(translated, folder.quantization_configs(path, files)))
    for config in configs:
        check_config(config)
    scheme = integer_scheme(configs)
    weights = list(integer_weights(tensors, scheme)) if scheme else []
    used = {part.name for entry in weights for part in entry.parts}
    rest = {name: tensor for name, tensor in tensors.items() if name not in used}
    check_other_schemes(files, rest)
    weights += conventions.quantized_weights(rest, declared_block(configs), bool(swizzled))
    check_leftovers(tensors, weights)
    if swizzled is None:
        _check_not_swizzled(files, weights)
    return weights


def _check_not_swizzled(files: list[File], weights: list[Entry]) -> None:
    # ModelOpt writes its config into the header whenever it post-processes an export, whether or
    # not it swizzles the scales. Swizzling leaves no other trace.
    headers = (file.metadata for file in files)
    if any("quantization_config" in x or "swizzl" in str(x).lower() for x in headers):
        for entry in filter(conventions.may_be_swizzled, weights):
            raise ValueError(
                f"The NVFP4 scales {entry.parts[1]} may be swizzled, and the file does not say. "
                "Pass swizzled_scales=True if ModelOpt exported it with enable_swizzle_layout, and "
                "swizzled_scales=False otherwise."
            )
