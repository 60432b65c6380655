"""What the configs of GPTQ, AWQ and compressed-tensors say about integer weights."""

import re
from typing import Any, NamedTuple

from jaxgemm._checkpoint.schemes import method_of, refuse, weight_settings


class Grouping(NamedTuple):
    bits: int
    size: int | None  # None: a whole row, or the whole matrix.
    is_symmetric: bool


class Scheme(NamedTuple):
    method: str
    # Each layer has one of these. Its shapes say which, so no config's pattern is ever matched.
    groupings: frozenset[Grouping]
    stores_zeros_less_one: bool = False  # GPTQ's first version.
    keeps_every_zero: bool = True  # In that version, AutoGPTQ damages the words that hold a 0.


def integer_scheme(configs: list[dict[str, Any]]) -> Scheme | None:
    methods = set(map(method_of, configs))
    if methods & {"gptq", "awq"}:
        if len(methods) > 1:
            raise ValueError(f"The configs name different methods, {sorted(methods)}. Remove one.")
        return _gptq(configs) if "gptq" in methods else _awq(_merged(configs))
    groupings = set()
    for config in configs:
        for weights in (x for x in weight_settings(config) if x.get("type") == "int"):
            if method_of(config) != "compressed-tensors":
                refuse("integer weights", f"the config's quant_method is {method_of(config)!r}")
            groupings.add(_compressed(config, weights))
    return Scheme("compressed-tensors", frozenset(groupings)) if groupings else None


def _merged(configs: list[dict[str, Any]]) -> dict[str, Any]:
    """The first that has a setting gives it."""
    return {key: x for config in reversed(configs) for key, x in config.items() if x is not None}


def _grouping(scheme: str, bits: Any, size: Any, is_symmetric: Any) -> Grouping:
    if type(bits) is not int or bits not in (4, 8):
        refuse(f"{scheme} of {bits!r:.20} bits", "the config must give 4 or 8")
    if size is not None and (type(size) is not int or (size < 1 and size != -1)):
        refuse(f"{scheme} in groups of {size!r:.20}", "the config must give a size, or -1")
    return Grouping(bits, None if size == -1 else size, is_symmetric is not False)


def _gptq(configs: list[dict[str, Any]]) -> Scheme:
    keys = "checkpoint_format", "format"
    named = {str(x[key]).lower() for x in configs for key in keys if x.get(key)}
    config = _merged(configs)
    for name in sorted(named - {"gptq", "gptq_v2"}) + ["marlin"] * bool(
        config.get("is_marlin_format")
    ):
        refuse(f"GPTQ in the {name!r:.40} layout", "that is the config's format")
    if len(named) > 1:
        raise ValueError(
            "The configs name both 'gptq' and 'gptq_v2' as the format, whose zero points differ by "
            "one. Correct config.json or quantize_config.json."
        )
    if config.get("pack_dtype", "int32") not in ("int32", "torch.int32"):
        refuse(f"GPTQ in words of {config['pack_dtype']!r:.40}", "that is the config's pack_dtype")
    dynamic = config.get("dynamic")
    changes = (
        [x for x in dynamic.values() if isinstance(x, dict)] if isinstance(dynamic, dict) else []
    )
    layers = (config | change for change in ({}, *changes))
    groupings = (
        _grouping("GPTQ", x.get("bits"), x.get("group_size"), x.get("sym")) for x in layers
    )
    writer = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})", str(config.get("meta")))
    is_careful = writer is not None and tuple(map(int, writer.groups())) >= (0, 9)
    return Scheme("gptq", frozenset(groupings), "gptq_v2" not in named, is_careful)


def _awq(config: dict[str, Any]) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        if (layout := str(config.get(key, "gemm")).lower()) != "gemm":
            refuse(f"AWQ in the {layout!r:.40} layout", f"that is the config's {key}")
    if config.get("backend") == "llm-awq":
        refuse("AWQ in llm-awq's layout", "that is the config's backend")
    bits = config.get("bits", config.get("w_bit"))
    if bits != 4:
        refuse(f"AWQ of {bits!r:.20} bits", "the config must give 4")
    size = config.get("group_size", config.get("q_group_size"))
    return Scheme("awq", frozenset([_grouping("AWQ", bits, size, False)]))


def _compressed(config: dict[str, Any], weights: dict[str, Any]) -> Grouping:
    if "marlin" in str(config.get("format")):
        refuse(
            f"compressed-tensors' {config['format']!r:.40} layout", "that is the config's format"
        )
    strategy = weights.get("strategy")
    if strategy not in (None, "group", "channel", "tensor"):
        refuse(f"integer weights scaled by {strategy!r:.40}", "that is the config's strategy")
    size = None if strategy in ("channel", "tensor") else weights.get("group_size")
    return _grouping("integer weights", weights.get("num_bits"), size, weights.get("symmetric"))
