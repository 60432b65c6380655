// The lanes of a warp.
#pragma once

#include "common/arithmetic.h"

namespace jaxgemm {

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

#ifdef __CUDACC__
JAXGEMM_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// Marks a value as the same in every lane, so that it and what derives from it (wgmma descriptors
// above all) live in uniform registers. It also stops ptxas from computing it again inside a loop.
JAXGEMM_DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

JAXGEMM_DEVICE int warp_index() { return uniform(threadIdx.x / kWarpSize); }
#endif

}  // namespace jaxgemm
