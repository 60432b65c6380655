// Sums the parts of a split K across a cluster, through distributed shared memory. It needs no
// workspace and no atomics, and its fixed order makes the result the same on every run.
#pragma once

#include "sm90/block.cuh"

namespace jaxgemm::sm90 {

// Each block parks its fragments in its stages, which are idle by then. The blocks then divide the
// fragments among them.
template <class Shape>
class SplitReduction {
 public:
  using Fragment = typename Shape::Fragment;

  JAXGEMM_DEVICE SplitReduction(const Params& params, const BlockRole& role, int warp)
      : splits_(params.splits), role_(role), warp_(warp) {}

  JAXGEMM_DEVICE bool active() const { return splits_.value() > 1; }

  // Parks the fragments that start above `down_end`, and waits for the other blocks'.
  JAXGEMM_DEVICE void publish(const typename Shape::Accumulator& sums, int down_end) const {
    cutlass::arch::NamedBarrier::sync(Shape::kConsumers * kGroupSize, /*barrier_id=*/0u);
#pragma unroll
    for (int pass = 0; pass < Shape::kPasses; ++pass) {
      if (Shape::fragment_down(warp_, pass) >= down_end) continue;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const float* s = &sums[pass][4 * i];
        parked(pass)[i * kWarpSize] = {detached(s[0]), detached(s[1]), detached(s[2]),
                                       detached(s[3])};
      }
    }
    // The producer warps join this barrier. A plain cluster_sync() would also wait for global
    // memory.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    meet_cluster();
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
  }

  JAXGEMM_DEVICE bool owns(int pass) const {
    return splits_.divide(position(pass)).remainder == role_.split;
  }

  JAXGEMM_DEVICE void collect(Fragment& sums, int pass) const {
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll(kVectors <= 8 ? 2 : 1)
    for (int split = 0; split < splits_.value(); ++split) {
      const auto* remote = static_cast<const float4*>(
          __cluster_map_shared_rank(parked(pass), role_.rank_of(split, role_.side)));
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const float4 four = remote[i * kWarpSize];
        sums[4 * i] += four.x;
        sums[4 * i + 1] += four.y;
        sums[4 * i + 2] += four.z;
        sums[4 * i + 3] += four.w;
      }
    }
  }

 private:
  static constexpr int kVectors = sizeof(Fragment) / sizeof(float4);

  JAXGEMM_DEVICE int position(int pass) const { return pass * Shape::kConsumerWarps + warp_; }

  JAXGEMM_DEVICE float4* parked(int pass) const {
    return reinterpret_cast<float4*>(shared_memory() + kBarrierBytes) +
           position(pass) * kVectors * kWarpSize + lane_index();
  }

  const Divisor& splits_;
  const BlockRole& role_;
  const int warp_;
};

}  // namespace jaxgemm::sm90
