"""The one call that runs a layer of experts with no sort: see csrc/unsorted/experts.h."""

import jax

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.nibbles import Layout
from jaxgemm._arrays.node import typed
from jaxgemm._cuda import library
from jaxgemm._cuda.emit.call import COLUMN_MAJOR, ROW_MAJOR, Attribute, Buffer, block_cols, call
from jaxgemm._cuda.emit.routing import narrowed
from jaxgemm._cuda.families.unsorted import SUMMED
from jaxgemm._program.experts import Experts
from jaxgemm._program.op import Outputs
from jaxgemm._program.product import Weight
from jaxgemm._spec.axes import N
from jaxgemm._spec.formats import BF16, I4

_NAMES = "gate", "up", "down"


def emit_unsorted(op: Experts) -> Outputs:
    layer, up = op.layer, op.layer.weights[1]
    rows = {"x": op.x, "experts": op.experts, "scores": narrowed(op.scores)}
    arguments = {name: Buffer(_with_four_axes(x)) for name, x in rows.items()}
    attributes: dict[str, Attribute] = {"quantizes": int(layer.recipe is not None)}
    for name, weight, summed in zip(_NAMES, layer.weights, SUMMED, strict=True):
        buffers, blocking = _projection(weight, summed)
        arguments |= {name + suffix: x for suffix, x in buffers.items()}
        attributes |= {name + suffix: x for suffix, x in blocking.items()}
    shapes = {
        "out": op.outputs[0].shape,
        "hidden": (op.experts.size, up.values.shape[up.labels.index(N)]),
    }
    results = {name: Buffer(typed((1, 1, *shape), BF16)) for name, shape in shapes.items()}
    named = call(library.UNSORTED, arguments, results, attributes | layer.gating.attributes)
    return (named["out"].reshape(shapes["out"]),)


def _with_four_axes(x: jax.Array) -> jax.Array:
    return x.reshape((1, 1, *x.shape)[-4:])


def _projection(weight: Weight, summed: int) -> tuple[dict[str, Buffer], dict[str, int]]:
    """A weight's buffers and attributes, by what follows its name in theirs."""

    def column(x: jax.Array | None) -> jax.Array | None:
        return None if x is None else x.reshape(len(x), -1, 1)

    w, blocking = weight.values, {}
    arrays = {"_biases": column(weight.epilogue.bias)}
    if isinstance(w, Blocks):
        arrays |= {"_scales": w.scales, "_zero_points": w.zero_points}
        arrays |= {"_factors": column(w.tensor_scale)}
        blocking = {"_block_rows": w.format.block_rows, "_block_cols": block_cols(w.format)}
        blocking |= {"_interleaved": w.interleaved, "_is_int4": w.format.element == I4}
        # The kernels read both prepared layouts as int4, which for bytes moves nothing.
        w = (w.with_layout(Layout.V1) if w.has_bytes else w).values
    values = Buffer(_with_four_axes(w), ROW_MAJOR if weight.labels[-1] == summed else COLUMN_MAJOR)
    terms = {name: Buffer(_with_four_axes(x)) for name, x in arrays.items() if x is not None}
    return {"": values} | terms, blocking
