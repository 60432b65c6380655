"""The names that a pytree's arrays have in a file."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgemm._scaled.array import ScaledArray
from jaxgemm._transform.arguments import leaves_with_paths
from jaxgemm._transform.packing import Packed


def is_scaled(x: Any) -> bool:
    return isinstance(x, ScaledArray)


def is_random_key(x: Any) -> bool:
    """A file holds such an array's `key_data`."""
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def named_leaves(tree: Any, root: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each array or ScaledArray in JAX's order, with its path joined by dots."""
    for path, node in leaves_with_paths(tree):
        path, node = (*root, *path), node.weight if isinstance(node, Packed) else node
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not path:
            raise TypeError("A lone array has no name. Put it in a dict, as in {'weight': w}.")
        if isinstance(node, int | float):
            node = np.asarray(node)
        if not (is_scaled(node) or (hasattr(node, "shape") and hasattr(node, "dtype"))):
            raise TypeError(
                f"{name!r} is a {type(node).__name__}, not an array, a number or a ScaledArray. "
                "Replace it by None, which is left out."
            )
        yield name, node


def by_name(leaves: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, leaf in leaves:
        if name in named:
            raise ValueError(f"Two paths in the tree both give the name {name!r}. Rename a key.")
        named[name] = leaf
    return named
