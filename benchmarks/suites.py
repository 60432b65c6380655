"""For each kind of case: who competes, and what their results must equal."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgemm
from benchmarks import cases, cublas
from benchmarks.cases import Case

BF16, F32 = jnp.bfloat16, jnp.float32
_SAMPLED = 96  # Rows and columns of each result that are checked in float64.


class Contender(NamedTuple):
    run: Callable[[], Any]
    error: Callable[[Any], float] | None  # Of a result, as a multiple of what is allowed.


class Suite(NamedTuple):
    title: str
    cases: list[Case]
    contenders: Callable[[Case], dict[str, Contender]]
    peers: tuple[str, ...]  # The speed-up is over the fastest of these.


def jitted(function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    compiled = jax.jit(lambda *args: function(*args))
    return lambda: jax.block_until_ready(compiled(*args))


@functools.cache
def _noise() -> jax.Array:
    return jax.random.normal(jax.random.key(0), (2**29 + 2**26,), F32)


def normal(shape: tuple[int, ...], dtype: Any = BF16, second: bool = False) -> jax.Array:
    """Slices of one draw: the generator takes longer to compile than a case takes to run."""
    count = math.prod(shape)
    start = _noise().size - count if second else 0
    return jax.jit(lambda x: x[start : start + count].reshape(shape).astype(dtype))(_noise())


def _error_of_product(a: Any, b: Any, bound: float = 4e-3) -> Callable[[Any], float]:
    """Compares a sample of `a @ b.mT`, edges included, with NumPy. `bound` suits bf16."""
    rows, cols = (np.linspace(0, x.shape[-2] - 1, _SAMPLED).astype(int) for x in (a, b))

    @jax.jit
    def sample(a: Any, b: Any) -> list[jax.Array]:
        return [
            jaxgemm.dequantize(x[-1][picks]) if isinstance(x, jaxgemm.ScaledArray) else x[-1][picks]
            for x, picks in ((a, rows), (b, cols))
        ]

    x, w = (np.asarray(part).astype(np.float64) for part in sample(a, b))
    expected = x @ w.T
    pick = jax.jit(lambda out: out[-1][rows[:, None], cols])

    def error(out: Any) -> float:
        out = out if isinstance(out, jax.Array) else cublas.to_jax(out)
        difference = np.asarray(pick(out)).astype(np.float64) - expected
        return float(np.linalg.norm(difference) / np.linalg.norm(expected) / bound)

    return error


def _decoded(q: Any) -> jax.Array:
    """How a JAX user decodes to bf16: one fused, elementwise expression."""
    if not isinstance(q, jaxgemm.ScaledArray):
        return q
    format, (batch, rows, depth) = q._blocks.format, q.shape
    scales = q.scales.astype(F32).repeat(format.block_rows, axis=1)[:, :rows, :, None]
    dense = q.values.reshape(batch, rows, -1, format.block_cols).astype(F32) * scales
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


def dense(case: Case) -> dict[str, Contender]:
    batch, m, n, k = case.sizes
    a, b = normal((batch, m, k), case.kind), normal((batch, k, n), case.kind, second=True)
    error = _error_of_product(a, b.mT)
    runs = {"jaxgemm": jitted(jaxgemm.matmul, a, b), "jnp.matmul": jitted(jnp.matmul, a, b)}
    if cublas.available():
        runs["cuBLAS"] = cublas.bmm(a, b)
    return {name: Contender(run, error) for name, run in runs.items()}


def _scaled(case: Case, formats: tuple[str | None, str], others: set[str]) -> dict[str, Contender]:
    batch, m, n, k = case.sizes
    x, w = normal((batch, m, k)), normal((batch, n, k), second=True)
    a, b = jaxgemm.quantize(x, formats[0]) if formats[0] else x, jaxgemm.quantize(w, formats[1])
    error = _error_of_product(a, b)
    contenders = {"jaxgemm": Contender(jitted(_ours, a, b), error)}
    for name, function in (("JAX decode", _decode_and_multiply), ("lax.scaled_dot", _scaled_dot)):
        if name in others:
            # These round to bf16 several times.
            contenders[name] = Contender(jitted(function, a, b), lambda out: error(out) / 4)
    if "bf16" in others:
        run = jitted(functools.partial(jnp.einsum, "bmk,bnk->bmn"), x, w)
        contenders["bf16"] = Contender(run, _error_of_product(x, w))
    if "cuBLASLt" in others and cublas.available():
        contenders["cuBLASLt"] = Contender(cublas.block_fp8(a, b), error)
    return contenders


def block_fp8(case: Case, others: tuple[str, ...] = ("JAX decode", "bf16")) -> dict[str, Contender]:
    return _scaled(case, ("fp8_1x128", "fp8_128x128"), {"cuBLASLt", *others})


def microscaling(case: Case) -> dict[str, Contender]:
    return _scaled(case, (case.kind, case.kind), {"JAX decode", "lax.scaled_dot", "bf16"})


def quantized_weights(case: Case) -> dict[str, Contender]:
    return _scaled(case, (None, case.kind), {"JAX decode", "bf16"})


def quantize(case: Case) -> dict[str, Contender]:
    _, rows, _, cols = case.sizes
    x, axis = normal((rows, cols)), -2 if case.label else -1
    ours = jitted(functools.partial(jaxgemm.quantize, format=case.kind, axis=axis), x)
    noise = 0.12 if "fp4" in case.kind else 0.03

    @jax.jit
    def distance(q: jaxgemm.ScaledArray, x: jax.Array) -> jax.Array:
        return jnp.linalg.norm(jaxgemm.dequantize(q) - x) / jnp.linalg.norm(x.astype(F32))

    return {
        "jaxgemm": Contender(ours, lambda q: float(distance(q, x)) / noise),
        "copy": Contender(jitted(jnp.copy, x), None),
    }


SUITES = {
    "dense": Suite("Dense", cases.DENSE, dense, ("jnp.matmul", "cuBLAS")),
    "fp8": Suite("Block FP8", cases.BLOCK_FP8, block_fp8, ("cuBLASLt",)),
    "layers": Suite(
        "Block FP8 in real models' layers",
        cases.MODEL_LAYERS,
        functools.partial(block_fp8, others=()),
        ("cuBLASLt",),
    ),
    "mx": Suite("Microscaling", cases.MICROSCALING, microscaling, ("JAX decode", "lax.scaled_dot")),
    "weights": Suite(
        "bf16 x quantized weights", cases.QUANTIZED_WEIGHTS, quantized_weights, ("bf16",)
    ),
    "quantize": Suite("Quantize", cases.QUANTIZE, quantize, ("copy",)),
}
