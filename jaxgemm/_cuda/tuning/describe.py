"""A product in one line. Tuning caches are keyed on it, so a change needs a new cache version."""

from collections.abc import Mapping
from typing import Any

from jax import lax

from jaxgemm._blocks import Blocks
from jaxgemm._epilogue import Epilogue


def describe(name: str, operands: tuple[Any, ...], params: Mapping[str, Any]) -> str:
    lhs, rhs, *rest = map(_operand, operands)
    if "axes" in params:
        name = _subscripts(params["axes"])
    flags = [flag for flag, value in params.items() if value is True]
    if params["precision"] != lax.Precision.DEFAULT:
        flags.append(f"precision {params['precision']}")
    return ", ".join([f"{name}: {lhs} x {rhs} -> {params['dtype']}", *rest, *flags])


def _subscripts(axes: Any) -> str:
    letters = {label: chr(97 + i) for i, label in enumerate(dict.fromkeys(axes.lhs + axes.rhs))}
    lhs, rhs, out = ("".join(map(letters.__getitem__, labels)) for labels in axes)
    return f"{lhs},{rhs}->{out}"


def _operand(x: Any) -> str:
    if isinstance(x, Epilogue):
        terms = {name: getattr(x, name) for name in ("alpha", "beta", "c", "bias")}
        parts = [f"{name} {_operand(term)}" for name, term in terms.items() if term is not None]
        return ", ".join([*parts, *filter(None, [x.activation])])
    shape = f"[{','.join(map(str, x.shape))}]"
    if not isinstance(x, Blocks):
        return f"{x.dtype}{shape}"
    scales = "" if x.scales.dtype == x.format.scale_dtypes[0] else f" with {x.scales.dtype} scales"
    return f"{'prepared ' * x.prepared}{x.format}{shape}{scales}"
