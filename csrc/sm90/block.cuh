// A block's place in its cluster, its shared memory, and the tiles it computes.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_desc.hpp>

#include "common/convert.cuh"
#include "sm90/params.h"

namespace jaxgemm::sm90 {

// The producer warpgroup has a warp for each operand, and two that copy what TMA cannot.
constexpr int kStageWriters = 2;
constexpr int kCopierWarps = 2;
constexpr int kScaleSlots = 2;

struct Barriers {
  cutlass::arch::ClusterTransactionBarrier full[kMaxStages];
  cutlass::arch::ClusterBarrier empty[kMaxStages];
  cutlass::arch::ClusterBarrier scales_full[kScaleSlots], scales_empty[kScaleSlots];
  // These tell each of ping-pong's consumer warpgroups that it is its turn.
  cutlass::arch::ClusterBarrier turn[2];
  cutlass::arch::ClusterBarrier inbox_open;
  cutlass::arch::ClusterTransactionBarrier inbox_full;
};

JAXGEMM_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  return bytes;
}

JAXGEMM_DEVICE Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared_memory()); }

using jaxgemm::uniform;

// Keeps a shared address in a uniform register. Computing it again would mean reading a slow
// special register.
template <class T>
JAXGEMM_DEVICE T* uniform(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(uniform(cute::cast_smem_ptr_to_uint(shared))));
}

// Keeps a lane's own value in a register, where ptxas would compute it again at each use.
JAXGEMM_DEVICE uint32_t in_register(uint32_t value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

template <class Shape>
JAXGEMM_DEVICE void meet_all_consumers() {
  asm volatile("bar.sync 0, %0;" ::"n"(Shape::kConsumers * kGroupSize) : "memory");
}

JAXGEMM_DEVICE uint64_t l2_hint(bool streams) {
  using Hint = cute::TMA::CacheHintSm90;
  return uint64_t(streams ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
}

// Returns a copy that ptxas cannot remove. A vector store straight from the running totals would
// put each in the same register bank as its partial sum, and every promotion would then take
// longer.
JAXGEMM_DEVICE float detached(float sum) { return __fadd_rn(sum, 0.0f); }

// Adds a fragment from shared memory, where the vectors of the 32 lanes are interleaved.
template <int kCount>
JAXGEMM_DEVICE void add_vectors(float (&accum)[kCount], const float4* first) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float4 four = first[i / 4 * kWarpSize];
    accum[i] += four.x;
    accum[i + 1] += four.y;
    accum[i + 2] += four.z;
    accum[i + 3] += four.w;
  }
}

// The first call of `pass` waits until every barrier of the cluster is initialised. Each warp must
// wait for that, but only just before it uses a barrier, so it can work out its first tile
// meanwhile.
class StartGate {
 public:
  JAXGEMM_DEVICE StartGate() { cute::cluster_arrive_relaxed(); }

  JAXGEMM_DEVICE void pass() {
    if (!passed_) cute::cluster_wait();
    passed_ = true;
  }

 private:
  bool passed_ = false;
};

// A mainloop calls this while its wgmmas run, if it is given nothing else to do.
struct Idle {
  JAXGEMM_DEVICE void operator()() const {}
};

// A position in a ring of buffers, with the parity that its barriers are waited on.
struct RingCursor {
  int index = 0;
  uint32_t phase = 0;

  JAXGEMM_DEVICE void advance(int size) {
    if (++index == size) {
      index = 0;
      phase ^= 1;
    }
  }

  JAXGEMM_DEVICE void advance(int size, int count) {
    const uint32_t rounds = uint32_t(index + count) / size;
    index += count - rounds * size;
    phase ^= rounds & 1;
  }
};

// A cluster is `splits` multicast groups of one, two or four blocks. The blocks of a multicast
// group compute neighbouring tiles over the same part of K, and each two that need the same rows of
// an operand share their load. `side` is the block's index in its multicast group.
struct BlockRole {
  int multicast_size, side, split;
  KRange k_range;

  JAXGEMM_DEVICE explicit BlockRole(const Params& params)
      : multicast_size(params.cluster_m * params.cluster_n),
        side(cute::block_rank_in_cluster() & (multicast_size - 1)),
        split(cute::block_rank_in_cluster() >> (multicast_size >> 1)),
        k_range(split_k_tiles(params.k_tiles, params.splits, split)) {}

  // These give the tile's position in the multicast group, as 0 or 1.
  JAXGEMM_DEVICE int down(const Params& params) const { return side & (params.cluster_m - 1); }
  JAXGEMM_DEVICE int across(const Params& params) const { return side >> (params.cluster_m - 1); }

  JAXGEMM_DEVICE int rank_of(int other_split, int other_side) const {
    return other_split * multicast_size + other_side;
  }
};

}  // namespace jaxgemm::sm90
