"""Recognises an activation in any spelling, by evaluating the arithmetic that a trace shows.

All that arithmetic is smooth, so functions that agree have the same derivative too. ReLU is not,
and so only `jax.nn.relu`, with its own rule, counts as one.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._transform.graph import Graph, Op, Value

_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("add", "exp", "sqrt", "square", "tanh")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"pow": np.power, "logistic": lambda x: 1 / (1 + np.exp(-x))},
    **{"erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc)},
    "custom_jvp_call": lambda x: np.maximum(x, 0),
}
_MOST_OPERATIONS = 32
_MAGNITUDES = np.concatenate([np.linspace(0.25, 8, 32), np.geomspace(1e-6, 1e12, 19)])
_SAMPLES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_ARGUMENTS = _SAMPLES[:, None], np.array([-300, -1.5, 0.01, 2, 1e6])  # These are g and u.


class Formula(NamedTuple):
    """The elementwise arithmetic that gives a value."""

    result: Value
    arguments: list[Value]
    ops: set[Op]

    @classmethod
    def of(
        cls,
        result: Value,
        passes: Callable[[Op], bool],
        stops: Callable[[Op], object] = lambda _: False,
    ) -> "Formula":
        """It reaches back through casts, and the identities that it `passes`, until it `stops`."""
        arguments: dict[Value, None] = {}
        ops, waiting = set[Op](), [result]
        while waiting:
            op = (value := waiting.pop()).producer
            is_part = op and (_is_arithmetic(op) or passes(op)) and not stops(op)
            if op and is_part and len(ops) < _MOST_OPERATIONS:
                waiting += () if op in ops else op.inputs
                ops.add(op)
            elif op not in ops and not _is_number(value):
                arguments[value] = None
        return cls(result, list(arguments), ops)

    @property
    def constants(self) -> set[Op]:
        """Those of its operations that depend on no argument."""

        @functools.cache
        def varies(x: Value) -> bool:
            return x in self.arguments or bool(x.producer and any(map(varies, x.producer.inputs)))

        return {op for op in self.ops if not varies(op.outputs[0])}

    @property
    def dtypes(self) -> set[np.dtype]:
        values = [*self.arguments, *(op.outputs[0] for op in self.ops - self.constants)]
        return {x.aval.dtype for x in values}

    def __call__(self, given: Mapping[Value, np.ndarray]) -> np.ndarray:
        @functools.cache
        def evaluated(value: Value) -> np.ndarray:
            if value in given or (op := value.producer) is None:
                return np.asarray(given.get(value, value.constant), np.float64)
            x, *others = map(evaluated, op.inputs)
            if op.name == "integer_pow":
                return x ** op.params["y"]
            x = _ARITHMETIC[op.name](x, *others) if op.name in _ARITHMETIC else x
            return (
                x if np.size(x) > 1 else np.asarray(x).astype(value.aval.dtype).astype(np.float64)
            )

        with np.errstate(all="ignore"):
            return evaluated(self.result)

    def name_in(self, functions: Mapping[str, Callable], arguments: list[Value]) -> str | None:
        """The function that it is, of its arguments in that order."""
        if any(x.aval.shape != self.result.aval.shape for x in arguments):
            return None
        samples = _ARGUMENTS[: len(arguments)]
        own = self(dict(zip(arguments, samples, strict=True)))
        scale = np.abs(samples[0]) * (1 + np.abs(samples[1]) if samples[1:] else 1)
        for dtype in self.dtypes:
            # Two spellings may round a constant differently, which moves the result far less than
            # its own rounding does.
            bound = max(jnp.finfo(dtype).eps / 128, 2 * jnp.finfo(accumulator_dtype(dtype)).eps)
            for name, function in functions.items():
                if np.all(np.abs(own - _sampled(function, len(samples), dtype)) <= bound * scale):
                    return name if all(map(_has_relus_rule, self.ops)) else None
        return None


@functools.cache
def _sampled(function: Callable, count: int, dtype: np.dtype) -> np.ndarray:
    graph = Graph(jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((2,), dtype)] * count))
    formula = Formula(graph.outputs[0], graph.inputs, set(graph.ops))
    return formula(dict(zip(graph.inputs, _ARGUMENTS, strict=False)))


def _is_number(value: Value) -> bool:
    is_known = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
    return is_known and value.aval.size == 1


def _is_arithmetic(op: Op) -> bool:
    if op.rewrite or op.equation.effects or len(op.outputs) != 1:
        return False
    if op.name == "custom_jvp_call":
        return [x.name for x in op.bodies[0].ops if x.name != "pvary"] == ["max"] and not op.inputs[
            1:
        ]
    if op.name in ("convert_element_type", "copy", "pvary"):
        is_float = all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in op.inputs + op.outputs)
        return is_float or _is_number(op.inputs[0])
    if op.name == "broadcast_in_dim":
        return _is_number(op.inputs[0])
    is_float = jnp.issubdtype(op.outputs[0].aval.dtype, jnp.floating)
    return is_float and op.name in (*_ARITHMETIC, "integer_pow")


def _has_relus_rule(op: Op) -> bool:
    """A user's `custom_jvp(jax.nn.relu)` has the same body, so the derivatives are compared too."""
    if op.name != "custom_jvp_call":
        return True
    x = op.inputs[0].aval
    with op.context():
        try:
            own = _derivative(lambda x: op.bind(x)[0], x)
        except Exception:  # The user's rule may refuse, which must wait for a real derivative.
            return False
    return own == _derivative_of_relu(x.dtype)


@functools.cache
def _derivative_of_relu(dtype: np.dtype) -> object:
    return _derivative(jax.nn.relu, jax.ShapeDtypeStruct((2,), dtype))


def _derivative(function: Callable[[jax.Array], jax.Array], x: object) -> object:
    jaxpr = jax.make_jaxpr(lambda x, dx: jax.jvp(function, (x,), (dx,)))(x, x)
    return bool(jaxpr.effects), _formulas(Graph(jaxpr))


def _formulas(graph: Graph) -> list[object]:
    """Its results as elementwise formulas, without the transposes and broadcasts of `vmap`."""

    def formula(value: Value, order: tuple[int, ...]) -> object:
        if (op := value.producer) is None:
            if value.constant is not None:
                return np.asarray(value.constant).tolist()
            return graph.inputs.index(value), list(order) == sorted(order)
        if op.name == "transpose":
            return formula(op.inputs[0], tuple(op.params["permutation"][axis] for axis in order))
        operands = [formula(x, order) for x in op.inputs]
        if op.name in ("broadcast_in_dim", "pvary") and isinstance(operands[0], float):
            return operands[0]
        return op.name, [*map(_formulas, op.bodies)] or op.params, operands

    return [formula(value, tuple(range(value.aval.ndim))) for value in graph.outputs]
