// Sums the parts of a split K across a cluster, through distributed shared memory. It needs no
// workspace and no atomics, and its fixed order makes the result the same on every run.
#pragma once

#include "sm90/block.cuh"

namespace jaxgemm::sm90 {

// Distinct from the barriers with which the consumers take turns.
constexpr uint32_t kConsumersBarrier = 0;

template <class Shape>
class SplitReduction {
 public:
  JAXGEMM_DEVICE SplitReduction(const Params& params, const BlockRole& role, int warp)
      : splits_(params.splits), role_(role), warp_(warp) {}

  JAXGEMM_DEVICE bool active() const { return splits_.value() > 1; }

  // The blocks of a cluster divide the fragments among them.
  JAXGEMM_DEVICE bool owns(int pass) const {
    return splits_.divide(fragment_index(pass)).remainder == role_.split;
  }

  // Parks this block's sums in its stages, which are idle now, and waits for the other blocks'.
  // The producer warps join the cluster barrier.
  JAXGEMM_DEVICE void publish(const typename Shape::Accumulator& sums, int valid_rows) const {
    cutlass::arch::NamedBarrier::sync(Shape::kConsumers * kGroupSize, kConsumersBarrier);
#pragma unroll
    for (int pass = 0; pass < Shape::kRowPasses; ++pass) {
      if (Shape::fragment_row(warp_, pass) >= valid_rows) continue;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const float* four = &sums[pass][4 * i];
        parked(pass)[i * kWarpSize] = {four[0], four[1], four[2], four[3]};
      }
    }
    // A plain cluster_sync() would also wait for global memory.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    meet_cluster();
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
  }

  JAXGEMM_DEVICE void collect(typename Shape::Fragment& sums, int pass) const {
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll 1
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
  static constexpr int kVectors = Shape::kCols / 8;

  JAXGEMM_DEVICE int fragment_index(int pass) const { return pass * Shape::kConsumerWarps + warp_; }

  JAXGEMM_DEVICE float4* parked(int pass) const {
    return reinterpret_cast<float4*>(shared_memory() + kBarrierBytes) +
           fragment_index(pass) * kVectors * kWarpSize + lane_index();
  }

  const Divisor& splits_;
  const BlockRole& role_;
  const int warp_;
};

}  // namespace jaxgemm::sm90
