"""The public block-scaled array."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._arrays.blocks import Blocks, Leaf, array_module
from jaxgemm._arrays.meshes import not_reduced
from jaxgemm._arrays.nibbles import Layout
from jaxgemm._scaled.checks import check_dtypes, check_shapes
from jaxgemm._scaled.indexing import index_blocks
from jaxgemm._scaled.no_array import NoArray
from jaxgemm._sharding.scaled import StaticWithShape, check_blocks_are_whole, leaf_specs
from jaxgemm._spec.axes import oriented
from jaxgemm._spec.formats import BF16, E8M0, E8M0_CODES, ceil_div, find_format

# Exported functions hold the number of children, so only integer formats have the last two.
_LEAF_NAMES = ("values", "scales", "tensor_scale", "zero_points", "order")
# The static data starts with the format's name and whether the array is transposed. A prepared one
# adds its layout, and then True if its rows end in half a byte. Last comes any dense dtype's name.
_Static = tuple[Any, ...]


@jax.tree_util.register_pytree_with_keys_class
class ScaledArray(NoArray):
    """Narrow values, with a scale for each block of them. `quantize` makes one from an array.

    The blocked axis is stored last. `.mT` is a view that moves no data, so a weight stored
    `[N, K]` is used as `matmul(x, w.mT)`. Axes before the last two are batch axes of every leaf.

    Args:
        values: `[..., rows, cols]`, or one row, in the format's element type. Not padded.
        scales: One for each block; ragged blocks count. E8M0 scales may be given as uint8 codes.
        format: One of those that `quantize` takes.
        tensor_scale: For "nvfp4": a float32 factor for each matrix, or for each row.
        zero_points: For integer formats: int8, shaped like `scales`. A value is then
            `scale * (code - zero_point)`.
    """

    __slots__ = ("_blocks", "_dense_dtype", "_transposed")

    _matmul: ClassVar[Callable[..., jax.Array]]  # `_api/products.py`, a layer above, sets it.

    def __init__(
        self,
        values: Leaf,
        scales: Leaf,
        format: str,
        tensor_scale: Leaf | None = None,
        *,
        zero_points: Leaf | None = None,
    ) -> None:
        optional = [] if zero_points is None else [("zero_points", zero_points)]
        for name, leaf in (("values", values), ("scales", scales), *optional):
            if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
                raise TypeError(f"`{name}` must be an array, not {type(leaf).__name__}.")
        if scales.dtype == E8M0:
            scales = _view(scales, E8M0_CODES)
        if isinstance(tensor_scale, int | float):
            tensor_scale = np.float32(tensor_scale)
        if tensor_scale is not None and tensor_scale.shape == () and values.ndim > 2:
            module = jnp if isinstance(values, jax.core.Tracer) else array_module(tensor_scale)
            tensor_scale = module.broadcast_to(tensor_scale, values.shape[:-2])
        self._blocks = Blocks(values, scales, tensor_scale, find_format(format), zero_points)
        self._transposed = False
        # `accelerate` shows the array to a function in this dtype. None stands for bf16.
        self._dense_dtype: np.dtype | None = None
        self._checked_blocks()

    @classmethod
    def _wrap(cls, blocks: Blocks, transposed: bool = False, dense: np.dtype | None = None) -> Self:
        array = object.__new__(cls)
        array._blocks, array._transposed, array._dense_dtype = blocks, transposed, dense
        return array

    def _with(self, blocks: Blocks, transposed: bool) -> Self:
        return self._wrap(blocks, transposed, self._dense_dtype)

    def _standing_for(self, dtype: DTypeLike | None) -> "ScaledArray":
        dense = None if dtype is None or dtype == BF16 else np.dtype(dtype)
        return self._wrap(self._blocks, self._transposed, dense)

    def _checked_blocks(self) -> Blocks:
        """Each use checks, because `vmap` and `tree.map` rebuild the array from any leaves."""
        check_dtypes(self._blocks)
        check_shapes(self._blocks)
        if self._transposed and self.ndim < 2:
            raise ValueError(
                "A transposed ScaledArray was mapped over one of its last two axes. `vmap` and "
                "`scan` slice the stored order, so map over the rows of its `.mT` instead. For "
                "layers, join their matrices with `jaxgemm.stack`."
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
    def zero_points(self) -> Leaf | None:
        """They have the shape of the scales. None counts as zeros."""
        return self._blocks.zero_points

    @property
    def format(self) -> str:
        return self._blocks.format.name

    @property
    def shape(self) -> tuple[int, ...]:
        return oriented(self._blocks.shape, self._transposed)

    @property
    def ndim(self) -> int:
        return self._blocks.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size on a device, where two 4-bit values share a byte."""
        return sum(
            ceil_div(math.prod(leaf.shape) * jax.dtypes.itemsize_bits(leaf.dtype), 8)
            for leaf in jax.tree.leaves(self)
        )

    @property
    def mT(self) -> "ScaledArray":
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"`.mT` needs at least two axes, but the shape is {self.shape}.")
        return self._with(self._blocks, not self._transposed)

    @property
    def T(self) -> "ScaledArray":
        """`.mT` for two axes. As in NumPy, one axis stays as it is."""
        if self.ndim > 2:
            raise ValueError(
                f"`.T` would reverse all the axes of {self.shape}, but the blocked one must stay "
                "among the last two. Use `.mT` to swap those."
            )
        return self.mT if self.ndim == 2 else self

    def partition_specs(self, spec: PartitionSpec, mesh: Mesh | AbstractMesh) -> "ScaledArray":
        """Turns a spec for this shape into a spec for each leaf, for `device_put` and `shard_map`.

        Raises if the split would cut a block.
        """
        specs = leaf_specs(self._checked_blocks(), self._transposed, spec, mesh)
        return self._with(specs, self._transposed)

    def __getitem__(self, index: object) -> "ScaledArray":
        """Indexes as NumPy does. An index that would cut a block's start off raises."""
        blocks = not_reduced(self._checked_blocks())
        return self._with(*index_blocks(blocks, self._transposed, index))

    def __iter__(self) -> Iterator["ScaledArray"]:
        # Left to itself, Python would take any IndexError for the end.
        if self.ndim == 1 + self._transposed:
            raise TypeError(
                f"Cannot iterate over {self}, whose first axis is the blocked one. Iterate over "
                "the result of `jaxgemm.dequantize` instead."
            )
        return map(self.__getitem__, range(self.shape[0]))

    def __matmul__(self, other: "ArrayLike | ScaledArray") -> jax.Array:
        return ScaledArray._matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        return ScaledArray._matmul(other, self)

    def __repr__(self) -> str:
        values = self._blocks.values
        contents = f"shape={self.shape}" if hasattr(values, "shape") else repr(values)
        contents += ", prepared" if self._blocks.prepared else ""
        return f"ScaledArray({self.format!r}, {contents}){'.mT' if self._transposed else ''}"

    def __reduce__(self) -> tuple[object, ...]:
        # A pickle holds only public names and leaves, so that it outlives changes to this class.
        keyed_leaves, static = self.tree_flatten_with_keys()
        return ScaledArray.tree_unflatten, (static, [leaf for _, leaf in keyed_leaves])

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Leaf]], _Static]:
        # Orientation and layout are in the key paths: checkpoints keep those, not the static data.
        prefix = "transposed_" if self._transposed else ""
        blocks = self._blocks
        static: _Static = (self.format, self._transposed)
        if blocks.layout is not Layout.PLAIN:
            prefix += f"prepared_v{blocks.layout.value}_"
            static += (blocks.layout.value, True) if blocks.odd else (blocks.layout.value,)
        static += () if self._dense_dtype is None else (self._dense_dtype.name,)
        names = _LEAF_NAMES if blocks.format.is_integer else _LEAF_NAMES[:3]
        static = StaticWithShape.of(static, blocks.values)
        return [(jax.tree_util.GetAttrKey(prefix + x), getattr(blocks, x)) for x in names], static

    @classmethod
    def tree_unflatten(cls, static: _Static, leaves: Iterable[Leaf]) -> "ScaledArray":
        format, transposed, *rest = static
        dense_dtype = np.dtype(rest.pop()) if rest and isinstance(rest[-1], str) else None
        if rest and rest[0] > Layout.V2:
            raise ValueError(
                f"This array was prepared in layout {rest[0]}, but this release of jaxgemm has "
                "layouts 1 and 2. Use `save_safetensors` in the release that made it."
            )
        values, scales, tensor_scale, *more = leaves
        zero_points, order = more or (None, None)
        layout, odd = Layout(rest[0]) if rest else Layout.PLAIN, len(rest) > 1
        blocks = Blocks(
            values, scales, tensor_scale, find_format(format), zero_points, order, layout, odd
        )
        check_blocks_are_whole(static, blocks)
        return cls._wrap(blocks, bool(transposed), dense_dtype)  # Old pickles may hold np.bool_.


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
    return jax.lax.bitcast_convert_type(not_reduced(jnp.asarray(leaf)), dtype)
