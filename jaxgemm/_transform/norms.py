"""Recognises RMSNorm and LayerNorm in any spelling, by expanding them as polynomials.

The unknowns are a row `x`, the means of its powers, one square root, its reciprocal, and vectors.
"""

import collections
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jaxgemm._primitives.series import norm
from jaxgemm._program.norm import Norm
from jaxgemm._spec.formats import BF16, F32
from jaxgemm._transform.constants import uniform
from jaxgemm._transform.graph import Evaluator, Op, Operand, Value
from jaxgemm._transform.view import Unsupported

# A monomial is a set of unknowns with their powers.
Polynomial = dict[frozenset[tuple[Hashable, int]], float]
_X, _MEAN, _MEAN_SQUARE, _ROOT, _FACTOR = _OF_X = "x", "mean", "mean square", "root", "factor"
_ONE: Polynomial = {frozenset(): 1.0}
_KEEPS = ("convert_element_type", "stop_gradient", "name", "copy", "copy_p")
_DEEPEST, _MOST_TERMS = 32, 16


class FoundNorm(NamedTuple):
    x: Value
    gain: Value | None
    bias: Value | None
    epsilon: float
    centers: bool

    @property
    def inputs(self) -> list[Value]:
        return list(filter(None, self[:3]))

    def __call__(self, evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
        arrays = [jnp.asarray(evaluator.dense(x, "a norm reads it")) for x in operands]
        x, dtype = arrays[0], F32 if any(term.dtype == F32 for term in arrays[1:]) else BF16
        terms = iter(term.astype(dtype).ravel() for term in arrays[1:])
        gain, bias = (next(terms) if term else None for term in (self.gain, self.bias))
        return [norm(Norm(x, gain, bias, self.epsilon, self.centers))]


def find_norm(result: Value) -> FoundNorm | None:
    """A LayerNorm is also the RMSNorm of a later value, so the earliest source counts."""
    if result.aval.dtype != BF16 or not result.aval.shape:
        return None
    for x in reversed(list(_sources(result))):
        try:
            return _Expansion(x).as_norm(result)
        except Unsupported:
            continue
    return None


def _sources(result: Value) -> Iterator[Value]:
    """The values of its shape from which a few elementwise operations lead to it, nearest first."""
    waiting, seen = collections.deque([result]), {result}
    while waiting and len(seen) < _DEEPEST:
        op = waiting.popleft().producer
        is_elementwise = op and not op.rewrite and op.name in (*_KEEPS, "add", "sub", "mul", "div")
        for x in op.inputs if op and is_elementwise else ():
            if x not in seen and x.aval.shape == result.aval.shape and x.aval.dtype in (BF16, F32):
                seen.add(x)
                waiting.append(x)
                yield x


def _unknown(name: Hashable) -> Polynomial:
    return {frozenset({(name, 1)}): 1.0}


def _sum(a: Polynomial, b: Polynomial, factor: float = 1) -> Polynomial:
    """`a + factor * b`. Dividing by a row's length leaves roundings where terms should cancel."""
    total = dict(a)
    for term, coefficient in b.items():
        own = total.pop(term, 0)
        if not math.isclose(own, -factor * coefficient, rel_tol=1e-6):
            total[term] = own + factor * coefficient
    return total


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    if len(a) * len(b) > _MOST_TERMS:
        raise Unsupported("it is too long for a norm")
    total: Polynomial = {}
    for left, x in a.items():
        for right, y in b.items():
            powers = collections.Counter(dict(left)) + collections.Counter(dict(right))
            total = _sum(total, {frozenset(powers.items()): x * y})
    return total


def _unknowns(polynomial: Polynomial) -> set[Hashable]:
    return {name for term in polynomial for name, _ in term}


def _variance(centers: bool) -> Polynomial:
    return _sum(_unknown(_MEAN_SQUARE), _product(_unknown(_MEAN), _unknown(_MEAN)), -centers)


class _Expansion:
    """Each value has the shape of `x`, or that with axes of size 1, or that without its last."""

    def __init__(self, x: Value) -> None:
        self.x, self.cols = x, x.aval.shape[-1]
        self.radicand: Polynomial | None = None
        self.known: dict[Value, Polynomial] = {x: _unknown(_X)}

    def as_norm(self, result: Value) -> FoundNorm:
        found = self._of(result, _DEEPEST)
        radicand = self.radicand or {}
        centers, epsilon = _MEAN in _unknowns(radicand), radicand.get(frozenset(), 0.0)
        vectors = [x for x in _unknowns(found) if isinstance(x, Value)]
        bias = next((x for x in vectors if _unknown(x).keys() <= found.keys()), None)
        gain = next((x for x in vectors if x is not bias), None)
        wanted = _product(_sum(_unknown(_X), _unknown(_MEAN), -centers), _unknown(_FACTOR))
        wanted = _product(wanted, _unknown(gain)) if gain else wanted
        wanted = _sum(wanted, _unknown(bias)) if bias else wanted
        if _sum(found, wanted, -1) or _sum(_sum(_variance(centers), _ONE, epsilon), radicand, -1):
            raise Unsupported("it is no norm")
        gain, bias = (term and _as_stored(term) for term in (gain, bias))
        return FoundNorm(self.x, gain, bias, epsilon, centers)

    def _of(self, value: Value, depth: int) -> Polynomial:
        if value not in self.known:
            shape, dtype = value.aval.shape, value.aval.dtype
            is_row = len(shape) == self.x.aval.ndim and value.aval.size == shape[-1] == self.cols
            if (number := uniform(value)) is not None and math.isfinite(number):
                self.known[value] = _sum({}, _ONE, float(number))
                return self.known[value]
            if dtype not in (BF16, F32):
                raise Unsupported("it has another range")
            try:
                found = self._made_by(value.producer, depth - 1)
            except Unsupported:
                if not is_row:
                    raise
                found = {}
            is_vector = is_row and _unknowns(found).isdisjoint(_OF_X)
            self.known[value] = _unknown(value) if is_vector else found
        return self.known[value]

    def _made_by(self, op: Op | None, depth: int) -> Polynomial:
        if op is None or op.rewrite or not op.inputs or not depth:
            raise Unsupported("it does not come from the row")

        def of(position: int) -> Polynomial:
            return self._of(op.inputs[position], depth)

        shape, rows = op.inputs[0].aval.shape, self.x.aval.shape[:-1]
        match op.name:
            case "add" | "sub":
                return _sum(of(0), of(1), 1 if op.name == "add" else -1)
            case "neg":
                return _sum({}, of(0), -1)
            case "mul":
                return _product(of(0), of(1))
            case "square" | "integer_pow" if op.params.get("y", 2) == 2:
                return _product(of(0), of(0))
            case "pow" if uniform(op.inputs[1]) == 2:
                return _product(of(0), of(0))
            case "pow" if (power := uniform(op.inputs[1])) in (0.5, -0.5):
                return self._of_radicand(_ROOT if power == 0.5 else _FACTOR, of(0))
            case "sqrt" | "rsqrt":
                return self._of_radicand(_ROOT if op.name == "sqrt" else _FACTOR, of(0))
            case "integer_pow" if op.params["y"] == -1 and of(0) == _unknown(_ROOT):
                return _unknown(_FACTOR)
            case "div" if divisor := uniform(op.inputs[1]):
                return _sum({}, of(0), 1 / float(divisor))
            case "div" if of(1) == _unknown(_ROOT):
                return _product(of(0), _unknown(_FACTOR))
            case "reduce_sum" if shape == self.x.aval.shape and op.params["axes"] == (len(rows),):
                return self._row_sum(of(0))
            case "max":  # A variance that is a difference may come out just below zero.
                if not min(of(0), of(1), key=len) and not _sum(of(0) or of(1), _variance(True), -1):
                    return of(0) or of(1)
            case "select_n" if (case := uniform(op.inputs[0])) is not None:
                return of(1 + int(case))
            case "reshape" if shape == rows and op.outputs[0].aval.shape == (*rows, 1):
                if not op.params["dimensions"]:
                    return of(0)
            case "broadcast_in_dim" if self._repeats_a_vector(op):
                return _unknown(op.inputs[0])
            case "broadcast_in_dim" if shape in (rows, (*rows, 1)):
                is_like_x = op.outputs[0].aval.shape in ((*rows, 1), self.x.aval.shape)
                if is_like_x and op.params["broadcast_dimensions"] == tuple(range(len(shape))):
                    return of(0)
            case name if name in _KEEPS:
                return of(0)
        raise Unsupported("no norm has this operation")

    def _repeats_a_vector(self, broadcast: Op) -> bool:
        vector, x = broadcast.inputs[0].aval, self.x.aval
        is_last = broadcast.params["broadcast_dimensions"][-1:] == (x.ndim - 1,)
        is_vector = is_last and vector.size == vector.shape[-1] == self.cols
        return is_vector and broadcast.outputs[0].aval.shape == x.shape

    def _of_radicand(self, name: str, radicand: Polynomial) -> Polynomial:
        if self.radicand not in (None, radicand) or _MEAN_SQUARE not in _unknowns(radicand):
            raise Unsupported("a norm has one square root")
        self.radicand = radicand
        return _unknown(name)

    def _row_sum(self, polynomial: Polynomial) -> Polynomial:
        total: Polynomial = {}
        for term, coefficient in polynomial.items():
            powers = dict(term)
            power = powers.pop(_X, 0)
            if power > 2 or not powers.keys() <= {_MEAN}:
                raise Unsupported("it sums more than a row and its square")
            mean = (_ONE, _unknown(_MEAN), _unknown(_MEAN_SQUARE))[power]
            total = _sum(total, _product({frozenset(powers.items()): coefficient}, mean), self.cols)
        return total


def _as_stored(vector: Value) -> Value:
    """From before any cast or change of shape, which XLA would have to run."""
    op = vector.producer
    if (
        not op
        or op.rewrite
        or op.name not in ("convert_element_type", "broadcast_in_dim", "reshape")
    ):
        return vector
    source = op.inputs[0].aval
    is_same = source.size == vector.aval.size and source.dtype in (BF16, F32)
    return _as_stored(op.inputs[0]) if is_same and not op.params.get("dimensions") else vector
