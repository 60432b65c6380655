"""The vocabulary loss and its gradients in float64, and the cases that are compared with them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm import ScaledArray
from jaxgemm._api.recipes import RECIPES
from jaxgemm._cuda import offers, planner
from jaxgemm._cuda.families.fused import WithExponentials
from jaxgemm._layers import cross_entropy as layer
from jaxgemm._program.loss import op
from jaxgemm._program.softmax import Objective
from jaxgemm._spec.precision import resolve_precision
from tests.reference import BF16, normal, relative_error, to_float64

LOSS, GRADIENT, RECIPE = 1e-4, 1e-2, 0.1


def take_route(monkeypatch, route):
    """Takes the "fused" route and its kernels, or the "plain" one, whatever the sizes.

    "portions" is the fused route, with two portions of the softmax saved and the rest not.
    """
    if route == "portions":
        monkeypatch.setattr(op.Footprint, "ends", lambda _: (5, 11))
    time = WithExponentials.time
    monkeypatch.setattr(op, "fusing_pays", lambda *_: route != "plain")
    monkeypatch.setattr(WithExponentials, "time", lambda *args: time(*args) / 1000)
    monkeypatch.setattr(offers, "ranked", offers.ranked.__wrapped__)
    monkeypatch.setattr(op, "parts_of", planner.parts_of.__wrapped__)
    monkeypatch.setattr(planner, "parts_of", planner.parts_of.__wrapped__)
    jax.clear_caches()


def cross_entropy(x, w, labels, reduction="none", recipe=None, precision=None, **more):
    """The loss and the argmax. It also takes the options that only `accelerate` uses."""
    objective = Objective(w.shape[1], **{k: more.pop(k) for k in Objective._fields if k in more})
    options = layer.Options(objective, reduction, RECIPES.get(recipe), resolve_precision(precision))
    return layer.cross_entropy(options, x, w, labels, **more)[::2]


def arrays(rng, tokens, d, size, dtype=BF16, spread=2.0):
    """The logits have that standard deviation."""
    w = (spread / d**0.5 * rng.standard_normal((d, size))).astype(dtype)
    return {"x": normal(rng, (*tokens, d), dtype), "w": w}, rng.integers(size, size=tokens)


def expected(given, labels, cotangent, reduction="none", softcap=None, z_loss=0, label_smoothing=0):
    """The result, the gradient of each of `given` for that cotangent, and the logits."""
    own = {name: to_float64(x) for name, x in given.items()}
    x, w, factor = own["x"], own["w"], own.get("factor", 1)
    products, size = x @ w, w.shape[1]
    logits = factor * products + own.get("bias", 0)
    logits = softcap * np.tanh(logits / softcap) if softcap else logits
    is_label, counts = np.arange(size) == labels[..., None], (labels >= 0) & (labels < size)
    top = logits.max(-1, keepdims=True)
    lse = top + np.log(np.exp(logits - top).sum(-1, keepdims=True))
    p = np.exp(logits - lse)
    # Near 1, float64 too would lose the label's probability, but not the sum of the others.
    others, of_label = np.where(is_label, 0, p).sum(-1), np.where(is_label, logits, 0).sum(-1)
    losses = np.where(others < 0.5, -np.log1p(-np.minimum(others, 0.5)), lse[..., 0] - of_label)
    losses += z_loss * lse[..., 0] ** 2
    losses += label_smoothing and label_smoothing * (of_label - logits.mean(-1))
    losses, weights = counts * losses, counts * own.get("label_weights", 1.0)
    divisor = weights.sum() or np.inf if reduction == "mean" else 1
    out = losses * weights if reduction == "none" else (losses * weights).sum() / divisor

    dz = np.where(is_label, label_smoothing - others[..., None], p) - label_smoothing / size
    dz = (dz + 2 * z_loss * lse * p) * (cotangent * weights / divisor)[..., None]
    dz = dz * (1 - (logits / softcap) ** 2) if softcap else dz
    flat = dz.reshape(-1, size)
    gradients = {
        "x": factor * dz @ w.T,
        "w": factor * x.reshape(-1, len(w)).T @ flat,
        "bias": flat.sum(0),
        "factor": (dz * products).sum(),
        "label_weights": counts * cotangent * (losses - out * (reduction == "mean")) / divisor,
    }
    return out, gradients, logits


def with_gradients(given, labels, cotangent, table=False, **options):
    """The result, the gradients and the argmax. With `table`, w comes from an array `[V, d]`."""
    frozen = {name: x for name, x in given.items() if isinstance(x, ScaledArray)}
    moving = {name: x for name, x in given.items() if name not in frozen}
    if table := table and "w" in moving:
        moving["w"] = moving["w"].T

    def transposed(tree):
        return tree | {"w": tree["w"].T} if table else tree

    @jax.jit
    def run(moving, frozen, labels, cotangent):
        def loss(moving):
            return cross_entropy(labels=labels, **transposed(moving), **frozen, **options)

        out, pullback, argmax = jax.vjp(loss, moving, has_aux=True)
        return out, transposed(pullback(cotangent)[0]), argmax

    return run(moving, frozen, labels, jnp.asarray(cotangent, jnp.float32))


def check(given, labels, bounds=(LOSS, GRADIENT), table=False, recipe=None, **options):
    is_each = options.get("reduction", "none") == "none"
    cotangent = np.random.default_rng(1).uniform(0.5, 2, labels.shape if is_each else ())
    own = {name: options.pop(name) for name in ("precision", "finds_argmax") if name in options}
    out, gradients, argmax = with_gradients(
        given, labels, cotangent, table, recipe=recipe, **own, **options
    )
    wanted, wanted_gradients, logits = expected(given, labels, cotangent, **options)
    assert out.dtype == jnp.float32 and out.shape == wanted.shape
    assert relative_error(out, wanted) <= bounds[0]
    for name, gradient in gradients.items():
        assert gradient.dtype == given[name].dtype, name
        assert relative_error(gradient, wanted_gradients[name]) <= bounds[1], name
    if argmax is not None and recipe is None:
        chosen = np.take_along_axis(logits, np.asarray(argmax)[..., None], -1)[..., 0]
        np.testing.assert_allclose(chosen, logits.max(-1), rtol=bounds[0], atol=bounds[0])
    return out, gradients
