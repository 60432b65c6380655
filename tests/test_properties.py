"""Random shapes, layouts, types and stacks of transformations, against NumPy float64.

`--cases 2400` is the long run.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import jaxgemm
from tests.families import host_operand
from tests.reference import BF16, F16, F32, FORMATS, ROUNDED_TO_BF16, bound_for, to_float64

SHARES = 12  # Independent seeds, so that workers can share a long run.
SIZES = st.sampled_from([1, 2, 7, 8, 16, 31, 33, 64, 100, 128, 129, 200, 272, 520])
DENSE = st.sampled_from([BF16, F16, F32])
KINDS = st.one_of(
    DENSE.map(lambda dtype: (dtype, dtype)),
    st.tuples(DENSE, st.sampled_from(FORMATS)),
    st.tuples(st.sampled_from(FORMATS), DENSE | st.sampled_from(FORMATS)),
)
WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda *xs: jax.lax.scan(lambda *_: (0, f(*xs)), 0, length=1)[1][0],
    "cond": lambda f: lambda *xs: jax.lax.cond(True, f, f, *xs),
}
MAPS = st.sampled_from([(0, 0), (0, None), (None, 0)])


def check(data):
    draw = data.draw
    rng, kinds = np.random.default_rng(draw(st.integers(0, 99))), draw(KINDS)
    precision, (m, n, k) = (
        draw(st.sampled_from([None, None, "highest"])),
        (draw(SIZES) for _ in "mnk"),
    )
    maps = draw(st.lists(MAPS, max_size=2))
    operands, terms = [], []
    for side, (kind, rows, letter) in enumerate(zip(kinds, (m, n), "mn", strict=True)):
        levels = [level for level, axes in enumerate(maps) if axes[side] == 0]
        batch, flipped = [2 + level for level in levels], draw(st.booleans())
        if isinstance(kind, str):
            x = host_operand(rng, (*batch, rows, k), kind)
            x = jaxgemm.prepare(x) if draw(st.booleans()) else x
            operands.append(x.mT if flipped else x)
        else:
            operands.append(
                host_operand(rng, (*batch, *((k, rows) if flipped else (rows, k))), kind)
            )
        terms.append(
            "".join("ij"[level] for level in levels) + (f"k{letter}" if flipped else f"{letter}k")
        )
    out = "ij"[: len(maps)] + draw(st.sampled_from(["mn", "nm"]))

    subscripts = f"{terms[0][-2:]},{terms[1][-2:]}->{out[-2:]}"
    function = functools.partial(
        jaxgemm.einsum, subscripts, precision=precision, preferred_element_type=F32
    )
    for axes in reversed(maps):
        function = jax.vmap(function, axes)
    for name in draw(st.lists(st.sampled_from(list(WRAPPERS)), max_size=2)):
        function = WRAPPERS[name](function)

    a, b = map(to_float64, operands)
    if not isinstance(kinds[0], str) and draw(st.booleans()):
        weights = host_operand(rng, jax.eval_shape(function, *operands).shape, BF16).astype(F32)
        actual = jax.jit(jax.grad(lambda a, b: jnp.sum(function(a, b) * weights)))(*operands)
        a, equation, bound = (
            to_float64(weights),
            f"{out},{terms[1]}->{terms[0]}",
            2 * ROUNDED_TO_BF16,
        )
    else:
        actual = jax.jit(function)(*operands)
        equation, bound = f"{terms[0]},{terms[1]}->{out}", bound_for(*kinds, precision)
    # A few sums may cancel by chance, so the error is held against their usual size.
    expected, usual = (np.einsum(equation, a**power, b**power, optimize=True) for power in (1, 2))
    assert actual.shape == expected.shape
    slack = 1 if expected.size > 100 else 3
    assert np.linalg.norm(to_float64(actual) - expected) <= slack * bound * np.sqrt(usual.sum())


@pytest.mark.parametrize("share", range(SHARES))
def test_random_products(backend, request, share):
    limits = settings(
        max_examples=-(-request.config.getoption("--cases") // SHARES),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    seed(share)(limits(given(st.data())(check)))()
