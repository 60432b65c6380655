import functools
import os
import tempfile

# Before JAX starts: CPU devices to shard over, and a GPU that several workers can share.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
# Nothing that a user has tuned reaches the tests, or the other way round.
os.environ["JAXGEMM_CACHE_DIR"] = (_CACHE := tempfile.TemporaryDirectory()).name

import jax
import numpy as np
import pytest

from jaxgemm import _primitives
from jaxgemm._cuda import (
    axpy,
    coarse_scales,
    conversions,
    cost_model,
    device,
    library,
    repack,
)
from jaxgemm._primitives.define import Operation
from tests import emulator, handlers

OPERATIONS = {
    value
    for module in vars(_primitives).values()
    for value in getattr(module, "__dict__", {}).values()
    if isinstance(value, Operation)
}


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail tests that would need a GPU")
    parser.addoption("--cases", type=int, default=24, help="how many random products to check")
    parser.addoption(
        "--require-library", action="store_true", help="fail tests that would need the library"
    )


@functools.cache
def has_gpu():
    gpu = device.local_gpu()
    return gpu is not None and gpu.is_hopper


@functools.cache
def has_library():
    try:
        library.find()
    except library.LibraryError:
        return False
    return True


def pytest_runtest_setup(item):
    for need, present in (("gpu", has_gpu), ("library", has_library)):
        if item.get_closest_marker(need) and not present():
            stop = pytest.fail if item.config.getoption(f"--require-{need}") else pytest.skip
            stop("needs a Hopper GPU" if need == "gpu" else "needs the compiled library")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = ["kernels"] if has_gpu() else ["portable", "emulated"]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    """Runs a test on the GPU. Without one, on the portable lowering and then on the CUDA lowering.

    There an emulator stands in for the kernels, and the real handlers check each call's arguments.
    """
    if request.param != "emulated":
        yield request.param
        return
    calls = []

    def call(*arguments, **options):
        calls.append(handlers.describe(*arguments))
        return emulator.call(*arguments)

    for module in (axpy, coarse_scales, conversions, repack):
        monkeypatch.setattr(module, "call", call)
    for operation in OPERATIONS:
        lowering = functools.partial(operation._cuda, gpu=device.H100)
        monkeypatch.setattr(operation, "_portable", lowering)
    jax.clear_caches()
    yield request.param
    jax.clear_caches()
    if has_library():
        for described in calls:
            assert handlers.ACCEPTED in handlers.verdict(*described)


@pytest.fixture
def fast_mx_route(monkeypatch):
    """Sends MX x MX to FP8 tensor cores even at sizes where decoding is quicker."""
    monkeypatch.setattr(cost_model, "guarding_time", lambda gpu, problem: -1e9)
    jax.clear_caches()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
