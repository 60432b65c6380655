"""Flax layers with quantized weights, and the conversion of whole models."""

try:
    import flax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxgemm.flax needs Flax. Run `pip install flax`.", name=error.name
    ) from error

from jaxgemm.flax._accelerate import accelerate
from jaxgemm.flax._layers import QuantizedLinear
from jaxgemm.flax._quantize_weights import quantize_weights

__all__ = ["QuantizedLinear", "accelerate", "quantize_weights"]
