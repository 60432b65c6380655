"""How `save_safetensors` stores a ScaledArray, and how it is read back.

Version 1 keeps the plain stored order in `<key>.values`, `<key>.scales` and `<key>.tensor_scale`.
4-bit values are U8, two to a byte in each row, and E8M0 scales are U8. The header's metadata gives
each array's format, orientation and row length, and whether it has a tensor scale. Version 2 adds
formats, and with them `<key>.zero_points` and `<key>.order`.
Files outlive releases. A change that an earlier release would misread adds a version, which only a
file that needs it gets. Earlier releases ignore the `packing` of a Packed weight, so it adds none.
"""

import dataclasses
import json
from collections.abc import Iterator

import numpy as np

from jaxgemm._arrays.nibbles import Layout
from jaxgemm._checkpoint.entry import Entry, packed_array
from jaxgemm._checkpoint.file import DTYPES, Deferred, File, Json, Tensor, is_sizes, parse_object
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.formats import find_format
from jaxgemm._transform.packing import Packed, Packing

_VERSIONS = "1", "2"
_VERSION_KEY = "jaxgemm_format_version"
_ARRAYS_KEY = "jaxgemm_scaled_arrays"
_OPTIONAL_LEAVES = "tensor_scale", "zero_points", "order"


def metadata(weights: dict[str, ScaledArray | Packed]) -> dict[str, str]:
    described = {key: _description(x) for key, x in weights.items()}
    version = max((find_format(x["format"]).since for x in described.values()), default=1)
    return {_VERSION_KEY: str(version), _ARRAYS_KEY: json.dumps(described)}


def _description(q: ScaledArray | Packed) -> Json:
    if isinstance(q, Packed):
        return _description(q.weight) | {"packing": dataclasses.astuple(q.packing)}
    return {
        "format": q.format,
        "transposed": q._transposed,
        "columns": q._blocks.shape[-1],
        "tensor_scale": False,
        **dict.fromkeys(_optional_leaves(q), True),
        **({"packing": None} if _may_hide_a_packing(q) else {}),
    }


def _may_hide_a_packing(q: ScaledArray) -> bool:
    """Whether packing a kernel of this very shape could have moved its axes, which takes a leading
    axis of the same size as one of the last two."""
    return not q._transposed and any(size > 1 and size in q.shape[-2:] for size in q.shape[:-2])


def parts_to_write(key: str, q: ScaledArray) -> Iterator[tuple[str, Deferred]]:
    blocks = q._checked_blocks()

    def values() -> np.ndarray:
        return blocks.replace(values=np.asarray(blocks.values)).with_layout(Layout.PACKED).values

    scales = Deferred.of(blocks.scales)
    packed = packed_array(blocks.format, blocks.shape, values, scales=scales)
    yield f"{key}.values", packed._blocks.values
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


def _entry(key: str, description: Json, tensors: dict[str, Tensor]) -> Entry:
    match description:
        case {"format": str(name), "transposed": bool(transposed), "columns": n} if is_sizes([n]):
            format, cols = find_format(name), n
        case _:
            raise ValueError(f"Its description is {description!r:.200}.")
    names = ["values", "scales", *filter(description.get, _OPTIONAL_LEAVES)]
    for name in names:
        if f"{key}.{name}" not in tensors:
            raise ValueError(f"The tensor '{key}.{name}' is missing.")
    values, *others = parts = tuple(tensors[f"{key}.{name}"] for name in names)
    leaves = dict(zip(names[1:], map(Deferred.of, others), strict=True))
    q = packed_array(
        format, (*values.shape[:-1], cols), values.array, transposed=transposed, **leaves
    )
    wanted = q._blocks.values
    if (DTYPES[values.dtype], values.shape) != (wanted.dtype, wanted.shape) or q.ndim <= transposed:
        raise ValueError(f"{values} does not fit its description, {description!r:.200}.")
    q._checked_blocks()
    if "order" in leaves and (np.sort(leaves["order"].read()) != np.arange(cols)).any():
        raise ValueError(f"'{key}.order' does not name each column once.")
    if description.get("packing") is not None:
        return Entry(key, parts, q, _packing(description["packing"], q))
    if "packing" in description:
        return Entry(key, parts, q, is_unpacked=True)
    return Entry(key, parts, q, may_be_packed=_may_hide_a_packing(q))


def _packing(fields: list[list[int]], q: ScaledArray) -> Packing:
    packing = Packing(*map(tuple, fields))
    axes, features = fields[:2], fields[2:]
    ndim = q.ndim - 2 + len(axes[0] + axes[1])
    if not (
        all(map(is_sizes, features))
        and list(map(len, axes)) == list(map(len, features))
        and packing.matrix == q.shape[-2:]
        and all(type(axis) is int for axis in axes[0] + axes[1])
        and sorted(packing.stored_order(ndim)) == list(range(ndim))
    ):
        raise ValueError(f"The packing {fields!r:.200} does not fit the shape {q.shape}.")
    return packing
