"""Finds the user's own line behind an operation, past the libraries that it calls."""

import sys
import sysconfig
from pathlib import Path

from jaxgemm._spec.jax_probes import frames_of
from jaxgemm._transform.graph import Op

_LIBRARIES = ("equinox", "flax", "haiku", "jax", "jaxgemm", "keras", "optax")


def place_of(op: Op) -> str:
    """If all the code is a library's, its layer's line stands in."""
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES}
    folders = {name: Path(file).parent for name, file in files.items() if file}
    standard, frames = (
        Path(sysconfig.get_path("stdlib")),
        [x for y in op.callers for x in frames_of(y)],
    )
    for skipped in (folders.values(), (folders["jax"], folders["jaxgemm"])):
        for name, line, function in frames:
            is_standard = Path(name).parent == standard or name.startswith("<frozen")
            if not is_standard and not any(map(Path(name).is_relative_to, skipped)):
                return f"{name}:{line} ({function})"
    return "an unknown place"
