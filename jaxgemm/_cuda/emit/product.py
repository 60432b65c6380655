"""The one emitter of products: it turns an Offer and a Product into a custom call."""

import dataclasses
import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._cuda import library
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit.call import Attribute, Buffer, block_cols, call, padded
from jaxgemm._cuda.emit.operands import made
from jaxgemm._cuda.plan import launch as planned
from jaxgemm._cuda.plan.layout import View
from jaxgemm._portable.grouped import group_ends
from jaxgemm._program.op import Outputs
from jaxgemm._program.product import Product
from jaxgemm._program.routing import Gathered, take
from jaxgemm._spec.axes import M, positions
from jaxgemm._spec.formats import BF16, F16, F32, FP8_ROWS, I4

_EXACT = "exact_"
_CONDITION = f"{_EXACT}condition"


class Call(NamedTuple):
    arguments: dict[str, Buffer]
    results: dict[str, Buffer]
    attributes: dict[str, Attribute]

    def joined(self, prefix: str, other: "Call") -> "Call":
        """One call that runs both."""
        return Call._make(self[i] | {prefix + k: v for k, v in other[i].items()} for i in range(3))


def emit_product(offer: planned.Offer, product: Product, gpu: Gpu) -> Outputs:
    gemm, launch = offer.gemm, offer.launch
    overwrites = "c" if launch.overwrites_c else None
    named = call(launch.target, *call_of(offer, product, gpu), overwrites)
    if os.environ.get("JAXGEMM_LOG_ROUTES", "0") not in ("", "0"):
        _log_route(offer, named.get("redone"))
    out, more = restored(named["out"], launch.out), list[Operand]()
    for step in product.steps:
        more += [restored(named[name], launch.out) for name in step.arrays]
        more += jax.tree.map(lambda x: restored(x, launch.out), step.of_blocks(named))
    for name in ("transposed", "hidden") if "hidden_values" in named else ():
        more.append(
            Blocks(named[f"{name}_values"][0, 0], named[f"{name}_scales"][0, 0], None, FP8_ROWS)
        )
    if "column_sums" in named:
        sums = named["column_sums"].sum(launch.out.view.layout.index("r"))
        more.append(sums.reshape(product.outputs[-1].shape))
    if "out_scales" in named:
        return Blocks(out, restored(named["out_scales"], launch.out), None, FP8_ROWS), *more
    for label in set(launch.out.tensor.labels) - set(gemm.out.labels):
        out = out.sum(launch.out.tensor.labels.index(label))
    if gemm.epilogue and not launch.gemm.epilogue:
        out = product.epilogue.apply(out.astype(accumulator_dtype(product.dtype)))
        if gemm.row_groups and product.group_sizes is not None:
            # As in the kernels, rows past the last group stay zero.
            ends = group_ends(product.group_sizes, out.shape[1])[:, -1:, None]
            out = jnp.where(jnp.arange(out.shape[1])[None, :, None] < ends, out, 0)
    is_changed = gemm.epilogue and not launch.gemm.epilogue
    if launch.leaves_mirroring or is_changed:
        out = product.mirrored(out)
    return out.astype(product.dtype), *more


def call_of(offer: planned.Offer, product: Product, gpu: Gpu) -> Call:
    gemm, launch, out = offer.gemm, offer.launch, offer.launch.out
    results = {"out": (out.shape, out.dtype, out.view.layout), **launch.workspace}
    typed = {name: Buffer(jax.ShapeDtypeStruct(*x[:2]), x[2]) for name, x in results.items()}
    it = Call({}, typed, {**dataclasses.asdict(offer.choice), **launch.attributes})

    def add_operand(name: str, x: planned.Buffer, source: Product) -> None:
        _add_operand(it, name, x, (source.lhs, source.rhs)[x.tensor.position], launch.target, gpu)

    def add_terms(terms: Mapping[str, jax.Array], prefix: str = "") -> None:
        it.arguments.update({prefix + name: _term(x, out) for name, x in terms.items()})

    add_operand("a", launch.a, product)
    add_operand("b", launch.b, product)
    if launch.gemm.epilogue:
        add_terms(product.epilogue.terms)
        it.attributes["activation"] = product.epilogue.activation or "none"
    if (sizes := product.group_sizes) is not None:
        rows, axis = gemm.sizes[M], "rows" if gemm.row_groups else "depth"
        if gemm.row_groups and out.size("r") != rows:  # Each row is in several parts.
            sizes = jnp.clip(sizes, 0, rows) * (out.size("r") // rows)
        if gemm.sums_groups_of_blocks:
            sizes, axis = sizes // FP8_ROWS.block_length(1), "blocks"
        it.arguments["group_sizes"] = Buffer(sizes[:, None, None])
        it.attributes["grouped_axis"] = axis
    if product.weights[1:]:  # The handlers know any other weight as the gate.
        if product.inputs[1:]:
            add_operand("gate_a", launch.a, product.of_weight(0))
        add_operand("gate", launch.b, product.of_weight(0))
        add_terms(product.weights[0].epilogue.terms, "gate_")
    for step in product.steps:
        views = launch.out.view, launch.out.tensor.sizes
        it.arguments.update({name: _broadcast(x, *views) for name, x in step.inputs.items()})
        it.attributes.update(step.attributes)
    if launch.exact:
        return it.joined(_EXACT, call_of(launch.exact, product, gpu)._replace(results={}))
    return it


def _log_route(offer: planned.Offer, redone: jax.Array | None) -> None:
    """An MX product says how many rows were exact. With a guard, `redone` has a bit for each."""
    gemm, out = offer.gemm, offer.launch.out
    rows = out.size("i") * out.size("j") * out.size("r")

    def log(exact: int | None) -> None:
        text = "all rows exact, by choice"
        if exact is not None:
            text = f"{rows - exact} rows fast, {exact} rows exact"
        print(f"jaxgemm: MX product {list(gemm.out.shape)}: {text}", file=sys.stderr)

    if sum(format.is_mx for format in gemm.formats) == 2 and not gemm.is_grouped:
        jax.debug.callback(log, None if redone is None else lax.population_count(redone).sum())


def _term(term: jax.Array, out: planned.Buffer) -> Buffer:
    accumulator = accumulator_dtype(out.dtype)
    term = term if accumulator == F32 and term.dtype in (BF16, F16) else term.astype(accumulator)
    is_of_groups = term.ndim > len(out.tensor.shape)  # Then it is `[1, groups, 1, N]`.
    return Buffer(term) if is_of_groups else _broadcast(term, out.view, out.tensor.sizes)


def restored(result: jax.Array, out: planned.Buffer) -> jax.Array:
    """A buffer like `out` as the tensor. Its rows may be shorter, as those of scales are."""
    view, sizes = out.view, out.tensor.sizes
    order = view.order if view.transposes(sizes) else view.labels
    is_short = result.shape != out.shape
    shape = [-1 if is_short and label == view.labels[-1] else sizes[label] for label in order]
    return lax.transpose(result.reshape(shape), positions(view.labels, order))


def _add_operand(
    it: Call, name: str, x: planned.Buffer, given: Operand | Gathered, target: str, gpu: Gpu
) -> None:
    if isinstance(given, Gathered):
        source, *scales = jax.tree.leaves(given.source)
        it.arguments[name] = Buffer(source[None, None], x.view.layout)
        if scales:  # They are few, so XLA picks them.
            it.arguments[f"{name}_scales"] = Buffer(take(scales[0], given.tokens)[None, None])
        it.arguments[f"{name}_lines"] = Buffer(given.tokens[None, None, None])
        return
    values, scales, factors, zero_points, inexact = made(x.tensor, given, gpu)
    view, format, interleaved = x.view, x.tensor.format, int(x.tensor.interleaved)
    of_blocks = {"scales": scales} | ({} if zero_points is None else {"zero_points": zero_points})
    if inexact is not None:
        earlier = it.arguments.get(_CONDITION)
        it.arguments[_CONDITION] = Buffer(inexact | earlier.array if earlier else inexact)
    if x.tensor.is_conjugate:
        it.attributes[f"{name}_conjugate"] = 1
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
    """Views an array whose axes have the tensor's sizes or 1. Merged axes must agree."""
    shape = dict(zip(view.labels, x.shape, strict=True))
    for group in view.groups:
        if group[1:] and any(shape[label] != 1 for label in group):
            shape |= {label: sizes[label] for label in group}
    return _viewed(jnp.broadcast_to(x, tuple(shape.values())), view)


def _as_matrices(x: jax.Array) -> Buffer:
    return Buffer(x.reshape(1, -1, *(1, *x.shape)[-2:]))
