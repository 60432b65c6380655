"""The tuner's winners, in a JSON file that every process of a user shares."""

import contextlib
import dataclasses
import json
import math
import os
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.offers import EINSUM, XLA
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.plan.table import all_kernels, current_name
from jaxgemm._version import __version__

_FORMAT, _FORMAT_VERSION = "jaxgemm tuning cache", 1
_MAX_BYTES = 64 * 2**20

Entries = dict[str, Any]


class Winner(NamedTuple):
    pick: Choice | str
    microseconds: float


_lock = threading.Lock()
_unsaved: dict[Path, Entries] = {}  # This process has tuned these, and could not write them.
_last_read: dict[Path, tuple[object, Entries]] = {}
_warned: set[Path] = set()


def path() -> Path:
    if folder := os.environ.get("JAXGEMM_CACHE_DIR"):
        return Path(folder, "tuning.json")
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "jaxgemm", "tuning.json")


def look_up(gpu: Gpu, description: str) -> Winner | None:
    file, key = path(), _key(gpu, description)
    with _lock:
        entry = _unsaved.get(file, {}).get(key) or _entries(file).get(key)
    try:
        return None if entry is None else _decode(entry)
    except (KeyError, TypeError, ValueError, OverflowError):
        reject(description, entry)
        return None


def reject(description: str, entry: object) -> None:
    _warn(path(), f"has an unusable entry for {description}: {entry!r:.200}. Tune again to fix it")


def store(gpu: Gpu, description: str, winner: Winner) -> None:
    pick = winner.pick if isinstance(winner.pick, str) else dataclasses.asdict(winner.pick)
    file = path()
    entry = {_key(gpu, description): {"pick": pick, "microseconds": winner.microseconds}}
    with _lock:
        try:
            # Read again under the lock, so that what another process has just written stays.
            with _file_lock(file):
                _write(file, _read(file) | entry)
        except (OSError, ValueError) as error:
            _unsaved.setdefault(file, {}).update(entry)
            _warn(file, f"cannot be updated ({error}), so these results last for this process only")


def _key(gpu: Gpu, description: str) -> str:
    return f"{gpu.name} | jaxgemm {__version__} | {description}"


def _decode(entry: Any) -> Winner:
    microseconds = float(entry["microseconds"])
    if not 0 <= microseconds < math.inf:
        raise ValueError
    if entry["pick"] in (XLA, EINSUM):
        return Winner(entry["pick"], microseconds)
    choice = Choice(**entry["pick"])
    choice = dataclasses.replace(choice, kernel=current_name(choice.kernel))
    numbers = dataclasses.astuple(choice)[1:]
    if choice.kernel not in all_kernels() or any(type(x) is not int for x in numbers):
        raise ValueError
    return Winner(choice, microseconds)


def _entries(file: Path) -> Entries:
    """Parses the file again only if it has changed."""
    try:
        status = file.stat()
        stamp = status.st_ino, status.st_mtime_ns, status.st_size
        if _last_read.get(file, (None,))[0] != stamp:
            _last_read[file] = stamp, {}
            _last_read[file] = stamp, _read(file)
        return _last_read[file][1]
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        _warn(file, f"cannot be used ({error}), so the cost model chooses. It is left as it is")
        return {}


def _read(file: Path) -> Entries:
    if not file.exists():
        return {}
    if not file.is_file() or file.stat().st_size > _MAX_BYTES:
        raise ValueError("it is not a file of a plausible size")
    try:
        content = json.loads(file.read_bytes())
    except RecursionError:
        content = None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError("it is not a jaxgemm tuning cache")
    if content.get("version") != _FORMAT_VERSION or not isinstance(content.get("entries"), dict):
        raise ValueError(f"it has version {content.get('version')!r:.20}, or no entries")
    return content["entries"]


def _write(file: Path, entries: Entries) -> None:
    if file.exists() and not file.stat().st_mode & 0o200:
        raise PermissionError("it is read-only")
    content = {"format": _FORMAT, "version": _FORMAT_VERSION, "entries": entries}
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, file.name)
        with draft.open("w") as stream:
            json.dump(content, stream, indent=1)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)


@contextlib.contextmanager
def _file_lock(file: Path) -> Iterator[None]:
    import fcntl  # Windows lacks it, and has no kernels to tune.

    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _warn(file: Path, problem: str) -> None:
    if file not in _warned:
        _warned.add(file)
        warnings.warn(
            f"jaxgemm's tuning cache {file} {problem}. Delete it, or set JAXGEMM_CACHE_DIR to "
            "another folder, to start afresh.",
            stacklevel=1,
        )
