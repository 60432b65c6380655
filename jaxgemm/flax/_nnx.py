"""Finding and quantizing the layers of an NNX model."""

import functools
from typing import Any

from flax import nnx

from jaxgemm._transform import nnx_graphs
from jaxgemm._transform.arguments import parameters_in
from jaxgemm._transform.calibration.batches import Model
from jaxgemm._transform.defaults import ADAPTER, VOCABULARY
from jaxgemm._transform.graph import Path
from jaxgemm._transform.modules import original_type
from jaxgemm._transform.packing import Packing
from jaxgemm._transform.view import Unsupported
from jaxgemm.flax import _layers
from jaxgemm.flax._defaults import routers_in, spared_layers
from jaxgemm.flax._projection import Numerics
from jaxgemm.flax._selection import (
    NNX_TYPES,
    Kernel,
    Selection,
    as_tuple,
    packing_of,
    require_plain,
)

_REPLACEMENTS: dict[type, type] = {
    nnx.Linear: _layers.QuantizedLinear,
    nnx.LinearGeneral: _layers.QuantizedLinearGeneral,
    nnx.Einsum: _layers.QuantizedEinsum,
}
_REPLACED_ATTRIBUTES = {"kernel", "dot_general", "dot_general_cls", "einsum_op", "promote_dtype"}


def _layers_with_kernels(model: nnx.Module) -> dict[Path, Any]:
    """Each once, however often the model refers to it."""
    return {
        path: node
        for path, node in nnx.iter_graph(model, graph=True)
        if isinstance(node, NNX_TYPES)
        or (isinstance(node, nnx.Module) and isinstance(vars(node).get("kernel"), nnx.Variable))
    }


def quantize_model(model: nnx.Module, selection: Selection) -> nnx.Module:
    model = nnx.clone(model, graph=True)
    layers, spare = _layers_with_kernels(model), functools.partial(_spared, model)
    picked = selection.pick(layers, lambda path: _packing(layers[path]), spare)
    # Tied kernels have one key, and so stay tied. Their parameter has the path of only one.
    keys = {path: (id(layers[path].kernel), *how) for path, how in picked.items()}
    paths = {id(x): own.path for _, own, x in parameters_in(nnx_graphs.split(model, tracks=False))}
    kernels = {
        key: Kernel(paths.get(key[0], path), layers[path].kernel.get_value(), *picked[path])
        for path, key in keys.items()
    }
    packed = selection.pack(Model(lambda model, *args: model(*args), {0: model}), kernels)
    weights = {key: _layers.QuantizedWeight(q) for key, q in packed.items()}
    for path, key in keys.items():
        layer, (_, kernel, packing, _) = layers[path], kernels[key]
        numerics = Numerics.of(layer, kernel.dtype, selection.activations)
        # In place, which reaches layers that are shared, held in tuples, or the model itself.
        for name in _REPLACED_ATTRIBUTES & vars(layer).keys():
            delattr(layer, name)
        object.__setattr__(layer, "__class__", _REPLACEMENTS[original_type(layer)])
        layer._hold(weights[key], layer.bias, packing, numerics)
    return model


def _spared(model: nnx.Module, packings: dict[Path, Packing]) -> dict[Path, str]:
    nodes: dict[Path, Any] = {
        path: x for path, x in nnx.iter_graph(model, graph=True) if isinstance(x, nnx.Module)
    }
    tables = [node for node in nodes.values() if isinstance(node, nnx.Embed)]
    traces: dict[object, dict[Path, bool]] = {}

    @functools.cache
    def routers_under(path: Path, width: int) -> dict[Path, bool]:
        # A model's many equal blocks are traced once.
        inner = tuple(x[len(path) :] for x in packings if x[: len(path)] == path)
        key = type(nodes[path]), width, inner
        if key not in traces:
            traces[key] = routers_in(lambda module, x: module(x), nodes[path], width)
        return traces[key]

    def routes(path: Path) -> bool | None:
        around = (end for end in range(len(path)) if callable(nodes.get(path[:end])))
        _, width = packings[path].matrix
        found = [routers_under(path[:end], width).get((*path[end:], "kernel")) for end in around]
        return None if set(found) <= {None} else any(found)

    spared = spared_layers(packings, {table.num_embeddings for table in tables}, routes)
    for path in packings:
        if any(nodes[path].kernel is table.embedding for table in tables):
            spared[path] = VOCABULARY
        elif isinstance(nodes[path].kernel, nnx.LoRAParam):
            spared[path] = ADAPTER
    return spared


def _packing(layer: Any) -> Packing:
    require_plain(layer)
    kernel = layer.kernel.get_value()
    if isinstance(layer, nnx.Einsum):
        own = tuple(layer.kernel_shape)
    else:
        batch = getattr(layer, "batch_axis", {}).values()
        own = (*batch, *as_tuple(layer.in_features), *as_tuple(layer.out_features))
    if (shape := kernel.shape)[len(shape) - len(own) :] != own:
        raise Unsupported(f"its kernel is {shape}, which is not {own} stacked on leading axes")
    return packing_of(layer, kernel)
