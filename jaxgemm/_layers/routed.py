"""A product of rows and their experts' weights, in which each device routes only its own tokens.

On Auto axes XLA would sort all the tokens, and send their rows to and fro. Here every array keeps
the tokens' order, so the sort stays inside one device's shard of one operation. Rows are
`[*tokens, features]`, or `[*tokens, k, features]` with one for each choice.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._api import remat
from jaxgemm._arrays.blocks import Leaf, Operand
from jaxgemm._arrays.meshes import may_cut, mesh_of, varying_alike
from jaxgemm._arrays.node import static, typed
from jaxgemm._layers.routing import Routing
from jaxgemm._primitives.bilinear import gradient_operands, summed_over_devices
from jaxgemm._primitives.define import Labelled, Operation, Sharding, ToFront, is_mapped
from jaxgemm._primitives.product import bind
from jaxgemm._primitives.quantized_product import grouped_gradient
from jaxgemm._program.conversions import TRANSPOSED
from jaxgemm._program.op import Op, Run
from jaxgemm._program.product import Product
from jaxgemm._program.recipe import Recipe
from jaxgemm._sharding.shard import Shard
from jaxgemm._spec.axes import B, G, K, Labels, N, grouped_axes, oriented
from jaxgemm._spec.precision import Precision


class Routed(Op[jax.Array]):
    """A token's row gives one for each choice, and its choices' rows give their sum."""

    title = "routed product"

    rows: jax.Array
    other: Operand  # These are the weights or, with a `count`, the rows of a cotangent.
    experts: jax.Array
    dtype: np.dtype = static()
    recipe: Recipe | None = static()
    precision: Precision = static()
    is_nk: bool = static(default=False)  # Whether the weights are `[E, out, in]`.
    count: int | None = static(default=None)  # With so many experts, it is the weights' gradient.
    # These are the `in_axes` of each `vmap` around it, the innermost first.
    maps: tuple[tuple[int | None, ...], ...] = static(default=())

    def labelled(self) -> Labelled:
        def mapped(position: int | None) -> Labels:
            levels = reversed(range(len(self.maps)))
            return tuple(B - i for i in levels if position is None or self.maps[i][position] == 0)

        choices = tuple(range(self.experts.ndim - len(mapped(2))))
        has_choices = self.rows.ndim - len(mapped(0)) > len(choices)
        inward, outward = oriented((choices[:-1], choices), has_choices)
        weights = (G, *oriented((K, N), self.is_nk))
        other, out = oriented((weights, (*outward, N)), bool(self.count))
        labels = [mapped(i) + own for i, own in enumerate(((*inward, K), other, choices))]
        operands = list(zip((self.rows, self.other, self.experts), labels, strict=True))
        # Where the experts outweigh the tokens, those are gathered and the features are split.
        return Labelled(operands, [mapped(None) + out], detour=(choices, (K, N)))

    @property
    def outputs(self) -> jax.Array:
        (operands, (out,), *_), sizes = self.labelled(), {G: self.count or 0}
        for x, own in operands:
            sizes.update(zip(own, x.shape, strict=True))
        return typed(tuple(sizes[label] for label in out), self.dtype)

    def expand(self, run: Run) -> jax.Array:
        """It binds primitives, which `vmap` can batch."""
        mapped = functools.reduce(jax.vmap, self.maps, self._unmapped)
        return mapped(self.rows, self.other, self.experts)

    def _unmapped(self, rows: jax.Array, other: Leaf, experts: jax.Array) -> jax.Array:
        *tokens, k = experts.shape
        routing = Routing.of(experts.reshape(math.prod(tokens), k), self.count or other.shape[0])

        def in_order(x: jax.Array) -> jax.Array:
            flat = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
            return (flat[routing.choices] if x.ndim > experts.ndim else routing.spread(flat))[None]

        second = in_order(other) if self.count else jax.tree.map(lambda leaf: leaf[None], other)
        axes, sizes = grouped_axes(None if self.count else self.is_nk), routing.sizes[None]
        op = Product.of(in_order(rows), second, axes, self.dtype, self.precision, group_sizes=sizes)
        if self.count:
            return (grouped_gradient(op, self.recipe) if self.recipe else bind(op)[0])[0]
        out = bind(self.recipe.per_shard(op) if self.recipe else op)[0][0]
        if rows.ndim > experts.ndim:
            return routing.collect(out).reshape(*tokens, out.shape[-1])
        return out[routing.rows].reshape(*experts.shape, out.shape[-1])


def routed_product(op: Routed) -> jax.Array:
    return _multiply(jax.typeof(op.rows).dtype, jax.typeof(op.other).dtype, varying_alike(op))


def _forward(_: np.dtype, __: np.dtype, op: Routed) -> tuple[jax.Array, Routed]:
    w, recipe = op.other, op.recipe
    # Square blocks serve both passes, so those weights are gathered once, in 8 bits.
    mesh, block = mesh_of([jax.typeof(w)]), recipe.weights.block_rows if recipe else 1
    if recipe and block > 1 and not any(may_cut(size, (), mesh, block) for size in w.shape[1:]):
        op = op.replace(other=bind(recipe.weight(jnp.asarray(w), TRANSPOSED))[0], is_nk=True)
    return _operation(op), op


def _backward(x_dtype: np.dtype, w_dtype: np.dtype, op: Routed, dy: jax.Array) -> tuple[Routed]:
    rows, w = gradient_operands(dy, op.other, x_dtype, op.precision)
    dx = _operation(op.replace(rows=rows, other=w, is_nk=not op.is_nk, dtype=x_dtype))
    dy, x = gradient_operands(dy, op.rows, w_dtype, op.precision)
    dw = _operation(op.replace(rows=x, other=dy, is_nk=False, count=w.shape[0], dtype=w_dtype))
    return (op.replace(rows=dx, other=dw, experts=None, is_nk=False),)


_multiply = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0, 1))
_multiply.defvjp(_forward, _backward)


def _on_shard(run: Run, shard: Shard, op: Routed) -> jax.Array:
    count = op.count // shard.count(G) if op.count else op.other.shape[-3]
    experts = op.experts - jnp.asarray(shard.index(G) * count, op.experts.dtype)
    own = op.replace(experts=experts, count=op.count and count)
    return summed_over_devices(
        lambda dtype: run(own.replace(dtype=dtype)), shard, op.dtype, op.precision, dtype=op.dtype
    )


def _batch(to_front: ToFront, op: Routed, dims: Routed, _: Sharding) -> jax.Array:
    names = [name for name in ("rows", "other", "experts") if is_mapped(getattr(dims, name))]
    moved = {name: to_front(getattr(op, name), getattr(dims, name)) for name in names}
    in_axes = tuple(0 if name in moved else None for name in ("rows", "other", "experts"))
    return _operation(op.replace(**moved, maps=(*op.maps, in_axes)))


_operation = Operation(
    "routed_product", _batch, "twice through `moe`", None, Routed.labelled, _on_shard
)
remat.PRODUCTS.add(_operation.primitive)
