// What a kernel needs to know of float32 operands that were split into f16 parts. The whole route
// is described in passes/split/route.h.
#pragma once

#include "common/matrix.h"

namespace jaxgemm {

// With two parts, runs of this many high parts and of their low parts take turns along K. One run
// is the depth of one tensor-core instruction.
constexpr int kPartRun = 16;

JAXGEMM_HOST_DEVICE int position_of_high_part(uint32_t k) { return 2 * k - k % kPartRun; }

// A low part is stored this many times too large, which gives it the range of its high part.
constexpr float kLowPartGain = 0x1p11f;

struct alignas(16) RowScale {
  // The row was divided by the square of this power of two. The scales of two rows may have a
  // product outside float32's range, but their roots do not. It is 0 for a row of zeros, and NaN
  // for a row that is not finite.
  float root;
  // This bounds the sum of the errors of the row's elements that fell below f16's normal range.
  uint32_t loss;
  int peak;  // The high part of the row's largest element lies in this column of the parts.
};

// A sum of |a||b| can bear a row's loss if it is at least this large for each unit of that loss.
constexpr float kLeastSumPerLoss = 0.5f;

struct Guard {
  Matrix a_rows, b_rows;  // Each row holds one RowScale, as four 32-bit columns.
  // These are the parts. They are empty if groups divide K, since a peak may lie in another group.
  Matrix a, b;
  uint32_t* doubted = nullptr;  // The kernel sets this word if it leaves any NaN to be repaired.

  explicit operator bool() const { return doubted != nullptr; }
};

}  // namespace jaxgemm
