// The lanes of a warp.
#pragma once

#include "common/arithmetic.h"

namespace jaxgemm {

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

#ifdef __CUDACC__
JAXGEMM_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
#endif

}  // namespace jaxgemm
