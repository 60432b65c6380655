"""Stream-K: its division of the work on the host, and its sums on the GPU."""

import collections
import concurrent.futures
import dataclasses
import itertools
import json
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda import device
from jaxgemm._cuda.families import family_of
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import kernel_table
from tests.csrc.host import compiled
from tests.families import force, host_operand, names_in
from tests.reference import BF16, F32, assert_close, to_float64

KERNEL = "sm90_half_streamk_128x256"
# The numbers of tiles, of k-tiles, of clusters, and the most parts.
LAUNCHES = list(
    itertools.product((1, 7, 22, 33, 34, 50, 65, 66, 70, 190), (1, 9, 64, 999), (1, 66), (2, 3, 8))
)


@pytest.fixture(scope="module")
def walks(tmp_path_factory):
    program = compiled("walk_stream_k.cc", tmp_path_factory.mktemp("stream_k"))
    text = "\n".join(" ".join(map(str, launch)) for launch in LAUNCHES)
    lines = subprocess.check_output(program, input=text, text=True).splitlines()
    return dict(zip(LAUNCHES, map(json.loads, lines), strict=True))


def test_every_k_tile_of_a_shared_tile_comes_once(walks):
    for (tiles, k_tiles, clusters, _), (first_shared, parts, segments) in walks.items():
        assert first_shared == (tiles if parts == 1 else tiles - tiles % clusters)
        assert {x[1] for x in segments} == set(range(first_shared, tiles))
        for tile in range(first_shared, tiles):
            begins, ends = zip(*sorted(x[2:4] for x in segments if x[1] == tile), strict=True)
            assert (*begins, k_tiles) == (0, *ends) and len(begins) == parts


def test_exactly_two_meet_in_each_slot_in_any_order(walks, rng):
    for (tiles, _, clusters, _), (first_shared, _, segments) in walks.items():
        slots, used, finished = {}, set(), []
        for index in rng.permutation(len(segments)):
            _, tile, begin, end, *path = segments[index]
            for slot in (x for x in path if x >= 0):
                assert slot < clusters and slot not in used
                if slot not in slots:
                    slots[slot] = tile, begin, end
                    break
                other, other_begin, other_end = slots.pop(slot)
                assert other == tile and (other_end == begin or other_begin == end)
                begin, end = min(begin, other_begin), max(end, other_end)
                used.add(slot)
            else:
                finished.append(tile)
        assert not slots and sorted(finished) == list(range(first_shared, tiles))


def test_the_model_prices_the_division_that_runs(walks):
    for (tiles, k_tiles, clusters, most), (first_shared, parts, segments) in walks.items():
        problem = Problem(1, 128, 256 * tiles, 64 * k_tiles, 1, 1, 2)
        gpu = dataclasses.replace(device.H100, sm_count=clusters)
        priced = family_of(KERNEL).division(problem, gpu, Choice(KERNEL, splits=most))
        loads = collections.Counter()
        for cluster, _, begin, end, *_ in segments:
            loads[cluster] += end - begin
        busiest = -(-first_shared // clusters) * k_tiles + max(loads.values(), default=0)
        assert priced == (parts, pytest.approx(busiest / (-(-tiles // clusters) * k_tiles)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", names_in("half_streamk"))
@pytest.mark.parametrize(
    ("down", "across", "schedule"),
    [(9, 11, (1, 1, 2)), (10, 15, (2, 1, 7)), (4, 6, (1, 2, 5)), (2, 3, (1, 1, 8))],
    ids=["streaming helpers", "after a whole wave", "an uneven tree", "a full tree"],
)
def test_shared_tiles_get_their_epilogue_once(rng, monkeypatch, name, down, across, schedule):
    kernel, k = kernel_table()[name], 2600
    m, n = down * kernel.tile_m - 70, across * kernel.tile_n - 8
    a, b = host_operand(rng, (m, k), BF16), host_operand(rng, (k, n), BF16)
    c, bias = host_operand(rng, (m, n), F32), host_operand(rng, (n,), BF16)
    expected = to_float64(a) @ to_float64(b)
    force(monkeypatch, Choice(name, *schedule, band=4))

    def products(a, b, c, bias):
        return jaxgemm.gemm(a, b, bias=bias, activation="relu"), jaxgemm.gemm(a, b, c)

    activated, added = jax.jit(products, donate_argnums=2)(a, b, jnp.array(c), bias)
    assert_close(activated, np.maximum(expected + to_float64(bias), 0))
    assert_close(added, expected + c)


@pytest.mark.gpu
def test_the_bits_are_the_same_in_graphs_on_used_memory_and_from_threads(rng, monkeypatch):
    a, b = host_operand(rng, (4, 600, 8192), BF16), host_operand(rng, (8192, 600), BF16)
    force(monkeypatch, Choice(KERNEL, splits=5))

    def product(a, b):
        return jaxgemm.matmul(a, b, preferred_element_type=F32)

    expected = np.stack([jax.jit(product)(x, b) for x in a])
    assert_close(expected, to_float64(a) @ to_float64(b))
    # Each product finds the workspace as the one before it, on other numbers, has left it.
    options = {"xla_gpu_graph_min_graph_size": 1}
    replayed = jax.jit(lambda a, b: [product(x, b) for x in a], compiler_options=options)
    operands = jax.device_put((list(a), b))
    replayed(*operands)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for outs in pool.map(lambda _: replayed(*operands), range(40)):
            np.testing.assert_array_equal(outs, expected)
