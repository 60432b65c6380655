// The scales of the two weight rows that a thread decodes.
//
// They come straight from global memory, four steps before they are needed, so they may lie at any
// alignment. The producer has asked L2 for them several steps before that.
#pragma once

#include "sm90/tile_walk.cuh"

namespace jaxgemm::sm90 {

// Of the scales of a row of the tile. Rows past the edge, which are never stored, borrow the last.
JAXGEMM_DEVICE int64_t scale_row_offset(const Params& params, const Tile& tile, int row) {
  const ScaleParams& b = params.b_scales;
  return b.scales.offset(tile.batch, min(tile.col + row, params.cols - 1) >> b.row_shift);
}

// The scales of a tile's rows lie together. The blocks of a split K each ask for their share.
JAXGEMM_DEVICE void prefetch_weight_scales(const Params& params, const Tile& tile, int rows) {
  const Matrix& scales = params.b_scales.scales;
  if (scales.row_stride > scales.cols || tile.blank) return;
  const int size = bit_width(scales.dtype) / 8;
  const int64_t first = scale_row_offset(params, tile, 0) * size;
  const float per_step = __fdividef(
      (scale_row_offset(params, tile, rows - 1) + scales.cols) * size - first, params.steps);
  const auto share = [&](int step) { return first + static_cast<int>(per_step * step) & ~15; };
  const int64_t begin = share(tile.steps.begin);
  const uint32_t bytes = share(tile.steps.end) - begin;
  if (bytes > 0 && cute::elect_one_sync()) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                     static_cast<const char*>(scales.data) + begin),
                 "r"(bytes));
  }
}

// One-byte scales, of which a row has kPerStep for a step. Each lane of a quad loads and converts
// those of one step in four.
template <int kPerStep>
class ScaleCodes {
 public:
  JAXGEMM_DEVICE ScaleCodes(const Params& params, const Tile& tile, int row) {
    const Matrix& scales = params.b_scales.scales;
    const int first = (tile.steps.begin + lane_index() % 4) * kPerStep;
    left_ = min(tile.steps.end * kPerStep, scales.cols) - first;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      rows_[lower] = static_cast<const uint8_t*>(scales.data) + first +
                     scale_row_offset(params, tile, row + lane_index() / 4 + 8 * lower);
    }
    load();
  }

  // At every fourth step, calls convert(i, upper row's code, lower row's code) for this lane's.
  template <class F>
  JAXGEMM_DEVICE bool start_step(F&& convert) {
    if (++step_ % 4 != 0) return false;
#pragma unroll
    for (int i = 0; i < kPerStep; ++i) convert(i, next_[0][i], next_[1][i]);
    load();
    return true;
  }

  // What the lane that converted this step's codes made of one.
  template <class T>
  JAXGEMM_DEVICE T current(T own) const {
    return __shfl_sync(kAllLanes, own, step_, 4);
  }

 private:
  // Past the end of K a row's earlier codes stay, and meet only zeros.
  JAXGEMM_DEVICE void load() {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
#pragma unroll
      for (int i = 0; i < kPerStep; ++i) {
        if (i < left_) next_[lower][i] = __ldg(rows_[lower] + i);
      }
      rows_[lower] += 4 * kPerStep;
    }
    left_ -= 4 * kPerStep;
  }

  const uint8_t* rows_[2];
  uint32_t next_[2][kPerStep] = {};
  int left_, step_ = -1;
};

// These two give FP8 its scales as float32: x for the upper row, y for the lower.
class MxScales {
 public:
  JAXGEMM_DEVICE MxScales(const Params& params, const Tile& tile, int row)
      : codes_(params, tile, row) {}

  JAXGEMM_DEVICE void start_step() {
    codes_.start_step([&](int run, uint32_t upper, uint32_t lower) {
      own_[run] = pack_pair<DType::kBF16>(decode_e8m0(upper), decode_e8m0(lower));
    });
  }

  JAXGEMM_DEVICE float2 of_run(int run) const {
    return unpack_pair<DType::kBF16>(codes_.current(own_[run]));
  }

 private:
  ScaleCodes<4> codes_;
  uint32_t own_[4] = {};
};

class BlockFp8Scales {
 public:
  JAXGEMM_DEVICE BlockFp8Scales(const Params& params, const Tile& tile, int row)
      : scales_(params.b_scales.scales),
        upper_(scale_row_offset(params, tile, row + lane_index() / 4)),
        lower_(scale_row_offset(params, tile, row + lane_index() / 4 + 8)),
        step_(tile.steps.begin) {
    load();
  }

  JAXGEMM_DEVICE void start_step() {
    own_ = next_;
    if (++step_ < scales_.cols) load();
  }

  JAXGEMM_DEVICE float2 of_run(int) const { return own_; }

 private:
  JAXGEMM_DEVICE void load() {
    next_ = {load_as_float(scales_.data, scales_.dtype, upper_ + step_),
             load_as_float(scales_.data, scales_.dtype, lower_ + step_)};
  }

  const Matrix& scales_;
  const int64_t upper_, lower_;
  int step_;
  float2 own_, next_;
};

}  // namespace jaxgemm::sm90
