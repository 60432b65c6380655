"""The head's products, for one chunk of tokens and one slab of the vocabulary."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.node import Node, static
from jaxgemm._arrays.resize import resized
from jaxgemm._program.loss.pieces import BLOCK, Index, taken
from jaxgemm._program.op import Outputs, Run
from jaxgemm._program.product import Product
from jaxgemm._program.recipe import Recipe
from jaxgemm._program.softmax import Objective, Totals, first_largest
from jaxgemm._program.steps.exponentials import Exponentials, Exponentiated
from jaxgemm._spec.axes import Axes, K, Labels, M, N
from jaxgemm._spec.formats import BF16, F32, I32
from jaxgemm._spec.precision import Precision

# An operand, with the labels of its axes: M for tokens, K for features and N for the vocabulary.
Labelled = tuple[Operand, Labels]


class Head(Node):
    """`logits = factor * (x @ w) + bias`. A frozen weight always has a row for each logit."""

    w: Operand
    bias: jax.Array | None
    factor: jax.Array | None
    labels: Labels = static()  # These are the labels of w's last two axes.

    @property
    def size(self) -> int:
        return self.w.shape[self.labels.index(N) - 2]

    def columns(self, start: Index, count: int) -> Self:
        def cut(x: jax.Array, axis: int, block: int) -> jax.Array:
            return taken(x, start // block, -(-count // block), axis)

        return self if count == self.size else self._mapped(cut)

    def padded(self, count: int) -> Self:
        def pad(x: jax.Array, axis: int, block: int) -> jax.Array:
            return resized(x, (*x.shape[:axis], -(-count // block), *x.shape[axis + 1 :]))

        return self if count == self.size else self._mapped(pad)

    def _mapped(self, function: Callable[[jax.Array, int, int], jax.Array]) -> Self:
        """`function` gets each leaf, its axis of logits, and how many logits share an entry."""
        w, bias = self.w, None if self.bias is None else function(self.bias, 0, 1)
        if not isinstance(w, Blocks):
            return self.replace(w=function(w, self.labels.index(N), 1), bias=bias)
        if w.tensor_scale is not None and w.has_row_tensor_scale:
            w = w.replace(tensor_scale=function(w.tensor_scale, 0, 1))
        scaled = w.map_scales(lambda x: function(x, 0, w.format.block_rows))
        return self.replace(w=scaled.replace(values=function(w.values, 0, 1)), bias=bias)


class Method(NamedTuple):
    """How the products run."""

    objective: Objective
    recipe: Recipe | None
    precision: Precision
    operand_dtype: np.dtype  # The dense operands of the logits have this one.
    allows_fp8: bool  # Whether the fused route keeps its exponentials in block FP8.
    is_fused: bool | None = None  # This names the route, once `CrossEntropy.routed` has chosen it.
    vocabulary_axes: tuple[str, ...] = ()  # These mesh axes split the vocabulary.
    yields: bool = True  # XLA may compute plain logits, unless a backward pass needs the same ones.
    spares_memory: bool = False  # `CrossEntropy.expand` passes its own on to the products.

    @property
    def dtype(self) -> np.dtype:
        """Of the dense operands of the gradients' products, for which float16 lacks the range."""
        return F32 if self.operand_dtype == F32 else BF16

    @property
    def quantizes(self) -> bool:
        return self.allows_fp8 and bool(self.is_fused)

    @property
    def unit(self) -> int:
        """The kernels need aligned rows of logits, and FP8 needs whole blocks."""
        return BLOCK if self.quantizes else 8

    def padded_size(self, size: int) -> int:
        is_short = isinstance(size, int) and size < 8 * BLOCK
        return size if size % self.unit == 0 else size + -size % (self.unit if is_short else BLOCK)


class Softmax(NamedTuple):
    """What the gradients' products need of the first one."""

    values: Operand  # These are the fused route's exponentials, or the plain one's logits.
    offsets: jax.Array | None = None


class Tokens(NamedTuple):
    """Every array has the tokens' axes and one more."""

    x: jax.Array
    labels: jax.Array  # A token that does not count has -1.
    weights: jax.Array | None = None
    is_bare: jax.Array | None = None  # See `Objective`.
    totals: Totals | None = None  # A backward pass has those of the forward pass.
    softmax: Softmax | None = None  # Only a chunk has this, once it is computed or was saved.


class Slab(NamedTuple):
    """Some consecutive columns of the head, in the forms that the products read."""

    run: Run
    method: Method
    head: Head  # It is padded, and in the form for the logits.
    for_dx: Head
    start: Index  # This is its first column's index in the whole vocabulary.
    width: int  # This leaves out the padding.
    mean_column: jax.Array | None = None  # It is a row, and may be that of a sample of columns.

    @classmethod
    def of(
        cls, run: Run, method: Method, head: Head, start: Index, for_logits: bool, for_dx: bool
    ) -> "Slab":
        """A recipe quantizes only the forms of the weight that are asked for."""
        width, recipe = head.size, method.recipe
        head = head.padded(method.padded_size(width))
        forms = {K: head, N: head}  # Each product needs blocks along the axis that it sums.
        if not isinstance(w := head.w, Blocks):
            forms[K] = head.replace(w=w.astype(method.operand_dtype))
            forms[N] = head.replace(w=w.astype(method.dtype))
            summed = (K,) * for_logits + (N,) * (for_dx and method.quantizes)
            if recipe and (along := [x for x in reversed(head.labels) if x in summed]):
                blocks = run(recipe.weight(w, tuple(int(x != head.labels[-1]) for x in along)))
                for label, each in zip(along, blocks, strict=True):
                    forms[label] = head.replace(w=each, labels=(N, K) if label == K else (K, N))
        slab = cls(run, method, forms[K], forms[N], start, width)
        # See `fused.logit_gradients`. Only smoothing needs the true mean.
        smooths = method.objective.label_smoothing
        if not (for_dx and method.is_fused and (smooths or not method.quantizes)):
            return slab
        count = width if smooths else jax.core.min_dim(BLOCK, width)
        sample = forms[N] if smooths else forms[N].columns(0, count)
        ones = jnp.ones((1, sample.size), BF16)
        total = slab.multiply((ones, (M, N)), (sample.w, sample.labels), (M, K), F32)
        return slab._replace(mean_column=total / jnp.asarray(count, F32))

    def rows(self, x: jax.Array) -> Operand:
        recipe, dtype = self.method.recipe, self.method.operand_dtype
        return x.astype(dtype) if recipe is None else self.run(recipe.rows(x))[0]

    def logits(self, rows: Operand, dtype: np.dtype, head: Head | None = None) -> Product:
        head = head or self.head
        terms = jax.tree.map(lambda x: x.reshape(1, -1), Epilogue(head.factor, bias=head.bias))
        axes = Axes((M, K), head.labels, (M, N))
        return self._product(rows, head.w, axes, dtype, epilogue=terms)

    def own_labels(self, labels: jax.Array) -> jax.Array:
        """Each label's column in this slab, or -1."""
        own = labels - jnp.asarray(self.start, I32)
        return jnp.where((own >= 0) & (own < jnp.asarray(self.width, I32)), own, -1)

    def step(self, labels: jax.Array) -> Exponentials:
        return Exponentials(self.own_labels(labels), self.width, self.method.objective)

    def totals(self, outputs: Outputs, own: jax.Array) -> Totals:
        """Those of this slab on all devices, from the outputs of the step with those labels."""
        _, maxima, argmaxima, others, label, logit_sums = Exponentiated(*outputs)
        if maxima is not None and argmaxima is not None:
            indices = jnp.concatenate([argmaxima, jnp.where(own >= 0, own, argmaxima)], -1)
            pair = jnp.concatenate([maxima, jnp.where(own >= 0, label, -jnp.inf)], -1)
            maxima, argmaxima = first_largest(pair, indices + jnp.asarray(self.start, I32))
        totals = Totals(others, label, logit_sums, maxima, argmaxima)
        return totals.across(self.method.vocabulary_axes)

    def multiply(
        self, a: Labelled, b: Labelled, out: Labels, dtype: np.dtype, **more: object
    ) -> jax.Array:
        return self.run(self._product(a[0], b[0], Axes(a[1], b[1], out), dtype, **more))[0]

    def _product(
        self, a: Operand, b: Operand, axes: Axes, dtype: np.dtype, **more: object
    ) -> Product:
        product = Product.of(a, b, axes, dtype, self.method.precision, **more)
        return product.replace(spares_memory=self.method.spares_memory)
