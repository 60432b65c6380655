"""The rules that follow from a dense product's labels: its batching, and its split over a mesh."""

import functools

import jax
import numpy as np
from jax import lax

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._primitives.bilinear import summed_over_devices
from jaxgemm._primitives.define import Labelled, ToFront, is_mapped, labelled
from jaxgemm._program.op import Op, Outputs, Result, Run
from jaxgemm._program.product import Chain, Product, Weight
from jaxgemm._sharding.shard import Shard
from jaxgemm._spec.axes import Labels


def batched(to_front: ToFront, op: Product, dims: Product, label: int) -> Product:
    """The product with a new leading axis in its result. `vmap` adds a label, and moves no data."""
    of_weights = is_mapped([w.values for w in dims.weights])
    of_inputs = is_mapped(dims.inputs) or not (of_weights and op.inputs)

    def mapped(x: Operand, dim: int, labels: Labels) -> tuple[Operand, Labels]:
        if type(op) is Product and not op.steps and is_mapped(dim) and not isinstance(x, Blocks):
            return x, (*labels[:dim], label, *labels[dim:])
        return to_front(x, dim), (label, *labels)

    def weight(w: Weight, dims: Weight) -> Weight:
        x, labels = mapped(w.values, dims.values, w.labels) if of_weights else (w.values, w.labels)
        return Weight(x, labels, batched_terms(to_front, w.epilogue, dims.epilogue))

    inputs, labels = op.inputs, op.input_labels
    if of_inputs:
        pairs = [mapped(x, dim, labels) for x, dim in zip(inputs, dims.inputs, strict=True)]
        inputs, labels = tuple(x for x, _ in pairs), pairs[0][1] if pairs else (label, *labels)
    weights, steps = tuple(map(weight, op.weights, dims.weights)), to_front(op.steps, dims.steps)
    op = op.replace(input_labels=labels, out_labels=(label, *op.out_labels))
    return op.replace(inputs=inputs, weights=weights, steps=steps)


def batched_terms(to_front: ToFront, epilogue: Epilogue, dims: Epilogue) -> Epilogue:
    return jax.tree.map(lambda x, dim: x[None] if dim is None else to_front(x, dim), epilogue, dims)


def labelled_product(op: Product | Chain) -> Labelled:
    if isinstance(op, Product) and op.symmetry and op.needs_mirroring:
        # Only a device that holds a whole matrix can mirror it.
        *pairs, (_, out) = _kept_whole([*_parts(op), (None, op.out_labels)], op.symmetry.labels)
        return labelled(*pairs, results=[out])
    if isinstance(op, Product):
        more = (labels for step in op.steps for labels in step.output_labels(op.out_labels))
        return labelled(*_parts(op), results=[op.out_labels, *more])
    arrays = jax.tree.leaves(op.first, lambda x: isinstance(x, Epilogue))
    pairs = [(x, op.then.input_labels) for x in arrays]
    if isinstance(first := op.first, Product):
        pairs = _kept_whole(_parts(first), first.axes.summed)  # An activation needs all of its sum.
    return labelled(*pairs, *_parts(op.then), results=[op.then.out_labels])


def _kept_whole(parts: list[tuple[object, Labels]], whole: Labels) -> list[tuple[object, Labels]]:
    """An axis that has no label is never split."""
    return [(x, tuple(None if y in whole else y for y in labels)) for x, labels in parts]  # type: ignore[misc]


def _parts(op: Product) -> list[tuple[object, Labels]]:
    parts: list[tuple[object, Labels]] = [(x, op.input_labels) for x in op.inputs]
    for w in op.weights:
        parts += [(w.values, w.labels), (w.epilogue, op.out_labels)]
    # A step's inputs follow the result's split, as an Epilogue's terms do.
    return parts + [(Epilogue(c=x), op.out_labels) for x in jax.tree.leaves(op.steps)]


def on_shard(run: Run, shard: Shard, op: Product | Chain) -> Outputs:
    """Devices that split a summed axis add their accumulators before anything reads those."""

    def summing(part: Op[Result]) -> Result:
        is_summed = isinstance(part, Product) and any(map(shard.splits.get, part.axes.summed))
        if isinstance(part, Product) and is_summed and not part.steps:
            return _summed(run, shard, part)  # type: ignore[return-value]
        return part.expand(summing) if is_summed or (part is op and shard.summed) else run(part)

    if isinstance(op, Product) and op.symmetry:
        cut = {
            *filter(shard.splits.get, shard.splits),
            *(op.out_labels[i] for i in shard.scattered),
        }
        op = op.replace(symmetry=None) if cut & {*op.symmetry.labels} else op
    outputs = summing(op)
    if isinstance(op, Product) and any(sums := [x for step in op.steps for x in step.summed_axes]):
        labels = enumerate(op.out_labels)
        cuts = [shard.splits.get(label, ()) + shard.scattered.get(i, ()) for i, label in labels]
        pairs = zip(outputs, [(), *sums], strict=True)
        return tuple(lax.psum(x, sum((cuts[i] for i in axes), ())) for x, axes in pairs)
    return outputs


def _summed(run: Run, shard: Shard, op: Product) -> Outputs:
    def multiply(dtype: np.dtype) -> jax.Array:
        return run(op.with_epilogue(Epilogue(), dtype=dtype))[0]

    total = functools.partial(summed_over_devices, multiply, shard, op.final_dtype, op.precision)
    # Devices may add up the two halves of a symmetric result in different orders.
    return (op.mirrored(op.epilogue.after(total, op.dtype)),)
