"""What leads a product to each family of kernels."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgemm._cuda import cost_model
from jaxgemm._cuda.kernel_table import kernel_table
from tests.reference import BF16, EXACT, F32, FP8_SUM, TF32, operand


class Family(NamedTuple):
    a: Any  # A dtype or a format.
    b: Any
    bound: float
    precision: str | None = None
    sums: Any = F32


FAMILIES = {
    "half": Family(BF16, BF16, EXACT),
    "half_skewed": Family(BF16, BF16, EXACT),
    "fp8": Family("mxfp8", "mxfp8", FP8_SUM),
    "fp8_block": Family("fp8_1x128", "fp8_128x128", FP8_SUM),
    "fp8_rows": Family("fp8_1x128", "fp8_1x128", FP8_SUM),
    "bf16_rows": Family("fp8_1x128", "fp8_128x128", EXACT, "highest"),
    "weights4": Family(BF16, "mxfp4", EXACT),
    "weights8": Family(BF16, "mxfp8", EXACT),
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


def force(monkeypatch, choice, route=False):
    """Runs this choice wherever its family is open. With `route`, that family looks quickest."""
    family = kernel_table()[choice.kernel].family

    def choose(problem, gpu, _=None, default=cost_model.choose):
        return choice if family in problem.families else default(problem, gpu)

    monkeypatch.setattr(cost_model, "choose", choose)
    if route:
        monkeypatch.setattr(cost_model, "least_time", lambda x, _: 1e9 * (family not in x.families))


def one_kernel_of_each_family():
    """A mainloop with slices counts as a family of its own."""
    table = reversed(kernel_table().values())
    return list({(k.folder, k.family, k.slices > 1): k.name for k in table}.values())
