"""Casts a tensor to the dtype of its leaf in `like`, without losing what it holds."""

import jax.numpy as jnp
import numpy as np

from jaxgemm._spec.formats import F32, F64

_CHUNK = 2**20  # How many elements are checked at once.
_ROUNDING = 2.0**-8  # The most that rounding to bf16 changes a number by, relative to its size.


def can_hold(target: np.dtype, stored: np.dtype) -> bool:
    """Whether the kinds allow a cast. Integers hold no floats, and reals no complex numbers."""
    kinds = jnp.inexact, jnp.complexfloating
    return all(jnp.issubdtype(target, x) for x in kinds if jnp.issubdtype(stored, x))


def cast(key: str, x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Integers must stay exact. Floats may be rounded, but no more coarsely than bf16 would."""
    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
    if x.dtype == dtype or (is_float and dtype in (F32, F64) and x.itemsize < dtype.itemsize):
        return x.astype(dtype, copy=False)
    x = np.asarray(x)  # What `convert` has made is on a device.
    wide = np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else F64
    with np.errstate(all="ignore"):
        result = x.astype(dtype)
        largest, worst, example = 0.0, 0.0, 0
        for start in range(0, x.size, _CHUNK):
            old, new = (y.reshape(-1)[start : start + _CHUNK] for y in (x, result))
            before, after = old.astype(wide), new.astype(wide)
            kept = (before == after) | (np.isnan(before) & np.isnan(after))
            if is_float:
                largest = np.abs(before).max(where=np.isfinite(before), initial=largest)
            else:  # float64 does not tell the largest integers apart.
                kept &= np.real(new).astype(x.dtype) == old
            changes = np.nan_to_num(abs(after - before), nan=np.inf) if is_float else 1
            errors = np.where(kept, 0, changes)
            if errors.max() > worst:
                worst, example = errors.max(), start + int(errors.argmax())
    if worst > _ROUNDING * largest:
        raise ValueError(
            f"{key!r} is {x.dtype}, and {dtype} cannot hold it: {x.flat[example]} would become "
            f"{result.flat[example]}. Give its leaf of `like` a wider dtype."
        )
    return result
