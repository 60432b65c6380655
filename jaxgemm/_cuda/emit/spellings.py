"""A dense product in the form that XLA runs at the speed of memory."""

import functools
import itertools
import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._cuda.families.memory_bound import Spelling
from jaxgemm._program.product import Product
from jaxgemm._spec.axes import Labels, are_adjacent, dot_general_order, positions
from jaxgemm._spec.formats import F16


class _Labelled(NamedTuple):
    array: jax.Array
    labels: Labels

    def spread(self, labels: Labels, sizes: Mapping[int, int]) -> jax.Array:
        """The array with those axes, in that order. It repeats along any that it lacks."""
        own = tuple(label for label in labels if label in self.labels)
        array = self.array.transpose(positions(own, self.labels))
        return lax.broadcast_in_dim(array, [sizes[x] for x in labels], positions(own, labels))

    def at(self, indices: Mapping[int, int]) -> "_Labelled":
        array, labels = self
        for label, index in indices.items():
            array = lax.index_in_dim(array, index, labels.index(label), keepdims=False)
            labels = tuple(x for x in labels if x != label)
        return _Labelled(array, labels)


_Dot = tuple[_Labelled, _Labelled, Labels, Labels]  # The operands, the batch axes and the summed.


def spelled_out(op: Product, spelling: Spelling) -> jax.Array:
    sizes = op.axes.sizes(op.lhs.shape, op.rhs.shape)

    def product(dtype: np.dtype) -> jax.Array:
        operand_type = op.lhs.dtype if spelling is Spelling.DOT else accumulator_dtype(op.lhs.dtype)
        a = _Labelled(op.lhs.astype(operand_type), op.axes.lhs)
        b = _Labelled(op.rhs.astype(operand_type), op.axes.rhs)
        spell = {Spelling.DOT: _dot, Spelling.SUM: _sum, Spelling.UNROLLED: _unrolled}[spelling]
        return spell(op, a, b).spread(op.out_labels, sizes).astype(dtype)

    return op.epilogue.after(product, op.dtype)


def _dot(op: Product, a: _Labelled, b: _Labelled) -> _Labelled:
    """It is the dot that JAX would make, unless another order of K spares a large copy."""
    smaller, larger = sorted((a, b), key=lambda x: x.array.size)
    a, b, shared, summed = (_as_in_a_gradient if op.is_gradient else _as_in_einsum)(op, a, b)
    if larger.array.size >= 2 * smaller.array.size and are_adjacent(summed, larger.labels):
        summed = tuple(label for label in larger.labels if label in summed)
    numbers = tuple((positions(x, a.labels), positions(x, b.labels)) for x in (summed, shared))
    # With a vector, XLA rounds each term to the result's type, and float16 could overflow there.
    of_both = math.prod(n for n, x in zip(a.array.shape, a.labels, strict=True) if x in b.labels)
    is_wide = op.epilogue.or_none() or (op.dtype == F16 and of_both == smaller.array.size)
    dtype = accumulator_dtype(a.array.dtype) if is_wide else op.dtype
    out = lax.dot_general(a.array, b.array, (numbers[0], numbers[1]), op.precision, dtype)
    return _Labelled(out, dot_general_order(a.labels, b.labels, shared))


def _as_in_einsum(op: Product, a: _Labelled, b: _Labelled) -> _Dot:
    shared, summed = op.axes.shared, tuple(sorted(op.axes.summed))
    is_in_order = dot_general_order(a.labels, b.labels, shared) == op.out_labels
    return (a, b, shared, summed) if is_in_order else (b, a, shared, summed)


def _as_in_a_gradient(op: Product, cotangent: _Labelled, b: _Labelled) -> _Dot:
    """JAX first gives the cotangent's axes the order that they have in the operands."""
    shared = tuple(label for label in cotangent.labels if label in op.axes.shared)
    summed = tuple(label for label in b.labels if label not in op.out_labels)
    own = tuple(label for label in op.out_labels if label not in b.labels)
    if cotangent.labels != shared + summed + own:
        order = shared + own + summed
        cotangent = _Labelled(cotangent.array.transpose(positions(order, cotangent.labels)), order)
    return cotangent, b, shared, summed


def _sum(op: Product, a: _Labelled, b: _Labelled) -> _Labelled:
    """The products have the larger operand's order, so that XLA reads that as it is stored."""
    sizes = op.axes.sizes(a.array.shape, b.array.shape)
    larger = max(a, b, key=lambda x: x.array.size)
    labels = (*(x for x in sizes if x not in larger.labels), *larger.labels)
    terms = a.spread(labels, sizes) * b.spread(labels, sizes)
    out = terms.sum(positions(op.axes.summed, labels))
    return _Labelled(out, tuple(label for label in labels if label in op.out_labels))


def _unrolled(op: Product, a: _Labelled, b: _Labelled) -> _Labelled:
    sizes, summed, out = op.axes.sizes(a.array.shape, b.array.shape), op.axes.summed, op.out_labels
    steps = itertools.product(*(range(sizes[label]) for label in summed))
    indices = (dict(zip(summed, step, strict=True)) for step in steps)
    terms = (a.at(x).spread(out, sizes) * b.at(x).spread(out, sizes) for x in indices)
    return _Labelled(functools.reduce(operator.add, terms), out)
