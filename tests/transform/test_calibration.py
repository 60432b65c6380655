"""`quantize_weights(calibration=)`: what it gains, and that each matrix gets its own inputs."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgemm
import jaxgemm.flax
from jaxgemm._transform.calibration import fitting, passes
from jaxgemm._transform.calibration.batches import checked_batches
from jaxgemm._transform.calibration.recording import Moments
from tests.meshes import Auto, Explicit, cpu_mesh, on_host
from tests.reference import BF16, EACH_KIND_OF_FORMAT, same_bits
from tests.transform.helpers import decoded, quantized, weights

D = 64
INT4 = {"format": "int4_1x32", "zero_points": True}


def correlated(rng, rows, width=D, rank=6):
    """Rows near a subspace, into whose complement calibration can move the error."""
    x = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, width)) / rank**0.5
    return (x + 0.02 * rng.normal(size=x.shape)).astype(np.float32)


def product(w, x):
    return x @ w


def distance(function, params, small, *data):
    run = jax.jit(function)
    exact, ours = (np.float64(run(p, *data)) for p in (params, decoded(small, params)))
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


def gain(function, params, batches, held_out, **options):
    """The calibrated error over the rounded one."""
    rounded, fitted = (
        quantized(function, params, *held_out, calibration=x, **(options or INT4))
        for x in (None, iter(batches))
    )
    assert jax.tree.structure(fitted) == jax.tree.structure(rounded)
    assert [*map(jax.typeof, jax.tree.leaves(fitted))] == [
        *map(jax.typeof, jax.tree.leaves(rounded))
    ]
    ours, theirs = (distance(function, params, x, *held_out) for x in (fitted, rounded))
    return ours / theirs


@pytest.fixture
def recorded(monkeypatch):
    """`recorded(function, params, *batches)` gives each weight's moments, and fits nothing."""
    sums = {}

    def keep(statistic, pool, number, budget):
        matrices, places = passes._held(statistic, pool, number)
        for matrix, place in zip(matrices, places, strict=True):
            sums.setdefault("+".join(sorted(map(str, statistic.fits))), {})[matrix] = pool.sums[
                place
            ]
        return ()

    def run(function, params, *batches):
        sums.clear()
        with jax.default_matmul_precision("highest"):
            quantized(function, params, *batches[0], format="mxfp8", calibration=batches)
        return {name: np.stack([x[i] for i in range(len(x))]) for name, x in sums.items()}

    monkeypatch.setattr(passes, "_fit_statistic", keep)
    return run


def assert_moments(actual, **rows):
    assert actual.keys() == rows.keys()
    for name, each in rows.items():
        expected = np.stack([np.float64(x).T @ np.float64(x) for x in each])
        np.testing.assert_allclose(actual[name], expected, atol=2e-3 * np.abs(expected).max())


@pytest.mark.parametrize("format", EACH_KIND_OF_FORMAT)
def test_each_kind_of_format_gains_on_other_inputs(rng, format):
    w, x = weights(rng, w=(150, 40))["w"], correlated(rng, 1200, 150)
    options = {"format": format, "zero_points": format == "int4_1x32"}
    assert gain(product, w, [(x[:500],), (x[500:1000],)], (x[1000:],), **options) < 0.5


def test_the_result_runs_and_is_saved_like_any_other(rng, tmp_path):
    def heads(p, x):
        return jnp.einsum("ths,hsd->td", jnp.einsum("td,dhs->ths", x, p["in"]), p["out"])

    params = weights(rng, BF16, **{"in": (D, 4, 16), "out": (4, 16, D)})
    x = jnp.asarray(correlated(rng, 512), BF16)
    small, again = (quantized(heads, params, x, calibration=[(x,)], **INT4) for _ in range(2))
    jaxgemm.save_safetensors(tmp_path / "w.safetensors", small)
    loaded = jaxgemm.load_weights(tmp_path / "w.safetensors", like=small)
    fast = jax.jit(jaxgemm.accelerate(heads))
    same_bits(fast(small, x), fast(loaded, x))
    same_bits(fast(small, x), fast(again, x))
    errors = [
        np.linalg.norm(np.float64(fast(p, x)) - np.float64(heads(params, x)))
        for p in (small, quantized(heads, params, x, **INT4))
    ]
    assert errors[0] < 0.5 * errors[1]


def test_it_rounds_as_gptq_does(rng):
    """The textbook form, with the inverse of H, in float64."""
    w, x = np.float32(rng.normal(size=(8, 100))), correlated(rng, 400, 100, 30)
    rounded = jaxgemm.quantize(w, "int4_row")
    with jax.default_matmul_precision("highest"):
        hessian = fitting.hessian_of(Moments(jnp.asarray(x.T @ x), jnp.float32(400)))
        ours = fitting.fitted(jnp.asarray(w), rounded._blocks, hessian)
    upper, order, scales = np.float64(hessian.upper), np.asarray(hessian.order), ours.scales[:, 0]
    inverse, left, codes = np.linalg.inv(upper @ upper.T), np.float64(w[:, order]), []
    for k in range(100):
        codes.append(np.clip(np.round(left[:, k] / np.float64(scales)), -8, 7))
        left -= np.outer(left[:, k] - codes[-1] * np.float64(scales), inverse[k] / inverse[k, k])
        inverse -= np.outer(inverse[:, k], inverse[k] / inverse[k, k])
    np.testing.assert_array_equal(np.int8(ours.values)[:, order], np.stack(codes, 1))


def test_a_row_is_not_bent_to_suit_one_huge_token(rng):
    """A language model's first token meets its largest weight so, and both are outliers."""
    w, (x, others) = np.float32(0.2 * rng.normal(size=(D, 8))), rng.normal(size=(2, 4096, D))
    w[0, 0], x[0] = 5.78, 100 * rng.normal(size=D)
    x[0, 0] = 3000
    others[:, 0] = 0
    batches, held_out = [(np.float32(x),)], (np.float32(others),)
    assert gain(product, w, batches, held_out, format="mxfp8") < 1.2


def layer(x, w):
    return jnp.tanh(x @ w)


def scanned(p, x, body=layer, **options):
    return lax.scan(lambda x, w: (body(x, w), None), x, p["w"], **options)[0]


def nested(p, x):
    def outer(x, w):
        return scanned({"w": w}, x), None

    return lax.scan(outer, x, p["w"].reshape(2, 2, D, D))[0]


def looped(p, x):
    def step(state):
        return state[0] + 1, layer(state[1], p["w"][state[0]])

    return lax.while_loop(lambda state: state[0] < 4, step, (0, x))[1]


def branching(x, w):
    return lax.cond(x.sum() < 1e9, layer, lambda x, w: (2 * x) @ w, x, w)


with_rule = jax.custom_vjp(layer)
with_rule.defvjp(lambda x, w: (layer(x, w), None), lambda *_: (None, None))
STACKS = {
    "scan": scanned,
    "reversed": lambda p, x: scanned(p, x, reverse=True),
    "nested": nested,
    "indexed": lambda p, x: functools.reduce(layer, (p["w"][i] for i in range(4)), x),
    "unstacked": lambda p, x: functools.reduce(layer, jnp.unstack(p["w"].astype(x.dtype)), x),
    "while": looped,
    "cond": functools.partial(scanned, body=branching),
    "checkpoint": functools.partial(scanned, body=jax.checkpoint(layer)),
    "custom_vjp": functools.partial(scanned, body=with_rule),
    "vmap": lambda p, x: jax.vmap(lambda row: scanned(p, row))(x),
    "on the left": functools.partial(scanned, body=lambda x, w: jnp.tanh(w.T @ x.T).T),
    "ours": functools.partial(scanned, body=lambda x, w: jnp.tanh(jaxgemm.matmul(x, w))),
}


@pytest.mark.parametrize("name", STACKS)
def test_each_layer_of_a_stack_gets_its_own_inputs(rng, recorded, name):
    params, x = weights(rng, w=(4, D, D)), correlated(rng, 48)
    order, inputs, rows = (3, 2, 1, 0) if name == "reversed" else range(4), {}, x
    for index in order:
        inputs[index], rows = rows, np.tanh(rows @ np.float64(params["w"][index]))
    found = recorded(STACKS[name], params, (x[:24],), (x[24:],))
    assert_moments(found, w=[inputs[i] for i in range(4)])


def test_weights_share_the_moments_of_one_input_only_if_they_do_in_every_batch(rng, recorded):
    def attention(p, x, context):
        context = x if context is None else context
        return (x @ p["q"]).sum() + (context @ p["k"] * (context @ p["v"])).sum()

    params, (x, y) = (
        weights(rng, q=(D, 8), k=(D, 8), v=(D, 8)),
        correlated(rng, 40).reshape(2, 20, D),
    )
    assert_moments(recorded(attention, params, (x, None)), **{"k+q+v": [x]})
    found = recorded(attention, params, (x, None), (x[:5], y))
    assert_moments(found, q=[np.vstack([x, x[:5]])], **{"k+v": [np.vstack([x, y])]})


def test_slices_and_orders_of_the_summed_axes(rng, recorded):
    def function(p, x):
        halves = x[:, :32] @ p["cut"][32:] + (2 * x[:, 32:]) @ p["cut"][:32]
        return halves + jnp.einsum("tsh,hsd->td", x.reshape(-1, 16, 4), p["heads"])

    params, x = weights(rng, cut=(D, 8), heads=(4, 16, 8)), correlated(rng, 20)
    cut = np.block([[0 * x[:, :32], x[:, :32]], [2 * x[:, 32:], 0 * x[:, :32]]])
    heads = x.reshape(-1, 16, 4).swapaxes(1, 2).reshape(-1, D)
    assert_moments(recorded(function, params, (x,)), cut=[cut], heads=[heads])


@pytest.mark.parametrize("ragged_dot", [lax.ragged_dot, jaxgemm.ragged_dot], ids=["jax", "ours"])
def test_each_expert_gets_its_own_rows(rng, recorded, ragged_dot):
    params, x = weights(rng, w=(4, D, 8)), correlated(rng, 700)
    x[690:] = np.nan  # These rows are in no group.
    found = recorded(
        lambda p, *data: ragged_dot(data[0], p["w"], data[1]),
        params,
        (x, np.int32([3, 0, 600, 87])),
    )
    assert_moments(found, w=np.split(x[:690], [3, 3, 603]))


def test_experts_on_a_batch_axis(rng, recorded):
    params, x = weights(rng, w=(D, 3, 8)), correlated(rng, 30).reshape(10, 3, D)
    found = recorded(lambda p, x: jnp.einsum("ted,def->tef", x, p["w"]), params, (x,))
    assert_moments(found, w=x.swapaxes(0, 1))


def test_the_hidden_rows_of_fused_layers(rng, recorded):
    shapes = {"gate": (3, D, D), "up": (3, D, D), "down": (3, D, D)}
    params, x = weights(rng, BF16, **shapes), jnp.asarray(correlated(rng, 40), BF16)
    experts, scores = np.int32(rng.integers(3, size=(40, 1))), np.float32(rng.random((40, 1)))
    gate, up = (np.float64(x) @ np.float64(params[name]) for name in ("gate", "up"))
    hidden, picks = np.maximum(gate, 0) * up, [experts[:, 0] == e for e in range(3)]

    def moe(p, *data):
        return jaxgemm.moe(*data, p["gate"], p["up"], p["down"], activation="relu")

    def mlps(p, x):
        def mlp(own):
            return jaxgemm.mlp(
                x, own["gate"], own["up"], own["down"], activation="relu", recipe="mxfp8"
            )

        return lax.map(mlp, p)

    down = [(rows * scores)[pick] for rows, pick in zip(hidden, picks, strict=True)]
    for found, inputs, last in (
        (recorded(moe, params, (x, experts, scores)), [x[pick] for pick in picks], down),
        (recorded(mlps, params, (x,)), [x] * 3, hidden),
    ):
        expected = np.stack([rows.T @ rows for rows in last])
        np.testing.assert_allclose(found.pop("down"), expected, atol=2e-2 * expected.max())
        assert_moments(found, **{"gate+up": inputs})


def test_an_expert_with_no_tokens_is_rounded_and_passes_change_nothing(rng, monkeypatch):
    def experts(p, x, sizes):
        return lax.map(lambda w: lax.ragged_dot(x, w, sizes), p)

    w, data = weights(rng, w=(2, 3, D, 16))["w"], (correlated(rng, 400), np.int32([200, 0, 200]))
    rounded, whole = (quantized(experts, w, *data, calibration=x, **INT4) for x in (None, [data]))
    same_bits(jaxgemm.dequantize(whole[:, 1]), jaxgemm.dequantize(rounded[:, 1]))
    assert distance(experts, w, whole, *data) < 0.5 * distance(experts, w, rounded, *data)

    sizes, zeros = [], Moments.zeros
    monkeypatch.setattr(Moments, "zeros", lambda *shape: sizes.append(shape) or zeros(*shape))
    monkeypatch.setattr(passes, "memory_budget", lambda _: 2 * 4 * D * D)
    in_passes = quantized(experts, w, *data, calibration=iter([data]), **INT4)
    assert sizes == [(2, D)] * 3
    assert np.mean(jaxgemm.dequantize(in_passes) == jaxgemm.dequantize(whole)) > 0.95


@pytest.mark.parametrize(
    "kind", ["one row", "few rows", "equal rows", "dead inputs", "huge", "tiny"]
)
def test_poor_statistics_do_no_harm_to_other_inputs(rng, kind):
    w, x = weights(rng, w=(D, D))["w"], np.float32(rng.normal(size=(2, 512, D)))
    seen = {
        "one row": x[0] * (np.arange(512) < 1)[:, None],
        "few rows": x[0] * (np.arange(512) < 16)[:, None],
        "equal rows": np.ones_like(x[0]),
        "dead inputs": x[0] * (np.arange(D) % 8 > 0),
        "huge": x[0] * 1e17,
        "tiny": x[0] * 1e-17,
    }[kind].astype(np.float32)
    assert gain(product, w, [(seen,)], (seen / np.abs(seen).max(),)) < 1
    assert gain(product, w, [(seen,)], (x[1],)) < (1.5 if kind == "equal rows" else 1.1)


def test_rows_that_cannot_be_fitted_stay_as_rounding_leaves_them(rng):
    w, x = np.float32(rng.normal(size=(D, D))), correlated(rng, 512)
    w[3, 0], w[5, 1], w[:, 2], w[:, 3] = np.nan, np.inf, 0, w[:, 3] * 5e37
    rounded, fitted, unseen = (
        jaxgemm.dequantize(quantized(product, w, x, calibration=batches, **INT4))
        for batches in (None, [(x,)], [(0 * x,)])
    )
    np.testing.assert_array_equal(fitted[:, :4], rounded[:, :4])
    np.testing.assert_array_equal(unseen, rounded)
    assert np.isfinite(fitted[:, 2:]).all() and (fitted[:, 4:] != rounded[:, 4:]).any(0).all()


def test_weights_in_any_position_beside_quantized_ones(rng):
    def function(x, first, factor, second):
        return factor * (x["rows"] @ first) @ second

    first, second = weights(rng, a=(D, D), b=(D, D)).values()
    first = jaxgemm.quantize(first, "mxfp8", axis=-2)
    x, options = {"rows": correlated(rng, 512)}, {"weights": (1, -1), **INT4}
    batches = [({"rows": x["rows"][:300]}, 2), ({"rows": x["rows"][300:], "more": np.ones(3)}, 3)]
    rounded, fitted = (
        quantized(function, x, first, 1, second, calibration=each, **options)
        for each in (None, batches)
    )
    hidden = x["rows"] @ jaxgemm.dequantize(first)
    assert fitted[0] is first
    ours, theirs = (distance(product, second, each[1], hidden) for each in (fitted, rounded))
    assert ours < 0.5 * theirs


def test_arguments_that_change_in_place(rng, recorded):
    def function(p, x, calls):
        calls[...] += 1
        return x @ p["w"]

    params, x, calls = weights(rng, w=(D, 8)), correlated(rng, 20), jax.new_ref(jnp.zeros(()))

    def refilled(buffer):
        for rows in (x[:10], x[10:]):
            buffer[:] = rows
            yield buffer, calls

    assert_moments(recorded(function, params, *checked_batches(refilled(x[:10].copy()))), w=[x])
    assert calls[...] == 0


def test_float64_and_an_empty_weight(rng):
    def function(p, x):
        return jnp.hstack([x @ p["w"], x @ p["empty"]])

    with jax.enable_x64():
        params = {"w": rng.normal(size=(D, 8)), "empty": np.zeros((D, 0))}
        x = np.float64(correlated(rng, 512))
        assert gain(function, params, [(x,)], (x,)) < 0.5


def test_modules(rng):
    x, key = correlated(rng, 512), jax.random.key(0)
    net = nnx.Sequential(nnx.Linear(D, D, rngs=nnx.Rngs(0)), nnx.BatchNorm(D, rngs=nnx.Rngs(0)))
    dense, linear = linen.Dense(D), eqx.nn.Linear(D, D, key=key)
    variables, fast = dense.init(key, x), jaxgemm.accelerate

    def outputs(**options):
        options = {"format": "mxfp4", **options}
        rows = {"calibration": [(row,) for row in x]} if "calibration" in options else {}
        small = jaxgemm.quantize_weights(net, x, **options)
        assert not small.layers[1].mean[...].any() and not net.layers[1].mean[...].any()
        yield fast(small).layers[0](x)
        yield fast(dense).apply(jaxgemm.quantize_weights(dense, variables, x, **options), x)
        yield jax.vmap(fast(jaxgemm.quantize_weights(linear, x[0], **options | rows)))(x)
        yield jaxgemm.flax.quantize_weights(net, **options, layout=1).layers[0](x)
        module, own = jaxgemm.flax.quantize_weights(dense, variables=variables, **options)
        yield module.apply(own, x)

    exact = [net.layers[0](x), dense.apply(variables, x), jax.vmap(linear)(x)]
    results = outputs(calibration=[(x,)]), outputs(), [*exact, *exact[:2]]
    for fitted, rounded, y in zip(*results, strict=True):
        assert np.linalg.norm(fitted - y) < 0.5 * np.linalg.norm(rounded - y)


@pytest.mark.parametrize("mode", [Auto, Explicit], ids=lambda mode: mode.name)
def test_sharded_weights_keep_their_shardings(rng, mode):
    mesh, w, x = cpu_mesh(mode), on_host(weights(rng, w=(2, D, D))["w"]), correlated(rng, 512)

    def function(w, x):
        return lax.map(lambda own: x @ own, w)

    with jax.set_mesh(mesh):
        args = jax.device_put((w, x), (P(None, None, "y"), P("x")))
        rounded, fitted = (
            quantized(function, *args, calibration=b, **INT4) for b in (None, [args[1:]])
        )
    assert [x.sharding for x in jax.tree.leaves(fitted)] == [
        x.sharding for x in jax.tree.leaves(rounded)
    ]
    ours, theirs = (distance(function, w, on_host(each), x) for each in (fitted, rounded))
    assert ours < 0.5 * theirs


@pytest.mark.parametrize("mode", [Auto, Explicit], ids=lambda mode: mode.name)
def test_moe_with_its_experts_split(rng, recorded, mode):
    def moe(p, *data):
        return jaxgemm.moe(*data, p["gate"], p["up"], p["down"])

    params = on_host(weights(rng, gate=(4, D, D), up=(4, D, D), down=(4, D, D)))
    data = correlated(rng, 40), np.int32(rng.integers(4, size=(40, 2))), np.ones((40, 2), "f")
    expected = recorded(moe, params, data)
    with jax.set_mesh(cpu_mesh(mode)):
        found = recorded(moe, jax.device_put(params, P("y")), jax.device_put(data, P("x")))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-2), found, expected)


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(rng, recorded, check_vma):
    mesh, specs = cpu_mesh(Auto), {"experts": P("y"), "gathered": P("y")}

    @jax.shard_map(
        mesh=mesh, in_specs=(specs, P("y", "x")), out_specs=P("y", "x"), check_vma=check_vma
    )
    def function(p, x):
        whole = lax.all_gather(p["gathered"], "y", tiled=True)
        return lax.map(lambda each: each[0] @ each[1], (x, p["experts"])) + x @ whole

    params = jax.device_put(
        weights(rng, experts=(4, D, 8), gathered=(D, 8)), NamedSharding(mesh, P())
    )
    x = correlated(rng, 40).reshape(4, 10, D)
    assert_moments(recorded(function, params, (x,)), experts=x, gathered=[x.reshape(-1, D)])


def test_errors(rng):
    params, x = {"layers": weights(rng, w=(4, D, D))}, correlated(rng, 8)

    def run(calibration, params=params):
        return quantized(
            lambda p, x: scanned(p["layers"], x), params, x, calibration=calibration, **INT4
        )

    for empty in ([], iter(()), [(x[:0],)]):
        with pytest.raises(ValueError, match="empty, so layers/w has no inputs"):
            run(empty)
    for bad in (np.nan, np.inf, 1e30):
        with pytest.raises(ValueError, match="layers/w, in matrix 0 of 4, are not finite"):
            run([(x,), (np.where(x > 1, np.float32(bad), x),)])
    with pytest.raises(ValueError, match="in matrix 2 of 4"):
        run([(x,)], {"layers": {"w": params["layers"]["w"].at[1, 0, 0].set(np.nan)}})
    for wrong in (x, [x], (x,), 3):
        with pytest.raises(TypeError, match=r"as in `\[\(tokens,\) for"):
            run(wrong)
    with pytest.raises(TypeError, match="batch 1 of `calibration`, whose 2 items"):
        run([(x,), (params, x)])
    for abstract in (
        lambda: run([(x,)], jax.eval_shape(lambda: params)),
        jax.jit(lambda: run([(x + jnp.ones(1),)])),
    ):
        with pytest.raises(TypeError, match="arrays with values"):
            abstract()


def test_it_says_which_weights_it_only_rounds(rng, monkeypatch):
    def function(p, x):
        return x @ (p["scaled"] * x[0, :, None]) + jnp.tile(x, 2) @ p["wide"]

    monkeypatch.setattr(passes, "MOST_INPUTS", D)
    params, x = weights(rng, scaled=(D, 8), wide=(2 * D, 8)), correlated(rng, 8)
    with pytest.warns(UserWarning, match="scaled: no batch gives.*\n  wide: it has 128 inputs"):
        small = quantized(function, params, x, calibration=[(x,)], **INT4)
    jax.tree.map(np.testing.assert_array_equal, small, quantized(function, params, x, **INT4))
