"""A top-k mixture-of-experts layer that trains in bf16, and then serves from MXFP4 weights."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxgemm


class MixtureOfExperts(nnx.Module):
    def __init__(self, width: int, hidden: int, experts: int, top_k: int, rngs: nnx.Rngs) -> None:
        self.top_k = top_k
        self.router = nnx.Linear(width, experts, use_bias=False, rngs=rngs)
        self.up = nnx.Param(rngs.normal((experts, width, hidden)) / width**0.5)
        self.down = nnx.Param(rngs.normal((experts, hidden, width)) / hidden**0.5)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Sends each row of `x[tokens, width]` to its `top_k` experts, and mixes their answers."""
        logits, chosen = jax.lax.top_k(self.router(x), self.top_k)
        # Sorted by expert, each expert's rows are one group. No token is dropped, and none padded.
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=self.router.out_features)
        rows = x.astype(jnp.bfloat16)[order // self.top_k]
        rows = jax.nn.gelu(jaxgemm.ragged_dot(rows, operand(self.up), sizes))
        rows = jaxgemm.ragged_dot(rows, operand(self.down), sizes)
        answers = rows[jnp.argsort(order)].reshape(*chosen.shape, -1)
        return (jax.nn.softmax(logits)[..., None] * answers).sum(1)

    def quantize_experts(self, format: str) -> None:
        self.up, self.down = (
            nnx.data(jaxgemm.quantize(w[...], format, axis=-2)) for w in (self.up, self.down)
        )


def operand(weight: nnx.Param | jaxgemm.ScaledArray) -> jax.Array | jaxgemm.ScaledArray:
    return weight if isinstance(weight, jaxgemm.ScaledArray) else weight[...].astype(jnp.bfloat16)


def batch(seed: int, tokens: int, width: int) -> tuple[jax.Array, jax.Array]:
    """A task with regimes: the signs of two features decide how far the features rotate."""
    x = jax.random.normal(jax.random.key(seed), (tokens, width))
    regime = 2 * (x[:, :1] > 0) + (x[:, 1:2] > 0)
    return x, jnp.take_along_axis(x, (jnp.arange(width) + regime) % width, axis=1)


@nnx.jit
def loss(model: MixtureOfExperts, x: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.square(model(x) - target).mean()


@nnx.jit
def train_step(
    model: MixtureOfExperts, optimizer: nnx.Optimizer, x: jax.Array, target: jax.Array
) -> None:
    optimizer.update(model, nnx.grad(loss)(model, x, target))


def main(steps: int = 150, tokens: int = 256, width: int = 32) -> dict[str, float]:
    model = MixtureOfExperts(width, hidden=64, experts=8, top_k=2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    held_out = batch(steps, 4 * tokens, width)
    losses = {}

    def report(stage: str) -> None:
        losses[stage] = float(loss(model, *held_out))
        size = operand(model.up).nbytes + operand(model.down).nbytes
        print(f"{stage:<10} held-out loss {losses[stage]:.3f}, experts {size / 1024:.0f} KiB")

    report("untrained")
    for step in range(steps):
        train_step(model, optimizer, *batch(step, tokens, width))
    report("bf16")
    model.quantize_experts("mxfp4")
    report("mxfp4")
    return losses


if __name__ == "__main__":
    main()
