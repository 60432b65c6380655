// Adds up the parts of a tile that stream-K has shared: see schedule/stream_k.h.
//
// Two warpgroups meet in a slot of the workspace. The first to arrive leaves its accumulators
// there, and is done with the tile. The second adds them to its own, and goes on up the tree, at
// the top of which it stores the result. A sum of two numbers is the same in either order, so the
// result does not depend on who comes first. Nor does a block ever wait for one that may not be
// running: the second waits only while the first is writing.
//
// Nothing clears the workspace beforehand, which would take a launch. A slot's flag is instead a
// random 64-bit token while the first writes, and its complement afterwards. Any other value means
// that the slot is free. The second erases the token, so no launch leaves one behind.
#pragma once

#include "sm90/store/deferred_steps.cuh"

namespace jaxgemm::sm90 {

template <class Mainloop>
struct WithStreamK : Mainloop {
  using Mainloop::Mainloop;
  static constexpr bool kIsStreamK = true;
  static_assert(Mainloop::kPingPongConsumers == 1 && Mainloop::kSlices == 1);
  static_assert(Mainloop::kConsumers <= StreamKParams::kFlagsPerBlock);
};

template <class Shape, class Base>
class StreamKEpilogue : public Base {
 public:
  using Accumulator = typename Shape::Accumulator;
  using Base::Base;

  JAXGEMM_DEVICE void sum_splits(Accumulator& accum, const Tile& tile) {
    if constexpr (Shape::kDefers) this->finish();
    finishes_ = true;
    const int parts = stream_k().schedule.parts();
    const bool is_shared = parts > 1 && tile.k_range.size() < this->params_.k_tiles;
    const int rows = Shape::kSwapped ? this->params_.cols - tile.col : tile.row_end - tile.row;
    if (!uniform(is_shared && Shape::warpgroup_down(this->warp_) < rows)) return;
    const TilePart& part = static_cast<const SharedTile&>(tile).part;
#pragma unroll 1
    for (int span = 1; finishes_ && span < parts; span *= 2) {
      if (uniform(part.second_run(span) < parts)) finishes_ = meet(accum, uniform(part.slot(span)));
    }
    if constexpr (Shape::kDefers) this->free_registers();
  }

  JAXGEMM_DEVICE bool changes_accumulators(const Tile& tile) const {
    return finishes_ && Base::changes_accumulators(tile);
  }

  JAXGEMM_DEVICE void store(Accumulator& accum, const Tile& tile) {
    if (finishes_) Base::store(accum, tile);
  }

 private:
  static constexpr int kVectorsPerPass = sizeof(typename Shape::Fragment) / sizeof(float4);
  static constexpr int kVectors = Shape::kPasses * kVectorsPerPass;

  JAXGEMM_DEVICE const StreamKParams& stream_k() const {
    return static_cast<const StepParams&>(this->params_).stream_k;
  }

  JAXGEMM_DEVICE int warpgroup() const { return this->warp_ / kWarpsPerGroup; }

  // Returns whether this warpgroup came second, and so holds the sum.
  JAXGEMM_DEVICE bool meet(Accumulator& accum, int slot) const {
    const int cluster_size = this->params_.cluster_m * this->params_.cluster_n;
    const int block = slot * cluster_size + cute::block_rank_in_cluster();
    const int thread = threadIdx.x % kGroupSize;
    uint64_t* flag = stream_k().flags + block * StreamKParams::kFlagsPerBlock + warpgroup();
    float4* vectors = stream_k().partial_sums + thread +
                      int64_t{block * Shape::kConsumers + warpgroup()} * kVectors * kGroupSize;
    const auto four = [&](int i) { return &accum[i / kVectorsPerPass][i % kVectorsPerPass * 4]; };

    if (any_in_warpgroup(thread == 0 && comes_second(flag))) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const float4 other = __ldcg(vectors + i * kGroupSize);
        float* own = four(i);
        own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
      }
      return true;
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float* own = four(i);
      __stcg(vectors + i * kGroupSize, float4{own[0], own[1], own[2], own[3]});
    }
    any_in_warpgroup(false);
    if (thread == 0) {
      asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(flag), "l"(~stream_k().token)
                   : "memory");
    }
    __syncwarp();
    return false;
  }

  // Claims a free slot. If it is taken, this waits until it is full, and frees its flag.
  JAXGEMM_DEVICE bool comes_second(uint64_t* flag) const {
    const uint64_t claimed = stream_k().token, full = ~claimed;
    uint64_t seen;
    asm volatile("atom.acquire.gpu.global.exch.b64 %0, [%1], %2;"
                 : "=l"(seen)
                 : "l"(flag), "l"(claimed)
                 : "memory");
    if (seen != claimed && seen != full) return false;
    while (seen != full) {
      asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
    }
    asm volatile("st.relaxed.gpu.global.b64 [%0], 0;" ::"l"(flag) : "memory");
    return true;
  }

  // This is also a barrier. Those with lower numbers belong to the stores.
  JAXGEMM_DEVICE bool any_in_warpgroup(bool holds) const {
    __syncwarp();
    uint32_t any;
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p;}"
        : "=r"(any)
        : "r"(int{holds}), "r"(1 + Shape::kConsumers + warpgroup()), "n"(kGroupSize)
        : "memory");
    return uniform(any);
  }

  bool finishes_ = true;  // Whether this warpgroup holds its part of the tile's result.
};

template <class Mainloop>
struct EpilogueFor<WithStreamK<Mainloop>> {
  using Type = StreamKEpilogue<WithStreamK<Mainloop>, EpilogueOf<Mainloop>>;
};

}  // namespace jaxgemm::sm90
