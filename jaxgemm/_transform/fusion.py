"""Products that wait for the steps after them, to take those into `gemm`'s epilogue or an `mlp`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from jaxgemm._api.linear import linear
from jaxgemm._api.promotion import Factor
from jaxgemm._arrays.epilogue import ACTIVATIONS, Epilogue
from jaxgemm._arrays.meshes import shard_count, sharding_like, with_partitions
from jaxgemm._layers.activation import Activation
from jaxgemm._layers.layer import Options, Projection, Weights
from jaxgemm._layers.mlp import run
from jaxgemm._primitives.quantized_product import Recipe
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import Axes, Labels, positions
from jaxgemm._spec.formats import BF16, F16, F32
from jaxgemm._spec.precision import Precision
from jaxgemm._transform.program import Step

_FUSIBLE = "transpose", "convert_element_type", "add", "mul", *ACTIVATIONS


@dataclasses.dataclass(frozen=True)
class Sums:
    step: Step
    x: "jax.Array | Hidden"
    weight: Factor
    axes: Axes
    epilogue: Epilogue
    recipe: Recipe | None
    precision: Precision
    aval: Any  # Of the last step that it took in.
    report: Callable[[str], None]
    names: Any = dataclasses.field(default_factory=source_info_util.current_name_stack)

    def replace(self, **changes: Any) -> "Sums":
        return dataclasses.replace(self, **changes)

    def value(self, out_sharding: Any = None) -> jax.Array:
        with self.step.context(self.names):
            may_fuse = isinstance(self.x, Hidden) and out_sharding is None
            if may_fuse and (out := _as_mlp(self)) is not None:
                return out
            steps = [*self.epilogue.terms, *filter(None, [self.epilogue.activation])]
            if steps and self.recipe is None:
                self.report(f"fused into gemm, with {', '.join(steps)}")
            sharding = out_sharding or sharding_like(self.aval)
            options = self.recipe, self.precision, self.aval.dtype, sharding
            return linear(forced(self.x), self.weight, self.axes, self.epilogue, *options)

    def transposed(self, order: Labels) -> "Sums":
        axes = self.axes._replace(out=tuple(self.axes.out[axis] for axis in order))
        return self.replace(
            axes=axes, epilogue=jax.tree.map(lambda x: x.transpose(order), self.epilogue)
        )

    @property
    def features(self) -> Labels:
        return tuple(label for label in self.axes.out if label not in self.axes.lhs)

    def is_along_features(self, term: jax.Array) -> bool:
        sizes = zip(self.axes.out, term.shape, strict=True)
        return all(size == 1 or label in self.features for label, size in sizes)


class Hidden(NamedTuple):
    """`gate * up`, where the first has an activation."""

    gate: Sums
    up: Sums

    def value(self) -> jax.Array:
        return self.gate.value() * self.up.value()


def forced(x: Any) -> Any:
    return x.value() if isinstance(x, Sums | Hidden) else x


def fused(step: Step, values: list[Any], dense: Callable[[Any], Any]) -> Sums | Hidden | None:
    """The step's result, if a waiting product among its operands can take it in."""
    for side, sums in enumerate(values if step.name in _FUSIBLE else ()):
        if not isinstance(sums, Sums) or sums.aval.size != step.outputs[0].aval.size:
            continue
        aval, epilogue, other = step.outputs[0].aval, sums.epilogue, values[side - 1]
        if step.name == "transpose":
            return sums.transposed(step.params["permutation"]).replace(aval=aval)
        if step.name == "convert_element_type" and _narrows(sums.aval, aval.dtype):
            return sums.replace(aval=aval)
        if epilogue.activation is not None:
            if step.name == "mul" and _shares_input(sums, other):
                return Hidden(sums, other)
        elif step.name in ACTIVATIONS:
            return sums.replace(epilogue=epilogue.replace(activation=step.name), aval=aval)
        elif step.name == "add" and (free := [x for x in ("bias", "c") if x not in epilogue.terms]):
            term = jnp.asarray(dense(other))
            term = jnp.expand_dims(term, range(aval.ndim - term.ndim))
            name = free[0] if sums.is_along_features(term) else free[-1]
            return sums.replace(epilogue=epilogue.replace(**{name: term}), aval=aval)
    return None


def _narrows(aval: Any, dtype: Any) -> bool:
    """Not on a mesh, where the sums that devices exchange would narrow too."""
    mesh = aval.sharding.mesh
    is_alone = shard_count((*mesh.auto_axes, *mesh.explicit_axes), mesh) == 1
    return is_alone and aval.dtype == F32 and dtype in (BF16, F16)


def _shares_input(gate: Sums, up: Any) -> bool:
    if not isinstance(up, Sums) or up.x is not gate.x or up.epilogue.activation is not None:
        return False
    return up.aval.shape == gate.aval.shape


def _as_mlp(down: Sums) -> jax.Array | None:
    assert isinstance(down.x, Hidden)
    gate, up, _ = layers = *down.x, down
    x = jnp.asarray(up.x)  # It has two uses, so it does not wait.
    projections = [_projection(sums, x.dtype) for sums in layers]
    if None in projections or len({(sums.recipe, sums.precision) for sums in layers}) > 1:
        return None
    if gate.epilogue.c is not None or up.epilogue.c is not None or down.epilogue.activation:
        return None
    # For each axis of the hidden rows, the one of `x` that it comes from, or None for the features.
    sources, others = (
        [sums.axes.lhs.index(label) if label in sums.axes.lhs else None for label in sums.axes.out]
        for sums in (up, gate)
    )
    if sources != others or sources.index(None) != down.axes.lhs.index(*down.axes.summed):
        return None

    for sums in layers:
        sums.report("fused into mlp")
    tokens = (axis for axis in sources if axis is not None)
    x = x.transpose(*tokens, *positions(up.axes.summed, up.axes.lhs))
    labels = (*(label for label in down.axes.lhs if label in down.axes.out), *down.features)
    order, sharding = positions(labels, down.axes.out), sharding_like(down.aval)
    if sharding is not None:
        sharding = with_partitions(sharding, (sharding.spec.partitions[axis] for axis in order))
    assert gate.epilogue.activation
    options = Options(Activation(gate.epilogue.activation, None), up.recipe, up.precision, sharding)
    out = run(options, x, Weights._make(projections), down.transposed(order).epilogue.c)
    return out.astype(x.dtype).transpose(positions(down.axes.out, labels))


def _projection(sums: Sums, dtype: Any) -> Projection | None:
    """If it is rows times one matrix, all in `dtype`."""
    weight, axes, bias = sums.weight, sums.axes, sums.epilogue.bias
    is_plain = weight.ndim == 2 and len(axes.summed) == len(sums.features) == 1
    dtypes = {sums.aval.dtype, dtype if isinstance(weight, ScaledArray) else weight.dtype}
    if not is_plain or dtypes != {dtype} or sums.epilogue.alpha is not None:
        return None
    weight = weight if axes.rhs[0] in axes.summed else weight.mT
    if bias is not None and not (sums.is_along_features(bias) and bias.size == weight.shape[1]):
        return None
    return Projection(weight, None if bias is None else bias.ravel())
