"""One product as the tuner and `explain` see it."""

from typing import Any, NamedTuple

import jax
from jax import lax

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.order import Gathered
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit.product import Arrays
from jaxgemm._cuda.plan.product import Product


class Job(NamedTuple):
    product: Product
    types: Arrays  # With a ShapeDtypeStruct for each leaf.
    gpu: Gpu
    forced: str | None

    @property
    def is_of_a_layer(self) -> bool:
        """Then its operands follow rules that random ones would not."""
        product = self.product
        return bool(product.step or product.sums_groups_of_blocks) or product.gathers is not None

    @property
    def is_tunable(self) -> bool:
        sizes = (size for leaf in jax.tree.leaves(self.types) for size in leaf.shape)
        is_free = self.forced is None and not self.is_of_a_layer
        return is_free and all(isinstance(size, int) and size for size in sizes)

    @property
    def description(self) -> str:
        """Tuning caches are keyed on it, so a change needs a new cache version."""
        product, (lhs, rhs, epilogue, sizes, _) = self.product, self.types
        axes = product.axes
        letters = {label: chr(97 + i) for i, label in enumerate(dict.fromkeys(sum(axes, ())))}
        name = "{},{}->{}".format(*("".join(map(letters.__getitem__, labels)) for labels in axes))
        parts = ["coarse_scales"] * product.coarse_scales
        if product.is_grouped:
            name = "grouped outer product" if product.sums_groups else "grouped product"
            parts = [_type(sizes), *["rhs_is_nk"] * (axes.rhs[-1:] == axes.summed)]
        if epilogue:
            terms = [f"{name} {_type(term)}" for name, term in epilogue.terms.items()]
            parts[:0] = [*terms, *filter(None, [epilogue.activation])]
        parts += [str(product.step)] * bool(product.step)
        if product.precision != lax.Precision.DEFAULT:
            parts.append(f"precision {product.precision}")
        return ", ".join([f"{name}: {_type(lhs)} x {_type(rhs)} -> {product.out.dtype}", *parts])


def _type(x: Any) -> str:
    shape = f"[{','.join(map(str, x.shape))}]"
    if not isinstance(x, Blocks):
        return f"{'gathered ' * isinstance(x, Gathered)}{x.dtype}{shape}"
    scales = "" if x.scales.dtype == x.format.scale_dtypes[0] else f" with {x.scales.dtype} scales"
    zero_points = "" if x.zero_points is None else " with zero points"
    return f"{'prepared ' * x.prepared}{x.format}{shape}{scales}{zero_points}"
