"""The peers that run through PyTorch. They get the same numbers, in the layouts they prefer."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxgemm

try:
    import torch
except ImportError:
    torch = None

# Left out of the tables without PyTorch.
NAMES = ("cuBLAS", "cuBLASLt", "torch._grouped_mm", "torch._scaled_mm")
_PRECISION = threading.Lock()  # All threads share PyTorch's switch for TF32.


def available() -> bool:
    return torch is not None and torch.cuda.is_available()


def to_torch(x: jax.Array) -> Any:
    if x.dtype == jnp.float8_e4m3fn:
        return to_torch(x.view(jnp.uint8)).view(torch.float8_e4m3fn)
    return torch.from_dlpack(x.block_until_ready())


def to_jax(x: Any) -> jax.Array:
    return jnp.from_dlpack(torch.stack(x) if isinstance(x, list) else x)


def _peer(set_up: Callable[..., Callable[[], Any]]) -> Callable[..., Callable[[], Any]]:
    """Puts the set-up off until the first run, and makes each run wait for the GPU."""

    @functools.wraps(set_up)
    def make(*args: Any) -> Callable[[], Any]:
        ready = functools.cache(lambda: set_up(*args))

        def run() -> Any:
            out = ready()()
            # A wait for the whole GPU would break a CUDA graph that another thread is capturing.
            torch.cuda.current_stream().synchronize()
            return out

        return run

    return make


def _with_tf32(allowed: bool, function: Callable[..., Any], *args: Any) -> Any:
    with _PRECISION:
        torch.backends.cuda.matmul.allow_tf32 = allowed
        return function(*args)


@_peer
def bmm(a: jax.Array, b: jax.Array, tf32: bool = True) -> Callable[[], Any]:
    return functools.partial(_with_tf32, tf32, torch.bmm, to_torch(a), to_torch(b))


@_peer
def einsums(products: Sequence[tuple[str, jax.Array, jax.Array]], tf32: bool) -> Callable[[], Any]:
    """PyTorch transposes where cuBLAS needs it, and the results are row-major, as JAX's are."""
    given = [(subscripts, to_torch(a), to_torch(b)) for subscripts, a, b in products]
    return lambda: [_with_tf32(tf32, torch.einsum, *x).contiguous() for x in given]


@_peer
def mm(a: jax.Array, b: jax.Array, flip_a: bool, flip_b: bool) -> Callable[[], Any]:
    x, y = to_torch(a), to_torch(b)
    return functools.partial(torch.mm, x.t() if flip_a else x, y.t() if flip_b else y)


@_peer
def add_product(c: jax.Array, a: jax.Array, b: jax.Array) -> Callable[[], Any]:
    """`c += a.T @ b`."""
    total, operands = to_torch(c).clone(), (to_torch(a).t(), to_torch(b))
    return functools.partial(torch.addmm, total, *operands, out_dtype=torch.float32, out=total)


@_peer
def grouped_mm(a: jax.Array, b: jax.Array, sizes: jax.Array) -> Callable[[], Any]:
    ends = to_torch(sizes).cumsum(0, dtype=torch.int32)
    return functools.partial(torch._grouped_mm, to_torch(a), to_torch(b), offs=ends)


@_peer
def block_fp8(a: jaxgemm.ScaledArray, b: jaxgemm.ScaledArray) -> Callable[[], Any]:
    """`a @ b.mT`, one matrix at a time. M is padded to a multiple of 4, as cuBLASLt demands."""
    rows, blocks = a.scales.shape[-2:]
    pad_rows = ((0, 0), (0, -rows % 4), (0, 0))
    a_values = to_torch(jnp.pad(a.values, pad_rows))
    a_scales = to_torch(jnp.pad(a.scales, pad_rows).mT).mT
    b_values = to_torch(b.values)
    # cuBLASLt reads rows of a multiple of 4 scales, and PyTorch wants to be shown unpadded ones.
    padded = to_torch(jnp.pad(b.scales, ((0, 0), (0, 0), (0, -blocks % 4))))
    b_scales = padded.as_strided(b.scales.shape, (padded.stride(0), blocks, 1))

    def multiply() -> list[Any]:
        return [
            torch._scaled_mm(x, w.t(), x_scales, w_scales.t(), out_dtype=torch.bfloat16)[:rows]
            for x, w, x_scales, w_scales in zip(a_values, b_values, a_scales, b_scales, strict=True)
        ]

    return multiply


@_peer
def row_scaled(a: jaxgemm.ScaledArray, b: jaxgemm.ScaledArray) -> Callable[[], Any]:
    """`a[0] @ b[0].mT`."""
    x, w, x_scales, w_scales = (to_torch(x[0]) for x in (a.values, b.values, a.scales, b.scales))
    operands = x, w.t(), x_scales, w_scales.t()
    return functools.partial(torch._scaled_mm, *operands, out_dtype=torch.bfloat16)
