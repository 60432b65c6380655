"""Trains a byte-level language model in bf16 and in each FP8 recipe, and compares held-out losses.

The baseline is plain JAX. The others use `jaxgemm.mlp` and `jaxgemm.linear_cross_entropy`, and with
a recipe run their other layers on jaxgemm too. All get the same weights and batches.

The default text is the source of Python's standard library (copyright the Python Software
Foundation, under the PSF License), read from this installation. Needs Flax, Optax and Matplotlib.
The defaults are for a GPU; on a CPU, try `--steps 40 --batch 8 --width 64 --layers 1`.
"""

import argparse
import functools
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxgemm

RECIPES = ("fp8_block", "mxfp8")
CONTEXT, HEAD_SIZE, VOCABULARY = 64, 32, 256
HELD_OUT_BATCHES, EVALUATIONS = 16, 10
TOLERANCE = 0.01
Linear = functools.partial(nnx.Linear, use_bias=False, dtype=jnp.bfloat16)
Curve = dict[int, float]  # The held-out loss, by step.


def rotate(x: jax.Array) -> jax.Array:
    """Rotary position embedding, for `[batch, time, heads, HEAD_SIZE]`."""
    angles = np.arange(CONTEXT)[:, None, None] * 1000 ** -np.linspace(0, 1, HEAD_SIZE // 2)
    (a, b), cos, sin = jnp.split(x.astype(jnp.float32), 2, -1), np.cos(angles), np.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def plain_mlp(x: jax.Array, *weights: jax.Array, residual: jax.Array) -> jax.Array:
    gate, up, down = (w.astype(x.dtype) for w in weights)
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down + residual


def plain_loss(x: jax.Array, head: jax.Array, targets: jax.Array) -> jax.Array:
    logits = (x @ head).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def fused_loss(x: jax.Array, head: jax.Array, targets: jax.Array) -> jax.Array:
    """It stays in bf16 whatever the recipe, as the output layer usually does in FP8 training."""
    return jaxgemm.linear_cross_entropy(x, head, targets, reduction="mean")


class Block(nnx.Module):
    def __init__(self, width: int, mlp: Any, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.mlp_norm = (nnx.RMSNorm(width, rngs=rngs) for _ in range(2))
        self.qkv, self.out = Linear(width, 3 * width, rngs=rngs), Linear(width, width, rngs=rngs)
        shapes = (width, 3 * width), (width, 3 * width), (3 * width, width)
        draw = nnx.initializers.lecun_normal()
        self.gate, self.up, self.down = (nnx.Param(draw(rngs.params(), x)) for x in shapes)
        self.mlp = mlp

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], -1, HEAD_SIZE)
        q, k, v = jnp.split(heads, 3, axis=2)
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += self.out(mixed.reshape(x.shape))
        normal = self.mlp_norm(x).astype(jnp.bfloat16)
        return self.mlp(normal, self.gate[...], self.up[...], self.down[...], residual=x)


class Transformer(nnx.Module):
    def __init__(self, width: int, layers: int, mlp: Any, rngs: nnx.Rngs) -> None:
        unit = nnx.initializers.normal(1)
        self.embed = nnx.Embed(VOCABULARY, width, embedding_init=unit, rngs=rngs)
        keys = jax.random.split(rngs.params(), layers)
        self.blocks = nnx.vmap(lambda key: Block(width, mlp, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = Linear(width, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The head's inputs. The loss applies the head itself."""
        run = nnx.scan(lambda block, x: block(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return self.norm(run(self.blocks, self.embed(tokens))).astype(jnp.bfloat16)


def is_in_a_block(path: tuple[Any, ...], layer: nnx.Module) -> bool:
    """By default a recipe spares products as narrow as these, on which FP8 saves no time."""
    return path[:1] == ("blocks",)


def standard_library() -> bytes:
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"encodings", "site-packages", "dist-packages", "test"}
    files = sorted([*root.glob("*.py"), *root.glob("*/*.py")])
    return b"".join(file.read_bytes() for file in files if file.parent.name not in left_out)


def split_into_batches(text: bytes, steps: int, batch: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out batches, `[count, batch, CONTEXT + 1]`, that share no byte."""
    rng, count = np.random.default_rng(0), len(text) // (CONTEXT + 1)
    held = min(HELD_OUT_BATCHES, count // (10 * batch)) * batch
    if not held:
        needed = 10 * batch * (CONTEXT + 1)
        raise SystemExit(f"The text has {len(text)} bytes. Give it {needed}, or lower --batch.")
    windows = np.frombuffer(text, np.uint8, count * (CONTEXT + 1)).reshape(count, -1)
    held_out, training = np.split(windows[rng.permutation(count)], [held])
    passes = steps * batch / len(training)
    print(f"{len(text) / 1e6:.1f} MB of text: {passes:.2f} passes, {held_out.size} bytes held out")
    order = np.concatenate([rng.permutation(len(training)) for _ in range(int(passes) + 1)])
    shape = (-1, batch, CONTEXT + 1)
    return training[order[: steps * batch]].reshape(shape), held_out.reshape(shape)


def training_step(graph: Any, head_loss: Any, optimizer: Any, state: Any, batch: jax.Array) -> Any:
    """The next state, and the loss of this one."""
    (weights, moments), tokens = state, batch.astype(jnp.int32)

    def loss_of(weights: Any) -> jax.Array:
        hidden = nnx.merge(graph, weights)(tokens[:, :-1])
        return head_loss(hidden, weights["head"]["kernel"][...].astype(jnp.bfloat16), tokens[:, 1:])

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    updates, moments = optimizer.update(gradients, moments, weights)
    return (optax.apply_updates(weights, updates), moments), loss


def train(name: str, step: Any, state: Any, batches: np.ndarray, held_out: np.ndarray) -> Curve:
    curve, progress = {}, tqdm(batches, f"{name:>9}", unit="step", mininterval=0.5)
    for done, batch in enumerate(progress, 1):
        state, _ = step(state, batch)
        if (len(batches) - done) % max(len(batches) // EVALUATIONS, 1) == 0:
            # Dropping a step's update saves compiling a second program.
            curve[done] = float(np.mean(jax.device_get([step(state, x)[1] for x in held_out])))
            progress.set_postfix(held_out=f"{curve[done]:.4f}", refresh=False)
    return curve


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure((8, 3), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    baseline = np.array([*curves["bf16"].values()])
    for (name, curve), style in zip(curves.items(), ("-", "-.", "--", ":"), strict=True):
        steps, values = np.array([*curve.items()]).T
        losses.plot(steps, values, style, label=name)
        gaps.plot(steps, 100 * (values / baseline - 1), style)
    gaps.axhspan(-100 * TOLERANCE, 100 * TOLERANCE, color="0.93")
    losses.set(xlabel="step", ylabel="held-out loss, nats a byte")
    gaps.set(xlabel="step", ylabel="difference from bf16, %")
    losses.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="your own file to train on")
    parser.add_argument("--plot", type=Path, default=Path("loss.svg"), help="an SVG or PNG file")
    sizes = {"steps": 600, "batch": 256, "width": 256, "layers": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args(arguments)
    if min(getattr(options, name) for name in sizes) < 1 or options.width % HEAD_SIZE:
        parser.error(f"sizes must be positive, and --width a multiple of {HEAD_SIZE}")
    if options.text and not options.text.is_file():
        parser.error(f"--text {options.text} is not a file")
    if options.plot.suffix not in (".svg", ".png") or not options.plot.parent.is_dir():
        parser.error(f"--plot {options.plot} must be an .svg or .png in a folder that exists")
    return options


def main(arguments: list[str] | None = None) -> dict[str, Curve]:
    options = parse(arguments)
    text = options.text.read_bytes() if options.text else standard_library()
    batches, held_out = split_into_batches(text, options.steps, options.batch)
    # A modest rate that falls to zero keeps the runs from drifting apart by chance.
    rate = optax.warmup_cosine_decay_schedule(0, 1e-3, options.steps // 10, options.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95))

    def create(mlp: Any = plain_mlp) -> Transformer:
        return Transformer(options.width, options.layers, mlp, nnx.Rngs(0))

    def initial_state() -> Any:
        weights = nnx.state(create())
        return weights, optimizer.init(weights)

    def fused(recipe: str | None) -> Transformer:
        return nnx.eval_shape(lambda: create(functools.partial(jaxgemm.mlp, recipe=recipe)))

    models = {"bf16": nnx.eval_shape(create), "fused": fused(None)}
    for recipe in RECIPES:
        models[recipe] = jaxgemm.flax.accelerate(fused(recipe), recipe, where=is_in_a_block)

    print(f"Compiling for {jax.devices()[0].device_kind}")
    with ThreadPoolExecutor() as pool:
        initialize = jax.jit(initial_state).lower()
        first, steps = pool.submit(lambda: initialize.compile()()), {}
        for name, model in models.items():
            of_head = plain_loss if name == "bf16" else fused_loss
            step = jax.jit(
                functools.partial(training_step, nnx.graphdef(model), of_head, optimizer)
            )
            lowered = step.lower(initialize.out_info, batches[0])
            # XLA's tuning of its own products would take longer than the training.
            steps[name] = pool.submit(lowered.compile, {"xla_gpu_autotune_level": 0})
    curves = {x: train(x, steps[x].result(), first.result(), batches, held_out) for x in models}

    plot(curves, options.plot)
    final = {name: curve[options.steps] for name, curve in curves.items()}
    gaps = {name: loss / final["bf16"] - 1 for name, loss in final.items()}
    for name, loss in final.items():
        print(f"{name:>9}: held-out loss {loss:.4f} ({gaps[name]:+.2%})")
    print(f"The curves are in {options.plot}.")
    if not all(abs(gap) <= TOLERANCE for gap in gaps.values()):
        raise SystemExit(f"A held-out loss is not within {TOLERANCE:.0%} of bf16's.")
    return curves


if __name__ == "__main__":
    main()
