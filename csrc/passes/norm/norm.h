// RMSNorm and LayerNorm of a few rows, between the products of a chain.
#pragma once

#include "common/device.h"
#include "common/matrix.h"

namespace jaxgemm {

// out = y / sqrt(mean(y * y) + epsilon) * gain + bias, where y is a row of x, less its mean if the
// norm `centers`. It is computed in float32, and rounded once.
struct Norm {
  Matrix x, out;
  Matrix gain, bias;  // Optional. They are read early, so no kernel of the call may write them.
  float epsilon = 0;
  bool centers = false;
  Start start = Start::kInOrder;
  bool has_successor = false;
};

void check_norm(const Norm& problem);
void load_norm(const Norm& problem);
void launch_norm(const Norm& problem, cudaStream_t stream);

}  // namespace jaxgemm
