"""What differs between the versions of JAX that we support, or is no promise of JAX's.

After a release of JAX, this is the file to check.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

# The `inline` of `jit` that acts while tracing. From jax 0.11 on, True waits for the lowering.
INLINE_WHILE_TRACING = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)
# Whether XLA gives a custom call a contiguous slice of an array without copying it.
PASSES_SLICES = jax.__version_info__ >= (0, 11, 2)


def compute_type(equation: JaxprEqn) -> str | None:
    """Where `compute_on` put an equation. From jax 0.12 on, that is an operation with a body."""
    return getattr(equation.ctx, "compute_type", None)


def has_rule_of_logsumexp(equation: JaxprEqn) -> bool:
    """Whether a `custom_jvp` is the one that `jax.nn.logsumexp` has from jax 0.12 on."""
    origin = getattr(equation.params.get("jvp_jaxpr_fun"), "debug_info", None)
    return getattr(origin, "func_name", None) == "_logsumexp_impl_jvp"


def transposition_between(a: object, b: object) -> tuple[int, ...] | None:
    """The order for which tracing shows `b` to be `a.transpose(order)`, in value and derivative.

    It reads attributes of JAX's tracers. Should one of those go, it only finds less.
    """
    (a, of_a), (b, of_b) = _before_transposes(a), _before_transposes(b)
    order = tuple(range(len(of_a))) if a is b else _transposition_inside(a, b)
    return None if order is None else tuple(of_a.index(order[axis]) for axis in of_b)


def _before_transposes(x: object) -> tuple[object, tuple[int, ...]]:
    """An array, and the order that transposes it to `x`."""
    parent = getattr(x, "parent", None) if isinstance(x, jax.core.Tracer) else None
    if getattr(parent, "primitive", None) is not lax.transpose_p or not hasattr(
        parent, "in_tracers"
    ):
        return x, tuple(range(getattr(x, "ndim", 0)))
    source, order = _before_transposes(parent.in_tracers[0])  # type: ignore[union-attr]
    return source, tuple(order[axis] for axis in parent.params["permutation"])  # type: ignore[union-attr]


def _transposition_inside(a: Any, b: Any) -> tuple[int, ...] | None:
    """Looks into two tracers of one differentiation, or of one `vmap`."""
    if not isinstance(a, jax.core.Tracer) or type(a) is not type(b):
        return None
    if getattr(a, "_trace", a) is not getattr(b, "_trace", b):
        return None
    if hasattr(a, "primal") and hasattr(a, "tangent"):
        order = transposition_between(a.primal, b.primal)
        return order if order == transposition_between(a.tangent, b.tangent) else None
    if hasattr(a, "batch_dim") and hasattr(a, "val"):
        order, mapped = transposition_between(a.val, b.val), a.batch_dim
        if order is None or mapped is None or b.batch_dim is None:
            return order if mapped is b.batch_dim else None
        if order[b.batch_dim] == mapped:
            return tuple(axis - (axis > mapped) for axis in order if axis != mapped)
    return None


def uses_remat3() -> bool:
    """Whether `jax.checkpoint` is the newer one, which asks no policy about other primitives."""
    return getattr(jax.config, "jax_remat3", False)


def equation_params(equation: JaxprEqn) -> dict[str, Any]:
    """Under `jax_remat3`, a checkpoint's parameters are inside an object."""
    return getattr(equation.params.get("_prim"), "params", equation.params)


def frames_of(equation: JaxprEqn) -> Iterator[tuple[str, int, str]]:
    """The file, line and function of each call that led to it, from the innermost on.

    They end where its trace began, since a cached trace is an older call's.
    """
    for frame in getattr(equation.source_info.traceback, "frames", ()):
        if frame.function_name.startswith("trace_to_jaxpr"):
            return
        yield frame.file_name, frame.line_num, frame.function_name


def constants_of(jaxpr: ClosedJaxpr | Jaxpr) -> Sequence[object]:
    """The values of its `constvars`. A ClosedJaxpr holds them, and in newer JAX any Jaxpr may."""
    return getattr(jaxpr, "consts", ())


def expand_if_unreduced(primitive: Primitive, expand: Callable[..., object]) -> None:
    """From jax 0.12 on, an operation with an unreduced result is expanded before any lowering."""

    def is_high(*avals: object, **params: object) -> bool:
        if not any(x.spec.unreduced for x in jax.tree.leaves(params["out_sharding"])):
            return False
        return getattr(primitive.abstract_eval(*avals, **params)[0][0], "is_high", False)

    vars(primitive).update(is_high=is_high, to_lojax=expand)


def is_of_program(argument: ir.Value) -> bool:
    """Whether this MLIR block argument is one of the whole program's."""
    return "public" in str(getattr(argument.owner.owner, "sym_visibility", ""))  # type: ignore[union-attr]


def is_kept_by_caller(argument: ir.Value) -> bool:
    """Whether this MLIR block argument is one of the whole program's, and is not donated."""
    if not is_of_program(argument):
        return False
    function = argument.owner.owner  # type: ignore[union-attr]
    attributes = function.arg_attrs[ir.BlockArgument(argument).arg_number]  # type: ignore[union-attr]
    return not any(x in attributes for x in ("tf.aliasing_output", "jax.buffer_donor"))


def partitioned_devices(context: mlir.LoweringRuleContext) -> int:
    """The number of devices that XLA will split the program over, or 1 inside `shard_map`."""
    return getattr(context.module_context.axis_context, "num_devices", 1)


def is_for_export(context: mlir.LoweringRuleContext) -> bool:
    return context.module_context.lowering_parameters.for_export


def program_devices(context: mlir.LoweringRuleContext) -> tuple[jax.Device, ...]:
    """XLA numbers devices by their place in the program, so any of the right count will do."""
    backend = context.module_context.backend
    available = jax.devices("cpu") if backend is None else backend.devices()
    return tuple(available[: partitioned_devices(context)])


def program_mesh(context: mlir.LoweringRuleContext) -> jax.sharding.AbstractMesh | None:
    """The mesh of `jit`'s own shardings, which the arrays' types may not show."""
    return getattr(context.module_context.axis_context, "abstract_mesh", None)


def with_devices(context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """A context in which `custom_partitioning` can be lowered.

    JAX names the devices only if it saw `custom_partitioning` while tracing. Showing it there would
    slow every trace, and prevent export on an AbstractMesh, so the devices are supplied here.
    """
    devices = program_devices(context)
    axis_context = mlir.ShardingContext(len(devices), devices)
    return context.replace(module_context=context.module_context.replace(axis_context=axis_context))


def why_no_custom_partitioning(context: mlir.LoweringRuleContext) -> str | None:
    module = context.module_context
    if is_for_export(context):
        return "in an exported function"
    if not isinstance(module.axis_context, mlir.ShardingContext):
        return "inside a `shard_map` over other axes"
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return "with Shardy turned off"
    # Without that pointer in its key, the persistent cache may return another program's executable.
    if getattr(jax.config, flag := "jax_remove_custom_partitioning_ptr_from_cache_key", False):
        return f"with `{flag}` set"
    if len(program_devices(context)) < partitioned_devices(context):
        return "without the mesh's devices"
    return None
