"""Finds the user's own line behind an operation, past the libraries that it calls."""

import sys
import sysconfig
from pathlib import Path

from jaxgemm._spec.jax_probes import frames_of
from jaxgemm._transform.graph import Op

_LIBRARIES = ("equinox", "flax", "haiku", "jax", "jaxgemm", "keras", "optax")


def place_of(op: Op) -> str:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    folders, standard = [Path(x).parent for x in files if x], Path(sysconfig.get_path("stdlib"))
    for equation in op.callers:
        for name, line, function in frames_of(equation):
            path = Path(name)
            is_standard = path.parent == standard or name.startswith("<frozen")
            if not is_standard and not any(map(path.is_relative_to, folders)):
                return f"{name}:{line} ({function})"
    return "an unknown place"
