"""The kernels' tile scheduler, compiled for the host."""

import itertools
import subprocess

import pytest

from tests.csrc.host import compiled


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    program = compiled("walk_tiles.cc", tmp_path_factory.mktemp("scheduler"))

    def run(kind, shape=(1, 1, 1, 1), tile=(64, 64), band=1, k_tiles=1, splits=1, triangle=0):
        arguments = map(str, (*shape, *tile, band, k_tiles, splits, triangle))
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
    assert sorted(visit[2:] for visit in walked) == list(expected)
    assert all(batch_element == i * inner + j for _, batch_element, i, j, _, _ in walked)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 1, 9000, 9000), (3, 2, 700, 700)])
@pytest.mark.parametrize("tile", [(256, 256), (128, 512), (384, 192)])
@pytest.mark.parametrize("band", [1, 3, 1000])
def test_a_triangle_has_each_tile_that_reaches_the_diagonal_or_lies_below(walk, shape, tile, band):
    outer, inner, rows, cols = shape
    every = itertools.product(
        range(outer), range(inner), range(0, rows, tile[0]), range(0, cols, tile[1])
    )
    walked = sorted(visit[2:] for visit in walk("tile", shape, tile, band, triangle=1))
    assert [x for x in walked if max(x[2:]) < rows] == [x for x in every if x[3] < x[2] + tile[0]]


def test_a_triangles_root_holds_up_to_the_limit(walk):
    for index, *_, row, col in walk("tile", (1, 1, 46340, 46340), (1, 1), triangle=1):
        assert col <= row and index == row * (row + 1) // 2 + col


def test_tiles_in_flight_together_form_a_rectangle(walk):
    walked = walk("tile", (1, 1, 8192, 8192), (256, 256), band=8)
    for wave in (walked[:64], walked[256:320]):
        assert len({visit[4] for visit in wave}) == len({visit[5] for visit in wave}) == 8
    assert walked[255][5] == walked[256][5]


def test_division_holds_up_to_the_limit(walk):
    for index, batch_element, outer, inner, row, _ in walk("tile", (30011, 11909, 192, 64)):
        assert (batch_element, row // 64) == divmod(index, 3)
        assert (outer, inner) == divmod(batch_element, 11909)


@pytest.mark.parametrize(("k_tiles", "splits"), [(1, 1), (8, 8), (23, 3), (56, 5), (2**25, 8)])
def test_splits_share_k_evenly(walk, k_tiles, splits):
    begins, ends = zip(*walk("k_tiles", k_tiles=k_tiles, splits=splits), strict=True)
    assert (*begins, k_tiles) == (0, *ends)
    assert {end - begin for begin, end in zip(begins, ends, strict=True)} <= {
        k_tiles // splits,
        -(-k_tiles // splits),
    }


def test_the_order_by_gpc_gives_each_place_to_one_cluster(tmp_path):
    lines = subprocess.check_output(compiled("walk_gpcs.cc", tmp_path), text=True).splitlines()
    grids = [list(map(int, line.split())) for line in lines]
    assert [sorted(places) for places in grids] == [list(range(n)) for n in range(1, 67)]
    # These clusters go to the second GPC.
    assert [grids[-1][x] for x in (5, 13, 21, 29, 36, 43, 50, 57)] == list(range(8))
