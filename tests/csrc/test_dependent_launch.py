"""A kernel lets the next one start early only if that is ours, in the same call.

XLA's kernels would start early too, and their non-coherent loads could then read a stale result.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda.tuning.timing import time_in_turns
from tests.reference import normal

pytestmark = [pytest.mark.gpu, pytest.mark.hopper, pytest.mark.usefixtures("fast_mx_route")]

# With this K, a product of few tiles is long, and idle SMs are free to start the next kernel.
DEPTH = 2**16


def dense(rng):
    def product(x, w):
        return jaxgemm.matmul(x, w.T, kernel="sm90_half_128x128")

    return product, *[normal(rng, (512, DEPTH))] * 2


def chain(rng):
    def layer(x, w):
        return jaxgemm.mlp(x, w, w, w.T)

    return layer, normal(rng, (16, 8192)), normal(rng, (8192, 3072))


def unsorted(rng):
    def layer(x, w):
        return jaxgemm.moe(x, jnp.arange(2)[None], x[:, :2], w, w, w)

    return layer, normal(rng, (1, 4096)), normal(rng, (2, 4096, 4096))


def guarded(rng):
    """Every row is redone, so the call's last kernel is a long one."""
    x = rng.standard_normal((256, DEPTH), np.float32)
    gains = np.where(np.arange(DEPTH) % 64 < 32, 2.0**18, 1).astype(np.float32)
    return lambda a, b: a @ b.mT, *(jaxgemm.quantize(y, "mxfp8") for y in (x * gains, x / gains))


def overlaps(function, *args):
    """For each kernel of ours, the next kernel's name, and the part of ours that it overlapped."""
    seen = []
    followed = jax.jit(lambda *args: jnp.sin(function(*args)))

    def record(activity):
        seen.append(activity)
        return True

    def call():
        """The last of these is queued while the GPU is busy, so the host's pace does not show."""
        jax.block_until_ready([followed(*args) for _ in range(4)])

    time_in_turns([call], repeats=1, counts=record)
    return [
        (after.name, (own.end - after.start) / (own.end - own.start))
        for own, after in itertools.pairwise(sorted(seen))
        if "jaxgemm" in own.name
    ]


@pytest.mark.parametrize("make", [dense, chain, unsorted, guarded])
def test_only_our_own_kernels_start_early(rng, make):
    *inside, (name, overlap) = overlaps(*make(rng))
    # Any kernel's blocks let the next one start as they exit, a moment before its recorded end.
    assert "jaxgemm" not in name and overlap < 0.5
    if make is guarded:
        assert any("jaxgemm" in name and overlap > 0 for name, overlap in inside)
