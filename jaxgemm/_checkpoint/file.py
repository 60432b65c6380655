"""The safetensors container: a header's length, a JSON header, then the tensors' bytes.

The `safetensors` package cannot give FP8 or FP4 tensors to NumPy, nor leave them mapped.
"""

import dataclasses
import json
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeGuard

import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.nibbles import unpack
from jaxgemm._spec.formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32

HEADER_LENGTH = struct.Struct("<Q")
MAX_JSON_BYTES = 100_000_000  # The format's own limit on a header.
METADATA = "__metadata__"
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{
        f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
        for kind in "iu"
        for size in (1, 2, 4, 8)
    },
    "F4": E2M1,
    "F8_E4M3": E4M3,
    "F8_E5M2": E5M2,
    "F8_E8M0": E8M0,
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "F16": F16,
    "BF16": BF16,
    "F32": F32,
    "F64": np.dtype(np.float64),
    "C64": np.dtype(np.complex64),
}
_MAX_AXES = 32
_MAX_ELEMENTS = 2**56  # NumPy refuses more, even beside an axis of size 0.


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor in a mapped file. Nothing is read until its array is."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype}{list(self.shape)})"

    def array(self) -> np.ndarray:
        values = unpack(self.data) if self.dtype == "F4" else self.data.view(DTYPES[self.dtype])
        return values.reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class File:
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def bit_count(dtype: np.dtype, shape: Sequence[int]) -> int:
    return math.prod(shape) * (4 if dtype == E2M1 else 8 * dtype.itemsize)


def is_sizes(value: Any) -> TypeGuard[list[int]]:
    """Whether a JSON value is a list of sizes."""
    return isinstance(value, list) and all(type(size) is int and size >= 0 for size in value)


def parse_object(text: bytes | str, what: str, *, unique_keys: bool = True) -> dict[str, Any]:
    """Parses a JSON object. `what` names it in errors."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats if unique_keys else None)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object, not {type(value).__name__}.")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} appears twice")
        members[key] = value
    return members


def open_file(path: Path) -> File:
    """Maps a file, and checks that its header accounts for each byte exactly once."""
    if path.stat().st_size < HEADER_LENGTH.size:
        raise ValueError(f"{path.name} is truncated: it ends before its header. Download it again.")
    contents = np.asarray(np.memmap(path, np.uint8, mode="r"))
    header, data = _split(contents, path.name)
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError(f"The metadata in the header of {path.name} must map strings to strings.")
    for name, entry in header.items():
        _check_entry(entry, f"Tensor {name!r} in {path.name}")
    _check_offsets(header, data.size, path.name)
    tensors = {
        name: Tensor(name, x["dtype"], tuple(x["shape"]), data[slice(*x["data_offsets"])])
        for name, x in header.items()
    }
    return File(tensors, metadata)


def _split(contents: np.ndarray, file: str) -> tuple[dict[str, Any], np.ndarray]:
    if contents[:23].tobytes() == b"version https://git-lfs":
        raise ValueError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    (length,) = HEADER_LENGTH.unpack(contents[: HEADER_LENGTH.size].tobytes())
    if length > MAX_JSON_BYTES:
        raise ValueError(
            f"{file} has an oversized header: {length} bytes, where the limit is {MAX_JSON_BYTES}. "
            "It is damaged, or not a safetensors file."
        )
    end = HEADER_LENGTH.size + length
    if end > contents.size:
        raise ValueError(
            f"{file} is truncated: its header ends at byte {end}, but it has {contents.size}. "
            "Download it again."
        )
    text = contents[HEADER_LENGTH.size : end].tobytes()
    return parse_object(text, f"The header of {file}"), contents[end:]


def _check_entry(entry: Any, what: str) -> None:
    if not isinstance(entry, dict):
        raise ValueError(f"{what} needs a dtype, a shape and data_offsets in the header.")
    dtype, shape, offsets = (entry.get(key) for key in ("dtype", "shape", "data_offsets"))
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise ValueError(f"{what} has the dtype {dtype!r:.40}, not one of {', '.join(DTYPES)}.")
    if not (
        is_sizes(shape)
        and len(shape) <= _MAX_AXES
        and math.prod(filter(None, shape)) <= _MAX_ELEMENTS
    ):
        raise ValueError(f"{what} has the impossible shape {shape!r:.80}.")
    if not is_sizes(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise ValueError(f"{what} has the offsets {offsets!r:.80}, which are not a range of bytes.")
    bits = bit_count(DTYPES[dtype], shape)
    if bits != 8 * (offsets[1] - offsets[0]):
        raise ValueError(
            f"{what} is {dtype}{shape}, which takes {bits / 8:.15g} bytes, but its offsets are "
            f"{offsets}."
        )


def _check_offsets(header: dict[str, Any], size: int, file: str) -> None:
    spans: list[Any] = sorted((*entry["data_offsets"], name) for name, entry in header.items())
    for start, end, name in spans:
        if end > size:
            raise ValueError(
                f"{file} is truncated, or the offsets of {name!r} are out of range: they are "
                f"{[start, end]}, but there are {size} bytes of data. Download it again."
            )
    position, previous = 0, None
    for start, end, name in spans:
        if start < position:
            raise ValueError(f"The offsets of {previous!r} and {name!r} in {file} overlap.")
        position, previous = end, name
    unclaimed = size - sum(end - start for start, end, _ in spans)
    if unclaimed:
        raise ValueError(f"{file} is damaged: the offsets leave {unclaimed} bytes to no tensor.")
