"""The one emitter of products: a plan and its arrays in, the result out."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._arrays.blocks import Operand
from jaxgemm._arrays.epilogue import Epilogue, sums_dtype
from jaxgemm._arrays.layer_step import Kind
from jaxgemm._arrays.order import Gathered
from jaxgemm._cuda import library
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit import route_log, xla
from jaxgemm._cuda.emit.call import Attribute, Buffer, block_cols, call, padded
from jaxgemm._cuda.emit.passes import made
from jaxgemm._cuda.plan import launch as planned
from jaxgemm._cuda.plan.layout import View
from jaxgemm._portable.grouped import group_ends
from jaxgemm._spec.axes import M, positions
from jaxgemm._spec.formats import BF16, F16, F32, FP8_ROWS, I4

_EXACT = "exact_"
_CONDITION = f"{_EXACT}condition"


class Arrays(NamedTuple):
    lhs: Operand
    rhs: Operand
    epilogue: Epilogue | None = None
    group_sizes: Any = None
    of_step: tuple[Any, ...] = ()  # The further operands of a LayerStep.


class Call(NamedTuple):
    arguments: dict[str, Buffer]
    results: dict[str, Buffer]
    attributes: dict[str, Attribute]

    def joined(self, prefix: str, other: "Call") -> "Call":
        """One call of two products."""
        pairs: Any = zip(self, other, strict=True)
        return Call(*(own | {prefix + k: v for k, v in more.items()} for own, more in pairs))


def emit(plan: planned.Plan, arrays: Arrays, gpu: Gpu) -> jax.Array:
    product, launch = plan.product, plan.launch
    dtype = product.out.dtype
    unfused = None if launch and launch.product.epilogue else arrays.epilogue
    if launch is None:
        wide = dtype if unfused is None else sums_dtype(dtype)
        out = xla.multiply(product, arrays.lhs, arrays.rhs, arrays.group_sizes, wide, gpu)
    else:
        it = call_of(plan, arrays, gpu)
        outputs = call(launch.target, *it, "c" if launch.overwrites_c else None)
        route_log.log(product, launch.out, outputs.get("redone"))
        out = restored(outputs["out"], launch.out)
        for label in set(launch.out.tensor.labels) - set(product.out.labels):
            out = out.sum(launch.out.tensor.labels.index(label))
    if unfused is not None:
        out = unfused.apply(out.astype(sums_dtype(dtype)))
        if product.row_groups:  # As in the kernels, rows past the last group stay zero.
            ends = group_ends(arrays.group_sizes, out.shape[1])[:, -1:, None]
            out = jnp.where(jnp.arange(out.shape[1])[None, :, None] < ends, out, 0)
    return out.astype(dtype)


def call_of(plan: planned.Plan, arrays: Arrays, gpu: Gpu) -> Call:
    launch = plan.launch
    assert launch and plan.choice
    out, view = launch.out, launch.out.view
    results = {"out": (out.shape, out.dtype, view.layout), **launch.workspace}
    typed = {name: Buffer(jax.ShapeDtypeStruct(*x[:2]), x[2]) for name, x in results.items()}
    it = Call({}, typed, {**dataclasses.asdict(plan.choice), **launch.attributes})
    for name, x in (("a", launch.a), ("b", launch.b)):
        _add_operand(it, name, x, arrays[x.tensor.position], launch.target, gpu)
    if launch.product.epilogue and arrays.epilogue:
        it.arguments.update({k: _term(x, out) for k, x in arrays.epilogue.terms.items()})
        it.attributes["activation"] = arrays.epilogue.activation or "none"
    if plan.product.is_grouped:
        sizes, rows = arrays.group_sizes, plan.product.sizes[M]
        if plan.product.row_groups and out.size("r") != rows:  # Each row is in several parts.
            sizes = jnp.clip(sizes, 0, rows) * (out.size("r") // rows)
        axis = (
            "rows"
            if plan.product.row_groups
            else "blocks"
            if plan.product.sums_groups_of_blocks
            else "depth"
        )
        sizes = sizes // FP8_ROWS.block_length(1) if axis == "blocks" else sizes
        it.arguments["group_sizes"] = Buffer(sizes[:, None, None])
        it.attributes["grouped_axis"] = axis
    if step := plan.product.step:
        _add_operands_of_step(it, step.kind, launch, arrays.of_step, gpu)
    if launch.exact:
        return it.joined(_EXACT, call_of(launch.exact, arrays, gpu)._replace(results={}))
    return it


def _add_operands_of_step(
    it: Call, kind: Kind, launch: planned.Launch, operands: tuple[Any, ...], gpu: Gpu
) -> None:
    if kind is Kind.GATE:
        gate, epilogue = operands
        _add_operand(it, "gate", launch.b, gate, launch.target, gpu)
        it.arguments.update({f"gate_{k}": _term(x, launch.out) for k, x in epilogue.terms.items()})
    elif kind is Kind.SLOPE:
        named = zip(("g", "u", "scores"), operands, strict=False)
        it.arguments.update({name: _term(x.c, launch.out) for name, x in named})
    elif kind is Kind.PAIR:
        for name, x in (("gate_a", launch.a), ("gate", launch.b)):
            _add_operand(it, name, x, operands[x.tensor.position], launch.target, gpu)


def _term(term: jax.Array, out: planned.Buffer) -> Buffer:
    sums = sums_dtype(out.dtype)
    term = term if sums == F32 and term.dtype in (BF16, F16) else term.astype(sums)
    is_of_groups = term.ndim > len(out.tensor.shape)  # Then it is `[1, groups, 1, N]`.
    return Buffer(term) if is_of_groups else _broadcast(term, out.view, out.tensor.sizes)


def restored(result: jax.Array, out: planned.Buffer, block: int = 1) -> jax.Array:
    """A buffer like `out`, or one with a number for each `block` of its rows, as the tensor."""
    view, sizes = out.view, out.tensor.sizes
    order = view.order if view.transposes(sizes) else view.labels
    shape = [sizes[label] // (block if label == view.labels[-1] else 1) for label in order]
    return lax.transpose(result.reshape(shape), positions(view.labels, order))


def _add_operand(it: Call, name: str, x: planned.Buffer, given: Any, target: str, gpu: Gpu) -> None:
    if isinstance(given, Gathered):
        it.arguments[name] = Buffer(given.source[None, None], x.view.layout)
        it.arguments[f"{name}_lines"] = Buffer(given.indices[None, None, None])
        return
    values, scales, factors, zero_points, inexact = made(x.tensor, given, gpu)
    view, format, interleaved = x.view, x.tensor.format, int(x.tensor.interleaved)
    of_blocks = {"scales": scales} | ({} if zero_points is None else {"zero_points": zero_points})
    if inexact is not None:
        earlier = it.arguments.get(_CONDITION)
        it.arguments[_CONDITION] = Buffer(inexact | earlier.array if earlier else inexact)
    if x.tensor.dtype == I4:
        it.attributes[f"{name}_is_int4"] = 1
    if x.repacked:
        source = values if x.is_decoded else _viewed(values, view).array
        it.arguments[f"{name}_source"] = _as_matrices(source)
        it.results[f"{name}_repacked"] = Buffer(jax.ShapeDtypeStruct(x.shape, x.dtype), view.layout)
    else:
        it.arguments[name] = Buffer(padded(_viewed(values, view).array, x.shape), view.layout)
    if format and x.is_decoded:
        it.arguments.update({f"{name}_source_{k}": _as_matrices(v) for k, v in of_blocks.items()})
        it.attributes[f"{name}_source_block_rows"] = format.block_rows
        it.attributes[f"{name}_source_block_cols"] = block_cols(format)
        it.attributes[f"{name}_source_interleaved"] = interleaved
    elif format:
        it.arguments.update({f"{name}_{k}": _viewed(v, view) for k, v in of_blocks.items()})
        if target == library.GEMM and name in "ab":  # The other target takes one kind of block.
            it.attributes[f"{name}_scale_cols"] = block_cols(format)
            if name == "b":
                it.attributes.update(b_scale_rows=format.block_rows, b_interleaved=interleaved)
    if factors is not None:
        it.arguments[f"{name}_factors"] = _broadcast(factors, view, x.tensor.sizes)


def _viewed(x: jax.Array, view: View) -> Buffer:
    """Also takes the tensor's scales, whose axes are the same but shorter."""
    sizes = dict(zip(view.labels, x.shape, strict=True))
    if view.transposes(sizes):
        x = lax.transpose(x, positions(view.order, view.labels))
    return Buffer(x.reshape(view.shape(sizes)), view.layout)


def _broadcast(x: jax.Array, view: View, sizes: Mapping[int, int]) -> Buffer:
    """For an array whose axes have the tensor's sizes or 1. Merged axes must agree in that."""
    shape = dict(zip(view.labels, x.shape, strict=True))
    for group in view.groups:
        if any(shape[label] != 1 for label in group):
            shape |= {label: sizes[label] for label in group}
    return _viewed(jnp.broadcast_to(x, tuple(shape.values())), view)


def _as_matrices(x: jax.Array) -> Buffer:
    return Buffer(x.reshape(1, -1, *(1, *x.shape)[-2:]))
