"""Reads an operand from before its transposition, as XLA's own dot does.

A custom call fixes its operands' layouts, so `matmul(x, w.mT)` would first copy all of `w`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jaxgemm._arrays.meshes import with_partitions
from jaxgemm._primitives.conjugates import before_conjugation, before_promotion
from jaxgemm._primitives.gradient_layout import is_marked, unmarked
from jaxgemm._primitives.slices import adds_leading_axis, guarded, is_spare, permutation_of
from jaxgemm._program.op import Op
from jaxgemm._program.product import Product
from jaxgemm._program.symmetry import Symmetry
from jaxgemm._spec.formats import C64, F32


def lower_without(
    bind: Callable[[Op, bool], list[jax.Array]], op: Op, context: mlir.LoweringRuleContext
) -> object:
    """Lowers an Op past any transposes and conjugations. Its leaves are MLIR values.

    `bind(op, swaps)` is told whether the last two axes of the result have been swapped.
    """
    is_wanted_swapped = any(map(is_marked, jax.tree.leaves(op)))
    op = jax.tree.map(unmarked, op)
    if type(op) is Product and not op.steps and op.epilogue.c is not None:
        # Any other `c` is more often a residual, which XLA would copy if it were read later.
        op = op.replace(spares_c=op.dtype == F32 and is_spare(op.epilogue.c))
    (values, tree), avals, stripped = jax.tree.flatten(op), list(context.avals_in), set()
    markers = [object() for _ in values]  # The same value may be two of the operands.
    op = jax.tree.unflatten(tree, markers)
    conjugated: set[object] = set()
    for position, marker in enumerate(markers):
        # Grouped products give their operands a batch axis first.
        added = int(adds_leading_axis(values[position]))
        value = values[position].owner.operands[0] if added else values[position]
        is_complex = type(op) is Product and op.dtype == C64 and marker in (op.lhs, op.rhs)
        while True:
            permutation, dtypes = permutation_of(value), [x.dtype for x in avals]  # type: ignore[attr-defined]
            order = tuple(range(len(value.type.shape)))
            if is_complex and (source := before_conjugation(value)) is not None:
                conjugated ^= {marker}
            elif is_complex and dtypes == [C64] * 2 and (source := before_promotion(value)):
                avals[position] = avals[position].update(dtype=F32)
            elif permutation is not None:
                source, order = value.owner.operands[0], tuple(map(permutation.index, order))
                with_batch = (0,) * added + tuple(axis + added for axis in order)
                if (changed := op.untransposed(marker, with_batch)) is None:
                    break
                op = changed
            else:
                break
            values[position] = value = source
            skipped = len(avals[position].shape) - len(order)  # type: ignore[attr-defined]
            avals[position] = _reordered(avals[position], [axis + skipped for axis in order])
            stripped |= {position} if added else set()

    # Tracing cannot see every product of an array with itself, such as one that two `vmap`s make.
    is_plain = type(op) is Product and not op.steps and op.group_sizes is None
    is_gram = is_plain and op.lhs is markers[0] and op.rhs is markers[1] and values[0] == values[1]  # type: ignore[attr-defined]
    if isinstance(op, Product) and conjugated:
        op = op.replace(conjugates=(op.lhs in conjugated, op.rhs in conjugated))

    def function(*leaves: jax.Array) -> object:
        restored = (x[None] if i in stripped else x for i, x in enumerate(leaves))
        given = jax.tree.unflatten(jax.tree.structure(op), restored)
        if is_gram and not given.symmetry:
            symmetry = Symmetry.of_gram(given.axes, given.lhs.dtype, given.epilogue)
            given = given.replace(symmetry=symmetry)
        swapped = given.transposed() if is_wanted_swapped and isinstance(given, Product) else None
        return bind(given, False) if swapped is None else [bind(swapped, True)[0].mT]

    lower = mlir.lower_fun(guarded(function, values, avals), multiple_results=True)
    return lower(context.replace(avals_in=avals), *values)


def _reordered(aval: Any, order: Sequence[int]) -> Any:
    spec = (*aval.sharding.spec.partitions, *[None] * aval.ndim)
    sharding = with_partitions(aval.sharding, (spec[axis] for axis in order))
    return aval.update(shape=tuple(aval.shape[axis] for axis in order), sharding=sharding)
