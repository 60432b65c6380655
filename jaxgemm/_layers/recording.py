"""Lets `accelerate` see a call of `mlp` or `moe` as one, and make it again with other weights."""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from jaxgemm._api.inlined import inlined_jit
from jaxgemm._layers.layer import Options

Layer = Callable[..., jax.Array]
is_recording = jax.make_user_context(False)  # It is part of the key of JAX's caches.
# With this, a layer is traced as its separate products, so that calibration sees each one's input.
is_composed = jax.make_user_context(False)


class LayerCall(NamedTuple):
    name: str
    layer: Layer
    options: Options
    arguments: jax.tree_util.PyTreeDef


# A transformation gives the `jit` another jaxpr, so a call that is found here is as it was made.
CALLS: weakref.WeakKeyDictionary[ClosedJaxpr, LayerCall] = weakref.WeakKeyDictionary()


def layer_jit(name: str) -> Callable[[Layer], Layer]:
    """Jits `function(options, ...)`, unless the activation is a function: it may hold tracers."""

    def decorator(function: Layer) -> Layer:
        inlined, whole = (jit(function, static_argnums=0) for jit in (inlined_jit, jax.jit))

        @functools.wraps(function)
        def layer(options: Options, *arrays: object) -> jax.Array:
            if is_composed.value:
                return function(options._replace(recipe=None), *arrays)
            if not options.activation.name or not is_recording.value:
                return (inlined if options.activation.name else function)(options, *arrays)
            call = LayerCall(name, layer, options, jax.tree.structure(arrays))
            CALLS[whole.trace(options, *arrays).jaxpr] = call
            return whole(options, *arrays)

        return layer

    return decorator
