"""All that exists only for what users stored with earlier releases.

Pickles name the module that a function or a class was defined in. Exports need nothing here: every
released target and kernel still exists.
"""

import sys

# Modules of 0.1.0 and 0.2.0, and where the names that a pickle can hold are now.
MOVED = {
    **dict.fromkeys(("_axpy", "_concatenate", "_cuda.kernel_table", "_gemm", "_products"), ""),
    **dict.fromkeys(("_quantize", "_ragged_dot", "_remat", "_scaled_array", "_swizzle"), ""),
    **dict.fromkeys(("_scaled_matmul", "_training"), ""),
    "_explain": "._api.explain",
    "_signatures": "._spec.errors",
    "_cuda.launch": "._spec.errors",
}
MOVED_IN_FLAX = {
    **dict.fromkeys(("flax._accelerate", "flax._quantize_weights"), ".flax"),
    "flax._packing": "._transform.packing",
}


def alias(moved: dict[str, str]) -> None:
    for old, new in moved.items():
        sys.modules[f"jaxgemm.{old}"] = sys.modules[f"jaxgemm{new}"]
