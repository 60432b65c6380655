// The ring of shared-memory stages that TMA fills and wgmma drains.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "sm90/block.cuh"

namespace jaxgemm::sm90 {

// One stage holds one step of K: the tile's rows of A, then its rows of B.
template <class Shape, bool kMayBeMnMajor>
struct StageLayout {
  static constexpr int kABytes = Shape::kRows * kLineBytes;
  static constexpr int kBytes =
      kABytes + round_up(Shape::kCols, kMayBeMnMajor ? kSlabRows : 1) * kLineBytes;
};

// A stage is free once every consumer warp of both blocks of a pair has left it, because each
// producer writes into both blocks.
JAXGEMM_DEVICE void init_pipeline(const Params& params, int consumer_warps) {
  const int stage = lane_index();
  if (stage >= params.stages) return;
  barriers().full[stage].init(1);
  barriers().empty[stage].init(consumer_warps * params.cluster_m * params.cluster_n);
}

// Run by one thread of the block.
template <class Stage>
class StageWriter {
 public:
  JAXGEMM_DEVICE StageWriter(const Params& params, const BlockRole& role, int step_elements)
      : params_(params), role_(role), step_elements_(step_elements) {}

  JAXGEMM_DEVICE void load_tile(const TileOrigin& tile) {
#pragma unroll 1
    for (int step = role_.steps.begin; step < role_.steps.end; ++step) {
      barriers().empty[cursor_.index].wait(cursor_.phase ^ 1);
      barriers().full[cursor_.index].arrive_and_expect_tx(params_.bytes_per_step);
      uint8_t* stage = shared_memory() + kBarrierBytes + cursor_.index * Stage::kBytes;
      load(params_.a, stage, tile.batch, tile.row, step * step_elements_);
      load(params_.b, stage + Stage::kABytes, tile.batch, tile.col, step * step_elements_);
      cursor_.advance(params_.stages);
    }
  }

 private:
  JAXGEMM_DEVICE void load(const OperandParams& operand, uint8_t* target, BatchIndex batch, int row,
                           int k) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    auto* full = reinterpret_cast<uint64_t*>(&barriers().full[cursor_.index]);
    const int first_line = operand.multicast ? role_.side * operand.lines : 0;
    const int inner = batch.inner * operand.moves.inner, outer = batch.outer * operand.moves.outer;
    const int line = (operand.mn_major ? k : row) + first_line;
    int along = operand.mn_major ? row : k;
    target += first_line * kLineBytes;
#pragma unroll 1
    for (int slab = 0; slab < operand.slabs; ++slab, along += kSlabRows, target += kSlabBytes) {
      if (operand.multicast) {
        const uint16_t pair = 0b11 << role_.rank_of(role_.split, 0);
        cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&operand.map, full, pair, kHint, target, along, line,
                                               inner, outer);
      } else {
        cute::SM90_TMA_LOAD_4D::copy(&operand.map, full, kHint, target, along, line, inner, outer);
      }
    }
  }

  const Params& params_;
  const BlockRole& role_;
  const int step_elements_;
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
        signals_(lane_index() < role.pair_size),
        signalled_rank_(role.rank_of(role.split, lane_index())) {}

  // Waits for the next stage to fill, and returns its index.
  JAXGEMM_DEVICE int acquire() {
    const int stage = cursor_.index;
    barriers_->full[stage].wait(cursor_.phase);
    cursor_.advance(stages_);
    return stage;
  }

  JAXGEMM_DEVICE void release(int stage) const {
    barriers_->empty[stage].arrive(signalled_rank_, signals_);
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
  const bool signals_;
  const int signalled_rank_;
  RingCursor cursor_;
};

}  // namespace jaxgemm::sm90
