// Copies the lower triangle of each matrix over its upper one, in place. It follows a kernel that
// has computed all of a symmetric result, whose two halves may differ in their rounding.
#pragma once

#include <cuda_runtime_api.h>

#include "common/matrix.h"

namespace jaxgemm {

void check_mirror(const Matrix& m);
void load_mirror();
void launch_mirror(const Matrix& m, cudaStream_t stream);

}  // namespace jaxgemm
