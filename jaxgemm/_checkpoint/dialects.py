"""Rewrites the configs of writers that store a known layout under a method of their own.

Whatever a translation does not use stays in the config, where an unknown setting raises.
"""

import re

from jaxgemm._checkpoint.configs import refuse
from jaxgemm._checkpoint.file import Json

# Which method and version of GPTQ each of AutoRound's packings is. None leaves it to the tensors.
_AUTO_ROUND: dict[str | None, tuple[str, str | None]] = {
    None: ("gptq", None),
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq:exllamav2"), ("gptq", "gptq")),
    **dict.fromkeys(
        ("auto_round", "auto_round:gptqmodel", "auto_round:exllamav2"), ("gptq", "gptq_v2")
    ),
    "auto_round:auto_awq": ("awq", "gemm"),
}
# These say how Quark calibrated, or what happens to activations and the KV cache at run time.
_QUARK_HARMLESS = re.compile(
    r"quant_mode|softmax_quant_spec|kv_cache_\w+|min_kv_scale|(in|out)put_tensors|target_device"
    r"|pack_method|weight_merge_groups"  # They order and merge only integers, or equal scales.
    r"|qscheme|symmetric|round_method|scale_(type|calculation_mode)|zero_point_type|observer_cls"
    r"|enable_buffer_reuse|max_input_numel"
)
_QUARK_FOLDED = re.compile(r"awq|gpt\w*q|qronos|(auto)?smooth(quant)?")


def translated(config: Json) -> Json:
    method = str(config.get("quant_method")).lower()
    if method in ("awq_marlin", "gptq_marlin"):  # Only the name of the kernel is Marlin's.
        return config | {"quant_method": method.removesuffix("_marlin")}
    if method.removeprefix("intel/") in ("auto-round", "auto_round"):
        return _auto_round(dict(config))
    return _quark(config) if method == "quark" else config


def _auto_round(config: Json) -> Json:
    older = config.pop("backend", None)
    packing = config.pop("packing_format", None) or (None if older == "auto" else older)
    if not isinstance(packing, str | None) or packing not in _AUTO_ROUND:
        refuse(f"AutoRound's {packing!r:.60} layout", "that is the config's packing_format")
    method, format = _AUTO_ROUND[packing]
    return config | {"quant_method": method, "checkpoint_format": format}


def _quark(config: Json) -> Json:
    """The tensors show which of the float formats each layer has."""
    config = _without_harmless(config, "the config")
    for algorithm in _as_list(config.pop("algo_config", None)):
        name = algorithm.get("name") if isinstance(algorithm, dict) else algorithm
        if not _QUARK_FOLDED.fullmatch(str(name).lower()):
            refuse(f"Quark's {name!r:.40}", "that algorithm may have rotated the weights")
    export = _without_harmless(config.pop("export", None), "export")
    if (stored := export.pop("weight_format", "real_quantized")) != "real_quantized":
        refuse(f"Quark's {stored!r:.40} export", "that is the config's weight_format")
    layers = [config.pop("global_quant_config", None)]
    for key in ("layer_quant_config", "layer_type_quant_config"):
        layers += _without_harmless(config.pop(key, None), key).values()
    groups = {str(i): _quark_layer(layer) for i, layer in enumerate(layers)}
    return config | export | {"quant_method": "mxfp4", "config_groups": groups}


def _quark_layer(layer: object) -> Json:
    layer = _without_harmless(layer, "a layer's settings")
    if not (given := layer.pop("weight", None)):
        return layer
    if isinstance(given, list):
        refuse("Quark's weights in several stages", f"the config's weight is {given!r:.80}")
    weight = _without_harmless(given, "weight")
    dtype, axis = weight.pop("dtype", None), weight.pop("ch_axis", None)
    if dtype not in ("fp4", "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16"):
        refuse(f"Quark's {dtype!r:.40} weights", "that is the config's dtype")
    # A square weight's shapes would not show that its scales follow another axis.
    if axis not in {"per_group": (-1, 1), "per_channel": (0,)}.get(given.get("qscheme"), (axis,)):
        refuse(f"scales along axis {axis!r:.20}", "that is the config's ch_axis")
    names = {"scale_format": "scale_fmt", "block_size": "block_structure", "is_dynamic": "dynamic"}
    return layer | {"weights": {names.get(key, key): x for key, x in weight.items()}}


def _without_harmless(section: object, name: str) -> Json:
    if section and not isinstance(section, dict):
        raise ValueError(f"In Quark's config, {name} must be a JSON object, not {section!r:.80}.")
    pairs = section.items() if isinstance(section, dict) else ()
    return {key: x for key, x in pairs if not _QUARK_HARMLESS.fullmatch(key)}


def _as_list(x: object) -> list[object]:
    return x if isinstance(x, list) else [x] if x else []
