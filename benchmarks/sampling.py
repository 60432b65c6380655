"""Times the offers that might win on random products. Needs a Hopper GPU."""

import collections
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from benchmarks import products
from benchmarks.products import BF16, F32, InLayer, Job, Kind, Sizes
from benchmarks.samples import Sample
from jaxgemm._cuda import offers
from jaxgemm._cuda.emit.product import emit_product
from jaxgemm._cuda.families import all_families, family_of
from jaxgemm._cuda.plan.family import ranked
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Offer
from jaxgemm._cuda.tuning import search, timing

Draw = tuple[Kind | InLayer, Sizes]

_ANY = products.random_sizes, products.as_in_models, products.many_small_matrices
_BATCHES = (products.many_alike_sides,)
_LAYERS = (products.like_a_layer,)
_ODD = (functools.partial(products.random_sizes, multiples=[1]),)
# With how often each is drawn, and from which sizes.
_KINDS = [
    (4, Kind(BF16, BF16), _ANY),
    (3, Kind(BF16, BF16, b_is_k_major=True), _ANY),
    (2.5, Kind(F32, F32), _ANY),
    (1.5, Kind(F32, F32, b_is_k_major=True), _ANY),
    (1, Kind(BF16, BF16), _ODD),
    (0.7, Kind(F32, F32), _ODD),
    (1, Kind(F32, F32, precision="highest"), _ANY + _LAYERS),
    (0.7, Kind(F32, F32), _LAYERS),
    *((0.3, Kind(F32, F32, precision=x, is_portable=True), _LAYERS) for x in (None, "highest")),
    (0.4, Kind(np.float64, np.float64), _ANY),
    *((1, Kind(x, x), _BATCHES) for x in (BF16, F32, np.float64)),
    (1, Kind(F32, F32, precision="highest"), _BATCHES),
    (1.2, Kind(BF16, BF16, is_grouped=True), _ANY[:2]),
    (1, Kind("mxfp8", "mxfp8"), _ANY + _LAYERS),
    (1.5, Kind("fp8_1x128", "fp8_128x128"), _ANY),
    (0.5, Kind("fp8_1x128", "fp8_1x128"), _ANY),
    (0.3, Kind("fp8_1x128", "fp8_128x128", precision="highest"), _ANY),
    (2, Kind(BF16, "mxfp4", is_prepared=True), _ANY + _LAYERS),
    (1, Kind(BF16, "mxfp8"), _ANY + _LAYERS),
    (1, Kind(BF16, "int4_1x128", is_prepared=True), _ANY[1:2] + _LAYERS),
    (0.4, Kind(BF16, "int8_row"), _ANY[1:2] + _LAYERS),
    (1.2, Kind("fp8_1x128", "mxfp4", is_prepared=True), _LAYERS),
    (1.2, Kind("fp8_row", "mxfp4", is_prepared=True), _LAYERS),
    (0.8, Kind("fp8_1x128", "int4_1x128", is_prepared=True), _LAYERS),
    (2, Kind("fp8_1x128", "fp8_128x128"), (products.like_decoding,)),
    *(
        (1, Kind(BF16, format, is_prepared=True), (products.like_decoding,))
        for format in ("mxfp4", "int4_1x128")
    ),
    *(
        (
            0.5,
            Kind(BF16, format, is_prepared=True, is_portable=True),
            (products.like_decoding, *_LAYERS),
        )
        for format in ("mxfp4", "int4_1x128", "mxfp8", "int8_row")
    ),
    (0.6, Kind(BF16, BF16, is_grouped=True), (products.like_experts,)),
    (4, Kind(BF16, BF16), _LAYERS),
    (4, Kind(BF16, BF16, b_is_k_major=True), _LAYERS),
    (3, Kind(BF16, BF16, a_is_m_major=True), (products.like_a_weight_gradient,)),
    (3, Kind("fp8_1x128", "fp8_128x128"), _LAYERS),
    (0.7, Kind(BF16, BF16, epilogue="gelu"), _LAYERS),
    (0.5, Kind(BF16, BF16, epilogue="residual"), _LAYERS),
    (0.8, Kind(BF16, BF16, a_is_m_major=True, epilogue="sum"), (products.like_a_weight_gradient,)),
]
_DECODING, _EXPERTS = (products.like_decoding,), (products.like_experts,)
_GRAMS = (products.like_a_gram_matrix,)
_SYMMETRIC = functools.partial(Kind, b_is_k_major=True, is_symmetric=True)
_IN_LAYERS = [
    (1.5, InLayer("keeping", trains=True), _LAYERS),
    (1.5, InLayer("half_activating", trains=True), _LAYERS),
    (1, InLayer("half_activating"), _LAYERS),
    (1.5, InLayer("half_differentiating", trains=True), _LAYERS),
    (1.5, InLayer("fp8_block_activating", recipe="fp8_block", trains=True), _LAYERS),
    (1.5, InLayer("fp8_block_differentiating", recipe="fp8_block", trains=True), _LAYERS),
    *((1, InLayer("residual", recipe=x), _LAYERS) for x in (None, "fp8_block")),
    (2, _SYMMETRIC(BF16, BF16), _GRAMS),
    (1, _SYMMETRIC(BF16, BF16, epilogue="residual"), _GRAMS),
    *((1, _SYMMETRIC(F32, F32, precision=x), _GRAMS) for x in (None, "highest")),
    *(
        (1.5, InLayer("exponentiating", recipe=x), (products.like_a_vocabulary,))
        for x in (None, "fp8_block")
    ),
    (2, InLayer("half_gated", trains=True), _LAYERS),
    (1.5, InLayer("half_gated"), _LAYERS + _DECODING),
    (1.5, InLayer("half_sloping", trains=True), _LAYERS),
    (1.5, InLayer("fp8_block_gated", recipe="fp8_block", trains=True), _LAYERS),
    (1, InLayer("transposing", recipe="fp8_block", trains=True), _LAYERS),
    (1, InLayer("fp8_block_paired", recipe="fp8_block", trains=True), _LAYERS),
    (1, InLayer("gated", "fp8_128x128", "fp8_block"), _LAYERS + _DECODING),
    *(
        (1, InLayer("gated", x), _LAYERS + _DECODING)
        for x in ("mxfp4", "mxfp8", "int4_1x128", "int8_row")
    ),
    *((1, InLayer("4_gated", x, "fp8_block"), _LAYERS) for x in ("mxfp4", "int4_1x128")),
    *(
        (1.2, InLayer(name, trains=True, is_grouped=True), _EXPERTS)
        for name in (
            r"half_\d",
            "half_gated",
            "scored",
            "paired",
            r"half_gathering_\d",
            "b_gathering",
            "gathering_gated",
            "gathering_sloping",
        )
    ),
    *(
        (1.2, InLayer(name, recipe="fp8_block", trains=True, is_grouped=True), _EXPERTS)
        for name in (r"fp8_block_\d", "block_paired", "block_gathering", "gated_gathering")
    ),
]
_PER_FAMILY = 2, 11  # The fewest offers of a family within reach, and the most.
_REACH = 2.2, 1.25  # Of the quickest prediction: for a family's first few, and for its others.
_LARGEST_IN_A_LAYER = 1.2e8  # A step has up to five arrays of this many elements.
_AT_ONCE = 6  # Products whose operands a process holds together.


def random_products(rng: random.Random, count: int, in_layers: bool = False) -> list[Draw]:
    kinds = _IN_LAYERS if in_layers else _KINDS
    drawn = rng.choices(kinds, [weight for weight, *_ in kinds], k=count)

    def sizes_from(draws: Sequence[Callable[[random.Random], Sizes]]) -> Sizes:
        batch, m, n, k = sizes = rng.choice(draws)(rng)
        is_large = in_layers and batch * max(m * n, m * k, n * k) > _LARGEST_IN_A_LAYER
        return sizes_from(draws) if is_large else sizes

    return [(kind, sizes_from(draws)) for _, kind, draws in drawn]


def contenders(job: Job) -> dict[str, list[Offer]]:
    """The offers that compete, under "", and apart from them those that only `kernel=` reaches."""
    gemm, gpu = Gemm.of(job.product), job.gpu
    slowest_first = sorted(offers.offers(gemm, gpu), key=lambda x: -x.microseconds)
    best = {family_of(offer.choice.kernel): offer for offer in slowest_first}
    least = slowest_first[-1].microseconds
    found: dict[str, list[Offer]] = {"": []}
    for family, first in best.items():
        for rank, (_, choice) in enumerate(ranked(family, first.launch.problem, gpu)):
            offer = offers.offer(gemm, gpu, first.launch, choice)
            if (
                rank == _PER_FAMILY[1]
                or offer.microseconds > least * _REACH[rank >= _PER_FAMILY[0]]
            ):
                break
            found[""].append(offer)
    if gemm.depth % 5 == 0 or gemm.a.dtype == np.float64:  # A few are enough.
        for family, _ in offers.launches(gemm, gpu, all_families()):
            if family not in best and family.folder == "sm80":
                each = (offers.offers(gemm, gpu, kernel.name) for kernel in family.kernels)
                found[family.name] = [min(x, key=lambda y: y.microseconds) for x in each]
    return found


def measure(all_products: list[Draw], processes: int) -> Iterator[list[Sample]]:
    """While one process times its offers, the others compile theirs."""
    batches = [all_products[i : i + _AT_ONCE] for i in range(0, len(all_products), _AT_ONCE)]
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(0.85 / processes)
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer="
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(processes, context) as pool,
    ):
        yield from pool.map(functools.partial(measure_some, gpu=manager.Lock()), batches)


def measure_some(some: list[Draw], gpu: contextlib.AbstractContextManager[Any]) -> list[Sample]:
    prepared = [_prepared(product) for product in some]
    with gpu:
        calls, uses = [], collections.Counter[str]()
        for samples, start in prepared:
            for sample, call in zip(samples, start(), strict=True):
                uses[sample.choice.kernel] += 1
                calls.append((uses[sample.choice.kernel], sample.choice.kernel, sample, call))
        # So that a kernel seldom follows itself, which would find its code in the cache.
        calls.sort(key=lambda x: x[:2])
        timings = timing.time_in_turns([x[3] for x in calls], 3, _is_the_offers_own)
        samples = [x[2] for x in calls]
    return [
        sample._replace(microseconds=timed.microseconds, others=outside_the_kernel(timed))
        for sample, timed in zip(samples, timings, strict=True)
    ]


def _prepared(product: Draw) -> tuple[list[Sample], Callable[[], list[Callable[[], object]]]]:
    """Untimed samples, and what puts their operands on the GPU and gives a call for each.

    The offers are branches of one program, which compiles much sooner than one for each.
    """
    wide = product[0].a == np.float64
    with jax.enable_x64(wide):
        job = product[0].job(product[1])
        timed = [(key, offer) for key, some in contenders(job).items() for offer in some]
        branches = [functools.partial(emit_product, offer, gpu=job.gpu) for _, offer in timed]
        operands = search.random_operands(job.product)
        program = jax.jit(lambda index, x: lax.switch(index, branches, x))
        compiled = program.lower(np.int32(0), operands).compile()

    def run(index: jax.Array, operands: Any) -> object:
        with jax.enable_x64(wide):
            return jax.block_until_ready(compiled(index, operands))

    def start() -> list[Callable[[], object]]:
        with jax.enable_x64(wide):
            indices, on_gpu = jax.device_put((list(map(np.int32, range(len(timed)))), operands))
        return [functools.partial(run, index, on_gpu) for index in indices]

    name = str(job.product)
    return [Sample(name + key, job.gpu, x.launch.problem, x.choice) for key, x in timed], start


def _is_the_offers_own(activity: timing.Activity) -> bool:
    """The switch clamps its index, and copies it to the host."""
    return "clamp" not in activity.name and "memcpy" not in activity.name.lower()


def outside_the_kernel(timed: timing.Timing) -> float:
    """A kernel may start early and wait for the one before it, so their times do not add up."""
    names, times = zip(*timed.kernels, strict=True)
    own = next(index for index, name in enumerate(names) if "gemm_kernel" in name)
    return max(sum(times[:own]), timed.microseconds - times[own])
