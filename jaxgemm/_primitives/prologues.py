"""Lets the pass that quantizes also run the norm or the cast before it, as XLA's own fusions do.

The lowering looks back from the operand. XLA still computes a norm's statistics, and the gradient
flows through the caller's own code, whose dense result is dropped if nothing else reads it.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir

from jaxgemm._arrays.meshes import auto_devices, mesh_of, with_partitions
from jaxgemm._primitives.slices import cut_axes, made_by
from jaxgemm._program.conversions import Affine, Quantize
from jaxgemm._program.op import Op
from jaxgemm._spec.formats import BF16, F32
from jaxgemm._spec.jax_probes import PASSES_SLICES, is_of_program, partitioned_devices

# XLA may need a launch or two for the terms, which costs more than a smaller array saves.
_LEAST_WITH_TERMS = 2**23
_LEAST_EXAMPLE_ROWS = 16  # With fewer, a gain for each example is too large to be worth reading.
_DTYPES = {"bf16": BF16, "f32": F32}
_ORDER = "shift", "factor", "gain", "bias"


class _Term(NamedTuple):
    """A broadcast that one of an Affine's fields comes from."""

    name: str
    value: Any
    kept: tuple[int, ...]  # The corner of this shape holds all that differs in it.
    divides: bool = False

    def compact(self, x: jax.Array, cols: int) -> jax.Array:
        x = lax.slice(x, (0,) * x.ndim, self.kept)
        x = x.reshape(-1, 1).astype(F32) if self.name in _ORDER[:2] else x.reshape(-1, cols)
        return 1 / x if self.divides else x


class _Prologue(NamedTuple):
    """How the operand comes from `source`, which is an MLIR value."""

    source: Any
    dtype: np.dtype
    terms: tuple[_Term, ...] = ()
    views: tuple[Callable[[jax.Array], jax.Array], ...] = ()
    is_moved: bool = False  # Whether more than reshapes lie between, so that no term would fit.

    @property
    def names(self) -> set[str]:
        return {term.name for term in self.terms}

    def operands(self, x: jax.Array, *broadcasts: jax.Array) -> tuple[jax.Array, Affine]:
        for view in self.views:
            x = view(x)
        fields: dict[str, jax.Array] = {}
        for term, broadcast in zip(self.terms, broadcasts, strict=True):
            own, other = term.compact(broadcast, x.shape[-1]), fields.get(term.name)
            fields[term.name] = own if other is None else _product(own, other)
        return x, Affine(self.dtype, **fields)


def joined(op: Op, context: mlir.LoweringRuleContext) -> tuple[Op, mlir.LoweringRuleContext]:
    """The Op with what it can take in, and its context. The Op's leaves are MLIR values."""
    aval: Any = context.avals_in[0]
    mesh = mesh_of([aval])
    # On a mesh the operand may yet be gathered, and then its narrower form is the one to send.
    is_split = mesh.explicit_axes or auto_devices(mesh) > 1 or partitioned_devices(context) > 1
    if not isinstance(op, Quantize) or is_split or _dtype(op.x) is None or not aval.size:
        return op, context
    ways = _prologues(op, _Prologue(op.x, aval.dtype)) if op.replace(x=aval).takes_affine else ()
    if not (paying := [way for way in ways if _pays(way, op.x)]):
        return op, context

    def like(shape: tuple[int, ...], dtype: np.dtype | None) -> Any:
        sharding = with_partitions(aval.sharding, ())
        return aval.update(shape=tuple(shape), dtype=dtype, sharding=sharding, weak_type=False)

    way = paying[-1]
    values = way.source, *(term.value for term in way.terms)
    avals = [like(x.type.shape, _dtype(x)) for x in values]
    types, tree = jax.tree.flatten(jax.eval_shape(way.operands, *avals))
    results = [like(x.shape, x.dtype) for x in types]
    lower = mlir.lower_fun(lambda *xs: jax.tree.leaves(way.operands(*xs)), multiple_results=True)
    x, affine = jax.tree.unflatten(
        tree, lower(context.replace(avals_in=avals, avals_out=results), *values)
    )
    return op.replace(x=x, affine=affine), context.replace(avals_in=results)


def _pays(way: _Prologue, operand: Any) -> bool:
    """Whether fewer bytes move. A source that is not in memory anyway has to be written first."""
    growth = way.source.type.element_type.width - operand.type.element_type.width
    if way.terms and math.prod(operand.type.shape) < _LEAST_WITH_TERMS:
        return False
    if way.is_moved:  # XLA fuses the move with any other source, and so would write it.
        return growth > 0 and _is_stored(way.source)
    if "factor" in way.names:  # A norm's statistics read the source too, so it is in memory.
        return growth <= 0
    return growth < 0 or (_is_stored(way.source) and bool(growth or way.terms))


def _is_stored(value: Any) -> bool:
    """Remat's backward pass gets its arguments through a barrier. The argument of an inner function
    may be a slice, such as a layer's weights under `scan`, which an older XLA would copy."""
    if made_by(value) is None:
        return PASSES_SLICES or is_of_program(value)
    return made_by(value) == "optimization_barrier"


def _prologues(op: Quantize, way: _Prologue) -> Iterator[_Prologue]:
    """Each way to compute the operand, from ever earlier sources."""
    while (earlier := _step_back(op, way)) and (dtype := _dtype(earlier.source)):
        # Only the last rounding is kept, as in XLA's own fusions.
        way = earlier._replace(dtype=BF16) if dtype == BF16 and not earlier.terms else earlier
        yield way


def _step_back(op: Quantize, way: _Prologue) -> _Prologue | None:
    value, kind = way.source, made_by(way.source)
    if kind is None or not value.owner.operands:
        return None
    operands, attributes = list(value.owner.operands), value.owner.attributes
    cols = cast(Any, op.x).type.shape[-1]

    def through(view: Callable[[jax.Array], jax.Array], moves: bool = True) -> _Prologue:
        views = view, *way.views
        return way._replace(source=operands[0], views=views, is_moved=way.is_moved or moves)

    match kind:
        case "convert":
            return way._replace(source=operands[0])
        case "reshape":
            return through(functools.partial(jnp.reshape, shape=value.type.shape), moves=False)
        case "add" | "subtract" | "multiply" | "divide" if not way.is_moved:
            for source, other in (operands, operands[::-1])[: 1 + (kind in ("add", "multiply"))]:
                terms = _terms(kind, other, cols)
                if terms and _can_precede(terms[0].name, way.names):
                    return way._replace(source=source, terms=(*terms, *way.terms))
        case _ if way.terms:
            return None
        case "slice" if PASSES_SLICES and set(attributes["strides"]) == {1}:
            starts, ends = (list(attributes[f"{x}_indices"]) for x in ("start", "limit"))
            return (
                None if cut_axes(value) is None else through(lambda x: lax.slice(x, starts, ends))
            )
        case "transpose" if not way.views:  # Only this one can be stripped afterwards.
            order = tuple(attributes["permutation"])
            return through(lambda x: x.transpose(order)) if op.untransposed(op.x, order) else None
    return None


def _can_precede(name: str, later: set[str]) -> bool:
    """Products commute with each other, but a sum has its own place."""
    return not later if name == "bias" else "shift" not in later


def _terms(kind: str, value: Any, cols: int) -> tuple[_Term, ...]:
    """The terms that apply this operand of an operation, or none if no Affine can."""
    shape, varying = value.type.shape, _varying_axes(value)
    row_axes = next((n for n in range(len(shape)) if math.prod(shape[n:]) == cols), None)
    if row_axes is None or _dtype(value) is None:
        return ()
    example_axes = max((axis + 1 for axis in varying if axis < row_axes), default=0)
    is_shared = not example_axes or math.prod(shape[example_axes:row_axes]) >= _LEAST_EXAMPLE_ROWS
    if kind != "add" and varying and max(varying) < row_axes:
        # The reciprocal of any other divisor might overflow, where the quotient does not.
        if kind == "divide" and made_by(_unbroadcast(value)) != "sqrt":
            return ()
        kept = (*shape[:row_axes], *[1] * len(shape[row_axes:]))
        return (_Term("shift" if kind == "subtract" else "factor", value, kept, kind == "divide"),)
    if kind in ("add", "multiply") and is_shared:
        kept = (*shape[:example_axes], *[1] * (row_axes - example_axes), *shape[row_axes:])
        return (_Term("bias" if kind == "add" else "gain", value, kept),)
    if kind == made_by(value) == "multiply":  # Flax first multiplies the factor by the gain.
        left, right = (_terms(kind, x, cols) for x in value.owner.operands)
        return left + right if left and right else ()
    return ()


def _varying_axes(value: Any) -> set[int]:
    if made_by(value) not in ("broadcast_in_dim", "convert"):
        return {axis for axis, size in enumerate(value.type.shape) if size != 1}
    inner = _varying_axes(value.owner.operands[0])
    if made_by(value) == "convert":
        return inner
    return {value.owner.attributes["broadcast_dimensions"][axis] for axis in inner}


def _unbroadcast(value: Any) -> Any:
    is_copy = made_by(value) in ("broadcast_in_dim", "convert", "reshape")
    return _unbroadcast(value.owner.operands[0]) if is_copy else value


def _product(x: jax.Array, y: jax.Array) -> jax.Array:
    rows = math.lcm(len(x), len(y))
    return x.astype(F32).repeat(rows // len(x), 0) * y.astype(F32).repeat(rows // len(y), 0)


def _dtype(value: Any) -> np.dtype | None:
    """None for any type that the kernel does not read, or a shape that is symbolic."""
    return _DTYPES.get(str(value.type.element_type)) if value.type.has_static_shape else None
