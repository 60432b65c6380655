"""XLA's CUDA compiler, with no GPU: it shows what XLA does around the custom calls."""

import functools
import importlib.util

import jax
import pytest
from jax.experimental import topologies

from jaxgemm._cuda.device import H100


def _description(gpu):
    major, minor = gpu.compute_capability
    return {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": gpu.shared_bytes,
        "shared_memory_per_core": gpu.shared_bytes + 1024,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "core_count": gpu.sm_count,
        "fpus_per_core": 128,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "memory_bandwidth": int(gpu.memory_bandwidth),
        "l2_cache_size": 50 * 2**20,
        "clock_rate_ghz": 1.98,
        "device_memory_size": 80 * 10**9,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        "dnn_version": '"9.12.0"',
    }


needs_plugin = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None, reason="needs JAX's CUDA plugin"
)


@functools.cache
def _device(gpu):
    fields = " ".join(f"{name}: {value}" for name, value in _description(gpu).items())
    description = (
        f'platform_name: "CUDA" device_description_str: "{gpu.name}" '
        f"gpu_device_info {{ {fields} }} runtime_version {{ major: 13 }} "
        "dnn_version_info { major: 9 minor: 12 }"
    )
    topology = topologies.get_topology_desc(
        "gpu", "cuda", target_config=description, topology="1x1x1"
    )
    return topology.devices[0]


def compiled_for_gpu(function, *args, gpu=H100, **options):
    sharding = jax.sharding.SingleDeviceSharding(_device(gpu))
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return jax.jit(function, **options).lower(*types).compile({"xla_gpu_autotune_level": 0})
