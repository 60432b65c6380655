"""How `save_safetensors` stores a ScaledArray, and how it is read back.

Version 1 keeps the plain stored order in `<key>.values`, `<key>.scales` and `<key>.tensor_scale`.
4-bit values are U8, two to a byte in each row, and E8M0 scales are U8. The header's metadata gives
each array's format, orientation and row length, and whether it has a tensor scale. Version 2 adds
formats, and with them `<key>.zero_points` and `<key>.order`.
Files outlive releases, so a change adds a version, which only a file that needs it gets.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgemm._arrays.nibbles import Layout
from jaxgemm._checkpoint.entry import Deferred, Entry, packed_array
from jaxgemm._checkpoint.file import DTYPES, File, Tensor, is_sizes, parse_object
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.formats import find_format

_VERSIONS = "1", "2"
_VERSION_KEY = "jaxgemm_format_version"
_ARRAYS_KEY = "jaxgemm_scaled_arrays"
_OPTIONAL_LEAVES = "tensor_scale", "zero_points", "order"


def metadata(arrays: dict[str, ScaledArray]) -> dict[str, str]:
    described = {
        key: {
            "format": q.format,
            "transposed": q._transposed,
            "columns": q._blocks.shape[-1],
            "tensor_scale": False,
            **dict.fromkeys(_optional_leaves(q), True),
        }
        for key, q in arrays.items()
    }
    version = max((q._blocks.format.since for q in arrays.values()), default=1)
    return {_VERSION_KEY: str(version), _ARRAYS_KEY: json.dumps(described)}


def parts_to_write(key: str, q: ScaledArray) -> Iterator[tuple[str, Deferred]]:
    blocks = q._checked_blocks()

    def values() -> np.ndarray:
        return blocks.replace(values=np.asarray(blocks.values)).with_layout(Layout.PACKED).values

    scales = Deferred.of(blocks.scales)
    yield (
        f"{key}.values",
        packed_array(blocks.format, blocks.shape, values, scales=scales)._blocks.values,
    )
    yield f"{key}.scales", scales
    yield from ((f"{key}.{x}", Deferred.of(getattr(blocks, x))) for x in _optional_leaves(q))


def _optional_leaves(q: ScaledArray) -> list[str]:
    return [name for name in _OPTIONAL_LEAVES if getattr(q._blocks, name) is not None]


def is_native(file: File) -> bool:
    return _VERSION_KEY in file.metadata


def scaled_arrays(file: File) -> Iterator[Entry]:
    version = file.metadata[_VERSION_KEY]
    if version not in _VERSIONS:
        raise ValueError(
            f"The file has jaxgemm's format version {version!r:.40}, but this release reads "
            f"versions up to {_VERSIONS[-1]}. Upgrade jaxgemm."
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
    names = ["values", "scales", *filter(description.get, _OPTIONAL_LEAVES)]
    for name in names:
        if f"{key}.{name}" not in tensors:
            raise ValueError(f"The tensor '{key}.{name}' is missing.")
    values, *others = parts = tuple(tensors[f"{key}.{name}"] for name in names)
    leaves: Any = dict(zip(names[1:], map(Deferred.of, others), strict=True))
    q = packed_array(
        format, (*values.shape[:-1], cols), values.array, transposed=transposed, **leaves
    )
    wanted = q._blocks.values
    if (DTYPES[values.dtype], values.shape) != (wanted.dtype, wanted.shape) or q.ndim <= transposed:
        raise ValueError(f"{values} does not fit its description, {description!r:.200}.")
    q._checked_blocks()
    if "order" in leaves and (np.sort(leaves["order"].read()) != np.arange(cols)).any():
        raise ValueError(f"'{key}.order' does not name each column once.")
    return Entry(key, parts, q, is_native=True)
