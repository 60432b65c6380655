"""What leads a product to each family of kernels."""

from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

from jaxgemm._cuda import device, planner
from jaxgemm._cuda.families import family_of
from jaxgemm._cuda.plan.table import all_kernels, kernel_table
from jaxgemm._primitives import expert_steps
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
    "pingpong": Family(BF16, BF16, EXACT),
    "half_skewed": Family(BF16, BF16, EXACT),
    "fp8": Family("mxfp8", "mxfp8", FP8_SUM),
    "fp8_block": Family("fp8_1x128", "fp8_128x128", FP8_SUM),
    "fp8_rows": Family("fp8_1x128", "fp8_1x128", FP8_SUM),
    "bf16_rows": Family("fp8_1x128", "fp8_128x128", EXACT, "highest"),
    "weights4": Family(BF16, "mxfp4", EXACT),
    "weights8": Family(BF16, "mxfp8", EXACT),
    "integers4": Family(BF16, "int4_1x128", ROUNDED_TO_BF16),
    "integers8": Family(BF16, "int8_1x64", ROUNDED_TO_BF16),
    "fp8_weights4": Family("fp8_1x128", "mxfp4", FP8_SUM),
    "fp8_integers4": Family("fp8_1x128", "int4_1x128", FP8_SUM),
    "vector": Family(BF16, BF16, EXACT),
    "light": Family(BF16, BF16, EXACT),
    "warp": Family(BF16, BF16, EXACT),
    "scalar": Family(BF16, BF16, EXACT),
    "tf32": Family(F32, F32, TF32),
    "tf32_skewed": Family(F32, F32, TF32),
    "tf32_unaligned": Family(F32, F32, TF32),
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


def force(monkeypatch, choice):
    """Runs this choice wherever its family can, even if the planner would refuse the schedule."""

    if not family_of(choice.kernel).runs_on(device.local_gpu() or device.H100):
        pytest.skip("forces a kernel of Hopper's")

    def plan(product, gpu, pick=None, default=planner.plan):
        family = family_of(choice.kernel)
        fits = (family.layer_step, family.gathers) == (
            product.step and product.step.kind,
            product.gathers,
        )
        launches = planner.launches(product, gpu, [family] * fits)
        whole = [x for _, x in launches if x.out.tensor.labels == product.out.labels]
        offers = [planner.offer(product, gpu, launch, choice) for launch in whole]
        return min(offers, key=lambda x: x.microseconds) if offers else default(product, gpu, pick)

    monkeypatch.setattr(planner, "plan", plan)


def names_in(*families):
    return [name for name, kernel in kernel_table().items() if kernel.family in families]


def tile_of(name):
    """Of a persistent kernel."""
    return family_of(name).tile(kernel_table()[name])


STEP_KERNELS = [
    name
    for name in all_kernels()
    if family_of(name).layer_step and "gathering" not in name and "scored" not in name
]
PERSISTENT = [name for name, kernel in kernel_table().items() if kernel.folder == "sm90"]

PORTABLE = [name for name in kernel_table() if name.startswith("sm80_")]


def one_kernel_of_each_family():
    """A mainloop with slices counts as a family of its own."""

    def kind(name):
        return family_of(name), name in PERSISTENT and tile_of(name).slices > 1

    return list({kind(name): name for name in reversed(kernel_table())}.values())


def always_gather(monkeypatch):
    """Also at sizes where copying a layer's rows is quicker."""
    monkeypatch.setattr(expert_steps, "_LEAST_GATHERED_ROWS", 0)
    monkeypatch.setattr(expert_steps, "_LEAST_GATHERED_BYTES", 0)
    jax.clear_caches()
