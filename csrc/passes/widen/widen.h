// 4-bit weights as E4M3, for a product with enough rows to repay a pass over them.
//
// Integer codes less their zero points are E4M3 numbers as they are. MXFP4 gets one scale a row,
// and its elements' exponents move to match. Neither holds for every input: `inexact` says if it
// did.
#pragma once

#include <cuda_runtime_api.h>

#include "formats/blocks.h"

namespace jaxgemm {

// Each is one matrix of contiguous rows.
struct Widening {
  Matrix values, scales, zero_points;
  int block_cols;
  bool interleaved;
  Matrix out, out_scales;  // In float32.
  uint32_t* inexact;
};

void check_widening(const Widening& problem);
void load_widen();
void launch_widen(const Widening& problem, cudaStream_t stream);

}  // namespace jaxgemm
