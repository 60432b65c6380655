"""Which of a model's layers a conversion takes, and the report on those it cannot."""

import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import linen, nnx
from jax import lax

from jaxgemm._api.products import dot_general, einsum
from jaxgemm._api.training import _QuantizedDotGeneral
from jaxgemm.flax._hooks import RecipeEinsum

Path = tuple[Any, ...]
Where = Callable[[Path, Any], bool]

NNX_TYPES = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum)
LINEN_TYPES = (linen.Dense, linen.DenseGeneral, linen.Einsum)
_PLAIN_HOOKS = {
    "dot_general": (None, lax.dot_general, dot_general),
    "dot_general_cls": (None,),
    "einsum_op": (jnp.einsum, einsum),
}
_RECIPE_HOOKS = (_QuantizedDotGeneral, RecipeEinsum)
_PLAIN_PROMOTIONS = (nnx.nn.dtypes.promote_dtype, linen.dtypes.promote_dtype)
ORIGINAL_TYPE = "_jaxgemm_original_type"  # An attribute of the classes that `accelerate` makes.


class Unconvertible(Exception):
    """Why a layer stays as it is."""


class Selection:
    """Applies the user's `where`, and remembers the layers it asked for that were skipped."""

    def __init__(self, function: str, where: Where | None) -> None:
        if where is not None and not callable(where):
            raise TypeError(f"`where` must be a function of (path, layer), not {where!r}.")
        self._function, self._where = function, where
        self._skipped: list[str] = []
        self._converted = 0

    def convert(self, path: Path, layer: Any, conversion: Callable[[], Any]) -> Any:
        """The result of `conversion`, or None if the layer is unwanted or Unconvertible."""
        if self._where is not None and not self._where(path, layer):
            return None
        try:
            result = conversion()
        except Unconvertible as reason:
            self._skipped.append(f"\n  {describe(path)}: {reason}")
            return None
        self._converted += 1
        return result

    @property
    def has_skipped(self) -> bool:
        return bool(self._skipped)

    def report(self) -> None:
        """Warns the caller of the public function, if there is anything to say."""
        if self._skipped:
            message = (
                f"{self._function} converted {self._converted} layers and skipped these, which "
                f"`where` can leave out:{''.join(self._skipped)}"
            )
        elif not self._converted:
            message = f"{self._function} found no layer to convert."
        else:
            return
        warnings.warn(message, stacklevel=3)


def describe(path: Path) -> str:
    return "/".join(map(str, path)) or "the model"


def type_of(layer: Any) -> type:
    return vars(type(layer)).get(ORIGINAL_TYPE, type(layer))


def require_plain(layer: Any) -> None:
    """Raises Unconvertible if a replacement for `layer` would lose some of what it does."""
    require_hookable(layer)
    if layer.promote_dtype not in _PLAIN_PROMOTIONS:
        raise Unconvertible("it has its own promote_dtype")


def require_hookable(layer: Any) -> None:
    """Raises Unconvertible if `layer` might ignore a new product, or has one of its own."""
    if type_of(layer) not in NNX_TYPES + LINEN_TYPES:
        parents = [base.__name__ for base in NNX_TYPES + LINEN_TYPES if isinstance(layer, base)]
        relation = f"a subclass of {parents[0]}" if parents else "not a dense or einsum layer"
        raise Unconvertible(f"{type(layer).__name__} is {relation}")
    for hook, plain in _PLAIN_HOOKS.items():
        product = getattr(layer, hook, plain[0])
        if product not in plain and not isinstance(product, _RECIPE_HOOKS):
            raise Unconvertible(f"it has its own {hook}")
