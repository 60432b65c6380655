// out = alpha * x + y, at memory speed.
#pragma once

#include <cuda_runtime_api.h>

#include "common/matrix.h"

namespace jaxgemm {

// `x`, `y` and `out` are alike and contiguous; `out` may be `y`. `alpha` has one number for each
// member of the batch, as f64 for f64 and otherwise f32.
struct Axpy {
  Matrix alpha, x, y, out;
};

void check_axpy(const Axpy& problem);
void load_axpy(DType dtype);
void launch_axpy(const Axpy& problem, cudaStream_t stream);

}  // namespace jaxgemm
