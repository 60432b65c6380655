"""Whatever a checkpoint holds, loading is quick and small, and ends in arrays or a clear error."""

import json
import math
import tempfile
import time
import traceback
import tracemalloc
from pathlib import Path

import jax
import numpy as np
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import jaxgemm
from jaxgemm._checkpoint.file import DTYPES
from tests.checkpoint.files import MANIFEST, join, sample, sample_bytes, split, write, write_model

MAX_BYTES, MAX_CPU_SECONDS = 20e6, 5
FILES = [*MANIFEST, "format_version_1"]
SIZES = st.sampled_from([0, 1, 2, 16, 32, 128, -1, 2**31, 2**55, 2**64])
JSON = st.recursive(
    st.none()
    | st.booleans()
    | SIZES
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from(list(DTYPES)),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)
fuzz = settings(
    max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def assert_loads_or_explains(path):
    tracemalloc.start()
    started = time.thread_time()
    try:
        for value in jaxgemm.load_safetensors(path).values():
            assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(value))
            if isinstance(value, jaxgemm.ScaledArray):
                value._checked_blocks()
    except (ValueError, FileNotFoundError) as error:
        assert str(path) in str(error)
        # The first error was raised on purpose, not by NumPy or by accident.
        cause = error.__context__ or error
        origin = traceback.extract_tb(cause.__traceback__)[-1]
        assert "jaxgemm" in Path(origin.filename).parts and origin.line.startswith("raise "), cause
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < MAX_BYTES
    assert time.thread_time() - started < MAX_CPU_SECONDS


def check_file(contents):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "w.safetensors")).write_bytes(contents)
        assert_loads_or_explains(path)


def mutated(data, value):
    """A JSON value with one part replaced or removed."""
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 4)) == 4:
        return data.draw(JSON)
    value = value.copy()
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if data.draw(st.integers(0, 4)) == 4:
        del value[key]
    elif key == "jaxgemm_scaled_arrays":
        value[key] = json.dumps(mutated(data, json.loads(value[key])))
    else:
        value[key] = mutated(data, value[key])
    return value


@seed(1)
@fuzz
@given(
    st.sampled_from(FILES),
    st.integers(0, 600),
    st.binary(max_size=8),
    st.none() | st.integers(0, 5000),
)
def test_damaged_bytes(name, position, noise, length):
    contents = bytearray(sample_bytes(name))
    contents[position : position + len(noise)] = noise
    check_file(contents[:length])


@seed(2)
@fuzz
@given(st.sampled_from(FILES), st.data())
def test_damaged_headers(name, data):
    header, contents = split(sample_bytes(name))
    check_file(join(mutated(data, header), contents))


@seed(3)
@fuzz
@given(st.data())
def test_damaged_descriptions(data):
    header, contents = split(sample_bytes("format_version_1"))
    check_file(join(header | {"__metadata__": mutated(data, header["__metadata__"])}, contents))


@seed(4)
@fuzz
@given(st.sampled_from(list(MANIFEST)), st.data())
def test_sound_files_of_odd_tensors(name, data):
    tensors = sample(name)
    shapes = st.lists(st.sampled_from([0, 1, 2, 3, 16, 40, 2**40]), max_size=4).filter(
        lambda shape: math.prod(shape) < 1e5 and math.prod(filter(None, shape)) < 2**56
    )
    dtypes = st.sampled_from([dtype for key, dtype in DTYPES.items() if key != "F4"])
    for key in data.draw(st.lists(st.sampled_from(list(tensors)), min_size=1, unique=True)):
        old = tensors[key]
        tensors[key] = np.ones(
            data.draw(st.just(old.shape) | shapes), data.draw(st.just(old.dtype) | dtypes)
        )
    with tempfile.TemporaryDirectory() as folder:
        assert_loads_or_explains(write(Path(folder, "w.safetensors"), tensors))


@seed(5)
@fuzz
@given(
    st.sampled_from(list(MANIFEST)),
    st.sampled_from(["config", "model.safetensors.index"]),
    st.data(),
)
def test_damaged_folders(name, file, data):
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), sample(name), MANIFEST[name]["quantization_config"])
        path = Path(folder, f"{file}.json")
        path.write_text(json.dumps(mutated(data, json.loads(path.read_text()))))
        assert_loads_or_explains(Path(folder))
