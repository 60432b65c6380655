"""The public function that quantizes any function's or module's parameters."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxgemm._api.quantize import prepare, quantize
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.formats import find_format
from jaxgemm._transform import modules, nnx_graphs
from jaxgemm._transform.arguments import checked_positions, is_quantized, parameters_among
from jaxgemm._transform.calibration.batches import Model, checked_batches
from jaxgemm._transform.calibration.passes import Target, calibrated
from jaxgemm._transform.functions import Call, traced
from jaxgemm._transform.graph import Parameter
from jaxgemm._transform.packing import Packed, Packing
from jaxgemm._transform.products import Product
from jaxgemm._transform.selection import DENSE, Where
from jaxgemm._transform.view import Unsupported


def quantize_weights(
    fn: Callable[..., Any],
    *args: object,
    format: str,
    weights: int | Sequence[int] = 0,
    where: Where | None = None,
    calibration: Iterable[Sequence[object]] | None = None,
    **quantize_options: Any,
) -> Any:
    """The parameters among `args`, with the weights of `fn`'s products quantized and prepared.

    It traces `fn(*args)` to learn the axes that each weight is summed over. It warns of a picked
    weight that must stay dense, and if it finds none to quantize.

    Args:
        fn: A function, or an NNX, Linen or Equinox module. A Linen module is called by `apply`.
        *args: Its arguments, where a `jax.ShapeDtypeStruct` may stand for an array.
        format: One of those that `quantize` takes.
        weights: The positional arguments of a function that hold parameters.
        where: `where(path, weight)` returns whether to quantize a weight, or a format for it. By
            default vocabularies, routers, thin weights and adapters stay dense.
        calibration: Batches to fit the weights to, in place of rounding them. Each is a tuple of
            `fn`'s arguments other than the weights. The result has the same structure.
        **quantize_options: `scale_rounding` and `zero_points`, as in `quantize`.

    Returns:
        The parameters, to pass to `accelerate(fn)`. If `weights` is a tuple, so is the result. For
            an NNX or Equinox module it is a copy of that, to be accelerated. Each quantized weight
            is a ScaledArray, or a `Packed` if its axes had to be rearranged.

    Raises:
        TypeError: If `weights` names no argument, an option is unknown, a batch is no tuple, or
            calibration meets abstract weights.
        ValueError: If `format` is unknown or does not take the options, or calibration has no
            batch or meets inputs that are not finite.

    Examples:
        >>> def model(params, x):
        ...     return jax.nn.relu(x @ params["w"])
        >>> params, x = {"w": jnp.ones((128, 128), jnp.bfloat16)}, jnp.ones((8, 128), jnp.bfloat16)
        >>> small = jaxgemm.quantize_weights(model, params, x, format="mxfp4")
        >>> params["w"].nbytes, small["w"].nbytes
        (32768, 8704)
        >>> jaxgemm.accelerate(model)(small, x)[0, :2]
        Array([128, 128], dtype=bfloat16)
    """
    rename = None
    if own := modules.own_function(fn):
        modules.check_no_positions(weights)
        fn, args = own.function, (own.module, *args)
    elif modules.is_module(fn, "flax.linen"):
        fn, rename = fn.apply, modules.in_params  # type: ignore[attr-defined]
    positions = checked_positions(fn, weights, where)
    if unknown := set(quantize_options) - {"scale_rounding", "zero_points"}:
        raise TypeError(
            f"quantize_weights takes `scale_rounding` and `zero_points`, not {sorted(unknown)}. It "
            "finds each weight's axis itself."
        )
    check = functools.partial(quantize, format=format, **quantize_options)
    jax.eval_shape(check, jax.ShapeDtypeStruct((1, 1), "float32"))
    batches = None if calibration is None else checked_batches(calibration)

    call: Call = nnx_graphs.split((args, {}), tracks=False)
    parameters = parameters_among(call, positions, rename)
    with modules.mode("plain"):
        trace, _ = traced(fn, call, parameters, tracks=False)
    selection = trace.selection(None, where)
    packings: dict[Parameter, Packing] = {}
    reasons: dict[Parameter, str] = {}
    for product in trace.products:
        parameter = product.parameter
        if kind := selection.spared.get(parameter):
            reasons[parameter] = f"it is {kind}, which `where` can pick"
        elif not parameter.is_quantized and selection.answer(parameter) not in (False, DENSE):
            try:
                packings.setdefault(parameter, _packing(product))
            except Unsupported as reason:
                reasons[parameter] = str(reason)
    is_idle = not packings and not any(x.parameter.is_quantized for x in trace.products)
    # What the defaults spare is worth a warning only if nothing else is quantized.
    unreported = {*packings, *(() if is_idle else selection.spared)}
    _warn({x: why for x, why in reasons.items() if x not in unreported}, is_idle)

    leaves, structure = jax.tree.flatten(call, is_quantized)
    targets = {}
    for index, parameter in parameters.items():
        if packing := packings.get(parameter):
            named, leaf = selection.answer(parameter), leaves[index]
            own_format = named if isinstance(named, str) else format
            convert = _rounded.eval_shape if isinstance(leaf, jax.ShapeDtypeStruct) else _rounded
            rounded = convert(leaf, packing, own_format, _options_for(own_format, quantize_options))
            targets[index] = Target(parameter.path, packing, rounded)
    model = Model(fn, {i % len(args): args[i] for i in positions}, rename)
    for index, q in calibrated(model, batches, targets).items():
        packing = targets[index].packing
        leaves[index] = q if _is_plain(packing) else Packed(q, packing)
    args, _ = nnx_graphs.merge(jax.tree.unflatten(structure, leaves))
    return tuple(args[i] for i in positions) if isinstance(weights, Sequence) else args[weights]


def _warn(reasons: dict[Parameter, str], is_idle: bool) -> None:
    if reasons:
        lines = "".join(f"\n  {parameter}: {reason}" for parameter, reason in reasons.items())
        warnings.warn(f"quantize_weights leaves these dense:{lines}", stacklevel=3)
    elif is_idle:
        warnings.warn(
            "quantize_weights found no weight to quantize. One operand of a product must come from "
            "the arguments that `weights=` names, not from a closure.",
            stacklevel=3,
        )


def _packing(product: Product) -> Packing:
    shape = product.parameter.shape
    free, summed = (
        [axis - len(shape) for axis in product.parameter_axes(role)] for role in ("free", "summed")
    )
    if not summed:
        raise Unsupported("its product sums none of its axes")
    return Packing.of(shape, free, summed)


def _options_for(format: str, options: dict[str, Any]) -> tuple[str | None, bool]:
    """A format that `where` names takes those of the options that it has."""
    spec, rounding = find_format(format), options.get("scale_rounding")
    has_zero_points = bool(options.get("zero_points")) and spec.is_integer
    return rounding if rounding in spec.roundings else None, has_zero_points


def _is_plain(packing: Packing) -> bool:
    """Whether a ScaledArray has the weight's own shape, so that it needs no wrapper."""
    return sorted(packing.out_axes + packing.in_axes) == [-2, -1] and len(packing.in_axes) == 1


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _rounded(
    leaf: jax.Array, packing: Packing, format: str, options: tuple[str | None, bool]
) -> ScaledArray:
    dense, axis = (leaf, packing.in_axes[0]) if _is_plain(packing) else (packing.merged(leaf), -1)
    q = quantize(dense, format, axis=axis, scale_rounding=options[0], zero_points=options[1])
    return prepare(q)._standing_for(leaf.dtype)
