"""Pairs each quantized weight with its scales, by the names that published checkpoints use."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxgemm._checkpoint.configs import Block, refuse
from jaxgemm._checkpoint.entry import Entry, packed_array
from jaxgemm._checkpoint.file import DTYPES, Deferred, Tensor
from jaxgemm._checkpoint.scales import (
    E8M0_SCALES,
    PACKED,
    WIDE_SCALES,
    find_interpretation,
    read_tensor_scale,
)
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.formats import E8M0_CODES, FORMATS

NARROW = (*PACKED, *(name for name in DTYPES if name.startswith(("F4", "F8"))))
CODES = (*NARROW, "I16", "U16", "I32", "U32")
_WEIGHT_NAME = re.compile(r"(\b|_)(weight|proj)$|experts\.\w+$")


class _Naming(NamedTuple):
    """How a weight's name ends, and what takes that ending's place in its scales' name."""

    weight: str
    scales: str
    out_axis: int = -2  # The axis of per-channel scales, which a square shape does not show.
    generic: bool = False  # Whether a model's own parameters have such names too.


# If two of these give the same name, the first one applies.
_NAMINGS = (
    _Naming("", "_scale_inv"),  # DeepSeek-V3, Qwen, and the fused experts of transformers.
    _Naming("weight", "weight_scale"),  # compressed-tensors, ModelOpt, FBGEMM.
    _Naming(".weight", ".qscale_weight"),  # Mistral.
    _Naming(".weight", ".scale", generic=True),  # DeepSeek-V4.
    _Naming("", "_weight_scale", out_axis=-1),  # ModelOpt's fused experts.
    _Naming("", "_scale", out_axis=-1, generic=True),  # FBGEMM's fused experts.
)


def quantized_weights(
    tensors: dict[str, Tensor], block: Block | None, swizzled: bool
) -> Iterator[Entry]:
    """`block` is the one that the config gives FP8 weights."""
    shared = {x: scale for x in tensors.values() if (scale := _shared_scale(x, tensors))}
    for shard, scale in shared.items():
        own = dataclasses.replace(scale, name=f"{shard.name}_scale")
        entry = _weight(shard, {own.name: own}, block, swizzled)
        yield dataclasses.replace(entry, parts=(shard, scale))
    taken = {*shared, *shared.values()}
    for name, tensor in ((name, x) for name, x in tensors.items() if x not in taken):
        if name.endswith(("_blocks", ".blocks")) and tensor.dtype == "U8":
            yield _gpt_oss(tensor, tensors)
        elif name.endswith(("_scales", ".scales")) and tensor.dtype == "U8":
            find_part(tensors, [name.removesuffix("scales") + "blocks"], "weight", tensor)
        elif weights := _weight_names(name):
            weight = find_part(tensors, weights, "weight", tensor)
            if weight.dtype not in CODES and len(weight.shape) > 1:
                raise ValueError(
                    f"{weight} is not quantized, but has the scales {tensor}, and nothing says "
                    "whether they have been applied. If they have, remove them from the file."
                )
        elif _needs_scales(tensor, tensors):
            yield _weight(tensor, tensors, block, swizzled)


def _shared_scale(shard: Tensor, tensors: dict[str, Tensor]) -> Tensor | None:
    """A table that is too large for one tensor may have a single scale for all its FP8 shards."""
    table = re.fullmatch(r"(.*\.)shards?[._]\d+\.weight", shard.name)
    if not table or not shard.dtype.startswith("F8") or f"{table[1]}weight" in tensors:
        return None
    scale = tensors.get(f"{table[1]}weight_scale")
    has_own = any(name in tensors for name in _scale_names(shard, tensors))
    return scale if scale and math.prod(scale.shape) == 1 and not has_own else None


def may_be_swizzled(entry: Entry) -> bool:
    """Whether it is NVFP4 whose scales fill whole tiles, so that swizzling keeps their shape."""
    q = entry.value
    if not isinstance(q, ScaledArray) or q.format != "nvfp4" or q._transposed:
        return False
    *_, rows, cols = entry.parts[1].shape
    return rows % 128 == cols % 4 == 0


def _renamed(name: str, old: str, new: str) -> str | None:
    dotted = f".{name}"  # A name need not have a prefix.
    return (dotted.removesuffix(old) + new)[1:] if dotted.endswith(old) else None


def _weight_names(name: str) -> list[str]:
    """The names that the weight may have, if `name` can only be that of a weight's scales."""
    keys = [_renamed(name, x.scales, x.weight) for x in _NAMINGS if not x.generic]
    if not any(key and re.search(r"(\bweight|_proj)$", key) for key in keys):
        return []
    return [key + ending for key in keys if key for ending in ("", "_packed")]


def _scale_names(weight: Tensor, tensors: dict[str, Tensor]) -> dict[str, _Naming]:
    names: dict[str, _Naming] = {}
    for naming in _NAMINGS:
        name = _renamed(weight.name.removesuffix("_packed"), naming.weight, naming.scales)
        if name and (naming.out_axis == -2 or len(weight.shape) > 2):
            names.setdefault(name, naming)
    if any(name in tensors and not naming.generic for name, naming in names.items()):
        return {name: naming for name, naming in names.items() if not naming.generic}
    return names


def _needs_scales(tensor: Tensor, tensors: dict[str, Tensor]) -> bool:
    if f".{tensor.name}".endswith(".weight_packed"):
        return True
    if tensor.dtype in CODES and any(name in tensors for name in _scale_names(tensor, tensors)):
        return True
    key = tensor.name.removesuffix("_packed")
    has_weight_name = _WEIGHT_NAME.search(key) and "scale" not in key.rpartition(".")[2]
    return tensor.dtype in NARROW and len(tensor.shape) > 1 and bool(has_weight_name)


def find_part(tensors: dict[str, Tensor], names: Iterable[str], what: str, owner: Tensor) -> Tensor:
    names = dict.fromkeys(names)
    found = [tensors[name] for name in names if name in tensors]
    if not found:
        raise ValueError(
            f"The {what} tensor of {owner} is missing: there is no "
            f"{' or '.join(map(repr, names))}. If the model has several shards, pass its folder. "
            "If the tensor has another name, jaxgemm does not know that convention."
        )
    if len(found) > 1:
        raise ValueError(f"{owner} has two {what} tensors, {found[0]} and {found[1]}.")
    return found[0]


def _gpt_oss(blocks: Tensor, tensors: dict[str, Tensor]) -> Entry:
    scales = find_part(tensors, [blocks.name.removesuffix("blocks") + "scales"], "scale", blocks)
    if blocks.shape != (*scales.shape, 16) or not scales.shape or scales.dtype not in E8M0_SCALES:
        raise ValueError(
            f"{blocks} and {scales} do not fit MXFP4, which has U8[..., blocks, 16] values and "
            "U8[..., blocks] scales."
        )
    shape = (*scales.shape[:-1], 32 * scales.shape[-1])
    weight = packed_array(
        FORMATS["mxfp4"],
        shape,
        lambda: blocks.data.reshape(*shape[:-1], shape[-1] // 2),
        scales=Deferred.of(scales.array().view(E8M0_CODES)),
    )
    return Entry(blocks.name[: -len("_blocks")], (blocks, scales), weight)


def _weight(
    weight: Tensor, tensors: dict[str, Tensor], block: Block | None, swizzled: bool
) -> Entry:
    key = weight.name.removesuffix("_packed")
    namings = _scale_names(weight, tensors)
    scales = find_part(tensors, namings, "scale", weight)
    if weight.dtype not in NARROW or (weight.dtype in PACKED and scales.dtype in WIDE_SCALES):
        refuse("integer weights", f"{weight} has the scales {scales}, but no config says how")
    if len(weight.shape) < 2:
        raise ValueError(f"The quantized weight {weight} needs the shape [..., out, in].")
    fused = len(weight.shape) > 2 and not f".{key}".endswith(".weight")
    out_axis = namings[scales.name].out_axis
    found = find_interpretation(
        weight, scales, fused=fused, out_axis=out_axis, block=block, swizzled=swizzled
    )

    parts: tuple[Tensor, ...] = (weight, scales)
    tensor_scale = None
    second_levels = [f"{scales.name.removesuffix('_inv')}_2"]
    if key.endswith("weight"):  # Under other names, nothing says if it multiplies or divides.
        second_levels.append(f"{key}_global_scale")
    if found.format.has_tensor_scale or any(name in tensors for name in second_levels):
        second = find_part(tensors, second_levels, "global scale", weight)
        if not found.format.has_tensor_scale:
            raise ValueError(
                f"{weight} is {found.format}, which has no global scale, but has {second}."
            )
        parts, tensor_scale = (*parts, second), read_tensor_scale(second, weight.shape[:-2])
    return Entry(key, parts, found.deferred(weight, scales, tensor_scale))
