"""What an MLP's training step sends and computes on eight virtual devices, beside `jnp` in bf16."""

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


@functools.cache
def cost(layout: Layout, mode: AxisType, way: str, recipe: str | None) -> tuple[int, float]:
    """The bytes of the collectives' results, and the FLOPs, on one device."""
    (d_split, n_split), x_spec = layout.weights, P(*layout.tokens)
    shardings = (P(*layout.tokens, n_split), x_spec) if mode == AxisType.Explicit else (None, None)

    def step(weights: Any, x: jax.Array, dy: jax.Array) -> Any:
        out, pullback = jax.vjp(layer_of(way, recipe, shardings), weights, x)
        return out, *pullback(dy)

    with (
        jax.set_mesh(jax.make_mesh((4, 2), BOTH, (mode, mode))),
        tempfile.TemporaryDirectory() as dump,
    ):
        typed = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
        specs = P(d_split, n_split), P(n_split, d_split)
        up = typed((layout.d, layout.n), sharding=specs[0])
        down, x = (
            typed(up.shape[::-1], sharding=specs[1]),
            typed((8, 2048, layout.d), sharding=x_spec),
        )
        lowered = jax.jit(step, out_shardings=(x_spec, specs, x_spec)).lower((up, down), x, x)
        # Later, the CPU's compiler widens 8- and 16-bit collectives.
        compiled = lowered.compile(
            {"xla_dump_to": dump, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        )
        (text,) = (path.read_text() for path in Path(dump).glob("*after_spmd-partitioning*"))
    arrays = re.findall(r"[a-z]+(\d+)\w*\[([\d,]*)\]", " ".join(_COLLECTIVE.findall(text)))
    bits = (int(bits) * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)
    return sum(bits) // 8, compiled.cost_analysis()["flops"]


def ratios(layout: Layout, mode: AxisType, way: str, recipe: str | None) -> list[float]:
    ours, theirs = cost(layout, mode, way, recipe), cost(layout, mode, "jnp", None)
    return [x / y for x, y in zip(ours, theirs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.communication", description=__doc__)
    parser.add_argument("--write", type=Path, metavar="PAGE", help="replace this page's table")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_disable_most_optimizations", True)

    columns = "bf16 bytes", "bf16 FLOPs", "`fp8_block` bytes", "`fp8_block` FLOPs"
    lines = [row("layout", "d, n", *columns), row(*["---"] * 2, *["---:"] * 4)]
    print(*lines, sep="\n")
    for layout in LAYOUTS:
        worst = []
        for recipe in (None, "fp8_block"):
            modes, ways = (AxisType.Auto, AxisType.Explicit), ("products", "mlp", "accelerate")
            found = [ratios(layout, mode, way, recipe) for mode in modes for way in ways]
            worst += map(max, zip(*found, strict=True))
        lines.append(row(layout.name, f"{layout.d}, {layout.n}", *(f"{x:.2f}x" for x in worst)))
        print(lines[-1], flush=True)
    if options.write:
        page = options.write.read_text()
        options.write.write_text(replace_table(page, "communication", "\n".join([*lines, ""])))


if __name__ == "__main__":
    main()
