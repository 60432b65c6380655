// The ring of shared-memory stages that TMA fills and wgmma drains.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "sm90/tile_walk.cuh"

namespace jaxgemm::sm90 {

// One stage holds one step of K: the tile's rows of A, then its rows of B.
template <int kBytesOfA, int kBytesOfB>
struct StageLayout {
  static constexpr int kABytes = kBytesOfA;
  static constexpr int kBytes = kBytesOfA + kBytesOfB;
};

// A stage is free once every consumer warp of both blocks of a pair has left it, because each
// producer writes into both blocks.
JAXGEMM_DEVICE void init_pipeline(const Params& params, int consumer_warps) {
  const int stage = lane_index();
  if (stage >= params.stages) return;
  barriers().full[stage].init(1);
  barriers().empty[stage].init(consumer_warps * params.cluster_m * params.cluster_n);
}

// Run by one warp. All its lanes walk the loop, which keeps the coordinates in the uniform
// registers that TMA instructions read; one lane issues the copies.
template <class Stage>
class StageWriter {
 public:
  JAXGEMM_DEVICE StageWriter(const Params& params, const BlockRole& role)
      : params_(params), role_(role), shared_(uniform(shared_memory())) {}

  JAXGEMM_DEVICE void load_tile(const Tile& tile) {
    Barriers& barriers = *reinterpret_cast<Barriers*>(shared_);
#pragma unroll 1
    for (int step = tile.steps.begin; step < tile.steps.end; ++step) {
      auto& full = barriers.full[cursor_.index];
      uint8_t* stage = shared_ + kBarrierBytes + cursor_.index * Stage::kBytes;
      barriers.empty[cursor_.index].wait(cursor_.phase ^ 1);
      if (cute::elect_one_sync()) {
        auto* signal = reinterpret_cast<uint64_t*>(&full);
        full.arrive_and_expect_tx(params_.bytes_per_step);
        load(params_.b, stage + Stage::kABytes, signal, tile, tile.col, step);
        load(params_.a, stage, signal, tile, tile.row, step);
      }
      // A lane left behind could miss a whole phase of the barrier.
      __syncwarp();
      cursor_.advance(params_.stages);
    }
  }

 private:
  JAXGEMM_DEVICE void load(const OperandParams& operand, uint8_t* target, uint64_t* full,
                           const Tile& tile, int row, int step) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const int first_line = operand.multicast ? role_.side * operand.lines : 0;
    const int k = tile.depth_origin + step * operand.step_length;
    const int line = first_line + (operand.mn_major ? k : row);
    const int inner = tile.operand_inner * operand.moves.inner;
    const int outer = tile.batch.outer * operand.moves.outer;
    int along = operand.mn_major ? row : k, slab = 0;
    target += first_line * operand.line_bytes;
#pragma unroll 1
    do {
      if (operand.multicast) {
        const uint16_t pair = 0b11 << role_.rank_of(role_.split, 0);
        cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&operand.map, full, pair, kHint, target, along, line,
                                               inner, outer);
      } else {
        cute::SM90_TMA_LOAD_4D::copy(&operand.map, full, kHint, target, along, line, inner, outer);
      }
      along += operand.line_length;
      target += operand.slab_bytes;
    } while (++slab < operand.slabs);
  }

  const Params& params_;
  const BlockRole& role_;
  uint8_t* const shared_;
  RingCursor cursor_;
};

// Run by every consumer warp.
template <class Stage>
class StageReader {
 public:
  // The warp's warpgroup multiplies the rows of A from `first_row` on.
  JAXGEMM_DEVICE StageReader(const Params& params, const BlockRole& role, int first_row)
      : barriers_(uniform(&barriers())),
        first_a_(uniform(descriptor_address(kBarrierBytes + first_row * kLineBytes))),
        first_b_(uniform(descriptor_address(kBarrierBytes + Stage::kABytes))),
        stages_(params.stages),
        signalled_(lane_index() < role.pair_size
                       ? cute::set_block_rank(cute::cast_smem_ptr_to_uint(barriers().empty),
                                              role.rank_of(role.split, lane_index()))
                       : 0) {
    // Or ptxas would work it out again at every step.
    signalled_ = __shfl_sync(kAllLanes, signalled_, lane_index());
  }

  // Waits for the next stage to fill, and returns its index.
  JAXGEMM_DEVICE int acquire() {
    const int stage = cursor_.index;
    barriers_->full[stage].wait(cursor_.phase);
    cursor_.advance(stages_);
    return stage;
  }

  JAXGEMM_DEVICE void release(int stage) const {
    if (signalled_ == 0) return;
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(signalled_ + stage * 8)
                 : "memory");
  }

  JAXGEMM_DEVICE uint32_t a_address(int stage) const { return first_a_ + stage * kStageUnits; }
  JAXGEMM_DEVICE uint32_t b_address(int stage) const { return first_b_ + stage * kStageUnits; }

 private:
  static constexpr int kStageUnits = Stage::kBytes / kDescriptorUnit;

  // The high bits of a shared address hold the block's rank, which descriptors have no room for.
  static JAXGEMM_DEVICE uint32_t descriptor_address(int offset) {
    return (cute::cast_smem_ptr_to_uint(shared_memory() + offset) & 0x3FFFF) / kDescriptorUnit;
  }

  Barriers* const barriers_;
  const uint32_t first_a_, first_b_;
  const int stages_;
  uint32_t signalled_;  // Lane i's: the `empty` barriers of side i of the pair.
  RingCursor cursor_;
};

}  // namespace jaxgemm::sm90
