"""A gated layer of experts in bf16, as one primitive for each pass.

Weights come as gate, up and down, and `is_nk` says which of them are stored `[E, out, in]`. With a
`rounding`, rows are quantized to block FP8. Neither primitive takes Explicit mesh axes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.gating import Gating
from jaxgemm._arrays.layer_step import Kind, LayerStep
from jaxgemm._arrays.order import Order
from jaxgemm._cuda.device import Gpu
from jaxgemm._portable.routing import take
from jaxgemm._primitives.define import Operation
from jaxgemm._primitives.expert_steps import Steps, steps_for
from jaxgemm._spec.axes import grouped_axes
from jaxgemm._spec.formats import BF16, F32, FP8_ROWS
from jaxgemm._spec.precision import Precision

_LEAST_WIDTH = 8  # Of an operand that needs no padding.


def _multiple(keeps: bool, rounding: str | None) -> int:
    """The weights' gradients sum along the rows, so in FP8 each group must start on a block."""
    return FP8_ROWS.block_length(1) if keeps and rounding else 1


def _with_batch(*operands: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], operands)


def _forward(
    gate: Any,
    up: Any,
    down: Any,
    biases: tuple[Any, ...],
    x: jax.Array,
    experts: jax.Array,
    scores: jax.Array,
    *,
    gpu: Gpu | None = None,
    is_nk: tuple[bool, ...],
    gating: Gating,
    keeps: bool,
    rounding: str | None,
    precision: Precision,
) -> tuple[Any, ...]:
    """The result, and if it `keeps` them the Order and the sorted g and u."""
    steps = steps_for(gpu, _nominal(down, is_nk[2]), rounding, precision)
    order, rows = steps.sort(experts, scores, _multiple(keeps, rounding), x, up)
    (gate, up, down), axes = _with_batch(gate, up, down), list(map(grouped_axes, is_nk))
    terms = [Epilogue(bias=None if b is None else b[None, :, None]) for b in biases[:2]]
    first, step = (
        (rows, up, terms[1], gate, terms[0]),
        LayerStep(Kind.GATE, gating, keeps, rounding),
    )
    params: Any = {"step": step, "axes": axes[1], "gate_labels": axes[0].rhs}
    if keeps:
        hidden, g, u = steps.stepped(*first, order=order, **params)
        y, kept = steps.product(hidden, down, order, axes[2]), (order, g, u)
    else:
        y = steps.chain(first, params, down, order, axes[2])
    out = steps.combine(y, order.rows, scores, experts, biases[2])
    return (out, *kept) if keeps else (out,)


def _forward_types(
    *operands: Any, is_nk: tuple[bool, ...], keeps: bool, rounding: str | None, **_: Any
) -> tuple[Any, ...]:
    down, experts = operands[2], operands[5]
    count, n, width = _nominal(down, is_nk[2])
    out = jax.ShapeDtypeStruct((experts.shape[0], width), BF16)
    order = Order.types(experts, count, _multiple(keeps, rounding))
    hidden = jax.ShapeDtypeStruct((1, *order.tokens.shape, n), BF16)
    return (out, order, hidden, hidden) if keeps else (out,)


def _nominal(weight: Any, is_nk: bool) -> tuple[int, ...]:
    count, *sizes = weight.shape
    return count, *sizes[:: -1 if is_nk else 1]


def _backward(
    gate: Any,
    up: Any,
    down: Any,
    biases: tuple[Any, ...],
    x: jax.Array,
    experts: jax.Array,
    order: Order,
    g: jax.Array,
    u: jax.Array,
    dy: jax.Array,
    *,
    gpu: Gpu | None = None,
    is_nk: tuple[bool, ...],
    gating: Gating,
    rounding: str | None,
    precision: Precision,
) -> tuple[Any, ...]:
    """The gradients of the weights, each `[E, in, out]`, and of the biases, `x` and the scores."""
    steps = steps_for(gpu, _nominal(down, is_nk[2]), rounding, precision)
    (gate, up, down), axes = _with_batch(gate, up, down), [grouped_axes(not x) for x in is_nk]
    dy_rows, scores = steps.rows(dy, order), order.scores[None, :, None]
    if rounding:
        of_hidden = steps.product(dy_rows, down, order, axes[2])
        forms = steps.quantize_slopes(g, u, of_hidden, scores, gating=gating)
        (dg, dg_columns, du, du_columns, hidden, parts) = forms
        dy_columns = steps.columns(dy, order)
    else:
        kept = (Epilogue(c=each) for each in (g, u, scores))
        step, labels = LayerStep(Kind.SLOPE, gating, is_scored=True), axes[2].rhs
        du, dg, hidden, parts = steps.stepped(
            dy_rows,
            down,
            Epilogue(),
            *kept,
            order=order,
            step=step,
            axes=axes[2],
            gate_labels=labels,
        )
        dg_columns, du_columns, dy_columns = dg, du, dy_rows

    pair: Any = {"step": LayerStep(Kind.PAIR), "axes": axes[1], "gate_labels": axes[0].rhs}
    (dx,) = steps.stepped(du, up, Epilogue(), dg, gate, order=order, **pair)
    inputs, outputs = (*[steps.columns(x, order)] * 2, hidden), (dg_columns, du_columns, dy_columns)
    of_weights = (steps.outer_product(*both, order) for both in zip(inputs, outputs, strict=True))
    of_biases = tuple(
        None if bias is None else _summed(steps, factors, gradient, order)
        for bias, factors, gradient in zip(biases, (1, 1, scores), outputs, strict=True)
    )
    of_scores = take(parts[0], order.rows).sum(-1)
    if biases[2] is not None:
        through_bias = (take(biases[2], experts) * dy[:, None].astype(F32)).sum(-1)
        of_scores += jnp.where(order.rows < 0, 0, through_bias)
    return *of_weights, of_biases, steps.combine(dx, order.rows), of_scores


def _summed(steps: Steps, factors: Any, columns: Any, order: Order) -> jax.Array:
    """Over each group's rows, as a product, which sums in a fixed order."""
    wide = jnp.broadcast_to(jnp.asarray(factors, BF16), (1, order.tokens.size, _LEAST_WIDTH))
    return steps.outer_product(steps.narrow(wide, transposed=True), columns, order)[:, 0]


def _backward_types(*operands: Any, is_nk: tuple[bool, ...], **_: Any) -> tuple[Any, ...]:
    biases, x, experts = operands[3:6]
    weights = (jax.ShapeDtypeStruct(shape, BF16) for shape in map(_nominal, operands, is_nk))
    alike = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, BF16), (biases, x))
    return *weights, *alike, jax.ShapeDtypeStruct(experts.shape, F32)


def _transposed(position: int, order: tuple[int, ...], *, is_nk: tuple[bool, ...], **_: Any) -> Any:
    if position >= len(is_nk) or order != (0, 2, 1):
        return None
    return {"is_nk": tuple(x != (i == position) for i, x in enumerate(is_nk))}


def _batch(
    operation: Operation,
    to_front: Callable[..., Any],
    operands: list[Any],
    dims: list[Any],
    **params: Any,
) -> Any:
    """Members that share the weights become more tokens, unless each needs its own gradients."""
    if not params.get("keeps", True) and not jax.tree.leaves(dims[:4]):
        of_tokens = to_front(operands[4:], dims[4:])
        if of_tokens[0].size:
            tall = (each.reshape(-1, each.shape[-1]) for each in of_tokens)
            (out,) = operation(*operands[:4], *tall, **params)
            return out.reshape(*of_tokens[0].shape[:2], out.shape[-1])
    pairs = enumerate(zip(operands, dims, strict=True))
    mapped = {i: to_front(x, dim) for i, (x, dim) in pairs if jax.tree.leaves(dim)}
    return lax.map(
        lambda own: operation(*(own.get(i, x) for i, x in enumerate(operands)), **params), mapped
    )


forward = Operation("experts", _forward_types, _forward, _forward)
backward = Operation("experts_backward", _backward_types, _backward, _backward)
for _operation in (forward, backward):
    _operation.define_transposed_operands(_transposed)
    _operation.define_batching(functools.partial(_batch, _operation))
    _operation.forbid_differentiation("twice through `moe`")
