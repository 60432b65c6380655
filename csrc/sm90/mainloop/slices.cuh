// Slices are teams of consumers that take turns at a tile's steps. Two warps for each scheduler
// cannot hide the latencies of decoding, and a small tile has rows for no more.
#pragma once

#include "sm90/block.cuh"

namespace jaxgemm::sm90 {

template <class Shape>
class Slice {
 public:
  JAXGEMM_DEVICE Slice(const Params& params, int warp)
      : params_(params),
        warp_(warp % Shape::kTileWarps),
        index_(Shape::slice_of(warp)),
        first_step_(index_) {}

  // This slice's, counted from the tile's first. The turns run on from one tile to the next, so
  // that each stage always has the same readers.
  JAXGEMM_DEVICE int first_step() const { return kCount == 1 ? 0 : first_step_; }

  // Leaves the tile's sums with slice 0. They are added in the order of their first steps, so a
  // tile's result does not depend on the tiles before it.
  JAXGEMM_DEVICE void end_tile(typename Shape::Fragment& sums, int steps) {
    if constexpr (kCount > 1) {
      constexpr int kVectors = sizeof(sums) / sizeof(float4);
      auto* parked = reinterpret_cast<float4*>(shared_memory() + params_.slots_offset) +
                     warp_ * kCount * kVectors * kWarpSize + lane_index();
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const float* s = &sums[4 * i];
        parked[(first_step_ * kVectors + i) * kWarpSize] = {s[0], s[1], s[2], s[3]};
      }
      meet_partners();
      if (index_ == 0) {
#pragma unroll
        for (float& sum : sums) sum = 0;
#pragma unroll
        for (int i = 0; i < kCount; ++i) add_vectors(sums, parked + i * kVectors * kWarpSize);
      }
      meet_partners();
      first_step_ = (first_step_ - steps) & (kCount - 1);
    }
  }

 private:
  static constexpr int kCount = Shape::kSlices;

  // The warps that hold the same fragment.
  JAXGEMM_DEVICE void meet_partners() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warp_), "n"(kCount * kWarpSize) : "memory");
  }

  const Params& params_;
  const int warp_, index_;
  int first_step_;
};

}  // namespace jaxgemm::sm90
