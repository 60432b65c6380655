"""Finding, loading and registering the compiled kernels."""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
from importlib import metadata
from pathlib import Path

import jax
import jaxlib

from jaxgemm._spec.errors import LibraryError
from jaxgemm._version import __version__

# Exported functions store these names, so each keeps its meaning in every later release.
GEMM = "jaxgemm_gemm_v1"
MX_GEMM = "jaxgemm_mx_gemm_v1"
SPLIT_GEMM = "jaxgemm_split_gemm_v1"
QUANTIZE = "jaxgemm_quantize_v1"
DEQUANTIZE = "jaxgemm_dequantize_v1"
QUANTIZE_INTEGERS = "jaxgemm_quantize_integers_v1"
QUANTIZE_BOTH = "jaxgemm_quantize_both_v1"
QUANTIZE_AFFINE = "jaxgemm_quantize_affine_v1"
RESCALE = "jaxgemm_rescale_v1"
EINSUM = "jaxgemm_einsum_v1"
AXPY = "jaxgemm_axpy_v1"
CHAIN = "jaxgemm_chain_v2"
CHAIN_OF_TWO = "jaxgemm_chain_v1"  # Only stored exports call it.
QUANTIZE_DERIVATIVES = "jaxgemm_quantize_slopes_v1"
REQUANTIZE = "jaxgemm_requantize_v1"
WIDEN = "jaxgemm_widen_v1"
SORT = "jaxgemm_sort_v1"
SPREAD = "jaxgemm_spread_v1"
COMBINE = "jaxgemm_combine_v1"
UNSORTED = "jaxgemm_unsorted_experts_v1"
TARGETS = [x for x in list(vars().values()) if isinstance(x, str) and x.startswith("jaxgemm_")]

_FILE_NAME = "libjaxgemm.so"
_REINSTALL = "Reinstall jaxgemm on Linux with JAXGEMM_KERNELS unset, which compiles it"


def find() -> Path:
    if named := os.environ.get("JAXGEMM_LIBRARY"):
        if not Path(named).is_file():
            raise LibraryError(
                f"JAXGEMM_LIBRARY names {named}, which is not a file. Point it at a built "
                f"{_FILE_NAME}, or unset it."
            )
        return Path(named).resolve()
    # In a checkout the package is the source folder, and the library is where pip put it.
    places = [Path(__file__).parents[1] / _FILE_NAME] + [
        Path(str(installed.locate_file(f"jaxgemm/{_FILE_NAME}")))
        for installed in metadata.distributions(name="jaxgemm")
    ]
    for path in places:
        if path.is_file():
            return path
    raise LibraryError(
        f"This installation of jaxgemm has no CUDA library. {_REINSTALL}, or set JAXGEMM_LIBRARY "
        f"to a built {_FILE_NAME}."
    )


def load() -> ctypes.CDLL:
    path = find()
    try:
        library = ctypes.CDLL(str(path))
        for target in TARGETS:
            getattr(library, target)
        library.jaxgemm_version.restype = library.jaxgemm_oldest_jaxlib.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise LibraryError(f"jaxgemm cannot use {path}: {error}. {_REINSTALL}.") from error
    if (built := library.jaxgemm_version().decode()) != (wanted := version()):
        raise LibraryError(
            f"{path} was built from jaxgemm {built}, but this is {wanted}. {_REINSTALL}, or in a "
            "checkout run `make kernels KERNELS=1`."
        )
    # An older jaxlib would accept the handlers, and then fail in some unrelated operation.
    oldest = library.jaxgemm_oldest_jaxlib().decode()
    if _release(jaxlib.__version__) < _release(oldest):
        raise LibraryError(
            f"{path} was built for jaxlib {oldest} or later, but this is {jaxlib.__version__}. "
            f"Run `pip install 'jax[cuda13]>={oldest}'`, or build jaxgemm with this Python."
        )
    return library


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def version() -> str:
    """The release, and a hash of the table of kernels."""
    table = Path(__file__).with_name("kernels.csv").read_bytes()
    return f"{__version__}+{hashlib.sha256(table).hexdigest()[:8]}"


@functools.cache
def register() -> None:
    library = load()
    for target in TARGETS:
        symbols = {"initialize": f"{target}_load", "execute": target}
        stages = {stage: jax.ffi.pycapsule(library[name]) for stage, name in symbols.items()}
        jax.ffi.register_ffi_target(target, stages, platform="CUDA")


def register_if_present() -> None:
    """For exported functions, which call the kernels without any lowering of ours.

    This starts no backend. A failure waits for the first lowering that needs the library.
    """
    with contextlib.suppress(LibraryError):
        register()
