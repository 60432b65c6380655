// Stages block scales in shared memory, beside the operand pipeline.
//
// Scales are stored row by row, so one k-tile needs a column of them. That is a gather, which TMA
// cannot do for most K. The producer warpgroup's two idle warps do it, eight k-tiles or more at a
// time, which uses the whole of each 32-byte sector that they touch.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "sm90/schedule/tile_walk.cuh"

namespace jaxgemm::sm90 {

// One k-tile has a scale for each row of the tile, and then one for each `kGroupCols` columns,
// unless that is 0.
template <class TileShape, int kColsPerScale,
          LayerStep::Kind kLayerStepKind = LayerStep::Kind::kNone>
struct ScaleLayout {
  using Shape = TileShape;
  static constexpr int kGroupCols = kColsPerScale;
  // With a gate, the first group of columns is the gate's, and the second is the up projection's.
  static constexpr bool kGated = kLayerStepKind == LayerStep::Kind::kGate;
  static constexpr bool kIsPair = kLayerStepKind == LayerStep::Kind::kPair;
  static constexpr int kGroups = kGroupCols ? Shape::kCols / std::max(kGroupCols, 1) : 0;
  // This is an odd multiple of 4 floats, so that eight k-tiles of a row land in different banks.
  static constexpr int kKTileFloats = round_up(Shape::kRows + kGroups, 4) | 4;
  // Changing slots holds the consumers up. Wide tiles have the shared memory to do it half as
  // often.
  static constexpr int kKTiles = Shape::kCols >= 192 ? 16 : 8;
  static constexpr int kSlotFloats = kKTiles * kKTileFloats;
  static constexpr int kBytes = kScaleSlots * kSlotFloats * sizeof(float);

  static JAXGEMM_DEVICE float* slot(const Params& params, int index) {
    return reinterpret_cast<float*>(shared_memory() + params.scales_offset) + index * kSlotFloats;
  }

  // A thread holds rows r and r + 8 of a fragment, so their scales are adjacent, for one 8-byte
  // read. In a swapped kernel it also holds the row after each.
  static JAXGEMM_DEVICE int row_position(int row) {
    if (Shape::kSwapped) return (row & ~14) + (row & 6) * 2 + (row >> 2 & 2);
    return (row & ~15) + (row & 7) * 2 + (row >> 3 & 1);
  }
};

JAXGEMM_DEVICE void init_scale_pipeline(int consumer_warps) {
#pragma unroll
  for (int slot = 0; slot < kScaleSlots; ++slot) {
    barriers().scales_full[slot].init(kCopierWarps * kWarpSize);
    barriers().scales_empty[slot].init(consumer_warps * kWarpSize);
  }
}

// Two warps run this. They share the work evenly, because the slowest scheduler sets the consumers'
// pace.
template <class Layout, int kKTilesPerScale>
class ScaleWriter {
 public:
  JAXGEMM_DEVICE ScaleWriter(const Params& params, int warp)
      : params_(params), entry_((warp * kWarpSize + lane_index()) / Layout::kKTiles) {}

  JAXGEMM_DEVICE void load_tile(const Tile& tile) {
    load_tile(tile, [](int) {});
  }

  // Calls `after_slot` with the first k-tile of each slot, once its copies are under way.
  template <class F>
  JAXGEMM_DEVICE void load_tile(const Tile& tile, F&& after_slot) {
#pragma unroll 1
    for (int first = tile.k_range.begin; first < tile.k_range.end; first += Layout::kKTiles) {
      barriers().scales_empty[cursor_.index].wait(cursor_.phase ^ 1);
      const int in_slot = lane_index() % Layout::kKTiles;
      float* k_tile = Layout::slot(params_, cursor_.index) + in_slot * Layout::kKTileFloats;
      if (first + in_slot < tile.k_range.end) {
        const bool of_gate = Layout::kIsPair && 2 * (first + in_slot) >= params_.k_tiles;
        const int block = (first + in_slot - of_gate * (params_.k_tiles / 2)) / kKTilesPerScale;
        load_rows(tile, block, of_gate, k_tile);
        if constexpr (Layout::kGroups > 0) load_cols(tile, block, of_gate, k_tile + Shape::kRows);
      }
      // The first of these two arrivals holds the barrier up until the lane's copies have landed.
      auto& full = barriers().scales_full[cursor_.index];
      cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<uint64_t*>(&full));
      full.arrive();
      cursor_.advance(kScaleSlots);
      after_slot(first);
    }
  }

  JAXGEMM_DEVICE void finish() { cutlass::arch::cp_async_wait<0>(); }

 private:
  using Shape = typename Layout::Shape;
  static constexpr int kLanesPerKTile = kCopierWarps * kWarpSize / Layout::kKTiles;

  // Entries past the edge of the result stay stale, like the operand rows that they scale.
  JAXGEMM_DEVICE void load_rows(const Tile& tile, int block, bool of_gate, float* k_tile) const {
    const Matrix& scales = params_.a_scales.scales;
    const int rows = min(Shape::kRows, tile.row_end - tile.row);
    const int stride = kWarpRows * scales.row_stride;
#pragma unroll 1
    for (int row = entry_; row < kWarpRows; row += kLanesPerKTile) {
      gather<kWarpRows>(params_.a_scales, of_gate, scales.offset(tile.batch, tile.row + row, block),
                        (rows - row + kWarpRows - 1) >> 4, k_tile + Layout::row_position(row),
                        [&](int i) { return i * stride; });
    }
  }

  JAXGEMM_DEVICE void load_cols(const Tile& tile, int block, bool of_gate, float* k_tile) const {
    const Matrix& scales = params_.b_scales.scales;
    if constexpr (Layout::kGated) {
      static_assert(Layout::kGroups == 2);
      // A cluster's second tile may lie past the edge.
      const int count = entry_ < 2 && tile.col < params_.cols;
      return gather<1>(params_.b_scales, entry_ == 0,
                       scales.offset(tile.batch, tile.col / kScaleBlock, block), count,
                       k_tile + entry_, [](int) { return 0; });
    }
    constexpr int kStride = kLanesPerKTile * Layout::kGroupCols;
    const int col = tile.col + entry_ * Layout::kGroupCols;
    const int end = min(tile.col + Shape::kCols, params_.cols), stride = scales.row_stride;
    gather<kLanesPerKTile>(params_.b_scales, of_gate, scales.offset(tile.batch, 0, block),
                           ceil_div(end - col, kStride), k_tile + entry_, [&](int i) {
                             return ((col + i * kStride) >> params_.b_scales.row_shift) * stride;
                           });
  }

  // These warps share their schedulers with the consumers, so every instruction here counts.
  template <int kTargetStride, class Offset>
  static JAXGEMM_DEVICE void gather(const ScaleParams& p, bool of_gate, int64_t first, int count,
                                    float* target, Offset offset) {
    const Matrix& scales = p.scales;
    const void* data = of_gate ? p.of_gate : scales.data;
    if (scales && scales.dtype == DType::kF32) {
      const float* source = static_cast<const float*>(data) + first;
      // Asynchronous copies need no registers, so all of them are in flight at once.
#pragma unroll 4
      for (int i = 0; i < count; ++i) {
        cutlass::arch::cp_async<sizeof(float), cutlass::arch::CacheOperation::Always>(
            target + i * kTargetStride, source + offset(i));
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        target[i * kTargetStride] =
            scales ? load_as_float(data, scales.dtype, first + offset(i)) : 1.0f;
      }
    }
  }

  const Params& params_;
  const int entry_;
  RingCursor cursor_;
};

// Every consumer warp runs this.
template <class Layout>
class ScaleReader {
 public:
  // Returns the scales of a k-tile, given those of the one before it.
  JAXGEMM_DEVICE const float* next_k_tile(const Params& params, int k_tile, const float* previous) {
    if (k_tile % Layout::kKTiles != 0) return previous + Layout::kKTileFloats;
    if (k_tile > 0) release();
    barriers().scales_full[cursor_.index].wait(cursor_.phase);
    return Layout::slot(params, cursor_.index);
  }

  // Call it at the end of a tile.
  JAXGEMM_DEVICE void release() {
    barriers().scales_empty[cursor_.index].arrive();
    cursor_.advance(kScaleSlots);
  }

 private:
  RingCursor cursor_;
};

}  // namespace jaxgemm::sm90
