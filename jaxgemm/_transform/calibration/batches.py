"""Checks the user's batches, and traces the function once for each shape among them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._layers.recording import is_composed
from jaxgemm._transform import modules, nnx_graphs
from jaxgemm._transform.arguments import Skeleton, is_quantized, parameters_among
from jaxgemm._transform.functions import Call, traced
from jaxgemm._transform.graph import Operand, Path
from jaxgemm._transform.rewriting import Trace
from jaxgemm._transform.snapshot import snapshot

Batch = tuple[object, ...]
_EXAMPLE = "as in `[(tokens,) for tokens in windows]`"


class Model(NamedTuple):
    function: Callable[..., object]
    weights: dict[int, object]  # The arguments that hold parameters, by their position.
    rename: Callable[[Path], Path | None] | None = None

    def call(self, batch: Batch) -> Call:
        args = list(batch)
        for position in sorted(self.weights):
            args.insert(position, self.weights[position])
        return nnx_graphs.split((tuple(args), {}), tracks=False)


def checked_batches(calibration: Iterable[Sequence[object]]) -> list[Batch]:
    """They are kept, since a large model needs several passes over them."""
    if not isinstance(calibration, Iterable) or hasattr(calibration, "shape"):
        raise TypeError(
            f"`calibration` must be an iterable of tuples, {_EXAMPLE}, not "
            f"{type(calibration).__name__}."
        )
    batches: list[Batch] = []
    for batch in calibration:
        if not isinstance(batch, tuple | list):
            raise TypeError(
                "Each batch of `calibration` must be a tuple of the arguments other than the "
                f"weights, {_EXAMPLE}, but batch {len(batches)} is {type(batch).__name__}."
            )
        batches.append(tuple(batch if isinstance(calibration, Sequence) else _copied(batch)))
    return batches


def _copied(batch: Sequence[object]) -> Sequence[object]:
    """A data loader may fill the same buffers again for its next batch."""
    return jax.tree.map(
        lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch, is_leaf=nnx_graphs.is_node
    )


class TracedBatches(NamedTuple):
    traces: list[Trace]
    runs: list[tuple[int, list[Operand]]]  # For each batch, its trace's index and its operands.
    dense: dict[Path, jax.Array]  # The dense parameters, each copied to the device only once.

    @classmethod
    def of(cls, model: Model, batches: Sequence[Batch]) -> "TracedBatches":
        result, known = cls([], [], {}), dict[Hashable, tuple[int, dict[int, Operand]]]()
        for number, batch in enumerate(batches):
            call = model.call(batch)
            leaves = jax.tree.leaves(call, is_quantized)
            if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in leaves):
                raise TypeError(
                    "Calibration runs the function, so the weights and the batches must be arrays "
                    "with values: not ShapeDtypeStructs, and not inside `jit` or `eval_shape`."
                )
            skeleton, arrays = Skeleton.of(nnx_graphs.split(batch, tracks=False))
            key = snapshot((skeleton.structure, skeleton.others)), *map(jax.typeof, arrays)
            if key not in known:
                parameters = parameters_among(call, list(model.weights), model.rename)
                try:
                    with modules.mode("plain"), is_composed(True):
                        trace, stand_ins = traced(model.function, call, parameters, tracks=False)
                except Exception as error:
                    error.add_note(
                        f"This came from batch {number} of `calibration`, whose {len(batch)} items "
                        "are the function's arguments other than the weights."
                    )
                    raise
                for i, parameter in parameters.items():
                    if not parameter.is_quantized:
                        placed = jnp.asarray(result.dense.get(parameter.path, stand_ins[i]))
                        stand_ins[i] = result.dense[parameter.path] = placed
                known[key] = len(result.traces), {i: stand_ins[i] for i in parameters}
                result.traces.append(trace)
            index, weights = known[key]
            _, operands = Skeleton.of([weights.get(i, x) for i, x in enumerate(leaves)])
            result.runs.append((index, operands))
        return result
