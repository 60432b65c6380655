"""Running a Linen model with its layers on jaxgemm.

The result is an instance of a subclass with the same name and fields, so it has the same variables
and methods wherever it is used. Each method intercepts the layers that it calls.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen

from jaxgemm.flax._hooks import Hooks
from jaxgemm.flax._selection import (
    LINEN_TYPES,
    ORIGINAL_TYPE,
    Path,
    Selection,
    Where,
    require_hookable,
    type_of,
)

# Part of jit's cache key. Otherwise `linen.jit` would share a trace with the original model.
_running = jax.make_user_context(None)


def accelerate_model(model: Any, hooks: Hooks, where: Where | None) -> Any:
    original: type = type(model)
    if type_of(model) is not original:
        raise TypeError("This Linen model is already accelerated. Convert the original instead.")
    # A module made inside another has taken its name there, and a clone would ask for it again.
    result = model.clone() if model.parent is None else copy.copy(model)
    object.__setattr__(result, "__class__", _subclass(original, hooks, where))
    return result


@functools.lru_cache(maxsize=128)  # So that equal conversions give equal modules.
def _subclass(original: type, hooks: Hooks, where: Where | None) -> type:
    conversion = _Conversion(hooks, where)
    methods = {
        name: conversion.around(method)
        for name, method in inspect.getmembers_static(original, inspect.isfunction)
        if name in ("__call__", "apply", "init_with_output")
        or not (name.startswith("_") or hasattr(linen.Module, name))
    }
    return type(original.__name__, (original,), {**methods, ORIGINAL_TYPE: original})


class _Conversion:
    def __init__(self, hooks: Hooks, where: Where | None) -> None:
        self._hooks, self._where = hooks, where
        self._has_converted = False

    def around(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def accelerated(module: linen.Module, /, *args: Any, **kwargs: Any) -> Any:
            if _running.value is self:
                return method(module, *args, **kwargs)
            run = _Run(self._hooks, self._where, () if module.scope is None else module.path)
            with _running(self), linen.intercept_methods(run.intercept):
                result = method(module, *args, **kwargs)
            self._has_converted |= any(run.converted.values())
            # Meeting no layer is no news from a lesser method, or from a trace that was cached.
            if run.selection.has_skipped or (run.is_whole and not self._has_converted):
                run.selection.report()
            return result

        return linen.nowrap(accelerated)


class _Run:
    """One call of an accelerated model."""

    def __init__(self, hooks: Hooks, where: Where | None, root: Path) -> None:
        self._hooks, self._root = hooks, root
        self.selection = Selection("accelerate", where)
        self.converted: dict[Path, bool] = {}
        self.is_whole = False

    def intercept(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name != "__call__" or layer.scope is None:
            return method(*args, **kwargs)
        self.is_whole |= layer.path == self._root
        if type_of(layer) in LINEN_TYPES and self._converts(layer):
            if isinstance(layer, linen.Einsum):
                return _einsum(self._hooks, layer, *args, **kwargs)
            own = layer.dot_general
            object.__setattr__(layer, "dot_general", self._hooks.dot_general)
            try:
                return method(*args, **kwargs)
            finally:
                object.__setattr__(layer, "dot_general", own)
        result = method(*args, **kwargs)
        # Only now: `init` has just made the kernel, and a lifted layer has called its plain self.
        if layer.has_variable("params", "kernel"):
            self._converts(layer)
        return result

    def _converts(self, layer: Any) -> bool:
        def check() -> bool:
            require_hookable(layer)
            return True

        if layer.path not in self.converted:
            inside = layer.path[: len(self._root)] == self._root
            path = layer.path[len(self._root) :] if inside else layer.path
            self.converted[layer.path] = bool(self.selection.convert(path, layer, check))
        return self.converted[layer.path]


def _einsum(hooks: Hooks, layer: Any, inputs: Any, einsum_str: str | None = None) -> jax.Array:
    """In place of the layer's own call, which has no hook."""
    subscripts = linen.merge_param("einsum_str", layer.einsum_str, einsum_str).replace(" ", "")
    kernel = layer.param("kernel", layer.kernel_init, layer.shape, layer.param_dtype)
    bias = None
    if layer.use_bias:
        stored, broadcast = layer._get_bias_shape(subscripts, inputs, kernel)
        bias = layer.param("bias", layer.bias_init, stored, layer.param_dtype).reshape(broadcast)
    x, kernel, bias = layer.promote_dtype(inputs, kernel, bias, dtype=layer.dtype)
    options = {"precision": layer.precision, "preferred_element_type": layer.preferred_element_type}
    y = hooks.einsum(subscripts, x, kernel, **options)
    return y if bias is None else y + bias
