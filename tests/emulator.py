"""What each custom call computes, in plain JAX. It tests the CUDA lowering, not the kernels."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.epilogue import Epilogue, accumulator_dtype
from jaxgemm._arrays.nibbles import Layout, relaid
from jaxgemm._cuda import library
from jaxgemm._cuda.emit.call import block_cols
from jaxgemm._cuda.families import family_of
from jaxgemm._portable.dequantize import dequantize, scales_as_float32
from jaxgemm._portable.quantize import quantize
from jaxgemm._program import routing
from jaxgemm._program.conversions import Affine, Quantize, QuantizeAndSum, Requantize
from jaxgemm._program.gating import Gating
from jaxgemm._program.norm import Norm
from jaxgemm._program.op import in_plain_jax
from jaxgemm._program.softmax import Objective
from jaxgemm._program.steps.exponentials import Exponentials
from jaxgemm._program.steps.gate_gradient import GateGradient, QuantizedGateGradient
from jaxgemm._spec.formats import BF16, E2M1, E4M3, F32, FORMATS, FP8_ROWS, I4

_ROW_SUMS = "score_parts", "row_sums"
_COLUMN_SUMS = "sums", "column_sums", "g_gradient_sums", "u_gradient_sums"


def call(target, arguments, results, attributes, overwrites=None):
    if target == library.CHAIN:
        return _chain(arguments, results, attributes)
    if "exact_condition" in arguments:
        parts = arguments, attributes
        fast = [{k: v for k, v in x.items() if not k.startswith("exact_")} for x in parts]
        exact = [{k[6:]: v for k, v in x.items() if k.startswith("exact_")} for x in parts]
        redone = exact[0].pop("condition").array[0] != 0
        both = (call(target, x[0], results, x[1]) for x in (exact, fast))
        return jax.tree.map(lambda x, y: jnp.where(redone, x, y), *both)
    inputs = {name: jnp.einsum(f"{x.layout}->ijrc", x.array) for name, x in arguments.items()}
    for name in "ab":
        if f"{name}_source" in inputs:
            inputs[name] = _repacked(
                f"{name}_source", inputs, results[f"{name}_repacked"], attributes
            )
        if f"{name}_lines" in inputs:
            picked = routing.take(arguments[name].array[0, 0], inputs[f"{name}_lines"][0, 0, 0])
            inputs[name] = jnp.einsum(f"{arguments[name].layout}->ijrc", picked[None, None])
    outputs = _TARGETS[target](inputs, results, attributes)
    arrays = {name: jnp.zeros(x.array.shape, x.array.dtype) for name, x in results.items()}
    for name, value in outputs.items():
        if (
            name in _ROW_SUMS and value.shape[-1] == 1
        ):  # A kernel gives one part for each block of a row.
            value = jnp.tile(value / results[name].size("c"), results[name].size("c"))
        if name in _COLUMN_SUMS:
            value = jnp.tile(value / results[name].size("r"), (results[name].size("r"), 1))
        value = jnp.einsum(f"ijrc->{results[name].layout}", value) if value.ndim == 4 else value
        arrays[name] = value.astype(arrays[name].dtype)
        assert arrays[name].shape == results[name].array.shape
    return arrays


def _chain(arguments, results, attributes):
    arrays = {}
    for prefix in (f"{link}_" for link in range(attributes["links"])):
        own = [
            {k.removeprefix(prefix): v for k, v in x.items() if k.startswith(prefix)}
            for x in (arguments, results, attributes)
        ]
        for name, source in own[2].items():
            if name.endswith("_from"):
                own[0][name.removesuffix("_from")] = results[source]._replace(array=arrays[source])
        made = call(library.GEMM, *own) if "kernel" in own[2] else _norm(*own)
        arrays |= {prefix + name: x for name, x in made.items()}
    return arrays


def _norm(arguments, results, attributes):
    x = jnp.einsum(f"{arguments['x'].layout}->ijrc", arguments["x"].array)
    terms = (arguments[k].array.ravel() if k in arguments else None for k in ("gain", "bias"))
    return {"out": in_plain_jax(Norm(x, *terms, attributes["epsilon"], attributes["centers"]))[0]}


def _with_step(inputs, results, attributes):
    """Rows past the last group give zeros, as do the activations and slopes of zeros."""
    step = attributes.get("step")
    if step in (None, "residual"):
        return _gemm(inputs, results, attributes)
    if step == "permute":
        out = _gemm(inputs, results, attributes)["out"]
        names = [f"{index}{digit}" for index in "ijrc" for digit in "210"]
        names = [name for name in names if f"{name}_size" in attributes]
        order = sorted(range(len(names)), key=lambda i: -attributes[f"{names[i]}_stride"])
        split = out.reshape([attributes[f"{name}_size"] for name in names])
        return {"out": split.transpose(order).reshape(out.shape)}
    if step == "exponentials" and "offsets" not in inputs:  # The result has only one column.
        shape = *results["out"].array.shape[:-1], attributes["cols"]
        results = results | {"out": results["out"]._replace(array=jnp.zeros(shape, BF16))}
    u = _gemm(inputs, results, attributes | {"activation": "none"})["out"]
    if step == "keep":
        return {"out": _gemm(inputs, results, attributes)["out"], "u": u}
    if step == "exponentials":
        return _exponentials(u, inputs, results, attributes)
    if step == "pair":
        names = {"a": "gate_a", "a_scales": "gate_a_scales", "b": "gate", "b_scales": "gate_scales"}
        twins = {name: inputs.get(twin) for name, twin in names.items()}
        return {"out": u + _gemm(inputs | twins, results, attributes)["out"]}
    gating = Gating(attributes["gating"], attributes.get("limit"))
    if "hidden_values" in results:
        gradient = GateGradient(None, inputs["u"], None, gating)
        op = QuantizedGateGradient(gradient, u.astype(BF16), attributes["scale_rounding"], True)
        forms = (f"{x}_{y}" for x in ("transposed", "hidden") for y in ("values", "scales"))
        names = "out", "out_scales", *forms, "column_sums"
        outputs = zip(names, jax.tree.leaves(in_plain_jax(op)), strict=True)
        return {name: x for name, x in outputs if name in results}
    if step in ("slope", "activation_derivative"):
        gradient = GateGradient(inputs.get("g"), inputs["u"], inputs.get("scores"), gating)
        names = "out", *gradient.arrays, *gradient.row_sums
        outputs = dict(zip(names, gradient.apply(BF16, u.astype(BF16)), strict=True))
        sums = {"column_sums": outputs["out"].sum(-2, F32, keepdims=True)}
        return outputs | (sums if "column_sums" in results else {})
    own = {k: v for k, v in inputs.items() if k != "bias"} | {"bias": inputs.get("gate_bias")}
    own |= {"b" + k[4:]: v for k, v in inputs.items() if k.startswith("gate") and k != "gate_bias"}
    g = gating.rounded(_gemm(own, results, attributes)["out"]) if step == "gate" else None
    saved = {"g": g, "u": gating.rounded(u)}
    outputs = {"out": gating.hidden(**saved)} | {k: x for k, x in saved.items() if k in results}
    if "out_scales" in results:
        blocks = quantize(outputs["out"], FP8_ROWS, attributes["scale_rounding"])
        outputs |= {"out": blocks.values, "out_scales": blocks.scales}
    return outputs


def _exponentials(logits, inputs, results, attributes):
    """As in the kernel, each block of a row is reduced on its own."""
    width, labels = attributes["width"], inputs["labels"]
    objective = Objective(width, attributes.get("softcap"), label_smoothing=1, finds_argmax=True)
    step = Exponentials(labels, width, objective, inputs.get("offsets"))

    def of_block(start):
        own = jnp.where(labels < start + 128, labels - start, -1)
        block = Exponentials(own, width - start, objective)
        _, maxima, argmaxima, sums, _, logit_sums = block.apply(F32, logits[..., start:][..., :128])
        return maxima, argmaxima + start, sums, logit_sums

    out, *_, label_logits, _ = step.apply(F32, logits)
    blocks = zip(*map(of_block, range(0, logits.shape[-1], 128)), strict=True)
    names = "maxima", "argmaxima", "row_sums", "logit_sums"
    outputs = {name: jnp.concatenate(x, -1) for name, x in zip(names, blocks, strict=True)}
    outputs |= {"out": out, "label_logits": label_logits}
    if "out_scales" in results:
        codes = quantize(out, FP8_ROWS, "nearest")
        outputs |= {"out": codes.values, "out_scales": codes.scales}
    if "is_stale" in inputs:  # A kernel that is skipped writes nothing.
        earlier = {name: inputs.get(f"earlier_{name}", 77) for name in outputs}
        outputs = {
            k: jnp.where(inputs["is_stale"], x.astype(F32), jnp.asarray(earlier[k], F32))
            for k, x in outputs.items()
        }
    return {name: x for name, x in outputs.items() if name in results}


def _requantize(inputs, results, attributes):
    source = Blocks(inputs["source"][0, 0], inputs["source_scales"][0, 0], None, FP8_ROWS)
    format = _format(results["values"].array, attributes)
    blocks = in_plain_jax(Requantize(source, format, attributes["scale_rounding"]))
    return {"values": blocks.values[None, None], "scales": blocks.scales[None, None]}


def _quantize_derivatives(inputs, results, attributes):
    gating = Gating(attributes["gating"], attributes.get("limit"))
    step = GateGradient(inputs.get("g"), inputs["u"], inputs.get("scores"), gating)
    options = attributes["scale_rounding"], "u_gradient_sums" in results, "hidden" not in results
    op = QuantizedGateGradient(step, inputs["hidden_gradient"], *options)
    return dict(zip(results, jax.tree.leaves(in_plain_jax(op)), strict=True))


def _sort(inputs, results, attributes):
    choices = inputs["experts"][0, 0], inputs["scores"][0, 0]
    order, _ = in_plain_jax(
        routing.Sort(*choices, results["sizes"].size("c"), attributes["multiple"])
    )
    names = zip(("sizes", "rows", "tokens", "row_scores"), order, strict=True)
    outputs = {name: x.reshape(results[name].array.shape) for name, x in names}
    return outputs | (_spread(inputs | outputs, results, attributes) if "x" in inputs else {})


def _spread(inputs, results, attributes):
    rows = routing.take(inputs["x"][0, 0], inputs["tokens"][0, 0, 0])[None, None]
    if "scales" not in results:
        return {"values": rows}
    rows = rows.mT if "transposed" in attributes else rows
    blocks = quantize(rows, FP8_ROWS, attributes["scale_rounding"])
    return {"values": blocks.values, "scales": blocks.scales}


def _combine(inputs, results, attributes):
    return {
        "out": in_plain_jax(routing.Combine(**{name: x[0, 0] for name, x in inputs.items()}))[
            None, None
        ]
    }


def _unsorted(inputs, results, attributes):
    """Each choice gets a copy of its expert's weights."""
    x, experts, scores = (inputs[name][0, 0] for name in ("x", "experts", "scores"))

    def chosen(name):
        return routing.take(inputs[name][0, ..., 0].astype(F32), experts) if name in inputs else 0

    def project(rows, name):
        w = inputs[name]
        if (scales := inputs.get(f"{name}_scales")) is not None:
            w = _plain(w, attributes, name) if attributes[f"{name}_interleaved"] else w
            blocking = {key: attributes[f"{name}_{key}"] for key in ("block_rows", "block_cols")}
            zero_points = inputs.get(f"{name}_zero_points")
            w = dequantize(Blocks(w, scales, None, _format(w, blocking), zero_points), F32)
        if attributes["quantizes"]:
            rows = dequantize(quantize(rows, FP8_ROWS, "exact_up"), F32)
        w = routing.take((w.astype(F32) * inputs.get(f"{name}_factors", 1))[0], experts)
        return (w @ rows.astype(F32)[..., None])[..., 0]

    gating = Gating(attributes["gating"], attributes.get("limit"))
    g, u = (project(x[:, None], name) + chosen(f"{name}_biases") for name in ("gate", "up"))
    hidden = gating.hidden(gating.rounded(g), gating.rounded(u))
    y = jax.lax.reduce_precision(project(hidden, "down"), 8, 7) + chosen("down_biases")
    is_chosen = (experts >= 0) & (experts < inputs["up"].shape[1])
    terms = jnp.where(is_chosen[..., None], y * scores.astype(F32)[..., None], 0)
    return {"out": terms.sum(1)[None, None]}


def _repacked(name, inputs, workspace, attributes):
    x, (*lines, length) = inputs[name], workspace.array.shape
    if (scales := inputs.get(f"{name}_scales")) is not None:
        x = _plain(x, attributes, name[0]) if attributes[f"{name}_interleaved"] else x
        blocking = {key: attributes[f"{name}_{key}"] for key in ("block_rows", "block_cols")}
        blocks = Blocks(x, scales, None, _format(x, blocking), inputs.get(f"{name}_zero_points"))
        x = dequantize(blocks, BF16)
    assert x.dtype == workspace.array.dtype and x.shape[-1] <= length
    x = x.reshape(*lines, x.shape[-1])
    return jnp.einsum(f"{workspace.layout}->ijrc", x)


def _plain(x, attributes, name):
    element = I4 if attributes.get(f"{name}_is_int4") else E2M1
    return relaid(x, x.shape[-1], element, Layout.V1, Layout.PLAIN)


def _gemm(inputs, results, attributes, block=128):
    out, depth = results["out"], min(inputs["a"].shape[-1], inputs["b"].shape[-1])
    wide = accumulator_dtype(out.array.dtype)

    def operand(name, rows):
        x = inputs[name]
        if attributes.get(f"{name}_interleaved"):
            x = _plain(x, attributes, name)
        x = x[..., :rows, :depth].astype(wide)
        x = x.conj() if attributes.get(f"{name}_conjugate") else x

        def spread(of_blocks):
            blocks = jnp.arange(depth) // attributes.get(f"{name}_scale_cols", block)
            return of_blocks[..., blocks].repeat(attributes.get(f"{name}_scale_rows", 1), -2)[
                ..., :rows, :
            ]

        if (zero_points := inputs.get(f"{name}_zero_points")) is not None:
            x -= spread(zero_points)
        if (scales := inputs.get(f"{name}_scales")) is not None:
            x *= spread(scales.astype(F32) if scales.dtype == E4M3 else scales_as_float32(scales))
        return x * inputs.get(f"{name}_factors", 1)

    a, b = operand("a", out.size("r")), operand("b", out.size("c"))
    if unit := {"depth": 1, "blocks": 128}.get(attributes.get("grouped_axis")):
        a, b = (jnp.where(_membership(inputs["group_sizes"] * unit, depth), x, 0) for x in (a, b))
    terms = {name: inputs.get(name) for name in ("alpha", "beta", "c", "bias")}
    activation = attributes.get("activation", "none")
    out = a @ b.mT
    if a.shape == b.shape and family_of(attributes["kernel"]).commutes_in:
        # These kernels sum both halves of a Gram matrix alike. On some CPUs, XLA does not.
        out = jnp.where((a == b).all(), jnp.tril(out) + jnp.tril(out, -1).mT, out)
    out = Epilogue(**terms, activation=None if activation == "none" else activation).apply(out)
    if attributes.get("grouped_axis") == "rows":
        inside = _membership(inputs["group_sizes"], a.shape[-2]).mT
        out = jnp.where(inside, out, 0).sum(1, keepdims=True)
    if "mirror" in attributes:
        out = jnp.tril(out) + jnp.tril(out, -1).mT
    return {"out": out}


def _membership(sizes, extent):
    """[outer, group, 1, position]"""
    ends = jnp.clip(sizes, 0, extent).cumsum(-1).transpose(0, 3, 1, 2)
    begins = jnp.pad(ends, ((0, 0), (1, 0), (0, 0), (0, 0)))[:, :-1]
    return (begins <= jnp.arange(extent)) & (jnp.arange(extent) < ends)


def _widen(inputs, results, attributes):
    x, scales = inputs["values"], scales_as_float32(inputs["scales"])
    x = (_plain(x, attributes, "values") if attributes["interleaved"] else x).astype(F32)
    blocks = jnp.arange(x.shape[-1]) // attributes["block_cols"]
    if attributes["values_is_int4"]:
        x -= inputs.get("zero_points", jnp.zeros_like(scales))[..., blocks]
    else:
        top = scales.max(-1, keepdims=True) / 64
        x, scales = x * (scales / top)[..., blocks], top
    out = jax.lax.optimization_barrier(x.astype(E4M3))
    return {"out": out, "out_scales": scales, "inexact": (out.astype(F32) != x).any()[None]}


def _einsum(inputs, results, attributes):
    """An array's axes lie in the order of their strides."""
    axes = np.array(attributes["axes"].split(), int).reshape(-1, 8)
    orders = [sorted(np.flatnonzero(x).tolist(), key=lambda i: -x[i]) for x in axes.T[2:5]]
    wide, parts = accumulator_dtype(inputs["a"].dtype), attributes["parts"]
    a, b = (inputs[x].reshape(axes[y, 0]).astype(wide) for x, y in zip("ab", orders, strict=False))
    out = jnp.einsum(a, orders[0], b, orders[1], orders[2]).reshape(1, 1, 1, -1)
    return {"out": jnp.pad(out, ((0, 0), (0, 0), (parts - 1, 0), (0, 0)))}


def _axpy(inputs, results, attributes):
    return {"out": inputs["alpha"] * inputs["x"] + inputs["y"]}


def _rescale(inputs, results, attributes):
    return {"out": inputs["values"].astype(F32) * inputs["factors"].repeat(128, axis=-1)}


def _quantize_forms(inputs, results, attributes):
    if (dense := inputs.get("dense")) is None:
        terms = {name: x[0, 0] for name, x in inputs.items() if name != "x"}
        dense = Affine(jnp.dtype(attributes["rounded_to"]), **terms).apply(inputs["x"])
    forms = tuple(int("transposed" in name) for name in results if name.endswith("values"))
    format = _format(next(iter(results.values())).array, attributes)
    op = Quantize(dense, format, attributes["scale_rounding"], forms)
    blocks = in_plain_jax(QuantizeAndSum(op) if "sums" in results else op)
    return dict(zip(results, jax.tree.leaves(blocks), strict=True))


def _format(values, attributes):
    blocking = (values.dtype, attributes["block_rows"], attributes["block_cols"])
    return next(f for f in FORMATS.values() if (f.element, f.block_rows, block_cols(f)) == blocking)


def _quantize(inputs, results, attributes):
    format, x = _format(results["values"].array, attributes), inputs["dense"]
    amax = inputs.get("tensor_amax")
    per_row = format.has_tensor_scale and inputs["tensor_amax"].shape[2] > 1
    blocks = quantize(
        x[..., None, :] if per_row else x,
        format=format,
        rounding=attributes["scale_rounding"],
        amax=amax if amax is None else amax[(..., 0) if per_row else (..., 0, 0)],
    )
    names = [name for name in ("values", "scales", "tensor_scale") if name in results]
    leaves = dict(zip(names, jax.tree.leaves(blocks), strict=True))
    return {name: leaf.reshape(results[name].array.shape) for name, leaf in leaves.items()}


def _quantize_integers(inputs, results, attributes):
    format = _format(results["values"].array, attributes)
    blocks = quantize(inputs["dense"], format, "up", "zero_points" in results)
    return {name: getattr(blocks, name) for name in results}


def _dequantize(inputs, results, attributes):
    values = inputs["values"]
    blocks = Blocks(
        values, inputs["scales"], inputs.get("tensor_scale"), _format(values, attributes)
    )
    return {"dense": dequantize(blocks, F32)}


_TARGETS = {
    library.GEMM: _with_step,
    library.QUANTIZE_INTEGERS: _quantize_integers,
    library.SPLIT_GEMM: _gemm,
    library.QUANTIZE_DERIVATIVES: _quantize_derivatives,
    library.MX_GEMM: lambda *call: _gemm(*call, block=32),
    library.QUANTIZE: _quantize,
    library.QUANTIZE_BOTH: _quantize_forms,
    library.QUANTIZE_AFFINE: _quantize_forms,
    library.WIDEN: _widen,
    library.SORT: _sort,
    library.SPREAD: _spread,
    library.COMBINE: _combine,
    library.UNSORTED: _unsorted,
    library.REQUANTIZE: _requantize,
    library.RESCALE: _rescale,
    library.EINSUM: _einsum,
    library.AXPY: _axpy,
    library.DEQUANTIZE: _dequantize,
}
