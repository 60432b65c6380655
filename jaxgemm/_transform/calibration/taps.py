"""Describes what a product feeds to each of a weight's matrices."""

import dataclasses
import math
from collections.abc import Hashable, Sequence

from jaxgemm._spec.axes import G, positions
from jaxgemm._transform.calibration.locations import Index, Location, locate_weights
from jaxgemm._transform.graph import Path, Value
from jaxgemm._transform.packing import Packing
from jaxgemm._transform.products import Product, origin_of
from jaxgemm._transform.rewriting import Trace


@dataclasses.dataclass(frozen=True)
class Tap:
    """A product's data, as groups of rows that each meet one matrix of the weight.

    Equal taps read the same numbers, as those of Q, K and V do, so only one of them is recorded.
    """

    product: Product = dataclasses.field(compare=False)
    origins: Hashable  # These are the data's, and those of any group sizes.
    shape: tuple[int, ...]  # The data broadcasts to it.
    order: tuple[int, ...]  # The data's axes: those of the groups, of the rows, and the summed.
    matrices: Index  # Which matrix each group meets.
    columns: Index  # Which of a matrix's inputs each element of a row is.


Use = tuple[Product, Location]


def uses_in(trace: Trace) -> dict[Path, list[Use]]:
    """Each parameter's products, with the part of it that they multiply."""
    locations, found = locate_weights(trace.graph), dict[Path, list[Use]]()
    for product in trace.products:
        if location := locations.get(product.weight):
            found.setdefault(product.parameter.path, []).append((product, location))
    return found


def taps_of(uses: Sequence[Use], packing: Packing) -> tuple[Tap, ...]:
    return tuple(dict.fromkeys(filter(None, (_tap(*use, packing) for use in uses))))


def _tap(product: Product, location: Location, packing: Packing) -> Tap | None:
    """None if the product does not multiply its data by the matrices that `packing` makes."""
    lhs, rhs, _ = axes = product.axes
    whole, sizes = product.parameter.shape, dict(zip(rhs, location.view.shape, strict=True))
    inputs = [axis % len(whole) for axis in packing.in_axes]
    leading = packing.leading_axes(len(whole))
    shared = [label for label in axes.shared if sizes[label] > 1]
    groups, summed = (
        positions([G] if product.group_sizes else shared, rhs),
        positions(axes.summed, rhs),
    )
    outputs = [axis for axis in range(len(rhs)) if axis not in groups + summed]
    if (
        not location.stored_axes(summed).issubset(inputs)
        or not (location.stored_axes([*groups, *outputs]) | location.scaled_axes).isdisjoint(inputs)
        or not location.stored_axes(outputs).isdisjoint(leading)
    ):
        return None
    data = product.blocks.shape if product.blocks else product.x.aval.shape
    shape = tuple(sizes[x] if x in shared else size for x, size in zip(lhs, data, strict=True))
    if not math.prod(shape):
        return None
    rows = [label for label in lhs if label not in (*shared, *axes.summed)]
    return Tap(
        product,
        tuple(_origin(x) for x in (product.x, product.group_sizes) if x),
        shape,
        positions([*shared, *rows, *axes.summed], lhs),
        location.flat_index(groups, leading, whole),
        location.flat_index(summed, inputs, whole),
    )


def _origin(x: Value) -> Hashable:
    """Each grouped product adds a batch axis to its operands for itself."""
    if x.producer and x.producer.name == "broadcast_in_dim":
        return _origin(x.producer.inputs[0]), x.aval, x.producer.params["broadcast_dimensions"]
    return origin_of(x)
