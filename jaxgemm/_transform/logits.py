"""Follows a product's logits through the arithmetic of a cross-entropy, however that is spelled.

Each value on the way gets a Form: a linear combination of the logits and of a few numbers for each
token. A loss is a Form in which only the log-sum-exp and the label's logit are left.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxgemm._arrays.meshes import explicit_axes_of
from jaxgemm._spec.jax_probes import has_rule_of_logsumexp
from jaxgemm._transform.constants import counts_along, known, two_valued, uniform
from jaxgemm._transform.graph import Op, Value
from jaxgemm._transform.products import Product

# The terms of a Form. Any other is a shift: a Value, made from a row's maximum, that must cancel.
LOGITS, LSE, LABEL = "the logits", "the log-sum-exp", "the label's logit"
LSE_IF_LABELLED = "the log-sum-exp, picked out as the label's logit is"
_Mode = lax.GatherScatterMode


class Head(NamedTuple):
    """How the logits come from a product."""

    product: Product
    # Each is "add", "mul" or "div", with a Value; or "slice" or "transpose", with the shape of the
    # tokens before it and its parameters.
    steps: tuple[tuple, ...] = ()
    cap: float | None = None  # After the steps come `tanh`, and this factor.

    @property
    def sizes(self) -> tuple[int, ...]:
        """The numbers of features and of classes."""
        axes, shape = self.product.axes, self.product.weight.aval.shape
        return tuple(shape[axes.rhs.index(x)] for x in (*axes.summed, *self.product.features))


class Labels(NamedTuple):
    value: Value
    # What the code takes for such a label's logit. "hold" clips too, but has no derivative there.
    out_of_range: Literal["clip", "hold", "nan", "zero"]


@dataclasses.dataclass(frozen=True)
class Form:
    head: Head
    axis: int | None  # The vocabulary's. With None, the value has one number for each token.
    terms: dict[Hashable, float]
    # "exp": the value is the exponential of the terms. "picked": they stand at the label, among
    # zeros.
    kind: Literal["linear", "exp", "picked"] = "linear"
    labels: Labels | None = None
    # These factors of what is picked, as from a mask, broadcast to one number for each token.
    weights: tuple[tuple[Value, tuple[int, ...]], ...] = ()

    @property
    def is_logits(self) -> bool:
        return self.kind == "linear" and self.terms == {LOGITS: 1}

    @property
    def is_loss(self) -> bool:
        """Whether its terms are a multiple of the log-sum-exp minus the label's logit."""
        factor = -self.terms.get(LABEL, 0)
        return any(self.terms == {x: factor, LABEL: -factor} for x in (LSE, LSE_IF_LABELLED))

    def replace(self, **changes: object) -> "Form":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def times(self, factor: float) -> "Form":
        return self.replace(terms={x: factor * n for x, n in self.terms.items()})

    def then(self, *step: object) -> "Form":
        return self.replace(head=self.head._replace(steps=(*self.head.steps, step)))


Operands = Sequence[Form | None]


def followed(op: Op, forms: Operands) -> Form | None:
    """The Form of `op`'s result, from those of its operands, or None if it has none."""
    known_forms = [form for form in forms if form]
    if op.name not in _RULES or len({form.head for form in known_forms}) > 1:
        return None
    return _RULES[op.name](op, known_forms[0], forms)


def _tokens(value: Value, axis: int | None) -> tuple[int, ...]:
    return tuple(size for i, size in enumerate(value.aval.shape) if i != axis)


def _long(shape: Sequence[int]) -> list[int]:
    """The axes whose size is not 1."""
    return [axis for axis, size in enumerate(shape) if size != 1]


def _are_alike(*shapes: Sequence[int]) -> bool:
    """Whether they differ only in axes of size 1."""
    return len({tuple(size for size in shape if size != 1) for shape in shapes}) == 1


def _same(op: Op, form: Form, _: Operands) -> Form | None:
    """A cast to 8 bits or fewer rounds on purpose."""
    dtype = op.outputs[0].aval.dtype
    return form if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 2 else None


def _reshard(op: Op, form: Form, _: Operands) -> Form | None:
    """Only the vocabulary may be split anew."""
    specs = (explicit_axes_of(x.aval.sharding.spec, x.aval.ndim) for x in op.inputs + op.outputs)
    moved = {axis for axis, (old, new) in enumerate(zip(*specs, strict=True)) if old != new}
    return form if moved <= {form.axis} else None


def _reshape(op: Op, form: Form, _: Operands) -> Form | None:
    """Any change of shape that keeps the tokens in their order, and the vocabulary in one axis."""
    old, new = op.inputs[0].aval, op.outputs[0].aval
    order = list(op.params.get("broadcast_dimensions", ()))
    reorders = order != sorted(order) or (op.name == "reshape" and op.params.get("dimensions"))
    resplits = new.sharding.mesh.explicit_axes and not _are_alike(old.shape, new.shape)
    if old.size != new.size or reorders or resplits:
        return None
    if form.axis is None:
        return form
    place = old.shape[form.axis], math.prod(old.shape[form.axis :])
    axes = (i for i, size in enumerate(new.shape) if (size, math.prod(new.shape[i:])) == place)
    return next((form.replace(axis=axis) for axis in axes), None)


def _transpose(op: Op, form: Form, _: Operands) -> Form | None:
    order, shape = op.params["permutation"], op.inputs[0].aval.shape
    moved = form.replace(axis=None if form.axis is None else order.index(form.axis))
    tokens = [axis for axis in order if axis != form.axis]
    if sorted(kept := [axis for axis in tokens if shape[axis] != 1]) == kept:
        return moved
    step = "transpose", _tokens(op.inputs[0], form.axis), tuple(map(sorted(tokens).index, tokens))
    return moved.then(*step) if form.is_logits else None


def _slice(op: Op, form: Form, _: Operands) -> Form | None:
    (old,), (new,), axis = op.inputs, op.outputs, form.axis
    if old.aval.shape == new.aval.shape:
        return form
    if not form.is_logits or old.aval.shape[axis] != new.aval.shape[axis]:
        return None
    strides = op.params["strides"] or [1] * old.aval.ndim
    bounds = [*zip(op.params["start_indices"], op.params["limit_indices"], strides, strict=True)]
    return form.then(
        "slice", _tokens(old, axis), tuple(x for i, x in enumerate(bounds) if i != axis)
    )


def _add(op: Op, form: Form, forms: Operands) -> Form | None:
    (a, b), result = forms, op.outputs[0].aval
    if a is None or b is None:
        bias = op.inputs[forms.index(None)].aval
        is_row = bias.ndim == result.ndim and form.is_logits and bias.size == bias.shape[form.axis]
        is_bias = op.name == "add" and is_row and form.head.cap is None and bias.size > 1
        return form.then("add", op.inputs[forms.index(None)]) if is_bias else None
    axes, labels = {a.axis, b.axis} - {None}, {a.labels, b.labels} - {None}
    axis = next(iter(axes), None)
    lines_up = all(_tokens(x, axis) == _tokens(op.outputs[0], axis) for x in op.inputs)
    lines_up &= all(
        f.axis == axis or x.aval.size == 1 or x.aval.shape[axis] == 1
        for f, x in zip((a, b), op.inputs, strict=True)
    )
    if {a.kind, b.kind} != {"linear"} or len(axes) > 1 or len(labels) > 1 or not lines_up:
        return None
    added = b.times(-1 if op.name == "sub" else 1).terms
    sums = {x: a.terms.get(x, 0) + added.get(x, 0) for x in a.terms | added}
    return Form(a.head, axis, {x: n for x, n in sums.items() if n}, labels=next(iter(labels), None))


def _multiply(op: Op, form: Form, forms: Operands) -> Form | None:
    if None not in forms or form.kind == "exp" or (op.name == "div" and forms[0] is None):
        return None
    other, head = op.inputs[forms.index(None)], form.head
    if op.outputs[0].aval.shape != op.inputs[1 - forms.index(None)].aval.shape:
        return None
    is_as_large = other.aval.shape == op.outputs[0].aval.shape
    if op.name == "mul" and is_as_large and (picked := _times_one_hot(form, other)):
        return picked
    if op.name == "mul" and other.aval.size != 1:
        return _weighted(form, other, op.outputs[0])
    if form.is_logits and head.cap is None:
        return form.then(op.name, other) if other.aval.size == 1 else None
    found = known(other) if other.aval.size == 1 else None
    if found is None or not (number := float(found.reshape(()))) or not math.isfinite(number):
        return None
    number = number if op.name == "mul" else 1 / number
    if form.is_logits and head.cap and number > 0:
        return form.replace(head=head._replace(cap=head.cap * number))
    return form.times(number)


def _weighted(form: Form | None, weights: Value, result: Value) -> Form | None:
    if not form or form.kind != "picked" or form.axis is None:
        return None
    shape = result.aval.shape
    is_column = weights.aval.shape[form.axis :][:1] == (1,)
    if not is_column or not jnp.issubdtype(weights.aval.dtype, jnp.floating):
        return None
    column = *shape[: form.axis], 1, *shape[form.axis + 1 :]
    return form.replace(weights=(*form.weights, (weights, column)))


def _times_one_hot(form: Form, mask: Value) -> Form | None:
    if form.axis is None or form.kind != "linear" or form.labels:
        return None
    if not (found := two_valued(mask)):
        factors = mask.producer.inputs if mask.producer and mask.producer.name == "mul" else []
        each = (
            _weighted(_times_one_hot(form, one_hot), weights, mask)
            for one_hot, weights in itertools.permutations(factors, 2)
            if one_hot.aval.shape == mask.aval.shape
        )
        return next(filter(None, each), None)
    op, (off, on) = found[0], map(float, found[1])
    shape, is_one_hot = mask.aval.shape, on and math.isfinite(on) and not off
    if not is_one_hot or shape[form.axis :][:1] != (form.head.sizes[1],):
        return None
    for labels, classes in (op.inputs, op.inputs[::-1]):
        is_column = labels.aval.shape == (*shape[: form.axis], 1, *shape[form.axis + 1 :])
        is_integer = jnp.issubdtype(labels.aval.dtype, jnp.integer)
        if is_column and is_integer and counts_along(classes, form.axis):
            picked = _at_label(form, Labels(labels, "zero")).times(on)
            return picked.replace(axis=form.axis, kind="picked")
    return None


def _at_label(form: Form, labels: Labels) -> Form:
    def term(x: Hashable) -> Hashable:
        if x == LSE and labels.out_of_range != "clip":
            return LSE_IF_LABELLED
        # A shift that is 0 for some labels no longer cancels. Beside a NaN, that makes no odds.
        return LABEL if x == LOGITS else (x,) if labels.out_of_range == "zero" else x

    return Form(form.head, None, {term(x): n for x, n in form.terms.items()}, labels=labels)


def _gather(op: Op, form: Form, forms: Operands) -> Form | None:
    (source, indices), numbers, axis = op.inputs, op.params["dimension_numbers"], form.axis
    shape, sizes, mapped = source.aval.shape, op.params["slice_sizes"], numbers.start_index_map
    if forms[1] or form.kind != "linear":
        return None
    if axis is None:  # It may only take the one element of an axis.
        zeros = known(indices) if tuple(sizes) == shape and indices.aval.size == 1 else None
        return form if zeros is not None and not zeros.any() else None
    tokens, columns, joined = [i for i in _long(shape) if i != axis], [indices], indices.producer
    pairs = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    batch, (*outer, _) = dict(zip(*pairs, strict=True)), indices.aval.shape
    is_joined = joined and joined.name == "concatenate" and joined.params["dimension"] == len(outer)
    if joined and is_joined and len(mapped) > 1:
        # As in `x[arange(n), labels]`, the tokens may be counted out beside the labels.
        columns, places = joined.inputs, dict(zip(tokens, _long(outer), strict=False))
        counted = (
            i
            for i, x in zip(mapped, columns, strict=False)
            if i in places and counts_along(x, places[i])
        )
        batch |= {i: places[i] for i in counted}
    order = [batch.get(i, -1) for i in tokens]
    is_one_each = set(sizes) == {1} and _are_alike(_tokens(source, axis), outer)
    is_in_order = -1 not in order and order == sorted(order)
    has_labels = {axis} <= set(mapped) <= {axis, *tokens} and len(columns) == len(mapped)
    if form.labels or not (is_one_each and is_in_order and has_labels):
        return None
    mode, fill = op.params["mode"], op.params["fill_value"]
    if mode is _Mode.FILL_OR_DROP:
        return _at_label(form, Labels(columns[mapped.index(axis)], "nan")) if fill != fill else None
    if mode not in (_Mode.CLIP, _Mode.PROMISE_IN_BOUNDS):
        return None
    # Where the promise is broken, XLA's gather clips, and the scatter that transposes it drops.
    labels = Labels(columns[mapped.index(axis)], "clip" if mode is _Mode.CLIP else "hold")
    return _at_label(form, labels)


def _reduce(op: Op, form: Form, _: Operands) -> Form | None:
    if tuple(op.params["axes"]) != (form.axis,):
        return None
    if op.name == "reduce_max":
        return Form(form.head, None, {op.outputs[0]: 1}) if form.is_logits else None
    if form.kind == "exp" and form.terms.get(LOGITS) == 1 and LSE not in form.terms:
        terms = {LSE if x == LOGITS else x: n for x, n in form.terms.items()}
        return form.replace(axis=None, terms=terms)
    is_picked = form.kind == "picked" and not form.weights
    return form.replace(axis=None, kind="linear") if is_picked else None


def _new_shift(op: Op, form: Form, forms: Operands) -> Form | None:
    """Any function of a shift is a shift, which code takes to guard against infinities."""
    are_shifts = all(isinstance(x, Value) for f in forms if f for x in f.terms)
    is_alike = all(x.aval.shape in ((), op.outputs[0].aval.shape) for x in op.inputs)
    return Form(form.head, None, {op.outputs[0]: 1}) if are_shifts and is_alike else None


def _select(op: Op, form: Form, forms: Operands) -> Form | None:
    if len(forms) == 3 and forms[:2] == [None, None] and uniform(op.inputs[1]) == 0:
        return _times_one_hot(form, op.inputs[0])  # This is `where(one_hot, x, 0)`.
    return _new_shift(op, form, forms)


def _tanh(op: Op, form: Form, _: Operands) -> Form | None:
    is_uncapped = form.is_logits and form.head.cap is None
    return form.replace(head=form.head._replace(cap=1.0)) if is_uncapped else None


def _custom_jvp(op: Op, form: Form, forms: Operands) -> Form | None:
    """Any other rule may give another derivative than its body has."""
    if not has_rule_of_logsumexp(op.equation) or len(forms) != 1 or len(op.outputs) != 1:
        return None
    (body,) = op.bodies
    inner = {body.inputs[0]: form}
    for each in body.ops:
        if any(operands := [inner.get(value) for value in each.inputs]):
            if (found := followed(each, operands)) is None:
                return None
            inner[each.outputs[0]] = found
    return inner.get(body.outputs[0])


def _of_kind(old: str, new: str) -> Callable[[Op, Form, Operands], Form | None]:
    return lambda op, form, _: form.replace(kind=new) if form.kind == old else None


_RULES: dict[str, Callable[[Op, Form, Operands], Form | None]] = {
    **dict.fromkeys(("convert_element_type", "copy", "name", "sharding_constraint"), _same),
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim"), _reshape),
    **dict.fromkeys(("add", "sub"), _add),
    **dict.fromkeys(("mul", "div"), _multiply),
    **dict.fromkeys(("reduce_max", "reduce_sum"), _reduce),
    **dict.fromkeys(("is_finite", "max", "stop_gradient"), _new_shift),
    "abs": _of_kind("exp", "exp"),
    "custom_jvp_call": _custom_jvp,
    "exp": _of_kind("linear", "exp"),
    "gather": _gather,
    "log": _of_kind("exp", "linear"),
    "neg": lambda op, form, _: None if form.kind == "exp" else form.times(-1),
    "reshard": _reshard,
    "select_n": _select,
    "slice": _slice,
    "tanh": _tanh,
    "transpose": _transpose,
}
