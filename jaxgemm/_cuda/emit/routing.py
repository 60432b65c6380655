"""The passes of a layer of experts, as custom calls: see csrc/passes/routing/routing.h."""

from collections.abc import Mapping

import jax

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.node import typed
from jaxgemm._cuda import library
from jaxgemm._cuda.emit.call import Attribute, Buffer, call
from jaxgemm._program.routing import Combine, Order, Sort, Spread
from jaxgemm._spec.formats import F32, FP8_ROWS, I32, ceil_div

_CHOICES_PER_BLOCK = 1024
_MAX_BLOCKS = 128  # Each block reads all the others' counts.
_ORDER = "sizes", "rows", "tokens", "row_scores"


def sort(op: Sort) -> tuple[Order, Operand | None]:
    order, rows = op.outputs
    blocks = min(ceil_div(op.experts.size, _CHOICES_PER_BLOCK), _MAX_BLOCKS)
    results = dict(zip(_ORDER, order, strict=True)) | {"counts": typed((blocks, op.count), I32)}
    arguments = {"experts": op.experts, "scores": narrowed(op.scores), "x": op.x}
    out = _call(library.SORT, arguments, results, rows, op.rounding, multiple=op.multiple)
    return Order._make(out[name] for name in _ORDER), None if rows is None else _operand(out)


def spread(op: Spread) -> Operand:
    arguments = {"x": op.x, "rows": None if op.transposed else op.rows, "tokens": op.tokens}
    attributes = {"transposed": 1} if op.transposed else {}
    return _operand(_call(library.SPREAD, arguments, {}, op.outputs, op.rounding, **attributes))


def combine(op: Combine) -> jax.Array:
    scores = None if op.scores is None else narrowed(op.scores)
    arguments = {"y": op.y, "rows": op.rows, "scores": scores}
    arguments |= {} if op.biases is None else {"experts": op.experts, "biases": op.biases}
    return _call(library.COMBINE, arguments, {"out": op.outputs}, None, None)["out"]


def narrowed(scores: jax.Array) -> jax.Array:
    """The kernels read no float64."""
    return scores if scores.dtype.itemsize <= 4 else scores.astype(F32)


def _operand(out: dict[str, jax.Array]) -> Operand:
    values = out["values"]
    return Blocks(values, out["scales"], None, FP8_ROWS) if "scales" in out else values


def _call(
    target: str,
    arguments: Mapping[str, jax.Array | None],
    results: dict[str, jax.Array],
    rows: Operand | None,
    rounding: str | None,
    **attributes: Attribute,
) -> dict[str, jax.Array]:
    """Each array is one matrix, or one row. `rows` is the type of any that the call spreads."""
    results = results | dict(zip(("values", "scales"), jax.tree.leaves(rows), strict=False))
    present = {name: x for name, x in arguments.items() if x is not None}
    shapes = {name: (1, 1, 1, *x.shape)[-4:] for name, x in (present | results).items()}
    given = {name: Buffer(x.reshape(shapes[name])) for name, x in present.items()}
    wanted = {name: Buffer(typed(shapes[name], x.dtype)) for name, x in results.items()}
    attributes |= {"scale_rounding": rounding} if "scales" in results and rounding else {}
    out = call(target, given, wanted, attributes)
    return {name: out[name].reshape(x.shape) for name, x in results.items()}
