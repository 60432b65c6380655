"""The contenders on `accelerate`: a stack of blocks in plain `jnp`, with seven weights in each."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxgemm
from benchmarks import checks, decoding, llama, training
from benchmarks.cases import Case
from benchmarks.contenders import BF16, F32, OURS, Contender, carrying, normal

TRAINED_LAYERS = 2
_SCANNED, _UNROLLED = "JAX scanned", "JAX unrolled"
PEERS = _SCANNED, _UNROLLED


def _model(attend: Any, layers: Any, x: jax.Array, positions: jax.Array, caches: Any) -> Any:
    """Scans over one stack of weights, or unrolls a list of them."""

    def layer(x: jax.Array, own: Any) -> Any:
        return llama.plain_block(own[0], x, positions, functools.partial(attend, own[1]))

    if not isinstance(layers, list):
        return lax.scan(layer, x, (layers, caches))
    updated = []
    for own in zip(layers, caches or [None] * len(layers), strict=True):
        x, cache = layer(x, own)
        updated.append(cache)
    return x, updated


def _layers(case: Case, count: int, dtype: Any) -> list[llama.Weights]:
    width, hidden = case.sizes[3], case.sizes[2]
    return [llama.separated(llama.random_weights(width, hidden, dtype, i)) for i in range(count)]


def _stacked(layers: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)


def _decoding(case: Case) -> dict[str, Contender]:
    x, position, caches = decoding.inputs(case)

    def model(layers: Any, caches: Any, x: jax.Array, position: jax.Array) -> Any:
        def attend(cache: Any, *qkv: jax.Array) -> Any:
            return decoding.attend(cache, position, *qkv)

        return _model(attend, layers, x, position[None], caches)[::-1]

    def stacked_caches() -> Any:
        return _stacked(caches())

    stack = _stacked(_layers(case, decoding.LAYERS, BF16))
    small = jaxgemm.quantize_weights(model, stack, stacked_caches(), x, position, format=case.kind)
    dense = {k: jaxgemm.dequantize(small[k], BF16) if w.ndim > 2 else w for k, w in stack.items()}
    unrolled = [{k: w[i] for k, w in dense.items()} for i in range(decoding.LAYERS)]
    expected = functools.cache(lambda: jax.jit(model)(unrolled, caches(), x, position)[1])

    def contender(model: Any, layers: Any, start: Any) -> Contender:
        step = jax.jit(lambda caches, layers, *data: model(layers, caches, *data), donate_argnums=0)
        run = carrying(step, start, layers, x, position)
        return Contender(run, lambda out: checks.distance(out[1], expected()) / decoding.BOUND)

    return {
        OURS: contender(jaxgemm.accelerate(model), small, stacked_caches),
        _SCANNED: contender(model, dense, stacked_caches),
        _UNROLLED: contender(model, unrolled, caches),
    }


def _training(case: Case) -> dict[str, Contender]:
    x, target = (normal((*case.sizes[:2], case.sizes[3]), seed=seed) for seed in (20, 40))

    def model(layers: Any, x: jax.Array) -> jax.Array:
        positions = jnp.arange(x.shape[1])
        return _model(lambda _, *qkv: training.attend(*qkv), layers, x, positions, None)[0]

    def run_of(model: Any, arranged: Any) -> Any:
        def start() -> Any:
            return training.initial_state(arranged(_layers(case, TRAINED_LAYERS, F32)))

        step = jax.jit(functools.partial(training.step, model), donate_argnums=0)
        return carrying(step, start, x, target)

    expected = functools.cache(lambda: run_of(model, list)()[1])
    fast = jaxgemm.accelerate(model, case.kind.partition("+")[2] or None)
    runs = {OURS: (fast, _stacked), _SCANNED: (model, _stacked), _UNROLLED: (model, list)}
    return {
        name: Contender(
            run_of(*x), lambda out: checks.distance(out[1], expected()) / training.BLOCK_BOUND
        )
        for name, x in runs.items()
    }


def model(case: Case) -> dict[str, Contender]:
    return (_training if case.trains else _decoding)(case)
