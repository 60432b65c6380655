"""XLA's CUDA compiler, with no GPU: it shows what XLA does around the custom calls."""

import functools
import importlib.util

import jax
import pytest
from jax.experimental import topologies

_H100 = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "core_count": 132,
    "fpus_per_core": 128,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 10**9,
    "cuda_compute_capability": "{ major: 9 }",
}

needs_plugin = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None, reason="needs JAX's CUDA plugin"
)


@functools.cache
def _device():
    fields = " ".join(f"{name}: {value}" for name, value in _H100.items())
    description = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"gpu_device_info {{ {fields} }} runtime_version {{ major: 13 }} "
        "dnn_version_info { major: 9 minor: 12 }"
    )
    topology = topologies.get_topology_desc(
        "gpu", "cuda", target_config=description, topology="1x1x1"
    )
    return topology.devices[0]


def compiled_for_h100(function, *args, **options):
    sharding = jax.sharding.SingleDeviceSharding(_device())
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return jax.jit(function, **options).lower(*types).compile({"xla_gpu_autotune_level": 0})
