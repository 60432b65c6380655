"""The compiled library, as far as a machine with no GPU can take it."""

import dataclasses
import itertools
import re
import subprocess
import sys

import jaxlib
import numpy as np
import pytest

from jaxgemm._cuda import device, library
from jaxgemm._cuda.families import family_of
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import kernel_table
from jaxgemm._spec.formats import BF16, E2M1, E4M3, F16, F32, FORMATS, I4
from tests.families import FAMILIES
from tests.handlers import ACCEPTED, buffer, verdict

SCHEDULE = dataclasses.asdict(Choice("sm90_half_128x128"))
DENSE = {"a": buffer((1, 2, 64, 256), BF16), "b": buffer((1, 1, 32, 256), BF16)}
BLOCK_FP8 = {
    "a": buffer((1, 2, 64, 256), E4M3),
    "a_scales": buffer((1, 2, 64, 2), F32),
    "b": buffer((1, 1, 32, 256), E4M3),
    "b_scales": buffer((1, 1, 1, 2), F32),
}
OUT = {"out": buffer((1, 2, 64, 32), F32)}
FP8_KERNEL = {"kernel": "sm90_fp8_block_128x128", "b_scale_rows": 128, "b_scale_cols": 128}


@pytest.mark.library
def test_exports_its_handlers_and_needs_no_cuda_installation():
    loaded = library.load()
    assert all(
        hasattr(loaded, target + stage) for target in library.TARGETS for stage in ("", "_load")
    )
    assert not hasattr(loaded, "cudaMalloc")
    linked = subprocess.check_output(["ldd", library.find()], text=True)
    assert "libcuda" not in linked


@pytest.mark.library
@pytest.mark.parametrize("kernel", kernel_table().values(), ids=lambda kernel: kernel.name)
def test_accepts_every_valid_schedule(kernel):
    kinds = (BF16, BF16) if kernel.family == "bf16_rows" else FAMILIES[kernel.family][:2]
    a_type, b_type = (FORMATS[x].element if isinstance(x, str) else x for x in kinds)
    arguments = {"a": buffer((1, 1, 300, 1024), a_type), "b": buffer((1, 1, 300, 1024), b_type)}
    blocking = {}
    if b_type == E2M1:
        arguments["b_scales"] = buffer((1, 1, 300, 32), np.uint8)
        blocking = {"b_scale_rows": 1, "b_scale_cols": 32}
    elif "integers" in kernel.family:
        arguments["b_scales"] = buffer((1, 1, 300, 8), BF16)
        blocking = {"b_scale_rows": 1, "b_scale_cols": 128, "b_is_int4": int(b_type == I4)}
    elif kernel.family.endswith(("_block", "_rows", "weights8")):
        arguments["b_scales"] = buffer((1, 1, 3, 8), F32)
        blocking = {"b_scale_rows": 128, "b_scale_cols": 128}
    if kinds[0] == "fp8_1x128":
        arguments["a_scales"] = buffer((1, 1, 300, 8), F32)
    family, problem = family_of(kernel.name), Problem(1, 300, 300, 1024, 1, 1, 4)
    offered = list(family.schedules(problem, device.H100, kernel))
    assert offered
    assert all(family.takes(problem, choice) for choice in offered)
    # A kernel with several consumers has an SM to itself whatever the schedule says.
    per_sm = (1, 2) if 64 in (kernel.tile_m, kernel.tile_n) else (1,)
    schedules = itertools.product((1, 2), (1, 2), range(1, 9), [4], per_sm)
    choices = [x for s in schedules if family.takes(problem, x := Choice(kernel.name, *s))]
    for choice in choices:
        attributes = dataclasses.asdict(choice) | blocking
        out = {"out": buffer((1, 1, 300, 300), a_type if a_type == np.float64 else F32)}
        if "_part" in kernel.family:
            out |= split_workspace(300, 300, 1024)
        if kernel.family == "half_streamk" and choice.splits > 1:
            assert "it needs them" in verdict(library.GEMM, arguments, out, attributes)
            out["partial_sums"] = buffer((1, 1, 132, kernel.tile_m * kernel.tile_n), F32)
            assert "must have a row of" in verdict(library.GEMM, arguments, out, attributes)
            out["partial_sums"] = buffer((1, 1, 132, kernel.tile_m * kernel.tile_n + 8), F32)
        assert ACCEPTED in verdict(library.GEMM, arguments, out, attributes)


def split_workspace(m, n, k):
    workspace = {"doubted": buffer((1,), np.uint32)}
    for name, rows in (("a", m), ("b", n)):
        workspace[f"{name}_parts"] = buffer((1, 1, rows, 2 * k), F16)
        workspace[f"{name}_rows"] = buffer((1, 1, rows, 4), F32)
    return workspace


@pytest.mark.library
@pytest.mark.parametrize(
    ("changes", "kernel", "message"),
    [
        ({}, "sm90_two_parts_128x64", ACCEPTED),
        ({"a_parts": None}, "sm90_two_parts_128x64", "only float32 operands that its call splits"),
        ({"b_parts": None}, "sm90_two_parts_128x64", "each needs its own workspace"),
        ({"a_parts": buffer((1, 1, 64, 256), F16)}, "sm90_two_parts_128x64", "with 512 columns"),
        ({"a_parts": buffer((1, 1, 64, 256), F16)}, "sm90_one_part_128x128", "an aligned copy"),
        ({"a_parts": buffer((1, 1, 512, 64), F16, "ijcr")}, "sm90_one_part_128x128", "axis of"),
        ({"b_rows": buffer((1, 1, 31, 4), F32)}, "sm90_one_part_128x128", "four f32 for each row"),
    ],
)
def test_split_gemm_checks_its_workspace(changes, kernel, message):
    arguments = {"a": buffer((1, 1, 64, 255), F32), "b": buffer((1, 1, 32, 255), F32)}
    results = {"out": buffer((1, 1, 64, 32), F32)} | split_workspace(64, 32, 256) | changes
    results = {name: x for name, x in results.items() if x}
    assert message in verdict(library.SPLIT_GEMM, arguments, results, SCHEDULE | {"kernel": kernel})


@pytest.mark.library
@pytest.mark.parametrize(
    ("arguments", "attributes", "message"),
    [
        (DENSE, {}, ACCEPTED),
        (BLOCK_FP8, FP8_KERNEL, ACCEPTED),
        (DENSE, {"kernel": "sm90_retired"}, "no kernel 'sm90_retired'"),
        (DENSE, {"splits": "two"}, "'splits' is missing or has the wrong type"),
        (DENSE, {"splits": 9}, "split 1 to 8 ways here, not 9"),
        (DENSE, {"splits": 5, "blocks_per_sm": 2}, ACCEPTED),  # Both more than can be used.
        (DENSE, {"cluster_m": 4, "cluster_n": 2}, "not 4x2"),
        (DENSE, {"blocks_per_sm": 3}, "1 or 2 blocks, not 3"),
        (DENSE, {"activation": "tanh"}, "no activation 'tanh'"),
        (DENSE | {"bias": buffer((1, 1, 1, 31), BF16)}, {}, "must broadcast to 64 x 32"),
        (DENSE | {"alpha": buffer((1, 1, 1, 1), BF16)}, {}, "must be f32"),
        (DENSE, {"grouped_axis": "rows"}, "lacks the buffer 'group_sizes'"),
        (DENSE, {"kernel": "sm80_half_64x64", "splits": 2}, "does not split K"),
        (DENSE, FP8_KERNEL, "K-major FP8 operands, not bf16[1,2,64,256]"),
        (DENSE, {"limit": 7}, "no use for the attribute 'limit' in this call: upgrade jaxgemm"),
        (DENSE | {"gate": DENSE["b"]}, {}, "no use for the buffer 'gate'"),
        ({"a": DENSE["a"]}, {}, "lacks the buffer 'b'"),
        (DENSE | {"b": buffer((32, 256), BF16)}, {}, "4 dimensions, not 2"),
        (DENSE | {"b": buffer((1, 1, 32, 256), BF16, "ijrr")}, {}, "but is 'ijrr'"),
        (DENSE | {"b": buffer((1, 1, 32, 256), F16)}, {}, "two bf16 or two f16"),
        (DENSE | {"b": buffer((1, 1, 32, 256), np.int16)}, {}, "no kernel takes 'b'"),
        (DENSE | {"b": buffer((1, 1, 31, 256), BF16)}, {}, "too few rows"),
        (DENSE | {"b": buffer((1, 3, 32, 256), BF16)}, {}, "does not broadcast"),
        (DENSE | {"b": buffer((1, 1, 32, 257), BF16)}, {}, "multiple of 16 bytes"),
        (DENSE | {"b_factors": buffer((1, 1, 31, 1), F32)}, {}, "must broadcast to 1 x 32"),
        (BLOCK_FP8 | {"a_scales": buffer((1, 2, 64, 1), F32)}, FP8_KERNEL, "64 rows and 2 columns"),
    ],
)
def test_gemm_checks_its_arguments(arguments, attributes, message):
    assert message in verdict(library.GEMM, arguments, OUT, SCHEDULE | attributes)


@pytest.mark.library
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, ACCEPTED),
        ({"scales": buffer((1, 1, 4, 1), np.uint8)}, "do not fit the values"),
        ({"scales": buffer((1, 1, 4, 2), F32)}, "no format has e2m1 values with f32 scales"),
        ({"values": buffer((1, 1, 5, 64), E2M1)}, "do not fit the values"),
    ],
)
def test_conversions_check_their_arguments(changes, message):
    dense = {"dense": buffer((1, 1, 4, 64), BF16)}
    blocks = {
        "values": buffer((1, 1, 4, 64), E2M1),
        "scales": buffer((1, 1, 4, 2), np.uint8),
    } | changes
    attributes = {"block_rows": 1, "block_cols": 32}
    assert message in verdict(
        library.QUANTIZE, dense, blocks, attributes | {"scale_rounding": "up"}
    )
    assert message in verdict(library.DEQUANTIZE, blocks, dense, attributes)


def test_a_bad_library_gives_the_fix(tmp_path, monkeypatch):
    path = tmp_path / "libjaxgemm.so"
    monkeypatch.setenv("JAXGEMM_LIBRARY", str(path))
    with pytest.raises(RuntimeError, match=r"not a file.*unset it"):
        library.load()
    path.write_text("not a library")
    with pytest.raises(RuntimeError, match=r"cannot use.*Reinstall"):
        library.load()


@pytest.mark.library
def test_a_library_of_another_version_gives_the_fix(monkeypatch):
    built = re.escape(library.version())
    monkeypatch.setattr(library, "__version__", "9.9")
    with pytest.raises(RuntimeError, match=rf"from jaxgemm {built}, but this is 9.9.*Reinstall"):
        library.load()


@pytest.mark.library
def test_an_old_jaxlib_gives_the_fix(monkeypatch):
    monkeypatch.setattr(jaxlib, "__version__", "0.9.12.dev1")
    with pytest.raises(
        RuntimeError, match=r"jaxlib [\d.]+ or later, but this is 0.9.12.*pip install"
    ):
        library.load()


def test_importing_starts_no_backend():
    # Starting a backend would make the update fail.
    program = """
import sys, jax, jaxgemm
jax.config.update("jax_num_cpu_devices", 3)
assert not {"flax", "cuda.bindings"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_python_dash_m():
    output = subprocess.check_output([sys.executable, "-m", "jaxgemm"], text=True)
    topics = [line.split()[0] for line in output.splitlines()]
    assert topics == ["jaxgemm", "jax", "python", "gpu", "library", "product"]
    assert output.endswith(": ok\n")
