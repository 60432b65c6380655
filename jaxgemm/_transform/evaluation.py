"""Runs a graph that the passes have rewritten. It decides nothing but when to decode a weight."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence

import jax
from jax.extend import source_info_util

from jaxgemm._api.blocked_axis import users_level
from jaxgemm._transform import control, derivatives, loops
from jaxgemm._transform.graph import LINEAR_SOLVE, Graph, Op, Operand, Parameter, Value
from jaxgemm._transform.products import placed_as
from jaxgemm._transform.propagation import propagated
from jaxgemm._transform.quantized import Quantized, stands_for_dense
from jaxgemm._transform.view import Unsupported, is_matrix

_REBUILT: dict[str, Callable[..., list[Operand]]] = {
    "call": control.call,
    "checkpoint": control.checkpoint,
    "cond": control.cond,
    "custom_jvp": derivatives.custom_jvp,
    "custom_vjp": derivatives.custom_vjp,
    "jit": control.placed_jit,
    "scan": loops.scan,
    "shard_map": control.shard_map,
    "while": loops.while_loop,
}


@dataclasses.dataclass
class Evaluation:
    run_rule: Callable[..., object]
    # The weights that the user has been told are decoded. None where there is nothing to tell.
    reported: set[Parameter | None] | None

    def run(self, graph: Graph, inputs: Sequence[Operand]) -> list[Operand]:
        held: dict[Value, Operand] = {}
        names = source_info_util.current_name_stack()

        def hold(values: list[Value], operands: Sequence[Operand]) -> None:
            for value, x in zip(values, operands, strict=True):
                held[value] = x.dense() if isinstance(x, Quantized) and not value.weight else x

        hold(graph.inputs, inputs)
        for op in graph.ops:
            with op.context(names):
                hold(op.outputs, self._results(op, [held.get(x, x.constant) for x in op.inputs]))
        return [held.get(x, x.constant) for x in graph.outputs]

    def dense(self, operand: Operand, reason: str) -> jax.Array:
        if not isinstance(operand, Quantized):
            return operand
        is_news = self.reported is not None and operand.parameter not in self.reported
        if is_news and is_matrix(operand.view.shape):
            self.reported.add(operand.parameter)  # type: ignore[union-attr]
            warnings.warn(
                f"Each call decodes all of {operand.parameter}, which is slow, since {reason}. "
                "Leave it dense, or quantize it along the axis that its product sums.",
                stacklevel=users_level(),
            )
        return operand.dense()

    def _results(self, op: Op, operands: list[Operand]) -> list[Operand]:
        if op.rewrite:
            return op.rewrite(self, op, operands)
        has_quantized = any(map(stands_for_dense, operands))
        if op.kind and (has_quantized or op.has_rewrites):
            return _REBUILT[op.kind](self, op, operands)
        if op.name == LINEAR_SOLVE and op.has_rewrites:
            return control.linear_solve(self, op, operands)
        try:
            return propagated(op, operands) if has_quantized else op.bind(*operands)
        except Unsupported as reason:
            arrays = [
                placed_as(value, self.dense(x, str(reason))) if stands_for_dense(x) else x
                for x, value in zip(operands, op.inputs, strict=True)
            ]
        return op.bind(*arrays)
