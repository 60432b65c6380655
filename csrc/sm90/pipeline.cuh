// The ring of shared-memory stages that TMA fills and wgmma drains.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "sm90/tile_walk.cuh"

namespace jaxgemm::sm90 {

constexpr int kStageWriters = 2;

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
  barriers().full[stage].init(kStageWriters);
  barriers().empty[stage].init(consumer_warps * params.cluster_m * params.cluster_n);
}

// Run by two warps, one for each operand. A warp that shares its scheduler with busy consumers gets
// about one instruction through in six cycles, so with small tiles this loop sets the pace.
//
// All lanes walk it, which keeps the coordinates in the uniform registers that TMA instructions
// read; one lane issues the copies.
template <class Stage>
class StageWriter {
 public:
  JAXGEMM_DEVICE StageWriter(const Params& params, const BlockRole& role, bool of_a)
      : params_(params), role_(role), of_a_(of_a), shared_(uniform(shared_memory())) {}

  JAXGEMM_DEVICE void load_tile(const Tile& tile) {
    const auto load_operand = [&](const OperandParams& operand, int offset, int row) {
      with_constant(operand.multicast, [&](auto multicast) {
        with_constant(operand.slabs == 1, [&](auto one_slab) {
          load_steps<multicast, one_slab>(operand, offset, row, tile);
        });
      });
    };
    of_a_ ? load_operand(params_.a, 0, tile.row)
          : load_operand(params_.b, Stage::kABytes, tile.col);
  }

 private:
  template <bool kMulticast, bool kOneSlab>
  JAXGEMM_DEVICE void load_steps(const OperandParams& operand, int offset, int row,
                                 const Tile& tile) {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    Barriers& barriers = *reinterpret_cast<Barriers*>(shared_);
    const int first_line = kMulticast ? role_.side * operand.lines : 0;
    uint8_t* const first_stage =
        uniform(shared_ + kBarrierBytes + offset + first_line * operand.line_bytes);
    const uint16_t pair = 0b11 << role_.rank_of(role_.split, 0);
    const int inner = uniform(tile.operand_inner * operand.moves.inner);
    const int outer = uniform(tile.batch.outer * operand.moves.outer);
    const int k = tile.depth_origin + tile.steps.begin * (operand.step_along + operand.step_lines);
    int along = uniform(operand.mn_major ? row : k);
    int line = uniform(first_line + (operand.mn_major ? k : row));
#pragma unroll 1
    for (int left = tile.steps.size(); left > 0; --left) {
      auto& full = barriers.full[cursor_.index];
      barriers.empty[cursor_.index].wait(cursor_.phase ^ 1);
      if (cute::elect_one_sync()) {
        auto* signal = reinterpret_cast<uint64_t*>(&full);
        full.arrive_and_expect_tx(operand.step_bytes);
        uint8_t* target = first_stage + cursor_.index * Stage::kBytes;
        int slab = 0, slab_along = along;
#pragma unroll 1
        do {
          if constexpr (kMulticast) {
            cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&operand.map, signal, pair, kHint, target,
                                                   slab_along, line, inner, outer);
          } else {
            cute::SM90_TMA_LOAD_4D::copy(&operand.map, signal, kHint, target, slab_along, line,
                                         inner, outer);
          }
          slab_along += operand.line_length;
          target += operand.slab_bytes;
        } while (!kOneSlab && ++slab < operand.slabs);
      }
      // A lane left behind could miss a whole phase of the barrier.
      __syncwarp();
      along += operand.step_along;
      line += operand.step_lines;
      cursor_.advance(params_.stages);
    }
  }

  const Params& params_;
  const BlockRole& role_;
  const bool of_a_;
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
