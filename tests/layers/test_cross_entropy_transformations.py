"""`linear_cross_entropy` under JAX's transformations, and on meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.layers.loss_reference import (
    GRADIENT,
    LOSS,
    RECIPE,
    arrays,
    cross_entropy,
    expected,
    take_route,
)
from tests.meshes import Explicit, Manual, cpu_mesh, on_host, run, typed_modes
from tests.primitives.test_export import reloaded
from tests.reference import F32, cuda_text, normal, relative_error, to_float64


@pytest.fixture(params=["none, fused", "sum, fused", "none, plain", "none, portions"])
def reduction(request, monkeypatch):
    """It also sets the route."""
    reduction, route = request.param.split(", ")
    take_route(monkeypatch, route)
    return reduction


def total(x, w, labels, **options):
    return jaxgemm.linear_cross_entropy(x, w, labels, **options).sum()


def assert_matches(found, given, labels, bounds=(LOSS, GRADIENT), **options):
    """`found` is the summed loss, and the gradients of x, w and any bias."""
    loss, gradients, _ = expected(given, labels, 1, "sum", **options)
    assert relative_error(found[0], loss) <= bounds[0]
    for name, gradient in zip(("x", "w", "bias"), found[1], strict=False):
        assert relative_error(gradient, gradients[name]) <= bounds[1], name


@pytest.mark.parametrize("kind", ["vmap", "scan", "remat", "export"])
def test_around_the_loss(backend, rng, kind, reduction):
    given, labels = arrays(rng, (3, 20), 32, 203)
    one = functools.partial(total, reduction=reduction)

    def loss(x, w):
        if kind == "vmap":
            return jax.vmap(one, (1, None, 1))(x, w, labels).sum()
        if kind == "scan":
            return lax.map(lambda each: one(each[0], w, each[1]), (x, labels)).sum()
        return (jax.checkpoint(one) if kind == "remat" else one)(x, w, labels)

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    if kind == "export":
        step = reloaded(step, *given.values()).call
    assert_matches(step(*given.values()), given, labels)


def test_a_gradient_around_vmap_makes_one_gradient_of_the_weight(rng):
    given, labels = arrays(rng, (5, 20), 32, 208)
    one = functools.partial(total, reduction="mean")
    text = cuda_text(
        jax.grad(lambda x, w: jax.vmap(one, (0, None, 0))(x, w, labels).sum(), 1), *given.values()
    )
    assert "32x208x" in text and "5x32x208x" not in text


@pytest.mark.parametrize("w_axis", [None, 0])
def test_a_gradient_for_each_batch_element(backend, rng, reduction, w_axis):
    given, labels = arrays(rng, (2, 20), 32, 200)
    ws = np.stack([given["w"], given["w"] if w_axis is None else given["w"][::-1]])
    step = jax.value_and_grad(functools.partial(total, reduction=reduction), (0, 1))
    found = jax.jit(jax.vmap(step, (0, w_axis, 0)))(
        given["x"], ws if w_axis == 0 else ws[0], labels
    )
    for i in range(2):
        own = jax.tree.map(lambda x, i=i: x[i], found)
        assert_matches(own, {"x": given["x"][i], "w": ws[i]}, labels[i])


def test_a_gradient_around_vmap_of_biases(rng, reduction):
    given, labels = arrays(rng, (20,), 32, 200)
    biases = normal(rng, (2, 200), F32)

    def loss(x, w):
        return jax.vmap(lambda b: total(x, w, labels, bias=b, reduction=reduction))(biases).sum()

    _, dw = jax.jit(jax.grad(loss, (0, 1)))(*given.values())
    wanted = sum(expected(given | {"bias": b}, labels, 1)[1]["w"] for b in biases)
    assert relative_error(dw, wanted) <= GRADIENT


def test_an_export_takes_any_number_of_tokens(rng, reduction):
    given, labels = arrays(rng, (50,), 32, 203)
    step = jax.value_and_grad(functools.partial(total, reduction=reduction), (0, 1))
    arguments = *given.values(), labels.astype(np.int32)
    types = jax.export.symbolic_args_specs(arguments, ("t, _", None, "t"))
    assert_matches(reloaded(step, *types).call(*arguments), given, labels)
    assert "jaxgemm_gemm" in reloaded(step, *types, platforms=["cuda"]).mlir_module()


def test_higher_derivatives_are_refused(rng):
    given, labels = arrays(rng, (4,), 8, 16, F32)
    gradient = jax.grad(lambda x: total(x, given["w"], labels))
    with pytest.raises(TypeError, match="only first derivatives"):
        jax.grad(lambda x: gradient(x).sum())(given["x"])


TOKENS, FEATURES, SIZE = 64, 16, 512
# These are the specs of the tokens and of the table.
SPLITS = {"tokens": (("x", "y"), P()), "vocabulary": (None, P(("x", "y"))), "both": ("x", P("y"))}
SPLITS["fsdp"] = "x", P("x", "y")


@typed_modes
@pytest.mark.parametrize("split", SPLITS)
def test_meshes_exchange_no_logits(backend, rng, mode, reduction, split):
    if backend == "kernels":
        pytest.skip("uses a mesh of CPUs")
    given, labels = arrays(rng, (TOKENS,), FEATURES, SIZE)
    given = on_host(given | {"bias": np.where(np.arange(SIZE) < 400, -80, 20).astype(F32)})
    (tokens, table), options = SPLITS[split], {"label_smoothing": 0.1}

    def loss(x, table, bias, labels):
        out = cross_entropy(
            x, table.T, labels, bias=bias, reduction=reduction, finds_argmax=True, **options
        )
        return out[0].sum(), out[1]

    with jax.set_mesh(cpu_mesh(mode)):
        arguments = given["x"], given["w"].T, given["bias"], labels
        placed = jax.device_put(arguments, (P(tokens), table, P(*table[:1]), P(tokens)))
        found, moved = run(jax.value_and_grad(loss, (0, 1, 2), has_aux=True), *placed)
    (out, argmax), (dx, dtable, dbias) = on_host(found)
    assert_matches((out, (dx, dtable.T, dbias)), given, labels, **options)
    np.testing.assert_array_equal(argmax, expected(given, labels, 1)[2].argmax(-1))
    of_tokens, of_head = TOKENS * (FEATURES + 8), SIZE * (FEATURES + 1) + 1
    most = {"tokens": of_head, "vocabulary": of_tokens, "both": (of_tokens + of_head + 1) // 2}
    assert "all-to-all" not in moved or moved["all-to-all"] < TOKENS * SIZE // 4, moved
    assert sum(moved.values()) <= most.get(split, 3 * of_head), moved


@pytest.mark.parametrize("mode", [Explicit, Manual])
def test_a_recipe_and_an_odd_vocabulary_on_split_tokens(monkeypatch, rng, mode):
    take_route(monkeypatch, "fused")
    given, labels = on_host(arrays(rng, (4, 16), 128, 301, spread=1))
    loss = functools.partial(total, recipe="fp8_block")
    if mode == Manual:
        specs = {"in_specs": (P("x", "y"), P(), P("x", "y")), "out_specs": P()}
        loss = jax.shard_map(lambda *x, loss=loss: lax.psum(loss(*x), ("x", "y")), **specs)
    with jax.set_mesh(cpu_mesh(mode)):
        placed = jax.device_put((given["x"], given["w"], labels), (P("x", "y"), P(), P("x", "y")))
        found = jax.jit(jax.value_and_grad(loss, (0, 1)))(*placed)
    assert_matches(on_host(found), given, labels, (RECIPE / 5, RECIPE))


@typed_modes
def test_a_frozen_head_under_vmap_on_a_mesh(monkeypatch, rng, mode):
    take_route(monkeypatch, "fused")
    given, labels = on_host(arrays(rng, (4, 16), 64, 512))
    w = on_host(jaxgemm.quantize(given["w"], "mxfp4", axis=0))
    step = jax.vmap(jax.value_and_grad(functools.partial(total, reduction="sum")), (0, None, 0))
    with jax.set_mesh(mesh := cpu_mesh(mode)):
        specs = P("x"), w.partition_specs(P(None, "y"), mesh), P("x")
        losses, dx = on_host(jax.jit(step)(*jax.device_put((given["x"], w, labels), specs)))
    wanted, gradients, _ = expected(given | {"w": to_float64(w)}, labels, 1)
    assert relative_error(losses, wanted.sum(1)) <= LOSS
    assert relative_error(jnp.asarray(dx), gradients["x"]) <= GRADIENT
