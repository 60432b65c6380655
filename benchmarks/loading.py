"""Times `load_weights` on layers of Llama-3-8B's size, in bf16 and as AWQ stores them.

Each is timed once, with its compiling, as a user would meet it. The files are in the page cache.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import jaxgemm

_SHAPES = {"q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096), "o": (4096, 4096)}
_SHAPES |= {"gate": (14336, 4096), "up": (14336, 4096), "down": (4096, 14336)}
_GROUP = 128


def _tensors(kind: str, rows: int, cols: int) -> dict[str, np.ndarray]:
    def words(*shape: int) -> np.ndarray:
        return np.random.default_rng(0).integers(2**30, size=shape, dtype=np.int32)

    if kind == "bf16":
        return {"weight": words(rows, cols // 2).view(jnp.bfloat16)}
    scales = np.full((cols // _GROUP, rows), 0.01, np.float16)
    zeros = words(len(scales), rows // 8)
    return {"qweight": words(cols, rows // 8), "qzeros": zeros, "scales": scales}


def write(folder: Path, kind: str, layers: int) -> None:
    layer = {
        f"{name}.{part}": x
        for name, shape in _SHAPES.items()
        for part, x in _tensors(kind, *shape).items()
    }
    tensors = {f"layers.{i}.{name}": x for i in range(layers) for name, x in layer.items()}
    save_file(tensors, folder / "model.safetensors")
    awq = {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "version": "gemm"}
    config = {"quantization_config": awq if kind == "AWQ" else None}
    (folder / "config.json").write_text(json.dumps(config))


def seconds_to_load(folder: Path) -> float:
    start = time.perf_counter()
    jax.block_until_ready(jaxgemm.load_weights(folder))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    layers = parser.parse_args().layers
    jnp.arange(8).sum().block_until_ready()  # This starts the device and the compiler.
    for kind in ("AWQ", "bf16"):
        with tempfile.TemporaryDirectory() as name:
            write(folder := Path(name), kind, layers)
            size = (folder / "model.safetensors").stat().st_size
            print(f"{kind}: {size / 1e9:.2f} GB in {seconds_to_load(folder):.2f} s")


if __name__ == "__main__":
    main()
