"""A jaxpr as a graph of operations, with its inner `jit`s inlined so that patterns cross them."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxgemm._layers.recording import CALLS, LayerCall
from jaxgemm._spec.jax_probes import compute_type, constants_of, equation_params
from jaxgemm._transform.view import View

Path = tuple[Any, ...]  # Of names and indices.
# What a Value holds during evaluation: an array, a quantized weight, or a layer of a cache.
Operand = Any

# The operations with bodies that can be built again around rewritten ones. Others run as they are.
_KINDS = {
    **{name: name for name in ("cond", "jit", "scan", "shard_map", "while")},
    "closed_call": "call",
    "custom_jvp_call": "custom_jvp",
    "custom_vjp_call": "custom_vjp",
    "remat2": "checkpoint",
}
LINEAR_SOLVE = "custom_linear_solve"  # JAX's iterative solvers run inside this one.


@dataclasses.dataclass(frozen=True, eq=False)
class Parameter:
    """One of the arrays in the arguments that `weights=` names."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    is_quantized: bool = False
    is_adapter: bool = False

    def __str__(self) -> str:
        return path_name(self.path)


def path_name(path: Path) -> str:
    return "/".join(map(str, path)) or "the weight"


class Weight(NamedTuple):
    """Says that a value is a parameter, cast, scaled, sliced or rearranged."""

    parameter: Parameter
    view: View | None  # None once a reshape has mixed the parameter's axes.


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any  # A ShapedArray, but for references and tokens.
    constant: Operand = None
    producer: "Op | None" = None
    uses: int = 0
    weight: Weight | None = None

    @property
    def is_quantized(self) -> bool:
        return self.weight is not None and self.weight.parameter.is_quantized


class Evaluator(Protocol):
    """What a rewritten operation may ask for."""

    def run(self, graph: "Graph", inputs: Sequence[Operand]) -> list[Operand]: ...

    def dense(self, operand: Operand, reason: str) -> jax.Array: ...


class Rewrite(Protocol):
    def __call__(self, evaluator: Evaluator, op: "Op", operands: list[Operand], /) -> list[Operand]:
        """Runs in place of `op`'s equation."""


@dataclasses.dataclass(eq=False)
class Op:
    equation: JaxprEqn
    name: str
    inputs: list[Value]
    outputs: list[Value]
    names: source_info_util.NameStack
    callers: tuple[JaxprEqn, ...] = ()  # Its own equation, and then those whose bodies it is in.
    # The inputs of each body line up with the last of `inputs`, except in a `while`.
    bodies: list["Graph"] = dataclasses.field(default_factory=list)
    rewrite: Rewrite | None = None
    candidate: Rewrite | None = None  # A product that converts only together with its loss.

    @property
    def params(self) -> dict[str, Any]:
        return equation_params(self.equation)

    @property
    def layer_call(self) -> LayerCall | None:
        return CALLS.get(self.params["jaxpr"]) if self.name == "jit" else None

    @property
    def kind(self) -> str | None:
        """How its bodies are entered, or None if they are not."""
        if self.name == "call_hi_primitive":
            return "checkpoint" if "policy" in self.params else None
        # Such a rule saves other residuals for each set of gradients, which no wrapper can follow.
        asks_what_moves = self.name == "custom_vjp_call" and self.params["symbolic_zeros"]
        is_pinned = compute_type(self.equation) or _has_layouts(self.equation)
        return None if asks_what_moves or is_pinned or self.layer_call else _KINDS.get(self.name)

    @property
    def has_rewrites(self) -> bool:
        return any(op.rewrite or op.candidate for body in self.bodies for op in body.all_ops())

    @contextlib.contextmanager
    def context(self, outer_names: source_info_util.NameStack | None = None) -> Iterator[None]:
        """What the operation was traced under: its names, its mesh and its place in the source."""
        outer = source_info_util.current_name_stack() if outer_names is None else outer_names
        traceback, settings = self.equation.source_info.traceback, self.equation.ctx.manager
        with source_info_util.user_context(traceback, name_stack=outer + self.names), settings:
            yield

    def bind(self, *arrays: Operand, **changes: object) -> list[jax.Array]:
        """Runs the equation, with all its parameters but those in `changes`."""
        primitive = self.equation.primitive
        out = primitive.bind(*arrays, **primitive.get_bind_params(self.equation.params | changes))
        return list(out) if primitive.multiple_results else [out]

    def loop_layout(self) -> tuple[int, int]:
        """Where a loop's carried values start and end among its body's inputs."""
        body = self.bodies[0]
        if self.name == "while":
            return self.params["body_nconsts"], len(body.inputs)

        def unstacked(outer: list[Value], inner: list[Value]) -> int:
            return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

        end = unstacked(self.inputs, body.inputs)
        return end - unstacked(self.outputs, body.outputs), end

    def operands_of(self, body: "Graph") -> list[Value]:
        """Those of `inputs` that one of the bodies starts from."""
        if self.name == "while" and body is self.bodies[1]:
            return self.inputs[: self.params["cond_nconsts"]] + self.inputs[-len(self.outputs) :]
        return self.inputs[len(self.inputs) - len(body.inputs) :]


class Graph:
    def __init__(self, jaxpr: ClosedJaxpr | Jaxpr, callers: tuple[JaxprEqn, ...] = ()) -> None:
        self.ops: list[Op] = []
        self.inputs = [Value(x.aval) for x in _opened(jaxpr).invars]
        self.outputs = self._add(jaxpr, self.inputs, source_info_util.NameStack(), callers)
        self.prune()

    def prune(self) -> None:
        """Drops the operations that nothing needs, and counts each value's uses."""
        for value in (*self.inputs, *(x for op in self.ops for x in op.outputs)):
            value.uses = 0
        for value in self.outputs:
            value.uses += 1
        kept = []
        for op in reversed(self.ops):
            if op.equation.effects or any(value.uses for value in op.outputs):
                kept.append(op)
                for value in op.inputs:
                    value.uses += 1
        self.ops = kept[::-1]

    def all_ops(self, enters: Callable[[Op], object] = bool) -> Iterator[Op]:
        """Its own, and those in the bodies of the operations that it `enters`."""
        for op in self.ops:
            yield op
            for body in op.bodies if enters(op) else ():
                yield from body.all_ops(enters)

    def add_in_place_of(self, op: Op, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Appends what `function` does, at `op`'s place in the source. Pytrees hold Values here."""
        with op.context():
            types = jax.tree.map(lambda x: x.aval, operands)
            jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*types)
        values = self._add(jaxpr, jax.tree.leaves(operands), op.names, op.callers)
        return jax.tree.unflatten(jax.tree.structure(results), values)

    def _add(
        self,
        closed: ClosedJaxpr | Jaxpr,
        inputs: Sequence[Value],
        names: source_info_util.NameStack,
        callers: tuple[JaxprEqn, ...],
    ) -> list[Value]:
        jaxpr = _opened(closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        constants = zip(jaxpr.constvars, constants_of(closed), strict=False)
        values |= {x: Value(x.aval, constant) for x, constant in constants}
        values |= {x: Value(x.aval) for x in jaxpr.constvars if x not in values}

        def value(x: Any) -> Value:
            return Value(x.aval, x.val) if isinstance(x, Literal) else values[x]

        for equation in jaxpr.eqns:
            operands, own = list(map(value, equation.invars)), equation.source_info.name_stack
            op = Op(
                equation, equation.primitive.name, operands, [], names + own, (equation, *callers)
            )
            if _is_plain_jit(op):
                results = self._add(op.params["jaxpr"], operands, op.names, op.callers)
            else:
                op.outputs = [Value(x.aval, producer=op) for x in equation.outvars]
                bodies = [] if op.layer_call else _bodies(op.params)
                op.bodies = [Graph(body, op.callers) for body in bodies]
                self.ops.append(op)
                results = _with_operands_passed_on(op)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(value, jaxpr.outvars))


def is_private(ops: set[Op], end: Op) -> bool:
    """Whether only those operations and `end` read their results."""
    reads = collections.Counter(value for op in (*ops, end) for value in op.inputs)
    return all(value.uses == reads[value] for op in ops for value in op.outputs)


def is_placed(sharding: object) -> bool:
    return isinstance(sharding, jax.sharding.Sharding)


def _opened(jaxpr: ClosedJaxpr | Jaxpr) -> Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def _bodies(params: dict[str, Any]) -> list[ClosedJaxpr | Jaxpr]:
    named = [params[x] for x in ("jaxpr", "call_jaxpr", "body_jaxpr", "cond_jaxpr") if x in params]
    return list(params.get("branches") or named or jaxprs_in_params(params))


def _has_layouts(equation: JaxprEqn) -> bool:
    layouts = (*equation.params.get("in_layouts", ()), *equation.params.get("out_layouts", ()))
    return any(layout is not None for layout in layouts)


def _with_operands_passed_on(op: Op) -> list[Value]:
    """Its results, with an operand in place of each one that is only that operand.

    Flax's transformations return all of a model's state, which would look like an update.
    """
    if op.kind not in ("call", "checkpoint", "cond", "scan", "shard_map", "while"):
        return op.outputs
    bodies = op.bodies if op.kind == "cond" else op.bodies[:1]
    places = [{value: i for i, value in enumerate(body.inputs)} for body in bodies]
    operands = op.operands_of(bodies[0])
    start, end = op.loop_layout() if op.kind in ("scan", "while") else (0, 0)

    def passed_on(position: int, result: Value) -> Value:
        found = {x.get(body.outputs[position]) for x, body in zip(places, bodies, strict=True)}
        if len(found) > 1 or (place := found.pop()) is None:
            return result
        is_same = place == start + position if position < end - start else place >= end
        if op.kind == "shard_map":
            is_same = op.params["in_specs"][place] == op.params["out_specs"][position]
        return operands[place] if is_same and operands[place].aval == result.aval else result

    return [passed_on(position, result) for position, result in enumerate(op.outputs)]


def _is_plain_jit(op: Op) -> bool:
    if op.kind != "jit" or op.equation.ctx.xla_metadata:
        return False
    return not any(map(is_placed, (*op.params["in_shardings"], *op.params["out_shardings"])))
