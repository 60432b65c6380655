"""Recognises the published ways of storing a quantized weight, by names, dtypes and shapes.

A block size is never found by dividing shapes, which misreads ragged weights: the scales must
have exactly the shape that a known format gives them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxgemm._checkpoint.file import DTYPES, Tensor
from jaxgemm._checkpoint.schemes import Block, refuse
from jaxgemm._formats import E2M1, E8M0, E8M0_CODES, F16, F32, FORMATS, FP8_ROWS, Format
from jaxgemm._nibbles import unpack
from jaxgemm._scaled_array import ScaledArray

_PACKED = ("U8", "I8")
_WIDE_SCALES = ("F32", "BF16", "F16")
_NEED_SCALES = (*_PACKED, *(name for name in DTYPES if name.startswith(("F4", "F8"))))
_SCALE_SUFFIXES = ("_scale_inv", "_scale")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One item of the result. It has been checked, but its values are unread until `build`."""

    key: str
    parts: tuple[Tensor, ...]
    build: Callable[[], ScaledArray | np.ndarray]


def quantized_weights(tensors: dict[str, Tensor], block: Block | None) -> Iterator[Entry]:
    """`block` is the one that the config gives FP8 weights."""
    for name, tensor in tensors.items():
        role = name.rpartition(".")[2]
        if name.endswith(("_blocks", ".blocks")) and tensor.dtype == "U8":
            yield _gpt_oss(tensor, tensors)
        elif role == "weight_packed" or (role == "weight" and _needs_scales(tensor, tensors)):
            yield _linear(name.removesuffix("_packed"), tensor, tensors, block)
        elif role in ("weight_scale", "weight_scale_inv"):
            weight = name[: name.rindex("_scale")]
            _find(tensors, (weight, f"{weight}_packed"), "weight", tensor)
        elif name.endswith(("_scales", ".scales")) and tensor.dtype == "U8":
            _find(tensors, (name.removesuffix("scales") + "blocks",), "weight", tensor)


def _needs_scales(weight: Tensor, tensors: dict[str, Tensor]) -> bool:
    has_scales = any(weight.name + suffix in tensors for suffix in _SCALE_SUFFIXES)
    if has_scales:
        return weight.dtype not in (*_WIDE_SCALES, "F64")
    return weight.dtype in _NEED_SCALES and len(weight.shape) > 1


def _find(tensors: dict[str, Tensor], names: tuple[str, ...], what: str, owner: Tensor) -> Tensor:
    found = [tensors[name] for name in names if name in tensors]
    if not found:
        raise ValueError(
            f"The {what} tensor of {owner} is missing: there is no "
            f"{' or '.join(map(repr, names))}. If the model has several shards, pass its folder."
        )
    if len(found) > 1:
        raise ValueError(f"{owner} has two {what} tensors, {found[0]} and {found[1]}.")
    return found[0]


def _gpt_oss(blocks: Tensor, tensors: dict[str, Tensor]) -> Entry:
    scales = _find(tensors, (blocks.name.removesuffix("blocks") + "scales",), "scale", blocks)
    if blocks.shape != (*scales.shape, 16) or not scales.shape or not _is_e8m0(scales):
        raise ValueError(
            f"{blocks} and {scales} do not fit MXFP4, which has U8[..., blocks, 16] values and "
            "U8[..., blocks] scales."
        )
    shape = (*scales.shape[:-1], 32 * scales.shape[-1])
    return Entry(
        blocks.name[: -len("_blocks")],
        (blocks, scales),
        lambda: ScaledArray(unpack(blocks.data).reshape(shape), scales.array(), "mxfp4"),
    )


def _linear(key: str, weight: Tensor, tensors: dict[str, Tensor], block: Block | None) -> Entry:
    scales = _find(tensors, tuple(key + suffix for suffix in _SCALE_SUFFIXES), "scale", weight)
    packed = weight.dtype in _PACKED
    if weight.dtype not in _NEED_SCALES or (packed and scales.dtype in _WIDE_SCALES):
        refuse("integer weights", f"{weight} has the scales {scales}")
    if len(weight.shape) < 2:
        raise ValueError(f"The quantized weight {weight} needs the shape [..., out, in].")
    shape = (*weight.shape[:-1], weight.shape[-1] * (2 if packed else 1))
    format, read_scales = _match(weight, shape, scales, block)

    parts: tuple[Tensor, ...] = (weight, scales)
    tensor_scale = None
    second_levels = (f"{key}_scale_2", f"{key}_global_scale")
    if format.has_tensor_scale or any(name in tensors for name in second_levels):
        second = _find(tensors, second_levels, "global scale", weight)
        if not format.has_tensor_scale:
            raise ValueError(f"{weight} is {format}, which has no global scale, but has {second}.")
        parts, tensor_scale = (*parts, second), _tensor_scale(second, shape)

    def build() -> ScaledArray:
        values = unpack(weight.data).reshape(shape) if packed else weight.array()
        return ScaledArray(values, read_scales(), format.name, tensor_scale)

    return Entry(key, parts, build)


def _match(
    weight: Tensor, shape: tuple[int, ...], scales: Tensor, block: Block | None
) -> tuple[Format, Callable[[], np.ndarray]]:
    """The weight's format, and a function that reads its scales."""
    element = E2M1 if weight.dtype in _PACKED else DTYPES[weight.dtype]
    stored = {E8M0: E8M0_CODES, F16: F32}.get(DTYPES[scales.dtype], DTYPES[scales.dtype])
    formats = [f for f in FORMATS.values() if f.element == element and stored in f.scale_dtypes]
    if block is not None and element != E2M1:
        formats = [f for f in formats if (f.block_rows, f.block_cols) == block]
    elif FP8_ROWS in formats and _is_per_row_or_matrix(scales, shape):
        return FP8_ROWS, functools.partial(_spread_scales, scales, shape)
    for format in formats:
        if scales.shape == format.scales_shape(shape):
            return format, functools.partial(_scale_array, scales)
    known = ", ".join(f"{list(f.scales_shape(shape))} for {f}" for f in formats)
    raise ValueError(
        f"The scales {scales} do not fit {weight}: "
        + (f"they need the shape {known}." if formats else "no format has those dtypes.")
        + (f" The config's block size is {list(block)}." if block else "")
    )


def _is_per_row_or_matrix(scales: Tensor, shape: tuple[int, ...]) -> bool:
    if _is_e8m0(scales):
        return False
    batch, rows = shape[:-2], shape[:-1]
    if scales.name.endswith("_inv") and scales.shape == (*batch, 1, 1) and max(shape[-2:]) <= 128:
        return False  # A single square block.
    return scales.shape in ((), (1,), batch, (*batch, 1, 1), rows, (*rows, 1))


def _spread_scales(scales: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    column = _scale_array(scales).reshape(scales.shape + (1,) * (len(shape) - len(scales.shape)))
    return np.broadcast_to(column, FP8_ROWS.scales_shape(shape))


def _scale_array(scales: Tensor) -> np.ndarray:
    return scales.array().astype(F32) if scales.dtype == "F16" else scales.array()


def _is_e8m0(scales: Tensor) -> bool:
    return scales.dtype in ("U8", "F8_E8M0")


def _tensor_scale(tensor: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    single = math.prod(tensor.shape) == 1
    if tensor.dtype not in _WIDE_SCALES or not (single or tensor.shape == shape[:-2]):
        raise ValueError(f"The global scale {tensor} must be one float for each matrix.")
    with np.errstate(all="ignore"):
        stored = tensor.array().astype(F32).reshape(() if single else tensor.shape)
        # compressed-tensors stores a divisor, and ModelOpt a factor.
        factor = np.asarray(1 / stored, F32) if tensor.name.endswith("_global_scale") else stored
    if not np.isfinite(factor).all():
        raise ValueError(f"The global scale {tensor} is {stored}, so no weight would be finite.")
    return factor
