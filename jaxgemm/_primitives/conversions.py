"""The quantize and dequantize primitives."""

from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.meshes import explicit_spec, where_even
from jaxgemm._portable.float_bits import from_bits, to_bits
from jaxgemm._portable.quantize import finite_amax
from jaxgemm._primitives.define import (
    Labelled,
    Operation,
    Structure,
    ToFront,
    labelled,
    not_differentiable,
    op_of,
)
from jaxgemm._program.conversions import (
    AS_STORED,
    BOTH,
    TRANSPOSED,
    Dequantize,
    Quantize,
    QuantizeAndSum,
    in_form,
)
from jaxgemm._program.op import Outputs, Run
from jaxgemm._program.steps.gate_gradient import QuantizedGateGradient
from jaxgemm._sharding.shard import Shard
from jaxgemm._spec.axes import oriented

# Only the first takes Explicit mesh axes.
Quantizing = Quantize | QuantizeAndSum | QuantizedGateGradient


def quantize(op: Quantizing) -> Outputs:
    if not isinstance(op, Quantize) or not any(explicit_spec(op.x)):
        return quantizing(op)
    mesh, shardings = jax.typeof(op.x).sharding.mesh, []
    for form, blocks in zip(op.forms, op.outputs, strict=True):
        spec = in_form(explicit_spec(op.x), form)
        shardings += [
            NamedSharding(mesh, where_even(spec, x.shape, mesh)) for x in jax.tree.leaves(blocks)
        ]
    return quantizing(op, out_sharding=tuple(shardings))


def dequantize(op: Dequantize) -> jax.Array:
    values = op.blocks.values
    spec = PartitionSpec(*oriented(explicit_spec(values), op.transposed))
    sharding = NamedSharding(jax.typeof(values).sharding.mesh, spec) if any(spec) else None
    return _dequantizing(op, out_sharding=sharding)


def _labelled(op: Quantizing | Dequantize) -> Labelled:
    if isinstance(op, Dequantize):
        labels = tuple(range(op.blocks.ndim))
        return labelled((op.blocks, labels), results=[oriented(labels, op.transposed)])
    if isinstance(op, Quantize):
        forms = op.forms
    elif isinstance(op, QuantizeAndSum):
        forms = BOTH + AS_STORED
    else:
        count = len(op.gradients)
        forms = BOTH * count + TRANSPOSED + AS_STORED * count * op.sums_columns
    leaves = [op.x] if isinstance(op, Quantize) else jax.tree.leaves(op)
    labels = tuple(range(leaves[0].ndim))
    return labelled(*((x, labels) for x in leaves), results=[in_form(labels, x) for x in forms])


def _on_shard(run: Run, shard: Shard, op: Quantizing) -> Outputs:
    if isinstance(op, Quantize):
        rows, cols = (shard.splits.get(op.x.ndim - axis, ()) for axis in (2, 1))
        if op.format.has_tensor_scale and rows + cols:
            # No device flushes the bits to zero, as it might the numbers.
            op = op.replace(amax=from_bits(lax.pmax(to_bits(finite_amax(op.x)), rows + cols)))
        if op.format.block_cols is None:
            op = op.replace(row_split=rows if op.forms[0] else cols)
        return run(op)
    rows = shard.splits.get(jax.tree.leaves(op)[0].ndim - 2, ())
    return tuple(x if isinstance(x, Blocks) else lax.psum(x, rows) for x in run(op))


def _batch(to_front: ToFront, op: Quantizing | Dequantize, dims: object, _: object) -> object:
    op = to_front(op, dims)
    return dequantize(op) if isinstance(op, Dequantize) else quantize(op)


def _refuse(op: Quantizing, *_: object) -> tuple[object, object]:
    is_alone = isinstance(op, Quantize) and len(op.forms) == 1
    raise not_differentiable("through `quantize`" if is_alone else "twice through a recipe")


def _without_unused_form(used: list[bool], *more: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Under remat each pass has the code of both, but may read only one of the two forms."""
    equation = more[-1]  # From jax 0.12.2 on, the live inputs come before it.
    op, half = op_of((x.aval for x in equation.invars), **equation.params), len(used) // 2
    forms = [form for form in BOTH if any(used[form * half :][:half])]
    if isinstance(op, Quantize) and op.forms == BOTH and len(forms) == 1:
        kept = slice(forms[0] * half, (forms[0] + 1) * half)
        shardings = equation.params["out_sharding"]
        tree = jax.tree.structure([op.replace(forms=tuple(forms))])
        params = {"structure": Structure(tree), "out_sharding": shardings and shardings[kept]}
        equation = equation.replace(outvars=equation.outvars[kept], params=params)
    return [any(used)] * len(equation.invars), equation if any(used) else None


quantizing = Operation[Quantizing]("quantize", _batch, _refuse, None, _labelled, _on_shard)
partial_eval.dce_rules[quantizing.primitive] = _without_unused_form
_dequantizing = Operation[Dequantize](
    "dequantize", _batch, "with respect to a ScaledArray", None, _labelled
)
