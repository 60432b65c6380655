// One warp's step on the tensor cores, from Ampere on.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "common/convert.cuh"

namespace jaxgemm {

// Adds 32 bytes of K to 16 x 8 sums, in TF32 for floats. A lane holds four words of A and two of B.
// `upper` and `lower` each point at two neighbouring sums.
template <class Element>
JAXGEMM_DEVICE void mma_16x8(float* upper, float* lower, const uint32_t* a, const uint32_t* b) {
#define JAXGEMM_MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<Element, float>) {
    JAXGEMM_MMA("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<Element, __half>) {
    JAXGEMM_MMA("m16n8k16", "f16");
  } else {
    JAXGEMM_MMA("m16n8k16", "bf16");
  }
#undef JAXGEMM_MMA
}

}  // namespace jaxgemm
