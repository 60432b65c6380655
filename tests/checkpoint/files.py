"""The sample checkpoints, and a way to write files that `save_safetensors` would not."""

import json
import struct
from pathlib import Path

import numpy as np

from jaxgemm._checkpoint.file import DTYPES

SAMPLES = Path(__file__).parents[1] / "vectors" / "checkpoints"
MANIFEST = json.loads((SAMPLES / "manifest.json").read_text())
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def split(contents):
    """A file's header and data."""
    end = 8 + struct.unpack("<Q", contents[:8])[0]
    return json.loads(contents[8:end]), contents[end:]


def join(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def sample_bytes(name):
    return (SAMPLES / f"{name}.safetensors").read_bytes()


def sample(name):
    """A sample's raw tensors, with the prefix shortened to `p`."""
    header, data = split(sample_bytes(name))
    del header["__metadata__"]
    return {
        key.replace(MANIFEST[name]["prefix"], "p"): np.frombuffer(
            data[slice(*entry["data_offsets"])], DTYPES[entry["dtype"]]
        ).reshape(entry["shape"])
        for key, entry in header.items()
    }


def expected(name):
    with np.load(SAMPLES / "expected.npz") as weights:
        return weights[name]


def write(path, tensors):
    header, data = {}, b""
    for name, x in tensors.items():
        offsets = [len(data), len(data) + x.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[x.dtype], "shape": x.shape, "data_offsets": offsets}
        data += x.tobytes()
    path.write_bytes(join(header, data))
    return path


def write_model(folder, tensors, config=None):
    """A model folder with one shard for each tensor."""
    shards = {name: f"model-{i}-of-{len(tensors)}.safetensors" for i, name in enumerate(tensors, 1)}
    for name, shard in shards.items():
        write(folder / shard, {name: tensors[name]})
    write_index(folder, shards)
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
