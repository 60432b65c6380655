"""What a training step sends and computes on eight virtual devices, beside `jnp` in bf16."""

import argparse
import functools
import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxgemm
from benchmarks.page import replace_table, row

_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\("
)
BOTH = ("x", "y")
EXPERTS, CHOICES = 8, 2
Auto, Explicit = AxisType.Auto, AxisType.Explicit


class Layout(NamedTuple):
    """`x[8, 2048, d]` goes through `[d, n]` and `[n, d]`, on a mesh of 4 x 2."""

    name: str
    d: int
    n: int
    tokens: tuple[Any, Any]  # The splits of the batch and the sequence.
    weights: tuple[Any, Any]  # Those of d and n.


LAYOUTS = [
    Layout("FSDP", 4096, 14336, (BOTH, None), (BOTH, None)),
    Layout("FSDP, cutting blocks", 2560, 9728, (BOTH, None), (BOTH, None)),
    Layout("tensor parallel", 4096, 14336, (None, None), (None, BOTH)),
    Layout("tensor parallel, cutting blocks", 4096, 11008, (None, None), (None, BOTH)),
    Layout("FSDP and tensor parallel", 4096, 14336, ("x", None), ("x", "y")),
    Layout("FSDP and a split sequence", 4096, 14336, BOTH, (BOTH, None)),
]


def _layer(dot: Callable[..., Any], shardings: Any, weights: Any, x: jax.Array) -> jax.Array:
    numbers = (((2,), (0,)), ((), ()))
    hidden = jax.nn.gelu(dot(x, weights[0], numbers, out_sharding=shardings[0]))
    return x + dot(hidden, weights[1], numbers, out_sharding=shardings[1])


def layer_of(way: str, recipe: str | None, shardings: Any) -> Callable[..., jax.Array]:
    plain = functools.partial(_layer, jax.lax.dot_general, shardings)
    if way == "mlp":
        options = {"activation": "gelu", "recipe": recipe, "out_sharding": shardings[1]}
        return lambda weights, x: jaxgemm.mlp(x, None, *weights, residual=x, **options)
    if way == "products":
        dot = jaxgemm.quantized_dot_general(recipe) if recipe else jaxgemm.dot_general
        return functools.partial(_layer, dot, shardings)
    return jaxgemm.accelerate(plain, recipe) if way == "accelerate" else plain


def _sorted_experts(weights: Any, x: jax.Array, scores: jax.Array, experts: jax.Array) -> jax.Array:
    order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=EXPERTS)
    rows = x.reshape(-1, x.shape[-1])[order // CHOICES]
    hidden = jax.nn.gelu(jax.lax.ragged_dot(rows, weights[0], sizes))
    results = jax.lax.ragged_dot(hidden, weights[1], sizes)[jnp.argsort(order)]
    return (results.reshape(*experts.shape, -1) * scores[..., None]).sum(2)


def _masked_experts(
    shardings: Any, weights: Any, x: jax.Array, scores: jax.Array, experts: jax.Array
) -> jax.Array:
    """Explicit axes refuse to sort split tokens, so there each token meets every expert."""
    mask = (jax.nn.one_hot(experts, EXPERTS, dtype=x.dtype) * scores[..., None]).sum(2)
    hidden = jax.nn.gelu(jnp.einsum("bsd,edn->bsen", x, weights[0], out_sharding=shardings[0]))
    masked = hidden * mask[..., None]
    return jnp.einsum("bsen,end->bsd", masked, weights[1], out_sharding=shardings[1])


def _cost(
    layer: Callable[..., jax.Array], layout: Layout, mode: AxisType, routed: bool
) -> tuple[int, float]:
    """The bytes of the collectives' results, and the FLOPs, on one device."""

    def step(inputs: Any, routing: Any, dy: jax.Array) -> Any:
        out, pullback = jax.vjp(lambda *inputs: layer(*inputs, *routing), *inputs)
        return out, pullback(dy)

    def typed(shape: tuple[int, ...], *spec: Any, dtype: Any = jnp.bfloat16) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=P(*spec))

    with (
        jax.set_mesh(jax.make_mesh((4, 2), BOTH, (mode, mode))),
        tempfile.TemporaryDirectory() as dump,
    ):
        stack, whole = (EXPERTS,) * routed, (None,) * routed
        up = typed((*stack, layout.d, layout.n), *whole, *layout.weights)
        down = typed((*stack, layout.n, layout.d), *whole, *layout.weights[::-1])
        x = typed((8, 2048, layout.d), *layout.tokens)
        scores = typed((8, 2048, CHOICES), *layout.tokens)
        experts = typed(scores.shape, *layout.tokens, dtype=jnp.int32)
        inputs, routing = ((up, down), x, *[scores] * routed), [experts] * routed
        shardings = jax.tree.map(lambda each: each.sharding, (x, inputs))
        lowered = jax.jit(step, out_shardings=shardings).lower(inputs, routing, x)
        # Later, the CPU's compiler widens 8- and 16-bit collectives.
        compiled = lowered.compile(
            {"xla_dump_to": dump, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        )
        (text,) = (path.read_text() for path in Path(dump).glob("*after_spmd-partitioning*"))
    arrays = re.findall(r"[a-z]+(\d+)\w*\[([\d,]*)\]", " ".join(_COLLECTIVE.findall(text)))
    bits = (int(bits) * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)
    return sum(bits) // 8, compiled.cost_analysis()["flops"]


@functools.cache
def _mlp_cost(layout: Layout, mode: AxisType, way: str, recipe: str | None) -> tuple[int, float]:
    hidden, out = P(*layout.tokens, layout.weights[1]), P(*layout.tokens)
    shardings = (hidden, out) if mode == Explicit else (None, None)
    return _cost(layer_of(way, recipe, shardings), layout, mode, routed=False)


def ratios(layout: Layout, mode: AxisType, way: str, recipe: str | None) -> list[float]:
    ours, theirs = _mlp_cost(layout, mode, way, recipe), _mlp_cost(layout, mode, "jnp", None)
    return [x / y for x, y in zip(ours, theirs, strict=True)]


def moe_ratio(layout: Layout, mode: AxisType, recipe: str | None) -> float:
    """Of the bytes alone: a CPU's grouped products do not count the FLOPs that a GPU's would."""

    def moe(weights: Any, x: jax.Array, scores: jax.Array, experts: jax.Array) -> jax.Array:
        return jaxgemm.moe(x, experts, scores, None, *weights, activation="gelu", recipe=recipe)

    shardings = P(*layout.tokens, None, layout.weights[1]), P(*layout.tokens)
    plain = functools.partial(_masked_experts, shardings) if mode == Explicit else _sorted_experts
    return _cost(moe, layout, mode, routed=True)[0] / _cost(plain, layout, mode, routed=True)[0]


def _mlp_figures(layout: Layout, recipe: str | None) -> list[float]:
    ways = "products", "mlp", "accelerate"
    found = [ratios(layout, mode, way, recipe) for mode in (Auto, Explicit) for way in ways]
    return list(map(max, zip(*found, strict=True)))


def _moe_figures(layout: Layout, recipe: str | None) -> list[float]:
    return [moe_ratio(layout, mode, recipe) for mode in (Explicit, Auto)]


def _table(figures: Callable[..., list[float]], *columns: str) -> str:
    titles = [f"{kind} {column}" for kind in ("bf16", "`fp8_block`") for column in columns]
    lines = [row("layout", "d, n", *titles), row(*["---"] * 2, *["---:"] * len(titles))]
    print(*lines, sep="\n")
    for layout in LAYOUTS:
        cells = (f"{x:.2f}x" for recipe in (None, "fp8_block") for x in figures(layout, recipe))
        lines.append(row(layout.name, f"{layout.d}, {layout.n}", *cells))
        print(lines[-1], flush=True)
    return "\n".join([*lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.communication", description=__doc__)
    parser.add_argument("--write", type=Path, metavar="PAGE", help="replace this page's tables")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_disable_most_optimizations", True)

    tables = {
        "communication": _table(_mlp_figures, "bytes", "FLOPs"),
        "experts": _table(_moe_figures, "on Explicit", "on Auto"),
    }
    if options.write:
        for name, table in tables.items():
            options.write.write_text(replace_table(options.write.read_text(), name, table))


if __name__ == "__main__":
    main()
