"""The arguments that `mlp` and `moe` share, and their checks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxgemm._api.multiply import as_factor
from jaxgemm._api.notes import note
from jaxgemm._api.promotion import Factor
from jaxgemm._api.recipes import find_recipe
from jaxgemm._api.signatures import OutSharding
from jaxgemm._layers.activation import Activation
from jaxgemm._program.recipe import Recipe
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.errors import ShapeError
from jaxgemm._spec.precision import Precision, resolve_precision


class Projection(NamedTuple):
    weight: Factor
    bias: jax.Array | None
    # This is the recipe's form of a dense weight, if it was made before the weight was gathered.
    quantized: ScaledArray | None = None

    def plain(self) -> "Projection":
        """With a weight of `[in, out]`."""
        return Projection(self.weight.mT, self.bias) if isinstance(self, Transposed) else self

    def cast(self, dtype: jnp.dtype) -> "Projection":
        w = self.weight
        return self if isinstance(w, ScaledArray) else self._replace(weight=w.astype(dtype))


class Transposed(Projection):
    """Its weight is dense, and stored `[out, in]`. A scan would save a copy of `w.mT`."""


class Weights(NamedTuple):
    gate: Projection | None
    up: Projection
    down: Projection


class Options(NamedTuple):
    activation: Activation
    recipe: Recipe | None
    precision: Precision
    out_sharding: OutSharding
    yields: bool = False  # See `Product.yields`.

    @classmethod
    def checked(
        cls, function: Activation, recipe: str | None, precision: PrecisionLike, out: OutSharding
    ) -> "Options":
        found = None if recipe is None else find_recipe(recipe)
        return cls(function, found, resolve_precision(precision), out)


def floats(name: str, x: ArrayLike | ScaledArray | None) -> jax.Array:
    array = None if x is None else as_factor(x)
    if not isinstance(array, jax.Array):
        fix = " Call `jaxgemm.dequantize`." * (x is not None)
        raise TypeError(f"`{name}` must be a dense array, not {x}.{fix}")
    if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize < 2:
        raise TypeError(
            f"`{name}` must hold floats of 16 bits or more, not {array.dtype}. Use `astype`, or "
            "for a quantized weight a ScaledArray."
        )
    return array


def checked_weights(x: jax.Array, given: tuple[Any, ...], biases: Any, stacked: bool) -> Weights:
    """`given` is gate, up and down. If `stacked`, each has a leading axis of experts."""
    biases = (None,) * 3 if biases is None else biases
    if not isinstance(biases, tuple | list) or len(biases) != 3:
        found = f"{len(biases)} of them" if isinstance(biases, tuple | list) else "one array"
        raise TypeError(f"`biases` is (gate's, up's, down's), any of them None, not {found}.")
    if given[0] is None and biases[0] is not None:
        raise ValueError("`biases[0]` is the gate's, but `gate` is None. Pass None for it too.")
    names = Weights._fields[given[0] is None :]
    weights = {
        name: as_factor(w) if isinstance(w, ScaledArray) else floats(name, w)
        for name, w in zip(names, given[-len(names) :], strict=True)
    }
    _check_shapes(x.shape, {name: w.shape for name, w in weights.items()}, stacked)

    def projection(name: str, bias: ArrayLike | None) -> Projection | None:
        if name not in weights:
            return None
        shape, label = weights[name].shape, f"biases[{Weights._fields.index(name)}]"
        bias = None if bias is None else floats(label, bias)
        if bias is not None and bias.shape != (wanted := (*shape[:-2], shape[-1])):
            raise ShapeError(
                f"`{label}` has shape {bias.shape}, but `{name}` has {shape}, so it needs {wanted}."
            )
        return Projection(weights[name], bias)

    return Weights._make(map(projection, Weights._fields, biases))


def _check_shapes(x: tuple[int, ...], shapes: dict[str, tuple[int, ...]], stacked: bool) -> None:
    up, down = shapes["up"], shapes["down"]
    fits = len(x) > 0 and len(up) == len(down) == 2 + stacked and shapes.get("gate", up) == up
    if not (fits and x[-1] == up[-2] and (*up[:-2], up[-1]) == down[:-1]):
        e = "E, " * stacked
        raise ShapeError(
            f"The layer takes x[..., d], gate and up [{e}d, n], and down [{e}n, d_out], not x {x}, "
            f"{', '.join(f'{name} {shape}' for name, shape in shapes.items())}. For a weight "
            "stored [out, in], pass `w.mT`."
            + " Join quantized experts with `jaxgemm.stack`."
            * stacked
        )


def note_layer(name: str, x: jax.Array, weights: Weights, options: Options, *lines: str) -> None:
    kinds = (f"{getattr(w, 'format', x.dtype)}{list(w.shape)}" for w, *_ in filter(None, weights))
    recipe = f", {options.recipe.name}" if options.recipe else ""
    sizes = f"{x.dtype}{list(x.shape)} through {', '.join(kinds)}"
    note(f"{name}: {sizes}; {options.activation}{recipe}", *lines)


def unfused(reason: str) -> str:
    return f"unfused: composed of separate products, since {reason}"
