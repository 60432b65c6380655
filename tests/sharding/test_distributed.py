"""A mesh that spans two `jax.distributed` processes on loopback, with two CPU devices each."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # gRPC would send even loopback traffic to a proxy.
    options = {"no_grpc_proxy": "127.0.0.1", "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.sharding.two_processes", str(port), str(rank)],
            cwd=Path(__file__).parents[2],
            env=os.environ | options,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        for process in processes:
            output, _ = process.communicate(timeout=240)
            assert process.returncode == 0, output
            assert "Auto agrees" in output and "Explicit agrees" in output
    finally:
        for process in processes:
            process.kill()
