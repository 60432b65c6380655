"""Checks a quantization config, and reads what it says about integer weights.

A setting that we do not know may change the numbers, so it raises. One that is null, false or empty
is switched off, and passes whatever its name.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from jaxgemm._checkpoint.file import Json

Block = tuple[int, int]

_INTEGER_METHODS = ("gptq", "awq")
_METHODS = ("fp8", "fbgemm_fp8", "mxfp4", "mxfp8", "modelopt", "compressed-tensors")
_FP8_BLOCKS = ([128, 128], [1, 128], [1, 32], [32, 32])
_GROUP_SIZES = (None, -1, 16, 32, 128)
# These hold more settings: either directly, or for each of several layers.
_SECTIONS = ("weights", "sparsity_config")
_LAYER_SECTIONS = ("config_groups", "quantized_layers", "dynamic", "extra_config")

_HARMLESS = re.compile(
    r"""(?x)
    # Which layers are quantized, and to what type. The tensors themselves show that.
    ignore(d_layers|_patterns)? | exclude(_modules)? | skip_modules | targets | lm_head
    | modules_(to_(not_)?convert|in_block_to_quantize) | (to_)?quant_block_(names|list)
    | block_name_to_quantize | packed_modules_mapping | (scale|zp)_dtype | weight_per_tensor
    | (num_)?bits | is_checkpoint_\w+_serialized | use_mxfp8
    | global_(compression_ratio|sparsity) | sparsity_structure
    # How activations and the KV cache are quantized at run time.
    | (in|out)put_activations | activation_(scheme|scale_ub) | dynamic | kv_cache_\w+
    | act_(bits|data_type|dynamic|group_size|per_tensor|sym) | static_(kv|attention)_\w+
    # How the writer calibrated.
    | calib\w+ | dataset | tokenizer | pad_token_id | (model_)?seqlen | n_?samples | seed
    | batch_size | train_bs | damp_\w+ | true_sequential | act_group_aware | hyb_act | mse
    | observer(_kwargs)? | iters | (minmax_)?lr | amp | gradient_accumulate_steps | duo_scaling
    | enable_(\w+_tuning|quanted_input|alg_ext|torch_compile) | use_quant_input
    | low_gpu_mem_usage | pack_impl | device | supported_types
    | cache_block_outputs | module_name_preceding_first_block | quantization_status
    # Which kernels another library runs.
    | (use|disable)_exllama(v2)? | exllama_config | use_cuda_fp16 | max_input_length
    | do_fuse | fuse_max_seq_len | modules_to_fuse | dequantize | run_compressed
    | use_optimized_inference | registry_requires_subclass
    # Where the file came from.
    | (autoround_|transformers_)?version | producer | provider | meta | quant_method
    | model_(name_or_path|file_base_name) | _?(author|comment|description|license|note|remark)s?
    """
)
_UNSUPPORTED = {
    "rotat|spinquant|hadamard|transform_config": "rotated weights",
    "weight_scale_semantics": "GPTQModel's inverse FP8 scales",
    "is_marlin_format": "the 'marlin' layout",
}

# For each setting that we understand: what to call another value, and the values that we read.
_Choices = dict[str, tuple[str, str]]
_ANY_VALUE = "", "(?s).*"
_ELEMENT = "{} values", r"(float8_|fp8_)?e(4m3(fn)?|5m2)|(mx|nv)?fp[48]"
_ALGORITHM = (
    "the {} algorithm",
    r"(w\da\d+_)?(mx|nv)?fp[48](_fp8|_pb(_wo|_real)?|_per_channel_per_token|_block_scales)?"
    r"|mixed_precision",
)
_COMMON_CHOICES: _Choices = {
    **dict.fromkeys(("group_size", "weight_block_size", "block_structure"), _ANY_VALUE),
    **dict.fromkeys(("sym", "symmetric"), _ANY_VALUE),
    **dict.fromkeys(
        ("fmt", "expert_dtype", "store_dtype", "routed_experts_quant_method"), _ELEMENT
    ),
    **dict.fromkeys(("quant_algo", "moe_quant_algo"), _ALGORITHM),
    "mxfp4_block_size": ("MXFP4 in blocks of {}", "32"),
    "scale_fmt": ("{} scales", "u?e8m0|float(32)?|fp32"),
    "type": ("{} values", "int|float"),
    "data_type": ("{} values", "(mx_|nv_)?fp[48]?"),
    "strategy": ("scaling by {}", "tensor|channel|group|block|tensor_group|attn_head"),
    "actorder": ("the {} column order", "weight|static|group|dynamic|true"),
    "format": (
        "the {} layout",
        "dense|mixed-precision|(int|float|naive|mxfp8|((nv|mx)fp4-)?pack)-quantized",
    ),
}
_INTEGER_CHOICES: _Choices = {
    **dict.fromkeys(("group_size", "q_group_size", "w_bit", "sym", "zero_point"), _ANY_VALUE),
    **dict.fromkeys(("desc_act", "static_groups"), _ANY_VALUE),
    "data_type": ("{} values", "int(_a?sym)?"),
    "method": ("the {} method", "gptq|awq"),
    "pack_dtype": ("words of {}", r"(torch\.)?int32"),
    "pack_method": ("the {} nibble order", "reorder"),
    "backend": ("the {} layout", "(?!llm-awq).*"),
}
_LAYOUT_KEYS = "format", "checkpoint_format"
_CHOICES = {
    "gptq": _INTEGER_CHOICES | dict.fromkeys(_LAYOUT_KEYS, ("the {} layout", "gptq(_v2)?")),
    "awq": _INTEGER_CHOICES | dict.fromkeys((*_LAYOUT_KEYS, "version"), ("the {} layout", "gemm")),
}


def refuse(scheme: str, evidence: str) -> NoReturn:
    raise ValueError(
        f"Unsupported quantization scheme, {scheme}: {evidence}. jaxgemm reads FP8, MXFP8, MXFP4 "
        "and NVFP4 weights, and 4-bit or 8-bit integers from GPTQ, AWQ, AutoRound and "
        "compressed-tensors with their config. Use such a release of the model, or `quantize` a "
        "bf16 one."
    )


def _method_of(config: Json) -> str:
    if method := config.get("quant_method"):
        return str(method).lower()
    if "quant_algo" in config:
        return "modelopt"
    # MLX names no method. Beside these keys, it has only a section for each special layer.
    keys = {key for key, value in config.items() if not isinstance(value, dict | bool)}
    is_mlx = keys - {"mode"} == {"bits", "group_size"}
    refuse("MLX" if is_mlx else "unnamed", "the config has no quant_method")


def _sections(config: Json) -> list[Json]:
    """The config, and each set of settings within it that applies to quantized weights."""
    found = [config]
    for section in found:
        # AutoRound lists the layers that it leaves dense as layers of 16 or 32 bits.
        found += (
            x for x in _inner(section) if isinstance(x, dict) and x.get("bits") not in (16, 32)
        )
    return found


def _inner(section: Json) -> Iterator[object]:
    yield from map(section.get, _SECTIONS)
    for layers in map(section.get, _LAYER_SECTIONS):
        yield from layers.values() if isinstance(layers, dict) else ()


def check_config(config: Json) -> None:
    method = _method_of(config)
    if method not in _METHODS + _INTEGER_METHODS:
        refuse(method.upper()[:40], f"the config's quant_method is {method!r:.40}")
    for section in _sections(config):
        _check_settings(section, _CHOICES.get(method, _COMMON_CHOICES))
        if method not in _INTEGER_METHODS and section.get("type") != "int":
            _check_floats(section)


def _check_settings(section: Json, choices: _Choices) -> None:
    settings = {key: value for key, value in section.items() if value}
    for pattern, scheme in _UNSUPPORTED.items():
        for key in filter(re.compile(pattern).search, settings):
            refuse(scheme, f"the config's {key:.40} is {settings[key]!r:.40}")
    for key, value in settings.items():
        is_section = key in _SECTIONS + _LAYER_SECTIONS and isinstance(value, dict)
        if key in choices:
            scheme, readable = choices[key]
            if not re.fullmatch(readable, text := str(value).lower()):
                refuse(scheme.format(f"{text!r:.40}"), f"the config's {key} is {value!r:.40}")
        elif not (is_section or _HARMLESS.fullmatch(key)):
            raise ValueError(
                f"The quantization config sets {key!r:.60} to {value!r:.80}, which jaxgemm does "
                "not know, so the weights might be read wrongly. If it changes neither how they "
                "are decoded nor how they are used, remove it from the config."
            )


def _check_floats(section: Json) -> None:
    if section.get("symmetric") is False:
        refuse("asymmetric", "the config's float weights are not symmetric")
    if section.get("group_size") not in _GROUP_SIZES:
        refuse("another block size", f"the config's group_size is {section['group_size']!r:.40}")
    for key in ("weight_block_size", "block_structure"):
        if (size := section.get(key)) not in (None, *_FP8_BLOCKS):
            refuse(
                "another block size", f"the config's {key} is {size!r:.40}, not in {_FP8_BLOCKS}"
            )


def declared_block(configs: list[Json]) -> Block | None:
    """The block size that checked configs give all FP8 weights, if they give one."""
    sizes = (x["weight_block_size"] for x in configs if x.get("weight_block_size"))
    return next(((int(rows), int(cols)) for rows, cols in sizes), None)


class Grouping(NamedTuple):
    bits: int
    size: int | None  # None means a whole row, or the whole matrix.
    is_symmetric: bool
    is_reordered: bool = False  # Whether each group's columns are scattered along the row.


class Scheme(NamedTuple):
    method: str
    # Each layer has one of these. Its shapes say which, so no config's pattern is ever matched.
    groupings: frozenset[Grouping]
    gptq_format: str | None = None  # "gptq" stores each zero point less one, "gptq_v2" as it is.
    keeps_every_zero: bool = True  # In the former, AutoGPTQ damages the words that hold a 0.


def integer_scheme(configs: list[Json]) -> Scheme | None:
    """The configs have passed `check_config`."""
    methods = set(map(_method_of, configs))
    if methods.intersection(_INTEGER_METHODS):
        if len(methods) > 1:
            raise ValueError(f"The configs name different methods, {sorted(methods)}. Remove one.")
        return _gptq(configs) if "gptq" in methods else _awq(_merged(configs))
    groupings = set()
    for config in configs:
        for weights in (x for x in _sections(config) if x.get("type") == "int"):
            if _method_of(config) != "compressed-tensors":
                refuse("integer weights", f"the config's quant_method is {_method_of(config)!r}")
            groupings.add(_compressed(weights))
    return Scheme("compressed-tensors", frozenset(groupings)) if groupings else None


def _merged(configs: list[Json]) -> Json:
    """Each setting comes from the first config that has it."""
    return {key: x for config in reversed(configs) for key, x in config.items() if x is not None}


def _grouping(
    scheme: str, bits: object, size: object, symmetric: object, reordered: object = False
) -> Grouping:
    if type(bits) is not int or bits not in (4, 8):
        refuse(f"{scheme} of {bits!r:.20} bits", "the config must give 4 or 8")
    if size is not None and (type(size) is not int or (size < 1 and size != -1)):
        refuse(f"{scheme} in groups of {size!r:.20}", "the config must give a size, or -1")
    return Grouping(bits, None if size == -1 else size, symmetric is not False, bool(reordered))


def _gptq(configs: list[Json]) -> Scheme:
    config = _merged(configs)
    layers = [config | section for section in _sections(config)]
    keys = "checkpoint_format", "format"
    named = {str(x[key]).lower() for x in configs + layers for key in keys if x.get(key)}
    if len(named) > 1:
        raise ValueError(
            "The configs name both 'gptq' and 'gptq_v2' as the format, whose zero points differ by "
            "one. Correct config.json or quantize_config.json."
        )

    def grouping(layer: Json) -> Grouping:
        reordered = layer.get("desc_act") and not layer.get("static_groups")
        return _grouping(
            "GPTQ", layer.get("bits"), layer.get("group_size"), layer.get("sym"), reordered
        )

    writer = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})", str(config.get("meta")))
    keeps_every_zero = writer is not None and tuple(map(int, writer.groups())) >= (0, 9)
    return Scheme(
        "gptq", frozenset(map(grouping, layers)), min(named, default=None), keeps_every_zero
    )


def _awq(config: Json) -> Scheme:
    bits = config.get("bits", config.get("w_bit"))
    if bits != 4:
        refuse(f"AWQ of {bits!r:.20} bits", "the config must give 4")
    size = config.get("group_size", config.get("q_group_size"))
    return Scheme("awq", frozenset([_grouping("AWQ", bits, size, False)]))


def _compressed(weights: Json) -> Grouping:
    strategy = weights.get("strategy")
    if strategy not in (None, "group", "channel", "tensor"):
        refuse(f"integer weights scaled by {strategy!r:.40}", "that is the config's strategy")
    size = None if strategy in ("channel", "tensor") else weights.get("group_size")
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    return _grouping(
        "integer weights", weights.get("num_bits"), size, weights.get("symmetric"), reordered
    )
