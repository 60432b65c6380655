"""The contenders on the portable kernels, which a Hopper GPU runs as if it were an Ampere one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax

import jaxgemm
from benchmarks import checks, grouped, scaled
from benchmarks.cases import Case
from benchmarks.contenders import OURS, Contender, jitted, normal
from jaxgemm._cuda import device


def as_ampere(gpu: device.Gpu) -> device.Gpu:
    return dataclasses.replace(gpu, compute_capability=(8, 0))


def _forced(contender: Contender) -> Contender:
    def run() -> Any:
        gpu = device.local_gpu()
        with mock.patch.object(device, "local_gpu", lambda: gpu and as_ampere(gpu)):
            return contender.run()

    return contender._replace(run=run)


def weights(case: Case) -> dict[str, Contender]:
    contenders = scaled.quantized_weights(case)
    return contenders | {OURS: _forced(contenders[OURS])}


def groups(case: Case) -> dict[str, Contender]:
    """Beside one dense product of as many FLOPs. In training, each has its gradients too."""
    x, w, sizes = grouped.operands(case)
    dy = normal((x.shape[0], w.shape[2]), seed=2)

    def contender(product: Callable[..., Any], w: Any, error: checks.Error) -> Contender:
        def step(x: Any, w: Any, dy: Any) -> Any:
            out, pullback = jax.vjp(product, x, w)
            return out, pullback(dy) if case.trains else None

        return _forced(Contender(jitted(step, x, w, dy), lambda results: error(results[0])))

    ragged = functools.partial(jaxgemm.ragged_dot, group_sizes=sizes)
    return {
        OURS: contender(ragged, w, grouped.error_of(x, w, sizes)),
        "dense": contender(jaxgemm.matmul, w[0], checks.error_of_product(x, w[0].T)),
    }
