"""What a quantized weight says to code that takes it for an array."""

from typing import NoReturn


class NoArray:
    __slots__ = ()
    __array_ufunc__ = None  # So that NumPy's operators come to the reflected ones here.

    def _explanation(self) -> str:
        return (
            f"A {type(self).__name__} is a quantized weight, and does not convert implicitly. Run "
            "a model that holds one through `jaxgemm.accelerate`, which shows it as an array. Or "
            "pass a ScaledArray to jaxgemm's own functions, such as `jaxgemm.dequantize`."
        )

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        """Raises a TypeError, since a quantized weight does not convert implicitly."""
        raise TypeError(self._explanation())

    __array__ = __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = __neg__ = _refuse
    astype = reshape = swapaxes = transpose = _refuse

    @property
    def dtype(self) -> NoReturn:
        """Raises an AttributeError, since a quantized weight does not convert implicitly."""
        raise AttributeError(self._explanation())
