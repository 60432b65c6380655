"""The passes of a layer of experts, as custom calls: see csrc/passes/routing/routing.h."""

from typing import Any

import jax

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.order import Order
from jaxgemm._cuda import library
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit.call import Attribute, Buffer, call
from jaxgemm._spec.formats import BF16, E4M3, F32, FP8_ROWS, I32, ceil_div

_MAX_EXPERTS = 4096
_SHARED_BYTES_PER_EXPERT = 40
VECTOR = 8  # Rows move in pieces of this many elements.
_CHOICES_PER_BLOCK = 1024
_MAX_BLOCKS = 128  # Each block reads all the others' counts.
_ORDER = "sizes", "rows", "tokens", "row_scores"


def can_sort(count: int, gpu: Gpu) -> bool:
    return count <= _MAX_EXPERTS and count * _SHARED_BYTES_PER_EXPERT < gpu.shared_bytes


def sort(
    experts: jax.Array,
    scores: jax.Array,
    count: int,
    multiple: int,
    x: jax.Array | None = None,
    rounding: str | None = None,
) -> tuple[Order, Any]:
    """Also spreads `x`, if that is given."""
    types = Order.types(experts, count, multiple)
    blocks = min(ceil_div(experts.size, _CHOICES_PER_BLOCK), _MAX_BLOCKS)
    results = dict(zip(_ORDER, types, strict=True))
    results["counts"] = jax.ShapeDtypeStruct((blocks, count), I32)
    if x is not None:
        results |= _rows((types.tokens.size, x.shape[1]), rounding)
    scores = scores if scores.dtype.itemsize <= 4 else scores.astype(F32)
    arguments = {"experts": experts, "scores": scores, "x": x}
    out = _call(library.SORT, arguments, results, rounding, multiple=multiple)
    return Order._make(out[name] for name in _ORDER), None if x is None else _operand(out)


def spread(x: jax.Array, order: Order, rounding: str | None) -> Operand:
    """`[1, rows, d]`, in block FP8 if there is a `rounding`."""
    arguments = {"x": x, "rows": order.rows, "tokens": order.tokens}
    results = _rows((order.tokens.size, x.shape[1]), rounding)
    return _operand(_call(library.SPREAD, arguments, results, rounding))


def spread_transposed(x: jax.Array, order: Order, rounding: str) -> Operand:
    arguments = {"x": x, "tokens": order.tokens}
    results = _rows((x.shape[1], order.tokens.size), rounding)
    return _operand(_call(library.SPREAD, arguments, results, rounding, transposed=1))


def combine(
    y: jax.Array,
    rows: jax.Array,
    scores: jax.Array | None = None,
    experts: jax.Array | None = None,
    biases: jax.Array | None = None,
) -> jax.Array:
    scores = scores if scores is None or scores.dtype.itemsize <= 4 else scores.astype(F32)
    arguments = {"y": y, "rows": rows, "scores": scores}
    arguments |= {} if biases is None else {"experts": experts, "biases": biases}
    results = {"out": jax.ShapeDtypeStruct((rows.shape[0], y.shape[1]), y.dtype)}
    return _call(library.COMBINE, arguments, results, None)["out"]


def _rows(shape: tuple[int, int], rounding: str | None) -> dict[str, Any]:
    if rounding is None:
        return {"values": jax.ShapeDtypeStruct(shape, BF16)}
    scales = jax.ShapeDtypeStruct(FP8_ROWS.scales_shape(shape), F32)
    return {"values": jax.ShapeDtypeStruct(shape, E4M3), "scales": scales}


def _operand(out: dict[str, jax.Array]) -> Operand:
    values = out["values"][None]
    return Blocks(values, out["scales"][None], None, FP8_ROWS) if "scales" in out else values


def _call(
    target: str,
    arguments: dict[str, Any],
    results: dict[str, Any],
    rounding: str | None,
    **attributes: Attribute,
) -> dict[str, jax.Array]:
    """Each array is one matrix, or one row."""

    def shape_of(x: Any) -> tuple[int, ...]:
        return (1, 1, 1, *x.shape)[-4:]

    given = {name: Buffer(x.reshape(shape_of(x))) for name, x in arguments.items() if x is not None}
    wanted = {name: Buffer(x.update(shape=shape_of(x))) for name, x in results.items()}
    attributes |= {"scale_rounding": rounding} if "scales" in results and rounding else {}
    out = call(target, given, wanted, attributes)
    return {name: out[name].reshape(x.shape) for name, x in results.items()}
