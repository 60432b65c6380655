"""Binds any Op, and defines the primitives of a dense product and of a block.

A block is whatever is larger than a plain product: one with steps or a recipe, or a Chain. Labels
make the transformations simple: a gradient is the same product with two of its roles exchanged.
"""

import functools
from collections.abc import Iterator
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import Epilogue, accumulator_dtype
from jaxgemm._arrays.meshes import sharding_like, where_even, with_partitions
from jaxgemm._cuda import lower
from jaxgemm._primitives import conversions, grouped
from jaxgemm._primitives import epilogue as epilogue_rules
from jaxgemm._primitives.bilinear import (
    gradient_operands,
    jvp_of,
    linear_operand,
    product_tangent,
    result_sharding,
    total,
)
from jaxgemm._primitives.define import Operation, Sharding, ToFront, is_mapped, not_differentiable
from jaxgemm._primitives.labels import batched, batched_terms, labelled_product, on_shard
from jaxgemm._program.conversions import Dequantize
from jaxgemm._program.op import Op, Outputs
from jaxgemm._program.product import Chain, Product
from jaxgemm._program.recipe import QuantizedProduct
from jaxgemm._program.steps.column_sums import ColumnSums
from jaxgemm._program.steps.gate import Gate, GateTangent, g_and_u
from jaxgemm._program.steps.gate_gradient import GateGradient
from jaxgemm._program.steps.pre_activation import SavePreActivation
from jaxgemm._program.steps.step import Step
from jaxgemm._spec.axes import Axes
from jaxgemm._spec.formats import BF16, F32


def bind(op: Op, out_sharding: object = None) -> Any:
    """The `Run` of traced code. `out_sharding` is for a Product's result, as in JAX."""
    if isinstance(op, Product):
        return (_dense if op.group_sizes is None else grouped.multiply)(op, out_sharding)
    if isinstance(op, conversions.Quantizing):
        return conversions.quantize(op)
    if isinstance(op, Dequantize):
        return conversions.dequantize(op)
    return block(op) if isinstance(op, Chain) else op.expand(bind)


def _dense(op: Product, out_sharding: object) -> Outputs:
    terms = jax.tree.leaves(([w.epilogue for w in op.weights], op.steps))
    labelled = [(op.lhs, op.axes.lhs), (op.rhs, op.axes.rhs), *((x, op.out_labels) for x in terms)]
    sharding = result_sharding(labelled, op.out_labels, out_sharding)
    placed = (w.replace(epilogue=epilogue_rules.placed(w.epilogue, sharding)) for w in op.weights)
    op = op.replace(weights=tuple(placed))
    if op.symmetry and _cuts_matrices(op, sharding):
        # No device holds a whole matrix, so a promise is kept by exchanging the shards afterwards.
        (out,) = _dense(op.replace(symmetry=None), sharding)
        return (op.mirrored(out) if op.needs_mirroring else out,)
    if op.steps and sharding is not None:
        specs = (where_even(sharding.spec.partitions, x.shape, sharding.mesh) for x in op.outputs)
        return block(op, out_sharding=tuple(with_partitions(sharding, spec) for spec in specs))
    if op.steps or isinstance(op, QuantizedProduct):
        return block(op, out_sharding=sharding)
    # Under `vmap` a single row becomes a matrix whose rows belong to different batch elements.
    # Square blocks must not span those, and neither must the MX guard, which weighs all of rhs.
    lhs, rhs = (x.with_row_scales() if _is_scaled_row(x) else x for x in (op.lhs, op.rhs))
    if _is_scaled_row(rhs) and all(isinstance(x, Blocks) and x.format.is_mx for x in (lhs, rhs)):
        op = op.replace(precision=lax.Precision.HIGHEST)
    if op.kernel is not None:
        lower.check_kernel(op.with_operands(lhs, rhs))
    params = {x: getattr(op, x) for x in ("axes", "dtype", "precision", "kernel", "coarse_scales")}
    params |= {} if op.rounded_to is None else {"rounded_to": op.rounded_to}
    params |= {flag: True for flag in ("yields", "is_gradient") if getattr(op, flag)}
    params |= {"symmetry": op.symmetry} if op.symmetry else {}
    return plain(lhs, rhs, *filter(None, [op.epilogue.or_none()]), out_sharding=sharding, **params)


def _cuts_matrices(op: Product, sharding: Sharding) -> bool:
    if sharding is None or op.symmetry is None:
        return False
    splits = zip(op.out_labels, sharding.spec.partitions, strict=True)
    return bool(sharding.spec.unreduced) or any(x for at, x in splits if at in op.symmetry.labels)


def _is_scaled_row(x: Operand) -> TypeGuard[Blocks]:
    return isinstance(x, Blocks) and x.ndim == 1


def _batch(to_front: ToFront, op: Product, dims: Product, sharding: Sharding) -> object:
    if op.steps or is_mapped((dims.lhs, dims.rhs)):
        return bind(batched(to_front, op, dims, op.axes.unused_label()), sharding)
    # The batch elements differ only in their epilogues, so one product serves them all.
    sharding = sharding and sharding.update(spec=PartitionSpec(*sharding.spec[1:]))
    bare = op.with_epilogue(Epilogue(), rounded_to=op.final_dtype)
    after = batched_terms(to_front, op.epilogue, dims.epilogue).after
    out = after(lambda dtype: bind(bare.replace(dtype=dtype), sharding)[0][None], op.dtype)
    return jax.vmap(op.mirrored)(out) if op.symmetry else out


def _jvp(op: Product, tangents: Product, sharding: Sharding) -> tuple[Outputs, Outputs]:
    def term(lhs: Operand, rhs: Operand) -> jax.Array:
        return bind(scaled.with_operands(lhs, rhs), sharding)[0]

    def primal(epilogue: Epilogue, dtype: object) -> jax.Array:
        return bind(op.with_epilogue(epilogue, dtype=dtype, rounded_to=op.final_dtype), sharding)[0]

    def saving(activation: str) -> Outputs:
        return bind(op.replace(steps=(SavePreActivation(activation),)), sharding)

    scaled, epilogue = op.with_epilogue(Epilogue(op.epilogue.alpha), symmetry=None), op.epilogue
    symmetry = op.symmetry
    is_gram = symmetry and symmetry.is_gram and symmetry.survives(scaled.epilogue, op.out_labels)
    # The two terms of a Gram matrix's tangent are each other's transposes, so one product serves.
    moved = product_tangent(term, op.lhs, op.rhs, tangents.lhs, None if is_gram else tangents.rhs)
    if symmetry and is_gram and moved is not None:
        moved += symmetry.transposed(moved, op.out_labels)
    if epilogue.or_none():
        saves = saving if op.dtype == BF16 and op.kernel is None and not symmetry else None
        moves = tangents.epilogue, moved
        out, moved = epilogue_rules.jvp(primal, saves, epilogue, *moves, op.dtype, op.yields)
        if op.needs_mirroring and tangents.epilogue.alpha is not None:
            out = op.mirrored(out)  # Plain JAX has added the terms.
    else:
        (out,) = bind(op, sharding)
    if moved is not None and op.needs_mirroring:
        moved = op.mirrored(moved)
    return (out,), (moved,)


def _transpose(op: Product, cotangent: jax.Array) -> Iterator[tuple[object, jax.Array]]:
    def bare(dtype: object) -> jax.Array:
        like_cotangent = sharding_like(jax.typeof(cotangent))
        return bind(op.with_epilogue(Epilogue(), dtype=dtype), like_cotangent)[0]

    if op.symmetry:
        (cotangent,) = jax.linear_transpose(op.mirrored, cotangent)(cotangent)
    if op.epilogue.activation or any(map(ad.is_undefined_primal, op.epilogue.terms.values())):
        found = epilogue_rules.transposed_terms(op.epilogue, cotangent, bare).terms
        yield from ((op.epilogue.terms[name], x) for name, x in found.items())
    own, other, axes = linear_operand(op)
    if ad.is_undefined_primal(own):
        dtype, sharding = own.aval.dtype, sharding_like(own.aval, jax.typeof(cotangent))
        cotangent, alpha = epilogue_rules.transposed(op.epilogue, cotangent, axes.out, axes.lhs)
        factors = gradient_operands(cotangent, other, dtype, op.precision)
        gradient = Product.of(*factors, Axes(axes.out, axes.rhs, axes.lhs), dtype, op.precision)
        alpha = jax.tree.map(lambda x: x.astype(accumulator_dtype(dtype)), alpha or Epilogue())
        gradient = gradient.with_epilogue(alpha, yields=op.yields, is_gradient=True)
        yield own, bind(gradient, sharding)[0]


def _batch_block(to_front: ToFront, op: Product | Chain, dims: Any, sharding: Sharding) -> object:
    if isinstance(op, Product):
        return _batch(to_front, op, dims, sharding)
    label = op.then.axes.unused_label()
    if isinstance(op.first, Product):
        first: Op = batched(to_front, op.first, dims.first, label)
    else:
        assert isinstance(op.first, GateTangent)
        terms = batched_terms(to_front, op.first.terms, dims.first.terms)
        others = (x.replace(terms=Epilogue()) for x in (op.first, dims.first))
        first = to_front(*others).replace(terms=terms)
    return block(Chain(first, batched(to_front, op.then, dims.then, label)))


def _block_jvp(op: Product | Chain, tangents: Any, sharding: Sharding) -> tuple[Outputs, Outputs]:
    if isinstance(op, QuantizedProduct):
        raise not_differentiable("twice through `quantized_dot_general`")
    run = functools.partial(bind, out_sharding=sharding)
    if isinstance(op, Chain) and isinstance(op.first, Product):
        return _gated_jvp(op.first, op.then, tangents)
    if isinstance(op, Product) and len(op.steps) == 1:
        moves = _accumulators_tangents(op, tangents, sharding)
        if found := op.steps[0].jvp(lambda step: run(op.replace(steps=(step,))), moves):
            return found
    return jvp_of(lambda op: op.expand(run), op, tangents)


def _accumulators_tangents(op: Product, tangents: Product, sharding: Sharding) -> list[jax.Array]:
    run, each = functools.partial(bind, out_sharding=sharding), range(len(op.weights))
    found = [jvp_of(run, op.of_weight(i), tangents.of_weight(i)) for i in each]
    return [jnp.zeros_like(out) if tangent is None else tangent for (out,), (tangent,) in found]


def _gated_jvp(first: Product, then: Product, tangents: Chain) -> tuple[Outputs, Outputs]:
    """The hidden rows' tangent and its product stay one primitive, so that its transpose can be
    one product with the gate's derivative as a step."""
    (gate,), moves = first.steps, tangents.first
    assert isinstance(moves, Product) and isinstance(gate, Gate)
    # With no gate, that product also sums the bias's gradient, so its tangent stays apart.
    bias = None if gate.gating.has_gate else moves.epilogue.bias
    bare, others = (x if bias is None else x.with_epilogue(Epilogue()) for x in (first, moves))
    (hidden,), linear = gate.linearized(
        lambda step: bind(first.replace(steps=(step,))), _accumulators_tangents(bare, others, None)
    )
    out, terms = jvp_of(bind, then.replace(inputs=(hidden,)), tangents.then.replace(inputs=(None,)))
    if jax.tree.leaves(moves):
        linear = linear.replace(terms=Epilogue(bias=None if bias is None else bias.astype(F32)))
        terms += block(Chain(linear, then.with_epilogue(Epilogue())))
    return out, (total(terms),)


def _transpose_block(
    op: Product | Chain, cotangent: jax.Array
) -> Iterator[tuple[object, jax.Array]]:
    if not (isinstance(op, Chain) and isinstance(gate := op.first, GateTangent)):
        raise NotImplementedError("A layer is not linear, so it has no transpose. Use `jax.vjp`.")
    (hidden, weight, out), precision = op.then.axes, op.then.precision
    factors = gradient_operands(cotangent, op.then.rhs, BF16, precision)
    steps: list[Step] = [GateGradient(*g_and_u(gate.pre_activations), None, gate.gating)]
    if (bias := gate.terms.bias) is not None:
        sizes = enumerate(getattr(bias, "aval", bias).shape[:-1], -len(hidden))
        steps.append(ColumnSums(tuple(axis for axis, size in sizes if size == 1)))
    gradient = Product.of(*factors, Axes(out, weight, hidden), BF16, precision, steps=tuple(steps))
    linear = *gate.tangents[::-1], *gate.terms.terms.values()
    yield from zip(linear, bind(gradient.replace(yields=op.then.yields)), strict=True)


plain = Operation[Product]("product", _batch, _jvp, _transpose, labelled_product, on_shard)
block = Operation[Product | Chain](
    "block", _batch_block, _block_jvp, _transpose_block, labelled_product, on_shard
)
