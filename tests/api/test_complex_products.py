"""complex64 through each public product and transformation, and when it stays in XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgemm
from jaxgemm._cuda import library
from jaxgemm._cuda.einsum.offer import einsum_of
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.problem import Choice
from jaxgemm._program.product import Product
from jaxgemm._spec.axes import Axes
from tests import gpus
from tests.families import force
from tests.gpu_compiler import compiled_for_gpu, needs_plugin
from tests.meshes import cpu_mesh, typed_modes
from tests.reference import F32, cuda_text, custom_calls

C64 = np.dtype(np.complex64)
highest = functools.partial(jaxgemm.matmul, precision="highest")


def draw(rng, *shape):
    return rng.standard_normal((*shape, 2), np.float32).view(C64)[..., 0]


def typed(*shape, dtype=C64):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_alike(ours, theirs):
    for actual, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert np.linalg.norm(actual - expected) <= 2e-6 * np.linalg.norm(expected)


def with_gradients(function, *args):
    out, pullback = jax.vjp(function, *args)
    return out, pullback(jnp.full_like(out, 1 - 2j) + out)


def gemm(library, a, b, c, bias, alpha):
    if library is jaxgemm:
        return jaxgemm.gemm(a.conj(), b, c, alpha=alpha, beta=2 - 1j, bias=bias, transpose_a=True)
    return alpha * a.conj().T @ b + (2 - 1j) * c + bias


def ragged_dot(library, a, b):
    if library is jaxgemm:
        return jaxgemm.ragged_dot(a, b.conj(), jnp.array([7, 13]))
    return jnp.concatenate([a[:7] @ b[0].conj(), a[7:] @ b[1].conj()])


def dot_general(library, a, b):
    dimensions = ((0, 2), (2, 1)), ((1,), (0,))
    return (jaxgemm if library is jaxgemm else lax).dot_general(a, b.conj(), dimensions)


PROGRAMS = {
    "hermitian": (lambda np, a: np.matmul(a.conj().T, a), (20, 12)),
    "symmetric": (lambda np, a: np.matmul(a.T, a) + np.matmul(a.conj().T, a.conj()), (20, 12)),
    "conjugated last": (lambda np, a, b: np.matmul(a.T.conj(), b.conj().conj()), (9, 7), (9, 5)),
    "real first": (lambda np, a, b: np.matmul(a.real.T, b), (9, 7), (9, 5)),
    "real second": (lambda np, a, b: np.matmul(a.conj(), b.imag), (2, 7, 9), (9, 5)),
    "vmap": (lambda np, a, b: jax.vmap(np.matmul, (2, None), 1)(a.conj(), b), (7, 9, 3), (9, 5)),
    "einsum": (
        lambda np, a, b, c: np.einsum("aij,jbk,ikc->cba", a, b.conj(), c),
        *((3, 4, 5), (5, 6, 7), (4, 7, 2)),
    ),
    "dot_general": (dot_general, (3, 2, 5, 7), (2, 5, 3, 6)),
    "gemm": (gemm, (9, 7), (9, 5), (7, 5), (5,), ()),
    "ragged_dot": (ragged_dot, (20, 9), (2, 9, 5)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_and_gradients_are_jaxs(backend, monkeypatch, rng, name):
    force(monkeypatch, Choice("sm90_two_parts_128x128"), where=lambda gemm: not gemm.sums_groups)
    program, *shapes = PROGRAMS[name]
    arrays = [draw(rng, *shape) for shape in shapes]
    with jax.default_matmul_precision("highest"):
        functions = (functools.partial(program, library) for library in (jaxgemm, jnp))
        assert_alike(*(jax.jit(with_gradients, static_argnums=0)(f, *arrays) for f in functions))


@typed_modes
@pytest.mark.parametrize("specs", [(P("x", None), P(None, "y")), (P(None, "x"), P("x", None))])
@pytest.mark.hopper
def test_meshes(rng, mode, specs):
    mesh, arrays = cpu_mesh(mode), (draw(rng, 8, 12), draw(rng, 12, 16))
    sharded = [
        jax.device_put(x, NamedSharding(mesh, y)) for x, y in zip(arrays, specs, strict=True)
    ]
    options = {"out_sharding": P("x")} if mesh.explicit_axes else {}
    with jax.set_mesh(mesh):
        ours = jax.jit(
            lambda a, b: with_gradients(lambda a, b: highest(a.conj(), b, **options), a, b)
        )(*sharded)
        large = [jax.ShapeDtypeStruct((2048, 2048), C64, sharding=x.sharding) for x in sharded]
        text = cuda_text(lambda a, b: highest(a.conj(), b, **options), *large)
    assert_alike(
        ours, with_gradients(lambda a, b: jnp.matmul(a.conj(), b, precision="highest"), *arrays)
    )
    assert custom_calls(text) == ["split_gemm"] or "CustomSPMDPartitioning" in text


@pytest.mark.parametrize(("size", "calls"), [("2048", ["split_gemm"]), ("n", [])])
@pytest.mark.hopper
def test_export(rng, size, calls):
    checks = [export.DisabledSafetyCheck.custom_call(library.SPLIT_GEMM)]
    exporter = export.export(jax.jit(highest), platforms=["cuda"], disabled_checks=checks)
    x = typed(*export.symbolic_shape(f"{size}, 2048"))
    exported = export.deserialize(exporter(x, typed(2048, 2048)).serialize())
    assert custom_calls(exported.mlir_module()) == calls


@pytest.mark.hopper
@needs_plugin
@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize(
    "operands",
    [lambda a, b: (a, b), lambda a, b: (a.conj().T, b.T.conj())],
    ids=["plain", "adjoint"],
)
def test_it_is_one_call_in_at_most_twice_the_operands_memory(precision, operands):
    x = typed(4096, 4096)
    program = compiled_for_gpu(
        lambda *xs: jaxgemm.matmul(*operands(*xs), precision=precision), x, x
    )
    assert "fusion" not in program.as_text() and "cublas" not in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes <= 2 * 2 * x.size * C64.itemsize


@pytest.mark.hopper
@pytest.mark.parametrize("order", [1, -1])
def test_a_real_operand_halves_the_depth(order):
    operands = (typed(2048, 2048, dtype=F32), typed(2048, 2048))[::order]
    assert "on 1 x 2048 x 4096 x 2048" in str(jaxgemm.explain(highest, *operands))


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        (typed(128, 128), typed(128, 128), "XLA is as quick"),
        (typed(8192, 8192), typed(8192), "no kernel gains"),
        (*[typed(4096, 4096, dtype=np.complex128)] * 2, "no kernel takes complex128"),
    ],
)
@pytest.mark.hopper
def test_what_would_not_gain_stays_in_xla(a, b, reason):
    with jax.enable_x64():
        assert reason in str(jaxgemm.explain(highest, a, b))


def test_xla_gets_the_conjugates_back(backend, rng):
    a, b = draw(rng, 9, 7), draw(rng, 9, 5)
    assert_alike(jax.jit(lambda a, b: highest(a.conj().T, b.real))(a, b), a.conj().T @ b.real)


def test_a_gpu_without_prices_keeps_xla(monkeypatch):
    gpus.pretend(monkeypatch, gpus.L40S)
    assert custom_calls(cuda_text(highest, typed(4096, 4096), typed(4096, 4096))) == []


def test_the_einsum_kernel_does_not_take_it_for_float64():
    def offer(dtype):
        a, b, axes = (
            typed(64, 64, dtype=dtype),
            typed(64, 64, dtype=dtype),
            Axes((0, 1), (1, 2), (0, 2)),
        )
        return einsum_of(Gemm.of(Product.of(a, b, axes, np.dtype(dtype), lax.Precision.DEFAULT)))

    assert offer(np.float64) and not offer(C64)
