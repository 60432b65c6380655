"""The public block-scaled array."""

import json
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxgemm._block_checks import check_dtypes, check_shapes
from jaxgemm._blocks import Blocks, Leaf, array_module
from jaxgemm._formats import E8M0, E8M0_CODES, find_format
from jaxgemm._indexing import index_blocks
from jaxgemm._nibbles import LAYOUT_VERSION
from jaxgemm._partition import leaf_specs

_LEAF_NAMES = ("values", "scales", "tensor_scale")
# The format, whether it is transposed and, only if it is prepared, the layout's version.
_Static = tuple[str, bool] | tuple[str, bool, int]


@jax.tree_util.register_pytree_with_keys_class
class ScaledArray:
    """Narrow values, with a scale for each block of them. `quantize` makes one from an array.

    The blocked axis is stored last. `.mT` is a view that moves no data, so a weight stored
    `[N, K]` is used as `matmul(x, w.mT)`. Axes before the last two are batch axes of every leaf.

    Args:
        values: `[..., rows, cols]`, or one row, in the format's element type. Not padded.
        scales: One for each block; ragged blocks count. E8M0 scales may be given as uint8 codes.
        format: "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", "fp8_1x128" or "fp8_128x128".
        tensor_scale: For "nvfp4": a float32 factor for each matrix, or for each row.
    """

    __slots__ = ("_blocks", "_transposed")
    __array_ufunc__ = None  # So that `ndarray @ self` comes to __rmatmul__.

    def __init__(
        self, values: Leaf, scales: Leaf, format: str, tensor_scale: Leaf | None = None
    ) -> None:
        for name, leaf in (("values", values), ("scales", scales)):
            if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
                raise TypeError(f"`{name}` must be an array, not {type(leaf).__name__}.")
        if scales.dtype == E8M0:
            scales = _view(scales, E8M0_CODES)
        if isinstance(tensor_scale, int | float):
            tensor_scale = np.float32(tensor_scale)
        if tensor_scale is not None and tensor_scale.shape == () and values.ndim > 2:
            tensor_scale = array_module(tensor_scale).broadcast_to(tensor_scale, values.shape[:-2])
        self._blocks = Blocks(values, scales, tensor_scale, find_format(format))
        self._transposed = False
        self._checked_blocks()

    @classmethod
    def _wrap(cls, blocks: Blocks, transposed: bool = False) -> "ScaledArray":
        array = object.__new__(cls)
        array._blocks, array._transposed = blocks, transposed
        return array

    def _checked_blocks(self) -> Blocks:
        """Checked at each use, because `vmap` and `tree.map` rebuild the array from any leaves."""
        check_dtypes(self._blocks)
        check_shapes(self._blocks)
        if self._transposed and self.ndim < 2:
            raise ValueError(
                "A transposed ScaledArray was mapped over one of its last two axes. `vmap` and "
                "`scan` slice the stored order, so map over the rows of its `.mT` instead."
            )
        return self._blocks

    @property
    def values(self) -> Leaf:
        """The narrow elements, in the stored order."""
        return self._blocks.plain().values

    @property
    def scales(self) -> Leaf:
        """The block scales, in the stored order."""
        scales = self._blocks.scales
        return _view(scales, E8M0) if getattr(scales, "dtype", None) == E8M0_CODES else scales

    @property
    def tensor_scale(self) -> Leaf | None:
        return self._blocks.tensor_scale

    @property
    def format(self) -> str:
        return self._blocks.format.name

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self._blocks.shape
        return shape[:-2] + shape[-2:][::-1] if self._transposed else shape

    @property
    def ndim(self) -> int:
        return self._blocks.ndim

    @property
    def nbytes(self) -> int:
        """The size on a device, where FP4 packs two values into a byte."""
        return sum(
            math.ceil(math.prod(leaf.shape) * jax.dtypes.itemsize_bits(leaf.dtype) / 8)
            for leaf in jax.tree.leaves(self)
        )

    @property
    def mT(self) -> "ScaledArray":
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"`.mT` needs at least two axes, but the shape is {self.shape}.")
        return self._wrap(self._blocks, not self._transposed)

    def partition_specs(self, spec: PartitionSpec, mesh: Mesh | AbstractMesh) -> "ScaledArray":
        """Turns a spec for this array's shape into one a leaf, for `device_put` and `shard_map`.

        Raises if the split would cut a block, which inside `shard_map` would be silently wrong.
        """
        specs = leaf_specs(self._checked_blocks(), self._transposed, spec, mesh)
        return self._wrap(specs, self._transposed)

    def __getitem__(self, index: Any) -> "ScaledArray":
        """Indexes as NumPy does. An index that would cut a block's start off raises."""
        return self._wrap(*index_blocks(self._checked_blocks(), self._transposed, index))

    def __matmul__(self, other: Any) -> jax.Array:
        from jaxgemm._products import matmul

        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        from jaxgemm._products import matmul

        return matmul(other, self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise TypeError("A ScaledArray does not convert implicitly: call `jaxgemm.dequantize`.")

    def __repr__(self) -> str:
        values = self._blocks.values
        contents = f"shape={self.shape}" if hasattr(values, "shape") else repr(values)
        contents += ", prepared" if self._blocks.prepared else ""
        return f"ScaledArray({self.format!r}, {contents}){'.mT' if self._transposed else ''}"

    def __reduce__(self) -> tuple[Any, ...]:
        # Only public names and leaves, so that a pickle outlives this module's layout.
        keyed_leaves, static = self.tree_flatten_with_keys()
        return ScaledArray.tree_unflatten, (static, [leaf for _, leaf in keyed_leaves])

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Leaf]], _Static]:
        # Orientation and layout are in the key paths: checkpoints keep those, not the static data.
        prefix = "transposed_" if self._transposed else ""
        static: _Static = (self.format, self._transposed)
        if self._blocks.prepared:
            prefix += f"prepared_v{LAYOUT_VERSION}_"
            static = (self.format, self._transposed, LAYOUT_VERSION)
        leaves = [
            (jax.tree_util.GetAttrKey(prefix + name), getattr(self._blocks, name))
            for name in _LEAF_NAMES
        ]
        return leaves, static

    @classmethod
    def tree_unflatten(cls, static: _Static, leaves: Iterable[Leaf]) -> "ScaledArray":
        values, scales, tensor_scale = leaves
        format, transposed, *layout = static
        if layout and layout != [LAYOUT_VERSION]:
            raise ValueError(
                f"This array was prepared in layout {layout[0]}, but this release of jaxgemm has "
                f"layout {LAYOUT_VERSION}. Use `save_safetensors` in the release that made it."
            )
        blocks = Blocks(values, scales, tensor_scale, find_format(format), prepared=bool(layout))
        return cls._wrap(blocks, transposed)


ScaledArray.__module__ = "jaxgemm"
jax.export.register_pytree_node_serialization(
    ScaledArray,
    serialized_name="jaxgemm.ScaledArray",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda data: tuple(json.loads(data)),
)


def _view(leaf: Leaf, dtype: np.dtype) -> Leaf:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=dtype)
    if array_module(leaf) is np:
        return leaf.view(dtype)
    return jax.lax.bitcast_convert_type(jnp.asarray(leaf), dtype)
