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

// The sizes that cp.async takes are 4, 8 and 16.
template <int kPieceBytes, int kPieces>
struct Pieces {
  static constexpr int kPiece = kPieceBytes, kBytes = kPieces * kPiece;
};

// For up to that many bytes of each row in a step.
template <int kStepBytes>
using Room = Pieces<std::max(kStepBytes, 4), 2>;

template <class ForScales, class ForZeroPoints = void>
struct Rooms {
  using Scales = ForScales;
  using ZeroPoints = ForZeroPoints;  // They follow the scales of all the rows.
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

  // Whether one whole piece always holds a row's part of a step.
  static JAXGEMM_DEVICE bool is_regular(const ScaleParams& array) {
    return array.step_bytes <= Room::kPiece &&
           array.scales.cols * array.element_bytes % Room::kPiece == 0;
  }

  JAXGEMM_DEVICE void copy_regular_step(uint32_t first_target) {
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(first_target +
                                                                     i * kLanes * Room::kBytes),
                   "l"(sources_[i] / Room::kPiece * Room::kPiece), "n"(Room::kPiece)
                   : "memory");
      sources_[i] += uint32_t(step_bytes_);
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

// A Feed has `Rows`, and `with_rooms(params, f)`, which calls f(its Rooms).
template <class Feed, class Stage, int kRows>
class WeightScaleWriter {
 public:
  JAXGEMM_DEVICE WeightScaleWriter(const Params& params, int warp)
      : params_(params), first_row_(warp * kWarpSize + lane_index()) {}

  JAXGEMM_DEVICE void load_tile(const Tile& tile) {
    Feed::with_rooms(params_, [&](auto rooms) { load_steps<decltype(rooms)>(tile); });
  }

  JAXGEMM_DEVICE void finish() { cutlass::arch::cp_async_wait<0>(); }

 private:
  // These warps share their schedulers with the consumers, so every instruction here counts.
  template <class Rooms>
  JAXGEMM_DEVICE void load_steps(const Tile& tile) {
    constexpr bool kMayHaveZeroPoints = !std::is_void_v<typename Rooms::ZeroPoints>;
    using ScaleRoom = typename Rooms::Scales;
    using ZeroPointRoom =
        std::conditional_t<kMayHaveZeroPoints, typename Rooms::ZeroPoints, ScaleRoom>;
    RowPieces<ScaleRoom, typename Feed::Rows, kRows> scales(params_.b_scales, params_, tile,
                                                            first_row_);
    RowPieces<ZeroPointRoom, typename Feed::Rows, kRows> zero_points(params_.b_zero_points, params_,
                                                                     tile, first_row_);
    const bool has_zero_points = kMayHaveZeroPoints && params_.b_zero_points.scales;
    const bool is_regular = scales.is_regular(params_.b_scales) &&
                            (!has_zero_points || zero_points.is_regular(params_.b_zero_points));
    Barriers& barriers = *uniform(&sm90::barriers());
    const uint32_t first =
        cute::cast_smem_ptr_to_uint(&barriers) + kHeaderBytes + Stage::kCopiedOffset;
    const int stages = params_.stages;
    with_constant(is_regular, [&](auto regular) {
      const auto copy = [&](auto& pieces, uint32_t target) {
        regular ? pieces.copy_regular_step(target) : pieces.copy_step(target);
      };
#pragma unroll 1
      for (int steps = tile.steps.size(); steps > 0; --steps) {
        barriers.empty[cursor_.index].wait(cursor_.phase ^ 1);
        const uint32_t target = first + cursor_.index * Stage::kBytes;
        copy(scales, target + first_row_ * ScaleRoom::kBytes);
        if (has_zero_points) {
          copy(zero_points,
               target + kRows * ScaleRoom::kBytes + first_row_ * ZeroPointRoom::kBytes);
        }
        cutlass::arch::cpasync_barrier_arrive_noinc(
            reinterpret_cast<uint64_t*>(&barriers.full[cursor_.index]));
        cursor_.advance(stages);
      }
    });
  }

  const Params& params_;
  const int first_row_;
  RingCursor cursor_;
};

}  // namespace jaxgemm::sm90
