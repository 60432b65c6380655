"""Finds a model's shards and its quantization config."""

import os
import re
import warnings
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any

from jaxgemm._checkpoint.file import MAX_JSON_BYTES, File, open_file, parse_object
from jaxgemm._checkpoint.native import is_native

_INDEX_SUFFIX = ".safetensors.index.json"
_INDEX = re.compile(r".*index.*\.json")
_MODEL_FILE = re.compile(r"model(-.*-of-.*)?\.safetensors")
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\.)\d+\.safetensors$")


def open_shards(path: Path) -> list[File]:
    """Opens a file, or all the shards of an index or a folder. No tensor is in two of them."""
    if path.is_file():
        is_index = _INDEX.fullmatch(path.name)
        return _open_indexed(path, _weight_map(path)) if is_index else [open_file(path)]
    if not path.is_dir():
        raise FileNotFoundError(f"There is no file or model folder at {path}.")
    index = _choose(path, _INDEX_SUFFIX)
    if index is not None:
        shard_of = _weight_map(index)
        _check_no_rival(index, shard_of)
        return _open_indexed(index, shard_of)
    single = _choose(path, ".safetensors")
    if single is None:
        raise FileNotFoundError(f"{path} holds no .safetensors file.")
    if _ONE_OF_SEVERAL.search(single.name):
        raise FileNotFoundError(
            f"{single} is one of several shards, but model{_INDEX_SUFFIX} is missing. Download "
            "the whole model."
        )
    return [open_file(single)]


def quantization_configs(path: Path, tensors: Collection[str]) -> list[Any]:
    """What the folder says about quantization. A file has a config only if it is the model's."""
    has_qweight = any(name.endswith("qweight") for name in tensors)  # Such files have any name.
    is_named_so = _MODEL_FILE.fullmatch(path.name) or _INDEX.fullmatch(path.name)
    if not (path.is_dir() or is_named_so or has_qweight):
        return []
    folder = path if path.is_dir() else path.parent
    configs = []
    if (folder / "config.json").is_file():
        model = _read_json(folder / "config.json")
        for section in (model, model.get("text_config")):
            if isinstance(section, dict):
                configs += [section.get("quantization_config"), section.get("compression_config")]
    if (folder / "hf_quant_config.json").is_file():
        modelopt = _read_json(folder / "hf_quant_config.json")
        section = modelopt.get("quantization", modelopt)
        configs.append(
            {"quant_method": "modelopt"} | section if isinstance(section, dict) else section
        )
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if has_qweight and (folder / name).is_file():
            configs.append({"quant_method": method} | _read_json(folder / name))
    return [config for config in configs if config]


def _choose(folder: Path, suffix: str) -> Path | None:
    names = (path.name for path in folder.glob(f"*{suffix}") if path.is_file())
    found = sorted(name for name in names if not name.startswith("._"))  # macOS's attributes.
    if f"model{suffix}" in found:
        return folder / f"model{suffix}"
    if len(found) > 1:
        raise ValueError(
            f"{folder} holds {found}, but neither model{_INDEX_SUFFIX} nor model.safetensors says "
            "which make up the model. Download the index, or pass one file."
        )
    return folder / found[0] if found else None


def _check_no_rival(index: Path, shard_of: dict[str, str]) -> None:
    """A whole model beside the shards may be the newer or the older of the two."""
    shards = {index.parent / shard for shard in shard_of.values()}
    namesake = index.with_name(index.name.removesuffix(".index.json"))
    for rival in filter(Path.is_file, {namesake, index.with_name("model.safetensors")} - shards):
        message = (
            f"{index.parent} holds two models: {rival.name}, and the shards that {index.name} "
            "names. Pass the path of that file or of that index, or remove the outdated one."
        )
        if is_native(open_file(rival)):
            raise ValueError(message)
        if rival == namesake:  # Some models are published both ways.
            warnings.warn(f"{message} The shards are read.", stacklevel=5)


def _weight_map(index: Path) -> dict[str, str]:
    shard_of = _read_json(index).get("weight_map")
    if not (
        isinstance(shard_of, dict)
        and shard_of
        and all(isinstance(shard, str) for shard in shard_of.values())
    ):
        raise ValueError(f"{index.name} needs a weight_map from tensor names to shard files.")
    return shard_of


def _open_indexed(index: Path, shard_of: dict[str, str]) -> list[File]:
    paths = {shard: _shard_path(index, shard) for shard in sorted(set(shard_of.values()))}
    files = {shard: open_file(path) for shard, path in paths.items()}
    for name, shard in shard_of.items():
        if name not in files[shard].tensors:
            raise ValueError(f"{name!r} is missing from {shard}, where {index.name} puts it.")
    holder: dict[str, str] = {}
    for shard, file in files.items():
        for name in file.tensors:
            if holder.setdefault(name, shard) != shard:
                raise ValueError(f"{name!r} is in two shards, {holder[name]} and {shard}.")
    return list(files.values())


def _shard_path(index: Path, shard: str) -> Path:
    # By name alone, because the Hugging Face cache links every shard to a file outside the folder.
    written = PureWindowsPath(shard)  # Knows both kinds of slash, and drives.
    if written.anchor or ".." in written.parts:
        raise ValueError(f"{index.name} names the shard {shard!r}, which is outside the folder.")
    path = index.parent / shard
    if not os.path.isfile(path):
        raise FileNotFoundError(
            f"The shard {shard!r}, which {index.name} names, is missing from {index.parent}. "
            "Download it again."
        )
    return path


def _read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path.name} is oversized: the limit is {MAX_JSON_BYTES} bytes.")
    return parse_object(path.read_bytes(), path.name, unique_keys=False)
