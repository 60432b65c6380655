"""Reads jaxgemm's custom calls out of an export."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import mlir
from jax.interpreters.mlir import make_ir_context

from tests.released.arrays import E2M1, E4M3, E5M2, E8M0

DTYPES = {
    "f4E2M1FN": E2M1,
    "f8E4M3FN": E4M3,
    "f8E5M2": E5M2,
    "f8E8M0FNU": E8M0,
    "bf16": jnp.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "complex<f32>": np.complex64,
    "i4": jnp.int4,
    "i8": np.int8,
    "i32": np.int32,
    "ui8": np.uint8,
    "ui32": np.uint32,
}


class Call(NamedTuple):
    target: str
    arguments: list[jax.ShapeDtypeStruct]
    results: list[jax.ShapeDtypeStruct]
    attributes: dict[str, str | np.int32 | np.float32]
    aliases: dict[int, int]


def calls_of(exported, arguments):
    """Those that a GPU would get, with symbolic sizes filled in from the arguments."""
    lowered = jax.jit(exported.call).trace(arguments).lower(lowering_platforms=("cuda",))
    refined = mlir.refine_polymorphic_shapes(
        lowered.as_text().encode(), enable_shape_assertions=True, validate_static_shapes=True
    )
    with make_ir_context():
        text = str(mlir.ir.Module.parse(refined))
    return [_parse(line) for line in text.splitlines() if "custom_call @jaxgemm_" in line]


def _parse(line):
    target, arguments, results = re.search(r"@(\w+)\(.* : \((.*)\) -> (.*)", line).groups()
    config = re.search(r"backend_config = \{(.*?)\}", line)[1]
    attributes = {
        name: DTYPES[dtype](number) if number else text
        for name, text, number, dtype in re.findall(r'(\w+)"? = (?:"(.*?)"|(\S+) : (\w+))', config)
    }
    assert len(attributes) == config.count(" = "), config
    aliases = re.findall(r"output_tuple_indices = \[(\d*)\], operand_index = (\d+)", line)
    aliases = {int(argument): int(result or 0) for result, argument in aliases}
    return Call(target, _types(arguments), _types(results), attributes, aliases)


def _types(text):
    return [
        jax.ShapeDtypeStruct([*map(int, sizes.split("x")[:-1])], DTYPES[dtype])
        for sizes, dtype in re.findall(r"tensor<((?:\d+x)*)(\w+(?:<\w+>)?)>", text)
    ]


def reach(calls):
    """For each target, its buffers and the values of each attribute."""
    found = {}
    for call in calls:
        entry = found.setdefault(call.target, {})
        buffers = re.findall(r"(\w+):", call.attributes["buffers"])
        entry.setdefault("buffers", set()).update(buffers)
        for name in call.attributes.keys() - {"buffers"}:
            entry.setdefault(name, set()).add(str(call.attributes[name]))
    return {
        target: {name: " ".join(sorted(values)) for name, values in sorted(entry.items())}
        for target, entry in sorted(found.items())
    }


def kernels_in(reaches):
    """The names of the kernels that some results of `reach` hold."""
    entries = (entry for reached in reaches for entry in reached.values())
    lists = (
        x for entry in entries for key, x in entry.items() if re.fullmatch(r"(\d+_)?kernel", key)
    )
    return {name for names in lists for name in names.split()}
