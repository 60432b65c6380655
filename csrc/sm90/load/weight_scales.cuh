// The scales of quantized weights, which travel in the same stages as their codes.
//
// TMA cannot address rows of scales for most K, so the producer's two idle warps copy them. A row's
// scales for one step may lie at any alignment: the stage has room for the two aligned pieces that
// hold them.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "sm90/load/pipeline.cuh"

namespace jaxgemm::sm90 {

// The sizes that cp.async takes are 4, 8 and 16.
JAXGEMM_HOST_DEVICE constexpr int scale_piece_bytes(int step_bytes) {
  return step_bytes < 4 ? 4 : step_bytes;
}

// Where, in bytes, the scales of a tile's row start. Rows past the edge borrow the last one's.
JAXGEMM_DEVICE int64_t scale_row_offset(const Params& params, const Tile& tile, int row) {
  const ScaleParams& b = params.b_scales;
  return b.scales.offset(tile.batch, min(tile.col + row, params.cols - 1) >> b.row_shift) *
         b.element_bytes;
}

template <class Feed, class Stage, int kRows>
class WeightScaleWriter {
 public:
  JAXGEMM_DEVICE WeightScaleWriter(const Params& params, int warp)
      : params_(params), first_row_(warp * kWarpSize + lane_index()) {}

  JAXGEMM_DEVICE void load_tile(const Tile& tile) {
    const ScaleParams& b = params_.b_scales;
    const int step_bytes = (Feed::kStepElements >> __ffs(b.block_cols) - 1) * b.element_bytes;
    constexpr int kLargest = Feed::kScalePieceBytes;
    if (kLargest == 4 || step_bytes == kLargest) {
      load_steps<kLargest>(tile, step_bytes);
    } else {
      load_steps<scale_piece_bytes(kLargest / 2)>(tile, step_bytes);
    }
  }

  JAXGEMM_DEVICE void finish() { cutlass::arch::cp_async_wait<0>(); }

 private:
  static constexpr int kLanes = kCopierWarps * kWarpSize;
  static constexpr int kRowsPerLane = kRows / kLanes;

  template <int kPiece>
  JAXGEMM_DEVICE void load_steps(const Tile& tile, int step_bytes) {
    const ScaleParams& b = params_.b_scales;
    const int row_bytes = b.scales.cols * b.element_bytes;
    int left = row_bytes - tile.steps.begin * step_bytes;
    uintptr_t sources[kRowsPerLane];
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      sources[i] = reinterpret_cast<uintptr_t>(b.scales.data) + (row_bytes - left) +
                   scale_row_offset(params_, tile, first_row_ + i * kLanes);
    }
    Barriers& barriers = *uniform(&sm90::barriers());
    const uint32_t first_target = cute::cast_smem_ptr_to_uint(&barriers) + kHeaderBytes +
                                  Stage::kCopiedOffset + first_row_ * 2 * kPiece;
#pragma unroll 1
    for (int steps = tile.steps.size(); steps > 0; --steps, left -= step_bytes) {
      barriers.empty[cursor_.index].wait(cursor_.phase ^ 1);
      with_constant(left < 2 * kPiece, [&](auto near_end) {
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
          const uint32_t target =
              first_target + cursor_.index * Stage::kBytes + i * kLanes * 2 * kPiece;
          const int skew = sources[i] % kPiece;
          const auto copy_piece = [&](int offset) {
            // Zeros follow a row's last scale: the next row's could be NaN.
            const int bytes = near_end ? __vimin_s32_relu(left + skew - offset, kPiece) : kPiece;
            asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target + offset),
                         "l"(sources[i] / kPiece * kPiece + offset), "n"(kPiece), "r"(bytes)
                         : "memory");
          };
          copy_piece(0);
          if (skew + step_bytes > kPiece) copy_piece(kPiece);
          sources[i] += step_bytes;
        }
      });
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&barriers.full[cursor_.index]));
      cursor_.advance(params_.stages);
    }
  }

  const Params& params_;
  const int first_row_;
  RingCursor cursor_;
};

// One-byte scales, of which a row has kPerStep in a step. A quad shares two rows: each of its lanes
// converts every fourth block's scales, and the others fetch them from it.
template <int kPerStep>
class ScaleCodes {
 public:
  static constexpr int kOwn = kPerStep / 4;

  JAXGEMM_DEVICE ScaleCodes(const Params& params, const Tile& tile, int first_row) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = first_row + lane_index() / 4 + 8 * lower;
      const uint32_t skew = static_cast<uint32_t>(scale_row_offset(params, tile, row)) % kPerStep;
      offsets_[lower] = kept(row * 2 * kPerStep + skew + lane_index() % 4);
    }
  }

  // Calls convert(i, upper row's code, lower row's code) for each of this lane's blocks.
  template <class F>
  JAXGEMM_DEVICE void read(const uint8_t* scales, F&& convert) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      convert(i, uint32_t{scales[offsets_[0] + 4 * i]}, uint32_t{scales[offsets_[1] + 4 * i]});
    }
  }

  static JAXGEMM_DEVICE uint32_t of_block(const uint32_t (&converted)[kOwn], int block) {
    return __shfl_sync(kAllLanes, converted[block / 4], block % 4, 4);
  }

 private:
  int offsets_[2];
};

// These two give FP8 its scales as float32: x for the upper row, y for the lower.
class MxScales {
 public:
  JAXGEMM_DEVICE MxScales(const Params& params, const Tile& tile, int row)
      : codes_(params, tile, row) {}

  JAXGEMM_DEVICE void start_step(int, const uint8_t* scales) {
    codes_.read(scales, [&](int i, uint32_t upper, uint32_t lower) {
      own_[i] = pack_pair<DType::kBF16>(decode_e8m0(upper), decode_e8m0(lower));
    });
  }

  JAXGEMM_DEVICE float2 of_run(int run) const {
    return unpack_pair<DType::kBF16>(codes_.of_block(own_, run));
  }

 private:
  const ScaleCodes<4> codes_;
  uint32_t own_[1];
};

class BlockFp8Scales {
 public:
  JAXGEMM_DEVICE BlockFp8Scales(const Params& params, const Tile& tile, int first_row)
      : params_(params.b_scales), row_(first_row + lane_index() / 4) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      skews_[lower] = scale_row_offset(params, tile, row_ + 8 * lower) +
                      tile.steps.begin * params_.element_bytes;
    }
  }

  JAXGEMM_DEVICE void start_step(int step, const uint8_t* scales) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint32_t piece = *reinterpret_cast<const uint32_t*>(scales + (row_ + 8 * lower) * 8);
      const uint32_t bits = piece >> (skews_[lower] + step * params_.element_bytes) % 4 * 8;
      own_[lower] = params_.element_bytes == 1
                        ? decode_e8m0(bits & 0xFF)
                        : __uint_as_float(bits << 32 - 8 * params_.element_bytes);
    }
  }

  JAXGEMM_DEVICE float2 of_run(int) const { return {own_[0], own_[1]}; }

 private:
  const ScaleParams& params_;
  const int row_;
  uint32_t skews_[2];
  float own_[2];
};

}  // namespace jaxgemm::sm90
