"""The calibration's own logic, on made-up timings."""

import dataclasses
import json
import statistics

import pytest

from benchmarks import fitting, sampling
from benchmarks.products import BF16, Kind
from jaxgemm._cuda import cost_model
from jaxgemm._cuda.kernel_table import kernel_table
from jaxgemm._cuda.tuning.timing import Timing

PRODUCTS = [
    (Kind(BF16, BF16), sizes)
    for sizes in ((9000, 2, 8, 16), (5000, 16, 32, 24), (700, 48, 64, 64), (4, 2, 900, 300))
]


@pytest.fixture(scope="module")
def samples():
    """As if the fitted constants were the truth."""
    return [
        fitting.Sample(
            repr(x), job.gpu, problem, choice, cost_model.predict(problem, job.gpu, choice), 0
        )
        for x in PRODUCTS
        for job, problems in [sampling.contenders(x)]
        for choice, problem in problems.items()
    ]


def test_families_compete_within_a_product(samples):
    families = [
        {kernel_table()[x.choice.kernel].family for x in group}
        for group in fitting.by_product(samples)
    ]
    assert len(families) == len(PRODUCTS)
    assert {"warp", "scalar"} <= families[0] and {"warp", "light", "half"} <= families[2]


def test_the_fit_undoes_wrong_constants(samples):
    right = cost_model.fitted_costs()
    winners = {group[0].choice.kernel for group in fitting.by_product(samples)}
    wrong = {name: value * (2 if name in winners else 1) for name, value in right.items()}
    before, after = (
        statistics.mean(fitting.regrets(samples, costs)) - 1
        for costs in (wrong, fitting.fit(samples, wrong, 8))
    )
    assert after < before / 2


def test_samples_are_read_as_they_were_written(samples, tmp_path):
    path = tmp_path / "samples.jsonl"
    path.write_text("".join(json.dumps(x, default=dataclasses.astuple) + "\n" for x in samples))
    assert list(sampling.read(path)) == samples


def test_a_kernel_that_only_waits_is_not_charged():
    kernels = [("shift", 4.0), ("gemm_kernel", 50.0), ("gemm_kernel", 51.0)]
    assert sampling.outside_the_kernel(Timing(57.0, kernels)) == 7
    assert sampling.outside_the_kernel(Timing(52.0, kernels[:2])) == 4
