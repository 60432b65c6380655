"""The benchmarks' own arithmetic."""

import pytest

from benchmarks.__main__ import replace_table
from jaxgemm._cuda.tuning.timing import Activity, busy_microseconds, split_at_flushes


def test_busy_time_skips_gaps_and_counts_overlaps_once():
    flushes = [Activity(start, start + 1000, "flush", True) for start in (0, 1000, 20000)]
    spans = ((3000, 6000), (4000, 5000), (5000, 7000), (9000, 10000), (22000, 24000))
    work = [Activity(start, end, "kernel", False) for start, end in spans]
    assert [busy_microseconds(run) for run in split_at_flushes(work + flushes)] == [5, 2]


def test_a_table_replaces_only_itself():
    page = "a\n<!-- mx -->\nold\n<!-- end -->\n<!-- fp8 -->\nkept\n<!-- end -->\n"
    assert replace_table(page, "mx", "new\n") == page.replace("old", "new")
    with pytest.raises(ValueError, match="dense"):
        replace_table(page, "dense", "")
