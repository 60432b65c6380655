"""Turns each way of writing a product into labelled axes, checking the shapes on the way."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

from jax.sharding import NamedSharding, PartitionSpec
from opt_einsum import parser

from jaxgemm._spec.axes import Axes, DimensionNumbers, Labels, dot_general_order
from jaxgemm._spec.errors import ShapeError

Shape = tuple[int, ...]
OutSharding = NamedSharding | PartitionSpec | None


@functools.lru_cache(maxsize=1024)
def matmul_axes(a: Shape, b: Shape) -> Axes:
    if not a or not b:
        raise ValueError(
            f"matmul needs operands with at least one axis, but the shapes are {a} and {b}. "
            "Multiply by a scalar with `*`."
        )
    summed_in_b = b[max(len(b) - 2, 0)]
    if a[-1] != summed_in_b:
        raise ShapeError(
            f"matmul cannot multiply shapes {a} and {b}: it sums over {a[-1]} elements of the "
            f"first and {summed_in_b} of the second. For a weight stored [N, K], pass `w.mT`."
        )
    row, col = "m" * (len(a) > 1), "n" * (len(b) > 1)
    return einsum_axes(f"...{row}k,...k{col}->...{row}{col}", a, b, name="matmul")


def dot_general_axes(numbers: DimensionNumbers, a: Shape, b: Shape) -> Axes:
    try:
        (a_summed, b_summed), (a_batch, b_batch) = ([_indices(x) for x in pair] for pair in numbers)
    except (TypeError, ValueError):
        raise TypeError(
            "dimension_numbers must be ((lhs_contracting, rhs_contracting), (lhs_batch, "
            f"rhs_batch)), not {numbers!r}."
        ) from None
    problem = f"dot_general with dimension_numbers {numbers} cannot take shapes {a} and {b}"
    for paired, shape in ((a_summed + a_batch, a), (b_summed + b_batch, b)):
        if len(set(paired)) < len(paired) or not all(0 <= axis < len(shape) for axis in paired):
            raise ShapeError(f"{problem}: axes {paired} must be distinct and in [0, {len(shape)}).")
    for kind, in_a, in_b in (("contracting", a_summed, b_summed), ("batch", a_batch, b_batch)):
        a_sizes, b_sizes = [a[axis] for axis in in_a], [b[axis] for axis in in_b]
        if a_sizes != b_sizes:
            raise ShapeError(f"{problem}: the {kind} sizes {a_sizes} and {b_sizes} must be equal.")

    partner = dict(zip(b_summed + b_batch, a_summed + a_batch, strict=True))
    lhs = tuple(range(len(a)))
    rhs = tuple(partner.get(axis, len(a) + axis) for axis in range(len(b)))
    return Axes(lhs, rhs, dot_general_order(lhs, rhs, a_batch))


def _indices(axes: Iterable[int] | int) -> Labels:
    return tuple(map(operator.index, axes if isinstance(axes, Iterable) else [axes]))


def einsum_axes(subscripts: str, a: Shape, b: Shape, name: str = "einsum") -> Axes:
    (lhs, rhs), out = einsum_labels(subscripts, (a, b), name)
    return Axes(lhs, rhs, out)


def einsum_labels(
    subscripts: str, shapes: Sequence[Shape], name: str = "einsum"
) -> tuple[tuple[Labels, ...], Labels]:
    """Each operand's labels as written, where one may repeat or be alone, and the result's.

    An axis of size 1 that broadcasts gets a label of its own, as if it were summed away.
    """
    try:
        inputs, out, _ = parser.parse_einsum_input((subscripts, *shapes), shapes=True)
    except (ValueError, IndexError) as error:  # The latter is for more terms than operands.
        reason = error if isinstance(error, ValueError) else "Each operand needs one term."
        raise ValueError(
            f"einsum cannot read {subscripts!r} for {len(shapes)} operand(s). {reason} Subscripts "
            "for two operands look like 'bij,jk->bik'."
        ) from None
    for term, shape in zip(inputs.split(","), shapes, strict=True):
        if len(term) != len(shape):
            raise ValueError(f"The subscripts {term!r} do not fit an operand of shape {shape}.")
    if "," in out:
        raise ValueError(f"einsum has one result, but {subscripts!r} names several.")

    sized = list(zip(inputs.replace(",", ""), itertools.chain(*shapes), strict=True))
    sizes: dict[str, int] = {}
    for letter, size in sized:
        if size != 1 and sizes.setdefault(letter, size) != size:
            # The parser writes an ellipsis out in letters that the caller has not used.
            what = f"the axes {letter!r}" if letter in subscripts else "their batch axes"
            raise ShapeError(
                f"{name} cannot take shapes {' and '.join(map(str, shapes))}: {what} have sizes "
                f"{sizes[letter]} and {size}, which must be equal or 1."
            )
    labels = [i if size == 1 and x in sizes else x for i, (x, size) in enumerate(sized)]
    # They are numbered in the alphabet's order, in which `jnp.einsum` gives XLA the summed axes.
    number = {label: position for position, label in enumerate(sorted(set(labels), key=str))}
    numbers = map(number.__getitem__, labels)
    terms = tuple(tuple(itertools.islice(numbers, len(shape))) for shape in shapes)
    return terms, tuple(number[label] for label in out)
