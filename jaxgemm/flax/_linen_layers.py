"""Finds the layers of a Linen model from its parameters.

A compact module makes its layers only when it is called, and a conversion has no inputs to call it
with. Those layers are inferred from names and shapes, and `_linen.py` checks each as it runs.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from flax import linen
from flax.typing import Collection

from jaxgemm._transform.graph import Path
from jaxgemm._transform.packing import Packing
from jaxgemm._transform.view import Unsupported
from jaxgemm.flax._selection import LINEN_TYPES, packing_of

_ATTENTION = {"query": (1, 2), "key": (1, 2), "value": (1, 2), "out": (2, 1)}
_AUTOMATIC_NAME = re.compile(r"([A-Z]\w*)_\d+")
_TYPE_NAMES = [type.__name__ for type in LINEN_TYPES]


class Found(NamedTuple):
    path: Path
    layer: linen.Module  # Where it is not declared in `setup`, a stand-in with its sizes.
    kernel: jax.Array
    doubt: str | None = None

    def packing(self) -> Packing:
        if self.doubt:
            raise Unsupported(self.doubt)
        return packing_of(self.layer, self.kernel)


def layers_with_kernels(model: linen.Module, variables: Collection) -> Iterator[Found]:
    declared = dict(_declared_modules(model.bind(variables)))

    def visit(path: Path, params: Collection, in_attention: bool, stacked: int) -> Iterator[Found]:
        stacked = max(stacked, _stacked_axes(path, params))
        kernel: Any = params.get("kernel")
        if getattr(kernel, "ndim", 0) >= 2:
            if path in declared:
                yield Found(path, declared[path], kernel)
            else:
                yield _infer(path, params, in_attention, stacked)
        for name, child in params.items():
            if isinstance(child, Mapping):
                yield from visit((*path, name), child, _ATTENTION.keys() <= params.keys(), stacked)

    return visit((), linen.unbox(variables["params"]), False, 0)


def _declared_modules(module: linen.Module) -> Iterator[tuple[Path, linen.Module]]:
    """A bound module, and those under it that are fields or are made in `setup`."""
    yield module.path, module
    hasattr(module, "any attribute")  # Looking for a missing one makes Linen run `setup`.
    for child in jax.tree.leaves(list(vars(module).values())):
        if isinstance(child, linen.Module) and child.parent is module:
            yield from _declared_modules(child)


def _stacked_axes(path: Path, params: Collection) -> int:
    """How many leading axes `scan` or `vmap` evidently gave all the parameters under a module."""
    leaves = jax.tree.leaves_with_path(params)
    if len({leaf.shape[:1] for _, leaf in leaves}) != 1 or min(x.ndim for _, x in leaves) < 2:
        return 0
    for keys, leaf in leaves:
        owner, name = ["", "", *path, *(str(getattr(key, "key", "")) for key in keys)][-2:]
        if name == "scale":  # A normalization's, which has one axis of its own.
            return leaf.ndim - 1
        if name == "kernel" and re.fullmatch(r"Dense_\d+", owner):
            return leaf.ndim - 2
    return int(bool(path) and path[-1].startswith(("Scan", "Vmap")))


def _infer(path: Path, params: Collection, in_attention: bool, stacked: int) -> Found:
    name, kernel = path[-1], params["kernel"]
    automatic = _AUTOMATIC_NAME.fullmatch(name)
    kind = automatic and re.sub("^(Scan|Vmap|Checkpoint|Jit)+", "", automatic[1])
    counts, doubt = None, None
    if kind and kind not in _TYPE_NAMES:
        doubt = f"{kind} is not exactly {', '.join(_TYPE_NAMES[:-1])} or {_TYPE_NAMES[-1]}"
    elif params.keys() - {"kernel", "bias"}:
        doubt = "it has parameters that a dense layer has not"
    elif kind == "Dense" or kernel.ndim - stacked == 2:
        counts = (1, 1)
    elif in_attention and name in _ATTENTION and kernel.ndim > 2:
        counts = _ATTENTION[name]
    elif "bias" in params:
        counts = _counts_from_bias(kernel.shape, params["bias"].shape, may_be_conv=not kind)
    if counts is None and doubt is None:
        doubt = f"its name and its kernel, {kernel.shape}, do not show its type; make it in `setup`"

    in_count, out_count = counts or (1, 1)
    layer: linen.Module = linen.Dense(kernel.shape[-1], name=name, parent=None)
    if counts != (1, 1):
        features, axis = kernel.shape[-out_count:], tuple(range(-in_count, 0))
        layer = linen.DenseGeneral(features, axis, name=name, parent=None)
    return Found(path, layer, kernel, doubt)


def _counts_from_bias(
    kernel: tuple[int, ...], bias: tuple[int, ...], may_be_conv: bool
) -> tuple[int, int] | None:
    """The numbers of input and output axes, if just one choice gives this bias."""
    in_count = len(kernel) - len(bias)
    if in_count < 1 or (in_count > 1 and may_be_conv):
        return None
    choices = [
        (in_count, len(bias) - leading)
        for leading in range(len(bias))
        if kernel[:leading] + kernel[leading + in_count :] == bias
    ]
    return choices[0] if len(choices) == 1 else None
