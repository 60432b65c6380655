"""Tells XLA that a kernel's matrix is still row-major once its tokens are unfolded.

Layouts cross a reshape last of all. So one that a convolution prefers would spread along a residual
stream first, and XLA would then transpose around each kernel.
"""

from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgemm._arrays.meshes import mesh_of
from jaxgemm._spec.jax_probes import is_for_export, partitioned_devices

_row_major = Primitive("jaxgemm_row_major")


def row_major(x: jax.Array) -> jax.Array:
    """`x` itself. Its cotangent is row-major too, as the kernel that reads it needs."""
    return _row_major.bind(x) if x.ndim > 2 else x


def _lower_for_cuda(context: mlir.LoweringRuleContext, x: Any) -> Any:
    is_alone = mesh_of(context.avals_in).empty and partitioned_devices(context) == 1
    if not is_alone or is_for_export(context):
        return [x]

    def constrained(x: jax.Array) -> jax.Array:
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))

    return mlir.lower_fun(constrained, multiple_results=False)(context, x)


_row_major.def_impl(lambda x: x)
_row_major.def_abstract_eval(lambda x: x)
mlir.register_lowering(_row_major, lambda _, x: [x])
mlir.register_lowering(_row_major, _lower_for_cuda, platform="cuda")
ad.deflinear2(_row_major, lambda cotangent, _: [_row_major.bind(cotangent)])
batching.primitive_batchers[_row_major] = lambda xs, dims: (
    _row_major.bind(*xs) if dims[0] == 0 else xs[0],
    dims[0],
)
