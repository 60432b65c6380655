"""Flax layers with quantized weights, and the conversion of whole models."""

import jax

try:
    import flax.nnx  # noqa: F401
except ImportError as error:
    _fix = "Run `pip install --upgrade flax 'jax<0.12.2'`."  # The `flax` extra's bound.
    if isinstance(error, ModuleNotFoundError):
        raise ModuleNotFoundError(f"jaxgemm.flax needs Flax. {_fix}", name=error.name) from error
    raise ImportError(f"Flax's NNX does not load on jax {jax.__version__}. {_fix}") from error

from jaxgemm.flax._accelerate import accelerate
from jaxgemm.flax._layers import QuantizedLinear
from jaxgemm.flax._quantize_weights import quantize_weights

__all__ = ["QuantizedLinear", "accelerate", "quantize_weights"]
