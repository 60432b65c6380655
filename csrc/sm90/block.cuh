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
  cutlass::arch::ClusterBarrier turn[2];  // Of ping-pong's teams.
  cutlass::arch::ClusterBarrier inbox_open;
  cutlass::arch::ClusterTransactionBarrier inbox_full;
};

JAXGEMM_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  return bytes;
}

JAXGEMM_DEVICE Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared_memory()); }

using jaxgemm::uniform;

// Working out a shared address again would mean reading a slow special register.
template <class T>
JAXGEMM_DEVICE T* uniform(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(uniform(cute::cast_smem_ptr_to_uint(shared))));
}

// Likewise keeps a lane's own value in a register.
JAXGEMM_DEVICE uint32_t kept(uint32_t value) { return __shfl_sync(kAllLanes, value, lane_index()); }

template <class Shape>
JAXGEMM_DEVICE void meet_all_consumers() {
  asm volatile("bar.sync 0, %0;" ::"n"(Shape::kConsumers * kGroupSize) : "memory");
}

JAXGEMM_DEVICE uint64_t l2_hint(bool streams) {
  using Hint = cute::TMA::CacheHintSm90;
  return uint64_t(streams ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
}

// A copy that ptxas cannot remove. A vector store straight from the running totals would put each
// in the same register bank as its partial sum, and every promotion would then take longer.
JAXGEMM_DEVICE float detached(float sum) { return __fadd_rn(sum, 0.0f); }

// Adds a fragment that lies in shared memory, where the lanes' vectors alternate.
template <int kCount>
JAXGEMM_DEVICE void add_vectors(float (&sums)[kCount], const float4* first) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float4 four = first[i / 4 * kWarpSize];
    sums[i] += four.x;
    sums[i + 1] += four.y;
    sums[i + 2] += four.z;
    sums[i + 3] += four.w;
  }
}

// Waits, the first time, until every barrier of the cluster exists. Each warp must, but only just
// before it uses one, so it can work out its first tile while they are set up.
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

// A cluster is `splits` squads of one, two or four blocks. Those of a squad compute neighbouring
// tiles over the same part of K, and each two that need the same rows of an operand share its load.
struct BlockRole {
  int squad_size, side, split;
  StepRange steps;

  JAXGEMM_DEVICE explicit BlockRole(const Params& params)
      : squad_size(params.cluster_m * params.cluster_n),
        side(cute::block_rank_in_cluster() & (squad_size - 1)),
        split(cute::block_rank_in_cluster() >> (squad_size >> 1)),
        steps(split_steps(params.steps, params.splits, split)) {}

  // The tile's place in the squad: 0 or 1.
  JAXGEMM_DEVICE int down(const Params& params) const { return side & (params.cluster_m - 1); }
  JAXGEMM_DEVICE int across(const Params& params) const { return side >> (params.cluster_m - 1); }

  JAXGEMM_DEVICE int rank_of(int other_split, int other_side) const {
    return other_split * squad_size + other_side;
  }
};

}  // namespace jaxgemm::sm90
