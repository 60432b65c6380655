"""The layers with their gradients in float64 NumPy, for the exports that hold them."""

import math

import numpy as np

from tests.released.arrays import quantized

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "gelu_exact": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2))),
}
_STEP = 1e-7  # Central differences of this width are exact to about 1e-9.


def exact(a, b, format=None):
    return a @ b


def in_fp8(a, b, format="fp8_128x128"):
    """A product of the "fp8_block" recipe, whose second operand is quantized to `format`."""
    return quantized(a, "fp8_1x128", "up") @ quantized(b.T, format, "up").T


def with_fp8_inputs(a, b):
    """A product of that recipe with a weight that is quantized already."""
    return quantized(a, "fp8_1x128", "up") @ b


def _hidden(g, u, activation, limit):
    if g is None:
        return ACTIVATIONS[activation](u)
    if limit is not None:
        g, u = np.minimum(g, limit), np.clip(u, -limit, limit)
    if activation == "gpt_oss":
        return ACTIVATIONS["silu"](1.702 * g) / 1.702 * (u + 1)
    return ACTIVATIONS[activation](g) * u


def mlp(x, weights, biases, dy=None, scores=1, *, multiply, activation="silu", limit=None):
    """The result times `scores`. With `dy`, also the gradients of x, weights, biases and scores."""
    *first, down = weights
    g, u = [None, *(multiply(x, w) + b for w, b in zip(first, biases, strict=False))][-2:]
    hidden = _hidden(g, u, activation, limit)
    y = (multiply(hidden, down) + biases[-1]) * scores
    if dy is None:
        return y

    def derivative(dg, du):
        ends = (
            _hidden(g if g is None else g + s * dg, u + s * du, activation, limit) for s in (1, -1)
        )
        return (next(ends) - next(ends)) / (2 * _STEP)

    dh = multiply(dy, down.T)
    of_first = [dh * scores * derivative(*step) for step in ((_STEP, 0), (0, _STEP))][-len(first) :]
    dx = sum(multiply(d, w.T) for d, w in zip(of_first, first, strict=True))
    pairs = *((x, d) for d in of_first), (hidden * scores, dy)
    of_weights = [multiply(a.T, d, "fp8_1x128") for a, d in pairs]
    # `moe` sums each bias's gradient in a product too.
    summed = multiply if np.ndim(scores) else exact
    ones = np.ones((len(x), 1))
    pairs = *((ones, d) for d in of_first), (ones * scores, dy)
    of_biases = [summed(a.T, d, "fp8_1x128")[0] for a, d in pairs]
    return y, dx, of_weights, of_biases, (dh * hidden).sum(-1) + dy @ biases[-1]


def moe(x, experts, scores, weights, biases, dy=None, **options):
    """As `mlp` on each expert's tokens, in their order."""
    y = np.zeros((len(x), weights[-1].shape[-1]))
    dx, of_scores = np.zeros_like(x), np.zeros_like(scores)
    of_weights, of_biases = ([np.zeros_like(a) for a in arrays] for arrays in (weights, biases))
    for expert in range(len(weights[0])):
        tokens, _ = chosen = np.nonzero(experts == expert)
        own = [[a[expert] for a in arrays] for arrays in (weights, biases)]
        out = mlp(
            x[tokens], *own, dy if dy is None else dy[tokens], scores[chosen][:, None], **options
        )
        if dy is not None:
            out, own_dx, own_weights, own_biases, of_scores[chosen] = out
            np.add.at(dx, tokens, own_dx)
            for stack, part in zip(of_weights + of_biases, own_weights + own_biases, strict=True):
                stack[expert] = part
        np.add.at(y, tokens, out)
    return y if dy is None else (y, dx, of_weights, of_biases, of_scores)


def cross_entropy(x, w, bias, labels, softcap=None, z_loss=0, label_smoothing=0):
    """The mean loss, and the gradients of x, w and the bias."""
    logits, derivative = x @ w + bias, 1
    if softcap:
        logits = softcap * np.tanh(logits / softcap)
        derivative = 1 - (logits / softcap) ** 2
    is_label = np.arange(w.shape[1]) == labels[:, None]
    weights = is_label.any(-1, keepdims=True) / is_label.sum()
    targets = (1 - label_smoothing) * is_label + label_smoothing / w.shape[1]
    total = np.log(np.exp(logits).sum(-1, keepdims=True))
    losses = total - (targets * logits).sum(-1, keepdims=True) + z_loss * total**2
    dz = (np.exp(logits - total) * (1 + 2 * z_loss * total) - targets) * weights * derivative
    return (losses * weights).sum(), dz @ w.T, x.T @ dz, dz.sum(0)


def norm(x, gain, bias=None, xp=np):
    """RMSNorm, or with a bias LayerNorm. With `xp=jnp` it is the spelling that is exported."""
    x = x if bias is None else x - x.mean(-1, keepdims=True)
    x = x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain
    return x if bias is None else x + bias
