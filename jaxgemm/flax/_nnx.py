"""Finding and quantizing the layers of an NNX model."""

import functools
from typing import Any

from flax import nnx

from jaxgemm._transform.packing import Packing
from jaxgemm.flax._layers import (
    QuantizedEinsum,
    QuantizedLinear,
    QuantizedLinearGeneral,
    QuantizedWeight,
)
from jaxgemm.flax._packing import einsum_packing, pack
from jaxgemm.flax._projection import Numerics
from jaxgemm.flax._selection import NNX_TYPES, Path, Selection, Unconvertible, require_plain

_REPLACEMENTS: dict[type, type] = {
    nnx.Linear: QuantizedLinear,
    nnx.LinearGeneral: QuantizedLinearGeneral,
    nnx.Einsum: QuantizedEinsum,
}
_REPLACED_ATTRIBUTES = {"kernel", "dot_general", "dot_general_cls", "einsum_op", "promote_dtype"}


def layers_with_kernels(model: nnx.Module) -> list[tuple[Path, Any]]:
    """Each once, however often the model refers to it."""
    return [
        (path, node)
        for path, node in nnx.iter_graph(model, graph=True)
        if isinstance(node, NNX_TYPES)
        or (isinstance(node, nnx.Module) and isinstance(vars(node).get("kernel"), nnx.Variable))
    ]


def quantize_model(
    model: nnx.Module,
    format: str,
    layout: int | None,
    activations: str | None,
    selection: Selection,
) -> nnx.Module:
    model = nnx.clone(model, graph=True)
    weights: dict[tuple[int, Packing], QuantizedWeight] = {}  # So that tied kernels stay tied.

    def convert(layer: Any) -> None:
        require_plain(layer)
        kernel = layer.kernel.get_value()
        packing = _packing(layer, kernel.shape)
        key = (id(layer.kernel), packing)
        if key not in weights:
            weights[key] = QuantizedWeight(pack(kernel, packing, format, layout))
        numerics = Numerics.of(layer, kernel.dtype, activations)
        # In place, which reaches layers that are shared, held in tuples, or the model itself.
        for name in _REPLACED_ATTRIBUTES & vars(layer).keys():
            delattr(layer, name)
        object.__setattr__(layer, "__class__", _REPLACEMENTS[type(layer)])
        layer._hold(weights[key], layer.bias, packing, numerics)

    for path, layer in layers_with_kernels(model):
        selection.convert(path, layer, functools.partial(convert, layer))
    return model


def _packing(layer: Any, shape: tuple[int, ...]) -> Packing:
    if isinstance(layer, nnx.Einsum):
        _require_stack_of(shape, tuple(layer.kernel_shape))
        return einsum_packing(shape, layer.einsum_str)
    if isinstance(layer, nnx.Linear):
        _require_stack_of(shape, (layer.in_features, layer.out_features))
        return Packing.of_dense(shape, 1, 1)
    _require_stack_of(shape, (*layer.batch_axis.values(), *layer.in_features, *layer.out_features))
    return Packing.of_dense(shape, len(layer.in_features), len(layer.out_features))


def _require_stack_of(shape: tuple[int, ...], own: tuple[int, ...]) -> None:
    if shape[len(shape) - len(own) :] != own:
        raise Unconvertible(f"its kernel is {shape}, which is not {own} stacked on leading axes")
