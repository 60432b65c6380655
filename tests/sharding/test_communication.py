"""On a mesh, training sends and computes no more than `jnp`, and gives one device's results."""

import functools
import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.meshes import Explicit, cpu_mesh, on_host, typed_modes, watch_lowerings
from tests.recipes import assert_rows_close, quantized_alike
from tests.reference import BF16, F16, F32, assert_close, normal, operand, to_float64

XY = ("x", "y")
# Each layout meets each way of writing the layer, on Auto or on Explicit axes.
MLP = """
ways = itertools.cycle(["products", "mlp", "accelerate"])
found = [
    (layout.name, recipe, mode.name, way := next(ways), *ratios(layout, mode, way, recipe))
    for layout in LAYOUTS
    for recipe in (None, "fp8_block")
    for mode in (Auto, Explicit)
]
"""
MOE = """
fsdp, cut, parallel, _, two_axes, sequence = LAYOUTS
found = [
    [moe_ratio(fsdp, mode, "fp8_block") for mode in (Explicit, Auto)],
    [moe_ratio(layout, Explicit, "fp8_block") for layout in (cut, parallel)],
    [moe_ratio(layout, Auto, None) for layout in (two_axes, sequence)],
]
"""


def on_eight_devices(measure):
    imports = "import itertools, json\nfrom benchmarks.communication import *"
    program = f"{imports}{measure}print(json.dumps(found))"
    settings = {"NUM_CPU_DEVICES": "8", "PLATFORMS": "cpu", "DISABLE_MOST_OPTIMIZATIONS": "1"}
    environment = os.environ | {f"JAX_{name}": value for name, value in settings.items()}
    if jax.__version_info__ < (0, 11):  # As in conftest.py. These programs are only compiled.
        environment["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    root = Path(__file__).parents[2]
    return json.loads(
        subprocess.check_output([sys.executable, "-c", program], cwd=root, env=environment)
    )


def test_bytes_and_flops_on_eight_devices():
    found = on_eight_devices(MLP)
    assert len(found) == 24
    for layout, recipe, *case, sent, computed in found:
        most = 0.8 if recipe and layout == "FSDP" else 1
        assert 0.5 < sent <= most and 0.99 < computed <= 1.05, (layout, recipe, case)


def test_bytes_of_moe_on_eight_devices():
    fsdp, explicit, auto = on_eight_devices(MOE)
    for found, most in ((fsdp, 0.8), (explicit, 1), (auto, 1.05)):
        assert all(0.5 < sent <= most for sent in found), found


def sent_types(function, *args):
    """This looks at the program before it is compiled, since a CPU widens what it sends."""
    text = jax.jit(function).lower(*args).as_text()
    return set(re.findall(r"stablehlo\.all_reduce.*\n.*tensor<(\w+)>", text))


@pytest.mark.parametrize(
    ("dtype", "options", "sent"),
    [
        (BF16, {}, "bf16"),
        (BF16, {"activation": "gelu"}, "bf16"),
        (BF16, {"precision": "highest"}, "f32"),
        (BF16, {"preferred_element_type": F32}, "f32"),
        (F16, {}, "f32"),
    ],
)
def test_only_a_bf16_results_partial_sums_are_sent_in_bf16(rng, dtype, options, sent):
    x, w = on_host((normal(rng, (8, 64), dtype), normal(rng, (64, 16), dtype)))
    product = functools.partial(jaxgemm.gemm, **options)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = to_float64(product(x, w))
    with jax.set_mesh(cpu_mesh(Explicit)):
        x, w = jax.device_put((x, w), (P(None, XY), P(XY)))
        assert sent_types(product, x, w) == {sent}
        assert sent_types(lambda x, w: jax.vjp(product, x, w)[0], x, w) == {sent}
        assert_close(product(x, w), expected, 4e-3 if sent == "bf16" else 1e-4)


def three_products(dot, x, w, dy):
    out, pullback = jax.vjp(dot, x, w)
    return out, *pullback(dy)


@typed_modes
@pytest.mark.parametrize(
    ("shape", "tokens", "k_split", "n_split"),
    [
        ((2, 512, 512, 512), XY, None, None),
        ((2, 40, 192, 72), XY, None, None),
        ((2, 40, 192, 72), ("x", None), None, "y"),
        ((2, 40, 192, 72), (None, None), XY, None),
    ],
)
def test_each_device_multiplies_only_its_shard(
    rng, monkeypatch, mode, shape, tokens, k_split, n_split
):
    """Quantizing per shard changes only elements that are far below their block's largest."""
    b, s, k, n = shape
    arguments = on_host([normal(rng, x, F32) for x in ((b, s, k), (k, n), (b, s, n))])
    specs = P(*tokens, k_split), P(k_split, n_split), P(*tokens, n_split)

    def forward_and_backward(sharding, *arguments):
        dot = functools.partial(
            jaxgemm.quantized_dot_general("fp8_block"),
            dimension_numbers=(((2,), (0,)), ((), ())),
            out_sharding=sharding,
        )
        return three_products(dot, *arguments)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(functools.partial(forward_and_backward, None))(*arguments)
    seen = watch_lowerings(monkeypatch)
    with jax.set_mesh(cpu_mesh(mode)), warnings.catch_warnings(action="error"):
        function = functools.partial(forward_and_backward, specs[2] if mode == Explicit else None)
        placed = jax.device_put(tuple(arguments), specs)
        results = jax.jit(function, out_shardings=(specs[2], *specs[:2]))(*placed)
    assert_rows_close(results, expected, (1e-5, 1e-4))
    # Each tensor is in two of the three products, so this is the square of a device's work.
    products = [shapes for name, *shapes in seen if name in ("product", "block")]
    sizes = [np.prod(x, dtype=float) for shapes in products for x in shapes]
    assert len(sizes) == 6 and np.prod(sizes) == pytest.approx((b * s * k * n / 4) ** 4)


@typed_modes
def test_experts_with_cut_blocks_are_quantized_per_shard(backend, rng, mode):
    # bf16 holds these numbers, since the weight gradient rounds to it before it quantizes.
    x, w, dy = on_host([normal(rng, x).astype(F32) for x in ((24, 96), (3, 96, 80), (24, 80))])
    sizes, sharding = np.array([10, 0, 14]), P(None, "y") if mode == Explicit else None

    def forward_and_backward(ragged_dot, *arguments):
        return three_products(functools.partial(ragged_dot, group_sizes=sizes), *arguments)

    with jax.default_device(jax.devices("cpu")[0]):
        exact = functools.partial(lax.ragged_dot, group_sizes=sizes)
        expected = three_products(quantized_alike(exact), x, w, dy)
    with jax.set_mesh(cpu_mesh(mode)), warnings.catch_warnings(action="error"):
        ours = functools.partial(jaxgemm.quantized_ragged_dot("fp8_block"), out_sharding=sharding)
        placed = jax.device_put((x, w, dy), (P(None, "x"), P(None, "x", "y"), P(None, "y")))
        results = jax.jit(functools.partial(forward_and_backward, ours))(*placed)
    assert_rows_close(results, expected)


@typed_modes
def test_quantizing_per_shard_under_vmap_and_on_the_kernels(backend, rng, mode):
    x, w, dy = on_host([normal(rng, x, F32) for x in ((3, 2, 20, 48), (48, 40), (3, 2, 20, 40))])

    def forward_and_backward(dot, *arguments):
        mapped = jax.vmap(
            functools.partial(dot, dimension_numbers=(((2,), (0,)), ((), ()))), (0, None)
        )
        return three_products(mapped, *arguments)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = three_products(quantized_alike(jnp.matmul), x, w, dy)
    with jax.set_mesh(cpu_mesh(mode)):
        placed = jax.device_put((x, w, dy), (P(None, *XY), P(), P(None, *XY)))
        results = jax.jit(
            functools.partial(forward_and_backward, jaxgemm.quantized_dot_general("mxfp8"))
        )(*placed)
    assert_rows_close(results, expected)


@typed_modes
def test_a_stored_block_that_is_cut_warns_with_the_sizes_that_fit(rng, mode):
    x, w = on_host((normal(rng, (8, 768), F32), operand(rng, (16, 768), "fp8_1x128")))
    expected = to_float64(x) @ to_float64(w).T
    message = "size 768 is split 4 ways.*blocks of 128.*512 or 1024 would fit.*3 shards"
    with jax.set_mesh(cpu_mesh(mode)), pytest.warns(UserWarning, match=message):
        x = jax.device_put(x, P(None, XY))
        w = jax.tree.map(
            lambda leaf: jax.device_put(leaf, P(None, XY) if leaf.shape[1] == 768 else P()), w
        )
        out = jaxgemm.matmul(x, w.mT, out_sharding=P() if mode == Explicit else None)
    assert_close(out, expected, 1e-3)
