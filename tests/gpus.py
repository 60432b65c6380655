"""Other GPUs, as the planner sees them."""

import jax

from jaxgemm._cuda import device, library
from jaxgemm._cuda.device import Gpu

A100 = Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2.04e12)
L40S = Gpu("NVIDIA L40S", (8, 9), 142, 0.86e12)
B200 = Gpu("NVIDIA B200", (10, 0), 148, 8e12)


def pretend(monkeypatch, gpu):
    """Lowers for that GPU, whatever this machine has."""
    if not (here := device.local_gpu()) or not here.has_kernels:
        monkeypatch.setattr(library, "register", lambda: None)
    monkeypatch.setattr(device, "local_gpu", lambda: gpu)
    jax.clear_caches()
