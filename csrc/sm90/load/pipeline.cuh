// The ring of shared-memory stages that TMA fills and wgmma drains.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "sm90/schedule/tile_walk.cuh"

namespace jaxgemm::sm90 {

// One stage holds one step of K: the tile's rows of A, then its rows of B, then any of B or
// its scales that TMA cannot address.
template <int kBytesOfA, int kBytesOfB, int kBytesCopied = 0, bool kIsGathered = false>
struct StageLayout {
  static constexpr int kABytes = kBytesOfA;
  static constexpr bool kLoadsB = kBytesOfB > 0;
  static constexpr int kCopiedOffset = kBytesOfA + kBytesOfB;
  static constexpr int kBytes = kCopiedOffset + round_up(kBytesCopied, 8 * kLineBytes);
  // Every lane that copies or reads that last part arrives on its own.
  static constexpr bool kHasCopies = kBytesCopied > 0;
  static constexpr int kArrivals =
      kStageWriters + (kHasCopies || kIsGathered) * kCopierWarps * kWarpSize;
};

// A stage is free once every consumer warp of the squad has left it, because a producer also writes
// into its partners. One lane sets up all that there can be: ptxas turns a barrier
// for each lane into a loop with a fence in it.
template <class Stage>
JAXGEMM_DEVICE void init_pipeline(const Params& params, int consumer_warps) {
  const int readers = params.cluster_m * params.cluster_n + Stage::kHasCopies * (kWarpSize - 1);
#pragma unroll
  for (int stage = 0; stage < kMaxStages; ++stage) {
    barriers().full[stage].init(Stage::kArrivals);
    barriers().empty[stage].init(consumer_warps * readers);
  }
}

// Run by two warps, one for each operand. A warp that shares its scheduler with busy consumers gets
// about one instruction through in six cycles, so with small tiles this loop sets the pace.
//
// All lanes walk it, which keeps the coordinates in the uniform registers that TMA instructions
// read; one lane issues the copies.
//
// With a gate, its weight fills the first half of B's part of a stage. In a pair of products, the
// gate's operands fill the second half of the steps.
template <class Stage, LayerStep::Kind kStep>
class StageWriter {
  static constexpr int kWeights = kStep == LayerStep::Kind::kGate ? 2 : 1;
  static constexpr bool kIsPair = kStep == LayerStep::Kind::kPair;

 public:
  JAXGEMM_DEVICE StageWriter(const Params& params, const BlockRole& role, bool of_b)
      : operand_(params.operands[of_b]),
        maps_(params.maps[of_b]),
        to_gate_maps_(kWeights > 1 || kIsPair
                          ? &static_cast<const StepParams&>(params).gate_maps->map -
                                &params.maps->map
                          : 0),
        stages_(params.stages),
        cols_(params.cols),
        of_b_(of_b) {
    const int half = of_b ? role.down(params) : role.across(params);
    first_line_ = operand_.alone ? 0 : half * operand_.lines;
    barriers_ = uniform(&barriers());
    first_stage_ = uniform(shared_memory() + kHeaderBytes + of_b * Stage::kABytes +
                           first_line_ * operand_.line_bytes);
    const int partner = role.side ^ (of_b ? 1 : params.cluster_m);
    pair_ = (1 << role.side | 1 << partner) << role.rank_of(role.split, 0);
  }

  JAXGEMM_DEVICE void load_tile(const TileToLoad& tile) {
    with_constant(operand_.alone, [&](auto alone) { load_steps<!alone>(tile); });
  }

 private:
  struct Copies {
    const CUtensorMap* map;
    int slabs;       // That this block copies,
    int step_bytes;  // and what arrives, with its partner's.
  };

  // TMA takes longer to fill a line past the edge with zeros than to fetch one, and a slow edge
  // tile holds up its whole wave. So those rows stay stale: they reach nothing that is stored.
  template <bool kMulticast>
  JAXGEMM_DEVICE Copies plan_copies(int rows) const {
    const OperandParams o = operand_;
    const auto lines_from = [&](int first) {
      return (rows > first) * (rows <= first + o.edge_lines ? o.edge_lines : o.lines);
    };
    // Both layouts' answers, since a branch would take longer than the other's.
    const int own = lines_from(kMulticast ? first_line_ : 0);
    const int both = lines_from(0) + (kMulticast ? lines_from(o.lines) : 0);
    const int slabs = __vimin_s32_relu((rows + o.line_length - 1) >> o.line_shift, o.slabs);
    return {o.k_major & (own < o.lines) ? &maps_.edge_map : &maps_.map,
            o.k_major ? (own > 0) * o.slabs : slabs,
            o.k_major ? both * o.slabs * o.line_bytes : slabs * o.slab_bytes};
  }

  template <bool kMulticast>
  JAXGEMM_DEVICE void load_steps(const TileToLoad& tile) {
    const OperandParams& operand = operand_;
    const uint64_t hint = l2_hint(operand.streams);
    const int inner = uniform(tile.operand_inner * operand.moves.inner);
    const int outer = uniform(tile.batch.outer * operand.moves.outer);
    const int k = tile.depth_origin + tile.steps.begin * (operand.step_along + operand.step_lines);
    const int row = of_b_ ? tile.col : tile.row;
    Copies copies = plan_copies<kMulticast>(uniform((of_b_ ? cols_ : tile.row_end) - row));
    int along = uniform(operand.k_major ? k : row);
    int line = uniform(first_line_ + (operand.k_major ? row : k));
#pragma unroll 1
    for (int left = tile.steps.size(); left > 0; --left) {
      if (kIsPair && 2 * left == tile.steps.size()) {
        copies.map += to_gate_maps_;
        along -= left * operand.step_along;
        line -= left * operand.step_lines;
      }
      auto& full = barriers_->full[cursor_.index];
      barriers_->empty[cursor_.index].wait(cursor_.phase ^ 1);
      if (cute::elect_one_sync()) {
        auto* signal = reinterpret_cast<uint64_t*>(&full);
        const int weights = kWeights > 1 && of_b_ ? kWeights : 1;
        full.arrive_and_expect_tx(weights * copies.step_bytes);
#pragma unroll
        for (int weight = 0; weight < weights; ++weight) {
          const CUtensorMap* map = copies.map + (weights - 1 - weight) * to_gate_maps_;
          uint8_t* target = first_stage_ + cursor_.index * Stage::kBytes +
                            weight * (Stage::kCopiedOffset - Stage::kABytes) / 2;
          int slab_along = along;
#pragma unroll 1
          for (int slab = 0; slab < copies.slabs; ++slab) {
            if constexpr (kMulticast) {
              cute::SM90_TMA_LOAD_MULTICAST_4D::copy(map, signal, pair_, hint, target, slab_along,
                                                     line, inner, outer);
            } else {
              cute::SM90_TMA_LOAD_4D::copy(map, signal, hint, target, slab_along, line, inner,
                                           outer);
            }
            slab_along += operand.line_length;
            target += operand.slab_bytes;
          }
        }
      }
      // A lane left behind could miss a whole phase of the barrier.
      __syncwarp();
      along += operand.step_along;
      line += operand.step_lines;
      cursor_.advance(stages_);
    }
  }

  const OperandParams& operand_;
  const OperandMaps& maps_;
  const int to_gate_maps_;
  const int stages_, cols_;
  const bool of_b_;
  int first_line_;
  Barriers* barriers_;
  uint8_t* first_stage_;
  uint16_t pair_;
  RingCursor cursor_;
};

// For a mainloop that needs nothing but TMA's loads.
struct NoCopier {
  JAXGEMM_DEVICE NoCopier(const Params&, int) {}
  JAXGEMM_DEVICE void load_tile(const Tile&) {}
  JAXGEMM_DEVICE void finish() {}
};

// Run by every consumer warp.
template <class Stage, int kSlices = 1>
class StageReader {
 public:
  // The warp's warpgroup multiplies the rows of A from `first_row` on, and B's from `first_col`.
  JAXGEMM_DEVICE StageReader(const Params& params, const BlockRole& role, int first_row,
                             int slice = 0, int first_col = 0)
      : barriers_(uniform(&barriers())),
        first_a_(uniform(descriptor_address(kHeaderBytes + first_row * kLineBytes))),
        first_b_(
            uniform(descriptor_address(kHeaderBytes + Stage::kABytes + first_col * kLineBytes))),
        stages_(params.stages / kSlices),
        slice_(slice),
        signalled_(kept(barriers_to_signal(role))) {}

  // Waits for the next stage to fill, and returns its index.
  JAXGEMM_DEVICE int acquire() {
    const int stage = cursor_.index * kSlices + slice_;
    barriers_->full[stage].wait(cursor_.phase);
    cursor_.advance(stages_);
    return stage;
  }

  // Leaves that many steps to other warps.
  JAXGEMM_DEVICE void skip(int steps) { cursor_.advance(stages_, steps); }

  // Predicated by hand: a branch here would make ptxas serialise the wgmmas in flight.
  JAXGEMM_DEVICE void release(int stage, bool held = true) const {
    if constexpr (Stage::kHasCopies) {
      asm volatile(
          "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(
              cute::cast_smem_ptr_to_uint(&barriers_->empty[stage])),
          "r"(int{held})
          : "memory");
    }
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::
            "r"(signalled_ + stage * 8),
        "r"(held ? signalled_ : 0)
        : "memory");
  }

  JAXGEMM_DEVICE uint32_t a_address(int stage) const { return first_a_ + stage * kStageUnits; }
  JAXGEMM_DEVICE uint32_t b_address(int stage) const { return first_b_ + stage * kStageUnits; }

 private:
  static constexpr int kStageUnits = Stage::kBytes / kDescriptorUnit;

  // Lane i signals side i of the squad, but for its own block if every lane does that.
  static JAXGEMM_DEVICE uint32_t barriers_to_signal(const BlockRole& role) {
    const int side = lane_index();
    if (side >= role.squad_size || (Stage::kHasCopies && side == role.side)) return 0;
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(barriers().empty),
                                role.rank_of(role.split, side));
  }

  // The high bits of a shared address hold the block's rank, which descriptors have no room for.
  static JAXGEMM_DEVICE uint32_t descriptor_address(int offset) {
    return (cute::cast_smem_ptr_to_uint(shared_memory() + offset) & 0x3FFFF) / kDescriptorUnit;
  }

  Barriers* const barriers_;
  const uint32_t first_a_, first_b_;
  const int stages_, slice_;
  const uint32_t signalled_;
  RingCursor cursor_;
};

}  // namespace jaxgemm::sm90
