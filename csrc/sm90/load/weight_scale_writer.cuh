// The scales and zero points of quantized weights travel in the same stages as their codes.
//
// TMA cannot address rows of scales for most K, so the producer's two idle warps copy them. A row's
// scales for one step may lie at any alignment: the stage has room for the aligned pieces that hold
// them.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "sm90/load/pipeline.cuh"
#include "sm90/load/weight_rows.cuh"

namespace jaxgemm::sm90 {

// For up to `kStepBytes` of each row in a step. The sizes that cp.async takes are 4, 8 and 16.
template <int kStepBytes>
struct Room {
  static constexpr int kPiece = std::clamp(kStepBytes, 4, 16);
  static constexpr int kBytes = round_up(kStepBytes, kPiece) + kPiece;
};

// One array's part in that, for one lane and one tile.
template <class Room, class Rows, int kRows>
class RowPieces {
 public:
  JAXGEMM_DEVICE RowPieces(const ScaleParams& array, const Params& params, const Tile& tile,
                           int first_row)
      : step_bytes_(array.step_bytes),
        left_(array.scales.cols * array.element_bytes - tile.steps.begin * step_bytes_) {
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      sources_[i] = reinterpret_cast<uintptr_t>(Rows::start(array, first_row + i * kLanes)) +
                    tile.steps.begin * step_bytes_ +
                    Rows::offset(array, params, tile, first_row + i * kLanes);
    }
  }

  JAXGEMM_DEVICE void copy_step(uint32_t first_target) {
    constexpr int kPiece = Room::kPiece;
    with_constant(left_ < Room::kBytes, [&](auto near_end) {
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
        const int skew = sources_[i] % kPiece;
#pragma unroll
        for (int offset = 0; offset < Room::kBytes; offset += kPiece) {
          if (offset > 0 && skew + step_bytes_ <= offset) break;
          // Zeros follow a row's last scale: the next row's could be NaN.
          const int bytes = near_end ? __vimin_s32_relu(left_ + skew - offset, kPiece) : kPiece;
          asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(
                           first_target + i * kLanes * Room::kBytes + offset),
                       "l"(sources_[i] / kPiece * kPiece + offset), "n"(kPiece), "r"(bytes)
                       : "memory");
        }
        sources_[i] += step_bytes_;
      }
    });
    left_ -= step_bytes_;
  }

 private:
  static constexpr int kLanes = kCopierWarps * kWarpSize;
  static constexpr int kRowsPerLane = kRows / kLanes;

  const int step_bytes_;
  int left_;
  uintptr_t sources_[kRowsPerLane];
};

// A Feed has `Rows`, `with_scale_room(params, f)`, which calls f(a Room), and a `ZeroPointRoom`,
// which may be void. The zero points follow the scales of all the rows.
template <class Feed, class Stage, int kRows>
class WeightScaleWriter {
 public:
  JAXGEMM_DEVICE WeightScaleWriter(const Params& params, int warp)
      : params_(params), first_row_(warp * kWarpSize + lane_index()) {}

  JAXGEMM_DEVICE void load_tile(const Tile& tile) {
    Feed::with_scale_room(params_, [&](auto room) { load_steps<decltype(room)>(tile); });
  }

  JAXGEMM_DEVICE void finish() { cutlass::arch::cp_async_wait<0>(); }

 private:
  template <class Room>
  using Pieces = RowPieces<Room, typename Feed::Rows, kRows>;

  template <class ScaleRoom>
  JAXGEMM_DEVICE void load_steps(const Tile& tile) {
    constexpr bool kMayHaveZeroPoints = !std::is_void_v<typename Feed::ZeroPointRoom>;
    using ZeroPointRoom =
        std::conditional_t<kMayHaveZeroPoints, typename Feed::ZeroPointRoom, ScaleRoom>;
    Pieces<ScaleRoom> scales(params_.b_scales, params_, tile, first_row_);
    Pieces<ZeroPointRoom> zero_points(params_.b_zero_points, params_, tile, first_row_);
    Barriers& barriers = *uniform(&sm90::barriers());
    const uint32_t first =
        cute::cast_smem_ptr_to_uint(&barriers) + kHeaderBytes + Stage::kCopiedOffset;
#pragma unroll 1
    for (int steps = tile.steps.size(); steps > 0; --steps) {
      barriers.empty[cursor_.index].wait(cursor_.phase ^ 1);
      const uint32_t target = first + cursor_.index * Stage::kBytes;
      scales.copy_step(target + first_row_ * ScaleRoom::kBytes);
      if (kMayHaveZeroPoints && params_.b_zero_points.scales) {
        zero_points.copy_step(target + kRows * ScaleRoom::kBytes +
                              first_row_ * ZeroPointRoom::kBytes);
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&barriers.full[cursor_.index]));
      cursor_.advance(params_.stages);
    }
  }

  const Params& params_;
  const int first_row_;
  RingCursor cursor_;
};

}  // namespace jaxgemm::sm90
