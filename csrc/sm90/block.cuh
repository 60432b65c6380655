// A block's place in its cluster, its shared memory, and the tiles it computes.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "common/convert.cuh"
#include "sm90/params.h"

namespace jaxgemm::sm90 {

constexpr int kScaleSlots = 2;

struct Barriers {
  cutlass::arch::ClusterTransactionBarrier full[kMaxStages];
  cutlass::arch::ClusterBarrier empty[kMaxStages];
  cutlass::arch::ClusterBarrier scales_full[kScaleSlots], scales_empty[kScaleSlots];
};
static_assert(sizeof(Barriers) <= kBarrierBytes);

JAXGEMM_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  return bytes;
}

JAXGEMM_DEVICE Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared_memory()); }

JAXGEMM_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// Marks a value as the same in every lane, so that it and what derives from it (wgmma descriptors
// above all) live in uniform registers. It also stops ptxas from computing the value again inside a
// loop, which for a shared address means reading a slow special register.
JAXGEMM_DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

template <class T>
JAXGEMM_DEVICE T* uniform(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(uniform(cute::cast_smem_ptr_to_uint(shared))));
}

JAXGEMM_DEVICE int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// A barrier for every thread of the cluster, which orders no memory.
JAXGEMM_DEVICE void meet_cluster() {
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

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
};

// A cluster is `splits` groups of one or two blocks. The two of a pair compute neighbouring tiles
// over the same part of K.
struct BlockRole {
  int pair_size, side, split;
  StepRange steps;

  JAXGEMM_DEVICE explicit BlockRole(const Params& params)
      : pair_size(params.cluster_m * params.cluster_n),
        side(cute::block_rank_in_cluster() & (pair_size - 1)),
        split(cute::block_rank_in_cluster() >> (pair_size - 1)),
        steps(split_steps(params.steps, params.splits, split)) {}

  JAXGEMM_DEVICE int rank_of(int other_split, int other_side) const {
    return other_split * pair_size + other_side;
  }
};

JAXGEMM_DEVICE bool is_masked_out(const Params& params, const TileOrigin& tile) {
  const RowMask& mask = params.epilogue.row_mask;
  if (!mask) return false;
  const int end = min(tile.row + params.scheduler.tile_rows(), params.epilogue.out.rows);
  uint32_t selected = 0;
#pragma unroll 1
  for (int row = tile.row; row < end; row += RowMask::kRowsPerWord) {
    selected |= mask.word(tile.member, row);
  }
  return selected == 0;
}

// Every warp of a block walks the same tiles in the same order, each at its own pace.
template <class Shape, class F>
JAXGEMM_DEVICE void for_each_tile(const Params& params, const BlockRole& role, F&& body) {
  const int clusters = cute::cluster_grid_dims().x;
#pragma unroll 1
  for (int index = cute::cluster_id_in_grid().x; index < params.scheduler.count();
       index += clusters) {
    TileOrigin tile = params.scheduler.origin(index);
    if constexpr (Shape::kTakesRowMask) {
      if (is_masked_out(params, tile)) continue;
    }
    tile.row += role.side * (params.cluster_m - 1) * Shape::kRows;
    tile.col += role.side * (params.cluster_n - 1) * Shape::kCols;
    body(tile);
  }
}

}  // namespace jaxgemm::sm90
