// TMA descriptors for batches of matrices.
#pragma once

#include <cuda.h>

#include "common/matrix.h"

namespace jaxgemm::sm90 {

// Describes `matrix` with axes (contiguous, other, inner batch, outer batch). A copy moves `lines`
// swizzled lines of 64 or 128 bytes. FP4 counts as bytes. Loads out of range give zeros; stores out
// of range are dropped.
CUtensorMap make_tensor_map(const Matrix& matrix, int lines, int line_bytes, bool rounds_to_tf32);

}  // namespace jaxgemm::sm90
