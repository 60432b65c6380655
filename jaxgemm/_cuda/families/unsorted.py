"""Whether a layer of experts can run with no sort, and its price: see csrc/unsorted/experts.h."""

import jax

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.costs import slowest
from jaxgemm._cuda.plan.gemm import size_in_bytes
from jaxgemm._cuda.plan.launch import Work
from jaxgemm._program.experts import Experts
from jaxgemm._program.gated import OUT
from jaxgemm._program.product import Weight
from jaxgemm._spec.axes import K, N
from jaxgemm._spec.precision import is_highest

SUMMED = K, K, N  # Gate, up and down sum along these.
_MOST_TOKENS, _MOST_CHOICES, _MOST_TERMS = 8, 16, 2**15
_UNIT_BITS = 128
_VECTOR = 8
_TEXT = "unsorted: one call runs both products, and each block looks up its own experts"

# These were measured on an H100, on 13 layers with 1 to 16 tokens.
_FIXED_MICROSECONDS = 5
_MEMORY_EFFICIENCY = 0.9
# An SM works through so many bytes of each kind of weight in a microsecond.
_NO_DECODING, _ACROSS_ROWS, _DECODING, _UNPREPARED_NIBBLES = 45_000, 32_000, 26_000, 19_000
_SHARPNESS = 8


def unsorted_work(op: Experts, gpu: Gpu) -> Work | None:
    """Memory gives each expert in use once, and the SMs work through it for each choice of it.

    As in the price of a grouped product, the choices are taken to use as many experts as they can.
    """
    if not (gpu.is_hopper and _fits(op)):
        return None
    memory = cores = 0.0
    for weight, summed in zip(op.layer.weights, SUMMED, strict=True):
        count, choices = weight.values.shape[0], op.experts.size
        size = sum(size_in_bytes(x.shape[1:], x.dtype) for x in jax.tree.leaves(weight))
        memory += min(choices, count) * size / (_MEMORY_EFFICIENCY * gpu.memory_bandwidth / 1e6)
        cores += choices * size / (_sm_rate(op, weight, summed) * gpu.sm_count)
    return Work(_TEXT, _FIXED_MICROSECONDS + slowest(_SHARPNESS, memory, cores))


def _sm_rate(op: Experts, weight: Weight, summed: int) -> int:
    w = weight.values
    if weight.labels[-1] != summed:
        return _ACROSS_ROWS
    if not isinstance(w, Blocks) or (op.layer.recipe and w.format.is_block_fp8):
        return _NO_DECODING
    return _UNPREPARED_NIBBLES if w.format.has_nibbles and not w.prepared else _DECODING


def _fits(op: Experts) -> bool:
    layer, (tokens, k) = op.layer, op.experts.shape
    gate, up, down = layer.weights
    d = op.x.shape[1]
    n, d_out = (down.values.shape[down.labels.index(label)] for label in (N, OUT))
    is_short = tokens <= _MOST_TOKENS and k <= _MOST_CHOICES and max(d, k * n, d_out) <= _MOST_TERMS
    is_alike = (gate.values, gate.labels) == (up.values, up.labels)
    can_read = (_can_read(op, *each) for each in zip(layer.weights, SUMMED, strict=True))
    return not op.saves and is_short and is_alike and all(can_read)


def _can_read(op: Experts, weight: Weight, summed: int) -> bool:
    """The kernel copies rows in units of 16 bytes, and decodes them to 16 bits."""
    w, layer = weight.values, op.layer
    if not isinstance(w, Blocks):
        return w.shape[-1] % _VECTOR == w.shape[weight.labels.index(summed)] % _VECTOR == 0
    is_too_coarse = w.format.is_integer and is_highest(layer.precision)
    is_whole = w.shape[-1] * (4 if w.format.has_nibbles else 8) % _UNIT_BITS == 0
    return weight.labels[-1] == summed and is_whole and not is_too_coarse
