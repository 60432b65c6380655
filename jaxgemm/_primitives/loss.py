"""The primitive of the vocabulary loss, with its batching, its derivative and its meshes."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.meshes import explicit_spec, may_cut, mesh_of, sharding_like
from jaxgemm._cuda import lower
from jaxgemm._primitives.bilinear import jvp_of
from jaxgemm._primitives.define import Labelled, Operation, Sharding, ToFront, is_mapped, labelled
from jaxgemm._program.loss.gradients import Gradients
from jaxgemm._program.loss.head import Tokens
from jaxgemm._program.loss.op import CrossEntropy, Results
from jaxgemm._program.loss.saving import PARTS, Saving
from jaxgemm._program.loss.sweep import summed
from jaxgemm._program.op import Run
from jaxgemm._sharding.shard import Shard
from jaxgemm._spec.axes import N
from jaxgemm._spec.formats import F32

AxisLabels = tuple[int | None, ...]  # An axis with no label is never split.
_WHOLE = Saving((PARTS,))


def cross_entropy(op: CrossEntropy) -> Results:
    """Binds the primitive. Only `total`, or without weights `losses`, can be differentiated."""
    mesh = mesh_of([jax.typeof(leaf) for leaf in jax.tree.leaves(op)])
    if not mesh.explicit_axes:
        return operation(op)
    of_x, of_w = explicit_spec(op.tokens.x), explicit_spec(jax.tree.leaves(op.head.w)[0])
    splits = dict(zip((*range(len(of_x) - 1), *op.head.labels), of_x[:-1] + of_w[-2:], strict=True))

    def sharding(labels: AxisLabels, last: tuple[object, ...] = ()) -> NamedSharding:
        """A mesh axis may split only one axis of an array."""
        spec: list[object] = []
        for split in (*map(splits.get, labels), *last):
            spec.append(None if {*jax.tree.leaves(split)} & {*jax.tree.leaves(spec)} else split)
        return NamedSharding(mesh, PartitionSpec(*spec))

    outputs, batch = op.outputs, tuple(range(op.batch_axes))
    shardings = jax.tree.map(
        lambda x, labels: jax.tree.map(lambda leaf: sharding(labels[: leaf.ndim]), x),
        outputs,
        _result_labels(op),
        is_leaf=_is_blocks,
    )
    like = {"x": sharding((), of_x), "w": sharding(batch, of_w[-2:])}
    gradients = shardings.gradients._replace(**{x: like[x] for x in like if x in op.wanted})
    return operation(
        op, out_sharding=tuple(jax.tree.leaves(shardings._replace(gradients=gradients)))
    )


def _is_blocks(x: object) -> bool:
    return isinstance(x, Blocks)


def _of_tokens(op: CrossEntropy, x: jax.Array | Blocks, is_softmax: bool = False) -> AxisLabels:
    has_logits = is_softmax and x.shape[-1] == op.head.size
    return *range(x.ndim - 1), N if has_logits else None


def _result_labels(op: CrossEntropy) -> Results:
    outputs, batch = op.outputs, tuple(range(op.batch_axes))
    labels = jax.tree.map(functools.partial(_of_tokens, op), outputs, is_leaf=_is_blocks)
    every = {"x": labels.gradients.x, "w": (*batch, None, N), "bias": (*batch, N), "factor": batch}
    pairs = zip(labels.softmax, outputs.softmax, strict=True)
    return labels._replace(
        softmax=tuple(x._replace(values=_of_tokens(op, y.values, True)) for x, y in pairs),
        # The label past the last axis says that `_on_shard` itself sums along the vocabulary.
        losses=(*labels.losses, N),
        total=None if outputs.total is None else batch,
        gradients=Gradients(**{name: every[name] for name in op.wanted}),
    )


def _labelled(op: CrossEntropy) -> Labelled:
    head, batch = op.head, tuple(range(op.batch_axes))
    pairs: list[tuple[object, AxisLabels]] = [
        (head.w, (*batch, *(x if x == N else None for x in head.labels))),
        (Epilogue(bias=head.bias), (*batch, N)),
        (Epilogue(alpha=head.factor), batch),
    ]
    for x in jax.tree.leaves((op.tokens, op.saved), _is_blocks):
        # As an Epilogue's terms, the small arrays follow the splits of the large ones.
        is_matrix = any(x is portion.values for portion in op.saved)
        is_large = is_matrix or x is op.tokens.x
        pairs.append((x if is_large else Epilogue(c=x), _of_tokens(op, x, is_matrix)))
    results = jax.tree.structure(op.outputs, _is_blocks).flatten_up_to(_result_labels(op))  # type: ignore[attr-defined]
    units = [(op.tokens.x.ndim - 1 + op.saving.axis, PARTS)] * op.saving.cuts
    return labelled(*pairs, results=results)._replace(units=units)  # type: ignore[arg-type]


def _on_shard(run: Run, shard: Shard, op: CrossEntropy) -> Results:
    method = op.method._replace(vocabulary_axes=shard.splits.get(N, ()))
    results = run(op.replace(method=method))
    tokens = range(op.batch_axes, op.tokens.x.ndim - 1)
    axes = tuple(name for label in tokens for name in shard.splits.get(label, ()))
    total, gradients = summed((results.total, results.gradients._replace(x=None)), axes)
    return results._replace(total=total, gradients=gradients._replace(x=results.gradients.x))


def _batch(to_front: ToFront, op: CrossEntropy, dims: CrossEntropy, _: Sharding) -> Results:
    """Batch elements that share the head become more tokens, unless each needs its gradients."""
    tokens, saved = to_front((op.tokens, op.saved), (dims.tokens, dims.saved))
    if op.wanted or op.saving.cuts or op.batch_axes or is_mapped(dims.head):
        head = jax.tree.map(
            lambda x, dim: x[None] if dim is None else to_front(x, dim), op.head, dims.head
        )
        op = op.replace(head=head, tokens=tokens, saved=saved)
        return cross_entropy(op.replace(batch_axes=op.batch_axes + 1))
    results = cross_entropy(op.replace(tokens=tokens._replace(weights=None)))
    if tokens.weights is None:
        return results
    weighted = results.losses * tokens.weights
    return results._replace(total=weighted.sum(tuple(range(1, weighted.ndim))))


def _jvp(op: CrossEntropy, tangents: CrossEntropy, _: Sharding) -> tuple[Results, Results]:
    """This is a rule of the primitive, so that `vmap` inside a gradient has merged its tokens."""
    if op.wanted or op.saves:
        raise TypeError(
            "`linear_cross_entropy` has only first derivatives. For higher ones, write the loss "
            "with `jaxgemm.matmul` and `jax.nn.log_softmax`."
        )
    op, tangents = (x.replace(method=x.method._replace(yields=False)) for x in (op, tangents))
    wanted = tuple(name for name, x in _movers(tangents)._asdict().items() if jax.tree.leaves(x))
    moves, of_weights = tangents.tokens._replace(weights=None), tangents.tokens.weights
    function = functools.partial(_with_gradients, wanted, _Types.of(op))
    results, tangent = jvp_of(function, op, tangents.replace(tokens=moves))
    total = tangent.total
    if of_weights is not None:
        term = (results.losses * of_weights).sum(tuple(range(op.batch_axes, of_weights.ndim)))
        total = term if total is None else total + term
    nothing = jax.tree.map(lambda _: None, results)
    if op.tokens.weights is None:
        return results, nothing._replace(losses=tangent.losses)
    return results, nothing._replace(total=total)


def _movers(op: CrossEntropy) -> Gradients:
    return Gradients(op.tokens.x, op.head.w, op.head.bias, op.head.factor)  # type: ignore[arg-type]


class _Types(tuple[object, ...]):
    """An Op's structure and its leaves' types, which a backward pass takes as static data."""

    @classmethod
    def of(cls, op: CrossEntropy) -> "_Types":
        leaves, tree = jax.tree.flatten(op)
        return cls((tree, *map(jax.typeof, leaves)))

    @property
    def op(self) -> CrossEntropy:
        return jax.tree.unflatten(self[0], self[1:])  # type: ignore[arg-type]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_gradients(wanted: tuple[str, ...], _: _Types, op: CrossEntropy) -> Results:
    return cross_entropy(op)


def _forward(
    wanted: tuple[str, ...], types: _Types, op: CrossEntropy
) -> tuple[Results, Gradients | CrossEntropy]:
    """A sum's gradients are known but for one factor, so they are made while the logits last."""
    if op.tokens.weights is not None:
        results = cross_entropy(op.replace(wanted=wanted))
        return results._replace(gradients=Gradients()), results.gradients
    routed = op.replace(saving=_WHOLE).routed
    if (saving := _saving(routed, wanted)) != _WHOLE and wanted == ("x",):
        # So is each row of x's gradient, for a factor of its own.
        tokens = op.tokens._replace(weights=jnp.ones_like(op.tokens.labels, F32))
        results, gradients = _forward(wanted, types, op.replace(tokens=tokens))
        return results._replace(total=None), gradients
    results = cross_entropy(op := routed.replace(saving=saving) if saving.ends else op)
    tokens = op.tokens._replace(totals=results.totals)
    backward = op.replace(tokens=tokens, wanted=wanted, saved=results.softmax)
    return results._replace(softmax=()), backward


def _saving(op: CrossEntropy, wanted: tuple[str, ...]) -> Saving:
    """The backward pass computes the logits again for the tokens that this leaves out."""
    x, w = op.tokens.x, jax.tree.leaves(op.head.w)[0]
    mesh = mesh_of([jax.typeof(leaf) for leaf in jax.tree.leaves(op)])
    split = explicit_spec(w)[op.head.labels.index(N) - 2]
    if op.is_bounded or may_cut(op.head.size, split, mesh, op.method.unit):
        return Saving()
    if not (saving := Saving(op.portion_ends(wanted, lower.as_planned))).cuts:
        return saving
    for axis in reversed(range(op.batch_axes, x.ndim - 1)):
        size = x.shape[axis]
        if size >= PARTS and not may_cut(size, explicit_spec(x)[axis], mesh, PARTS):
            return saving._replace(axis=axis + 1 - x.ndim)
    return Saving()


def _backward(
    _: tuple[str, ...], types: _Types, saved: Gradients | CrossEntropy, cotangents: Results
) -> tuple[CrossEntropy]:
    if isinstance(saved, CrossEntropy):
        tokens = saved.tokens._replace(weights=cotangents.losses)
        gradients, scale = cross_entropy(saved.replace(tokens=tokens)).gradients, None
    else:
        gradients = saved
        scale = cotangents.losses if cotangents.total is None else cotangents.total
    op = types.op

    def like(gradient: jax.Array | None, primal: jax.Array | None) -> jax.Array | None:
        if gradient is None or primal is None:
            return None
        if scale is not None:
            gradient = gradient.astype(F32) * jnp.expand_dims(scale, range(scale.ndim, primal.ndim))
        if shared := [i for i in range(op.batch_axes) if primal.shape[i] != gradient.shape[i]]:
            gradient = gradient.sum(shared, F32, keepdims=True)
        gradient, sharding = gradient.astype(primal.dtype), sharding_like(primal)
        return gradient if sharding is None else jax.reshard(gradient, sharding)

    dx, dw, dbias, dfactor = map(like, gradients, _movers(op))
    head = op.head.replace(w=dw, bias=dbias, factor=dfactor)
    return (op.replace(head=head, tokens=Tokens(dx, None)),)  # type: ignore[arg-type]


_with_gradients.defvjp(_forward, _backward)
operation = Operation[CrossEntropy]("cross_entropy", _batch, _jvp, None, _labelled, _on_shard)
