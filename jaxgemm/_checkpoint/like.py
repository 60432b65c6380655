"""Whether a tensor of a checkpoint fits its leaf of `like`."""

import jax

from jaxgemm._checkpoint.casts import can_hold
from jaxgemm._checkpoint.entry import Entry
from jaxgemm._checkpoint.file import Deferred
from jaxgemm._checkpoint.safetensors import Leaf, Quantized, is_random_key
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.formats import F32
from jaxgemm._transform.packing import Packed


def fault(key: str, like: Leaf | None, entry: Entry | None) -> str | None:
    if entry is None:
        return f"{key!r} is missing."
    if like is None:
        return None
    stored: Deferred | Quantized = entry.value
    if isinstance(stored, ScaledArray) and entry.packing:
        stored = Packed(stored, entry.packing)
    elif isinstance(like, Packed) and not entry.is_unpacked:
        # Other libraries and jaxgemm 0.2.0 store only the `[..., out, in]` matrices, so the caller
        # supplies the packing.
        like = like.weight
    if not _fits(stored, like):
        return f"{key!r} is {described(stored)}, not {described(like)}."
    if entry.may_be_packed and not isinstance(like, Quantized):
        return (
            f"{key!r} is {described(stored)}, but its file is too old to say whether "
            "`quantize_weights` reordered those axes. Give `like` the quantized leaf that was "
            "saved, as that function returns it."
        )
    return None


def _fits(stored: Deferred | Quantized, like: Leaf) -> bool:
    if isinstance(like, Quantized):
        return described(stored) == described(like)
    if is_random_key(like):
        return described(stored) == described(jax.eval_shape(jax.random.key_data, like))
    if stored.shape != tuple(like.shape):
        return False
    if isinstance(stored, Deferred):
        return can_hold(like.dtype, stored.dtype)
    q = stored.weight if isinstance(stored, Packed) else stored
    return can_hold(like.dtype, F32) or like.dtype == q._blocks.format.element


def described(x: Leaf | Deferred) -> str:
    if isinstance(x, Packed):
        axes = f"out = {list(x.packing.out_axes)} and in = {list(x.packing.in_axes)}"
        return f"{described(x.weight)} packed from {list(x.shape)} with the axes {axes}"
    if isinstance(x, ScaledArray):
        return f"{x.format}{list(x.shape)}{' blocked along axis -2' * x._transposed}"
    return f"{x.dtype}{list(x.shape)}"
