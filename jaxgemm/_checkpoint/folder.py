"""Finds a model's shards and its quantization config."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import NoReturn

from jaxgemm._checkpoint.conventions import NARROW
from jaxgemm._checkpoint.file import MAX_JSON_BYTES, File, Json, open_file, parse_object

_INDEX_SUFFIX = ".safetensors.index.json"
_INDEX = re.compile(r".*index.*\.json")
_MODEL_FILE = re.compile(r"model(-.*-of-.*)?\.safetensors")
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\.)\d+\.safetensors$")
# Configs in files of their own, with the method that each implies if it names none.
_CONFIG_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
}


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
        namesake = index.with_name(index.name.removesuffix(".index.json"))
        shards = {path / shard for shard in shard_of.values()}
        for whole in filter(Path.is_file, sorted({namesake, path / "model.safetensors"} - shards)):
            _refuse_two_models(whole, f"the shards that {index.name} names")
        return _open_indexed(index, shard_of)
    single = _choose(path, ".safetensors")
    if single is None:
        raise FileNotFoundError(f"{path} holds no .safetensors file.")
    if _ONE_OF_SEVERAL.search(single.name):
        raise FileNotFoundError(
            f"{single} is one of several shards, but model{_INDEX_SUFFIX} is missing. Download "
            "the whole model."
        )
    for shard in sorted(path.glob("model[-.]*[0-9]-of-[0-9]*.safetensors")):
        if single.name == "model.safetensors":
            _refuse_two_models(single, f"shards without their index, such as {shard.name}")
    return [open_file(single)]


def quantization_configs(path: Path, files: list[File]) -> list[Json]:
    """What the folder and the files' headers say about quantization."""
    configs = list(_configs_beside(path, files))
    headers = dict.fromkeys(file.metadata.get("quantization_config", "{}") for file in files)
    configs += (parse_object(text, "The header's quantization_config") for text in headers)
    for config in configs:
        if config and not isinstance(config, dict):
            raise ValueError(f"The quantization config must be a JSON object, not {config!r:.80}.")
    return list(filter(None, configs))


def _configs_beside(path: Path, files: list[File]) -> Iterator[Json]:
    tensors = [tensor for file in files for tensor in file.tensors.values()]
    has_qweight = any(x.name.endswith("qweight") for x in tensors)
    has_codes = any(
        (x.dtype in NARROW or x.name.endswith("_packed")) and len(x.shape) > 1 for x in tensors
    )
    # A dense file under another name, such as an adapter, is not what the config describes.
    is_model = path.is_dir() or _MODEL_FILE.fullmatch(path.name) or _INDEX.fullmatch(path.name)
    if not (is_model or has_qweight or has_codes):
        return
    folder = path if path.is_dir() else path.parent

    def read(name: str) -> Json:
        return _read_json(folder / name) if (folder / name).is_file() else {}

    models = [read("config.json")]
    for model in models:  # A multimodal model nests the configs of its parts.
        for key, value in model.items():
            if key in ("quantization_config", "compression_config"):
                yield value
            elif key.endswith("_config") and isinstance(value, dict):
                models.append(value)
    if modelopt := read("hf_quant_config.json"):
        section = modelopt.get("quantization", modelopt)
        yield {"quant_method": "modelopt"} | section if isinstance(section, dict) else section
    for name, method in _CONFIG_FILES.items():
        config = read(name) if has_qweight or has_codes else {}
        if config and (has_qweight or "quant_method" in config):
            yield {"quant_method": method} | config


def _choose(folder: Path, suffix: str) -> Path | None:
    names = (path.name for path in folder.glob(f"*{suffix}") if path.is_file())
    # macOS stores a file's attributes beside it, under the same name with this prefix.
    found = sorted(name for name in names if not name.startswith("._"))
    if f"model{suffix}" in found:
        return folder / f"model{suffix}"
    if len(found) > 1:
        raise ValueError(
            f"{folder} holds {found}, but neither model{_INDEX_SUFFIX} nor model.safetensors says "
            "which make up the model. Download the index, or pass one file."
        )
    return folder / found[0] if found else None


def _refuse_two_models(whole: Path, shards: str) -> NoReturn:
    """Either may be the newer one, and a copy or a download does not keep the files' dates."""
    raise ValueError(
        f"{whole.parent} holds two models: {whole.name}, and {shards}. Pass the path of that file "
        "or of the index, or remove the outdated model."
    )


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
    # Only the name is checked, because the Hugging Face cache links to files outside the folder.
    written = PureWindowsPath(shard)  # This class knows both kinds of slash, and drives.
    if written.anchor or ".." in written.parts:
        raise ValueError(f"{index.name} names the shard {shard!r}, which is outside the folder.")
    path = index.parent / shard
    if not os.path.isfile(path):
        raise FileNotFoundError(
            f"The shard {shard!r}, which {index.name} names, is missing from {index.parent}. "
            "Download it again."
        )
    return path


def _read_json(path: Path) -> Json:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path.name} is oversized: the limit is {MAX_JSON_BYTES} bytes.")
    return parse_object(path.read_bytes(), path.name)
