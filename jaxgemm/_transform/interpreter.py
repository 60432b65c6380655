"""Runs a program on values of which some are weights, and converts the products that those meet."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxgemm._api.blocked_axis import users_level
from jaxgemm._arrays.epilogue import ACTIVATIONS
from jaxgemm._arrays.meshes import sharding_like
from jaxgemm._primitives.quantized_product import Recipe
from jaxgemm._spec.axes import Axes
from jaxgemm._transform import control, derivatives, fusion, products, travel
from jaxgemm._transform.caches import Cache
from jaxgemm._transform.fusion import forced
from jaxgemm._transform.patterns import JAX_PRODUCTS, mark_routers, name_activations
from jaxgemm._transform.program import Node, Program, Step
from jaxgemm._transform.view import Lost
from jaxgemm._transform.weight import Origin, Weight, is_matrix, is_scaled, is_weight

Where = Callable[[tuple[Any, ...], jax.ShapeDtypeStruct], bool]
_INNER = control.RULES | derivatives.RULES


@dataclasses.dataclass
class Interpreter:
    recipe: Recipe | None
    where: Where | None
    # What became of each product. None for one that was not reached.
    outcomes: dict[Step, str | None] = dataclasses.field(default_factory=dict)
    picked: list[tuple[Weight, Axes]] = dataclasses.field(default_factory=list)
    _is_in_rule: bool = False
    _fuses: bool = True
    _refusals: dict[Origin, str | None] = dataclasses.field(default_factory=dict)
    _decoded: set[Origin] = dataclasses.field(default_factory=set)

    def for_rules(self, is_linear: bool) -> "Interpreter":
        """Tangents must be transposed, which neither a quantized nor a fused product can be."""
        rules = dataclasses.replace(self, outcomes={}, picked=[], _is_in_rule=True)
        return dataclasses.replace(rules, recipe=None, _fuses=False) if is_linear else rules

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function` sees a dense array for each weight. Its results may be weights too."""
        values, tree = jax.tree.flatten(args, is_weight)
        types = [jax.eval_shape(Weight.dense, x) if is_weight(x) else x for x in values]

        def flat(*leaves: Any) -> Any:
            return function(*jax.tree.unflatten(tree, leaves))

        jaxpr, results = jax.make_jaxpr(flat, return_shape=True)(*types)
        program = Program(jaxpr)
        mark_routers(program, [])
        self.outcomes.update((x, None) for x in program.all_steps() if x.name in JAX_PRODUCTS)
        return jax.tree.unflatten(jax.tree.structure(results), self.run(program, values))

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        name_activations(program)
        values = dict(zip(program.inputs, inputs, strict=True))

        def read(node: Node) -> Any:
            return values.get(node, node.constant)

        for step in program.steps:
            with step.context():
                results = self._results(step, list(map(read, step.inputs)))
            for node, result in zip(step.outputs, results, strict=True):
                values[node] = result if node.uses == 1 else forced(result)
        return [forced(read(node)) for node in program.outputs]

    def dense(self, value: Any, reason: str) -> Any:
        if not is_weight(value):
            return forced(value)
        # A gradient sums across the blocks, so it decodes whatever the user does.
        is_costly = value.is_scaled and is_matrix(value.known_view.shape) and not self._is_in_rule
        if is_costly and value.origin not in self._decoded:
            self._decoded.add(value.origin)
            warnings.warn(
                f"Each call decodes all of {value.origin}, which is slow, since {reason}. Leave it "
                "dense, or quantize it along the axis that its product sums.",
                stacklevel=users_level(),
            )
        return value.dense()

    def _results(self, step: Step, values: list[Any]) -> list[Any]:
        try:
            if (results := self._rewritten(step, values)) is not None:
                return results
        except Lost as lost:
            if any(map(is_scaled, values)):  # A decoded weight is a weight still.
                return self._results(step, self._all_decoded(step, values, str(lost)))
        values = self._all_decoded(step, values, f"`{step.name}` takes it")
        arrays = (x.data if is_weight(x) else forced(x) for x in values)
        return [ACTIVATIONS[step.name](*arrays)] if step.name in ACTIVATIONS else step.run(*arrays)

    def _rewritten(self, step: Step, values: list[Any]) -> list[Any] | None:
        """None if the step runs as it is."""
        if step.name in JAX_PRODUCTS:
            return self._product(step, values)
        if values and isinstance(values[0], Cache):
            others = (self.dense(x, "it is written to a cache") for x in values[1:])
            return [values[0].updated(step, *others)]
        dense = functools.partial(self.dense, reason="it is added to a product")
        if self._fuses and (out := fusion.fused(step, values, dense)) is not None:
            return [out]
        if (position := travel.traveller(step, values)) is not None:
            return self._travelled(step, list(map(forced, values)), position)
        if step.name == "gather" and is_scaled(values[0]):
            return [travel.looked_up(step, *values)]
        if step.name in _INNER and any(map(is_weight, values)):
            return _INNER[step.name](self, step, list(map(forced, values)))
        return None

    def _all_decoded(self, step: Step, values: list[Any], reason: str) -> list[Any]:
        def decoded(weight: Weight, node: Node) -> Weight:
            x, sharding = self.dense(weight, reason), sharding_like(node.aval)
            return weight.holding(x if sharding is None else jax.reshard(x, sharding))

        return [
            decoded(x, node) if is_scaled(x) else x
            for x, node in zip(values, step.inputs, strict=True)
        ]

    def _travelled(self, step: Step, values: list[Any], position: int) -> list[Any]:
        weight, others = values[position], values[:position] + values[position + 1 :]
        try:
            moved = travel.RULES[step.name](step, weight, *others)
            moved = moved if isinstance(moved, list) else [moved]
        except Lost:
            if weight.is_scaled:
                raise
            moved = [weight.replace(view=None)] * len(step.outputs)
        if not weight.is_scaled:
            results = step.run(*values[:position], weight.data, *values[position + 1 :])
            moved = [x.replace(data=data) for x, data in zip(moved, results, strict=True)]
        # A row that is cut from a matrix, as from a table of embeddings, is data.
        pairs = zip(moved, step.outputs, strict=True)
        is_cut = step.outputs[0].aval.size != step.inputs[position].aval.size
        return [x.dense() if is_cut and not is_matrix(node.aval.shape) else x for x, node in pairs]

    def _product(self, step: Step, values: list[Any]) -> list[Any] | None:
        sides = [side for side in (0, 1) if is_weight(values[side])]
        # JAX's own product would need a quantized weight decoded, so that one always converts.
        sides = [side for side in sides if is_scaled(values[side])][-1:] or sides
        axes = products.axes_of(step, sides[0]) if sides else None
        if len(sides) != 1:
            reason = "both operands are weights" if sides else "neither operand is a weight"
        elif not products.is_of_floats(step):
            reason = "it is not of real floats"
        elif axes is None:
            reason = "its groups are not those of `ragged_dot`"
        else:
            weight = values[sides[0]]
            if not (refusal := self._refusal(step, weight.origin)) or weight.is_scaled:
                return [
                    self._converted(step, values, sides[0], axes, None if refusal else self.recipe)
                ]
            reason = refusal
        self.outcomes[step] = f"left, since {reason}"
        return None

    def _converted(
        self, step: Step, values: list[Any], side: int, axes: Axes, recipe: Recipe | None
    ) -> Any:
        weight, x = values[side], values[1 - side]
        x = x if isinstance(x, fusion.Hidden) else self.dense(x, "it multiplies another weight")
        details = f"{weight.origin}, in {recipe.name}" if recipe else weight.origin

        def report(outcome: str) -> None:
            self.outcomes[step] = f"{outcome}: {details}"

        report("converted")
        if step.name == "dot_general":
            out = products.dot(
                step, x, step.inputs[1 - side].aval.shape, weight, axes, recipe, report
            )
        else:
            out = products.grouped(step, forced(x), weight, values[2], axes, recipe)
        self.picked.append((weight.holding(None), axes))
        return out

    def _refusal(self, step: Step, origin: Origin) -> str | None:
        if self.where is None and step.feeds_router:
            self._refusals[origin] = f"{origin} is a router"
        elif self.where is not None and origin not in self._refusals:
            picks = self.where(origin.path, jax.ShapeDtypeStruct(origin.shape, origin.dtype))
            self._refusals[origin] = None if picks else f"`where` does not pick {origin}"
        return self._refusals.get(origin)
