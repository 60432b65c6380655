"""Quantizing the layers of a Linen model, and running it."""

import dataclasses
import functools
import warnings
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, serialization
from flax.core import FrozenDict, freeze
from flax.linen.module import InterceptorContext
from flax.traverse_util import flatten_dict, unflatten_dict
from flax.typing import VariableDict
from jax.typing import ArrayLike

from jaxgemm._api.signatures import einsum_axes
from jaxgemm._arrays.node import Node, static
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import Axes
from jaxgemm._transform.calibration.batches import Model
from jaxgemm._transform.graph import Path
from jaxgemm._transform.modules import Method, in_params
from jaxgemm._transform.packing import Packing
from jaxgemm._transform.view import Unsupported
from jaxgemm.flax._defaults import routers_in, spared_layers
from jaxgemm.flax._linen_layers import layers_with_kernels
from jaxgemm.flax._projection import Numerics, dense_axes, project
from jaxgemm.flax._selection import Kernel, Selection, as_tuple, describe, require_plain

COLLECTION = "quantized"


@dataclasses.dataclass(frozen=True)
class KernelInfo:
    packing: Packing
    kernel_dtype: np.dtype
    activations: str | None


_Plan = KernelInfo  # Pickles of 0.1.0 and 0.2.0 have this name.


class _Kernel(Node):
    """Stands in "params" during a call, because lifted transforms hide other collections."""

    stays_quantized: ClassVar[bool] = True  # `accelerate` does not show it as a dense array.

    weight: ScaledArray
    info: KernelInfo = static()


class QuantizedModule(linen.Module):
    """A Linen model whose `apply` takes the variables that `quantize_weights` returned."""

    model: linen.Module
    plans: tuple[tuple[Path, KernelInfo], ...]  # Pickles hold this name.

    @linen.nowrap
    def apply(self, variables: VariableDict, *args: Any, **kwargs: Any) -> Any:
        """As the model's `apply`. `method` is a name, or a method of the model's class."""
        with linen.intercept_methods(_intercept):
            result = self.model.apply(_with_kernels(variables, dict(self.plans)), *args, **kwargs)
        if kwargs.get("mutable", False) is False and not kwargs.get("capture_intermediates"):
            return result
        out, mutated = result
        if "params" in mutated:
            flat = flatten_dict(mutated["params"])
            dense = {path: x for path, x in flat.items() if not isinstance(x, _Kernel)}
            mutated = _like(mutated, {**mutated, "params": unflatten_dict(dense)})
        return out, mutated

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A quantized Linen model runs only through its own `apply`. Initialize and convert "
            "the outermost model, and pick its layers with `where`."
        )


def quantize_model(
    model: linen.Module, variables: VariableDict, selection: Selection
) -> tuple[QuantizedModule, VariableDict]:
    params = flatten_dict(variables["params"])
    found = {each.path: each for each in layers_with_kernels(model, variables)}
    layers = {path: each.layer for path, each in found.items()}
    spare = functools.partial(_spared, model, linen.unbox(variables))
    picked = selection.pick(layers, lambda path: found[path].packing(), spare)
    kernels, infos = {}, {}
    for path, (packing, format) in picked.items():
        kernel, key = found[path].kernel, (*path, "kernel")
        kernels[key] = Kernel(("params", *key), kernel, packing, format)
        infos[key] = KernelInfo(packing, kernel.dtype, selection.activations)
        del params[key]
    apply = functools.partial(model.apply, mutable=True)
    weights = selection.pack(Model(apply, {0: linen.unbox(variables)}, in_params), kernels)
    converted = {**variables, "params": unflatten_dict(params), COLLECTION: unflatten_dict(weights)}
    return QuantizedModule(model, tuple(infos.items()), parent=None), _like(variables, converted)


def _spared(
    model: linen.Module, variables: VariableDict, packings: dict[Path, Packing]
) -> dict[Path, str]:
    params = flatten_dict(variables["params"])
    tables = {x.shape[-2] for path, x in params.items() if path[-1] == "embedding" and x.ndim > 1}
    apply = functools.partial(model.apply, mutable=True)
    routers = functools.cache(functools.partial(routers_in, apply, variables))

    def routes(path: Path) -> bool | None:
        return routers(packings[path].matrix[1]).get(("params", *path, "kernel"))

    return spared_layers(packings, tables, routes)


def _like(example: VariableDict, variables: dict) -> VariableDict:
    return freeze(variables) if isinstance(example, FrozenDict) else variables


def _with_kernels(variables: VariableDict, infos: dict[Path, KernelInfo]) -> VariableDict:
    weights = flatten_dict(variables.get(COLLECTION, {}))
    params = flatten_dict(variables.get("params", {}))
    for path, info in infos.items():
        if path not in weights:
            raise ValueError(
                f"variables[{COLLECTION!r}] has no {describe(path)}. Pass all the collections that "
                "`quantize_weights` returned, as in `{**variables, 'params': params}`."
            )
        params[path] = _Kernel(weights[path], info)
    return {**variables, "params": unflatten_dict(params)}


def _intercept(method: Method, args: tuple, kwargs: dict, context: InterceptorContext) -> object:
    layer = context.module
    kernel = None if layer.scope is None else layer.get_variable("params", "kernel")
    if not isinstance(kernel, _Kernel):
        return method(*args, **kwargs)
    try:
        require_plain(layer)
    except Unsupported as reason:
        _decode_on_request(layer, kernel, reason)
        return method(*args, **kwargs)
    if context.method_name != "__call__":
        return method(*args, **kwargs)
    return _call(layer, kernel, *args, **kwargs)


def _call(
    layer: linen.Module, kernel: _Kernel, inputs: ArrayLike, einsum_str: str | None = None
) -> jax.Array:
    x, info = jnp.asarray(inputs), kernel.info
    axes = _axes(layer, x, info.packing.kernel_shape(kernel.weight), einsum_str)
    bias = None
    if layer.use_bias:
        bias = linen.unbox(layer.get_variable("params", "bias"))
        if bias is None:
            raise ValueError(f"variables['params'] has no bias for {describe(layer.path)}.")
    numerics = Numerics.of(layer, info.kernel_dtype, info.activations)
    return project(x, kernel.weight, bias, info.packing, axes, numerics)


def _axes(
    layer: linen.Module, x: jax.Array, shape: tuple[int, ...], einsum_str: str | None
) -> Axes:
    if isinstance(layer, linen.Einsum):
        subscripts = linen.merge_param("einsum_str", layer.einsum_str, einsum_str)
        return einsum_axes(subscripts, x.shape, shape)
    summed, batch = getattr(layer, "axis", -1), getattr(layer, "batch_dims", ())
    return dense_axes(x, shape, as_tuple(summed), as_tuple(batch))


def _decode_on_request(layer: linen.Module, kernel: _Kernel, reason: Unsupported) -> None:
    """Lets a layer that only looked like a dense one run its own code."""

    def param(name: str, *args: Any, **kwargs: Any) -> object:
        if name != "kernel":
            return type(layer).param(layer, name, *args, **kwargs)
        warnings.warn(
            f"{describe(layer.path)} was quantized as a dense layer, but {reason}, so each call "
            "decodes its weight. Leave it out with `where` to avoid that.",
            stacklevel=2,
        )
        return kernel.info.packing.unpack(kernel.weight, kernel.info.kernel_dtype)

    object.__setattr__(layer, "param", param)


def _to_state(q: ScaledArray) -> dict[str, jax.Array]:
    return {path[0].name: leaf for path, leaf in jax.tree.leaves_with_path(q)}


def _from_state(target: ScaledArray, state: dict[str, jax.Array]) -> ScaledArray:
    names = list(_to_state(target))
    if set(names) != set(state):
        raise ValueError(f"{target} has the leaves {names}, but the saved ones are {list(state)}.")
    return jax.tree.unflatten(jax.tree.structure(target), [state[name] for name in names])


serialization.register_serialization_state(ScaledArray, _to_state, _from_state)
