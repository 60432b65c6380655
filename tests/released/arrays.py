"""The stored ScaledArrays, and NumPy's version of the formats."""

import zlib
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxgemm

BF16, F32 = jnp.bfloat16, np.float32
E2M1, E4M3, E5M2 = jnp.float4_e2m1fn, jnp.float8_e4m3fn, jnp.float8_e5m2
E8M0 = jnp.float8_e8m0fnu
# The elements' type, the scales' type and the block.
FORMATS = {
    "mxfp8": (E4M3, E8M0, (1, 32)),
    "mxfp8_e5m2": (E5M2, E8M0, (1, 32)),
    "mxfp4": (E2M1, E8M0, (1, 32)),
    "nvfp4": (E2M1, E4M3, (1, 16)),
    "fp8_1x128": (E4M3, F32, (1, 128)),
    "fp8_128x128": (E4M3, F32, (128, 128)),
}
ROW = 4096  # As a block's length, it covers every row here.
NEW_FORMATS = {  # Since 0.2.0.
    "fp8_row": (E4M3, F32, (1, ROW)),
    **{
        f"{np.dtype(element)}_{blocks}": (element, scales, (1, cols))
        for element in (jnp.int4, np.int8)
        for blocks, scales, cols in (
            *((f"1x{n}", BF16, n) for n in (32, 64, 128)),
            ("row", F32, ROW),
        )
    },
}
ALL_FORMATS = FORMATS | NEW_FORMATS


def generator(name):
    """NumPy keeps this stream the same for good, unlike `default_rng`'s."""
    return np.random.RandomState(zlib.crc32(name.encode()))


def spread(scales, format, shape):
    """A block's scale for each of its elements."""
    rows, cols = ALL_FORMATS[format][2]
    scales = np.atleast_2d(scales).repeat(rows, -2).repeat(cols, -1)
    return scales[..., : (1, *shape)[-2], : shape[-1]].reshape(shape)


class Scaled(NamedTuple):
    """Describes a ScaledArray of random parts, which no change to `quantize` can move."""

    format: str
    shape: tuple[int, ...]  # As stored.
    layout: int = 0  # That of `prepare`, unless it is plain.
    transposed: bool = False
    scale_dtype: Any = None
    row_tensor_scale: bool = False
    exponents: Any = 0  # Added to those of the scales.
    zero_points: bool = False
    ordered: bool = False  # As GPTQ's `desc_act` stores the columns.

    def parts(self, rng):
        element, scale_dtype, (rows, cols) = ALL_FORMATS[self.format]
        is_integer = self.format.startswith("int")
        top = float((jnp.iinfo if is_integer else jnp.finfo)(element).max)
        values = np.clip(rng.standard_normal(self.shape) * top / 4, -top, top)
        values = values.round().astype(np.int8) if is_integer else values.astype(F32)
        blocks = np.empty(self.shape, bool)[..., ::cols]
        blocks = blocks[..., ::rows, :] if blocks.ndim > 1 else blocks
        scales = 2.0 ** (rng.randint(-2, 2, blocks.shape) - int(np.log2(top)) + self.exponents)
        scale_dtype = self.scale_dtype or scale_dtype
        if scale_dtype != E8M0:
            scales *= rng.randint(8, 16, blocks.shape) / 8
        tensor_scale = None
        if self.format == "nvfp4":
            shape = self.shape[: -1 if self.row_tensor_scale else -2]
            tensor_scale = np.asarray(rng.uniform(0.5, 2, shape), F32)
        zero_points = rng.randint(-2, 3, blocks.shape).astype(np.int8) if self.zero_points else None
        return values.astype(element), scales.astype(scale_dtype), tensor_scale, zero_points

    def make(self, rng):
        """The array, on the host, and its numbers in float64."""
        values, scales, tensor_scale, zero_points = parts = self.parts(rng)
        array = jaxgemm.ScaledArray(*parts[:2], self.format, tensor_scale, zero_points=zero_points)
        dense = values.astype(float)
        dense -= spread(zero_points, self.format, self.shape) if self.zero_points else 0
        dense *= spread(scales.astype(float), self.format, self.shape)
        if self.ordered:
            order = rng.permutation(self.shape[-1]).astype(np.int32)
            array = jaxgemm.ScaledArray.tree_unflatten((self.format, False), [*parts, order[None]])
            dense = dense[:, order.argsort()]
        array = jaxgemm.prepare(array, layout=self.layout) if self.layout else array
        if tensor_scale is not None:
            dense *= np.expand_dims(tensor_scale, tuple(range(tensor_scale.ndim, dense.ndim)))
        return (array.mT, dense.swapaxes(-1, -2)) if self.transposed else (array, dense)


def quantized(x, format, rounding):
    """The numbers of a matrix once it is quantized, by the rules of docs/formats.md."""
    element, _, (rows, cols) = ALL_FORMATS[format]
    x, top = x.astype(F32), F32(jnp.finfo(element).max)
    amax = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[0], rows), 0)
    amax = spread(np.maximum.reduceat(amax, np.arange(0, x.shape[1], cols), 1), format, x.shape)
    if format == "nvfp4":
        tensor_scale = amax.max() / F32(2688)
        scales = (amax / (F32(6) * tensor_scale)).astype(E4M3).astype(F32) * tensor_scale
        scaled = x / scales
    elif format == "fp8_row":
        scales = amax / top
        scaled = x / scales
    else:
        scales = {
            "nearest": amax / top,
            "up": 2 ** np.ceil(np.log2(amax.astype(float) / top)),
            "down": 2 ** (np.floor(np.log2(amax.astype(float))) - np.floor(np.log2(top))),
        }[rounding].astype(F32)
        scaled = x * (F32(1) / scales)
    return np.clip(scaled, -top, top).astype(element).astype(float) * scales


def as_integers(x, format, zero_points):
    """As `quantized`, for an integer format."""
    element, scale_dtype, (_, cols) = ALL_FORMATS[format]
    starts, codes = np.arange(0, x.shape[1], cols), 2 ** jnp.iinfo(element).bits - 1
    low, high = (
        spread(extreme(extreme.reduceat(x, starts, 1), 0), format, x.shape)
        for extreme in (np.minimum, np.maximum)
    )
    wanted = (high - low if zero_points else 2 * np.maximum(high, -low)) / codes
    step = 2 ** (np.floor(np.log2(wanted)) - jnp.finfo(scale_dtype).nmant)
    scales = np.ceil(wanted / step) * step
    least = np.round(low / scales) if zero_points else jnp.iinfo(element).min
    return np.clip(np.round((x / scales).astype(F32)), least, least + codes) * scales


ARRAYS = {
    f"{format}{'_prepared' * prepared}{'_transposed' * transposed}": Scaled(
        format, (2, 2, 160), int(prepared), transposed
    )
    for format in FORMATS
    for prepared in (False, True)
    for transposed in (False, True)
}
ARRAYS |= {
    f"{format}_{name}_scales": Scaled(format, (2, 130), scale_dtype=dtype)
    for format in ("fp8_1x128", "fp8_128x128")
    for name, dtype in (("bf16", BF16), ("e8m0", E8M0))
}
ARRAYS |= {
    "fp8_128x128_tall": Scaled("fp8_128x128", (130, 3)),
    "mxfp8_one_row": Scaled("mxfp8", (45,)),
    # An odd length leaves half a byte in a file, and a part of a run when prepared.
    "mxfp4_odd": Scaled("mxfp4", (3, 45)),
    "mxfp4_odd_prepared": Scaled("mxfp4", (3, 45), layout=1),
    "nvfp4_row_scales": Scaled("nvfp4", (3, 48), row_tensor_scale=True),
    "nvfp4_row_scales_prepared": Scaled("nvfp4", (3, 48), layout=1, row_tensor_scale=True),
}
ARRAYS |= {
    f"{format}_v2{'_transposed' * (i % 2)}": Scaled(
        format, (2, 2, 160), 2, bool(i % 2), zero_points=format.startswith("int")
    )
    for i, format in enumerate(ALL_FORMATS)
}
ARRAYS |= {
    format: Scaled(format, (2, 160), transposed=not i % 2) for i, format in enumerate(NEW_FORMATS)
}
ARRAYS |= {
    "mxfp4_odd_v2": Scaled("mxfp4", (3, 45), 2),
    "nvfp4_row_scales_v2": Scaled("nvfp4", (3, 48), 2, row_tensor_scale=True),
    "int4_odd": Scaled("int4_1x32", (3, 45), zero_points=True),
    "int4_odd_v2": Scaled("int4_1x32", (3, 45), 2),
    "int4_ordered": Scaled("int4_1x32", (3, 64), zero_points=True, ordered=True),
    "int4_ordered_v2_transposed": Scaled("int4_1x32", (3, 64), 2, True, ordered=True),
    "int4_f16_scales": Scaled("int4_1x128", (2, 130), scale_dtype=np.float16),
    "int8_f32_scales": Scaled("int8_1x64", (2, 130), scale_dtype=F32),
    "fp8_row_bf16_scales": Scaled("fp8_row", (2, 130), scale_dtype=BF16),
}
DENSE = np.arange(6).reshape(2, 3).astype(BF16)  # Stored beside them, as "dense".
