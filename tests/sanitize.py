"""Runs every family of kernels once, on awkward sizes. `make sanitize` runs it under each tool.

Name kernels, or keys of OTHERS, to run only these.
"""

import functools
import itertools
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._api.recipes import RECIPES
from jaxgemm._cuda import lower
from jaxgemm._cuda.families import family_of
from jaxgemm._cuda.plan import pieces
from jaxgemm._cuda.plan.problem import Choice, Problem
from jaxgemm._cuda.plan.table import all_kernels, kernel_table
from jaxgemm._program.conversions import AS_STORED, BOTH, Affine, QuantizeAndSum
from jaxgemm._program.gating import Gating
from tests import gpus
from tests.csrc import test_einsum, test_norm, test_unsorted
from tests.csrc import test_layer_steps as layer_steps
from tests.csrc import test_mirroring as mirroring
from tests.einsums import Case, force_tiling
from tests.families import (
    FAMILIES,
    PERSISTENT,
    STEP_KERNELS,
    always_gather,
    force,
    host_operand,
    names_in,
    one_kernel_of_each_family,
    precision_for,
    sorts,
    tile_of,
)
from tests.layers.loss_reference import cross_entropy
from tests.reference import BF16, F32, FORMATS, TF32, assert_close, to_float64
from tests.transform import test_chains

IS_INITCHECK = os.environ.get("SANITIZER") == "initcheck"


def product(rng, name):
    kernel = kernel_table()[name]
    # initcheck does not see TMA's stores. An odd width avoids them where the MX guard reads them.
    m, n = kernel.tile_m + 3, kernel.tile_n + 8 + (kernel.family == "fp8")
    if IS_INITCHECK and kernel.family == "tiny":  # The bias must not end in a short copy.
        n += -n % 4
    family, step = FAMILIES[kernel.family], tile_of(name).tile_k if name in PERSISTENT else 64
    k = 13 * step + 32 + ("skewed" in name)  # More steps than stages.
    a, b = host_operand(rng, (m, k), family.a), host_operand(rng, (n, k), family.b)
    bias = host_operand(rng, (n,), family.sums)
    choices = [Choice(name), Choice(name, *[1 + (name in PERSISTENT)] * 2, splits=2)]
    # Stream-K's flags are right whatever their memory held before, but initcheck reports the read.
    if kernel.family == "half_streamk" and not IS_INITCHECK:
        choices.append(Choice(name, 2, 1, splits=3))
    for choice in (x for x in choices if family_of(name).takes(Problem(1, m, n, k, 1, 1, 4), x)):
        options = {"kernel": name, "precision": family.precision, "transpose_b": True}
        gemm = functools.partial(jaxgemm.gemm, preferred_element_type=family.sums, **options)
        with pytest.MonkeyPatch.context() as patch, precision_for(family):
            force(patch, choice)
            out = jax.jit(gemm)(a, b, bias=bias)
        assert_close(out, to_float64(a) @ to_float64(b.mT) + bias, family.bound)


def axpy(x, w):
    return jaxgemm.axpy(2.0, x[:, :33], x[:, :33])


def conversions(x, w):
    pairs = itertools.product([*FORMATS, "fp8_row"], (-1, -2))
    return [jaxgemm.dequantize(jaxgemm.quantize(x, format, axis=axis)) for format, axis in pairs]


def quantized_integers(x, w):
    pairs = itertools.product(["int4_1x32", "int8_row"], (-1, -2))
    # XLA cuts the padding off int4 by updating words of its result, which initcheck reports.
    cut = w[:, :144, :48] if IS_INITCHECK else w[:, :157, :71]
    quantize = functools.partial(jaxgemm.quantize, cut, zero_points=True)
    return [quantize(format, axis=axis) for format, axis in pairs]


def gradients(product, x, w):
    """With no sum of the result, which would read TMA's stores."""
    out, pull_back = jax.vjp(product, x, w)
    return out, pull_back(jnp.ones(out.shape, out.dtype))


def training(x, w):
    dots = map(jaxgemm.quantized_dot_general, ("fp8_block", "mxfp8"))
    dimensions = ((1,), (0,)), ((), ())
    return [gradients(lambda x, w, dot=dot: dot(x, w, dimensions), x, w[0]) for dot in dots]


def prologues(x, w):
    """Every term, for each example too, a bare cast, and a bias's gradient."""
    x, rows = jnp.tile(x, (2, 1))[:144], jnp.ones((144, 1))
    affines = Affine(BF16, rows, rows, x[:1], x[:3].astype(F32)), Affine(F32, gain=x[:9])
    ops = [RECIPES["fp8_block"].rows(x, BOTH).replace(affine=each) for each in affines]
    ops.append(RECIPES["mxfp8"].weight(w.mT.astype(F32), AS_STORED).replace(affine=Affine(BF16)))
    ops.append(QuantizeAndSum(RECIPES["fp8_block"].rows(x[:139, :150], BOTH)))
    return list(map(lower.on_gpu(), ops))


def grouped(x, w):
    sizes = jnp.array([70, 0, 1, 60])
    return gradients(lambda x, w: jaxgemm.ragged_dot(x, w, sizes), x, w)


def guard(x, w):
    """One wild row, so that the MX guard's exact route runs too."""
    a = jaxgemm.quantize(x.at[3, 5].set(1e9), "mxfp8")
    b = jaxgemm.quantize(x[1:].at[:, 5].set(0), "mxfp4")
    return jaxgemm.matmul(a, b.mT, kernel="sm90_fp8_128x128")


def split_float32(x, w):
    """Odd sizes in both layouts, a K that spans a cluster, and one wild row for the repair."""
    a = jnp.tile(x.astype(F32), 5)[:67, :791].at[3, 5].set(1e15)
    b = a[4:].T.at[5].set(0)
    precisions = {"sm80_one_part_128x128": None, "sm80_two_parts_128x64": "highest"}
    precisions |= {"sm90_one_part_128x128": None, "sm90_two_parts_128x64": "highest"}
    # initcheck does not see TMA's stores, but with rows of an odd length there are none.
    return [jaxgemm.matmul(a, b, precision=p, kernel=name) for name, p in precisions.items()]


def split_complex(x, w):
    """Each real form in both layouts, and one wild row, so that the repair stores them."""
    a = (x[:67, :45].astype(F32) * (1 + 2j)).at[3, 5].set(1e15)
    b = a[4:].at[:, 5].set(0)
    options = {"precision": "highest", "kernel": "sm90_two_parts_128x64"}
    gemm = functools.partial(jaxgemm.gemm, **options)
    return [
        gemm(a, b.conj(), transpose_b=True),
        gemm(jnp.array(a.T), jnp.array(b.T), transpose_a=True),
        gemm(a.real, b, transpose_b=True),
    ]


def unaligned(x, w):
    """Every kind of operand, ending in the middle of a word."""
    names = ["sm90_vector_1x8", "sm90_light_64x64", "sm90_half_64x64"]
    # initcheck counts the zeros that fill a short cp.async as bytes read.
    names += ["sm80_small_16x16"] * (not IS_INITCHECK)
    pairs = [(w, name) for name in names + ["sm90_half_skewed_16x64"] * (not IS_INITCHECK)]
    for format in ("mxfp4", "fp8_1x128"):
        pairs += [(jaxgemm.quantize(w.T, format).mT, name) for name in names]
    return [jaxgemm.matmul(x, b, kernel=name) for b, name in pairs]


def integers(x, w):
    """With zero points, prepared or not, on every route."""
    outs = []
    for format in ("int4_1x32", "int4_1x128", "int8_row"):
        q = jaxgemm.quantize(w[0].T, format, zero_points=True)
        routes = [(x, f"sm90_integers{format[3]}_16x64"), (x, "sm90_half_64x64")]
        routes.append((x, f"sm80_weights{format[3]}_16x32"))
        if format == "int4_1x128":
            names = "sm90_fp8_integers4_128x128", "sm90_fp8_rows_128x128"
            routes += [(jaxgemm.quantize(x, "fp8_1x128"), name) for name in names]
        for (a, name), b in itertools.product(routes, (q, jaxgemm.prepare(q))):
            outs.append(jaxgemm.matmul(a, b.mT, kernel=name))
    return outs


def shifted_weights(x, w):
    """One wild scale, so that a warpgroup goes on a block at a time, in both orders of codes."""
    x = jnp.tile(x, 7)
    q = jaxgemm.quantize(x.at[3, 700].set(1e9), "mxfp4")
    formats = {"sm90_fp8_weights4_128x128": "fp8_1x128"}
    formats |= dict.fromkeys(names_in("fp8_row_weights4"), "fp8_row")
    return [
        jaxgemm.matmul(jaxgemm.quantize(x, format), form.mT, kernel=name)
        for name, format in formats.items()
        for form in (q, jaxgemm.prepare(q))
    ]


def long_rows(x, w):
    """A block takes each row, and the longest do not fit in its registers."""
    return [jaxgemm.quantize(jnp.tile(x[:rows], n), "fp8_row") for rows, n in ((136, 7), (2, 210))]


def layers(x, w):
    """The chained call, and the passes of training in FP8."""
    x, weights = jnp.tile(x, (8, 1))[:1030], (jnp.tile(w[0], 8)[:, :512],) * 2
    weights += (weights[0].T,)
    small = [jaxgemm.prepare(jaxgemm.quantize(w, "mxfp4", axis=-2)) for w in weights]
    layer = functools.partial(jaxgemm.mlp, recipe="fp8_block")

    def without_gate(x, w):
        return layer(x, None, *w[1:], biases=(None, w[0][0], None))

    trained = (gradients(f, x, weights) for f in (lambda x, w: layer(x, *w), without_gate))
    return jaxgemm.mlp(x[:5], *small), *trained


def experts(x, w):
    """Training, with rows gathered or in FP8, and serving."""
    x, weights = jnp.tile(x, (8, 1))[:530], (w, w, w.mT)
    chosen = (jnp.arange(2 * len(x)).reshape(-1, 2) ** 2) % 7 - 1

    def layer(x, weights, recipe=None):
        biases = [each[:, 0] for each in weights]
        return jaxgemm.moe(x, chosen, x[:, :2], *weights, biases=biases, recipe=recipe)

    in_fp8 = functools.partial(layer, recipe="fp8_block")
    wide = jnp.tile(w, 6)[..., :384]  # Only such experts get their weights' gradients in FP8.
    trained = (gradients(in_fp8, x, each) for each in (weights, (wide, wide, wide.mT)))
    return gradients(layer, x, weights), *trained, in_fp8(x, weights)


def loss(x, w):
    """An odd vocabulary, ignored tokens and the argmax, in bf16 and in FP8."""
    x, head = jnp.tile(x, (8, 1))[:1030], jnp.tile(w[0] / 8, 180)[:, :12541]
    labels = jnp.arange(len(x)) ** 2 % 13000 - 5

    def mean(x, head, recipe):
        options = {"recipe": recipe, "finds_argmax": True, "softcap": 9.0 if recipe else None}
        return cross_entropy(x, head, labels, reduction="mean", **options)

    step = jax.value_and_grad(mean, (0, 1), has_aux=True)
    return [f(x, head, recipe) for f in (step, mean) for recipe in (None, "fp8_block")]


def as_on_an_a100(x, w):
    """`other` plans this for one."""
    small = jaxgemm.prepare(jaxgemm.quantize(w, "nvfp4", axis=-2))
    return grouped(x, w), jaxgemm.ragged_dot(x[:40], small, jnp.array([17, 0, 1, 9])), experts(x, w)


def with_step(rng, name):
    rows, cols = all_kernels()[name][-2:]
    for choice in (
        Choice(name),
        Choice(name, 2, 2, splits=1 + layer_steps.splits_k(name)),
    ):
        layer_steps.check(
            choice, layer_steps.case(rng, name, Gating("silu"), rows + 3, cols + 8, 1696)
        )


def without_step(rng, name):
    for choice in (Choice(name), Choice(name, 2, 2, splits=1 + layer_steps.splits_k(name))):
        layer_steps.check(choice, layer_steps.without_step(rng, name, 259, 131, 1696))


def mirrored(rng, name):
    for choice in mirroring.schedules(name)[::2]:
        dtype = mirroring.dtypes_of(name)[1]
        mirroring.check(rng, choice, (2, 328, 1000), dtype, dtype, ("c",))


def mirror_pass(x, w):
    """One matrix of several squares, and a batch of tiny ones."""
    promised = functools.partial(jaxgemm.gemm, symmetric=True, kernel="sm80_half_64x64")
    return [promised(a, a.mT[..., ::-1]) for a in (x[:133], w[:, :5])]


def einsum(rng, name):
    """Both kinds of core, with each width of copy."""
    sizes = itertools.product((False, True), ((BF16, 40), (BF16, 38), (BF16, 37), (F32, 38)))
    for uses_mma, (dtype, m) in sizes:
        case = Case("kbm,nkb->mbn", {"b": 6, "k": 150, "m": m, "n": 3}, dtype, bound=TF32)
        with pytest.MonkeyPatch.context() as patch:
            force_tiling(
                patch, lambda xs, of=uses_mma: next(x for x in xs if x.core.uses_mma == of)
            )
            test_einsum.check(case, rng)


def permuting(rng, name):
    with pytest.MonkeyPatch.context() as patch:
        force(patch, Choice(test_einsum.PERMUTING[0]))
        test_einsum.check(Case("abc,ade->bdce", {"a": 900, "b": 7, "c": 24, "d": 5, "e": 40}), rng)


def norms(rng, name):
    for case in test_norm.CASES:
        test_norm.check(rng, *case)


def chains(rng, name):
    """Norms between products of dense and of quantized weights."""
    layers, x = test_chains.layers_of(rng), host_operand(rng, (13, test_chains.WIDTH), BF16)
    how = {"format": "int4_1x128", "zero_points": True}
    layers[1:] = jaxgemm.quantize_weights(test_chains.model, layers[1:], x, **how)
    fast = test_chains.accelerated(test_chains.model)
    out = jax.jit(fast, compiler_options={"xla_gpu_enable_command_buffer": ""})(layers, x)
    assert np.isfinite(to_float64(out)).all()


def unsorted(rng, name):
    """Each decoder and layout, and then more steps than a ring has slots, in several passes."""
    kinds = [*test_unsorted.KINDS[:8], "int4_1x32", "int8_row"]
    # initcheck counts the zeros that fill a short cp.async as bytes read.
    count = 16 if IS_INITCHECK else 3
    cases = [((2, 3, count, 160, 96, 40 + (i > 0)), kind) for i, kind in enumerate(kinds)]
    cases += [((8, 4, count, 6176, 288, 40), kind) for kind in (kinds[0], "fp8_128x128")]
    with pytest.MonkeyPatch.context() as patch:
        sorts(patch, False)
        for variant, (sizes, kind) in enumerate(cases):
            recipe = "fp8_block" if kind in ("nvfp4", "fp8_128x128") else None
            options = {"xla_gpu_enable_command_buffer": ""}
            test_unsorted.check(rng, sizes, (kind, kind), variant, recipe, **options)


def small_matrices(x, w):
    """Each layout has its own loads. An epilogue, sharing and a long K take the longer instance."""
    # initcheck counts the zeros that fill a short cp.async as bytes read.
    w, tiny = (w[:, :24, :40], w[:, :5, :8]) if IS_INITCHECK else (w[:, :20, :36], w[:, :5, :7])
    square = w[..., : w.shape[1]]
    pairs = [(x, x.mT) for x in (w, w.astype(F32), tiny)] + [(w.mT, w), (square, w)]
    pairs += [(w[0], w.mT), (jnp.tile(w, 40), jnp.tile(w, 40).mT)]
    outs = []
    for name in ("sm80_small_16x16", "sm80_small_48x24", "sm80_tiny_3x3"):
        outs += [jaxgemm.matmul(a, b, kernel=name) for a, b in pairs]
        outs.append(jaxgemm.gemm(square, w, w, alpha=2.0, bias=w[0, 0], kernel=name))
    return outs


def many_tiles(x, w):
    """More than there are blocks, so that stores overlap the next tile's steps."""
    a, b = (jnp.tile(part, (300, 1, 1)) for part in (x[:96, :72], w[0, :72]))
    names = "sm90_half_swapped_80x128", "sm90_pingpong_128x128"
    outs = [jaxgemm.matmul(a, b, kernel=name) for name in names]
    return [*outs, jaxgemm.gemm(a, b, a.astype(F32), kernel=names[1])]


_OTHERS = (
    axpy,
    conversions,
    quantized_integers,
    training,
    prologues,
    grouped,
    guard,
    split_float32,
    split_complex,
    unaligned,
    integers,
    shifted_weights,
    long_rows,
    layers,
    experts,
    loss,
    as_on_an_a100,
    small_matrices,
    many_tiles,
    mirror_pass,
)
OTHERS = {function.__name__: function for function in _OTHERS}


def other(rng, name):
    shapes = [(3, 157), (157, 71)] if name == "unaligned" else [(136, 160), (4, 160, 72)]
    x, w = (host_operand(rng, shape, BF16) for shape in shapes)
    program = jax.jit(OTHERS[name], compiler_options={"xla_gpu_enable_command_buffer": ""})
    with pytest.MonkeyPatch.context() as patch:
        if name == "as_on_an_a100":
            gpus.pretend(patch, gpus.A100)
        results = program(x, w)
    for leaf in jax.tree.leaves(results):
        assert np.isfinite(to_float64(leaf)).all()


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    always_gather(pytest.MonkeyPatch())
    steps = {all_kernels()[name].family: name for name in reversed(STEP_KERNELS)}.values()
    # A layer's passes, and the sum of pieces, read TMA's stores, which initcheck does not see.
    unseen = ("layers", "experts", "loss", "chains") * IS_INITCHECK
    if not unseen:
        pieces._LEAST_WORK = 0
    others = [name for name in (*OTHERS, "norms", "chains", "unsorted") if name not in unseen]
    runs = dict.fromkeys(OTHERS, other) | dict.fromkeys(STEP_KERNELS, with_step)
    runs |= dict.fromkeys(layer_steps.WITHOUT_STEP, without_step)
    runs |= dict.fromkeys(mirroring.MIRRORING, mirrored)
    runs |= {"einsum": einsum, "permuting": permuting, "norms": norms, "chains": chains}
    runs["unsorted"] = unsorted
    for name in sys.argv[1:] or [
        *one_kernel_of_each_family(),
        *steps,
        *layer_steps.WITHOUT_STEP,
        *{all_kernels()[name].family: name for name in mirroring.MIRRORING}.values(),
        *others,
        "einsum",
        "permuting",
    ]:
        runs.get(name, product)(rng, name)
        print(name, "ran", flush=True)
