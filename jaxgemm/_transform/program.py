"""A jaxpr as one list of steps, with its inner `jit`s opened, so that patterns show across them."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params


@dataclasses.dataclass(eq=False)
class Node:
    aval: Any
    constant: Any = None
    maker: "Step | None" = None
    uses: int = 0


@dataclasses.dataclass(eq=False)
class Step:
    equation: JaxprEqn
    name: str
    inputs: list[Node]
    outputs: list[Node]
    feeds_router: bool = False

    @property
    def params(self) -> dict[str, Any]:
        """Under `jax_remat3`, a checkpoint's are inside an object."""
        params = self.equation.params
        return getattr(params.get("_prim"), "params", params)

    @functools.cached_property
    def bodies(self) -> list["Program"]:
        """The inputs of each line up with the step's last ones, but for a `while`'s condition."""
        names = ("jaxpr", "call_jaxpr", "body_jaxpr", "cond_jaxpr")
        own = self.params.get("branches") or [self.params[x] for x in names if x in self.params]
        return list(map(Program, own or jaxprs_in_params(self.params)))

    @contextlib.contextmanager
    def context(self, names: Any = None) -> Iterator[None]:
        """What the step was traced under: its names, its mesh and its place in the source."""
        source, settings = self.equation.source_info, self.equation.ctx.manager
        if names is None:
            names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names), settings:
            yield

    def run(self, *arrays: Any) -> list[Any]:
        primitive = self.equation.primitive
        out = primitive.bind(*arrays, **primitive.get_bind_params(self.equation.params))
        return list(out) if primitive.multiple_results else [out]


class Program:
    def __init__(self, jaxpr: Any) -> None:
        self.steps: list[Step] = []
        self._casts: dict[Any, Step] = {}
        self.inputs = [Node(x.aval) for x in getattr(jaxpr, "jaxpr", jaxpr).invars]
        self.outputs = self._add(jaxpr, self.inputs)
        self.prune()

    def prune(self) -> None:
        """Drops the steps that nothing needs, and counts each node's uses."""
        for node in (*self.inputs, *(x for step in self.steps for x in step.outputs)):
            node.uses = 0
        for node in self.outputs:
            node.uses += 1
        kept = []
        for step in reversed(self.steps):
            if step.equation.effects or any(node.uses for node in step.outputs):
                kept.append(step)
                for node in step.inputs:
                    node.uses += 1
        self.steps = kept[::-1]

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.all_steps()

    def _add(self, closed: Any, inputs: Sequence[Node]) -> list[Node]:
        jaxpr = getattr(closed, "jaxpr", closed)
        nodes = dict(zip(jaxpr.invars, inputs, strict=True))
        constants = zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False)
        nodes |= {x: Node(x.aval, value) for x, value in constants}

        def node(x: Any) -> Node:
            return Node(x.aval, x.val) if isinstance(x, Literal) else nodes[x]

        for equation in jaxpr.eqns:
            results = self._add_step(equation, list(map(node, equation.invars)))
            nodes.update(zip(equation.outvars, results, strict=True))
        return list(map(node, jaxpr.outvars))

    def _add_step(self, equation: JaxprEqn, inputs: list[Node]) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
        if name == "jit" and not any(map(is_placed, shardings)):
            return self._add(params["jaxpr"], inputs)
        step = Step(equation, name, inputs, [])
        step.outputs += (Node(x.aval, maker=step) for x in equation.outvars)
        # Layers that each cast one input must still be seen to share it.
        if name == "convert_element_type":
            first = self._casts.setdefault((inputs[0], step.outputs[0].aval), step)
            if first is not step:
                return first.outputs
        self.steps.append(step)
        return step.outputs


def is_placed(sharding: Any) -> bool:
    return isinstance(sharding, jax.sharding.Sharding)
