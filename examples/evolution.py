"""A quantum state's evolution in plain JAX, which one line makes faster at the same accuracy.

It prints the time and the error, against complex128, of each way to run it.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm

QUBITS = 12 if jax.default_backend() == "gpu" else 6
STEPS = 10


def evolve(unitary: jax.Array, density: jax.Array) -> jax.Array:
    def step(_: int, density: jax.Array) -> jax.Array:
        return unitary @ density @ unitary.conj().T

    return jax.lax.fori_loop(0, STEPS, step, density)


def random_system(size: int) -> tuple[jax.Array, jax.Array]:
    """A kicked rotor's unitary, and a mixture of 16 random states."""
    rng = np.random.default_rng(0)
    kick, rotation = np.exp(2j * np.pi * rng.random((2, size)))
    unitary = jnp.fft.ifft(rotation[:, None] * jnp.fft.fft(jnp.diag(kick), axis=0), axis=0)
    states = jnp.array(rng.standard_normal((size, 32)).view(complex)) / np.sqrt(32 * size)
    return unitary, states @ states.conj().T


def main(qubits: int = QUBITS) -> dict[str, tuple[float, float]]:
    system = random_system(2**qubits)
    with jax.enable_x64():
        exact = np.asarray(evolve(*(x.astype(jnp.complex128) for x in system)))

    ways = {
        "JAX, default": ("default", jax.jit(evolve)),
        "JAX, highest": ("highest", jax.jit(evolve)),
        "jaxgemm, highest": ("highest", jaxgemm.accelerate(evolve)),  # This is the one line.
    }
    figures = {}
    print(f"{STEPS} steps of {qubits} qubits, on {jax.devices()[0].device_kind}")
    for name, (precision, function) in ways.items():
        with jax.default_matmul_precision(precision):
            result = np.asarray(function(*system))  # This compiles it.
            start = time.perf_counter()
            function(*system).block_until_ready()
            seconds = time.perf_counter() - start
        error = float(np.linalg.norm(result - exact) / np.linalg.norm(exact))
        print(f"{name:<18}{seconds * 1e3:8.1f} ms, with an error of {error:.1e}")
        figures[name] = seconds, error
    return figures


if __name__ == "__main__":
    main()
