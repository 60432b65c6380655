import functools
import gc
import os
import tempfile
import threading
import time
from pathlib import Path

# Before JAX starts: CPU devices to shard over, and a GPU that several workers can share.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "2")  # Each worker's idle threads would spin.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")  # The plugin may only compile.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_cpu_parallel_codegen_split_count=1"
)
# Nothing that a user has tuned reaches the tests, or the other way round.
os.environ["JAXGEMM_CACHE_DIR"] = (_CACHE := tempfile.TemporaryDirectory()).name

import jax
import numpy as np
import pytest
from jax._src import compiler, lru_cache
from jax.experimental.compilation_cache import compilation_cache

from jaxgemm._cuda import device, library, lower, offers
from jaxgemm._cuda.emit import chain, conversions, einsum, operands, product, routing, unsorted
from jaxgemm._cuda.families import mx
from jaxgemm._primitives import define, series
from jaxgemm._transform import sizes
from tests import emulator, families, gpus, handlers, reference, thinning

ACCEPTED_CALLS = set()
PROGRAMS = Path(__file__).parents[1] / "build" / "compilation-cache"
MAX_PROGRAM_AGE = 7 * 24 * 3600  # In seconds. Without a limit the folder would only grow.


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail tests that would need a GPU")
    parser.addoption("--network", action="store_true", help="run tests that download a model")
    parser.addoption("--cases", type=int, default=50, help="how many random cases to check")
    parser.addoption("--every-case", action="store_true", help="run all combinations on a CPU too")
    parser.addoption("--as-a100", action="store_true", help="use only the kernels that an A100 has")
    parser.addoption(
        "--require-library", action="store_true", help="fail tests that would need the library"
    )


@functools.cache
def has_gpu(find=device.local_gpu):
    return (gpu := find()) is not None and gpu.has_kernels


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # Once, before any worker starts.
        for path in PROGRAMS.glob("*"):
            if path.stat().st_mtime < time.time() - MAX_PROGRAM_AGE:
                path.unlink()
    if config.getoption("--as-a100"):
        device.local_gpu = functools.wraps(device.local_gpu.__wrapped__)(lambda: gpus.A100)
        reference.FP8_SUM = reference.ROUNDED_TO_BF16  # It has no FP8 cores.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    families.NEVER_RAN.clear()
    try:
        result = yield
    except offers.CannotRun as error:
        if item.config.getoption("--as-a100") and "Kernel 'sm90_" in str(error):
            pytest.skip("names a kernel of Hopper's")
        raise
    if item.funcargs.get("backend") != "portable":  # That lowering has no kernels to force.
        assert not families.NEVER_RAN, "other kernels ran in place of these forced ones"
    return result


@functools.cache
def has_library():
    try:
        library.find()
    except library.LibraryError:
        return False
    return True


@pytest.fixture(scope="session", autouse=True)
def compile_once():
    """All workers and later runs share what XLA has compiled."""
    lru_cache.LRUCache.put = functools.partialmethod(put_atomically, lru_cache.LRUCache.put)
    jax.config.update("jax_compilation_cache_dir", str(PROGRAMS))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    compilation_cache.reset_cache()


def put_atomically(cache, put, key, value):
    """JAX writes an entry in place, so another worker or thread could read half of it."""
    draft = f"draft-{os.getpid()}-{threading.get_ident()}"
    (cache.path / f"{draft}-cache").unlink(missing_ok=True)
    put(cache, draft, value)
    (cache.path / f"{draft}-cache").replace(cache.path / f"{key}-cache")


@pytest.fixture(scope="session", autouse=True)
def compile_quickly():
    """XLA's older CPU emitters compile several times as quickly. Only jax 0.10 still has them.

    They miscompile FP4, so XLA's flag, which holds for every program, will not do.
    """
    usual = compiler.backend_compile_and_load

    def compile_and_load(backend, module, devices, options, callbacks):
        if jax.config.read("jax_disable_most_optimizations"):
            text = module.operation.get_asm(large_elements_limit=1)
            if "f4E2M1FN" not in text:
                older = "xla_cpu_use_fusion_emitters", False
                options.env_option_overrides = [*options.env_option_overrides, older]
        return usual(backend, module, devices, options, callbacks)

    if jax.__version_info__ < (0, 11):
        compiler.backend_compile_and_load = compile_and_load


@pytest.fixture(scope="session", autouse=True)
def trace_quickly():
    """Tracing and lowering take much of the time."""
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(100_000)


def is_emulated(item):
    return hasattr(item, "callspec") and item.callspec.params.get("backend") == "emulated"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    names_tests = config.getoption("-k") or any("::" in x for x in config.args)
    if not (has_gpu() or names_tests or config.getoption("--every-case")):
        items[:] = thinning.thinned(items)
    # A module's emulated tests run in a row, so that they share what JAX has compiled.
    modules = {path: i for i, path in enumerate(dict.fromkeys(item.path for item in items))}
    items.sort(key=lambda item: (modules[item.path], is_emulated(item)))


@functools.lru_cache(maxsize=1)
def use_lowering(name):
    """JAX's caches do not know that a lowering has changed."""
    jax.clear_caches()


def pytest_runtest_setup(item):
    # A test that patches anything may have a lowering of its own.
    is_patched = "monkeypatch" in item.fixturenames
    use_lowering(is_emulated(item) and (item.nodeid if is_patched else "emulated"))
    # On the CPU, most of the time would go to optimising programs that run once.
    optimizes = has_gpu() or item.get_closest_marker("optimized") is not None
    jax.config.update("jax_disable_most_optimizations", not optimizes)
    if item.get_closest_marker("network") and not item.config.getoption("--network"):
        pytest.skip("downloads a model: pass --network")
    if item.get_closest_marker("hopper") and item.config.getoption("--as-a100"):
        pytest.skip("is about Hopper's kernels")
    for need, present in (("gpu", has_gpu), ("library", has_library)):
        if item.get_closest_marker(need) and not present():
            stop = pytest.fail if item.config.getoption(f"--require-{need}") else pytest.skip
            stop("needs a GPU" if need == "gpu" else "needs the compiled library")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = ["kernels"] if has_gpu() else ["portable", "emulated"]
        metafunc.parametrize("backend", names, indirect=True)
    # A layer takes ten times as long as a product, so each kind gets a hundredth of the cases.
    if "layer_seed" in metafunc.fixturenames:
        count = max(18 if has_gpu() else 12, metafunc.config.getoption("--cases") // 100)
        metafunc.parametrize("layer_seed", range(count))


@pytest.fixture
def backend(request):
    """Runs a test on the GPU. Without one, on the portable lowering and on the CUDA lowering.

    There an emulator stands in for the kernels, and the real handlers check each call's arguments.
    """
    if request.param != "emulated":
        yield request.param
        return
    calls = []

    def call(*arguments, **options):
        calls.append(handlers.describe(*arguments, **options))
        return emulator.call(*arguments)

    # The test's own patches lie over these, so they must be undone first.
    patches = "monkeypatch" in request.fixturenames
    monkeypatch = request.getfixturevalue("monkeypatch") if patches else pytest.MonkeyPatch()
    request.addfinalizer(monkeypatch.undo)
    for module in (chain, conversions, einsum, operands, product, routing, unsorted):
        monkeypatch.setattr(module, "call", call)
    run = functools.partial(lower.run, gpu=device.local_gpu() or device.H100)
    monkeypatch.setattr(define, "in_plain_jax", run)
    monkeypatch.setattr(series, "run_apart", series.run_chained)
    yield request.param
    for described in calls:
        if has_library() and repr(described) not in ACCEPTED_CALLS:
            assert handlers.ACCEPTED in handlers.verdict(*described)
            ACCEPTED_CALLS.add(repr(described))


@pytest.fixture(autouse=True)
def converts_at_any_size(request):
    """On a GPU, `accelerate` would leave the tests' small products as they are."""
    with pytest.MonkeyPatch.context() as patches:
        if not request.node.get_closest_marker("sized"):
            patches.setattr(sizes, "may_gain", lambda *_: True)
        yield


@pytest.fixture
def fast_mx_route(monkeypatch):
    """Sends MX x MX to FP8 tensor cores even at sizes where decoding is quicker."""
    monkeypatch.setattr(mx, "guarding_time", lambda gpu, problem: -1e9)
    jax.clear_caches()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
