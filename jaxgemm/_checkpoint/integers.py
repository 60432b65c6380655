"""Reads the integer weights of GPTQ, AWQ and compressed-tensors, exactly."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxgemm._arrays.nibbles import pack
from jaxgemm._checkpoint.configs import Grouping, Scheme, refuse
from jaxgemm._checkpoint.conventions import find_part
from jaxgemm._checkpoint.entry import Entry, packed_array
from jaxgemm._checkpoint.file import Deferred, Tensor
from jaxgemm._checkpoint.scales import WIDE_SCALES, Shape
from jaxgemm._checkpoint.words import Words, prepared, signed
from jaxgemm._spec.formats import FORMATS, I8, Format, ceil_div

_CHUNK = 2**22  # How many codes are unpacked at once.


class _Layer(NamedTuple):
    """A convention's tensors, transposed to `[out, in]` and `[out, groups]`."""

    parts: tuple[Tensor, ...]
    shape: Shape
    grouping: Grouping
    words: Words  # They are the first of the parts.
    scales: np.ndarray
    zero_points: Callable[[], np.ndarray] | None
    groups: Tensor | None = None  # It holds the group of each column.


def integer_weights(tensors: dict[str, Tensor], scheme: Scheme) -> Iterator[Entry]:
    readers = {
        ("gptq", "qweight", "I32"): _gptq,
        ("awq", "qweight", "I32"): _awq,
        ("compressed-tensors", "weight_packed", "I32"): _compressed,
        ("compressed-tensors", "weight", "I8"): _compressed,
    }
    for name, tensor in tensors.items():
        ending = name.rpartition(".")[2]
        prefix = name.removesuffix(ending)
        if reader := readers.get((scheme.method, ending, tensor.dtype)):
            if len(tensor.shape) != 2:
                refuse("stacked integer weights", f"{tensor} does not have two axes")
            yield _entry(f"{prefix}weight", reader(tensor, _Parts(tensors, prefix, tensor), scheme))
        elif ending == "qweight" and scheme.method != "compressed-tensors":
            refuse(f"{scheme.method.upper()} in words of {tensor.dtype}", f"there is {tensor}")


class _Parts(NamedTuple):
    tensors: dict[str, Tensor]
    prefix: str
    weight: Tensor

    def needed(self, ending: str, what: str, *dtypes: str) -> Tensor:
        part = find_part(self.tensors, [self.prefix + ending], what, self.weight)
        if part.dtype not in dtypes:
            raise ValueError(f"The {what} tensor {part} must be {' or '.join(dtypes)}.")
        return part

    def optional(self, ending: str, what: str, *dtypes: str) -> Tensor | None:
        return self.needed(ending, what, *dtypes) if self.prefix + ending in self.tensors else None


def _gptq(weight: Tensor, parts: _Parts, scheme: Scheme) -> _Layer:
    scales = parts.needed("scales", "scale", *WIDE_SCALES)
    zeros = parts.needed("qzeros", "zero point", "I32")
    groups, (words, rows) = parts.optional("g_idx", "group", "I32", "I64"), weight.shape
    is_symmetric = all(x.is_symmetric for x in scheme.groupings)

    def shapes(x: Grouping) -> list[Shape]:
        count = _group_count(x, cols := words * 32 // x.bits)
        # AutoGPTQ stores only whole words, so a layer of one output has no zero points. That
        # is harmless if the weights are symmetric, since their zero points are all the same.
        whole = (count, rows * x.bits // 32)
        padded = (count, ceil_div(rows * x.bits, 32))
        return [(count, rows), whole if is_symmetric and zeros.shape == whole else padded, (cols,)]

    grouping = _fitting(scheme, weight, (scales, zeros, groups), shapes)
    bits = grouping.bits
    # Symmetric zero points show their format. Qwen3.5 has those of v2, and names no format.
    looks_like_v2 = is_symmetric and not signed(zeros.array(), bits)[:, :rows].any()
    is_v1 = scheme.gptq_format == "gptq" if scheme.gptq_format else not looks_like_v2

    def zero_points() -> np.ndarray:
        # The writer subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        ones = np.uint32(0xFFFFFFFF // (2**bits - 1) * is_v1)
        stored = signed(zeros.array().view(np.uint32) + ones, bits)[:, :rows].T
        return np.pad(stored, [(0, rows - len(stored)), (0, 0)])

    _check_gptq_zeros(zeros, zero_points(), grouping, is_v1, scheme.keeps_every_zero)
    return _Layer(
        tuple(filter(None, (weight, scales, zeros, groups))),
        (rows, words * 32 // bits),
        grouping,
        Words("gptq", bits, words * 32 // bits),
        scales.array().T,
        None if grouping.is_symmetric and not zero_points().any() else zero_points,
        groups,
    )


def _check_gptq_zeros(
    tensor: Tensor, zeros: np.ndarray, grouping: Grouping, is_v1: bool, keeps_every_zero: bool
) -> None:
    bits, zeros = grouping.bits, zeros[: tensor.shape[1] * 32 // grouping.bits]
    if grouping.is_symmetric and zeros.size and (zeros == (1 if is_v1 else -1)).all():
        right = "gptq_v2" if is_v1 else "gptq"
        raise ValueError(
            f"{tensor} holds the symmetric zero points of the format {right!r}, which the config "
            f"does not name. Set its checkpoint_format to {right!r}."
        )
    if is_v1 and not keeps_every_zero:
        fields = signed(tensor.array(), bits).reshape(-1, 32 // bits)
        if (fields[:, :-1] == 2 ** (bits - 1) - 1).any():
            refuse(
                "asymmetric GPTQ v1 with a zero point of 0",
                f"AutoGPTQ overwrites its neighbours in {tensor}, and the config's meta.quantizer "
                "does not name GPTQModel 0.9 or later, which keeps them",
            )


def _awq(weight: Tensor, parts: _Parts, scheme: Scheme) -> _Layer:
    scales = parts.needed("scales", "scale", *WIDE_SCALES)
    zeros = parts.needed("qzeros", "zero point", "I32")
    cols, words = weight.shape

    def shapes(x: Grouping) -> list[Shape]:
        return [(_group_count(x, cols), 8 * words), (_group_count(x, cols), words)]

    return _Layer(
        (weight, scales, zeros),
        (8 * words, cols),
        _fitting(scheme, weight, (scales, zeros), shapes),
        Words("awq", 4, cols),
        scales.array().T,
        lambda: Words("awq", 4, zeros.shape[0]).codes(zeros.array()),
    )


def _compressed(weight: Tensor, parts: _Parts, scheme: Scheme) -> _Layer:
    scales = parts.needed("weight_scale", "scale", *WIDE_SCALES)
    zeros = parts.optional("weight_zero_point", "zero point", "I32", "I8")
    groups = parts.optional("weight_g_idx", "group", "I32", "I64")
    is_packed, sizes, (rows, cols) = weight.dtype == "I32", None, weight.shape
    if is_packed:
        sizes = parts.needed("weight_shape", "shape", "I64", "I32")
        if sizes.shape != (2,) or (sizes.array() < 0).any():
            raise ValueError(f"The shape tensor {sizes} must hold the sizes [out, in].")
        rows, cols = map(int, sizes.array())
    # With one scale for the whole matrix, not even a packed layout packs the zero point.
    is_single = math.prod(scales.shape) == 1
    packs_zeros = (
        zeros is not None and zeros.dtype == "I32" and (len(zeros.shape) > 1 or not is_single)
    )

    def shapes(x: Grouping) -> list[Shape]:
        grid = scales.shape if is_single and x.size is None else (rows, _group_count(x, cols))
        of_zeros = (ceil_div(rows * x.bits, 32), *grid[1:]) if packs_zeros else grid
        return [grid, of_zeros, (cols,), (rows, ceil_div(cols * x.bits, 32) if is_packed else cols)]

    grouping = _fitting(scheme, weight, (scales, zeros, groups, weight), shapes)
    if not grouping.is_symmetric:
        parts.needed("weight_zero_point", "zero point", "I32", "I8")

    def zero_points() -> np.ndarray:
        assert zeros
        stored = np.atleast_2d(zeros.array())
        return signed(stored.T, grouping.bits)[:, :rows].T if packs_zeros else stored.astype(I8)

    return _Layer(
        tuple(filter(None, (weight, scales, zeros, groups, sizes))),
        (rows, cols),
        grouping,
        Words("rows", grouping.bits, cols),
        scales.array().reshape(1, 1) if is_single else scales.array(),
        zero_points if zeros else None,
        groups,
    )


def _group_count(grouping: Grouping, cols: int) -> int:
    return ceil_div(cols, grouping.size) if grouping.size else 1


def _fitting(
    scheme: Scheme,
    weight: Tensor,
    tensors: tuple[Tensor | None, ...],
    shapes: Callable[[Grouping], list[Shape]],
) -> Grouping:
    """The grouping that gives the tensors their shapes. The scales are the first of them."""

    def pairs(x: Grouping) -> list[tuple[Tensor, Shape]]:
        return [(tensor, shape) for tensor, shape in zip(tensors, shapes(x), strict=True) if tensor]

    known = sorted(
        scheme.groupings, key=lambda x: (-x.bits, x.size or math.inf, not x.is_symmetric)
    )
    fitting = [x for x in known if all(tensor.shape == shape for tensor, shape in pairs(x))]
    if not fitting:
        needs = (
            f"{x.bits} bits in groups of {x.size or 'a row'} need "
            + ", ".join(f"{list(shape)} for {y}" for y, shape in pairs(x) if y.shape != shape)
            for x in known[:4]
        )
        raise ValueError(f"The tensors of {weight} do not fit the config: {'; '.join(needs)}.")
    sizes = {x.size for x in fitting}
    if len(sizes) > 1 and min(shapes(fitting[0])[0], default=1) > 1:
        raise ValueError(
            f"The scales of {weight} fit groups of each of the config's sizes {sizes}."
        )
    if weight.dtype == "I32" and len({tuple(shapes(x)) for x in fitting}) > 1:
        raise ValueError(f"The tensors of {weight} fit both the config's 4 and its 8 bits.")
    return fitting[0]._replace(
        is_symmetric=any(x.is_symmetric for x in fitting),
        is_reordered=all(x.is_reordered for x in fitting),
    )


def _entry(key: str, layer: _Layer) -> Entry:
    weight, (rows, cols), size = layer.parts[0], layer.shape, layer.grouping.size
    format, order = _format(layer), _order(layer)
    grid = format.scales_shape(layer.shape)

    def values() -> np.ndarray:
        if weight.dtype == "I8" and not format.has_nibbles and order is None:
            return weight.array()
        out = np.empty((rows, ceil_div(cols, 1 + format.has_nibbles)), np.uint8)
        chunk = 8 * ceil_div(_CHUNK, 8 * max(cols, 1))
        for part in (slice(start, start + chunk) for start in range(0, rows, chunk)):
            codes = layer.words.codes(layer.words.part(weight.array(), part), order)
            if format.has_nibbles and weight.dtype == "I8" and ((codes < -8) | (codes > 7)).any():
                raise ValueError(f"{weight} does not fit the 4 bits that the config gives it.")
            out[part] = pack(codes) if format.has_nibbles else codes.view(np.uint8)
        return out if format.has_nibbles else out.view(I8)

    def for_each_block(of_groups: np.ndarray) -> np.ndarray:
        if size and format.block_cols and size > format.block_cols:
            of_groups = of_groups[:, np.arange(grid[1]) * format.block_cols // size]
        return np.broadcast_to(of_groups, grid)

    zeros = layer.zero_points
    array = packed_array(
        format,
        layer.shape,
        values,
        scales=Deferred(grid, layer.scales.dtype, lambda: for_each_block(layer.scales)),
        zero_points=zeros and Deferred(grid, I8, lambda: for_each_block(zeros())),
        order=None if order is None else Deferred.of(order[None]),
    )

    def on_device(put: Callable[[np.ndarray], jax.Array]) -> jax.Array:
        return prepared(layer.words, put(weight.array()), order)

    is_packed = weight.dtype == "I32" and rows * cols > 0
    return Entry(key, layer.parts, array, prepared_values=on_device if is_packed else None)


def _format(layer: _Layer) -> Format:
    """The format with the largest blocks that each lie within a group."""
    bits, size = layer.grouping.bits, layer.grouping.size
    if size is None or (size >= layer.shape[1] and f"int{bits}_1x{size}" not in FORMATS):
        return FORMATS[f"int{bits}_row"]
    if (name := f"int{bits}_1x{math.gcd(size, 128)}") not in FORMATS:
        refuse(f"integer weights in groups of {size}", "a group must be a multiple of 32, or a row")
    return FORMATS[name]


def _order(layer: _Layer) -> np.ndarray | None:
    """The columns sorted by group, or None if they are in that order already."""
    if layer.groups is None or (layer.groups.array() == -1).all():  # -1 marks it as unused.
        if layer.groups is None and layer.grouping.is_reordered and layer.scales.shape[1] > 1:
            raise ValueError(
                f"The config says that the columns of {layer.parts[0]} are reordered, but their "
                "g_idx tensor is missing. If the model has several shards, pass its folder."
            )
        return None
    groups = layer.groups.array()
    consecutive = np.arange(groups.size) // min(layer.grouping.size or groups.size, groups.size)
    if np.array_equal(groups, consecutive):
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], consecutive):
        refuse("groups of uneven size", f"{layer.groups} does not give each the config's size")
    return order
