"""`compare`: its figures against known ones, and what it refuses."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgemm
from jaxgemm._api.compare import Comparison, Measurement, distance

X = np.random.default_rng(0).standard_normal((256, 256), np.float32) / 16


def power(x, count):
    return jax.lax.fori_loop(0, count, lambda _, y: jnp.tanh(y @ x), x).sum()


def test_more_work_shows_in_the_time_the_kernels_and_the_memory():
    report = jaxgemm.compare(power, lambda x, _: x[0, 0] + 1, X, 200)
    slow, quick = report.reference, report.candidate
    assert report.speedup > 5 and slow.busy_microseconds > 5 * quick.busy_microseconds > 0
    assert slow.temporary_bytes >= X.nbytes > quick.temporary_bytes
    times = list(slow.kernels.values())
    assert times == sorted(times, reverse=True)
    # A loop's own event would count its body twice.
    assert sum(times) == pytest.approx(slow.busy_microseconds, rel=0.3)
    assert f"{report.speedup:.2f}x" in str(report) and next(iter(slow.kernels))[:40] in str(report)
    assert pickle.loads(pickle.dumps(report)) == report


def test_each_result_has_its_distance_in_percent():
    def results(x, factor, name):
        return {
            name: [x * factor, x.astype(jnp.bfloat16)],
            "key": jax.random.key(3),
            "scaled": jaxgemm.quantize(x * round(factor**8), "mxfp8"),
            "none": jax.grad(lambda i: 0.0, allow_int=True)(1),
            "text": "ignored",
        }

    report = jaxgemm.compare(results, results, X, 1.0, "y", candidate_args=(X, 1.1, "y"))
    expected = {"['key']": 0, "['scaled']": 100, "['y'][0]": 10, "['y'][1]": 0}
    assert report.distances == pytest.approx({f"result{k}": x for k, x in expected.items()}, 1e-4)


@pytest.mark.parametrize(
    ("actual", "expected", "answer"),
    [
        ([2.4e38, 0], [2.4e38, 3.2e38], 0.8),
        ([3e-30, 0], [3e-30, 4e-30], 0.8),
        ([3, 0], [3, 4j], 0.8),
        ([True, False], [True, True], 0.5**0.5),
        ([1, -math.inf, math.nan], [2, -math.inf, math.nan], 0.5),
        ([1, math.nan], [1, 1], math.nan),
        ([1, 1], [1, math.inf], math.inf),
        ([0, 0], [0, 0], 0),
        ([1, 0], [0, 0], math.inf),
        ([], [], 0),
    ],
)
def test_distances_at_the_extremes(actual, expected, answer):
    np.testing.assert_allclose(distance(jnp.array(actual), jnp.array(expected)), answer, 1e-6)


def test_the_report_never_hides_a_nan():
    cost = Measurement(1.0, 1.0, 0, {})
    distances = {f"result[{i}]": math.nan if i == 11 else i for i in range(20)}
    assert "nan %   result[11]" in str(Comparison(cost, cost, distances))


def test_modules_are_compared_and_nothing_is_updated_or_donated():
    rngs, x = nnx.Rngs(0), jnp.asarray(X)
    model = nnx.Sequential(nnx.Linear(256, 128, rngs=rngs), nnx.BatchNorm(128, rngs=rngs))
    report = jaxgemm.compare(model, jaxgemm.accelerate(model, "fp8_block"), x)
    assert 1 < report.distances["result"] < 6 and not model.layers[1].mean[...].any()
    donating = jax.jit(jnp.sin, donate_argnums=0)
    assert jaxgemm.compare(donating, jnp.sin, x).distances == {"result": 0}
    assert not x.is_deleted()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f(jnp.sin, jnp.ravel, X), ValueError, r"\(256, 256\) in the ref.*\(65536,\)"),
        (lambda f: f(lambda x: [x], lambda x: [x, x], X), ValueError, r"\[1\] is missing in the r"),
        (lambda f: f(lambda x: None, jnp.sin, X), ValueError, "returns no array"),
        (lambda f: f(jnp.sin, X), TypeError, "candidate is a ndarray"),
        (lambda f: f(jnp.sin, jnp.sin, X, candidate_args=X), TypeError, "Pass a tuple"),
        (lambda f: f(jnp.sin, jnp.sin, jax.eval_shape(jnp.sin, X)), TypeError, "concrete arrays"),
        (lambda f: f(jnp.sin, jnp.sin, jax.new_ref(jnp.ones(2))), TypeError, "concrete arrays"),
        (lambda f: jax.jit(lambda x: f(jnp.sin, jnp.sin, x))(X), TypeError, "concrete arrays"),
    ],
)
def test_what_cannot_be_compared_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(jaxgemm.compare)
