"""A product of dense matrices, plain or grouped, that runs in 8 bits, as do both of its gradients.

Each tensor meets two of the three products, and is blocked along the axis that each one sums:

    out[M, N] = x[M, K] w[K, N]      dx[M, K] = dy[M, N] w[K, N]      dw[K, N] = x[M, K] dy[M, N]

On a mesh, `x` and `dy` may have more axes of tokens just before M, which only each device merges.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import Epilogue, accumulator_dtype
from jaxgemm._arrays.meshes import (
    auto_devices,
    explicit_spec,
    may_cut,
    mesh_of,
    sharding_like,
    varying_alike,
)
from jaxgemm._primitives.deferred import reverse_only
from jaxgemm._primitives.gradient_layout import layout_of, marked
from jaxgemm._primitives.product import bind
from jaxgemm._program.conversions import BOTH, Dequantize, QuantizeAndSum, quantizable
from jaxgemm._program.product import Product
from jaxgemm._program.recipe import Recipe
from jaxgemm._spec.axes import Axes, K, Labels, M, N, oriented
from jaxgemm._spec.formats import BF16, F32, F64, FP8_ROWS
from jaxgemm._spec.precision import Precision, is_highest

QUANTIZED_WEIGHTS = "jaxgemm quantized weights"  # A policy of `jax.checkpoint` can save this name.
_Sizes = jax.Array | None  # Only a grouped product has them.
# The backward pass gets one form of x, one of each weight, the sizes, and the weights' layouts.
_Saved = tuple[Operand, list[Operand], _Sizes, list[jax.Array]]
_ALIGNMENT = 8  # Each result of a joined product starts at a multiple of this many columns.


class _Role(NamedTuple):
    """The type of x, w or the result, which is also that of its gradient."""

    labels: Labels
    dtype: np.dtype
    sharding: object


_Factor = tuple[Operand, _Role]


class _Setup(NamedTuple):
    recipe: Recipe
    precision: Precision
    x: _Role
    w: _Role
    out: _Role
    # Square blocks serve both sums, so a weight that may be gathered has only one form to send.
    one_weight_form: bool
    # Where a split may cut a block, the operands stay dense until each device has its shard.
    per_shard: bool
    has_bias: bool

    @property
    def outer_tokens(self) -> Labels:
        return tuple(x for x in self.x.labels[:-2] if x not in self.w.labels)

    def forms(self, array: jax.Array, role: _Role, along: Labels) -> dict[int, Operand]:
        """`array` in blocks along each of those labels."""
        if self.per_shard:
            return dict.fromkeys(along, quantizable(array))
        quantize = self.recipe.weight if role is self.w else self.recipe.rows
        if role is self.w and self.one_weight_form:
            return dict.fromkeys(along, bind(quantize(array, (int(role.labels[-1] != K),)))[0])
        row_axes = 1 + len(self.outer_tokens) * (M in along)
        if len(along) == 2 or row_axes > 1:
            return dict(zip(role.labels[:-3:-1], bind(quantize(array, (0, row_axes))), strict=True))
        return {x: bind(quantize(array, (int(x != role.labels[-1]),)))[0] for x in along}

    def cotangent(
        self, dy: jax.Array, along: Labels
    ) -> tuple[dict[int, Operand], jax.Array | None]:
        """The forms of `dy`, and the gradient of any bias, if possible from the same pass."""
        if self.has_bias and len(along) == 2 and dy.dtype != F64:
            rows, columns, sums = bind(QuantizeAndSum(self.recipe.rows(dy, BOTH)))
            return {N: rows, M: columns}, sums
        wide = accumulator_dtype(dy.dtype)
        sums = dy.sum(-2, wide, keepdims=True) if self.has_bias else None
        return self.forms(dy, self.out, along), sums

    def stored(self, role: _Role, along: int) -> Labels:
        """The labels of that form."""
        if self.per_shard:
            return role.labels
        if along == M and self.outer_tokens:
            batch = role.labels[: -2 - len(self.outer_tokens)]
            return (*batch, role.labels[-1], *self.outer_tokens, M)
        along = K if role is self.w and self.one_weight_form else along
        return oriented(role.labels, role.labels[-1] != along)

    def multiply(
        self,
        along: int,
        a: _Factor,
        b: _Factor,
        out: _Role,
        sizes: _Sizes,
        c: jax.Array | None = None,
    ) -> jax.Array:
        axes = Axes(self.stored(a[1], along), self.stored(b[1], along), out.labels)
        op = Product.of(a[0], b[0], axes, out.dtype, self.precision, group_sizes=sizes)
        op = op.with_epilogue(
            Epilogue(c=c), coarse_scales=along == M and self.recipe.activations.is_block_fp8
        )
        is_local = self.per_shard or len(axes.summed) > 1
        return bind(self.recipe.per_shard(op) if is_local else op, out.sharding)[0]


def quantized_product(
    ops: Sequence[Product],
    recipe: Recipe,
    out_sharding: object,
    per_shard: bool = False,
    w_blocks: Blocks | None = None,
    joins: bool = False,
) -> list[jax.Array]:
    """Products of one input. Each array has its batch axes, and then its two of M, K and N.

    Several, or one with a bias, must be of matrices on one device. If it `joins` them, they are one
    launch. A grouped product may come with `w_blocks`, which is `w.mT` in the recipe's square
    blocks. Then `w` itself only takes the gradient.
    """
    setups = tuple(_setup(op, recipe, out_sharding, per_shard, w_blocks is not None) for op in ops)
    dense = reverse_only((ops[0].lhs, [op.rhs for op in ops], [op.epilogue.bias for op in ops]))
    return _multiply(setups, joins, *varying_alike((*dense, ops[0].group_sizes, w_blocks)))


def _setup(
    op: Product, recipe: Recipe, sharding: object, per_shard: bool, has_form: bool
) -> _Setup:
    x, w, types = op.lhs, op.rhs, (jax.typeof(op.lhs), jax.typeof(op.rhs))
    mesh, block = mesh_of(types), recipe.activations.block_length(1)
    x_role, w_role = (
        _Role(labels, own.dtype, sharding_like(own.to_ct_aval(), *types))
        for own, labels in zip(types, op.axes, strict=False)
    )
    may_be_gathered = any(explicit_spec(w)[-2:]) or auto_devices(mesh) > 1
    one_form = (may_be_gathered and recipe.weights.block_rows > 1) or has_form
    if op.group_sizes is not None:
        features = (x, -1), (w, -2), (w, -1)
        per_shard = any(may_cut(v.shape[i], explicit_spec(v)[i], mesh, block) for v, i in features)
    out = _Role(op.out_labels, op.dtype, sharding)
    return _Setup(
        recipe, op.precision, x_role, w_role, out, one_form, per_shard, op.epilogue.bias is not None
    )


def grouped_gradient(op: Product, recipe: Recipe, out_sharding: object = None) -> jax.Array:
    """The gradient of a grouped product's weights. No kernel has groups of MX blocks."""
    x, common = op.lhs, F32 if is_highest(op.precision) else BF16
    has_work = all(isinstance(n, int) and n for leaf in jax.tree.leaves(op) for n in leaf.shape)
    in_fp8 = recipe.activations == FP8_ROWS and common == BF16 and op.dtype != F64 and has_work
    # The scales are powers of two, so new blocks change only elements that underflow in them.
    if was_quantized := isinstance(x, Blocks):
        x = bind(Dequantize(x, common))
    op = op.with_operands(x.astype(common) if in_fp8 else x, op.rhs.astype(common))
    if in_fp8 or not was_quantized:
        op = recipe.per_shard(op.replace(coarse_scales=in_fp8))
    return bind(op, out_sharding)[0]


def _forward(
    setups: tuple[_Setup, ...],
    joins: bool,
    x: jax.Array,
    weights: list[jax.Array],
    biases: list[jax.Array | None],
    sizes: _Sizes,
    w_blocks: Blocks | None,
    needs_dx: bool = False,
    needs_dw: bool = False,
) -> tuple[list[jax.Array], _Saved]:
    first = setups[0]
    # With groups, blocks along M must start anew in each, so the backward pass makes them.
    for_dw, for_dx = M if needs_dw and sizes is None else K, N if needs_dx else K
    xs, along = first.forms(x, first.x, tuple({K: 0, for_dw: 0})), tuple({K: 0, for_dx: 0})
    ws = [
        setup.forms(w, setup.w, along) if w_blocks is None else dict.fromkeys(along, w_blocks)
        for setup, w in zip(setups, weights, strict=True)
    ]

    def multiply(setup: _Setup, w: Operand) -> jax.Array:
        return setup.multiply(K, (xs[K], setup.x), (w, setup.w), setup.out, sizes)

    forward, rows = [w[K] for w in ws], first.recipe.weights.block_rows
    if joins and not any(w.shape[0] % max(rows, _ALIGNMENT) for w in forward):
        out = multiply(first, jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *forward))
        outs = list(lax.split(out, [w.shape[0] for w in forward], 1))
    else:
        outs = list(map(multiply, setups, forward))
    outs = [Epilogue(bias=b).after(y.astype, y.dtype) for y, b in zip(outs, biases, strict=True)]
    saved = [_if_needed(w[for_dx], needs_dx) for w in ws]
    if sizes is not None and needs_dx:
        saved = jax.tree.map(functools.partial(checkpoint_name, name=QUANTIZED_WEIGHTS), saved)
    # With its blocks given, nothing else reads `w`, and a mesh need not gather it.
    layouts = [layout_of(w if w_blocks is None else jnp.zeros(0)) for w in weights]
    return outs, (_if_needed(xs[for_dw], needs_dw), saved, sizes, layouts)


def _if_needed(form: Operand, is_needed: bool) -> Operand:
    """It is never None, since JAX keeps one structure of residuals for a cached trace."""
    return form if is_needed else jax.tree.map(lambda leaf: np.zeros(0, leaf.dtype), form)


def _forward_and_save(
    setups: tuple[_Setup, ...], joins: bool, *primals: Any
) -> tuple[list[jax.Array], _Saved]:
    x, weights, biases, sizes, w_blocks = custom_vjp_primal_tree_values(primals)
    needs = primals[0].perturbed, any(w.perturbed for w in primals[1])
    return _forward(setups, joins, x, weights, biases, sizes, w_blocks, *needs)


def _backward(
    setups: tuple[_Setup, ...], _: bool, saved: _Saved, cotangents: list[jax.Array]
) -> tuple[object, ...]:
    (x, weights, sizes, layouts), dx = saved, None
    dws, of_biases = list[jax.Array | None](), list[jax.Array | None]()
    for setup, w, layout, dy in zip(setups, weights, layouts, cotangents, strict=True):
        dws.append(None)
        of_biases.append(None)
        if isinstance(dy, SymbolicZero):
            continue
        along = (M,) * (x.ndim > 1 and sizes is None) + (N,) * (w.ndim > 1)
        dys, of_biases[-1] = setup.cotangent(dy, along)
        if N in along:  # The accumulator takes in the other weights' terms.
            dx = setup.multiply(N, (dys[N], setup.out), (w, setup.w), setup.x, sizes, dx)
        if M in along:
            # The operand that has the gradient's rows comes first.
            factors = (marked(x, layout), setup.x), (dys[M], setup.out)
            a, b = oriented(factors, setup.w.labels[-1] == K)
            dws[-1] = setup.multiply(M, a, b, setup.w, None)
        elif x.ndim > 1:
            axes, dy = Axes(setup.x.labels, setup.out.labels, setup.w.labels), marked(dy, layout)
            op = Product.of(x, dy, axes, setup.w.dtype, setup.precision, group_sizes=sizes)
            dws[-1] = grouped_gradient(op, setup.recipe, setup.w.sharding)
    return dx, dws, of_biases, None, None


_multiply = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0, 1))
_multiply.defvjp(_forward_and_save, _backward, symbolic_zeros=True)
