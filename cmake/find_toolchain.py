"""Print where the Python environment keeps one part of the toolchain: cuda, cutlass or xla."""

import sys
from importlib import metadata

LOCATIONS = {
    "cuda": ("nvidia-cuda-nvcc", "nvidia/cu13"),
    "cutlass": ("nvidia-cutlass", "cutlass_library/source"),
    "xla": ("jaxlib", "jaxlib/include"),
}

package, folder = LOCATIONS[sys.argv[1]]
print(metadata.distribution(package).locate_file(folder), end="")
