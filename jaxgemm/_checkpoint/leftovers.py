"""Refuses what no convention claimed, where returning it would pass off codes as values."""

import collections
import re

from jaxgemm._checkpoint.conventions import CODES, NARROW
from jaxgemm._checkpoint.entry import Entry
from jaxgemm._checkpoint.file import Tensor
from jaxgemm._checkpoint.schemes import refuse

_SCALE = re.compile(r"(?i)(q?scal|a(bs)?max|exponent|(?<=[._])(sf?|inv)$)[^.]*$")
_SECOND_SCALE = re.compile(r"(_weight)?(_global)?_scale\w*$")
_NOT_CODES = re.compile(r"(mask|\bbias|ids|idx|indices)$")  # Old models call their mask `bias`.


def check_leftovers(tensors: dict[str, Tensor], entries: list[Entry]) -> None:
    weights = {entry.key: entry.parts[0] for entry in entries}
    used = {part.name for entry in entries for part in entry.parts}
    left = [tensor for tensor in tensors.values() if tensor.name not in used]
    scales_in = collections.defaultdict(list)
    for scale in (x for x in left if _SCALE.search(x.name)):
        scales_in[_module(scale)].append(scale)
        if weight := weights.get(_SECOND_SCALE.sub("", scale.name)):
            refuse("unknown scales", f"{weight} has the further scale {scale}")
    for codes in filter(_may_be_codes, left):
        for scale in (*scales_in[codes.name], *scales_in[_module(codes)]):
            if _may_belong(scale, codes):
                refuse("unknown scales", f"{codes} seems to be scaled by {scale}")


def _module(tensor: Tensor) -> str:
    return tensor.name.rpartition(".")[0]


def _may_be_codes(tensor: Tensor) -> bool:
    if tensor.dtype not in CODES or _SCALE.search(tensor.name):
        return False
    is_float = tensor.dtype.startswith("F")
    return is_float or (len(tensor.shape) > 1 and not _NOT_CODES.search(tensor.name))


def _may_belong(scale: Tensor, codes: Tensor) -> bool:
    """Integers have other uses, so outside a layer their names must agree too."""
    if codes.dtype.startswith("F") or (codes.dtype in NARROW and _module(codes)):
        return True
    stem = _SCALE.sub("", scale.name).rstrip("._")
    return codes.name.startswith(stem) or scale.name.startswith(codes.name)
