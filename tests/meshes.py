"""Meshes of virtual CPU devices, and what a program on one communicates."""

import collections
import math
import re

import jax
import pytest
from jax.sharding import AxisType

from jaxgemm._primitives.define import Operation

Auto, Explicit, Manual = AxisType.Auto, AxisType.Explicit, AxisType.Manual
typed_modes = pytest.mark.parametrize("mode", [Auto, Explicit], ids=lambda mode: mode.name)
all_modes = pytest.mark.parametrize("mode", [Auto, Explicit, Manual], ids=lambda mode: mode.name)

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def make_mesh(axis_type):
    devices = jax.devices()[: 4 if jax.device_count() >= 4 else 1]
    return jax.make_mesh((len(devices),), ("x",), (axis_type,), devices=devices)


def cpu_mesh(mode, shape=(2, 2)):
    """Axes "x" and "y". For Manual they are Auto, ready for `shard_map`."""
    modes = mode if isinstance(mode, tuple) else (Auto if mode == Manual else mode,) * 2
    return jax.make_mesh(shape, ("x", "y"), modes, devices=jax.devices("cpu")[: math.prod(shape)])


def on_host(tree):
    """NumPy leaves, which go to any mesh, from whichever device made them."""
    return jax.device_get(tree)


def collectives(compiled):
    """The elements that each kind of collective leaves on one device."""
    counts = collections.Counter()
    for types, kind in _COLLECTIVE.findall(compiled.as_text()):
        for shape in re.findall(r"\[([\d,]*)\]", types):
            counts[kind] += math.prod(int(n) for n in shape.split(",") if n)
    return dict(counts)


def run(function, *args, **options):
    """The result, and the collectives that it took."""
    jitted = jax.jit(function, **options)
    return jitted(*args), collectives(jitted.lower(*args).compile())


def watch_lowerings(monkeypatch):
    """A list that gets the name and the operands' shapes for each call of a per-device lowering."""
    seen, partitioned = [], Operation._partitioned

    def watching(self, run, *args, **params):
        def watched(op):
            parts = [x for x, _ in self.labelled(op).operands] if self.labelled else ()
            seen.append((self.name, *(x.shape for x in parts if hasattr(x, "shape"))))
            return run(op)

        # An unreduced result binds the operation again, which is no lowering.
        return partitioned(self, run if run is self else watched, *args, **params)

    monkeypatch.setattr(Operation, "_partitioned", watching)
    return seen
