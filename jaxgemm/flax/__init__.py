"""Flax layers with quantized weights, and the conversion of whole models."""

import jax

try:
    import flax.nnx  # noqa: F401
except ImportError as error:
    _fix = "Run `pip install --upgrade flax 'jax<0.12.2'`."  # The `flax` extra's bound.
    if isinstance(error, ModuleNotFoundError):
        raise ModuleNotFoundError(f"jaxgemm.flax needs Flax. {_fix}", name=error.name) from error
    raise ImportError(f"Flax's NNX does not load on jax {jax.__version__}. {_fix}") from error

from jaxgemm import _compat
from jaxgemm._spec.names import publish as _publish
from jaxgemm.flax import _layers, _linen, _projection
from jaxgemm.flax._convert import accelerate, quantize_weights
from jaxgemm.flax._layers import QuantizedLinear

__all__ = ["QuantizedLinear", "accelerate", "quantize_weights"]

_compat.alias(_compat.MOVED_IN_FLAX)

# No pickle or repr should name a private module.
_publish(
    "jaxgemm.flax.layers",
    QuantizedLinear,
    _layers.QuantizedEinsum,
    _layers.QuantizedLinearGeneral,
    _layers.QuantizedWeight,
)
_publish("jaxgemm.flax.linen", _linen.QuantizedModule, _linen.KernelInfo)
_publish("jaxgemm.flax.numerics", _projection.Numerics)
accelerate.__module__ = quantize_weights.__module__ = __name__
