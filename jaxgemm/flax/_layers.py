"""NNX layers that hold a quantized weight."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jaxgemm._api.quantize import prepare
from jaxgemm._api.signatures import OutSharding, einsum_axes, matmul_axes
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import Axes
from jaxgemm._spec.formats import find_format
from jaxgemm._transform.packing import Packing
from jaxgemm.flax._projection import Numerics, dense_axes, project


class QuantizedWeight(nnx.Variable):
    """Holds a ScaledArray. It is not a Param, so gradients and optimizers leave it alone."""

    stays_quantized = True  # `accelerate` does not show it as a dense array.


class QuantizedLinear(nnx.Module):
    """An NNX layer for `x @ weight.mT + bias`, with a frozen quantized weight.

    Args:
        weight: `[out, in]`, as `load_safetensors` returns it. The layer holds it prepared, and
            puts host leaves on the default device: to shard it, `device_put` it first. Leading
            axes are for `nnx.scan` and `nnx.vmap`; in a direct call they broadcast as in `matmul`.
        bias: `[out]`, after the weight's leading axes. It becomes an `nnx.Param`.
        activations: A format to quantize each input to. Gradients pass straight through that.
        layout: As in `jaxgemm.prepare`.

    Raises:
        TypeError: If `weight` is no ScaledArray.
        ValueError: If it has one axis, `bias` does not fit it, or `activations` or `layout` is
            unknown.

    Examples:
        >>> weight = jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4")
        >>> layer = jaxgemm.flax.QuantizedLinear(weight, jnp.array([1, -1], jnp.bfloat16))
        >>> layer.in_features, layer.out_features
        (64, 2)
    """

    def __init__(
        self,
        weight: ScaledArray,
        bias: Any = None,
        *,
        activations: str | None = None,
        layout: int | None = None,
    ) -> None:
        _check_arguments(weight, bias, activations)
        weight, bias = jax.tree.map(_off_the_host, (weight, bias))
        if bias is not None and not isinstance(bias, nnx.Variable):
            bias = nnx.Param(bias)
        self.out_features, self.in_features = weight.shape[-2:]
        packing = Packing.of_dense((self.in_features, self.out_features), 1, 1)
        held = QuantizedWeight(prepare(weight, layout=layout))
        self._hold(held, bias, packing, Numerics(activations))

    def __call__(self, inputs: ArrayLike, out_sharding: OutSharding = None) -> jax.Array:
        """Applies the layer.

        Args:
            inputs: `[..., in]`. 16-bit floats take the quickest kernels.
            out_sharding: As in `jaxgemm.matmul`.

        Returns:
            `[..., out]`, with the dtype of `inputs + bias`. A layer that `quantize_weights` made
                keeps the dense layer's result dtype.

        Raises:
            ValueError: If the last axis of `inputs` is not `in`.

        Examples:
            >>> weight = jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4")
            >>> layer = jaxgemm.flax.QuantizedLinear(weight, jnp.array([1, -1], jnp.bfloat16))
            >>> layer(jnp.ones((1, 64), jnp.bfloat16))
            Array([[65, 63]], dtype=bfloat16)
        """
        x = jnp.asarray(inputs)
        return self._project(x, self._axes(x), out_sharding)

    @property
    def activations(self) -> str | None:
        """The format to which each input is quantized, or None."""
        return self._numerics.activations

    def _hold(
        self,
        weight: QuantizedWeight,
        bias: nnx.Variable | None,
        packing: Packing,
        numerics: Numerics,
    ) -> None:
        self.weight = weight
        self.bias = nnx.data(bias)
        self._packing = packing
        self._numerics = numerics

    def _kernel_shape(self) -> tuple[int, ...]:
        return self._packing.kernel_shape(self.weight.get_value())

    def _axes(self, x: jax.Array) -> Axes:
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"This layer takes inputs [..., {self.in_features}], not {list(x.shape)}. Its "
                "weight must be [out, in]."
            )
        return matmul_axes(x.shape, self._kernel_shape())

    def _project(self, x: jax.Array, axes: Axes, out_sharding: OutSharding) -> jax.Array:
        bias = None if self.bias is None else self.bias[...]
        weight = self.weight.get_value()
        return project(x, weight, bias, self._packing, axes, self._numerics, out_sharding)


class QuantizedLinearGeneral(QuantizedLinear):
    """What `quantize_weights` makes of an `nnx.LinearGeneral`."""

    axis: tuple[int, ...]
    batch_axis: Iterable[int]

    def _axes(self, x: jax.Array) -> Axes:
        return dense_axes(x, self._kernel_shape(), self.axis, tuple(self.batch_axis))


class QuantizedEinsum(QuantizedLinear):
    """What `quantize_weights` makes of an `nnx.Einsum`."""

    einsum_str: str

    def __call__(  # type: ignore[override]
        self, inputs: ArrayLike, einsum_str: str | None = None, out_sharding: OutSharding = None
    ) -> jax.Array:
        x = jnp.asarray(inputs)
        axes = einsum_axes(einsum_str or self.einsum_str, x.shape, self._kernel_shape())
        return self._project(x, axes, out_sharding)


def _check_arguments(weight: object, bias: object, activations: str | None) -> None:
    if not isinstance(weight, ScaledArray):
        raise TypeError(
            f"The weight must be a ScaledArray, not {type(weight).__name__}. Make one with "
            "`jaxgemm.quantize`."
        )
    if weight.ndim < 2:
        raise ValueError(f"The weight must be [out, in], but its shape is {weight.shape}.")
    if bias is not None and getattr(bias, "shape", None) != weight.shape[:-1]:
        raise ValueError(
            f"A weight [out, in] of shape {weight.shape} needs a bias array of shape "
            f"{weight.shape[:-1]}, not {getattr(bias, 'shape', type(bias).__name__)}."
        )
    if activations is not None:
        find_format(activations)


def _off_the_host(leaf: object) -> object:
    # A NumPy leaf would be copied to the device again at every call.
    return jnp.asarray(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf
