"""Updates in place a stack that a `scan` slices, updates a little of, and stacks again.

That is how a scanned model keeps its attention's cache. XLA would copy it twice at each token.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._transform.program import Node, Program, Step

_SCATTERS = {"scatter": lax.scatter, "scatter-add": lax.scatter_add}


def update_of(body: Program, output: Node, slices: list[Node]) -> Step | None:
    """The step that makes `output` from one of the `slices`, which nothing else then needs."""
    step = output.maker
    if step is None or step.name not in ("dynamic_update_slice", *_SCATTERS):
        return None
    old = step.inputs[0]
    is_placed = not old.aval.sharding.mesh.empty
    fits = old in slices and old.uses == 1 and body.outputs.count(output) == 1
    indices = step.inputs[1:2] if step.name in _SCATTERS else step.inputs[2:]
    fits = fits and all(x.aval.dtype.itemsize >= 4 for x in indices)  # To hold a layer's number.
    return step if fits and not is_placed else None


@dataclasses.dataclass
class Cache:
    """Stands for one layer of a stack, up to its update."""

    stack: jax.Array
    layer: jax.Array

    def updated(self, step: Step, *others: Any) -> jax.Array:
        if step.name == "dynamic_update_slice":
            new, *starts = others
            starts.insert(0, self.layer.astype(jnp.result_type(*starts, 0)))
            self.stack = lax.dynamic_update_slice_p.bind(
                self.stack, jnp.asarray(new)[None], *starts
            )
        else:
            self.stack = self._scattered(step, *others)
        return lax.dynamic_index_in_dim(self.stack, self.layer, keepdims=False)

    def _scattered(self, step: Step, indices: Any, new: Any) -> jax.Array:
        def shifted(axes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(axis + 1 for axis in axes)

        own = step.params["dimension_numbers"]
        numbers = own._replace(
            inserted_window_dims=(0, *shifted(own.inserted_window_dims)),
            scatter_dims_to_operand_dims=(0, *shifted(own.scatter_dims_to_operand_dims)),
            operand_batching_dims=shifted(own.operand_batching_dims),
        )
        layers = jnp.full((*indices.shape[:-1], 1), self.layer, indices.dtype)
        options = {x: step.params[x] for x in ("indices_are_sorted", "unique_indices", "mode")}
        indices = jnp.concatenate([layers, indices], -1)
        return _SCATTERS[step.name](self.stack, indices, new, numbers, **options)
