"""The cost model against the stored timings, and the calibration's own logic."""

import contextlib
import math
import random
import statistics

import pytest

from benchmarks import calibrate_einsums, calibrate_xla, fitting, samples, sampling
from benchmarks.cases import Case
from benchmarks.products import BF16, Kind
from jaxgemm._cuda import device
from jaxgemm._cuda.families import all_families, family_of
from jaxgemm._cuda.plan.costs import fitted_costs
from jaxgemm._cuda.tuning.timing import Timing

FAIR = 1.22  # A family within this of its measured times is outside it once mispriced by 1.5x.
PRODUCTS = [
    (Kind(BF16, BF16), sizes)
    for sizes in ((9000, 2, 8, 16), (5000, 16, 32, 24), (700, 48, 64, 64), (4, 2, 900, 300))
]


@pytest.fixture(scope="module")
def stored():
    return samples.read()


def is_fairly_priced(family, stored):
    own = [x for x in stored if family_of(x.choice.kernel) is family]
    return 1 / FAIR < fitting.prices(own, fitted_costs())[family] < FAIR


@pytest.mark.parametrize("family", all_families(), ids=lambda x: x.kernels[0].name)
def test_every_family_is_priced_as_it_was_measured(stored, monkeypatch, family):
    assert is_fairly_priced(family, stored)
    time = family.time
    for factor in (1.5, 1 / 1.5):
        monkeypatch.setattr(family, "time", lambda *x, factor=factor: factor * time(*x))
        assert not is_fairly_priced(family, stored)


def test_the_choices_are_close_to_the_best_that_was_measured(stored):
    assert statistics.mean(fitting.regrets(stored, fitted_costs())) < 1.04


def test_the_price_of_xla_is_near_its_time_and_seldom_above():
    ratios = [math.exp(x.error(fitted_costs())) for x in calibrate_xla.read()]
    *_, middle, _, _, _, high = statistics.quantiles(ratios, n=10)
    assert 0.9 < middle < 1 and high < 1.1


def test_the_einsum_kernel_is_priced_as_it_was_measured_and_its_tilings_are_close_to_the_best():
    timed = [x for group in samples.by_product(calibrate_einsums.read())[::4] for x in group]
    ratio = statistics.median(x.predicted(fitted_costs()) / x.microseconds for x in timed)
    assert 1 / 1.1 < ratio < 1.1
    assert statistics.mean(fitting.regrets(timed, fitted_costs())) < 1.05


@pytest.mark.gpu
@pytest.mark.hopper
def test_sampling_times_the_tilings_of_an_einsum():
    case = Case("float32", (5, 2000, 96), subscripts="acb,cba->b")
    timed = calibrate_einsums.measure(case, device.local_gpu(), random.Random(0))
    assert len({x.choice for x in timed}) > 4 and all(1 < x.microseconds < 1e4 for x in timed)


def test_the_fit_undoes_wrong_constants(stored):
    some = [x for group in samples.by_product(stored)[::20] for x in group]
    wrong = {name: x * (2 if name.startswith("half.") else 1) for name, x in fitted_costs().items()}
    before, after = (
        statistics.mean(fitting.regrets(some, costs)) - 1
        for costs in (wrong, fitting.fit(some, wrong))
    )
    assert after < before / 2


@pytest.mark.hopper
def test_families_compete_within_a_product():
    families = [
        {family_of(plan.choice.kernel).name for plan in sampling.contenders(kind.job(sizes))[""]}
        for kind, sizes in PRODUCTS
    ]
    assert {"small", "tiny"} <= families[0] and {"small", "light", "half"} <= families[2]


def test_samples_are_read_as_they_were_written(stored, tmp_path):
    for part in (stored[:30], stored[30:50]):
        samples.append(part, tmp_path / "samples")
    assert samples.read(tmp_path / "samples") == stored[:50]


def test_a_kernel_that_only_waits_is_not_charged():
    kernels = [("shift", 4.0), ("gemm_kernel", 50.0), ("gemm_kernel", 51.0)]
    assert sampling.outside_the_kernel(Timing(57.0, kernels)) == 7
    assert sampling.outside_the_kernel(Timing(52.0, kernels[:2])) == 4


@pytest.mark.gpu
def test_sampling_times_each_plan():
    timed = sampling.measure_some(PRODUCTS[2:], contextlib.nullcontext())
    assert {x.problem.batch for x in timed} == {700, 4}
    assert all(0 <= x.others < x.microseconds for x in timed)
