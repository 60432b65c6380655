"""The Op of the loss. It gives the losses, the gradients of their weighted sum, or both at once."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.node import static, typed
from jaxgemm._program.conversions import Quantize
from jaxgemm._program.loss.gradients import Gradients
from jaxgemm._program.loss.head import Head, Method, Softmax, Tokens
from jaxgemm._program.loss.pieces import BUDGET, LEAST_BUDGET, LEAST_GPU_BUDGET, Pieces, Sizes
from jaxgemm._program.loss.saving import PARTS, Footprint, Saving
from jaxgemm._program.loss.sweep import Portion, Sweep
from jaxgemm._program.op import Op, Repeated, Run, parts_of, repeated, type_name
from jaxgemm._program.product import Product
from jaxgemm._program.softmax import Totals
from jaxgemm._spec.axes import K, Labels, N
from jaxgemm._spec.formats import BF16, F16, F32, FP8_ROWS, I32


def fusing_pays(tokens: int, features: int, vocabulary: int) -> bool:
    """Whether the fused route is quicker than passes over the logits, be they ours or XLA's.

    It spares those passes, but has more launches, and passes over x and both gradients. The prices
    are an H100's microseconds on every device, so that all of them compute the same thing.
    """
    if any(map(jax.export.is_symbolic_dim, (features, vocabulary))):
        return True
    each = 4.7e-6 * vocabulary - 7e-6 * features
    if jax.export.is_symbolic_dim(tokens):
        return each > 0
    return tokens * each > 38 + 0.4e-6 * features * vocabulary


class Kernels(enum.Enum):
    """Those that run it. Each value is the bytes for a logit, and for a feature of a token."""

    NONE = 20, 32  # A CPU multiplies float32 copies of its operands, and transposes those.
    PRODUCTS = 12.3, 16
    EXPONENTIATING = 2.3, 12


class Results(NamedTuple):
    softmax: tuple[Softmax, ...]  # It comes first, so that a mesh's splits never move it.
    losses: jax.Array
    total: jax.Array | None  # With weights, this is the weighted sum of the losses.
    totals: Totals
    gradients: Gradients  # The weight's is `[d, V]`, and the bias's and factor's are float32.


class CrossEntropy(Op[Results]):
    """Each array's first `batch_axes` axes are those of `vmap`. The head's may have size 1."""

    head: Head
    tokens: Tokens
    method: Method = static()
    # Whether temporary memory must not grow with the tokens. Otherwise it is 2 bytes a logit.
    is_bounded: bool = static()
    spares_memory: bool = static()  # If not, it may take as much memory as JAX does.
    wanted: tuple[str, ...] = static(default=())  # These name the gradients to compute.
    # A forward pass has those portions of the softmax among its results, and a backward one here.
    saving: Saving = static(default=Saving())
    saved: tuple[Softmax, ...] = ()
    batch_axes: int = static(default=0)
    kernels: Kernels = static(default=Kernels.NONE)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.tokens.x.shape[: self.batch_axes]

    @property
    def token_count(self) -> int:
        return math.prod(self.tokens.x.shape[self.batch_axes : -1])

    @property
    def saves(self) -> bool:
        return bool(self.saving.ends) and not self.wanted

    @property
    def is_large(self) -> bool:
        return fusing_pays(self.token_count, self.tokens.x.shape[-1], self.head.size)

    @property
    def may_keep_logits(self) -> bool:
        """Whether a GPU may hold all of them in float32, and their gradient."""
        size = self.token_count * self.head.size * (4 + self.method.dtype.itemsize)
        return not self.spares_memory or (isinstance(size, int) and size <= LEAST_GPU_BUDGET)

    @property
    def routed(self) -> Self:
        """The Op with its route. It is chosen as late as can be, from one device's sizes."""
        method = self.method
        # Smoothing lowers every logit's gradient alike, unless a softcap's derivative follows.
        is_uneven = method.objective.softcap and method.objective.label_smoothing
        # Where the plain route would compute its logits twice, it is the slower one at any size.
        is_quicker = self.is_large or not (self.is_bounded or self.may_keep_logits)
        pays = (is_quicker and not is_uneven) or not (self.wanted or self.saves)
        is_fused = method.dtype == BF16 and pays
        is_open = method.is_fused is None
        return self.replace(method=method._replace(is_fused=is_fused)) if is_open else self

    def _gradient_dtype(self, x: jax.Array) -> np.dtype:
        """float16 has too little range for gradients that have not met their loss scale yet."""
        return self.method.dtype if x.dtype == F16 and not self.tokens.totals else x.dtype

    @property
    def outputs(self) -> Results:
        (*tokens, features), batch, size = self.tokens.x.shape, self.batch_shape, self.head.size
        objective, column = self.method.objective, typed((*tokens, 1), F32)
        largest = (column, typed(column.shape, I32)) if objective.finds_argmax else (None, None)
        totals = Totals(column, column, column if objective.label_smoothing else None, *largest)
        softmax = tuple(map(self._softmax_type, self.saving.shapes((*tokens,)) * self.saves))
        x, w = map(self._gradient_dtype, (self.tokens.x, jax.tree.leaves(self.head.w)[0]))
        every = {
            "x": typed(self.tokens.x.shape, x),
            "w": typed((*batch, features, size), w),
            "bias": typed((*batch, size), F32),
            "factor": typed(batch, F32),
        }
        total = None if self.tokens.weights is None else typed(batch, F32)
        gradients = Gradients(**{name: every[name] for name in self.wanted})
        return Results(softmax, column, total, totals, gradients)

    def _softmax_type(self, tokens: tuple[int, ...]) -> Softmax:
        matrix = typed((*tokens, self.method.padded_size(self.head.size)), F32)
        if not self.method.is_fused:
            return Softmax(matrix)
        blocks = Quantize(matrix, FP8_ROWS, "nearest").outputs[0]
        values = blocks if self.method.quantizes else typed(matrix.shape, BF16)
        return Softmax(values, typed((*tokens, 1), F32))

    def portion_ends(
        self, wanted: tuple[str, ...], as_planned: Callable[[Self], Self]
    ) -> tuple[int, ...]:
        """How this forward pass can save the softmax for those gradients, within its bound."""
        method, x, w = self.method, self.tokens.x, self.head.w
        if not method.is_fused:
            return (PARTS,) * self.may_keep_logits
        sizes = self.token_count, x.shape[-1], self.head.size
        if not self.spares_memory or any(map(jax.export.is_symbolic_dim, sizes)):
            return (PARTS,)
        # Without a kernel for the exponentials, their float32 logits leave no room for them.
        if (planned := as_planned(self)).kernels is not Kernels.EXPONENTIATING:
            return (PARTS,) * self.may_keep_logits
        dw = None if isinstance(w, Blocks) or "w" not in wanted else w.dtype
        copies = planned._bytes_of_copies(dw)
        is_wide = x.dtype != BF16 or bool(method.objective.label_smoothing)
        return Footprint(*sizes, method.quantizes, copies, is_wide, dw.itemsize if dw else 0).ends()

    def __str__(self) -> str:
        text = f"cross-entropy: {type_name(self.tokens.x)} x {type_name(self.head.w)}"
        text += f", with the gradients of {', '.join(self.wanted)}" * bool(self.wanted)
        text += ", through float32 logits" * (not self.method.is_fused)
        text += ", from the saved softmax" * self._uses_saved_softmax
        text += ", saving the softmax" * self._saves_softmax
        if self._portions[1:]:
            counts = (str(x.length) for x in self._portions if x.saves or x.saved)
            text += f" of {' + '.join(counts)} tokens"
        return f"{text}; {self._pieces.chunk} tokens and {self._pieces.slab} logits at a time"

    def untransposed(self, operand: object, order: Labels) -> Self | None:
        if operand is not self.head.w or order != (1, 0):
            return None
        return self.replace(head=self.head.replace(labels=self.head.labels[::-1]))

    def on_gpu(self, fuses: Callable[[Op], bool]) -> Self:
        def is_fused(part: Op) -> bool:
            if isinstance(part, Repeated):
                return not part.times or is_fused(part.op)
            return not (isinstance(part, Product) and part.steps) or fuses(part)

        op = self.routed.replace(kernels=Kernels.EXPONENTIATING)
        has_kernel = op.method.is_fused and all(map(is_fused, parts_of(op)))
        return op if has_kernel else op.replace(kernels=Kernels.PRODUCTS)

    @property
    def _has_work(self) -> bool:
        return 0 not in self.tokens.labels.shape

    # In plain JAX the products copy their operands, so there the softmax is computed again instead.

    @property
    def _saves_softmax(self) -> bool:
        return self.saves and self.kernels is not Kernels.NONE

    @property
    def _uses_saved_softmax(self) -> bool:
        return bool(self.saved) and self.kernels is not Kernels.NONE

    @property
    def _portions(self) -> tuple[Portion, ...]:
        saving = self.saving if self.kernels is not Kernels.NONE else Saving()
        first, portions = 0, []
        for i, shape in enumerate(saving.shapes(self.tokens.x.shape[self.batch_axes : -1])):
            saved = self.saved[i] if self.saved else None
            portions.append(Portion(first, math.prod(shape), self.saves, saved))
            first += math.prod(shape)
        rest = self.token_count - first
        return (*portions, Portion(first, rest)) if rest != 0 or not portions else tuple(portions)

    @property
    def _pieces(self) -> Pieces:
        w, x, size, count = self.head.w, self.tokens.x, self.head.size, self.token_count
        dx, dw = self._gradient_dtype(x), None
        if not isinstance(w, Blocks) and "w" in self.wanted:
            dw = self._gradient_dtype(w)
        is_tight = not self.may_keep_logits or (self.spares_memory and self.kernels is Kernels.NONE)
        is_whole = self.kernels is Kernels.EXPONENTIATING or not is_tight
        dw_sum, last = dw if dw is not None and dw.itemsize == 2 else F32, self._portions[-1]
        if last.saved or (self._saves_softmax and is_whole):
            return Pieces(max(x.length for x in self._portions), size, dx, dw_sum, dw)
        budget: float = BUDGET
        if is_tight and not self.is_bounded and not jax.export.is_symbolic_dim(n := count * size):
            # A softmax that is saved takes nearly all of the 2 bytes.
            is_alone = self.kernels is not Kernels.NONE and not self._saves_softmax
            least = LEAST_GPU_BUDGET if is_alone else LEAST_BUDGET
            budget = min(max(n * (0.25 if self._saves_softmax else 1.9), least), budget)
        of_logit, of_feature = self.kernels.value
        if self.kernels is not Kernels.NONE and not (self.wanted or self.saves):
            of_logit = 0.1 + F32.itemsize * (self.kernels is Kernels.PRODUCTS)
        copies = self._bytes_of_copies(dw)
        costs = of_logit, of_feature, copies
        sizes = Sizes(count, x.shape[-1], size, budget, *costs, dx, dw, bool(self.tokens.totals))
        if self._uses_saved_softmax:
            return sizes._replace(tokens=last.length).in_chunks(size, copies, dw_sum)
        return sizes.in_chunks(size) if self._saves_softmax else sizes.pieces()

    def _bytes_of_copies(self, dw: np.dtype | None) -> int:
        """The temporary memory that one element of the weight takes."""
        w, method, size = self.head.w, self.method, self.head.size
        if self.kernels is Kernels.NONE:
            return 10 + 8 * (dw is not None) + 6 * (isinstance(w, Blocks) or bool(method.recipe))
        is_padded = method.padded_size(size) != size or self.tokens.x.shape[-1] % 8 != 0
        decoded = 2 * (self.kernels is Kernels.PRODUCTS)
        if isinstance(w, Blocks):
            return method.dtype.itemsize + is_padded + decoded
        cast = method.dtype.itemsize * (w.dtype != method.dtype and not method.quantizes)
        padded = w.dtype.itemsize * (1 + (dw is not None)) * is_padded
        # A recipe has two forms of the weight, or else one and a kernel's workspace for it.
        forms = 2 + (decoded or not method.quantizes)
        return cast + forms * bool(method.recipe) + padded

    def expand(self, run: Run) -> Results:
        if not self._has_work:
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.outputs)
        if self.method.is_fused is None:
            return self.routed.expand(run)
        if self.batch_axes:
            return self._for_each_batch_element(run)
        tokens, saved = jax.tree.map(_as_matrix, (self.tokens, self.saved))
        method = self.method._replace(spares_memory=self.spares_memory)
        portions = self.replace(saved=saved)._portions
        sweep = Sweep(self.head, tokens, method, self._pieces, self.wanted, portions)
        totals, softmax, (dx, dw, dbias, dfactor) = sweep.over_slabs(run)
        assert totals
        losses = self.method.objective.losses(totals, tokens.is_bare)
        losses = jnp.where(tokens.labels >= 0, losses, 0)
        total = None if tokens.weights is None else (losses * tokens.weights).sum()
        dw = dw.T if dw is not None and self.head.labels == (N, K) else dw
        if not softmax:  # Nothing reads these, so XLA never makes them.
            softmax = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.outputs.softmax)
        results = Results(softmax, losses, total, totals, Gradients(dx, dw, dbias, dfactor))
        return jax.tree.map(lambda x, y: x.reshape(y.shape).astype(y.dtype), results, self.outputs)

    def _for_each_batch_element(self, run: Run) -> Results:
        def of_element(index: jax.Array) -> Results:
            own = jax.tree.map(lambda x: x[0 if x.shape[0] == 1 else index], self)
            return own.replace(batch_axes=self.batch_axes - 1).expand(each)

        count = self.batch_shape[0]
        each = repeated(run, 1 if jax.export.is_symbolic_dim(count) else count)
        return lax.map(of_element, jnp.arange(count))


def _as_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
