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


class ScaledArray(NoArray):
    """Narrow values, with a scale for each block of them. `quantize` makes one from an array.

    The blocked axis is stored last. `.mT` is a view that moves no data, so a weight stored
    `[N, K]` is used as `x @ w.mT`. It is a pytree, and axes before the last two are batch axes of
    every leaf. It takes `@`, indexing and iteration. For other arithmetic, `dequantize` it.

    Args:
        values: `[..., rows, cols]`, or one row, in the format's element type. Not padded.
        scales: One for each block; ragged blocks count. E8M0 scales may be given as uint8 codes.
        format: One of those that `quantize` takes.
        tensor_scale: For "nvfp4": a float32 factor for each matrix, or for each row.
        zero_points: For integer formats: int8, shaped like `scales`. A value is then
            `scale * (code - zero_point)`.

    Raises:
        TypeError: If a part is no array, or has a dtype that the format does not take.
        ValueError: If `format` is unknown or has no such part, or the parts' shapes do not fit.

    Examples:
        >>> values, scales = jnp.ones((2, 128), jnp.float8_e4m3fn), jnp.array([[0.5], [2.0]])
        >>> w = jaxgemm.ScaledArray(values, scales, "fp8_1x128")
        >>> w.shape, w.mT.shape, w.nbytes
        ((2, 128), (128, 2), 264)
        >>> jnp.ones((1, 128), jnp.bfloat16) @ w.mT
        Array([[64, 256]], dtype=bfloat16)
    """

    __slots__ = ("_blocks", "_dense_dtype", "_flat", "_transposed")
    _flat: tuple[list[Leaf], _Static]  # The first call of `_flatten` sets it.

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
        """For NVFP4, a float32 factor for each matrix or each stored row. None counts as 1."""
        return self._blocks.tensor_scale

    @property
    def zero_points(self) -> Leaf | None:
        """For integer formats, int8 in the shape of the scales. None counts as zeros."""
        return self._blocks.zero_points

    @property
    def format(self) -> str:
        """The format's name, as `quantize` takes it."""
        return self._blocks.format.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array that it stands for."""
        return oriented(self._blocks.shape, self._transposed)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._blocks.ndim

    @property
    def size(self) -> int:
        """The number of values, without their scales."""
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
        """A view with the last two axes swapped. With one axis, it raises a ValueError."""
        if self.ndim < 2:
            raise ValueError(f"`.mT` needs at least two axes, but the shape is {self.shape}.")
        return self._with(self._blocks, not self._transposed)

    @property
    def T(self) -> "ScaledArray":
        """`.mT` for two axes. As in NumPy, one axis stays as it is. More raise a ValueError."""
        if self.ndim > 2:
            raise ValueError(
                f"`.T` would reverse all the axes of {self.shape}, but the blocked one must stay "
                "among the last two. Use `.mT` to swap those."
            )
        return self.mT if self.ndim == 2 else self

    def partition_specs(self, spec: PartitionSpec, mesh: Mesh | AbstractMesh) -> "ScaledArray":
        """Turns a spec for this shape into a spec for each leaf, for `device_put` and `shard_map`.

        Args:
            spec: How to split the axes of `.shape`.
            mesh: The mesh whose axes it names.

        Returns:
            A ScaledArray whose leaves are PartitionSpecs.

        Raises:
            TypeError: If `spec` is no PartitionSpec.
            ValueError: If the split would cut a block, or `spec` has too many entries.

        Examples:
            >>> w = jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4")
            >>> mesh = jax.make_mesh((1,), ("model",))
            >>> with jax.set_mesh(mesh):
            ...     placed = jax.device_put(w, w.partition_specs(jax.P("model", None), mesh))
            >>> placed.values.sharding.spec == jax.P("model", None)
            True
        """
        specs = leaf_specs(self._checked_blocks(), self._transposed, spec, mesh)
        return self._with(specs, self._transposed)

    def __getitem__(self, index: object) -> "ScaledArray":
        """Indexes as NumPy does, and keeps every number as it is.

        Args:
            index: Integers, slices, integer arrays, None or `...`. The blocked axis takes only a
                slice with step 1 that starts where a block does, or in a "_row" format any slice.

        Returns:
            A ScaledArray. "fp8_128x128" becomes "fp8_1x128" if its blocks of rows are cut.

        Raises:
            IndexError: If the blocked axis cannot take its index, or an integer is out of bounds.

        Examples:
            >>> jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4")[0, 32:]
            ScaledArray('mxfp4', shape=(32,))
        """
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
        """Takes the array apart, for `jax.tree` and `pickle`.

        Returns:
            The leaves, each with its key, and the static data. The keys tell a transposed or
                prepared array from a plain one.

        Examples:
            >>> q = jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4")
            >>> keyed_leaves, static = q.mT.tree_flatten_with_keys()
            >>> [key.name for key, leaf in keyed_leaves if leaf is not None]
            ['transposed_values', 'transposed_scales']
        """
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

    def _flatten(self) -> tuple[list[Leaf], _Static]:
        """Each call of a jitted model flattens hundreds of these, while the GPU may be waiting."""
        if not hasattr(self, "_flat"):
            keyed, static = self.tree_flatten_with_keys()
            self._flat = [leaf for _, leaf in keyed], static
        return self._flat

    @classmethod
    def tree_unflatten(cls, static: _Static, leaves: Iterable[Leaf]) -> "ScaledArray":
        """Puts an array together again, for `jax.tree` and `pickle`.

        Args:
            static: The static data from `tree_flatten_with_keys`.
            leaves: The leaves, without their keys.

        Returns:
            The ScaledArray.

        Raises:
            ValueError: If a later release prepared it in a layout that this one lacks, or
                `shard_map` has cut its blocks.

        Examples:
            >>> q = jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4")
            >>> keyed_leaves, static = q.tree_flatten_with_keys()
            >>> jaxgemm.ScaledArray.tree_unflatten(static, [leaf for key, leaf in keyed_leaves])
            ScaledArray('mxfp4', shape=(2, 64))
        """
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


jax.tree_util.register_pytree_with_keys(
    ScaledArray,
    ScaledArray.tree_flatten_with_keys,
    ScaledArray.tree_unflatten,
    ScaledArray._flatten,
)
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
