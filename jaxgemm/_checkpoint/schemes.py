"""Refuses the quantization schemes whose tensors would otherwise be misread."""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

from jaxgemm._checkpoint.file import File, Tensor

Block = tuple[int, int]

_METHODS = ("fp8", "fbgemm_fp8", "mxfp4", "mxfp8", "modelopt", "compressed-tensors", "gptq", "awq")
_FP8_BLOCKS = ([128, 128], [1, 128], [1, 32])
_GROUP_SIZES = (None, -1, 16, 32, 128)
# By how a tensor's name ends.
_TELLTALES = {
    ".qweight": "GPTQ or AWQ without its config beside it",
    ".qzeros": "GPTQ or AWQ without its weight",
    ".weight_g_idx": "reordered columns of unknown weights",
    "pre_quant_scale": "AWQ or SmoothQuant",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".W_q": "HQQ",
    ".q_weight": "EXL2",
    ".bitmask": "compressed-tensors sparsity",
    ".comfy_quant": "ComfyUI, which orders nibbles and scales differently",
    "input_rotation": "rotated weights",
    "output_rotation": "rotated weights",
    "hadamard_matrix": "rotated weights",
}


def refuse(scheme: str, evidence: str) -> NoReturn:
    raise ValueError(
        f"Unsupported quantization scheme, {scheme}: {evidence}. jaxgemm reads FP8, MXFP8, MXFP4 "
        "and NVFP4 weights, and 4-bit or 8-bit integers from GPTQ, AWQ and compressed-tensors with "
        "their config. Use such a release of the model, or `quantize` a bf16 one."
    )


def check_files(files: list[File], tensors: dict[str, Tensor]) -> None:
    if any("_quantization_metadata" in file.metadata for file in files):
        refuse(_TELLTALES[".comfy_quant"], "the header has _quantization_metadata")
    for name, tensor in tensors.items():
        for ending, scheme in _TELLTALES.items():
            if f".{name}".endswith(ending):
                refuse(scheme, f"there is a tensor {tensor}")
        if name.endswith(("weight_zero_point", "proj_zero_point")) and tensor.data.any():
            refuse("asymmetric", f"{tensor} is not zero")
        if tensor.dtype == "U32" and f"{name.removesuffix('weight')}scales" in tensors:
            refuse("MLX", f"there is a tensor {tensor}")


def declared_block(configs: list[Any]) -> Block | None:
    """Checks the configs. Returns the block that they give all FP8 weights, if they give one."""
    block = None
    for config in configs:
        if not isinstance(config, dict):
            raise ValueError(f"The quantization config must be a JSON object, not {config!r:.80}.")
        _check_method(config)
        for weights in () if method_of(config) in ("gptq", "awq") else weight_settings(config):
            if weights.get("type") != "int":
                _check_floats(weights)
        size = config.get("weight_block_size")
        if size is not None:
            _check_block("weight_block_size", size)
            block = (int(size[0]), int(size[1]))
    return block


def method_of(config: dict[str, Any]) -> str:
    return str(config.get("quant_method", "modelopt" if config.get("quant_algo") else None)).lower()


def _check_method(config: dict[str, Any]) -> None:
    method, algorithm = method_of(config), config.get("quant_algo")
    if method not in _METHODS:
        refuse(method.upper()[:40], f"the config's quant_method is {method!r:.40}")
    if re.search("AWQ|INT|SVD|SQ", str(algorithm)):
        refuse(str(algorithm)[:40], "that is the config's quant_algo")
    for key in ("transform_config", "rotation"):
        if config.get(key):
            refuse("rotated weights", f"the config has a {key}")


def weight_settings(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    groups = config.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            yield group["weights"]


def _check_floats(weights: dict[str, Any]) -> None:
    if weights.get("symmetric") is False:
        refuse("asymmetric", "the config's float weights are not symmetric")
    if weights.get("group_size") not in _GROUP_SIZES:
        refuse("another block size", f"the config's group_size is {weights['group_size']!r:.40}")
    if weights.get("block_structure") is not None:
        _check_block("block_structure", weights["block_structure"])


def _check_block(key: str, size: Any) -> None:
    if size not in _FP8_BLOCKS:
        refuse("another block size", f"the config's {key} is {size!r:.40}, not in {_FP8_BLOCKS}")
