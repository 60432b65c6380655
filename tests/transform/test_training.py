"""What a training step needs around its products: layouts, `vmap` and derivatives."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxgemm
from jaxgemm._cuda.device import H100
from tests.gpu_compiler import compiled_for_gpu, needs_plugin
from tests.gpus import pretend
from tests.jaxprs import equations, primitives
from tests.reference import BF16, F32, cuda_text, normal, relative_error, to_float64
from tests.transform.helpers import assert_alike, outcomes, weights, with_gradients

LAST_BY_FIRST = (((1,), (0,)), ((), ()))
SIZES = jnp.array([100, 156])


def accelerated(function, recipe=None):
    return jaxgemm.accelerate(function, where=lambda *_: recipe or "dense")


# Each takes a weight of [384, 128].
TRANSPOSING = {
    "matmul": lambda w, x: jaxgemm.matmul(x, w.astype(BF16).T),
    "cast last": lambda w, x: jaxgemm.gemm(x, w.T.astype(BF16), activation="gelu"),
    "recipe": lambda w, x: jaxgemm.quantized_dot_general("fp8_block")(x, w.T, LAST_BY_FIRST),
    "ragged": lambda w, x: jaxgemm.ragged_dot(x, w.astype(BF16).reshape(2, 192, 128).mT, SIZES),
    "ragged recipe": lambda w, x: jaxgemm.quantized_ragged_dot("fp8_block")(
        x, w.astype(BF16).reshape(2, 192, 128).mT, SIZES
    ),
    "mlp": lambda w, x: jaxgemm.mlp(x, w.T, w.T, lax.stop_gradient(w)),
    "mlp recipe": lambda w, x: jaxgemm.mlp(x, w.T, w.T, lax.stop_gradient(w), recipe="fp8_block"),
    "joined": jax.jit(
        accelerated(lambda w, x: (x @ w.T.astype(BF16)) * (x @ (2 * w.T).astype(BF16)))
    ),
    "layer": jax.jit(
        accelerated(lambda w, x: jax.nn.gelu(x @ w.T.astype(BF16)) @ w.astype(BF16), "fp8_block")
    ),
    "scaled": accelerated(lambda w, x: x @ (2 * w.T).astype(BF16)),
    "heads": accelerated(lambda w, x: jnp.tensordot(x, w.T.astype(BF16).reshape(128, 6, 64), 1)),
    "outside": accelerated(
        lambda w, x: jax.checkpoint(jnp.matmul)(x, w.T.astype(BF16)), "fp8_block"
    ),
}


def gradient_of(function):
    return jax.grad(lambda w, x: jnp.sin(function(w, x)).astype(F32).sum())


@pytest.mark.parametrize("name", TRANSPOSING)
def test_a_gradient_is_written_as_its_weight_is_stored(name):
    w, x = jax.ShapeDtypeStruct((384, 128), F32), jax.ShapeDtypeStruct((256, 128), BF16)
    calls = re.findall(
        r"custom_call @jaxgemm_gemm.*-> \(?tensor<([\dx]+)x",
        cuda_text(gradient_of(TRANSPOSING[name]), w, x),
    )
    assert any(re.search(r"(384|2x192)x128$", shape) for shape in calls), calls
    assert not any(re.search(r"128x(384|192)$", shape) for shape in calls), calls


@pytest.mark.parametrize("name", TRANSPOSING)
def test_that_gradient_is_right(rng, name):
    w, x = normal(rng, (384, 128), F32) * 0.1, normal(rng, (256, 128))
    # An eager gradient has no lowering in which to see the transpose.
    gradient = gradient_of(TRANSPOSING[name])
    assert_alike(jax.jit(gradient)(w, x), gradient(w, x), 1e-2)


@needs_plugin
@pytest.mark.library
@pytest.mark.optimized
@pytest.mark.parametrize("name", ["matmul", "scaled"])
def test_xla_transposes_nothing_in_the_optimizer(name):
    def step(w, momentum, x):
        momentum = 0.9 * momentum + gradient_of(TRANSPOSING[name])(w, x)
        return w - momentum, momentum

    w, x = jax.ShapeDtypeStruct((384, 128), F32), jax.ShapeDtypeStruct((256, 128), BF16)
    assert " transpose(" not in compiled_for_gpu(step, w, w, x).as_text()


def test_a_second_derivative_of_one_token_lowers():
    gradient = gradient_of(TRANSPOSING["matmul"])
    penalty = jax.grad(lambda w, x: jnp.square(gradient(w, x)).sum(), (0, 1))
    w, x = jax.ShapeDtypeStruct((384, 128), F32), jax.ShapeDtypeStruct((128,), BF16)
    assert "custom_call" in cuda_text(penalty, w, x)


@pytest.mark.parametrize(
    "layer",
    [
        lambda p, x: jnp.tanh(x @ p["up"].T) @ p["down"].T,
        lambda p, x: jax.nn.gelu(x @ p["up"].T) @ p["down"].T,
        lambda p, x: (jax.nn.silu(x @ p["up"].T) * (x @ p["down"])) @ p["down"].T,
    ],
)
def test_a_scan_saves_no_copy_of_a_frozen_transposed_weight(rng, layer):
    p, x = weights(rng, BF16, up=(3, 96, 64), down=(3, 64, 96)), normal(rng, (8, 64))
    fast = accelerated(lambda p, x: lax.scan(lambda x, p: (layer(p, x), None), x, p)[0])
    jaxpr = jax.make_jaxpr(lambda p, x: jax.grad(lambda x: fast(p, x).astype(F32).sum())(x))(p, x)
    scans = [x for x in jaxpr.eqns if x.primitive.name == "scan"]
    assert scans and all(x.aval.size < 3 * 96 * 64 for scan in scans for x in scan.outvars)


def block(p, x):
    """As Equinox writes it, with each weight on the left of one token."""

    def token(x):
        q, k = p["q"] @ x, p["k"] @ x
        x = x + p["o"] @ (q * jnp.tanh(k))
        return x + p["down"] @ (jax.nn.silu(p["gate"] @ x) * (p["up"] @ x))

    return jax.vmap(token)(x) if x.ndim > 1 else token(x)


@pytest.fixture
def p(rng):
    shapes = dict.fromkeys(("q", "k", "gate", "up"), (256, 128))
    return jax.tree.map(
        lambda w: w / 2, weights(rng, BF16, **shapes, o=(128, 256), down=(128, 256))
    )


@pytest.mark.parametrize("shape", [(5, 128), (5, 8, 128)])
@pytest.mark.parametrize("recipe", [None, "fp8_block", "mxfp8"])
def test_vmap_outside_forms_one_gradient_of_a_weight(rng, p, recipe, shape):
    x, fast = normal(rng, shape), jax.vmap(jax.jit(accelerated(block, recipe)), (None, 0))
    jaxpr = jax.make_jaxpr(with_gradients(fast, 0))(p, x).jaxpr
    assert max(x.aval.size for each in equations(jaxpr) for x in each.outvars) < 5 * 256 * 128
    inside = accelerated(jax.vmap(block, (None, 0)), recipe)
    assert_alike(with_gradients(fast, (0, 1))(p, x), with_gradients(inside, (0, 1))(p, x), 1e-2)


def last_gradient(gradient, p, x):
    return jax.tree.map(lambda w: w[-1], jax.jit(jax.vmap(gradient, (None, 0)))(p, x))


@pytest.mark.parametrize(
    ("function", "recipe"), [(block, None), (lambda p, x: x @ p["q"].T, "fp8_block")]
)
def test_each_example_can_still_have_its_own_gradient(rng, p, function, recipe):
    x, gradient = normal(rng, (3, 8, 128)), gradient_of(accelerated(function, recipe))
    p = p if function is block else {"q": p["q"]}
    assert_alike(last_gradient(gradient, p, x), jax.jit(gradient)(p, x[-1]), 1e-2)


def test_an_examples_gradient_in_fp8_does_not_depend_on_the_others(rng, p):
    """A batch and a lone example get different kernels, whose roundings each layer magnifies."""
    x, gradient = normal(rng, (3, 8, 128)), gradient_of(accelerated(block, "fp8_block"))
    last = last_gradient(gradient, p, x)
    assert_alike(last, last_gradient(gradient, p, jnp.stack([x[-1]] * 3)), 0)
    alone, dense = (jax.jit(f)(p, x[-1]) for f in (gradient, gradient_of(block)))
    for name, expected in jax.tree.map(to_float64, alone).items():
        assert relative_error(last[name], expected) < relative_error(dense[name], expected)


@pytest.mark.parametrize("wrapper", [lambda f: f, jax.jit, jax.vmap])
def test_forward_mode_under_a_recipe_raises_with_the_fix(rng, p, wrapper):
    x, fast = normal(rng, (2, 8, 128)), accelerated(block, "fp8_block")
    x = x if wrapper is jax.vmap else x[0]
    with pytest.raises(TypeError, match=r"no forward-mode derivative. Use `jax\.grad`"):
        wrapper(lambda x: jax.jvp(lambda x: fast(p, x), (x,), (x,)))(x)


@pytest.mark.parametrize(("recipe", "bound"), [(None, 3e-2), ("fp8_block", 0.2)])
def test_a_gradient_may_be_taken_inside(rng, p, recipe, bound):
    x, gradient = normal(rng, (64, 128)) / 4, gradient_of(block)
    assert_alike(accelerated(gradient, recipe)(p, x), jax.jit(gradient)(p, x), bound)
    assert "It takes a gradient" in str(jaxgemm.explain(accelerated(gradient, recipe), p, x))


def test_vmap_outside_moe_forms_one_gradient_of_its_weights(rng):
    p = weights(rng, BF16, gate=(2, 128, 128), up=(2, 128, 128), down=(2, 128, 128))
    x, experts = normal(rng, (5, 8, 128)), jnp.asarray(rng.integers(2, size=(5, 8, 1)))

    def layer(p, x, experts):
        return jaxgemm.moe(x, experts, jnp.ones(experts.shape), p["gate"], p["up"], p["down"])

    mapped, whole = (with_gradients(f, (0, 1)) for f in (jax.vmap(layer, (None, 0, 0)), layer))
    jaxpr = jax.make_jaxpr(mapped)(p, x, experts).jaxpr
    assert max(x.aval.size for each in equations(jaxpr) for x in each.outvars) == p["up"].size
    assert_alike(mapped(p, x, experts), whole(p, x, experts), 0)


def relu_layer(p, x):
    return jax.nn.relu(x @ p["up"] + p["b"]) @ p["down"]


@pytest.mark.parametrize(("tokens", "width", "is_ours"), [(128, 64, False), (8192, 2048, True)])
@pytest.mark.hopper
def test_xla_keeps_what_it_runs_as_quickly(tokens, width, is_ours):
    shapes = {"up": (width, 4 * width), "b": (4 * width,), "down": (4 * width, width)}
    p = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in shapes.items()}
    x, gradient = (
        jax.ShapeDtypeStruct((tokens, width), BF16),
        gradient_of(jaxgemm.accelerate(relu_layer)),
    )
    text, report = cuda_text(gradient, p, x), str(jaxgemm.explain(gradient, p, x))
    assert ("custom_call" in text, "XLA: computes the product" not in report) == (is_ours, is_ours)
    assert not re.search(r"dot_general.*-> tensor<[\dx]+f32>", text)
    assert "custom_call" in cuda_text(accelerated(relu_layer), p, x)


@needs_plugin
@pytest.mark.library
@pytest.mark.optimized
@pytest.mark.parametrize("between", [lambda h: h, lambda h: h * h[:, ::-1]])
def test_no_float32_array_of_the_hidden_width_is_written(between):
    width = 1024

    def layer(p, x):
        return between(jax.nn.gelu(x @ p["up"] + p["b"])) @ p["down"]

    shapes = {"up": (width, 4096), "b": (4096,), "down": (4096, width)}
    p = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in shapes.items()}
    x = jax.ShapeDtypeStruct((8192, width), BF16)
    text = compiled_for_gpu(gradient_of(jaxgemm.accelerate(layer)), p, x).as_text()
    assert not re.search(r"f32\[(1,)*8192,4096\]", text[text.index("\nENTRY") :])


def test_fp8_saves_less_than_bf16_for_the_backward_pass():
    shapes = {"up": (1024, 4096), "b": (4096,), "down": (4096, 1024)}
    p = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in shapes.items()}
    x = jax.ShapeDtypeStruct((8192, 1024), BF16)

    def saved(recipe):
        fast = accelerated(lambda p, x: jax.nn.gelu(x @ p["up"] + p["b"]) @ p["down"], recipe)
        kept = jax.tree.leaves(jax.eval_shape(lambda p, x: jax.vjp(fast, p, x)[1], p, x))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in kept)

    assert saved("fp8_block") < 0.6 * saved(None)


@pytest.mark.sized
@pytest.mark.parametrize(("examples", "is_left"), [(1, True), (64, False)])
def test_on_a_gpu_a_small_product_keeps_its_own_equations(monkeypatch, examples, is_left):
    pretend(monkeypatch, H100)
    shapes = {"up": (1024, 4096), "b": (4096,), "down": (4096, 1024)}
    p = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in shapes.items()}
    x = jax.ShapeDtypeStruct((examples, 128, 1024), BF16)
    fast, plain = (
        gradient_of(jax.vmap(f, (None, 0))) for f in (jaxgemm.accelerate(relu_layer), relu_layer)
    )
    ours, theirs = (set(primitives(jax.make_jaxpr(f)(p, x).jaxpr)) for f in (fast, plain))
    assert (ours - {"jaxgemm_examples"} == theirs) == is_left
    assert all(("as quick" in outcome) == is_left for outcome in outcomes(fast, p, x))


def test_a_recipes_result_and_its_cotangent_stay_row_major():
    w, x = jax.ShapeDtypeStruct((128, 384), BF16), jax.ShapeDtypeStruct((2, 64, 128), BF16)
    gradient = gradient_of(accelerated(lambda w, x: x @ w, "fp8_block"))
    assert cuda_text(gradient, w, x).count("@LayoutConstraint") == 2


@pytest.mark.parametrize(("dtype", "is_approximate"), [(BF16, False), (jnp.float16, True)])
def test_an_activation_that_no_kernel_saves_reads_no_float32_product(dtype, is_approximate):
    fast = jaxgemm.accelerate(lambda w, x: jax.nn.gelu(x @ w, approximate=is_approximate))
    w, x = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((1024, 4096), (16384, 1024)))
    assert "-> float32" not in str(jaxgemm.explain(gradient_of(fast), w, x))


def test_what_xla_keeps_is_right(backend, rng):
    p, x = weights(rng, BF16, up=(64, 96), b=(96,), down=(96, 64)), normal(rng, (2, 8, 64)) / 4
    fast = jaxgemm.accelerate(relu_layer)
    assert_alike(*(with_gradients(f, (0, 1))(p, x) for f in (fast, relu_layer)), 1e-2)


def test_explain_points_to_the_users_line(rng):
    nnx = pytest.importorskip("flax.nnx")
    model, x = nnx.Linear(64, 64, rngs=nnx.Rngs(0)), normal(rng, (8, 64))

    def function(model, x):
        x = jax.checkpoint(lambda x: jnp.einsum("td,de->te", x, model.kernel[...]))(x)
        x = jnp.einsum("td,de->te", x, model.kernel[...])
        return model(x)

    report = str(jaxgemm.explain(jaxgemm.accelerate(function), model, x))
    first = function.__code__.co_firstlineno
    assert re.findall(r"test_training.py:(\d+)", report) == [str(first + i) for i in (1, 2, 3)]


def test_a_loss_counts_the_tokens_of_an_outer_vmap():
    def loss(w, x, labels):
        return -(jax.nn.one_hot(labels, 32768) * jax.nn.log_softmax(x @ w)).sum()

    types = (((512, 32768), BF16), ((256, 32, 512), BF16), ((256, 32), jnp.int32))
    arguments = (jax.ShapeDtypeStruct(*each) for each in types)
    (outcome,) = outcomes(jax.vmap(jaxgemm.accelerate(loss), (None, 0, 0)), *arguments)
    assert outcome.startswith("fused into linear_cross_entropy")


def test_xla_computes_float32_logits_that_no_gradient_needs():
    w, x = jax.ShapeDtypeStruct((1024, 32768), F32), jax.ShapeDtypeStruct((4096, 1024), F32)

    def loss(w, x):
        return jaxgemm.linear_cross_entropy(x, w, jnp.zeros(4096, int), reduction="mean")

    assert "custom_call" not in cuda_text(loss, w, x)
    assert "dot_general" not in cuda_text(jax.grad(loss), w, x)
