"""Moving a whole model's products to jaxgemm in one call."""

import functools
from typing import Any, TypeVar

from flax import linen, nnx

from jaxgemm.flax import _linen, _linen_accelerate, _nnx
from jaxgemm.flax._hooks import Hooks
from jaxgemm.flax._selection import Selection, Where, require_hookable

Model = TypeVar("Model")


def accelerate(model: Model, recipe: str | None = None, *, where: Where | None = None) -> Model:
    """A copy of a model whose dense, einsum and attention projections multiply on jaxgemm.

    Its parameters and checkpoints stay as they were. Only Flax's own layer types are converted,
    not their subclasses; a warning lists what was skipped. A Linen model's layers exist only while
    it runs, so `where` is asked, and the warning comes, then.

    Args:
        model: An NNX or a Linen module. It is left as it is.
        recipe: "fp8_block" or "mxfp8" runs each product and its gradients in FP8, as
            `quantized_dot_general` does. None keeps the layers' own dtypes.
        where: `where(path, layer)` says whether to convert a layer. `path` is a tuple of keys.
    """
    hooks, selection = Hooks.of(recipe), Selection("accelerate", where)
    if isinstance(model, _linen.QuantizedModule):
        raise TypeError("This Linen model is quantized. Accelerate it before `quantize_weights`.")
    if isinstance(model, linen.Module):
        return _linen_accelerate.accelerate_model(model, hooks, where)
    if not isinstance(model, nnx.Module):
        raise TypeError(f"The model must be an NNX or Linen module, not {type(model).__name__}.")
    result = nnx.clone(model, graph=True)
    for path, layer in _nnx.layers_with_kernels(result):
        selection.convert(path, layer, functools.partial(_install, hooks, layer))
    selection.report()
    return result


def _install(hooks: Hooks, layer: Any) -> None:
    require_hookable(layer)
    if isinstance(layer, nnx.Einsum):
        layer.einsum_op = hooks.einsum
    else:
        layer.dot_general = hooks.dot_general
