"""`explain`, `autotune` and the tuning cache. Without a GPU, a table of times stands in for it."""

import concurrent.futures
import functools
import json
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxgemm
from jaxgemm._cuda import device, library
from jaxgemm._cuda.offers import XLA
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._cuda.tuning import cache, search, timing
from tests.families import always_gather
from tests.layers.reference import assert_matches, with_gradients
from tests.layers.test_moe import arguments as moe_arguments
from tests.reference import BF16, F32, assert_close, cuda_text, custom_calls, normal, to_float64

X, W = jax.ShapeDtypeStruct((256, 512), BF16), jax.ShapeDtypeStruct((512, 384), BF16)
DESCRIPTION = "ab,bc->ac: bfloat16[256,512] x bfloat16[512,384] -> bfloat16"
UNLIKELY = "sm80_half_64x64"


@pytest.fixture(autouse=True)
def cache_file(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGEMM_CACHE_DIR", str(tmp_path))
    yield cache.path()
    jax.clear_caches()


@pytest.fixture
def stopwatch(monkeypatch):
    """An H100 on which the picks named in the returned list are the quickest."""
    quickest, timed = [UNLIKELY], []

    def time_in_turns(picks, repeats, program):
        timed.extend(picks)
        return [timing.Timing(1 if str(pick) in quickest else 2, []) for pick in picks]

    monkeypatch.setattr(device, "local_gpu", lambda: device.H100)
    monkeypatch.setattr(library, "register", lambda: None)
    monkeypatch.setattr(search, "compile_calls", lambda product, gpu, picks: picks)
    monkeypatch.setattr(timing, "time_in_turns", time_in_turns)
    return quickest, timed


def lowered():
    return cuda_text(lambda x, w: jaxgemm.matmul(x, w), X, W)


def test_explain_says_what_happens_to_each_product(capsys):
    def function(x, w, q, counts):
        odd = jaxgemm.matmul(x[:, :99], w[:99], kernel="sm90_half_64x64")
        return (
            jaxgemm.matmul(x, w),
            odd,
            jnp.ones((4096, 384), F32) @ q,
            jaxgemm.matmul(counts, counts),
        )

    q = jax.eval_shape(lambda w: jaxgemm.quantize(w, "fp8_1x128").mT, W.update(shape=(64, 384)))
    report = jaxgemm.explain(function, X, W, q, jnp.ones((4, 4), jnp.int32))
    assert capsys.readouterr().out == f"{report}\n"
    odd, plain, scaled, integers = ("\n".join(notes) for notes in report.products.values())
    assert DESCRIPTION in report.products
    assert (
        "kernel: sm90_half_" in plain and "why: the cost model" in plain and "copied" not in plain
    )
    assert "padding: bfloat16 [1, 1, 256, 99] is copied to [1, 1, 256, 112]" in odd
    assert "is decoded to float32" in scaled
    assert integers == "XLA: computes the product, since no kernel takes int32"


def test_gradients_and_scan_bodies_are_found():
    @jax.jit
    def loss(ws, x):
        return jax.lax.scan(lambda x, w: (jaxgemm.matmul(x, w), None), x, ws)[0].sum()

    ws = jax.ShapeDtypeStruct((3, 512, 512), BF16)
    for _ in range(2):  # JAX's caches must not hide them the second time.
        assert len(jaxgemm.explain(jax.grad(loss), ws, X).products) == 3


def test_a_function_with_no_product():
    assert "no jaxgemm product" in str(jaxgemm.explain(jnp.matmul, X, W))


def test_with_no_gpu_nothing_is_timed(monkeypatch, cache_file):
    monkeypatch.setattr(device, "local_gpu", lambda: None)
    assert "nothing was timed" in str(jaxgemm.autotune(jaxgemm.matmul, X, W))
    assert not cache_file.exists()


def test_the_winner_is_used_also_by_a_function_jitted_before(stopwatch):
    jitted = jax.jit(jaxgemm.matmul)

    def text():
        return jitted.trace(X, W).lower(lowering_platforms=("cuda",)).as_text()

    assert UNLIKELY not in text()
    assert UNLIKELY in str(jaxgemm.autotune(jitted, X, W))
    assert UNLIKELY in text()
    assert "why: tuned" in str(jaxgemm.explain(jitted, X, W))
    timed = {pick.kernel for pick in stopwatch[1] if isinstance(pick, Choice)}
    # Paced stores and stream-K suit only larger products.
    suited = re.compile("_(half|light)_(?!paced|streamk)")
    assert timed == set(filter(suited.search, jaxgemm.kernels()))


def test_the_einsum_kernel_competes_and_is_remembered(stopwatch):
    stopwatch[0][:] = ["einsum"]
    assert "einsum: 1.0 us" in str(jaxgemm.autotune(jaxgemm.matmul, X, W))
    assert custom_calls(lowered()) == ["einsum"]


def test_a_layer_is_tuned_and_may_be_left_unfused(stopwatch, cache_file):
    def layer(x, w):
        return jaxgemm.mlp(x, w, w, w.T)

    jaxgemm.autotune(layer, X, W)
    widest = next(str(pick) for pick in stopwatch[1] if "gated_128x256" in str(pick))
    for quickest, says in ((widest, f"kernel: {widest}"), (XLA, "unfused: ")):
        cache_file.unlink()
        stopwatch[0][:] = [quickest, UNLIKELY]
        assert "gated by silu" in str(jaxgemm.autotune(layer, X, W))
        assert says in str(jaxgemm.explain(layer, X, W))
    # The products that stand in for the fused one have been tuned too, and XLA has won.
    assert custom_calls(cuda_text(layer, X, W)) == []


def test_a_second_run_reads_the_cache(stopwatch):
    jaxgemm.autotune(jaxgemm.matmul, X, W)
    stopwatch[1].clear()
    assert "from the cache" in str(jaxgemm.autotune(jaxgemm.matmul, X, W))
    assert stopwatch[1] == []


def test_xla_may_win(stopwatch):
    stopwatch[0][:] = [XLA]
    assert "XLA's own product" in str(jaxgemm.autotune(jaxgemm.matmul, X, W))
    assert custom_calls(lowered()) == []


def test_the_environment_tunes_at_compilation(stopwatch, monkeypatch):
    monkeypatch.setenv("JAXGEMM_AUTOTUNE", "1")
    assert UNLIKELY in lowered()


def test_threads_that_compile_at_once_take_turns(stopwatch, monkeypatch, tmp_path):
    def profiled(*arguments, untimed=timing.time_in_turns):
        with timing.profile(str(tmp_path)):
            time.sleep(0.3)
            return untimed(*arguments)

    def lower(rows):
        return cuda_text(lambda x, w: jaxgemm.matmul(x, w), X.update(shape=(rows, 512)), W)

    monkeypatch.setenv("JAXGEMM_AUTOTUNE", "1")
    monkeypatch.setattr(timing, "time_in_turns", profiled)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all(UNLIKELY in text for text in pool.map(lower, (256, 384)))


def test_under_a_profile_the_cost_model_chooses(stopwatch, monkeypatch, tmp_path, cache_file):
    monkeypatch.setenv("JAXGEMM_AUTOTUNE", "1")
    monkeypatch.setattr(timing, "time_in_turns", lambda *_: timing.profile("unused").__enter__())
    with jax.profiler.trace(tmp_path), pytest.warns(UserWarning, match="profiler.*in use"):
        assert 'kernel = "sm90_' in lowered()
    assert not cache_file.exists()


def test_a_winner_is_only_for_its_own_problem(stopwatch, monkeypatch):
    jaxgemm.autotune(jaxgemm.matmul, X, W)
    assert UNLIKELY not in cuda_text(lambda x, w: jaxgemm.gemm(x, w, activation="relu"), X, W)
    assert UNLIKELY not in cuda_text(lambda x, w: jaxgemm.matmul(w.mT, x.mT), X, W)
    monkeypatch.setattr(cache, "__version__", "99")
    assert UNLIKELY not in lowered()


def test_version_1_of_the_file_opens(stopwatch, cache_file, monkeypatch):
    cache_file.write_text((Path(__file__).parents[1] / "vectors" / "tuning-v1.json").read_text())
    monkeypatch.setattr(cache, "__version__", "0.1.0")
    assert 'kernel = "sm90_half_128x192"' in lowered()


def document(entry, **changes):
    entries = {cache._key(device.H100, DESCRIPTION): entry}
    return json.dumps(
        {"format": "jaxgemm tuning cache", "version": 1, "entries": entries} | changes
    )


@pytest.mark.parametrize(
    "content",
    [
        "{ cut off",
        "[" * 100_000,
        '{"someone": "else"}',
        document({"pick": XLA, "microseconds": 1}, version=2),
        document({"pick": {"kernel": "sm90_retired"}, "microseconds": 1}),
        document({"pick": {"kernel": "sm90_fp8_128x128"}, "microseconds": 1}),
        document({"pick": {"kernel": "sm90_half_64x64", "splits": 99}, "microseconds": 1}),
    ],
    ids=range(7),
)
def test_a_bad_file_gives_one_warning_and_the_default(stopwatch, cache_file, content):
    default = lowered()
    cache_file.write_text(content)
    with pytest.warns(UserWarning, match="tuning cache.*JAXGEMM_CACHE_DIR") as caught:
        assert [lowered(), lowered()] == [default, default]
    assert len(caught) == 1


@pytest.mark.parametrize("read_only", [False, True])
def test_a_file_that_cannot_be_updated_is_left_alone(stopwatch, cache_file, read_only):
    content = document(None, entries={}) if read_only else "my notes"
    cache_file.write_text(content)
    cache_file.chmod(0o444 if read_only else 0o644)
    with pytest.warns(UserWarning, match="tuning cache") as caught:
        jaxgemm.autotune(jaxgemm.matmul, X, W)
        assert UNLIKELY in lowered()
    assert len(caught) == 1
    assert cache_file.read_text() == content


def store_many(name):
    for index in range(25):
        cache.store(device.H100, f"{name}{index}", cache.Winner(Choice(UNLIKELY), index))


def test_processes_that_tune_at_once_lose_nothing(cache_file):
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.map(store_many, "ab")
    assert len(json.loads(cache_file.read_text())["entries"]) == 50


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from([XLA, "", *jaxgemm.kernels()]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["pick", "microseconds", "kernel", "splits"]), inner)
    ),
    max_leaves=6,
)


@settings(derandomize=True, database=None, max_examples=200, deadline=5000)
@given(
    st.binary()
    | JSON.map(lambda entry: document(entry).encode())
    | JSON.map(lambda pick: document({"pick": pick, "microseconds": 1}).encode())
)
def fuzz(content):
    cache.path().write_bytes(content)
    cache._last_read.clear()
    with warnings.catch_warnings(action="ignore"):
        winner = cache.look_up(device.H100, DESCRIPTION)
    assert winner is None or winner.pick == XLA or winner.pick.kernel in jaxgemm.kernels()


def fuzz_within_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    fuzz()


def test_no_file_raises():
    program = "from tests.cuda.test_tuning import fuzz_within_limits as run; run()"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300, env=environment)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "weights", "grouped"])
def test_tuning_on_the_gpu(rng, kind):
    x, w = normal(rng, (48, 512)), normal(rng, (2, 256, 512))
    w = jaxgemm.quantize(w, "nvfp4") if kind == "weights" else w

    @jax.jit
    def function(x, w):
        if kind == "grouped":
            return jaxgemm.ragged_dot(x, w.mT, jnp.array([48, 0]))
        return jaxgemm.matmul(x, w[0].mT)

    assert "the quickest of" in str(jaxgemm.autotune(function, x, w))
    assert "why: tuned" in str(jaxgemm.explain(function, x, w))
    assert_close(function(x, w), to_float64(x) @ to_float64(w)[0].T)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("recipe", [None, "fp8_block"])
def test_tuning_a_layer_of_experts_on_the_gpu(rng, monkeypatch, recipe):
    always_gather(monkeypatch)
    monkeypatch.setattr(search, "candidates", lambda *x, every=search.candidates: every(*x)[:3])
    given = moe_arguments(rng, (512,), 256, 256, 256, biased=False)
    layer = functools.partial(with_gradients, functools.partial(jaxgemm.moe, recipe=recipe))
    before = jax.jit(layer)(given, given["x"])
    assert "not tuned" not in str(jaxgemm.autotune(layer, given, given["x"]))
    assert "the cost model" not in str(jaxgemm.explain(layer, given, given["x"]))
    assert_matches(jax.jit(layer)(given, given["x"]), jax.tree.map(to_float64, before))


@pytest.mark.gpu
def test_tuning_beside_threads_that_tune_and_run(rng, monkeypatch, cache_file):
    monkeypatch.setenv("JAXGEMM_AUTOTUNE", "1")
    w, done = normal(rng, (1024, 256)), threading.Event()

    def keep_busy():
        while not done.wait(0.001):
            (w + w).block_until_ready()

    def check(x):
        assert_close(jax.jit(lambda x: jaxgemm.matmul(x, w))(x), to_float64(x) @ to_float64(w))

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        pool.submit(keep_busy)
        try:
            list(pool.map(check, [normal(rng, (rows, 1024)) for rows in (40, 56)]))
        finally:
            done.set()
    assert len(json.loads(cache_file.read_text())["entries"]) == 2
