"""One of test_distributed.py's processes. Takes the coordinator's port and its own rank."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.reference import assert_close, to_float64


def layer(x, w):
    return jaxgemm.gemm(jaxgemm.quantize(x, "nvfp4"), w, activation="relu")


def main(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((8, 64), np.float32), rng.standard_normal((64, 6), np.float32)
    expected = to_float64(jax.jit(layer)(x, w))

    for mode in (AxisType.Auto, AxisType.Explicit):
        # The sum, and the search for the largest magnitude, run across the processes.
        mesh = jax.make_mesh((2, 2), ("process", "local"), (mode, mode))
        placed = [
            jax.make_array_from_callback(v.shape, NamedSharding(mesh, spec), v.__getitem__)
            for v, spec in ((x, P("local", "process")), (w, P("process")))
        ]
        for shard in jax.jit(layer)(*placed).addressable_shards:
            assert_close(shard.data, expected[shard.index])
        print(f"{mode.name} agrees")
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
