"""The one description of a product: dense, scaled or grouped, with its weights and steps."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.node import Node, static, typed
from jaxgemm._portable import grouped
from jaxgemm._portable import product as dense
from jaxgemm._program.conversions import Dequantize
from jaxgemm._program.op import Op, Outputs, Run, type_name
from jaxgemm._program.routing import Gathered, Spread, groups_of_rows, take
from jaxgemm._program.series import Earlier, Series
from jaxgemm._program.steps.step import Step
from jaxgemm._program.symmetry import Symmetry
from jaxgemm._spec.axes import Axes, B, G, Labels, M, broadcast_size, swap_last_two
from jaxgemm._spec.formats import BF16, F32
from jaxgemm._spec.precision import Precision


class Weight(Node):
    """A product's second operand, with the Epilogue of its accumulator."""

    values: Any  # An Operand. The second factor of a weight's gradient may be Gathered too.
    labels: Labels = static()
    epilogue: Epilogue = Epilogue()

    def untransposed(self, operand: object, order: Labels) -> Self:
        labels = tuple(self.labels[axis] for axis in order) if self.values is operand else None
        return self.replace(labels=labels or self.labels)


class Product(Op[Outputs]):
    """Multiplies an input by each weight, and passes the accumulators through the steps.

    Axes have labels, as in einsum. With `group_sizes[B, G]`, consecutive rows along M form groups:
    either each has its own matrix of the weight, or M is summed to one matrix for each. A negative
    size counts as 0, and rows past the last group belong to none. B may broadcast from size 1.
    """

    inputs: tuple[Any, ...]  # One for all the weights, or one for each. They may be Gathered.
    weights: tuple[Weight, ...]
    input_labels: Labels = static()
    out_labels: Labels = static()
    dtype: np.dtype = static()
    precision: Precision = static()
    steps: tuple[Step, ...] = ()
    group_sizes: jax.Array | None = None
    kernel: str | None = static(default=None)
    # Training's weight gradient has scales that are powers of two, and may take a cheaper kernel.
    coarse_scales: bool = static(default=False)
    # This is the final dtype, where `dtype` is wider only for the sake of what follows.
    rounded_to: np.dtype | None = static(default=None)
    # It was JAX's, and goes back to XLA where that is quicker.
    yields: bool = static(default=False)
    spares_c: bool = static(default=False)  # Nothing else needs the Epilogue's `c`.
    is_gradient: bool = static(default=False)  # Its input is a cotangent. Only XLA's dot minds.
    spares_memory: bool = static(default=False)  # Its caller's bound has no room for a workspace.
    symmetry: Symmetry | None = static(default=None)  # It goes with no steps and no groups.
    # Whether it multiplies by the conjugate of each operand. Only a lowering rule sets this.
    conjugates: tuple[bool, bool] = static(default=(False, False))

    @classmethod
    def of(
        cls, a: object, b: object, axes: Axes, dtype: np.dtype, precision: Precision, **more: Any
    ) -> Self:
        """A product with one weight, whose Epilogue may be among the keywords."""
        weight = Weight(b, axes.rhs, more.pop("epilogue", None) or Epilogue())
        return cls((a,), (weight,), axes.lhs, axes.out, dtype, precision, **more)

    # With several weights, these four describe the last one's product.

    @property
    def lhs(self) -> Any:
        return self.inputs[-1]

    @property
    def rhs(self) -> Any:
        return self.weights[-1].values

    @property
    def epilogue(self) -> Epilogue:
        return self.weights[-1].epilogue

    @property
    def axes(self) -> Axes:
        return Axes(self.input_labels, self.weights[-1].labels, self.out_labels)

    @property
    def sizes(self) -> jax.Array:
        assert self.group_sizes is not None
        return self.group_sizes

    @property
    def final_dtype(self) -> np.dtype:
        return self.dtype if self.rounded_to is None else self.rounded_to

    @property
    def needs_mirroring(self) -> bool:
        """Whether mirroring may change the result by more than its rounding."""
        if (symmetry := self.symmetry) is None:
            return False
        return not (symmetry.is_gram and symmetry.survives(self.epilogue, self.out_labels))

    @property
    def sums_groups(self) -> bool:
        return self.group_sizes is not None and M not in self.out_labels

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = self.axes.sizes(self.lhs.shape, self.rhs.shape)
        if (groups := self.group_sizes) is not None:
            batch = broadcast_size(x.shape[0] for x in (self.lhs, self.rhs, groups))
            sizes |= {B: batch, G: groups.shape[1]}
        return tuple(sizes[label] for label in self.out_labels)

    @property
    def outputs(self) -> Outputs:
        outputs: Outputs = (typed(self.shape, self.dtype),)
        for step in self.steps:
            result, *more = step.outputs(outputs[0])
            outputs = result, *outputs[1:], *more
        return outputs

    def with_operands(self, lhs: object, rhs: object, **changes: object) -> Self:
        weight = self.weights[-1].replace(values=rhs)
        return self.replace(inputs=(lhs,), weights=(weight,), **changes)

    def with_epilogue(self, epilogue: Epilogue, **changes: object) -> Self:
        return self.replace(weights=(self.weights[-1].replace(epilogue=epilogue),), **changes)

    def of_weight(self, index: int) -> Self:
        """The product of that weight alone, with no steps."""
        inputs, weight = self.inputs[index % len(self.inputs)], self.weights[index]
        return self.replace(inputs=(inputs,), weights=(weight,), steps=())

    def untransposed(self, operand: object, order: Labels) -> Self | None:
        if self.group_sizes is not None:
            if self.sums_groups or operand is not self.rhs or order != (0, 1, 3, 2):
                return None
        elif self.inputs[1:]:  # Both products must stay alike.
            return None
        if self.inputs and operand is self.lhs:
            return self.replace(input_labels=tuple(self.input_labels[axis] for axis in order))
        weights = tuple(weight.untransposed(operand, order) for weight in self.weights)
        return self.replace(weights=weights) if any(operand is w.values for w in weights) else None

    def transposed(self) -> Self | None:
        """The product whose result is this one's `.mT`, or None if there is no such product."""
        if self.steps or self.epilogue.terms or self.symmetry or len(self.out_labels) < 2:
            return None
        if self.group_sizes is None:
            return self.replace(out_labels=swap_last_two(self.out_labels))
        is_symmetric = self.sums_groups and (type(self) is Product or self.coarse_scales)
        swapped = self.with_operands(self.rhs, self.lhs, conjugates=self.conjugates[::-1])
        return swapped if is_symmetric else None

    def mirrored(self, x: jax.Array) -> jax.Array:
        """Gives any symmetry of this product to an array that has the axes of its result."""
        return self.symmetry.mirrored(x, self.out_labels) if self.symmetry else x

    def expand(self, run: Run) -> Outputs:
        lhs, rhs, axes, sizes = self.lhs, self.rhs, self.axes, self.group_sizes
        if self.symmetry:
            return (self.mirrored(*run(self.replace(symmetry=None))),)
        lhs = lhs.conj() if self.conjugates[0] else lhs
        rhs = rhs.conj() if self.conjugates[1] else rhs
        if self.steps[1:]:
            result, *earlier = run(self.replace(steps=self.steps[:-1]))
            result, *more = self.steps[-1].compose(run, [lambda _: result], self.dtype)
            return result, *earlier, *more
        if self.steps:
            each = map(self.of_weight, range(len(self.weights)))
            accumulators = [functools.partial(product._accumulator, run) for product in each]
            return self.steps[0].compose(run, accumulators, self.dtype)
        if sizes is None:
            multiply = functools.partial(dense.product, lhs, rhs, axes, precision=self.precision)
            return (self.epilogue.after(multiply, self.dtype),)
        if Gathered in (type(lhs), type(rhs)):
            return run(self.with_operands(*(_copied(run, x) for x in (lhs, rhs))))
        if self.sums_groups and isinstance(lhs, Blocks):
            lhs, rhs = (run(Dequantize(x, BF16, transposed=True)) for x in (lhs, rhs))
            axes = Axes(swap_last_two(axes.lhs), swap_last_two(axes.rhs), axes.out)
            return run(Product.of(lhs, rhs, axes, self.dtype, self.precision, group_sizes=sizes))
        if not self.epilogue.or_none():
            return (grouped.product(lhs, rhs, sizes, axes, self.dtype, self.precision),)
        (out,), epilogue = run(self.with_epilogue(Epilogue(), dtype=F32)), self.epilogue
        groups = groups_of_rows(sizes[0], out.shape[1])
        if epilogue.bias is not None and epilogue.bias.ndim > out.ndim:  # It is `[1, G, 1, N]`.
            epilogue = epilogue.replace(bias=take(epilogue.bias[0, :, 0], groups)[None])
        is_in_a_group = groups[None, :, None] < sizes.shape[1]
        return (jnp.where(is_in_a_group, epilogue.apply(out), 0).astype(self.dtype),)

    def _accumulator(self, run: Run, dtype: np.dtype, **changes: object) -> jax.Array:
        epilogue = self.epilogue.replace(**changes)
        dtype = self.dtype if self.yields else dtype  # JAX's own code rounded it first, too.
        return run(self.with_epilogue(epilogue, dtype=dtype, rounded_to=self.dtype))[0]

    def __str__(self) -> str:
        """Tuning caches are keyed on this text, so a change needs a new cache version."""
        axes, parts = self.axes, ["coarse_scales"] * self.coarse_scales
        letters = {label: chr(97 + i) for i, label in enumerate(dict.fromkeys(sum(axes, ())))}
        name = "{},{}->{}".format(*("".join(map(letters.__getitem__, labels)) for labels in axes))
        if self.group_sizes is not None:
            name = "grouped outer product" if self.sums_groups else "grouped product"
            parts = [type_name(self.group_sizes), *["rhs_is_nk"] * (axes.rhs[-1:] == axes.summed)]
        terms = [f"{k} {type_name(x)}" for w in self.weights for k, x in w.epilogue.terms.items()]
        parts = [*terms, *filter(None, [self.epilogue.activation]), *parts, *map(str, self.steps)]
        parts += ["symmetric"] * bool(self.symmetry)
        parts += [f"precision {self.precision}"] * (self.precision != lax.Precision.DEFAULT)
        names = (
            "conjugate " * conjugates
            + (f"gathered {type_name(x.types)}" if type(x) is Gathered else type_name(x))
            for x, conjugates in zip((self.lhs, self.rhs), self.conjugates, strict=True)
        )
        return ", ".join([f"{name}: {' x '.join(names)} -> {self.dtype}", *parts])


def _copied(run: Run, x: Operand | Gathered) -> Operand:
    if not isinstance(x, Gathered):
        return x
    return jax.tree.map(lambda leaf: run(Spread(leaf, x.tokens)), x.source)


class Chain(Op[Outputs]):
    """A product whose input is the result of the Op before it: a Series that has derivatives."""

    title = "chain"

    first: Op[Outputs]
    then: Product  # It has no inputs of its own.

    @property
    def outputs(self) -> Outputs:
        return self.then.replace(inputs=self.first.outputs).outputs

    @property
    def series(self) -> Series:
        then = self.then.replace(inputs=Earlier.results(0, self.first.outputs))
        return Series((self.first, then), Earlier.results(1, self.outputs))

    def expand(self, run: Run) -> Outputs:
        return run(self.then.replace(inputs=run(self.first)))

    def untransposed(self, operand: object, order: Labels) -> Self | None:
        first, then = (op.untransposed(operand, order) for op in (self.first, self.then))
        changed = self.replace(first=first or self.first, then=then or self.then)
        return changed if first or then else None
