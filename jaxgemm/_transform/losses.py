"""The pass that takes a head and its cross-entropy into `linear_cross_entropy`."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._api.gemm import gemm
from jaxgemm._api.promotion import Factor
from jaxgemm._layers.cross_entropy import Options, cross_entropy
from jaxgemm._primitives.reverse_mode import fast_in_reverse_mode
from jaxgemm._program.loss import op as loss_op
from jaxgemm._program.softmax import Objective
from jaxgemm._spec.axes import positions
from jaxgemm._spec.formats import BF16, F16, F32
from jaxgemm._transform.defaults import MOST_THIN
from jaxgemm._transform.graph import Evaluator, Graph, Op, Operand, Value
from jaxgemm._transform.logits import (
    LABEL,
    LOGITS,
    LSE,
    LSE_IF_LABELLED,
    Form,
    Head,
    Labels,
    followed,
)
from jaxgemm._transform.products import FUSED_WITH_LOSS, Operands, Product, placed_as
from jaxgemm._transform.quantized import Quantized
from jaxgemm._transform.stored import as_stored
from jaxgemm._transform.view import Unsupported


@dataclasses.dataclass
class _Uses:
    """What becomes of one product's logits."""

    losses: dict[Op, Form] = dataclasses.field(default_factory=dict)
    choices: dict[Op, Form] = dataclasses.field(default_factory=dict)  # Each is an `argmax`.
    others: list[str] = dataclasses.field(default_factory=list)
    has_softmax: bool = False


def fuse_losses(graph: Graph) -> None:
    for product, uses in _uses_of_logits(graph).items():
        if uses.losses:
            try:
                _fuse(graph, uses)
                product.outcome = FUSED_WITH_LOSS
            except Unsupported as reason:
                product.remark = f"not fused with its loss since {reason}"
        elif uses.has_softmax and uses.others:
            product.remark = f"not fused with a loss since {uses.others[0].removesuffix(' too')}"
    graph.prune()


def _uses_of_logits(graph: Graph) -> dict[Product, _Uses]:
    forms: dict[Value, Form] = {}
    found: dict[Product, _Uses] = {}
    for op in graph.ops:
        operands = [forms.get(value) for value in op.inputs]
        if any(operands) and not _follow(op, operands, forms, found):
            for read in filter(None, operands):
                found[read.head.product].others.append(f"`{op.name}` reads its logits too")
        product = op.rewrite or op.candidate
        if isinstance(product, Product) and (form := _logits_of(product)):
            forms[op.outputs[0]], found[product] = form, _Uses()
    for form in filter(None, map(forms.get, graph.outputs)):
        found[form.head.product].others.append("its logits are returned too")
    return found


def _logits_of(product: Product) -> Form | None:
    axes, bias = product.axes, product.terms.get("bias")
    is_matrix = product.weight.aval.ndim == 2 and len(axes.summed) == len(product.features) == 1
    is_plain = not (product.group_sizes or product.blocks or product.activation)
    if not is_matrix or not is_plain or product.terms.keys() - {"bias"}:
        return None
    axis = axes.out.index(*product.features)
    count, dtypes = product.result.shape[axis], {product.x.aval.dtype, product.weight.aval.dtype}
    if not isinstance(count, int) or count <= MOST_THIN or not dtypes <= {BF16, F16, F32}:
        return None
    if bias and (bias.value.aval.size != count or not product.is_along_features(bias)):
        return None
    return Form(Head(product, (("add", bias.value),) if bias else ()), axis, {LOGITS: 1})


def _follow(
    op: Op, operands: list[Form | None], forms: dict[Value, Form], found: dict[Product, _Uses]
) -> bool:
    """Records what `op` makes of the logits, or returns False if that is nothing we know."""
    first, axes = operands[0], tuple(op.params.get("axes", ()))
    if op.rewrite:
        return False
    if first and op.name == "argmax" and axes == (first.axis,) and first.kind == "linear":
        is_monotonic = first.terms.get(LOGITS, 0) > 0 and not first.labels
        found[first.head.product].choices |= {op: first} if is_monotonic else {}
        return is_monotonic
    sums_classes = first and op.name == "reduce_sum" and first.axis in axes
    if first and sums_classes and first.kind == "picked" and first.is_loss:
        found[first.head.product].losses[op] = first
    elif (form := followed(op, operands)) is None:
        return False
    elif form.is_loss and form.kind == "linear" and form.axis is None:
        found[form.head.product].losses[op] = form
    else:
        forms[op.outputs[0]] = form
        found[form.head.product].has_softmax |= form.kind == "linear" and LSE in form.terms
    return True


def _fuse(graph: Graph, uses: _Uses) -> None:
    (first, form), *_ = uses.losses.items()
    if uses.others:
        raise Unsupported(uses.others[0])
    if any(x.head != form.head for x in (*uses.losses.values(), *uses.choices.values())):
        raise Unsupported("its logits are used in several forms")
    if form.labels is None or any(x.labels != form.labels for x in uses.losses.values()):
        raise Unsupported("it has several sets of labels")
    loss, source = _Loss(form.head, form.labels, bool(uses.choices)), form.head.product.op
    fused = Op(source.equation, "linear_cross_entropy", loss.inputs, [], source.names, rewrite=loss)
    fused.outputs = [Value(None, producer=fused) for _ in range(3)]

    # An `argmax` may come before the labels do. It then moves down, with all that depends on it.
    place = graph.ops.index(first)
    late: dict[Op, None] = {}
    has_effects = False
    for op in graph.ops[:place]:
        is_late = op in uses.choices or any(x.producer in late for x in op.inputs)
        if is_late or (has_effects and op.equation.effects):
            late[op], has_effects = None, has_effects or bool(op.equation.effects)
    if any(value.producer in late for value in fused.inputs):
        raise Unsupported("its labels depend on its logits")
    _check(form.head)
    early = [op for op in graph.ops[:place] if op not in late]
    graph.ops = [*early, fused, *late, *graph.ops[place:]]
    for op, each in uses.losses.items():
        op.rewrite = _Losses(each, op.inputs[0].aval.shape)
        op.inputs = [*fused.outputs[:2], *(value for value, _ in each.weights)]
    for op in uses.choices:
        op.rewrite, op.inputs = _as_result, fused.outputs[2:]


def _check(head: Head) -> None:
    product, (features, classes) = head.product, head.sizes
    tokens = product.examples * product.result.size // classes
    if not loss_op.fusing_pays(tokens, features, classes):
        raise Unsupported(f"XLA is quicker for {tokens} tokens and {classes} classes")
    given = dict(zip(product.axes.lhs, product.x.aval.sharding.spec, strict=False))
    wanted = zip(product.axes.out, product.result.sharding.spec, strict=False)
    if any(given.get(label, split) != split for label, split in wanted):
        raise Unsupported("its `out_sharding` splits the tokens anew")


@dataclasses.dataclass
class _Loss:
    """Gives each token's log-sum-exp minus its label's logit, which is 0 for a label out of range;
    whether the label is in range; and the argmax."""

    head: Head
    labels: Labels
    has_argmax: bool

    @property
    def weight(self) -> Value:
        """The kernels read a table as it is stored, so its transposition is left to them."""
        weight = self.head.product.weight
        op = weight.producer
        is_transposed = op and op.name == "transpose" and op.params["permutation"] == (1, 0)
        return op.inputs[0] if op and is_transposed else weight

    @property
    def inputs(self) -> list[Value]:
        arrays = (step[1] for step in self.head.steps if isinstance(step[1], Value))
        return [self.head.product.x, self.weight, self.labels.value, *arrays]

    def __call__(self, evaluator: Evaluator, op: Op, arrays: list[Operand]) -> list[Operand]:
        product, operands = self.head.product, dict(zip(op.inputs, arrays, strict=True))
        weight, axes, factor = operands[self.weight], product.axes, None
        axes = axes if self.weight is product.weight else axes._replace(rhs=axes.rhs[::-1])
        if isinstance(weight, Quantized):
            try:
                factor, weight = weight.factor, as_stored(weight, axes)
            except Unsupported as reason:
                weight = placed_as(self.weight, evaluator.dense(weight, str(reason)))
        x, factor, bias = self._replayed(evaluator, operands, factor)
        _, count = self.head.sizes
        labels = jnp.reshape(operands[self.labels.value], x.shape[:-1])
        clipped = jnp.clip(labels, 0, min(count - 1, jnp.iinfo(labels.dtype).max))
        is_labelled = (clipped == labels) | (self.labels.out_of_range == "clip")
        objective = Objective(count, self.head.cap, finds_argmax=self.has_argmax)
        options = Options(objective, "none", product.recipe, product.precision, spares_memory=False)
        is_table = axes.rhs[0] not in axes.summed

        def fused(x: jax.Array, w: Factor, *more: jax.Array | None) -> list[jax.Array]:
            return jax.tree.leaves(cross_entropy(options, x, w.mT if is_table else w, *more))

        def plain(x: jax.Array, w: Factor, *more: jax.Array) -> list[jax.Array]:
            labels, bias, factor, is_bare = more
            logits = gemm(x, w, alpha=1 if factor is None else factor, bias=bias, **described)
            logits = objective.capped(logits)
            is_label = jax.nn.one_hot(jnp.where(is_bare, -1, labels), count, dtype=bool)
            return [jax.nn.logsumexp(logits, -1) - logits.sum(-1, where=is_label)]

        described: dict[str, Any] = {"precision": product.precision, "transpose_b": is_table}
        described["preferred_element_type"] = F32
        arguments = x, weight, clipped.astype(jnp.int32), bias, factor, ~is_labelled
        losses, picked, *argmax = fast_in_reverse_mode(fused, plain, *arguments)
        if self.labels.out_of_range == "hold":
            losses -= jnp.where(is_labelled, 0, lax.stop_gradient(picked))
        return [losses, is_labelled, next(iter(argmax), None)]

    def _replayed(
        self, evaluator: Evaluator, operands: Operands, factor: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
        """The tokens' rows, and the factor and bias, after the head's steps and before its cap."""
        product, bias = self.head.product, None
        tokens = (label for label in product.axes.out if label not in product.features)
        x = product.data(evaluator, operands).transpose(
            positions((*tokens, *product.axes.summed), product.axes.lhs)
        )
        for name, first, *more in self.head.steps:
            if name == "transpose":
                x = x.reshape(*first, x.shape[-1]).transpose(*more[0], len(first))
            elif name == "slice":
                x = x.reshape(*first, x.shape[-1])[tuple(slice(*bounds) for bounds in more[0])]
            else:
                array = jnp.asarray(evaluator.dense(operands[first], "the logits take it"), F32)
                if name == "add":
                    bias = array.ravel() if bias is None else bias + array.ravel()
                else:
                    by = array.reshape(()) if name == "mul" else 1 / array.reshape(())
                    factor, bias = _scaled(factor, bias, by)
        # `softcap` divides by the cap first.
        return x, *(_scaled(factor, bias, cap) if (cap := self.head.cap) else (factor, bias))


def _scaled(
    factor: jax.Array | None, bias: jax.Array | None, by: jax.Array | float
) -> tuple[jax.Array, jax.Array | None]:
    return jnp.asarray(by if factor is None else factor * by, F32), jax.tree.map(
        lambda x: x * by, bias
    )


@dataclasses.dataclass
class _Losses:
    """Gives one of the function's own losses, with its meaning for labels out of range."""

    form: Form
    shape: tuple[int, ...]  # Of the operand, which a sum may reduce along the tokens too.

    def __call__(self, evaluator: Evaluator, op: Op, arrays: list[Operand]) -> list[Operand]:
        (losses, is_labelled, *weights), form = arrays, self.form
        if LSE_IF_LABELLED in form.terms:
            is_held = form.labels and form.labels.out_of_range == "hold"
            losses = jnp.where(is_labelled, losses, lax.stop_gradient(losses) if is_held else 0)
        if form.labels and form.labels.out_of_range == "nan":
            losses += jnp.where(is_labelled, 0, math.nan)
        losses *= -form.terms[LABEL]
        for x, (_, column) in zip(weights, form.weights, strict=True):
            x = jnp.broadcast_to(evaluator.dense(x, "it weighs a loss"), column)
            losses *= x.reshape(losses.shape).astype(losses.dtype)
        if form.axis is not None:
            shape = (*self.shape[: form.axis], 1, *self.shape[form.axis + 1 :])
            losses = lax.reduce_sum(losses.reshape(shape), op.params["axes"])
        return _as_result(evaluator, op, [losses])


def _as_result(evaluator: Evaluator, op: Op, arrays: list[Operand]) -> list[Operand]:
    (result,) = op.outputs
    return [placed_as(result, arrays[0].reshape(result.aval.shape).astype(result.aval.dtype))]
