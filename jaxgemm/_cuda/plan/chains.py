"""Which products and norms can share a call, and which of its buffers each reads from another."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxgemm._cuda.plan.launch import Buffer, Offer
from jaxgemm._program.norm import Norm
from jaxgemm._program.op import Op
from jaxgemm._program.product import Product
from jaxgemm._program.series import MOST_ROWS, Earlier, Series, is_earlier
from jaxgemm._spec.formats import BF16, F32

_NORM_VECTOR = 8  # See csrc/passes/norm/norm.cu.


class _Stored(NamedTuple):
    """An array as a kernel sees it. Two that are equal are the same elements of one buffer."""

    axes: tuple[tuple[str, int], ...]  # Those that are longer than 1, from the slowest.
    dtype: np.dtype

    @classmethod
    def of(cls, layout: str, shape: Sequence[int], dtype: np.dtype) -> "_Stored":
        return cls(tuple((x, n) for x, n in zip(layout, shape, strict=True) if n != 1), dtype)


def sources(link: Op) -> dict[str, Earlier]:
    """By the names of the buffers that may be an earlier link's, those that are."""
    if isinstance(link, Norm):
        named = {"x": link.x}
    else:
        assert isinstance(link, Product)
        leaves = jax.tree.leaves(link.lhs, is_earlier)
        named = dict(zip(("a", "a_scales"), leaves, strict=False)) | link.epilogue.terms
    return {name: x for name, x in named.items() if isinstance(x, Earlier)}


def independent_runs(series: Series) -> list[range]:
    """The runs of two or more products, none of which reads the result of another in its run."""
    runs: list[range] = []
    for index, link in enumerate(series.links):
        if not isinstance(link, Product):
            continue
        follows = runs and runs[-1].stop == index
        if follows and all(x.link < runs[-1].start for x in sources(link).values()):
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))
    return [run for run in runs if len(run) > 1]


def can_chain(series: Series, offers: Sequence[Offer | None]) -> bool:
    """Each link must read the others' results as they are stored. A Norm has no Offer."""
    written: list[_Stored | None] = []
    read: dict[str, _Stored | None]
    out: _Stored | None
    for link, offer in zip(series.links, offers, strict=True):
        if isinstance(link, Norm) and fits_norm_kernel(link):
            read, out = {"x": _as_rows(link.x)}, _as_rows(*link.outputs)
        elif isinstance(link, Product) and offer and _is_link(offer):
            read, out = _read_by(offer, link), _stored(offer.launch.out)
        else:
            return False
        own = sources(link)
        if len(own) != sum(map(is_earlier, jax.tree.leaves(link, is_earlier))):
            return False
        # A block's scales lie as its values do.
        pairs = ((read[name], written[x.link]) for name, x in own.items() if not x.leaf)
        if any(wanted is None or wanted != stored for wanted, stored in pairs):
            return False
        written.append(out)
    return True


def _is_link(offer: Offer) -> bool:
    """Whether the call's own result is the product's, with nothing left to do."""
    launch, gemm = offer.launch, offer.gemm
    is_whole = launch.gemm.epilogue == gemm.epilogue and launch.out.tensor == gemm.out
    is_final = launch.out.dtype == gemm.out.dtype or "out_scales" in launch.workspace
    # With groups it cannot fetch its weights early, and a chain was measured to save nothing.
    return launch.is_one_product and is_whole and is_final and not gemm.is_grouped


def fits_norm_kernel(norm: Norm) -> bool:
    shape, dtypes = norm.x.shape, {x.dtype for x in jax.tree.leaves(norm, is_earlier)}
    is_sized = all(isinstance(size, int) for size in shape) and shape[-1] % _NORM_VECTOR == 0
    return is_sized and 0 < math.prod(shape[:-1]) <= MOST_ROWS and dtypes <= {BF16, F32}


def _read_by(offer: Offer, product: Product) -> dict[str, _Stored | None]:
    a, out = offer.launch.a, offer.launch.out
    is_input = a.tensor == offer.gemm.a and a.tensor.position == 0
    read = {"a": _stored(a) if is_input and not a.repacked else None}
    for name, term in product.epilogue.terms.items():
        is_whole = term.shape == out.tensor.shape and term.dtype in (BF16, F32)
        stored = _stored(out) if is_whole else None
        read[name] = stored and stored._replace(dtype=term.dtype)
    return read


def _stored(x: Buffer) -> _Stored | None:
    """None if XLA would have to move it."""
    is_moved = x.view.transposes(x.tensor.sizes) or x.shape != x.unpadded
    return None if is_moved else _Stored.of(x.view.layout, x.shape, x.dtype)


def _as_rows(x: jax.Array) -> _Stored:
    return _Stored.of("rc", (math.prod(x.shape[:-1]), x.shape[-1]), x.dtype)
