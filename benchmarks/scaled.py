"""The contenders on block-scaled operands."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxgemm
from benchmarks import checks, cublas
from benchmarks.cases import Case
from benchmarks.contenders import BF16, F32, OURS, Contender, jitted, normal


def _decoded(q: Any) -> jax.Array:
    """How a JAX user decodes to bf16: one fused, elementwise expression."""
    if not isinstance(q, jaxgemm.ScaledArray):
        return q
    format, (batch, rows, depth) = q._blocks.format, q.shape
    scales = q.scales.astype(F32).repeat(format.block_rows, axis=1)[:, :rows, :, None]
    dense = q.values.reshape(batch, rows, scales.shape[2], -1).astype(F32) * scales
    return dense.astype(BF16).reshape(batch, rows, depth)


def _with_tensor_scales(out: jax.Array, *operands: Any) -> jax.Array:
    for x in operands:
        if getattr(x, "tensor_scale", None) is not None:
            out *= x.tensor_scale[:, None, None].astype(out.dtype)
    return out


def _decode_and_multiply(a: Any, b: Any) -> jax.Array:
    return _with_tensor_scales(jnp.einsum("bmk,bnk->bmn", _decoded(a), _decoded(b)), a, b)


def _scaled_dot(a: jaxgemm.ScaledArray, b: jaxgemm.ScaledArray) -> jax.Array:
    out = lax.scaled_dot(
        a.values,
        b.values,
        lhs_scale=a.scales,
        rhs_scale=b.scales,
        dimension_numbers=(((2,), (2,)), ((0,), (0,))),
        preferred_element_type=BF16,
    )
    return _with_tensor_scales(out, a, b)


def _ours(a: Any, b: Any) -> jax.Array:
    return jaxgemm.matmul(a, b.mT, preferred_element_type=BF16)


def _scaled(case: Case, a_format: str | None, b_format: str) -> dict[str, Contender]:
    batch, m, n, k = case.sizes
    x, w = normal((batch, m, k)), normal((batch, n, k), seed=1)
    a = jaxgemm.quantize(x, a_format) if a_format else x
    b = jaxgemm.quantize(w, b_format, zero_points=b_format.startswith("int4"))
    error = checks.error_of_product(a, b)
    unquantized = jitted(functools.partial(jnp.einsum, "bmk,bnk->bmn"), x, w)
    contenders = {
        OURS: Contender(jitted(_ours, a, b if a_format else jaxgemm.prepare(b)), error),
        "JAX decode": Contender(jitted(_decode_and_multiply, a, b), checks.loosened(error)),
        "lax.scaled_dot": Contender(jitted(_scaled_dot, a, b), checks.loosened(error)),
        "bf16": Contender(unquantized, checks.error_of_product(x, w)),
    }
    contenders["cuBLASLt"] = Contender(cublas.block_fp8(a, b), error)
    contenders["torch._scaled_mm"] = Contender(cublas.row_scaled(a, b), error)
    return contenders


def block_fp8(case: Case) -> dict[str, Contender]:
    return _scaled(case, "fp8_1x128", "fp8_128x128")


def both_in_format(case: Case) -> dict[str, Contender]:
    return _scaled(case, case.kind, case.kind)


def quantized_weights(case: Case) -> dict[str, Contender]:
    return _scaled(case, None, case.kind)


def four_bits(case: Case) -> dict[str, Contender]:
    _, m, n, k = case.sizes
    x, w = normal((m, k)), normal((n, k), seed=1)

    def from_fp8(format: str, q: jaxgemm.ScaledArray) -> Contender:
        run = jitted(lambda x, q: _ours(jaxgemm.quantize(x, format), q), x, q)
        return Contender(run, checks.error_of_product(jaxgemm.quantize(x, format), q))

    contenders = {"bf16": Contender(jitted(jnp.inner, x, w), checks.error_of_product(x, w))}
    for name, format in (("mxfp4", "mxfp4"), ("int4", "int4_1x128")):
        q = _prepared(w, format)
        contenders[name] = Contender(jitted(_ours, x, q), checks.error_of_product(x, q))
        contenders[f"FP8 x {name}"] = from_fp8("fp8_1x128", q)
        if name == "mxfp4":
            contenders["fp8_row x mxfp4"] = from_fp8("fp8_row", q)
    return contenders


@functools.partial(jax.jit, static_argnums=1)
def _prepared(w: jax.Array, format: str) -> jaxgemm.ScaledArray:
    return jaxgemm.prepare(jaxgemm.quantize(w, format, zero_points="int" in format))


def quantize(case: Case) -> dict[str, Contender]:
    _, rows, _, cols = case.sizes
    x = normal((rows, cols))
    ours = jitted(functools.partial(jaxgemm.quantize, format=case.kind, axis=case.axis), x)
    noise = 0.12 if "fp4" in case.kind else 0.03
    return {
        OURS: Contender(ours, lambda q: checks.distance(jaxgemm.dequantize(q), x) / noise),
        "copy": Contender(jitted(jnp.copy, x), lambda copy: checks.distance(copy, x) / 1e-9),
    }
