"""Muon from `jaxgemm.orthogonalize` and optax. It trains an MLP as `optax.contrib.muon` does."""

import collections

import jax
import jax.numpy as jnp
import optax

import jaxgemm

WIDTH, HIDDEN, LAYERS = 64, 256, 3


def orthogonalize_all(updates: optax.Updates, _: optax.Params | None) -> optax.Updates:
    """Matrices of one shape go through `orthogonalize` together, as a batch."""
    leaves, tree = jax.tree.flatten(updates)
    by_shape = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        by_shape[leaf.shape].append(index)
    for (inputs, outputs), indices in by_shape.items():
        batch = jaxgemm.orthogonalize(jnp.stack([leaves[index] for index in indices]))
        for index, update in zip(indices, batch, strict=True):
            leaves[index] = update * max(outputs / inputs, 1) ** 0.5
    return jax.tree.unflatten(tree, leaves)


def muon(rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """Muon for the matrices, and Adam for the other parameters."""
    for_matrices = optax.chain(
        optax.trace(0.95, nesterov=True),
        optax.stateless(orthogonalize_all),
        optax.scale_by_learning_rate(rate),
    )
    return optax.partition(
        {True: for_matrices, False: optax.nadam(rate)},
        lambda params: jax.tree.map(lambda x: x.ndim == 2, params),
    )


def initial_params(seed: int) -> optax.Params:
    keys = jax.random.split(jax.random.key(seed), (LAYERS, 2))
    return [
        {
            "up": jax.random.normal(up, (WIDTH, HIDDEN)) / WIDTH**0.5,
            "bias": jnp.zeros(HIDDEN),
            "down": jax.random.normal(down, (HIDDEN, WIDTH)) / HIDDEN**0.5,
        }
        for up, down in keys
    ]


def model(params: optax.Params, x: jax.Array) -> jax.Array:
    for layer in params:
        x += jax.nn.gelu(x @ layer["up"] + layer["bias"]) @ layer["down"]
    return x


def loss(params: optax.Params, teacher: optax.Params, tokens: int, seed: int) -> jax.Array:
    """The task is to imitate another such network."""
    x = jax.random.normal(jax.random.key(seed), (tokens, WIDTH))
    return jnp.square(model(params, x) - model(teacher, x)).mean()


def train(optimizer: optax.GradientTransformation, steps: int, tokens: int) -> float:
    """Returns the held-out loss."""

    @jax.jit
    def run(params: optax.Params, teacher: optax.Params) -> jax.Array:
        def step(index: int, state: tuple) -> tuple:
            params, moments = state
            gradients = jax.grad(loss)(params, teacher, tokens, index + 3)
            updates, moments = optimizer.update(gradients, moments, params)
            return optax.apply_updates(params, updates), moments

        params, _ = jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))
        return loss(params, teacher, 16 * tokens, seed=2)

    return float(run(initial_params(0), initial_params(1)))


def main(steps: int = 200, tokens: int = 256) -> dict[str, float]:
    rate = optax.cosine_decay_schedule(0.03, steps)
    optimizers = {
        "untrained": optax.set_to_zero(),
        "optax.contrib.muon": optax.contrib.muon(rate),
        "jaxgemm.orthogonalize": muon(rate),
    }
    losses = {name: train(optimizer, steps, tokens) for name, optimizer in optimizers.items()}
    for name, value in losses.items():
        print(f"{name:<22} held-out loss {value:.4f}")
    return losses


if __name__ == "__main__":
    main()
