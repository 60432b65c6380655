"""How `save_safetensors` stores a ScaledArray, and how it is read back.

Version 1 keeps the plain stored order in `<key>.values`, `<key>.scales` and `<key>.tensor_scale`.
E2M1 values are U8, two to a byte in each row, and E8M0 scales are U8. The header's metadata gives
each array's format, orientation and row length, and whether it has a tensor scale.
Files outlive releases, so a change adds a version and keeps reading this one.
"""

import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgemm._block_checks import check_dtypes, check_shapes
from jaxgemm._blocks import Blocks
from jaxgemm._checkpoint.conventions import Entry
from jaxgemm._checkpoint.file import DTYPES, File, Tensor, is_sizes, parse_object
from jaxgemm._checkpoint.write import Pending
from jaxgemm._formats import E2M1, ceil_div, find_format
from jaxgemm._nibbles import pack, unpack
from jaxgemm._scaled_array import ScaledArray

_VERSION = "1"
_VERSION_KEY = "jaxgemm_format_version"
_ARRAYS_KEY = "jaxgemm_scaled_arrays"


def metadata(arrays: dict[str, ScaledArray]) -> dict[str, str]:
    described = {
        key: {
            "format": q.format,
            "transposed": q._transposed,
            "columns": q._blocks.shape[-1],
            "tensor_scale": q.tensor_scale is not None,
        }
        for key, q in arrays.items()
    }
    return {_VERSION_KEY: _VERSION, _ARRAYS_KEY: json.dumps(described)}


def parts_to_write(key: str, q: ScaledArray) -> Iterator[Pending]:
    blocks = q._checked_blocks()

    def values() -> np.ndarray:
        return blocks.replace(values=np.asarray(blocks.values)).plain().values

    if blocks.format.element == E2M1:
        shape = (*blocks.shape[:-1], ceil_div(blocks.shape[-1], 2))
        yield Pending(f"{key}.values", DTYPES["U8"], shape, lambda: pack(values()))
    else:
        yield Pending(f"{key}.values", blocks.format.element, blocks.shape, values)
    yield Pending.of(f"{key}.scales", blocks.scales)
    if blocks.tensor_scale is not None:
        yield Pending.of(f"{key}.tensor_scale", blocks.tensor_scale)


def is_native(file: File) -> bool:
    return _VERSION_KEY in file.metadata


def scaled_arrays(file: File) -> Iterator[Entry]:
    version = file.metadata[_VERSION_KEY]
    if version != _VERSION:
        raise ValueError(
            f"The file has jaxgemm's format version {version!r:.40}, but this release reads "
            f"version {_VERSION}. Upgrade jaxgemm."
        )
    described = parse_object(file.metadata.get(_ARRAYS_KEY, ""), f"The metadata {_ARRAYS_KEY}")
    for key, description in described.items():
        try:
            entry = _entry(key, description, file.tensors)
        except (TypeError, ValueError) as error:
            raise ValueError(f"The saved ScaledArray {key!r} is damaged. {error}") from None
        yield entry


def _entry(key: str, description: Any, tensors: dict[str, Tensor]) -> Entry:
    match description:
        case {"format": str(name), "transposed": bool(transposed), "columns": cols} if is_sizes(
            [cols]
        ):
            format = find_format(name)
        case _:
            raise ValueError(f"Its description is {description!r:.200}.")
    for leaf in (
        "values",
        "scales",
        *(["tensor_scale"] if description.get("tensor_scale") else []),
    ):
        if f"{key}.{leaf}" not in tensors:
            raise ValueError(f"The tensor '{key}.{leaf}' is missing.")
    values, scales = tensors[f"{key}.values"], tensors[f"{key}.scales"]
    tensor_scale = tensors[f"{key}.tensor_scale"] if description.get("tensor_scale") else None

    packed = format.element == E2M1
    stored = (DTYPES["U8"], (ceil_div(cols, 2),)) if packed else (format.element, (cols,))
    if (DTYPES[values.dtype], values.shape[-1:]) != stored or (
        transposed and len(values.shape) < 2
    ):
        raise ValueError(f"{values} does not fit its description, {description!r:.200}.")
    blocks = Blocks(
        jax.ShapeDtypeStruct((*values.shape[:-1], cols), format.element),
        scales.array(),
        None if tensor_scale is None else tensor_scale.array(),
        format,
    )
    check_dtypes(blocks)
    check_shapes(blocks)

    def build() -> ScaledArray:
        elements = unpack(values.array())[..., :cols] if packed else values.array()
        return ScaledArray._wrap(blocks.replace(values=elements), transposed)

    return Entry(key, tuple(filter(None, (values, scales, tensor_scale))), build)
