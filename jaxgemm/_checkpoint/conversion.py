"""Runs the user's mapping from a checkpoint's tensors to a model's parameters.

It is traced first, which shows what each parameter is made from. Then one is made at a time.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgemm._checkpoint.entry import Entry
from jaxgemm._checkpoint.file import Deferred
from jaxgemm._checkpoint.safetensors import Leaf
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.formats import BF16
from jaxgemm._transform.arguments import is_quantized
from jaxgemm._transform.graph import Graph, Op, Operand, Parameter, Value
from jaxgemm._transform.joining import as_parameter, joined
from jaxgemm._transform.moves import MOVES
from jaxgemm._transform.packing import Packed, Packing
from jaxgemm._transform.quantized import Quantized, stands_for_dense
from jaxgemm._transform.view import Unsupported

Convert = Callable[[dict[str, Any]], object]


@dataclasses.dataclass(frozen=True)
class Converted:
    """One of the parameters, before it is made. Its type is that of the dense array."""

    value: Value
    conversion: "Conversion"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.aval.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.value.aval.dtype

    @property
    def size(self) -> int:
        """The bytes of the tensors that it is made from."""
        sources, ops = self.conversion.sources, self.conversion.ops_of(self.value)
        values = {self.value, *(x for op in ops for x in op.inputs)}
        return sum(sources[x].size for x in values if x in sources)

    def make(self, packing: Packing | None) -> Leaf:
        x = self.conversion.evaluate(self.value)
        try:
            return as_parameter(x, packing) if isinstance(x, Quantized) else jnp.asarray(x)
        except Unsupported as reason:
            raise _refusal([x], f"be given the shape {self.shape}", reason) from None


class Conversion:
    def __init__(
        self, convert: Convert, entries: Mapping[str, Entry], read: Callable[[Entry], Leaf]
    ) -> None:
        types = {key: _dense_type(entry) for key, entry in entries.items()}
        # A tracer would narrow 64-bit numbers, so those tensors come as they are, on the host.
        wide = {
            key: entry.value.read()
            for key, entry in entries.items()
            if isinstance(entry.value, Deferred)
            and jax.dtypes.canonicalize_dtype(entry.value.dtype) != entry.value.dtype
        }
        keys, results = [key for key in entries if key not in wide], list[Any]()

        def traced(*arrays: jax.Array) -> list[jax.Array]:
            tensors = dict(zip(keys, arrays, strict=True)) | wide
            results.extend(jax.tree.flatten(convert(tensors), is_quantized))
            return [x for x in results[0] if isinstance(x, jax.core.Tracer)]

        try:
            graph = Graph(jax.make_jaxpr(traced)(*map(types.get, keys)))
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(
                "`convert` is traced, so that only the tensors that it uses are read. Use "
                "jax.numpy in it, not NumPy, and branch on names and shapes, not on values."
            ) from error
        self.sources = dict(zip(graph.inputs, map(entries.__getitem__, keys), strict=True))
        self._read, self._places = read, {op: i for i, op in enumerate(graph.ops)}
        (leaves, structure), made = results, (Converted(x, self) for x in graph.outputs)
        # It has a Converted for each array that `convert` computes, and its other leaves.
        self.tree = structure.unflatten(
            next(made) if isinstance(x, jax.core.Tracer) else x for x in leaves
        )

    def ops_of(self, value: Value) -> list[Op]:
        ops, waiting = set[Op](), [value]
        while waiting:
            if (op := waiting.pop().producer) and op not in ops:
                ops.add(op)
                waiting += op.inputs
        return sorted(ops, key=self._places.__getitem__)

    def evaluate(self, result: Value) -> Operand:
        """Each tensor is read when it is first needed, and dropped after its last use."""
        ops, held = self.ops_of(result), dict[Value, Operand]()
        uses = collections.Counter([result, *(x for op in ops for x in op.inputs)])

        def take(value: Value) -> Operand:
            if value in self.sources and value not in held:
                held[value] = _operand(self.sources[value], value, self._read)
            uses[value] -= 1
            return (held.get if uses[value] else held.pop)(value, value.constant)

        for op in ops:
            with op.context():
                results = zip(op.outputs, _results(op, list(map(take, op.inputs))), strict=True)
                held |= {value: x for value, x in results if uses[value]}
        return take(result)


def _dense_type(entry: Entry) -> jax.ShapeDtypeStruct:
    x = entry.value
    if isinstance(x, ScaledArray):
        return jax.ShapeDtypeStruct((Packed(x, entry.packing) if entry.packing else x).shape, BF16)
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _operand(entry: Entry, value: Value, read: Callable[[Entry], Leaf]) -> Operand:
    x = read(entry)
    parameter = Parameter((entry.key,), value.aval.shape, value.aval.dtype, is_quantized=True)
    return Quantized.of(x, parameter) if isinstance(x, ScaledArray | Packed) else x


def _results(op: Op, operands: list[Operand]) -> list[Operand]:
    if not (weights := list(filter(stands_for_dense, operands))):
        return op.bind(*operands)
    try:
        return _quantized_results(op, *operands)
    except Unsupported as reason:
        raise _refusal(weights, f"go through `{op.name}`", reason) from None


def _quantized_results(op: Op, *operands: Operand) -> list[Operand]:
    first, dtype = operands[0], op.outputs[0].aval.dtype
    if op.name in MOVES:
        return MOVES[op.name](op, *operands)
    is_cast = op.name == "convert_element_type" and dtype.itemsize > 1
    if op.name == "copy" or (is_cast and jnp.issubdtype(dtype, jnp.floating)):
        return [first.replace(dtype=dtype)]
    if op.name not in ("concatenate", "stack"):
        raise Unsupported("that would decode it")
    if not all(map(stands_for_dense, operands)):
        raise Unsupported("some of the other arrays are dense")
    if op.name == "concatenate":
        return [joined(operands, op.params["dimension"])]
    shape, axis = first.view.shape, op.params["axis"]
    return [joined([x.reshaped((*shape[:axis], 1, *shape[axis:])) for x in operands], axis)]


def _refusal(weights: list[Quantized], action: str, reason: Unsupported) -> ValueError:
    names = list(dict.fromkeys(repr(str(x.parameter)) for x in weights))
    listed = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
    return ValueError(
        f"In `convert`, the quantized {listed} cannot {action}: {reason}. There a quantized weight "
        "may be transposed, reshaped, cast, sliced, stacked and concatenated. For anything else, "
        "load it without `convert`, and `jaxgemm.dequantize` it."
    )
