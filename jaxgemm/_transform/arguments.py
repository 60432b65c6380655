"""A function's arguments, as arrays, weights, and everything else."""

import dataclasses
import operator
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import oriented
from jaxgemm._spec.formats import BF16
from jaxgemm._transform.packing import Packed
from jaxgemm._transform.view import View
from jaxgemm._transform.weight import Origin, Weight

Path = tuple[Any, ...]


def is_quantized(x: Any) -> bool:
    return isinstance(x, ScaledArray | Packed)


def leaves_with_paths(tree: Any) -> Iterator[tuple[Path, Any]]:
    """Each array or quantized weight in JAX's order, with the keys that lead to it."""
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    for path, node in jax.tree.leaves_with_path(
        tree, lambda x: is_quantized(x) or isinstance(x, variable)
    ):
        if isinstance(node, variable):
            for inner, leaf in jax.tree.leaves_with_path(node, is_quantized):
                yield (*path, *inner[1:]), leaf  # Without its `value`.
        else:
            yield path, node


class _Fixed:
    """A key of JAX's caches. What has no hash may have changed, so it never comes again."""

    def __init__(self, value: Any) -> None:
        self.value = value
        # With its type, since 1, 1.0 and True are equal.
        self._key = (type(value), value) if isinstance(value, Hashable) else object()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Split:
    """A tree whose arrays are traced, and whose other leaves stay as they are."""

    arrays: dict[int, Any]
    others: tuple[_Fixed, ...] = dataclasses.field(metadata={"static": True})
    tree: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, value: Any) -> "Split":
        leaves, tree = jax.tree.flatten(value, is_quantized)
        arrays = {i: x for i, x in enumerate(leaves) if _is_array(x)}
        others = tuple(_Fixed(None if i in arrays else x) for i, x in enumerate(leaves))
        return cls(arrays, others, tree)

    def replace(self, arrays: dict[int, Any]) -> "Split":
        return dataclasses.replace(self, arrays=self.arrays | arrays)

    def joined(self) -> Any:
        return self.tree.unflatten(self.arrays.get(i, x.value) for i, x in enumerate(self.others))


def _is_array(x: Any) -> bool:
    is_numpy = isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSU"
    return is_numpy or is_quantized(x) or isinstance(x, jax.Array | jax.Ref | jax.ShapeDtypeStruct)


def checked_positions(function: Any, weights: Any, where: Any) -> tuple[int, ...]:
    if not callable(function):
        raise TypeError(f"The first argument must be a function, not {type(function).__name__}.")
    if where is not None and not callable(where):
        raise TypeError(f"`where` must be a function of (path, weight), not {where!r}.")
    try:
        return tuple(map(operator.index, weights if isinstance(weights, Sequence) else [weights]))
    except TypeError:
        raise TypeError(
            "`weights` gives the positions of the arguments that hold parameters, as an integer or "
            f"a tuple of them, not {weights!r:.80}."
        ) from None


def weights_among(call: Split, positions: Sequence[int]) -> dict[int, Any]:
    """What stands for each parameter in `call`, which holds `(args, kwargs)`."""
    args, _ = whole = call.joined()
    if not all(-len(args) <= position < len(args) for position in positions):
        raise TypeError(
            f"`weights` names the positional arguments {list(positions)}, but the call has "
            f"{len(args)}. Pass the parameters by position."
        )
    found, positions = {}, [position % len(args) for position in positions]
    for index, (keys, leaf) in enumerate(leaves_with_paths(whole)):
        kind, *path = map(_plain, keys)
        if kind == 0 and path[0] in positions and index in call.arrays:
            found[index] = _as_weight(leaf, index, tuple(path[len(positions) == 1 :]))
    return found


def _plain(key: Any) -> Any:
    names = ("key", "idx", "name")
    return next((getattr(key, name) for name in names if hasattr(key, name)), key)


def _as_weight(leaf: Any, position: int, path: Path) -> Any:
    if not is_quantized(leaf):
        is_float = not isinstance(leaf, jax.Ref) and jnp.issubdtype(leaf.dtype, jnp.floating)
        if not is_float or leaf.ndim < 2:
            return leaf
        origin = Origin(position, path, leaf.shape, leaf.dtype)
        return Weight(leaf, None, origin, View.of(leaf.shape), leaf.dtype)
    q = leaf.weight if isinstance(leaf, Packed) else leaf
    dtype = q._dense_dtype or BF16
    q._checked_blocks()
    stored = q[None] if q.ndim == 1 else q.mT if q._transposed else q
    view = View.of(stored.shape).transposed(oriented(tuple(range(stored.ndim)), q._transposed))
    if isinstance(leaf, Packed):
        order = leaf.packing.stored_order(leaf.ndim)
        view = view.reshaped([leaf.shape[axis] for axis in order]).transposed(np.argsort(order))
    origin = Origin(position, path, leaf.shape, dtype)
    return Weight(stored, None, origin, view.reshaped(leaf.shape), dtype)
