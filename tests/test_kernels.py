"""Every kernel of the table, forced, on each of its schedules."""

import concurrent.futures
import itertools
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxgemm
from jaxgemm._cuda import cost_model, device
from jaxgemm._cuda.kernel_table import kernel_table
from tests.reference import BF16, F16, F32, assert_close, bound_for, normal, operand, to_float64

pytestmark = pytest.mark.gpu

# The operands and the precision that lead to each family.
FAMILIES = {
    "half": (BF16, BF16, None),
    "fp8": ("mxfp8", "mxfp8", None),
    "fp8_block": ("fp8_1x128", "fp8_128x128", None),
    "fp8_rows": ("fp8_1x128", "fp8_1x128", None),
    "bf16_rows": ("fp8_1x128", "fp8_128x128", "highest"),
}
HALF_KERNELS = [name for name, kernel in kernel_table().items() if kernel.family == "half"]


def make_case(rng, name, batch, m, n, k):
    a_kind, b_kind, precision = FAMILIES[kernel_table()[name].family]
    # Quantized on the CPU: one compilation fewer for each shape, on the GPU's slower compiler.
    with jax.default_device(jax.devices("cpu")[0]):
        a, b = jax.device_get(
            (operand(rng, (batch, m, k), a_kind), operand(rng, (batch, n, k), b_kind))
        )
    expected = to_float64(a) @ to_float64(b.mT)

    def check(*dtypes):
        def products(a, b):
            options = {"kernel": name, "precision": precision}
            return [jaxgemm.matmul(a, b.mT, preferred_element_type=t, **options) for t in dtypes]

        for out in jax.jit(products)(a, b):
            assert_close(out, expected, bound_for(a_kind, b_kind, precision))

    return check


@pytest.mark.parametrize("name", jaxgemm.kernels())
def test_tile_edges_and_short_k(rng, name):
    rows, cols = kernel_table()[name].tile_m, kernel_table()[name].tile_n
    for sizes in (
        (1, 1, 16, 16),
        (2, rows - 1, cols + 1, 100),
        (1, rows + 1, 3 * cols - 8, 144),
        # Several tiles for each block, and several rounds of every ring.
        (24, 3 * rows, 4 * cols, 1168),
    ):
        make_case(rng, name, *sizes)(F32, BF16, F16)


def force(monkeypatch, name, *schedule):
    def choose(problem, gpu, _, default=cost_model.choose):
        return (
            cost_model.Choice(name, *schedule)
            if kernel_table()[name].family in problem.families
            else default(problem, gpu)
        )

    monkeypatch.setattr(cost_model, "choose", choose)


@pytest.mark.parametrize("name", jaxgemm.kernels())
def test_schedules(rng, name):
    kernel = kernel_table()[name]
    check = make_case(rng, name, 2, 2 * kernel.tile_m + 24, 2 * kernel.tile_n + 40, 1168)
    for cluster_m, cluster_n, splits in ((2, 1, 1), (1, 2, 1), (1, 1, 8), (2, 1, 3), (1, 2, 2)):
        with pytest.MonkeyPatch.context() as patch:
            force(patch, name, cluster_m, cluster_n, splits, 2, 1, 1)
            check(F32, BF16)


@pytest.mark.parametrize("name", HALF_KERNELS)
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2)])
def test_layouts(rng, monkeypatch, name, cluster):
    force(monkeypatch, name, *cluster, 1, 2, 2, 1)
    terms = list(itertools.product(("mk", "km"), ("nk", "kn")))

    for dtype, (m, n) in ((BF16, (328, 584)), (F16, (24, 40))):
        a, b = np.asarray(normal(rng, (m, 200), dtype)), np.asarray(normal(rng, (200, n), dtype))
        for lhs, rhs in terms:
            x, y = a if lhs == "mk" else a.T, b if rhs == "kn" else b.T
            out = jax.jit(
                lambda x, y, s=f"{lhs},{rhs}": jaxgemm.einsum(s, x, y, preferred_element_type=F32)
            )(x, y)
            assert_close(out, to_float64(a) @ to_float64(b))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_bits_every_time_from_any_thread(rng, family):
    a_kind, b_kind, precision = FAMILIES[family]
    b = operand(rng, (1024, 4096), b_kind)
    product = jax.jit(lambda a, b: jaxgemm.matmul(a, b.mT, precision=precision))
    for rows in (16, 2048):
        a = operand(rng, (rows, 4096), a_kind)
        first = product(a, b)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert all(pool.map(lambda _, a=a, x=first: (product(a, b) == x).all(), range(40)))


def test_a_refused_launch_is_an_exception(rng, monkeypatch):
    a = normal(rng, (64, 64))
    with monkeypatch.context() as patch:
        force(patch, "sm90_half_64x64", 1, 1, 5, 1, 1, 1)
        with pytest.raises(Exception, match=r"jaxgemm: K can be split 1 to 1 ways here, not 5"):
            jax.jit(lambda a: jaxgemm.matmul(a, a, kernel="sm90_half_64x64"))(a).block_until_ready()
    assert_close(jaxgemm.matmul(a, a), to_float64(a) @ to_float64(a))


def test_a_missing_library_is_an_error(monkeypatch):
    assert device.local_gpu().sm_count > 0
    monkeypatch.setenv("JAXGEMM_LIBRARY", "/no/such/libjaxgemm.so")
    run = subprocess.run([sys.executable, "-m", "jaxgemm"], capture_output=True, text=True)
    assert run.returncode == 1
    assert "JAXGEMM_LIBRARY names /no/such" in run.stderr
