// How the kernels for operands in two parts keep their sums as exact as float32 can hold them.
//
// Tensor cores round their sums toward zero, and the bias would soon exceed float32's own error. So
// the CUDA cores add up the k-tiles' sums of high * high. Their roundings would grow with K too, so
// they do that only for a section of K, and then carry the sum over to a total without any loss.
// The correction, which sums high * low and low * high, is 2^11 times smaller, and so can stay on
// the tensor cores for a whole section.
#pragma once

#include "epilogue/guard.h"

namespace jaxgemm {

constexpr int kSectionLength = 512;

template <int kCount>
JAXGEMM_DEVICE void add_to(float (&sums)[kCount], const float (&terms)[kCount], float weight = 1) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] += terms[i] * weight;
}

// This is a step of Kahan's summation. What the total cannot hold stays in the section's sum, and
// the next section adds to it. An infinite total has no such rest.
template <int kCount>
JAXGEMM_DEVICE void carry_over(float (&total)[kCount], float (&section)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float sum = total[i] + section[i];
    section[i] = isfinite(sum) ? section[i] - (sum - total[i]) : 0;
    total[i] = sum;
  }
}

}  // namespace jaxgemm
