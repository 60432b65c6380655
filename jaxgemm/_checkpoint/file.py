"""The safetensors container: a header's length, a JSON header, then the tensors' bytes.

The `safetensors` package parses the header. It cannot give FP8 or FP4 tensors to NumPy, nor leave
them mapped, so we map the data ourselves.
"""

import contextlib
import dataclasses
import json
import math
import os
import secrets
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.nibbles import pack, unpack
from jaxgemm._spec.formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32

Json = dict[str, Any]

_HEADER_LENGTH = struct.Struct("<Q")
MAX_JSON_BYTES = 100_000_000  # The format's own limit on a header.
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
QUIET_SECONDS = 1.0
_MAX_AXES = 32
_MAX_ELEMENTS = 2**56  # NumPy refuses more, even beside an axis of size 0.
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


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
class Deferred:
    """An array whose type is known, and which comes into host memory only when it is read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @classmethod
    def of(cls, x: Tensor | np.ndarray | jax.Array) -> "Deferred":
        if isinstance(x, Tensor):
            return cls(x.shape, DTYPES[x.dtype], x.array)
        return cls(tuple(x.shape), x.dtype, lambda: np.asarray(x))


@dataclasses.dataclass(frozen=True)
class File:
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def _bit_count(dtype: np.dtype, shape: Sequence[int]) -> int:
    return math.prod(shape) * (4 if dtype == E2M1 else 8 * dtype.itemsize)


def is_sizes(value: object) -> TypeGuard[list[int]]:
    """Whether a JSON value is a list of sizes."""
    return isinstance(value, list) and all(type(size) is int and size >= 0 for size in value)


def parse_object(text: bytes | str, what: str) -> Json:
    """Parses a JSON object. `what` names it in errors."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object, not {type(value).__name__}.")
    return value


def with_progress(description: str, sizes: dict[str, int]) -> Iterator[str]:
    """Yields each name. A bar of their bytes appears on stderr if the work turns out to be long."""
    from tqdm import tqdm

    total = sum(sizes.values())
    with tqdm(desc=description, total=total, unit="B", unit_scale=True, delay=QUIET_SECONDS) as bar:
        for name, size in sizes.items():
            yield name
            bar.update(size)


def open_file(path: Path) -> File:
    import safetensors

    with path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path.name} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            types = {name: (x.get_dtype(), tuple(x.get_shape())) for name, x in slices.items()}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path.name} is truncated, damaged, or not a safetensors file ({error!s:.200}). "
            "Download it again."
        ) from error
    # The package has checked that the tensors fill the rest of the file, in this order.
    data = np.asarray(np.memmap(path, np.uint8, mode="r"))
    offset, tensors = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(start)[0], {}
    for name, (dtype, shape) in types.items():
        if dtype not in DTYPES:
            raise ValueError(
                f"{name!r} in {path.name} has the dtype {dtype!r}, which jaxgemm does not read."
            )
        if len(shape) > _MAX_AXES or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
            raise ValueError(f"{name!r} in {path.name} has the impossible shape {shape!r:.80}.")
        size = _bit_count(DTYPES[dtype], shape) // 8
        tensors[name] = Tensor(name, dtype, shape, data[offset : offset + size])
        offset += size
    return File(tensors, metadata)


def write_file(path: Path, tensors: list[tuple[str, Deferred]], metadata: dict[str, str]) -> None:
    """Writes one tensor at a time, and all or nothing."""
    for name, tensor in tensors:
        _check_storable(name, tensor)
    # The widest dtypes come first, so that every tensor is aligned when it is mapped.
    tensors = sorted(tensors, key=lambda pair: -pair[1].dtype.itemsize)
    sizes = {name: _bit_count(x.dtype, x.shape) // 8 for name, x in tensors}
    header, by_name = _header(tensors, metadata), dict(tensors)
    with _replacing(path) as file:
        file.write(_HEADER_LENGTH.pack(len(header)) + header)
        for name in with_progress(f"Saving {path.name}", sizes):
            flat = by_name[name].read().ravel()
            file.write((pack(flat) if flat.dtype == E2M1 else flat.view(np.uint8)).data)


def _check_storable(name: str, tensor: Deferred) -> None:
    if tensor.dtype not in _DTYPE_NAMES:
        raise TypeError(f"safetensors cannot hold {name!r}, a {tensor.dtype} array. Cast it.")
    if _bit_count(tensor.dtype, tensor.shape) % 8:
        raise ValueError(
            f"safetensors holds FP4 in whole bytes, but {name!r} has the odd shape "
            f"{tensor.shape}. Pad or cast it."
        )


def _header(tensors: list[tuple[str, Deferred]], metadata: dict[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors:
        dtype, shape = tensor.dtype, tensor.shape
        if name in entries:
            raise ValueError(
                f"The name {name!r} is taken, by the format or by part of a ScaledArray. Rename it."
            )
        start, end = end, end + _bit_count(dtype, shape) // 8
        entries[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"{len(tensors)} tensors overflow one header. Save them in several files.")
    return text


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that replaces `path` once it is whole. The old one's mappings stay valid."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as model.safetensors.")
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
