"""What leads a product to each family of kernels."""

from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

from jaxgemm._cuda import device, offers
from jaxgemm._cuda.emit import chain
from jaxgemm._cuda.emit import product as emitter
from jaxgemm._cuda.families import family_of, unsorted
from jaxgemm._cuda.plan.launch import Work
from jaxgemm._cuda.plan.table import all_kernels, kernel_table
from jaxgemm._program import experts
from tests.reference import BF16, EXACT, F32, FP8_SUM, ROUNDED_TO_BF16, TF32, operand


class Family(NamedTuple):
    a: Any  # A dtype or a format.
    b: Any
    bound: float
    precision: str | None = None
    sums: Any = F32


FAMILIES = {
    "half": Family(BF16, BF16, EXACT),
    "half_swapped": Family(BF16, BF16, EXACT),
    "half_paced": Family(BF16, BF16, EXACT),
    "half_streamk": Family(BF16, BF16, EXACT),
    "pingpong": Family(BF16, BF16, EXACT),
    "half_skewed": Family(BF16, BF16, EXACT),
    "fp8": Family("mxfp8", "mxfp8", FP8_SUM),
    "fp8_block": Family("fp8_1x128", "fp8_128x128", FP8_SUM),
    "fp8_rows": Family("fp8_1x128", "fp8_1x128", FP8_SUM),
    "bf16_rows": Family("fp8_1x128", "fp8_128x128", EXACT, "highest"),
    "weights4": Family(BF16, "mxfp4", EXACT),
    "weights8": Family(BF16, "mxfp8", EXACT),
    "integers4": Family(BF16, "int4_1x128", ROUNDED_TO_BF16),
    "coarse_integers4": Family(BF16, "int4_1x128", EXACT),
    "integers8": Family(BF16, "int8_1x64", ROUNDED_TO_BF16),
    "fp8_weights4": Family("fp8_1x128", "mxfp4", FP8_SUM),
    "fp8_row_weights4": Family("fp8_row", "mxfp4", FP8_SUM),
    "fp8_integers4": Family("fp8_1x128", "int4_1x128", FP8_SUM),
    "vector": Family(BF16, BF16, EXACT),
    "light": Family(BF16, BF16, EXACT),
    "small": Family(BF16, BF16, EXACT),
    "small_f32": Family(F32, F32, 1e-5, "highest"),
    "small_f64": Family(np.float64, np.float64, 1e-13, sums=np.float64),
    "tiny": Family(BF16, BF16, EXACT),
    "tf32": Family(F32, F32, TF32),
    "tf32_skewed": Family(F32, F32, TF32),
    "tf32_unaligned": Family(F32, F32, TF32),
    "one_part": Family(F32, F32, TF32),
    "two_parts": Family(F32, F32, 1e-5, "highest"),
    "f32": Family(F32, F32, 1e-5, "highest"),
    "f64": Family(np.float64, np.float64, 1e-13, sums=np.float64),
    "f64_tall": Family(np.float64, np.float64, 1e-13, sums=np.float64),
}


def precision_for(family):
    return jax.enable_x64(family.sums == np.float64)


def host_operand(rng, shape, kind):
    """Made on the CPU: one compilation fewer for each shape, on the GPU's slower compiler."""
    if not isinstance(kind, str):
        return rng.standard_normal(shape).astype(kind)
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(operand(rng, shape, kind))


NEVER_RAN = set()  # Forced choices that no lowered product has used yet. A test must leave none.


def force(monkeypatch, choice, where=bool):
    """Runs this choice, even if the planner would refuse its schedule, or else fails the test.

    It applies to each product with the steps and the gathering that its kernel is built for, and
    `where` holds of its Gemm.
    """
    family, used = family_of(choice.kernel), []
    if not family.runs_on(device.local_gpu() or device.H100):
        pytest.skip("forces a kernel of Hopper's")

    def forced(gemm, gpu, pick=None, others=offers.offers):
        if not used:
            NEVER_RAN.add(choice)
        if not (family.is_built_for(gemm) and where(gemm)):
            return others(gemm, gpu, pick)
        launches = offers.launches(gemm, gpu, [family])
        whole = [x for _, x in launches if x.out.tensor.labels == gemm.out.labels]
        # Of several steps, the planner may yet give the kernel only the first.
        assert whole or gemm.steps[1:], f"{choice} cannot run {gemm.a} x {gemm.b}"
        found = (offers.offer(gemm, gpu, launch, choice) for launch in whole)
        # Any program with this kernel in it must be the cheapest, even beside forced plain ones.
        discount = Work("forced", -1e7 if gemm.steps else -1e6)
        return [x._replace(work=(*x.work, discount)) for x in found]

    def watched(offer, *arguments, call_of=emitter.call_of):
        if offer.choice == choice:
            used.append(offer)
            NEVER_RAN.discard(choice)
        return call_of(offer, *arguments)

    monkeypatch.setattr(offers, "offers", forced)
    for module in (emitter, chain):
        monkeypatch.setattr(module, "call_of", watched)
    jax.clear_caches()


def names_in(*families):
    return [name for name, kernel in kernel_table().items() if kernel.family in families]


def tile_of(name):
    """Of a persistent kernel."""
    return family_of(name).tile(kernel_table()[name])


STEP_KERNELS = [
    name
    for name in all_kernels()
    if family_of(name).step_lists[0] and "gathering" not in name and "scored" not in name
]
PERSISTENT = [name for name, kernel in kernel_table().items() if kernel.folder == "sm90"]

PORTABLE = [name for name, kernel in kernel_table().items() if kernel.folder.startswith("sm80")]


def one_kernel_of_each_family():
    """A mainloop with slices counts as a family of its own."""

    def kind(name):
        return family_of(name), name in PERSISTENT and tile_of(name).slices > 1

    return list({kind(name): name for name in reversed(kernel_table())}.values())


def always_gather(monkeypatch):
    """Also at sizes where copying a layer's rows is quicker."""
    variants = experts._Experts.variants.fget
    monkeypatch.setattr(experts._Experts, "variants", property(lambda op: variants(op)[-1:]))
    jax.clear_caches()


def sorts(monkeypatch, does):
    """Overrules the price of a layer of experts that could run with or without a sort."""
    monkeypatch.setattr(unsorted, "_FIXED_MICROSECONDS", 1e9 if does else -1e9)
    jax.clear_caches()
