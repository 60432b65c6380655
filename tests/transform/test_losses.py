"""`accelerate` finds a vocabulary's loss in ordinary code, and keeps that code's meaning."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.layers.loss_reference import take_route
from tests.meshes import Manual, all_modes, cpu_mesh, on_host
from tests.reference import BF16, F32, assert_close, cuda_text, custom_calls, normal, to_float64
from tests.transform.helpers import assert_alike, decoded, outcomes, quantized, weights

V, FUSED = 75, "fused into linear_cross_entropy"
LABELS = np.array([[3, 0, 74], [9, 9, 40]])
OUT_OF_RANGE = np.array([[3, -1, 75], [-100, 500, 40]])


def picked(logits, labels, **options):
    return jnp.take_along_axis(logits, labels[..., None], -1, **options)[..., 0]


def one_hot(labels):
    return jax.nn.one_hot(labels, V)


LOSSES = {
    "optax, integers": optax.softmax_cross_entropy_with_integer_labels,
    "optax, one-hot": lambda z, y: optax.softmax_cross_entropy(z, one_hot(y)),
    "log_softmax, one-hot": lambda z, y: jnp.sum(-one_hot(y) * jax.nn.log_softmax(z), -1),
    "log_softmax, all summed": lambda z, y: -(jax.nn.log_softmax(z) * one_hot(y)).mean(),
    "log_softmax, where": lambda z, y: jnp.where(
        y[..., None] == jnp.arange(V), jax.nn.log_softmax(z), 0
    ).sum(-1),
    "masked targets": lambda z, y: (
        -jnp.sum(jax.nn.log_softmax(z) * (one_hot(y) * (y != 9).astype(F32)[..., None]))
    ),
    "weighed before the sum": lambda z, y: (
        jax.nn.log_softmax(z) * one_hot(y) * jnp.arange(3.0)[:, None] * (y > 0)[..., None]
    ).sum(-1),
    "soft targets": lambda z, y: -((one_hot(y) * 0.5 + 0.0) * jax.nn.log_softmax(z)).sum(-1),
    "selected targets": lambda z, y: optax.softmax_cross_entropy(
        z,
        lax.select(
            y[..., None] == jnp.arange(V).reshape(1, 1, V), jnp.ones(z.shape), jnp.zeros(z.shape)
        ),
    ),
    "a mask that loses its sign": lambda z, y: (
        jax.nn.log_softmax(z) * (-one_hot(y)).astype(bool)
    ).sum(-1),
    "a mask that wraps": lambda z, y: (
        jax.nn.log_softmax(z) * -jax.nn.one_hot(y, V, dtype="uint8")
    ).sum(-1),
    "log_softmax, taken": lambda z, y: -picked(jax.nn.log_softmax(z), y),
    "log_softmax, indexed": lambda z, y: (
        -jax.nn.log_softmax(z.reshape(6, V))[jnp.arange(6), y.ravel()]
    ),
    "logsumexp, indexed": lambda z, y: (
        jax.nn.logsumexp(z, -1).ravel() - z.reshape(6, V)[jnp.arange(6), y.ravel()]
    ),
    "logsumexp, clipped": lambda z, y: jax.nn.logsumexp(z, -1) - picked(z, y, mode="clip"),
    "logsumexp, one-hot": lambda z, y: jax.nn.logsumexp(z, -1) - (z * one_hot(y)).sum(-1),
    "mapped": jax.vmap(jax.vmap(lambda z, y: jax.nn.logsumexp(z) - z[y])),
    "shifted": lambda z, y: optax.softmax_cross_entropy_with_integer_labels(z[:, :-1], y[:, 1:]),
}
HEADS = {
    "plain": lambda p, x: x @ p["w"],
    "tied and cast": lambda p, x: jnp.einsum("btd,vd->btv", x, p["w"].T).astype(F32),
    "a bias and a factor": lambda p, x: (x @ p["w"] * p["b"][0] + p["b"]) / 0.7,
    "a cap": lambda p, x: 3 * jnp.tanh((x @ p["w"] + p["b"]) / 3),
    "on the left": lambda p, x: jax.vmap(jax.vmap(lambda x: p["w"].T @ x + p["b"]))(x),
    "time first": lambda p, x: (x.swapaxes(0, 1) @ p["w"]).swapaxes(0, 1),
}


@pytest.fixture(autouse=True)
def fuses_at_any_size(monkeypatch):
    take_route(monkeypatch, "fused")


@pytest.fixture
def given(rng):
    return weights(rng, w=(64, V), b=(V,)), normal(rng, (2, 3, 64), F32)


def with_cotangents(function):
    """They are not all alike, and do not depend on the losses, which may be NaN."""

    def run(p, x, labels):
        out, pullback = jax.vjp(lambda p, x: function(p, x, labels), p, x)
        return out, pullback(1 + jnp.arange(out.size, dtype=out.dtype).reshape(out.shape))

    return jax.jit(run)


def check(model, p, x, labels, bound=3e-3):
    fast = jaxgemm.accelerate(model)
    assert outcomes(fast, p, x, labels) == [f"{FUSED}: w"]
    ours, theirs = (with_cotangents(f)(p, x, labels) for f in (fast, model))
    np.testing.assert_array_equal(np.isnan(ours[0]), np.isnan(theirs[0]))
    assert_alike(*jax.tree.map(jnp.nan_to_num, (ours, theirs)), bound)


@pytest.mark.parametrize("name", LOSSES)
def test_each_spelling_keeps_its_meaning_for_any_label(given, name):
    def model(p, x, labels):
        return LOSSES[name](x @ p["w"], labels)

    check(model, *given, LABELS)
    check(model, *given, OUT_OF_RANGE)


@pytest.mark.parametrize("name", HEADS)
def test_what_comes_before_the_loss(backend, given, name):
    check(lambda p, x, y: LOSSES["optax, integers"](HEADS[name](p, x), y), *given, LABELS)


@pytest.mark.parametrize(
    ("tokens", "classes", "dtype", "ending"),
    [
        (8192, 8192, BF16, f"{FUSED}: w"),
        (8192, 8192, "float16", f"{FUSED}: w"),
        (64, 8192, BF16, "XLA is quicker for 64 tokens and 8192 classes"),
        (2**20, 40, BF16, "tokens and 40 classes"),
    ],
)
def test_a_loss_that_would_be_slower_is_left_to_xla(monkeypatch, tokens, classes, dtype, ending):
    monkeypatch.undo()
    types = ((64, classes), dtype), ((tokens, 64), dtype), ((tokens,), "int32")
    fast = jaxgemm.accelerate(lambda p, x, y: LOSSES["optax, integers"](x @ p["w"], y))
    w, *others = (jax.ShapeDtypeStruct(*x) for x in types)
    (outcome,) = outcomes(fast, {"w": w}, *others)
    assert outcome.endswith(ending)


def test_float32_takes_three_products_of_the_whole_vocabulary():
    def loss(w, x, labels):
        return LOSSES["optax, integers"](x @ w, labels).mean()

    types = [
        jax.ShapeDtypeStruct(*x)
        for x in (((256, 32768), F32), ((4096, 256), F32), ((4096,), "int32"))
    ]
    text = cuda_text(jax.grad(jaxgemm.accelerate(loss), (0, 1)), *types)
    ours = sum("gemm" in call for call in custom_calls(text))
    assert ours + text.count("stablehlo.dot_general") == 3 and "stablehlo.while" not in text


@pytest.mark.parametrize("name", ["optax, integers", "logsumexp, one-hot"])
def test_labels_out_of_range_on_the_kernels(backend, given, name):
    p, x = jax.tree.map(lambda x: x.astype(BF16), given)
    check(lambda p, x, y: LOSSES[name]((x @ p["w"]).astype(F32), y), p, x, OUT_OF_RANGE, 2e-2)


def test_a_mask_in_bf16_needs_no_implicit_promotion(given):
    def loss(w, x, mask):
        return (jax.nn.log_softmax(x @ w) * jax.nn.one_hot(LABELS, V, dtype=BF16) * mask).sum()

    arrays = [x.astype(BF16) for x in (given[0]["w"], given[1], given[1][..., :1])]
    with jax.numpy_dtype_promotion("strict"):
        assert outcomes(jaxgemm.accelerate(loss), *arrays) == [f"{FUSED}: the weight"]


def test_a_mapped_loss_has_one_gradient_of_the_head(given):
    def loss(w, x, label):
        return LOSSES["optax, integers"](x @ w, label)

    def gradient(loss):
        return jax.grad(lambda w: jax.vmap(loss, (None, 0, 0))(w, given[1], LABELS).mean())

    w, ours = given[0]["w"], gradient(jaxgemm.accelerate(loss))
    assert f"[2,64,{V}]" not in str(jax.make_jaxpr(ours)(w))
    assert_alike(ours(w), gradient(loss)(w), 3e-3)


def test_bf16_with_a_mask_and_a_quantized_head(backend, given):
    def model(p, x, labels):
        losses = LOSSES["optax, integers"]((x @ p["w"]).astype(F32), labels)
        return jnp.where(labels > 0, losses, 0).mean()

    p, x = jax.tree.map(lambda x: x.astype(BF16), given)
    check(model, p, x, LABELS, 2e-2)
    small = quantized(model, p, x, LABELS, format="mxfp8")
    assert outcomes(jaxgemm.accelerate(model), small, x, LABELS) == [f"{FUSED}: w"]
    assert_alike(
        jaxgemm.accelerate(model)(small, x, LABELS), model(decoded(small, p), x, LABELS), 1e-2
    )


@pytest.mark.parametrize("is_differentiated", [False, True])
def test_an_argmax_keeps_the_fusion_even_before_the_labels_exist(given, is_differentiated):
    def model(p, x, labels):
        logits = x @ p["w"]
        right = logits.argmax(-1) == labels
        return LOSSES["optax, one-hot"](logits, labels + 0).mean(), (right, logits.argmax(-1))

    fast = jaxgemm.accelerate(model)
    assert outcomes(fast, *given, LABELS) == [f"{FUSED}: w"]
    if is_differentiated:
        fast, model = (jax.value_and_grad(f, has_aux=True) for f in (fast, model))
    assert_alike(fast(*given, LABELS), model(*given, LABELS), 3e-3)


UNFUSED = {
    "returned": (lambda z, y, loss: (loss(z, y), z), "its logits are returned too"),
    "read": (lambda z, y, loss: loss(z, y) + jnp.square(z).mean(), "`square` reads its logits too"),
    "self-labelled": (lambda z, y, loss: loss(z, z.argmax(-1)), "its labels depend on its logits"),
    "smoothed": (lambda z, y, _: LOOKALIKES["soft labels"](z, y), "`mul` reads its logits"),
    "two labels": (lambda z, y, loss: loss(z, y) + loss(z, y[::-1]), "several sets of labels"),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_explain_says_why_a_loss_is_not_fused(given, name):
    rest, reason = UNFUSED[name]

    def model(p, x, labels):
        return rest(x @ p["w"], labels, LOSSES["optax, integers"])

    fast = jaxgemm.accelerate(model, where=lambda *_: True)
    (outcome,) = outcomes(fast, *given, LABELS)
    assert outcome.startswith("converted") and outcome.endswith(reason)
    assert_alike(fast(*given, LABELS), model(*given, LABELS), 3e-3)


@jax.custom_jvp
def halved_normaliser(z):
    return jax.nn.logsumexp(z, -1)


halved_normaliser.defjvps(lambda dz, _, z: (dz * jax.nn.softmax(z)).sum(-1) / 2)
LOOKALIKES = {
    "a user's own rule": lambda z, y: halved_normaliser(z) - picked(z, y),
    "along the tokens": lambda z, y: -picked(jax.nn.log_softmax(z, 1), y),
    "soft labels": lambda z, y: optax.softmax_cross_entropy(z, 0.9 * one_hot(y) + 0.1 / V),
    "weighed classes": lambda z, y: (jax.nn.log_softmax(z) * (one_hot(y) * jnp.arange(V))).sum(-1),
    "a masked logit": lambda z, y: (
        jax.nn.logsumexp(z, -1) - (z * one_hot(y) * (y > 3)[..., None]).sum(-1)
    ),
    "classes in another order": lambda z, y: (
        -((y[..., None] == jnp.arange(V)[::-1]) * jax.nn.log_softmax(z)).sum(-1)
    ),
    "another token's logit": lambda z, y: (
        jax.nn.logsumexp(z[0], -1) - z[0][jnp.arange(3)[::-1], y[0]]
    ),
    "a held normaliser": lambda z, y: lax.stop_gradient(jax.nn.logsumexp(z, -1)) - picked(z, y),
    "unequal factors": lambda z, y: 2 * jax.nn.logsumexp(z, -1) - picked(z, y),
    "rounded to 8 bits": lambda z, y: LOSSES["optax, integers"](
        z.astype("float8_e5m2").astype(F32), y
    ),
    "labels that broadcast": lambda z, y: optax.softmax_cross_entropy(z, one_hot(y[:1])),
    "another fill": lambda z, y: jax.nn.logsumexp(z, -1) - picked(z, y + 50, fill_value=1.0),
    "a shift that stays": lambda z, y: (
        jnp.log(jnp.exp(z - z.max(-1, keepdims=True)).sum(-1)) - picked(z, y)
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_the_loss_is_left(given, name):
    def model(p, x, labels):
        return LOOKALIKES[name](x @ p["w"], labels)

    fast = jaxgemm.accelerate(model)
    (outcome,) = outcomes(fast, *given, LABELS)
    assert outcome.startswith("converted: w")
    assert_alike(fast(*given, LABELS), model(*given, LABELS), 3e-3)


@pytest.mark.parametrize("has_loss", [False, True])
def test_one_token(given, has_loss):
    def model(p, x):
        z = x @ p["w"]
        normalised = z - jax.nn.logsumexp(z)
        return (
            -normalised[LABELS[0, 0] + (x[0] > 0)]
            if has_loss
            else jnp.exp(z - z.max()) @ normalised
        )

    p, x = given[0], given[1][0, 0]
    assert_alike(*(jax.value_and_grad(f)(p, x) for f in (jaxgemm.accelerate(model), model)), 3e-3)


def test_indexing_with_a_symbolic_count_of_tokens(given):
    def model(p, x, labels):
        return -jax.nn.log_softmax(x @ p["w"])[jnp.arange(labels.shape[0]), labels]

    p, x, (count,) = given[0], given[1][0], jax.export.symbolic_shape("n")
    types = jax.ShapeDtypeStruct((count, 64), F32), jax.ShapeDtypeStruct((count,), "int32")
    checks = [jax.export.DisabledSafetyCheck.custom_call("ALL")]
    exported = jax.export.export(jax.jit(jaxgemm.accelerate(model)), disabled_checks=checks)(
        p, *types
    )
    assert_alike(exported.call(p, x, LABELS[0].astype("int32")), model(p, x, LABELS[0]), 3e-3)


def test_without_rank_promotion(given):
    with jax.numpy_rank_promotion("raise"):
        check(lambda p, x, y: LOSSES["optax, integers"](x @ p["w"], y), *given, LABELS)


def test_a_head_that_splits_the_tokens_anew_is_not_fused(rng):
    def model(w, x, labels):
        logits = jnp.einsum("btd,dv->btv", x, w, out_sharding=P(None, "x"))
        return LOSSES["log_softmax, one-hot"](logits, labels)

    given = (
        on_host(weights(rng, w=(64, V))["w"]),
        on_host(normal(rng, (2, 2, 64), F32)),
        LABELS[:, :2],
    )
    with jax.set_mesh(cpu_mesh(jax.sharding.AxisType.Explicit)):
        placed, fast = jax.device_put(given, (P(), P("x"), P(None, "x"))), jaxgemm.accelerate(model)
        assert outcomes(fast, *placed)[0].endswith("splits the tokens anew")
        assert_close(fast(*placed), to_float64(model(*placed)), 3e-3)


DERIVED = {
    "forward": lambda f: lambda p: jax.jvp(f, (p,), (p,)),
    "a Hessian's product": lambda f: lambda p: jax.jvp(jax.grad(f), (p,), (p,)),
    "a gradient's gradient": lambda f: jax.grad(lambda p: optax.tree.norm(jax.grad(f)(p))),
    "a Jacobian": lambda f: lambda p: jax.jacfwd(lambda b: f(p | {"b": b}))(p["b"]),
    "a checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", DERIVED)
def test_every_derivative_still_works(given, name):
    def model(p):
        return LOSSES["optax, integers"](HEADS["a cap"](p, given[1]), LABELS).mean()

    assert_alike(
        *(jax.jit(DERIVED[name](f))(given[0]) for f in (jaxgemm.accelerate(model), model)), 5e-3
    )


@all_modes
def test_meshes(rng, mode):
    def loss(w, x, labels):
        return LOSSES["optax, one-hot"](x @ w, labels)

    mapped = jax.shard_map(loss, in_specs=(P(), P("x"), P("x")), out_specs=P("x"))
    model = mapped if mode == Manual else loss
    w, x = on_host(weights(rng, w=(64, V))["w"]), on_host(normal(rng, (2, 3, 64), F32))
    expected = jax.device_get(with_cotangents(loss)(w, x, LABELS))
    with jax.set_mesh(cpu_mesh(mode)):
        placed = jax.device_put((w, x, LABELS), (P(), P("x"), P("x")))
        fast = jaxgemm.accelerate(model)
        assert outcomes(fast, *placed)[0].startswith(FUSED)
        gradient = jax.grad(
            lambda w, x: (fast(w, x, placed[2]) * (1 + np.arange(6).reshape(2, 3))).sum(), (0, 1)
        )
        actual = jax.jit(gradient)(*placed[:2])
    for ours, theirs in zip(actual, expected[1], strict=True):
        assert_close(ours, to_float64(theirs), 3e-3)


def test_a_split_vocabulary_may_be_gathered_before_the_loss(rng):
    def loss(w, x, labels):
        return LOSSES["optax, integers"](jax.reshard(x @ w, P("x")), labels)

    w, x = on_host(weights(rng, w=(64, V + 1))["w"]), on_host(normal(rng, (2, 3, 64), F32))
    with jax.set_mesh(cpu_mesh(jax.sharding.AxisType.Explicit)):
        placed = jax.device_put((w, x, LABELS), (P(None, "y"), P("x"), P("x")))
        assert outcomes(jaxgemm.accelerate(loss), *placed)[0].startswith(FUSED)
        assert_alike(jaxgemm.accelerate(loss)(*placed), loss(*placed), 3e-3)
