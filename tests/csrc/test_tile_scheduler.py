"""The kernels' tile scheduler, compiled for the host."""

import itertools
import os
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    program = tmp_path_factory.mktemp("scheduler") / "walk_tiles"
    compiler = os.environ.get("CXX", "c++")
    include = f"-I{TESTS.parents[1] / 'csrc'}"
    subprocess.run(
        [compiler, "-std=c++17", include, TESTS / "walk_tiles.cc", "-o", program], check=True
    )

    def run(kind, shape=(1, 1, 1, 1), tile=(64, 64), band=1, steps=1, splits=1):
        arguments = map(str, (*shape, *tile, band, steps, splits))
        lines = subprocess.check_output([program, *arguments], text=True).splitlines()
        return [tuple(map(int, line.split()[1:])) for line in lines if line.startswith(kind)]

    return run


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 1, 4097, 13653), (3, 5, 700, 530)])
@pytest.mark.parametrize("tile", [(256, 176), (64, 128)])
@pytest.mark.parametrize("band", [1, 3, 8, 1000])
def test_every_tile_comes_once(walk, shape, tile, band):
    outer, inner, rows, cols = shape
    expected = itertools.product(
        range(outer), range(inner), range(0, rows, tile[0]), range(0, cols, tile[1])
    )
    walked = walk("tile", shape, tile, band)
    assert sorted(step[2:] for step in walked) == list(expected)
    assert all(member == i * inner + j for _, member, i, j, _, _ in walked)


def test_tiles_in_flight_together_form_a_rectangle(walk):
    walked = walk("tile", (1, 1, 8192, 8192), (256, 256), band=8)
    for wave in (walked[:64], walked[256:320]):
        assert len({step[4] for step in wave}) == len({step[5] for step in wave}) == 8
    assert walked[255][5] == walked[256][5]


def test_division_holds_up_to_the_limit(walk):
    for index, member, outer, inner, row, _ in walk("tile", (30011, 11909, 192, 64)):
        assert (member, row // 64) == divmod(index, 3)
        assert (outer, inner) == divmod(member, 11909)


@pytest.mark.parametrize(("steps", "splits"), [(1, 1), (8, 8), (23, 3), (56, 5), (2**25, 8)])
def test_splits_share_k_evenly(walk, steps, splits):
    begins, ends = zip(*walk("steps", steps=steps, splits=splits), strict=True)
    assert (*begins, steps) == (0, *ends)
    assert {end - begin for begin, end in zip(begins, ends, strict=True)} <= {
        steps // splits,
        -(-steps // splits),
    }
