"""The benchmarks' own arithmetic, and their contenders at tiny sizes."""

import math
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import chart, checks, contenders, runner, sweep
from benchmarks.__main__ import main
from benchmarks.cases import Case
from benchmarks.contenders import Contender, Suite, normal
from benchmarks.page import has_table, read_table, replace_table
from benchmarks.suites import SUITES
from jaxgemm._cuda.tuning.timing import Activity, busy_microseconds, split_at_flushes


def test_busy_time_skips_gaps_and_counts_overlaps_once():
    flushes = [Activity(start, start + 1000, "sum", "jit_flush_l2") for start in (0, 1000, 20000)]
    spans = ((3000, 6000), (4000, 5000), (5000, 7000), (9000, 10000), (22000, 24000))
    work = [Activity(start, end, "kernel", "jit_f") for start, end in spans]
    assert [busy_microseconds(run) for run in split_at_flushes(work + flushes)] == [5, 2]


def test_a_table_replaces_only_itself():
    page = "a\n<!-- mx -->\nold\n<!-- end -->\n<!-- fp8 -->\nkept\n<!-- end -->\n"
    assert replace_table(page, "mx", "new\n") == page.replace("old", "new")
    with pytest.raises(ValueError, match="dense"):
        replace_table(page, "dense", "")


@pytest.mark.parametrize("name", SUITES)
def test_every_contender_is_right_at_a_tiny_size(name, capsys):
    main(["--check", name])
    assert f", {SUITES[name].ours[0]}: " in capsys.readouterr().out


@pytest.mark.parametrize("name", sweep.SWEEPS)
def test_the_sweep_compares_equal_products(name):
    ours, theirs = sweep.calls(sweep.SWEEPS[name][0], {}, (2, 8, 128, 128))
    assert checks.distance(ours(), theirs()) < 1e-2


def test_checks_notice_an_edge_and_a_nan():
    a, b = normal((2, 200, 32)), normal((2, 300, 32), seed=1)
    error, right = checks.error_of_product(a, b), a @ b.mT
    assert error(right) < 1 < error(right.at[:, -1].set(0))
    assert math.isnan(checks.distance((a, b.at[0, 0, 0].set(jnp.nan)), (a, b)))


def test_large_operands_repeat_one_draw():
    x, noise = normal((4100, 1024), "float32", seed=1, scale=2), np.asarray(contenders._noise())
    np.testing.assert_array_equal(x.ravel(), 2 * np.resize(np.roll(noise, -1_000_003), x.size))


def made_up(case):
    """Each run returns its own time."""
    if case.kind == "unbuildable":
        raise MemoryError("no room")
    return {
        "jaxgemm": Contender(lambda: 10.0, lambda out: 0.5, lambda: 2**30),
        "peer": Contender(lambda: 25.0, lambda out: math.nan if case.kind == "wrong" else 0.5),
        "other": Contender(lambda: 1 / 0, lambda out: 0),
    }


@pytest.fixture
def made_up_suite(monkeypatch):
    def time_in_turns(calls, repeats):
        return [SimpleNamespace(microseconds=call(), kernels=[]) for call in calls]

    cases = [Case(kind, (1, 2, 3, 4)) for kind in ("unbuildable", "wrong", "fine")]
    monkeypatch.setitem(SUITES, "mx", Suite("Made up", cases, made_up, ("peer",), ("other",)))
    monkeypatch.setattr(runner, "time_in_turns", time_in_turns)
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")


def test_failures_spare_the_rest_and_set_the_status(made_up_suite, tmp_path, capsys):
    page, picture = tmp_path / "page.md", tmp_path / "chart.svg"
    page.write_text("<!-- mx -->\n<!-- end -->\n<!-- fp8 -->\n<!-- end -->\n")
    with pytest.raises(SystemExit, match="wrong 1 x 2 x 3 x 4, peer"):
        main(["mx", "--write", str(page), "--chart", str(picture)])
    errors = capsys.readouterr().err
    assert "no room" in errors and "ZeroDivisionError" in errors
    assert [cells[2:] for cells in read_table(page.read_text(), "mx")] == [
        ["jaxgemm", "peer", "other", "over peer"],
        ["failed", "failed", "failed", ""],
        ["10.0 (peak 1.00 GiB)", "failed", "failed", ""],
        ["10.0 (peak 1.00 GiB)", "25.0", "failed", "2.500x"],
    ]
    assert chart.speed_ups(page.read_text()) == {"Made up, over peer": pytest.approx((2.5, 2.5))}
    assert "2.50x" in picture.read_text()


def test_every_suite_has_its_place_on_the_page():
    page = Path(runner.__file__).with_name("README.md").read_text()
    assert [name for name in SUITES if not has_table(page, name)] == []


def test_the_chart_shows_each_tables_mean_and_worst_case():
    page = """<!-- real -->
| product | cases | worst | over peer |
| --- | --- | ---: | ---: |
| y | 1 draws | 0.700x |  |
| dx | 9 draws | 0.900x | 1.200x |
| all | 10 draws | 0.700x | 1.200x |
<!-- end -->
<!-- dense -->
| case | sizes | over peer |
| --- | --- | ---: |
| bfloat16 | 1 | 0.500x |
| float16 | 1 | 8.000x |
| bfloat16, odd sizes | 1 | 9.000x |
<!-- end -->
"""
    assert chart.speed_ups(page) == {
        "Real layers in bf16, over peer": pytest.approx((1.2, 0.7)),
        "Dense, over peer": pytest.approx((2, 0.5)),
    }


def test_draws_follow_their_seed_and_take_turns():
    draw = SUITES["real"].draw
    assert draw(1, 60) == draw(1, 60) != draw(2, 60)
    assert [case.kind for case in draw(1, 4)] == ["y", "dx", "dw", "y"]
    tokens = [case.sizes[1] for case in draw(1, 2000)]
    assert min(tokens) == 32 and 16000 < max(tokens) <= 16384 and not any(x % 32 for x in tokens)


def test_drawn_cases_are_summed_up(made_up_suite):
    suite = SUITES["mx"]._replace(cases=[Case(kind, (1, 2, 3, 4)) for kind in "aab"])
    assert list(runner.Runner(quick=True).summary(suite))[2:5] == [
        f"| {kind} | {count} draws | 0 | 0 | 2.500x | 2.500x |"
        for kind, count in (("a", 2), ("b", 1), ("all", 3))
    ]


def test_cases_share_a_profile_until_the_memory_is_full(made_up_suite, monkeypatch):
    made, profiles, timer = [], [], runner.time_in_turns

    def contenders_of(case):
        made.append(case)
        wide = Contender(lambda: 20.0 if jax.config.jax_enable_x64 else 10.0, lambda out: 0)
        return {"jaxgemm": wide, "peer": Contender(lambda: 40.0, lambda out: 0)}

    monkeypatch.setattr(runner, "_bytes_in_use", lambda: len(made) * 1e9)
    monkeypatch.setattr(runner, "time_in_turns", lambda *x: profiles.append(x) or timer(*x))
    cases = [Case(kind, (1,)) for kind in ("float64", "float32") * 15]
    suite = Suite("Made up", cases, contenders_of, ("peer",))
    lines = list(runner.Runner(gigabytes=4).table(suite))
    assert [line.split()[-2] for line in lines[2:32]] == ["2.000x", "4.000x"] * 15
    assert 2 <= len(profiles) <= 6


def test_a_product_left_to_xla_counts_in_no_mean(made_up_suite):
    def contenders_of(case):
        is_left = case.label == "left"
        ours = Contender(lambda: 50.0 if is_left else 10.0, lambda out: 0, None, lambda: is_left)
        return {"jaxgemm": ours, "peer": Contender(lambda: 40.0, lambda out: 0)}

    cases = [Case("a", (1,), label) for label in ("left", "kept")]
    lines = list(runner.Runner().summary(Suite("Made up", cases, contenders_of, ("peer",))))
    assert lines[2] == "| a | 2 draws | 1 | 0 | 1 | 0.800x | 4.000x |"


def test_quick_runs_only_the_peers(made_up_suite):
    quick = runner.Runner(quick=True)
    lines = list(quick.table(SUITES["mx"]._replace(cases=SUITES["mx"].cases[-1:])))
    assert "other" not in lines[0] and "2.500x" in lines[2] and not quick.failures


def test_a_page_without_markers_is_refused_before_anything_runs(tmp_path, capsys):
    (tmp_path / "page.md").write_text("<!-- mx -->\n<!-- end -->\n")
    with pytest.raises(SystemExit):
        main(["mx", "models", "--write", str(tmp_path / "page.md")])
    assert "for models" in capsys.readouterr().err
