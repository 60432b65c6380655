// Stages block scales in shared memory, beside the operand pipeline.
//
// Scales lie row by row, so one step needs a column of them: a gather that TMA cannot do for most
// K. The producer warpgroup's three idle warps do it, eight steps at a time, which uses the whole
// of each 32-byte sector they touch.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "sm90/block.cuh"

namespace jaxgemm::sm90 {

constexpr int kStepsPerScaleSlot = 8;
constexpr int kScaleWarps = 3;

// One step's scales: one for each row of the tile, then one for each `kGroupCols` columns.
template <class TileShape, int kColsPerScale>
struct ScaleLayout {
  using Shape = TileShape;
  static constexpr int kGroupCols = kColsPerScale;
  static constexpr int kGroups = Shape::kCols / kGroupCols;
  // An odd multiple of 4 floats, so that the eight steps of a row land in different banks.
  static constexpr int kStepFloats = round_up(Shape::kRows + kGroups, 4) | 4;
  static constexpr int kSlotFloats = kStepsPerScaleSlot * kStepFloats;
  static constexpr int kBytes = kScaleSlots * kSlotFloats * sizeof(float);

  static JAXGEMM_DEVICE float* slot(const Params& params, int index) {
    return reinterpret_cast<float*>(shared_memory() + params.scales_offset) + index * kSlotFloats;
  }

  // A thread holds rows r and r + 8 of a fragment: they lie together, for one 8-byte read.
  static JAXGEMM_DEVICE int row_position(int row) {
    return (row & ~15) + (row & 7) * 2 + (row >> 3 & 1);
  }
};

JAXGEMM_DEVICE void init_scale_pipeline(int consumer_warps) {
  const int slot = lane_index();
  if (slot >= kScaleSlots) return;
  barriers().scales_full[slot].init(kScaleWarps);
  barriers().scales_empty[slot].init(consumer_warps);
}

// Run by three warps: two for A's scales and one for B's.
template <class Layout, int kStepsPerScale>
class ScaleWriter {
 public:
  JAXGEMM_DEVICE ScaleWriter(const Params& params, const BlockRole& role, int warp)
      : params_(params), role_(role), warp_(warp) {}

  JAXGEMM_DEVICE void load_tile(const TileOrigin& tile) {
    const Matrix& out = params_.epilogue.out;
#pragma unroll 1
    for (int first = role_.steps.begin; first < role_.steps.end; first += kStepsPerScaleSlot) {
      barriers().scales_empty[cursor_.index].wait(cursor_.phase ^ 1);
      const int in_slot = lane_index() % kStepsPerScaleSlot;
      const int entry = lane_index() / kStepsPerScaleSlot;
      const int block = (first + in_slot) / kStepsPerScale;
      float* step = Layout::slot(params_, cursor_.index) + in_slot * Layout::kStepFloats;
      if (first + in_slot < role_.steps.end) {
        if (warp_ < 2) {
          const int rows = min(Layout::Shape::kRows, out.rows - tile.row);
          gather<1, 2 * kEntriesPerWarp>(params_.a_scales, tile.batch, tile.row, block,
                                         warp_ * kEntriesPerWarp + entry, rows,
                                         [&](int row) { return step + Layout::row_position(row); });
        } else {
          const int cols = min(Layout::Shape::kCols, out.cols - tile.col);
          gather<Layout::kGroupCols, kEntriesPerWarp>(
              params_.b_scales, tile.batch, tile.col, block, entry,
              ceil_div(cols, Layout::kGroupCols),
              [&](int group) { return step + Layout::Shape::kRows + group; });
        }
      }
      cutlass::arch::cp_async_fence();
      cutlass::arch::cp_async_wait<0>();
      __syncwarp();
      if (lane_index() == 0) barriers().scales_full[cursor_.index].arrive();
      cursor_.advance(kScaleSlots);
    }
  }

 private:
  static constexpr int kEntriesPerWarp = kWarpSize / kStepsPerScaleSlot;

  // Entries past the edge of the result stay stale, like the operand rows that they scale.
  template <int kRowsPerEntry, int kStride, class Target>
  static JAXGEMM_DEVICE void gather(const ScaleParams& source, BatchIndex batch, int first_row,
                                    int block, int begin, int end, Target target) {
    const Matrix& scales = source.scales;
    const int64_t column = scales.offset(batch, 0, block);
    const auto index = [&](int entry) {
      return column + ((first_row + entry * kRowsPerEntry) >> source.row_shift) * scales.row_stride;
    };
    if (scales && scales.dtype == DType::kF32) {
      // Asynchronous copies need no registers, so all of them are in flight at once.
#pragma unroll 2
      for (int entry = begin; entry < end; entry += kStride) {
        cutlass::arch::cp_async<sizeof(float), cutlass::arch::CacheOperation::Always>(
            target(entry), static_cast<const float*>(scales.data) + index(entry));
      }
    } else {
#pragma unroll 1
      for (int entry = begin; entry < end; entry += kStride) {
        *target(entry) = scales ? load_as_float(scales.data, scales.dtype, index(entry)) : 1.0f;
      }
    }
  }

  const Params& params_;
  const BlockRole& role_;
  const int warp_;
  RingCursor cursor_;
};

// Run by every consumer warp.
template <class Layout>
class ScaleReader {
 public:
  // Waits for the next slot to fill, and returns its first step.
  JAXGEMM_DEVICE const float* acquire(const Params& params) const {
    barriers().scales_full[cursor_.index].wait(cursor_.phase);
    return Layout::slot(params, cursor_.index);
  }

  JAXGEMM_DEVICE void release() {
    __syncwarp();
    if (lane_index() == 0) barriers().scales_empty[cursor_.index].arrive();
    cursor_.advance(kScaleSlots);
  }

 private:
  RingCursor cursor_;
};

}  // namespace jaxgemm::sm90
