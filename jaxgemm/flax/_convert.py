"""The public functions that convert a whole model in one call."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flax import linen, nnx

from jaxgemm._api.quantize import find_layout
from jaxgemm._api.recipes import find_recipe
from jaxgemm._spec.formats import find_format
from jaxgemm._transform.arguments import check_where
from jaxgemm._transform.calibration.batches import checked_batches
from jaxgemm._transform.graph import Parameter
from jaxgemm._transform.linen_modules import ByLayer, accelerated_linen
from jaxgemm._transform.modules import Model, accelerated_nnx
from jaxgemm.flax import _linen, _nnx
from jaxgemm.flax._selection import Selection, Where

_by_layer = functools.lru_cache(maxsize=128)(ByLayer)  # So equal conversions give equal modules.


def accelerate(model: Model, recipe: str | None = None, *, where: Where | None = None) -> Model:
    """A copy of a model whose products with its parameters run on jaxgemm where that gains.

    It is `jaxgemm.accelerate(model, recipe)`, except that `where` is asked about layers.

    Args:
        model: An NNX or a Linen module. It is left as it is.
        recipe: "fp8_block" or "mxfp8" runs each product and its gradients in FP8. By default it
            spares the same weights as `jaxgemm.accelerate`.
        where: `where(path, layer)` picks among the modules that hold a weight, other than
            embeddings, in place of the defaults. `path` is a tuple of keys. It returns whether to
            convert one, a recipe for it, or "dense" for none.

    Returns:
        The copy. Its parameters and checkpoints are as they were.

    Raises:
        TypeError: If `model` is no Flax module or is a quantized Linen one, or `where` is no
            function.
        ValueError: If `recipe` is unknown.

    Examples:
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.Linear(64, 2, rngs=rngs))
        >>> fast = jaxgemm.flax.accelerate(
        ...     model, "fp8_block", where=lambda path, layer: layer.out_features > 2
        ... )
        >>> fast(jnp.ones((8, 64))).shape
        (8, 2)
    """
    if recipe is not None:
        find_recipe(recipe)
    _check(model, where, "is quantized. Accelerate it before `quantize_weights`.")
    if isinstance(model, linen.Module):
        return accelerated_linen(model, recipe, where and _by_layer(where))
    if where is None:
        return accelerated_nnx(model, recipe, None)
    containers = nnx.List, nnx.Dict
    layers = {
        path: node
        for path, node in nnx.iter_graph(model, graph=True)
        if isinstance(node, nnx.Module) and not (path and isinstance(node, containers))
    }
    answer = functools.cache(lambda path: where(path, layers[path]))

    def ask(parameter: Parameter) -> object:
        owners = (parameter.path[:end] for end in reversed(range(len(parameter.path))))
        owner = next(owner for owner in owners if owner in layers)
        return not isinstance(layers[owner], nnx.Embed) and answer(owner)

    return accelerated_nnx(model, recipe, ask)


def quantize_weights(
    model: Any,
    format: str,
    *,
    activations: str | None = None,
    where: Where | None = None,
    variables: Mapping[str, Any] | None = None,
    layout: int | None = None,
    calibration: Iterable[Sequence[object]] | None = None,
) -> Any:
    """A copy of a model whose dense, einsum and attention projections hold quantized weights.

    Only Flax's own layer types are converted, not their subclasses; a warning lists what was
    skipped. The weights are frozen and are not parameters, but gradients pass through them.

    Args:
        model: An NNX or a Linen module. It is left as it is.
        format: The weights' format, one of those that `jaxgemm.quantize` takes.
        activations: A format to quantize each converted layer's inputs to, so that large products
            run on FP8 tensor cores. Gradients pass straight through that.
        where: `where(path, layer)` returns whether to convert a layer, or a format for it. `path`
            is a tuple of keys. By default vocabularies, routers and thin layers stay dense.
        variables: A Linen model's variables.
        layout: As in `jaxgemm.prepare`. Pass 1 only to restore a checkpoint that holds it.
        calibration: Batches to fit the weights to, in place of rounding them. Each is a tuple of
            the arguments that the model is called with.

    Returns:
        The NNX model, or for Linen `(module, variables)`, for `module.apply(variables, x)`.

    Raises:
        TypeError: If `model` is no Flax module or is a quantized Linen one, a Linen model lacks
            `variables` or an NNX one has them, or a batch is no tuple.
        ValueError: If a format is unknown or has no such `layout`, or calibration has no batch or
            meets inputs that are not finite.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(64, 128, rngs=nnx.Rngs(0))
        >>> small = jaxgemm.flax.quantize_weights(model, "mxfp4")
        >>> small.weight.get_value()
        ScaledArray('mxfp4', shape=(128, 64), prepared)
        >>> small(jnp.ones((8, 64), jnp.bfloat16)).shape
        (8, 128)
    """
    find_layout(find_format(format), layout)
    if activations is not None:
        find_format(activations)
    batches = None if calibration is None else checked_batches(calibration)
    selection = Selection(format, where, activations, layout, batches)
    _check(model, where, "is already quantized. Convert the original instead.")
    if isinstance(model, linen.Module):
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise TypeError("A Linen model needs `variables={'params': ...}`, as `init` returns.")
        return _linen.quantize_model(model, variables, selection)
    if variables is not None:
        raise TypeError("An NNX model holds its own variables. Pass `variables=None`.")
    return _nnx.quantize_model(model, selection)


def _check(model: object, where: Where | None, if_quantized: str) -> None:
    check_where(where)
    if isinstance(model, _linen.QuantizedModule):
        raise TypeError(f"This Linen model {if_quantized}")
    if not isinstance(model, nnx.Module | linen.Module):
        raise TypeError(f"The model must be an NNX or Linen module, not {type(model).__name__}.")
