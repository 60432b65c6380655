"""The grouped products on a GPU: the same kernels, on tiles that the device places."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._axes import oriented
from jaxgemm._blocks import Blocks, Operand
from jaxgemm._cuda import library, repack, xla
from jaxgemm._cuda.call import COLUMN_MAJOR, ROW_MAJOR, Buffer, nominal
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.gemm import LIGHT_TAKES, SKEWED, VECTOR_TAKES
from jaxgemm._cuda.kernel_table import DIRECT, LIGHT, VECTOR
from jaxgemm._cuda.launch import Pick, Request, problem_of, rehearse, schedule, time_of
from jaxgemm._cuda.layout import View
from jaxgemm._cuda.notes import note
from jaxgemm._cuda.problem import Problem
from jaxgemm._cuda.product import bf16_parts, splits_in_two
from jaxgemm._cuda.routes import Factor, choose_route
from jaxgemm._cuda.sides import Padding, Side, scale_attributes
from jaxgemm._cuda.tuning.jobs import tunable
from jaxgemm._formats import BF16, F16, F32, ceil_div
from jaxgemm._portable import grouped as portable
from jaxgemm._precision import Precision, is_highest

_B, _G, _M, _K, _N = range(5)


class _Way(NamedTuple):
    families: tuple[str, ...]
    paddings: tuple[Padding, Padding]

    def buffers(self, sides: tuple[Side, Side], gpu: Gpu) -> dict[str, Buffer]:
        a, b = sides
        layout = ROW_MAJOR if b.labels[-1] == _K else COLUMN_MAJOR
        of_a = _buffers("a", a, ROW_MAJOR, gpu, self.paddings[0])
        return of_a | _buffers("b", b, layout, gpu, self.paddings[1])

    def time(
        self, sides: tuple[Side, Side], out: Buffer, gpu: Gpu, details: Mapping[str, Any]
    ) -> float:
        arguments = self.buffers(sides, gpu)
        problem = problem_of(self.families, arguments["a"], arguments["b"], out, **details)
        return time_of(problem, arguments, gpu)


def _product(
    lhs: Operand,
    rhs: Operand,
    group_sizes: jax.Array,
    *,
    gpu: Gpu,
    rhs_is_nk: bool,
    dtype: np.dtype,
    precision: Precision,
    kernel: Pick = None,
) -> jax.Array:
    request = Request(gpu, dtype, kernel)
    params: dict[str, Any] = {"rhs_is_nk": rhs_is_nk, "precision": precision}
    fallback = functools.partial(portable.product, lhs, rhs, group_sizes, dtype=dtype, **params)
    if _takes_over(lhs, rhs, group_sizes, request, precision):
        return fallback()
    if splits_in_two(lhs, rhs, precision):
        multiply = functools.partial(_product, gpu=gpu, dtype=F32, kernel=kernel, **params)
        parts = bf16_parts(rhs if isinstance(lhs, Blocks) else lhs)
        pairs = ((lhs, part) if isinstance(lhs, Blocks) else (part, rhs) for part in parts)
        return jnp.add(*(multiply(lhs=a, rhs=b, group_sizes=group_sizes) for a, b in pairs)).astype(
            dtype
        )

    factors = Factor(lhs, (_B, _M, _K)), Factor(rhs, oriented((_B, _G, _K, _N), rhs_is_nk))
    batch, groups = _batch_size(lhs, rhs, group_sizes), nominal(group_sizes.shape[1])
    (_, m, k), n = lhs.shape, rhs.shape[2 if rhs_is_nk else 3]
    details: dict[str, Any] = {"row_groups": groups, "allows_portable": False}
    members = nominal(batch)
    sizes = Problem(
        (),
        members,
        nominal(m),
        nominal(n),
        nominal(k),
        members,
        members * groups,
        dtype.itemsize,
        **details,
    )
    with note.listen() as notes:
        families, a, b = choose_route(*factors, (_K,), sizes, request, is_highest(precision))
    if families[0] in ("f32", "f64"):
        note("XLA: computes the product, since no grouped kernel has this precision")
        return fallback()
    for text in notes:
        note(text)
    if b.scale_rows == 1:
        families = tuple(family for family in families if family != "fp8_block")
    if b.labels[-1] != _K and a.scales is not None:  # Scaled kernels read only along K.
        b = b._replace(values=b.values.mT, labels=oriented(b.labels, True))

    sides = a.with_row_scales(), b
    shape = batch, 1, m, n

    def time(way: _Way) -> float:
        return rehearse(lambda: way.time(sides, _result(shape, request), gpu, details))

    ways = _ways(families, b, sizes, request)
    way = ways[0] if len(ways) == 1 else min(ways, key=time)
    arguments = way.buffers(sides, gpu)
    attributes = scale_attributes(*sides) | {"grouped_axis": "rows"}
    out = _launch(way.families, arguments, shape, group_sizes, request, attributes, details)
    return out.reshape(batch, m, n)


def _outer_product(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    *,
    gpu: Gpu,
    dtype: np.dtype,
    precision: Precision,
    kernel: Pick = None,
) -> jax.Array:
    request = Request(gpu, dtype, kernel)
    wide = lhs.dtype.itemsize > 2
    if wide:
        note("XLA: computes the product, since only 16-bit kernels sum over groups")
    if wide or _takes_over(lhs, rhs, group_sizes, request, precision):
        return portable.outer_product(lhs, rhs, group_sizes, dtype=dtype, precision=precision)
    a, b = Side(lhs, (_B, _M, _K)), Side(rhs, (_B, _M, _N))
    arguments = _buffers("a", a, COLUMN_MAJOR, gpu) | _buffers("b", b, COLUMN_MAJOR, gpu)
    batch, groups = _batch_size(lhs, rhs, group_sizes), group_sizes.shape[1]
    details = {
        "k": ceil_div(nominal(lhs.shape[1]), nominal(groups)),
        "may_split": False,
        "allows_portable": False,
    }
    shape = (batch, groups, lhs.shape[2], rhs.shape[2])
    attributes = {"grouped_axis": "depth"}
    return _launch(("half",), arguments, shape, group_sizes, request, attributes, details)


product = tunable("grouped product", _product)
outer_product = tunable("grouped outer product", _outer_product)


def _takes_over(
    lhs: Operand, rhs: Operand, group_sizes: jax.Array, request: Request, precision: Precision
) -> bool:
    if xla.takes_over(lhs, rhs, request, precision) or math.prod(group_sizes.shape) == 0:
        return True
    if not request.gpu.is_hopper:
        note("XLA: computes the product, since only Hopper has grouped kernels")
    return not request.gpu.is_hopper


def _ways(families: tuple[str, ...], b: Side, sizes: Problem, request: Request) -> list[_Way]:
    family, forced, neither = families[0], request.forced, (Padding.NONE, Padding.NONE)
    usual = _Way(families, neither if family in DIRECT else (Padding.LINES, Padding.LINES))
    others = []
    if family in VECTOR_TAKES and request.weighs_vector(sizes.m, sizes.row_groups):
        others.append(_Way((VECTOR,), neither))
    if family in LIGHT_TAKES and request.weighs_light(sizes.m, sizes.k):
        others.append(_Way((LIGHT,), neither))
    if family in SKEWED and (forced is not None or not b.is_aligned):
        others.append(_Way((SKEWED[family],), (Padding.LINES, Padding.NONE)))
    if forced is None:
        return [usual, *others]
    return [way for way in others if forced.family in way.families] or [usual]


def _batch_size(*operands: Any) -> int:
    return next((x.shape[0] for x in operands if x.shape[0] != 1), 1)


def _buffers(
    name: str, side: Side, layout: str, gpu: Gpu, padding: Padding = Padding.LINES
) -> dict[str, Buffer]:
    """The axes stay as they lie, with the groups, if any, as the inner batch level."""
    batch, *inner, first, second = side.labels
    view = View(side.labels, ((batch,), tuple(inner), (first,), (second,)), layout)
    return side.buffers(name, view, gpu, padding)


def _result(shape: tuple[int, ...], request: Request) -> Buffer:
    return Buffer(
        jax.ShapeDtypeStruct(shape, request.dtype if request.dtype in (BF16, F16) else F32)
    )


def _launch(
    families: tuple[str, ...],
    arguments: dict[str, Buffer],
    shape: tuple[int, ...],
    group_sizes: jax.Array,
    request: Request,
    attributes: Mapping[str, int | str],
    details: Mapping[str, Any],
) -> jax.Array:
    out = _result(shape, request)
    problem = problem_of(families, arguments["a"], arguments["b"], out, **details)
    attributes = {**attributes, **schedule(problem, request)}
    arguments = arguments | {"group_sizes": Buffer(group_sizes[:, None, None])}
    arrays = repack.call_repacking(library.GEMM, arguments, {"out": out}, attributes)
    return arrays["out"].astype(request.dtype)
