"""Which layers `quantize_weights` takes, how it packs each, and why it skips others."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import lax

from jaxgemm._api.blocked_axis import users_level
from jaxgemm._api.products import dot_general, einsum
from jaxgemm._api.quantize import prepare, quantize
from jaxgemm._api.training import _QuantizedDotGeneral
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.formats import find_format
from jaxgemm._transform.calibration.batches import Batch, Model
from jaxgemm._transform.calibration.passes import Key, Target, calibrated
from jaxgemm._transform.graph import Path
from jaxgemm._transform.modules import original_type
from jaxgemm._transform.packing import Packing
from jaxgemm._transform.selection import DENSE
from jaxgemm._transform.view import Unsupported
from jaxgemm.flax._hooks import RecipeEinsum

Where = Callable[[Path, Any], bool | str | None]

NNX_TYPES = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum)
LINEN_TYPES = (linen.Dense, linen.DenseGeneral, linen.Einsum)
_PLAIN_HOOKS = {
    "dot_general": (None, lax.dot_general, dot_general),
    "dot_general_cls": (None,),
    "einsum_op": (jnp.einsum, einsum),
}
_RECIPE_HOOKS = (_QuantizedDotGeneral, RecipeEinsum)
_PLAIN_PROMOTIONS = (nnx.nn.dtypes.promote_dtype, linen.dtypes.promote_dtype)


class Kernel(NamedTuple):
    path: Path  # This is the parameter's, as `jaxgemm.accelerate` has it.
    array: jax.Array
    packing: Packing
    format: str


class Selection(NamedTuple):
    """The user's arguments. It applies `where` or the defaults, and reports what was skipped."""

    format: str
    where: Where | None
    activations: str | None
    layout: int | None
    batches: list[Batch] | None

    def pick(
        self,
        layers: Mapping[Path, object],
        packing: Callable[[Path], Packing],
        spare: Callable[[dict[Path, Packing]], dict[Path, str]],
    ) -> dict[Path, tuple[Packing, str]]:
        """How to quantize each picked layer, and to which format.

        `packing` raises Unsupported for a layer that must stay, and `spare` gives the defaults.
        """
        packings, formats, skipped = {}, {}, {}
        for path, layer in layers.items():
            answer = True if self.where is None else self.where(path, layer)
            if answer and answer != DENSE:
                formats[path] = find_format(answer).name if isinstance(answer, str) else self.format
                try:
                    packings[path] = packing(path)
                except Unsupported as reason:
                    skipped[path] = str(reason)
        spared = spare(packings) if self.where is None else {}
        picked = {path: (x, formats[path]) for path, x in packings.items() if path not in spared}
        if not picked:
            skipped |= {path: f"it is {x}, which `where` can pick" for path, x in spared.items()}
        if skipped or not picked:
            lines = "".join(f"\n  {describe(path)}: {why}" for path, why in skipped.items())
            found = f"converted {len(picked)} layers and skipped these, which `where` can leave out"
            message = f"{found}:{lines}" if picked else f"found no layer to convert.{lines}"
            warnings.warn(f"quantize_weights {message}", stacklevel=users_level())
        return picked

    def pack(self, model: Model, kernels: Mapping[Key, Kernel]) -> dict[Key, ScaledArray]:
        """The quantized weights. Calibration runs `model`, which must still be dense."""
        targets = {}
        for key, (path, kernel, packing, format) in kernels.items():
            pack = _pack.eval_shape if isinstance(kernel, jax.ShapeDtypeStruct) else _pack
            targets[key] = Target(path, packing, pack(kernel, packing, format, self.layout))
        return calibrated(model, self.batches, targets)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _pack(kernel: jax.Array, packing: Packing, format: str, layout: int | None) -> ScaledArray:
    return prepare(quantize(packing.merged(kernel), format), layout=layout)


def packing_of(layer: Any, kernel: jax.Array) -> Packing:
    """For a layer of either library. It raises Unsupported for one that must stay as it is."""
    require_plain(layer)
    if not jnp.issubdtype(kernel.dtype, jnp.floating):
        raise Unsupported(f"its kernel is {kernel.dtype}, not a real float")
    if isinstance(layer, nnx.Einsum | linen.Einsum):
        return _einsum_packing(kernel.shape, layer.einsum_str)
    outputs = layer.features if isinstance(layer, linen.Module) else layer.out_features
    in_count, out_count = (len(as_tuple(x)) for x in (getattr(layer, "axis", -1), outputs))
    return Packing.of_dense(kernel.shape, in_count, out_count)


def _einsum_packing(shape: tuple[int, ...], subscripts: str | None) -> Packing:
    if subscripts is None:
        raise Unsupported("its subscripts are known only when it is called")
    operands, _, out = subscripts.replace(" ", "").partition("->")
    inputs, _, kernel = operands.partition(",")
    axes = {letter: axis - len(kernel) for axis, letter in enumerate(kernel)}
    in_axes = [axis for letter, axis in axes.items() if letter not in out]
    is_product = len(axes) == len(kernel) and all(letter in inputs + out for letter in kernel)
    if not (is_product and in_axes):
        raise Unsupported(f"{subscripts!r} is not a product that names each kernel axis once")
    return Packing.of(shape, [axis for x, axis in axes.items() if x not in inputs], in_axes)


def as_tuple(value: int | Iterable[int]) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Iterable) else (value,)


def describe(path: Path) -> str:
    return "/".join(map(str, path)) or "the model"


def require_plain(layer: Any) -> None:
    """Raises Unsupported if a replacement for `layer` would lose some of what it does."""
    if original_type(layer) not in NNX_TYPES + LINEN_TYPES:
        parents = [base.__name__ for base in NNX_TYPES + LINEN_TYPES if isinstance(layer, base)]
        relation = f"a subclass of {parents[0]}" if parents else "not a dense or einsum layer"
        raise Unsupported(f"{type(layer).__name__} is {relation}")
    for hook, plain in _PLAIN_HOOKS.items():
        product = getattr(layer, hook, plain[0])
        if product not in plain and not isinstance(product, _RECIPE_HOOKS):
            raise Unsupported(f"it has its own {hook}")
    if layer.promote_dtype not in _PLAIN_PROMOTIONS:
        raise Unsupported("it has its own promote_dtype")
