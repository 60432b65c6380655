"""Turns one of JAX's products, of data and a weight, into jaxgemm's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgemm._api.ragged_dot import ragged_product
from jaxgemm._api.signatures import dot_general_axes
from jaxgemm._arrays.epilogue import Epilogue, sums_dtype
from jaxgemm._arrays.meshes import sharding_like
from jaxgemm._primitives.bilinear import ANY_SHARDING
from jaxgemm._primitives.quantized_product import Recipe
from jaxgemm._spec.axes import Axes, G, K, M, N, oriented
from jaxgemm._spec.precision import resolve_precision
from jaxgemm._transform.fusion import Sums, forced
from jaxgemm._transform.program import Step
from jaxgemm._transform.view import Lost, Part, View, regrouped
from jaxgemm._transform.weight import Weight


def axes_of(step: Step, side: int) -> Axes | None:
    """With the weight, which is operand `side`, as `rhs`. None for groups of another kind."""
    if step.name == "dot_general":
        shapes = (node.aval.shape for node in step.inputs)
        axes = dot_general_axes(step.params["dimension_numbers"], *shapes)
        return axes if side else axes.swapped()
    numbers = step.params["ragged_dot_dimension_numbers"]
    (rows, summed), (batch, _) = numbers.dot_dimension_numbers
    found = rows, batch, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    ranks = [node.aval.ndim for node in step.inputs]
    is_plain = list(map(tuple, found)) == [(1,), (), (0,), (0,)] and ranks == [2, 3, 1]
    if not (side and is_plain) or step.params["group_offset"] is not None:
        return None
    return Axes((M, K), oriented((G, K, N), summed[0] == 2), (M, N))


def is_of_floats(step: Step) -> bool:
    nodes = *step.inputs[:2], *step.outputs
    return all(jnp.issubdtype(node.aval.dtype, jnp.floating) for node in nodes)


def role(label: int, axes: Axes) -> str:
    """Of one of the weight's axes."""
    if label in axes.summed:
        return "summed"
    return "free" if label in axes.out and label not in axes.lhs else "batch"


def stored_roles(view: View, axes: Axes) -> dict[int, str]:
    roles: dict[int, str] = {}
    for label, parts in zip(axes.rhs, view.axes, strict=True):
        for part in parts:
            if roles.setdefault(part.axis, role(label, axes)) != role(label, axes):
                raise Lost("the product takes one of its stored axes for two kinds of axis")
    return roles


def dot(
    step: Step,
    x: Any,
    x_shape: tuple[int, ...],
    weight: Weight,
    axes: Axes,
    recipe: Recipe | None,
    report: Callable[..., None],
) -> Sums | jax.Array:
    aval, precision = step.outputs[0].aval, resolve_precision(step.params["precision"])
    sums = Sums(step, x, weight.data, axes, Epilogue(), recipe, precision, aval, report)
    if not weight.is_scaled:
        return sums
    weight = weight.squeezed()
    q, view = weight.data, weight.known_view
    roles = stored_roles(view, axes)
    _check_blocks(weight, roles)

    # Each axis of the data and of the result is some factors: its own label, or the weight's parts.
    parts = dict(zip(axes.rhs, view.axes, strict=True))
    stored = [view.parts_of(axis) for axis in range(q.ndim)]
    sizes: dict[Any, int] = {part: part.size for group in stored for part in group}
    sizes |= dict(zip(axes.lhs, x_shape, strict=True))
    first = max(axes.lhs + axes.rhs) + 1
    groups: dict[int, Any] = {label: (label,) for label in axes.lhs if label not in parts}
    groups |= {first + axis: group for axis, group in enumerate(stored)}

    def relabelled(labels: tuple[int, ...]) -> tuple[list[Any], tuple[int, ...]]:
        old = [parts.get(label, (label,)) for label in labels]
        new = (first + x.axis if isinstance(x, Part) else x for group in old for x in group)
        return old, tuple(dict.fromkeys(new))

    (x_groups, lhs), (out_groups, out) = relabelled(axes.lhs), relabelled(axes.out)
    out += tuple(first + axis for axis, group in enumerate(stored) if not group)
    if x_groups != (wanted := [groups[label] for label in lhs]):
        x = regrouped(forced(x), x_groups, wanted, sizes)
    alpha = weight.factor
    if alpha is not None:
        alpha = alpha.astype(sums_dtype(aval.dtype)).reshape((1,) * len(out))
    axes = Axes(lhs, tuple(range(first, first + q.ndim)), out)
    sums = sums.replace(x=x, weight=q, axes=axes, epilogue=Epilogue(alpha))
    if out_groups == (made := [groups[label] for label in out]):
        return sums
    result = regrouped(sums.value(ANY_SHARDING), made, out_groups, sizes)
    return result if sharding_like(aval) is None else jax.reshard(result, sharding_like(aval))


def grouped(
    step: Step, x: jax.Array, weight: Weight, sizes: jax.Array, axes: Axes, recipe: Recipe | None
) -> jax.Array:
    aval, is_turned = step.outputs[0].aval, axes.rhs[1] != K
    matrices = _as_stack(weight.squeezed(), axes) if weight.is_scaled else weight.data
    matrices = matrices.mT if is_turned else matrices
    options = resolve_precision(step.params["precision"]), aval.dtype, sharding_like(aval), recipe
    out = ragged_product(x, matrices, sizes, *options)
    return out if weight.factor is None else (out * weight.factor).astype(aval.dtype)


def _as_stack(weight: Weight, axes: Axes) -> Any:
    q, view = weight.data, weight.known_view
    _check_blocks(weight, stored_roles(view, axes))
    if q.ndim == 2:
        q, view = q[None], view.renumbered([-1, 0, 1])
    for stack, order in ((q, (0, 1, 2)), (q.mT, (0, 2, 1))):
        if q.ndim == 3 and view == View.of(q.shape).transposed(order):
            return stack
    raise Lost("its groups, rows and columns are not those that it is stored with")


def _check_blocks(weight: Weight, roles: dict[int, str]) -> None:
    q = weight.data
    blocked = range(q.ndim - 1 - (q._blocks.format.block_rows > 1), q.ndim)
    if q.ndim - 1 not in roles or "summed" not in map(roles.get, blocked):
        raise Lost("its blocks do not lie along the axis that the product sums")
