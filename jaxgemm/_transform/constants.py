"""Works out the indices and numbers in a graph that depend on none of its inputs."""

from collections.abc import Callable

import jax
import numpy as np

from jaxgemm._transform.graph import Op, Value


def _spread(op: Op, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    shape = op.outputs[0].aval.shape
    others = tuple(axis for axis in range(len(shape)) if axis not in axes)
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(axes)), others), shape)


def _iota(op: Op) -> np.ndarray:
    axis, aval = op.params["dimension"], op.outputs[0].aval
    return _spread(op, np.arange(aval.shape[axis]).astype(aval.dtype), (axis,))


_RULES: dict[str, Callable[..., np.ndarray]] = {
    "add": lambda op, a, b: a + b,
    "sub": lambda op, a, b: a - b,
    "mul": lambda op, a, b: a * b,
    "div": lambda op, a, b: (a / b).astype(a.dtype),
    "neg": lambda op, x: -x,
    "broadcast_in_dim": lambda op, x: _spread(op, x, op.params["broadcast_dimensions"]),
    "convert_element_type": lambda op, x: x.astype(op.outputs[0].aval.dtype),
    "gt": lambda op, a, b: a > b,
    "iota": _iota,
    "lt": lambda op, a, b: a < b,
    **dict.fromkeys(("pvary", "sharding_constraint"), lambda op, x: x),
    "reshape": lambda op, x: x.transpose(op.params["dimensions"] or range(x.ndim)).reshape(
        op.outputs[0].aval.shape
    ),
    "select_n": lambda op, which, *cases: np.choose(which.astype(int), cases),
}
_ELEMENTWISE = (
    "convert_element_type",
    "pvary",
    "sharding_constraint",
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "select_n",
)
_DEEPEST, _LARGEST = 8, 2**24


def known(value: Value, depth: int = _DEEPEST) -> np.ndarray | None:
    """Its elements, if a few simple operations give them from constants."""
    if not all(isinstance(size, int) for size in value.aval.shape) or value.aval.size > _LARGEST:
        return None
    if (op := value.producer) is None:
        is_known = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
        return np.asarray(value.constant, value.aval.dtype) if is_known else None
    if not depth or op.name not in _RULES or op.rewrite:
        return None
    operands = [known(x, depth - 1) for x in op.inputs]
    return None if any(x is None for x in operands) else np.asarray(_RULES[op.name](op, *operands))


def counts_along(value: Value, axis: int) -> bool:
    """Whether each of its elements is its own index along `axis`."""
    if (found := known(value)) is None:
        return False
    wanted = np.arange(found.shape[axis]).reshape(-1, *[1] * (found.ndim - axis - 1))
    return bool((found == wanted).all())


def uniform(value: Value) -> np.ndarray | None:
    """The one number that fills it, if that is known."""
    op = value.producer
    if op and op.name in _ELEMENTWISE[:3] and value.aval.size != 1:
        found = uniform(op.inputs[0])
        return None if found is None else found.astype(value.aval.dtype)
    if op and op.name == "broadcast_in_dim":
        return uniform(op.inputs[0])
    found = known(value) if value.aval.size == 1 else None
    return None if found is None else found.reshape(())


def two_valued(value: Value, depth: int = _DEEPEST) -> tuple[Op, np.ndarray] | None:
    """For a function of one `eq`: that operation, and the value where it fails and holds."""
    if (op := value.producer) is None or op.rewrite or not depth:
        return None
    if op.name == "eq":
        return op, np.array([False, True])
    numbers = list(map(uniform, op.inputs)) if op.name in _ELEMENTWISE else []
    varying = [x for x, number in zip(op.inputs, numbers, strict=False) if number is None]
    if len(varying) != 1 or not (found := two_valued(varying[0], depth - 1)):
        return None
    with np.errstate(all="ignore"):
        return found[0], _RULES[op.name](op, *(found[1] if x is None else x for x in numbers))
