"""ScaledArrays survive `save_safetensors`, Orbax and pickle."""

import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors

import jaxgemm
from jaxgemm import ScaledArray, load_safetensors, prepare, save_safetensors
from jaxgemm._checkpoint.file import DTYPES
from jaxgemm._spec.formats import FORMATS as SPECS
from tests.checkpoint.files import SAMPLES, sample_bytes
from tests.reference import BF16, EACH_KIND_OF_FORMAT, FORMATS, operand


def counting(shape, dtype):
    """Bit patterns in order, which no library's random numbers or rounding can change."""
    dtype = np.dtype(dtype)
    codes = np.arange(np.prod(shape, dtype=int) * dtype.itemsize) * 7 + 3
    limit = {np.dtype(jnp.float4_e2m1fn): 16, np.dtype(bool): 2}.get(dtype, 256)
    return (codes % limit).astype(np.uint8).view(dtype).reshape(shape)


def counting_array(format, shape, tensor_scale=None, scale_dtype=None):
    spec = SPECS[format]
    scales = counting(spec.scales_shape(shape), scale_dtype or spec.scale_dtypes[0])
    return ScaledArray(counting(shape, spec.element), scales, format, tensor_scale)


def version_1_contents():
    return {format: counting_array(format, (2, 3, 37)) for format in FORMATS} | {
        "transposed": counting_array("mxfp4", (4, 64)).mT,
        "per_matrix": counting_array("nvfp4", (2, 16), np.asarray(0.5, np.float32)),
        "per_row": counting_array("nvfp4", (2, 16), np.float32([2, 3])),
        "bf16_scales": counting_array("fp8_128x128", (130, 2), scale_dtype=BF16),
        "e8m0_scales": counting_array("fp8_1x128", (130,), scale_dtype=np.uint8),
        "bias": counting((3,), BF16),
    }


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(*map(jax.tree.leaves, jax.device_get((actual, expected))), strict=True):
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())


def test_version_1_files_still_open():
    loaded = load_safetensors(SAMPLES / "format_version_1.safetensors")
    assert_identical(loaded, version_1_contents())


def test_version_1_is_what_is_written(tmp_path):
    save_safetensors(tmp_path / "w", version_1_contents())
    assert (tmp_path / "w").read_bytes() == sample_bytes("format_version_1")


@pytest.mark.parametrize("format", EACH_KIND_OF_FORMAT)
def test_round_trip(tmp_path, rng, format):
    q = operand(rng, (2, 130, 99), format)
    plain = {"a": q, "b": q.mT, "row": q[0, 1], "empty": q[:, :0]}
    for arrays in (plain, {key: prepare(value) for key, value in plain.items()}):
        save_safetensors(str(tmp_path / "w"), arrays)
        assert_identical(load_safetensors(tmp_path / "w"), plain)


def test_plain_arrays_stay_plain(tmp_path):
    tensors = {name: counting((3, 2), dtype).T for name, dtype in DTYPES.items()} | {
        "p.weight": counting((2, 32), jnp.float8_e4m3fn),
        "p.weight_scale": np.float32(2),
        "strided": np.arange(6)[::2],
        "empty": jnp.ones((0, 3)),
    }
    save_safetensors(tmp_path / "model.safetensors", tensors)
    assert_identical(load_safetensors(tmp_path), tensors)


def test_the_safetensors_package_reads_our_files():
    with safetensors.safe_open(SAMPLES / "format_version_1.safetensors", "numpy") as file:
        assert file.metadata()["jaxgemm_format_version"] == "1"
        assert file.get_tensor("per_row.tensor_scale").tolist() == [2, 3]


def test_overwrites_the_file_that_its_input_is_mapped_from(tmp_path):
    save_safetensors(tmp_path / "w", version_1_contents())
    (tmp_path / "w").chmod(0o600)
    loaded = load_safetensors(tmp_path / "w")
    save_safetensors(tmp_path / "w", {"mxfp8": loaded["mxfp8"]})
    assert_identical(loaded, version_1_contents())
    assert_identical(load_safetensors(tmp_path / "w"), {"mxfp8": loaded["mxfp8"]})
    assert (tmp_path / "w").stat().st_mode & 0o777 == 0o600


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "w").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_safetensors(tmp_path / "w", version_1_contents())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ({"a": {"b": np.ones(2)}, "a.b": np.ones(2)}, ValueError, "both give the name 'a.b'"),
        ({"a": [np.ones(2), "relu"]}, TypeError, "'a.1' is a str"),
        ({"a": jax.ShapeDtypeStruct((2,), BF16)}, TypeError, "'a' is abstract"),
        (np.ones(2), TypeError, "lone array"),
        ({"a": np.array(["text"])}, TypeError, "cannot hold 'a'"),
        ({"a": counting((3,), jnp.float4_e2m1fn)}, ValueError, "odd shape"),
        ({"a": counting_array("mxfp8", (2,)), "a.scales": np.ones(2)}, ValueError, "is taken"),
    ],
)
def test_what_cannot_be_saved(tmp_path, tensors, error, message):
    with pytest.raises(error, match=message):
        save_safetensors(tmp_path / "w", tensors)
    assert not list(tmp_path.iterdir())


def test_orbax_and_pickle(tmp_path, rng):
    arrays = {format: operand(rng, (40, 40), format) for format in EACH_KIND_OF_FORMAT}
    tree = {key: [q, q.mT, prepare(q), prepare(q).mT] for key, q in arrays.items()}
    assert_identical(pickle.loads(pickle.dumps(tree)), tree)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", jax.tree.map(jnp.zeros_like, tree))
    assert_identical(restored, tree)


def test_orbax_refuses_another_orientation_or_layout(tmp_path, rng):
    q = operand(rng, (32, 32), "mxfp4")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", {"w": q})
        checkpointer.wait_until_finished()
        for other in (q.mT, jaxgemm.prepare(q)):
            with pytest.raises(ValueError, match="do not match"):
                checkpointer.restore(tmp_path / "step", {"w": other})
