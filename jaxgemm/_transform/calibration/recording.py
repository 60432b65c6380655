"""Runs a function's graph, and adds up the second moments of the rows that its taps read."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxgemm._api.quantize import dequantize
from jaxgemm._arrays.meshes import explicit_spec
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.formats import BF16, F16, F32, ceil_div
from jaxgemm._transform import control, loops
from jaxgemm._transform.calibration.locations import Counter, Index
from jaxgemm._transform.calibration.taps import Tap
from jaxgemm._transform.evaluation import Evaluation
from jaxgemm._transform.graph import Evaluator, Graph, Op, Operand

_LEAST_CHUNK = 256  # Rows. With fewer, reading and writing the moments would take all the time.


class Moments(NamedTuple):
    """For each of several matrices, `x.T @ x` over its input rows, and how many were not zero."""

    sums: jax.Array
    rows: jax.Array

    @classmethod
    def zeros(cls, matrices: int, width: int) -> "Moments":
        return cls(jnp.zeros((matrices, width, width), F32), jnp.zeros(matrices, F32))


class Slots(NamedTuple):
    """All the matrices with one number of inputs form a list. A tap's own start at `first`."""

    width: int
    first: int


Pools = dict[int, Moments]  # By their width. Each holds a run of its list.


class Recorder:
    """One compiled program serves every pass, since the pass's number is an operand."""

    def __init__(self, graph: Graph, taps: Sequence[tuple[Tap, Slots]]) -> None:
        self._graph, self._taps = graph, dict[Op, list[tuple[Tap, Slots]]]()
        for tap, slots in taps:
            self._taps.setdefault(tap.product.op, []).append((tap, slots))
            tap.product.op.rewrite = _unchanged  # What encloses a rewrite is built again.
        self.record = jax.jit(self._record, donate_argnums=0)

    def _record(self, pools: Pools, number: jax.Array, operands: list[Operand]) -> Pools:
        """Adds one batch to the pools, which hold their lists' run of that number."""
        # The function may write to a Ref among its arguments, which must stay as it was.
        operands = [jax.new_ref(x[...]) if isinstance(x, jax.Ref) else x for x in operands]
        references = jax.tree.map(jax.new_ref, pools)
        recording = _Recording(_no_rule, None, self._taps, references, number, {})
        recording.run(self._graph, operands)
        return jax.tree.map(jax.freeze, references)


def _no_rule(*_: object) -> NoReturn:
    raise AssertionError("Calibration takes no derivative.")


def _unchanged(evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
    return op.bind(*(evaluator.dense(x, "it is quantized already") for x in operands))


@dataclasses.dataclass
class _Recording(Evaluation):
    taps: Mapping[Op, list[tuple[Tap, Slots]]]
    pools: Pools  # Their leaves are Refs, which any loop or branch can add to.
    number: jax.Array
    counters: dict[Counter, jax.Array]

    def _results(self, op: Op, operands: list[Operand]) -> list[Operand]:
        if op.name == "dynamic_slice":
            self.counters.update(zip(op.inputs[1:], operands[1:], strict=True))
        for tap, slots in self.taps.get(op, ()):
            self._tap(tap, slots, operands)
        if op.kind in ("checkpoint", "custom_jvp", "custom_vjp"):  # Nothing is differentiated.
            return control.call(self, op, operands)
        if op.kind == "scan" and op.has_rewrites:
            return self._scan(op, operands)
        if op.kind == "shard_map" and op.has_rewrites:
            return self._shard_map(op, operands)
        return super()._results(op, operands)

    def _scan(self, op: Op, operands: list[Operand]) -> list[Operand]:
        def run_body(_: loops.State, step: jax.Array, inputs: list[Operand]) -> loops.Iteration:
            self.counters[op] = step
            return {}, self.run(op.bodies[0], inputs)

        steps = np.arange(op.params["length"], dtype=np.int32)
        return loops.scan_with(self, op, operands, run_body, {}, steps, False)[1]

    def _shard_map(self, op: Op, operands: list[Operand]) -> list[Operand]:
        """Each device adds to pools of its own, which are summed at the end."""
        names, types = op.params["newly_manual_axes"], [x.sums.shape for x in self.pools.values()]

        def on_each_device(*shards: jax.Array) -> tuple[tuple[Operand, ...], Pools]:
            zeros = {width: Moments.zeros(count, width) for count, width, _ in types}
            zeros = lax.pcast(zeros, jax.sharding.get_abstract_mesh().manual_axes, to="varying")
            own = dataclasses.replace(self, pools=jax.tree.map(jax.new_ref, zeros))
            results = (own.dense(x, "it is a result") for x in own.run(op.bodies[0], shards))
            return tuple(results), lax.psum(jax.tree.map(jax.freeze, own.pools), tuple(names))

        options = {name: op.params[name] for name in ("mesh", "in_specs", "check_vma")}
        specs = op.params["out_specs"], PartitionSpec()
        mapped = jax.shard_map(on_each_device, out_specs=specs, axis_names=names, **options)
        results, added = mapped(*(self.dense(x, "it is split") for x in operands))
        jax.tree.map(lambda pool, more: jax.ref.addupdate(pool, ..., more), self.pools, added)
        return list(results)

    def _tap(self, tap: Tap, slots: Slots, operands: list[Operand]) -> None:
        product, pool = tap.product, self.pools[slots.width]
        held = dict(zip(product.op.inputs, operands, strict=True))
        x = product.data(self, held)
        x = _whole(dequantize(x) if isinstance(x, ScaledArray) else x)
        x = jnp.broadcast_to(x if x.dtype in (BF16, F16) else x.astype(F32), tap.shape)
        matrices, columns = self._evaluated(tap.matrices), self._evaluated(tap.columns)
        rows = x.transpose(tap.order).reshape(-1, len(columns))
        if tap.columns.shifts or not np.array_equal(columns, np.arange(slots.width)):
            rows = jnp.zeros((len(rows), slots.width), rows.dtype).at[:, columns].set(rows)
        chunk = ceil_div(len(rows), len(matrices))
        if product.group_sizes:
            sizes = _whole(jnp.asarray(held[product.group_sizes])).ravel().astype(jnp.int32)
            chunk = min(max(chunk, _LEAST_CHUNK), len(rows))
        else:
            sizes = jnp.full(len(matrices), chunk, jnp.int32)
        _add(pool, rows, sizes, slots.first + matrices - self.number * pool.rows.shape[0], chunk)

    def _evaluated(self, index: Index) -> np.ndarray | jax.Array:
        ranges = (stride * np.arange(size) for stride, size in index.ranges)
        grid = functools.reduce(np.add.outer, ranges, np.array(index.start))
        total = np.ravel(grid).astype(np.int32)
        for counter, last, stride in index.shifts:
            count = (
                lax.axis_index(counter) if isinstance(counter, tuple) else self.counters[counter]
            )
            total = total + stride * jnp.clip(jnp.asarray(count, jnp.int32), 0, last)
        return total


def _whole(x: jax.Array) -> jax.Array:
    return (
        jax.reshard(x, jax.typeof(x).sharding.update(spec=PartitionSpec()))
        if any(explicit_spec(x))
        else x
    )


def _add(pool: Moments, rows: jax.Array, sizes: jax.Array, places: jax.Array, chunk: int) -> None:
    """Adds each run of `sizes` rows to its place in the pool, a chunk of rows at a time.

    A run whose place is outside the pool belongs to another pass, and costs nothing.
    """
    ends = jnp.minimum(jnp.cumsum(jnp.clip(sizes, 0, len(rows))), len(rows))
    starts = ends - jnp.diff(ends, prepend=0)
    is_held = (places >= 0) & (places < pool.rows.shape[0])
    chunks = jnp.where(is_held, (ends - starts + chunk - 1) // chunk, 0)
    chunks_before = jnp.cumsum(chunks) - chunks

    def add_chunk(step: jax.Array, _: None) -> None:
        group = jnp.sum(chunks_before + chunks <= step)
        first = starts[group] + (step - chunks_before[group]) * chunk
        start = jnp.minimum(first, len(rows) - chunk)
        numbers = start + jnp.arange(chunk, dtype=start.dtype)
        is_own = (numbers >= first) & (numbers < ends[group])
        x = jnp.where(is_own[:, None], lax.dynamic_slice_in_dim(rows, start, chunk), 0)
        moments = jnp.matmul(x.T, x, preferred_element_type=F32), x.any(1).sum(dtype=F32)
        for total, more in zip(pool, moments, strict=True):
            total[places[group]] += more  # type: ignore[index]

    lax.fori_loop(0, chunks.sum(), add_chunk, None)
