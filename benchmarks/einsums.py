"""Batches of small matrices, and einsums of any axes: their draws and their contenders.

A case has a size for each letter of its subscripts, in the alphabet's order. Its kind is a dtype,
with a precision after it if that is not the default. Its label names how the product is called.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from benchmarks import checks, cublas
from benchmarks.cases import Case
from benchmarks.contenders import COPY, OURS, Contender, jitted, may_yield, normal

CALLS = ("matmul", "einsum", "nested vmap")  # A batch can be called so, besides through "vmap".
_BOUNDS = {
    "bfloat16": checks.BF16_BOUND,
    "float32": 1e-3,
    "float32 highest": 1e-5,
    "float64": 1e-13,
}
_SIDES = (2, 3, 4, 6, 8, 9, 12, 16, 20, 24, 32, 40, 48, 64, 96, 128, 192, 256)
_TINY_AXES = (2, 3, 4, 5)
_AXES = (8, 12, 16, 20, 24, 32, 48, 64, 96, 100, 128, 192, 256, 384, 512, 1024, 4096, 16384, 65536)
_LEAST_BYTES, _MOST_BYTES = 32e6, 256e6  # The operands and the result hold this much together.
_MOST_MULTIPLICATIONS = 5e10
_SAMPLED = 6  # So many indices are checked along each axis of a result.


def draw_batches(
    seed: int = 0, count: int = 60, calls: Sequence[str] = ("vmap",), trains: bool = False
) -> list[Case]:
    """Matrices whose sides are alike. The kinds take turns, and so do the calls."""
    rng = random.Random(seed)

    def case(kind: str, call: str) -> Case:
        centre = rng.randrange(len(_SIDES))
        m, n, k = (rng.choice(_SIDES[max(centre - 2, 0) : centre + 3]) for _ in range(3))
        n = 1 if rng.random() < 0.2 else n
        size = _LEAST_BYTES * (_MOST_BYTES / _LEAST_BYTES) ** rng.random()
        batch = round(size / ((m * k + k * n + m * n) * _dtype(kind).itemsize))
        if call == "nested vmap":
            sizes, subscripts = (5, -(-batch // 5), m, n, k), "abmz,abzn->abmn"
        else:
            sizes, subscripts = (batch, m, n, k), "bmz,bzn->bmn"
        return Case(kind, sizes, call, trains=trains, subscripts=subscripts)

    turns = zip(itertools.cycle(_BOUNDS), itertools.cycle(calls))
    return list(itertools.starmap(case, itertools.islice(turns, count)))


def draw_einsums(seed: int = 0, count: int = 60, trains: bool = False) -> list[Case]:
    """Each array has up to five axes, in any order. About a quarter of the axes are tiny."""
    rng = random.Random(seed)

    def case(kind: str) -> Case:
        # Each letter is missing from one of the three arrays, or from none. One at least is summed.
        letters = "abcdef"[: rng.randint(3, 6)]
        absent = dict(zip(letters, [2, *rng.choices(range(4), k=len(letters) - 1)], strict=True))
        terms = [[x for x in letters if absent[x] != array] for array in range(3)]
        subscripts = "{},{}->{}".format(*("".join(rng.sample(x, len(x))) for x in terms))
        for _ in range(100 * all(1 <= len(term) <= 5 for term in terms)):
            sizes = tuple(rng.choice(_TINY_AXES if rng.random() < 0.25 else _AXES) for _ in letters)
            drawn = Case(kind, sizes, subscripts, trains=trains, subscripts=subscripts)
            is_quick = math.prod(sizes) <= _MOST_MULTIPLICATIONS
            if is_quick and _LEAST_BYTES <= _bytes(drawn) <= _MOST_BYTES:
                return drawn
        return case(kind)

    return list(map(case, itertools.islice(itertools.cycle(("bfloat16", "float32")), count)))


def shapes(case: Case) -> list[tuple[int, ...]]:
    """Those of the operands and of the result."""
    sizes = dict(zip(sorted(set("".join(terms(case)))), case.sizes, strict=True))
    return [tuple(sizes[letter] for letter in term) for term in terms(case)]


def function(case: Case, library: Any) -> Callable[..., Any]:
    """The case in `jaxgemm` or in `jnp`. It takes the operands, and the result's cotangent."""
    options = {"precision": case.kind.partition(" ")[2] or None}
    matmul = functools.partial(library.matmul, **options)
    calls = {"matmul": matmul, "vmap": jax.vmap(matmul), "nested vmap": jax.vmap(jax.vmap(matmul))}
    product = calls.get(case.label, functools.partial(library.einsum, case.subscripts, **options))
    if case.trains:
        return lambda a, b, cotangent: jax.vjp(product, a, b)[1](cotangent)
    return lambda a, b: (product(a, b),)


def contenders(case: Case) -> dict[str, Contender]:
    """A case that trains computes both gradients, and not the product itself."""
    given = shapes(case)[: 2 + case.trains]
    arrays = [normal(shape, _dtype(case.kind), seed) for seed, shape in enumerate(given)]
    letters = terms(case)
    roles = [(2, 1, 0), (0, 2, 1)] if case.trains else [(0, 1, 2)]
    products = [
        (f"{letters[a]},{letters[b]}->{letters[out]}", arrays[a], arrays[b]) for a, b, out in roles
    ]
    expected = [_sampled_product(*product) for product in products]

    def error(results: Sequence[Any]) -> float:
        arrays = (x if isinstance(x, jax.Array) else cublas.to_jax(x) for x in results)
        pairs = zip((_sampled(x, range(x.ndim)) for x in arrays), expected, strict=True)
        errors = [np.linalg.norm(x - right) / np.linalg.norm(right) for x, right in pairs]
        return float(np.max(errors)) / _BOUNDS[case.kind]

    return {
        OURS: may_yield(function(case, jaxgemm), *arrays, error=error),
        "JAX": Contender(jitted(function(case, jnp), *arrays), error),
        "cuBLAS": Contender(cublas.einsums(products, case.kind == "float32"), error),
        COPY: _copy(len(products) * _bytes(case)),
    }


def terms(case: Case) -> list[str]:
    return case.subscripts.replace("->", ",").split(",")


def _dtype(kind: str) -> np.dtype:
    return jnp.dtype(kind.split()[0])


def _bytes(case: Case) -> int:
    return sum(map(math.prod, shapes(case))) * _dtype(case.kind).itemsize


def _sampled(x: jax.Array, axes: Sequence[int]) -> np.ndarray:
    """Some indices along each of those axes, both edges included, in float64."""
    part = np.asarray(x)
    for axis in axes:
        part = part.take(checks.picks(x.shape[axis], _SAMPLED), axis)
    return part.astype(np.float64)


def _sampled_product(subscripts: str, *operands: jax.Array) -> np.ndarray:
    inputs, out = subscripts.split("->")
    parts = (
        _sampled(x, [axis for axis, letter in enumerate(term) if letter in out])
        for x, term in zip(operands, inputs.split(","), strict=True)
    )
    return np.einsum(subscripts, *parts, optimize=True)


@functools.cache
def _ones(count: int) -> jax.Array:
    return jnp.ones(count, jnp.float32)


def _copy(size: int) -> Contender:
    """Reads half of that many bytes, and writes them again. Cases share what they read."""
    count = size // 8
    run = jitted(lambda x: -x[:count], _ones(1 << count.bit_length()))
    return Contender(run, lambda out: float(out.size != count))
