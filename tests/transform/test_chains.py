"""In a decoding step, all that lies between two attentions is one call."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgemm
from jaxgemm._cuda import device, planner
from jaxgemm._transform import rewriting
from tests import gpus
from tests.reference import BF16, F16, F32, FORMATS, normal
from tests.transform.helpers import assert_alike, decoded, every, with_gradients

pytestmark = [pytest.mark.hopper, pytest.mark.sized]
WIDTH, HIDDEN, NARROW = 1024, 1152, 128
BOUND = 2e-2  # Each layer rounds to bf16 many times, and a chain rounds in fewer places.
TWO_LAYERS = [4, 4, 8]  # The first attention's inputs, the last MLP, and all that lies between.


def rms_norm(x, p):
    y = x.astype(F32)
    return (y * lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)).astype(BF16) * p["gain"]


def layer_norm(x, p):
    y = x.astype(F32)
    y = (y - y.mean(-1, keepdims=True)) / jnp.sqrt(y.var(-1, keepdims=True) + 1e-5)
    return (y * p["gain"] + p["shift"]).astype(BF16)


def block(x, p, norm=rms_norm, look=lambda x: x):
    h = norm(x, p)
    q, k, v = (h @ p[name].T for name in "qkv")
    x += (q * jnp.tile(jnp.tanh(k) * v, WIDTH // NARROW)) @ p["o"].T  # This stands for attention.
    h = norm(look(x), p)
    if "gate" in p:
        return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]
    return x + (jax.nn.gelu(h @ p["up"] + p["up_bias"]) @ p["down"] + p["shift"])


def model(layers, x, block=block, **options):
    if isinstance(layers, dict):
        return lax.scan(lambda x, p: (block(x, p, **options), None), x, layers)[0]
    return functools.reduce(functools.partial(block, **options), layers, x)


def layers_of(rng, gated=True):
    shapes = {"q": (WIDTH, WIDTH), "k": (NARROW, WIDTH), "v": (NARROW, WIDTH), "o": (WIDTH, WIDTH)}
    shapes |= {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    shapes |= {"gate": (WIDTH, HIDDEN)} if gated else {"up_bias": (HIDDEN,)}

    def layer():
        vectors = {name: normal(rng, (WIDTH,), BF16) for name in ("gain", "shift")}
        return vectors | {k: normal(rng, x, BF16) * WIDTH**-0.5 for k, x in shapes.items()}

    return [layer(), layer()]


def accelerated(function):
    """By default, XLA keeps dense products of a few rows."""
    return jaxgemm.accelerate(function, where=lambda *_: "dense")


def stacked(layers):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *layers)


def lowered(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def links(function, *args):
    """The length of each distinct chain that holds more than an MLP."""
    return sorted(
        n for n in map(int, re.findall(r"\blinks = (\d+)", lowered(function, *args))) if n > 2
    )


def assert_runs_as_without_chains(monkeypatch, build, *args):
    def operations():
        jax.clear_caches()
        names = re.findall(
            r"stablehlo\.(dot_general|custom_call @jaxgemm\w+)", lowered(build(), *args)
        )
        return sorted(names)

    ours = operations()
    monkeypatch.setattr(rewriting, "chain_products", lambda _: None)
    assert ours == operations()


@pytest.fixture
def h100(monkeypatch):
    gpus.pretend(monkeypatch, device.H100)
    yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("format", "norm", "tokens", "dtype"),
    [
        (None, rms_norm, (1, 1), BF16),
        (None, rms_norm, (), BF16),
        (None, layer_norm, (5,), F32),
        (None, layer_norm, (2, 8), BF16),
        ("int4_1x128", rms_norm, (16, 1), BF16),
        ("mxfp4", layer_norm, (1,), BF16),
        ("fp8_128x128", rms_norm, (7,), BF16),
    ],
)
def test_a_chain_gives_the_models_result(backend, rng, format, norm, tokens, dtype):
    function, x = functools.partial(model, norm=norm), normal(rng, (*tokens, WIDTH), dtype)
    dense = layers = layers_of(rng, gated=norm is rms_norm)
    if format:
        layers = jaxgemm.quantize_weights(function, dense, x, format=format, where=every)
        dense = decoded(layers, dense)
    fast = accelerated(function)
    if backend != "emulated":
        found = links(fast, layers, x)
        assert found == TWO_LAYERS if dtype == BF16 else found
    assert_alike(fast(layers, x), jax.jit(function)(dense, x), BOUND)


@pytest.mark.parametrize("format", [*FORMATS, "fp8_row", "int4_1x32", "int8_row"])
def test_every_format_is_chained(rng, format):
    layers, x = layers_of(rng), normal(rng, (2, WIDTH), BF16)
    quantize = functools.partial(jaxgemm.quantize_weights, model, format=format, where=every)
    assert links(jaxgemm.accelerate(model), jax.eval_shape(quantize, layers, x), x) == TWO_LAYERS


def test_our_own_layers_are_chained(backend, rng):
    def function(p, x):
        x = jaxgemm.gemm(x, p["o"], x)
        return jaxgemm.mlp(rms_norm(x, p), p["gate"], p["up"], p["down"], residual=x)

    fast, args = accelerated(function), (layers_of(rng)[0], normal(rng, (2, WIDTH), BF16))
    if backend != "emulated":
        assert links(fast, *args) == [4]
    assert_alike(fast(*args), jax.jit(function)(*args), BOUND)


def test_equal_layers_are_planned_once(h100, monkeypatch, rng):
    layer, x = layers_of(rng)[0], normal(rng, (2, WIDTH), BF16)
    plan, planned, counts = planner.plan, [], []
    monkeypatch.setattr(planner, "plan", lambda *args: planned.append(args) or plan(*args))
    for depth in (2, 4):
        planned.clear()
        lowered(accelerated(model), [layer] * depth, x)
        counts.append(len(planned))
    assert counts[1] <= counts[0]


def test_a_last_result_may_be_transposed(backend, rng):
    def function(p, x):
        h = rms_norm(x + x @ p["o"], p)
        return jnp.einsum("btd,sndh->sbtnh", h, p["qkv"])

    shapes = {"o": (WIDTH, WIDTH), "gain": (WIDTH,), "qkv": (3, 2, WIDTH, 16)}
    dense = {name: normal(rng, shape, BF16) / 32 for name, shape in shapes.items()}
    fast, x = jaxgemm.accelerate(function), normal(rng, (2, 1, WIDTH), BF16)
    small = jaxgemm.quantize_weights(function, dense, x, format="int8_row", where=every)
    if backend != "emulated":
        assert links(fast, small, x) == [3]
    assert_alike(fast(small, x), jax.jit(function)(decoded(small, dense), x), BOUND)


def test_only_products_that_do_not_read_each_other_run_side_by_side(rng):
    def function(p, x):
        h = rms_norm(x @ p["o"], p)
        q, k = h @ p["q"], h @ p["k"].T
        return k, h @ p["v"].T, q @ p["up"]

    args = layers_of(rng)[0], normal(rng, (16, WIDTH), BF16)
    text = lowered(accelerated(function), *args)
    (reader,) = re.findall(r'(\d+)_a_from"? = "2_out"', text)
    assert re.findall(r"(\d+)_is_independent", text) == ["3", "4"] and reader == "5"
    assert "side by side: 3 products" in str(jaxgemm.explain(accelerated(function), *args))


def test_explain_lists_the_links(rng):
    args = layers_of(rng), normal(rng, (1, WIDTH), BF16)
    report = str(jaxgemm.explain(accelerated(model), *args))
    assert "chained: one call runs all 8" in report and "XLA" not in report


@pytest.mark.parametrize("format", [None, "int4_1x128"])
def test_scanned_layers(backend, rng, format):
    dense = layers = stacked(layers_of(rng))
    fast, x = accelerated(model), normal(rng, (3, WIDTH), BF16)
    if format:
        layers = jaxgemm.quantize_weights(model, dense, x, format=format)
        dense = decoded(layers, dense)
    if backend != "emulated":
        assert set(links(fast, layers, x)) == {4}
    assert_alike(fast(layers, x), jax.jit(model)(dense, x), BOUND)


@pytest.mark.parametrize("shape", [(4,), (4, 1), (2, 3)])
@pytest.mark.parametrize("is_inside", [False, True])
def test_mapped_tokens_join_the_rows(backend, rng, shape, is_inside):
    layers, x = layers_of(rng), normal(rng, (*shape, WIDTH), BF16)
    plain = jax.vmap(model, (None, 0))
    fast = accelerated(plain) if is_inside else jax.vmap(accelerated(model), (None, 0))
    if backend != "emulated":
        assert links(fast, layers, x) == TWO_LAYERS
    assert_alike(jax.jit(fast)(layers, x), jax.jit(plain)(layers, x), BOUND)


@pytest.mark.parametrize("mapped", ["gain", "o", "gate"])
def test_mapped_parameters(backend, rng, mapped):
    layers, x = layers_of(rng), normal(rng, (2, WIDTH), BF16)

    def results(function):
        def of(one, layers):
            return function([layers[0] | {mapped: one}, layers[1]], x)

        return jax.jit(jax.vmap(of, (0, None)))(stacked(layers)[mapped], layers)

    assert_alike(results(accelerated(model)), results(model), BOUND)


def test_a_result_that_reads_nothing_mapped_is_not_mapped(backend, rng):
    def function(p, x, steering):
        h = rms_norm(x @ p["o"].T, p)
        return h @ p["k"].T, h @ p["q"].T + steering

    args = layers_of(rng)[0], normal(rng, (2, WIDTH), BF16), normal(rng, (3, 2, WIDTH), BF16)
    functions = accelerated(function), function
    ours, theirs = (jax.jit(jax.vmap(f, (None, None, 0), (None, 0)))(*args) for f in functions)
    assert_alike(ours, theirs, BOUND)


def test_values_from_inside_a_chain_may_be_read(backend, rng):
    def function(layers, x):
        seen = []

        def norm(x, p):
            factor = lax.rsqrt(jnp.square(x.astype(F32)).mean(-1, keepdims=True) + 1e-6)
            out = (x * factor * p["gain"]).astype(BF16)
            seen.extend([jnp.sin(x / 64), factor, out])
            return out

        return model(layers, x, norm=norm), seen

    fast, args = accelerated(function), (layers_of(rng), normal(rng, (2, WIDTH), BF16))
    if backend != "emulated":
        assert links(fast, *args) == TWO_LAYERS
    assert_alike(fast(*args), jax.jit(function)(*args), BOUND)


@pytest.mark.parametrize(
    "look",
    [
        lambda x: x[::-1],
        lambda x: x.reshape(WIDTH, 2).T,
        lambda x: x.astype(F16).astype(BF16),
        lambda x: x + jnp.roll(x, 1, 0),
    ],
)
def test_another_operation_ends_a_chain(backend, rng, look):
    function = functools.partial(model, look=look)
    fast, args = accelerated(function), (layers_of(rng), normal(rng, (2, WIDTH), BF16))
    if backend != "emulated":
        assert links(fast, *args) == [4, 6]
    assert_alike(fast(*args), jax.jit(function)(*args), BOUND)


@pytest.mark.parametrize("is_ours", [False, True])
def test_an_ungated_erf_gelu_leaves_the_rest_chained(rng, is_ours):
    def function(p, x):
        if is_ours:
            x = jaxgemm.mlp(x, None, p["up"], p["down"], activation="gelu_exact")
        else:
            x = jax.nn.gelu(x @ p["up"], approximate=False) @ p["down"]
        h = rms_norm(x, p)
        return [h @ p[name].T for name in "qkv"]

    args = layers_of(rng)[0], normal(rng, (2, WIDTH), BF16)
    assert links(accelerated(function), *args) == [4]


def test_effects_keep_their_order(rng):
    def function(layers, x):
        total = jax.new_ref(jnp.zeros(x.shape, F32))

        def norm(x, p):
            total[...] = total[...] / 2 + x
            return rms_norm(x, p)

        return model(layers, x, norm=norm), total[...]

    args = layers_of(rng), normal(rng, (2, WIDTH), BF16)
    assert_alike(accelerated(function)(*args), jax.jit(function)(*args), BOUND)


def test_a_gradient_inside(backend, rng):
    function = jax.grad(lambda layers, x: model(layers, x).astype(F32).sum(), 1)
    args = layers_of(rng)[:1], normal(rng, (2, WIDTH), BF16)
    assert_alike(accelerated(function)(*args), jax.jit(function)(*args), BOUND)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_a_gradient_sees_no_chain(h100, monkeypatch, rng, wrap):
    def build():
        return with_gradients(accelerated(functools.partial(model, block=wrap(block))), 0)

    args = layers_of(rng), normal(rng, (2, WIDTH), BF16)
    assert_runs_as_without_chains(monkeypatch, build, *args)


def test_derivatives(rng):
    layers, x = layers_of(rng)[:1], normal(rng, (2, WIDTH), BF16)

    def results(f):
        gradient = jax.grad(lambda layers: f(layers, x).astype(F32).sum())(layers)
        return gradient, jax.jvp(functools.partial(f, layers), [x], [x[::-1]])

    ours, theirs = (jax.jit(results, static_argnums=0)(f) for f in (accelerated(model), model))
    assert_alike(ours, theirs, BOUND)


@pytest.mark.parametrize(
    "case", ["dense", "rows", "hidden rows", "recipe", "where", "a100", "mesh", "shardings"]
)
def test_what_does_not_match_runs_as_it_did(h100, monkeypatch, rng, case):
    layers, x = layers_of(rng), normal(rng, (17 if case == "rows" else 8, WIDTH), BF16)
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    rows = NamedSharding(mesh, PartitionSpec("x"))
    if case == "a100":
        gpus.pretend(monkeypatch, gpus.A100)
    elif case == "mesh":
        layers = jax.device_put(layers, NamedSharding(mesh, PartitionSpec()))
        x = jax.device_put(x, rows)
    elif case == "shardings":
        layers, x = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (layers, x))

    def where(path, _):
        answers = {"dense": True, "recipe": "mxfp8", "where": path[-1] == "q" and "dense"}
        return answers.get(case, "dense")

    def build():
        fast = jaxgemm.accelerate(model, where=where)
        if case == "hidden rows":
            return lambda layers, x: jax.vmap(jax.jit(fast), (None, 0))(layers, jnp.stack([x] * 9))
        return jax.jit(fast, out_shardings=rows) if case == "shardings" else fast

    assert_runs_as_without_chains(monkeypatch, build, layers, x)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_mesh_of_one_device_is_chained(backend, rng, is_mapped):
    mesh = jax.make_mesh((1,), ("x",), (AxisType.Auto,), devices=jax.devices()[:1])
    args = layers_of(rng)[:1], normal(rng, (2, WIDTH), BF16)
    args = jax.device_put(args, NamedSharding(mesh, PartitionSpec()))
    fast = jax.vmap(accelerated(model), (None, 0)) if is_mapped else accelerated(model)
    with jax.set_mesh(mesh):
        if backend != "emulated":
            assert links(fast, *args) == [4, 4]
        assert_alike(jax.jit(fast)(*args), jax.jit(model)(*args), BOUND)


def test_an_outer_transformation_sees_each_product(rng):
    layers, x = layers_of(rng), normal(rng, (2, WIDTH), BF16)
    inner = accelerated(model)
    inner(layers, x)
    small = jaxgemm.quantize_weights(inner, layers, x, format="mxfp4")
    assert isinstance(small[1]["down"], jaxgemm.ScaledArray)
    assert links(accelerated(inner), small, x) == TWO_LAYERS


def test_an_export_with_a_symbolic_batch(rng):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {WIDTH}"), BF16)
    fast = jax.jit(jax.vmap(accelerated(model), (None, 0)))
    exported = jax.export.export(fast, platforms=["cpu"])(layers_of(rng), x)
    assert exported.out_avals[0].shape == x.shape


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "rows"), [(None, 4), ("int4_1x128", 4), ("mxfp4", 16)])
def test_the_same_bits_on_every_run_with_and_without_graphs(rng, format, rows):
    """The inputs alternate, so that a link which read too early would see the other's values."""
    layers, inputs = layers_of(rng) * 2, normal(rng, (2, rows, WIDTH), BF16)
    if format:
        layers = jaxgemm.quantize_weights(model, layers, inputs[0], format=format)
    first = None
    for options in ({"xla_gpu_enable_command_buffer": ""}, {"xla_gpu_graph_min_graph_size": 1}):
        run = jax.jit(accelerated(model), compiler_options=options)
        outs = jnp.stack([run(layers, x) for x in list(inputs) * 50]).reshape(50, -1)
        first = outs[0] if first is None else first
        assert np.isfinite(np.asarray(first, np.float32)).all() and (outs == first).all()
