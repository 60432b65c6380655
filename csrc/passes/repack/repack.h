// Copies a product's operands into workspace that TMA can address, and decodes block-scaled ones to
// bf16 on the way. One launch does both operands, and the product starts up while it ends.
#pragma once

#include <cuda_runtime_api.h>

#include "common/matrix.h"

namespace jaxgemm {

// Each row of `source`, at any alignment, becomes one line of `target`, and zeros fill the rest.
struct Repack {
  Matrix source, target;  // With no source there is nothing to do.
  Matrix scales;          // Optional.
  int block_rows = 1, block_cols = 1;
  bool interleaved = false;  // 4-bit, in the order that `prepare` gives it.
  Matrix zero_points = {};   // Optional.

  explicit operator bool() const { return bool(source); }

  // The target, with no more of its padding than TMA needs.
  Matrix operand() const;
};

void check_repack(const Repack& repack);
void load_repack();

// Either may be empty. With a `condition`, the launch is an early one, and does nothing if that
// word is zero.
void launch_repack(const Repack& a, const Repack& b, cudaStream_t stream,
                   const uint32_t* condition = nullptr);

}  // namespace jaxgemm
