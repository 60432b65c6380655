// The scales of the two weight rows that a thread decodes.
//
// They come straight from global memory, a step before they are needed, so they may lie at any
// alignment. The producer has asked L2 for them several steps before that.
#pragma once

#include "sm90/tile_walk.cuh"

namespace jaxgemm::sm90 {

// The four lanes of a quad hold the same rows.
template <class T>
JAXGEMM_DEVICE T from_quad(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane, 4);
}

// Of the scales of a row of the tile. Rows past the edge, which are never stored, borrow the last.
JAXGEMM_DEVICE int64_t scale_row_offset(const Params& params, const Tile& tile, int row) {
  const ScaleParams& b = params.b_scales;
  return b.scales.offset(tile.batch, min(tile.col + row, params.cols - 1) >> b.row_shift);
}

// The scales of a tile's rows lie together. The blocks of a split K each ask for their share.
JAXGEMM_DEVICE void prefetch_weight_scales(const Params& params, const Tile& tile, int rows) {
  const Matrix& scales = params.b_scales.scales;
  if (scales.row_stride > scales.cols || tile.blank || params.knob & 4) return;
  const int size = bit_width(scales.dtype) / 8;
  const int64_t first = scale_row_offset(params, tile, 0) * size;
  const float per_step = __fdividef((scale_row_offset(params, tile, rows - 1) + scales.cols) * size - first, params.steps);
  const auto share = [&](int step) { return first + static_cast<int>(per_step * step) & ~15; };
  const int64_t begin = share(tile.steps.begin);
  const uint32_t bytes = share(tile.steps.end) - begin;
  if (bytes > 0 && cute::elect_one_sync()) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(scales.data) + begin), "r"(bytes));
  }
}

// One-byte scales, of which a step has 4 * kLoads in a row. Each lane of a quad loads its share.
template <int kLoads>
class ScaleCodes {
 public:
  JAXGEMM_DEVICE ScaleCodes(const Params& params, const Tile& tile, int row) {
    const Matrix& scales = params.b_scales.scales;
    const int first = tile.steps.begin * 4 * kLoads + lane_index() % 4;
    left_ = min(tile.steps.end * 4 * kLoads, scales.cols) - first;
    if (params.knob & 8) left_ = 0;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      rows_[lower] = static_cast<const uint8_t*>(scales.data) + first +
                     scale_row_offset(params, tile, row + lane_index() / 4 + 8 * lower);
    }
    load();
  }

  // The next step's, with the upper row's in the low half of a word. Past the end of K, zeros.
  JAXGEMM_DEVICE void take(uint32_t (&codes)[kLoads]) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) codes[i] = next_[i][0] + (next_[i][1] << 16);
    load();
  }

 private:
  JAXGEMM_DEVICE void load() {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        next_[i][lower] = 4 * i < left_ ? __ldg(rows_[lower] + 4 * i) : 0;
      rows_[lower] += 4 * kLoads;
    }
    left_ -= 4 * kLoads;
  }

  const uint8_t* rows_[2];
  uint32_t next_[kLoads][2];
  int left_;
};

// These two give FP8 its scales as float32: x for the upper row, y for the lower.
class MxScales {
 public:
  JAXGEMM_DEVICE MxScales(const Params& params, const Tile& tile, int row)
      : codes_(params, tile, row) {}

  JAXGEMM_DEVICE void start_step() {
    uint32_t codes[1];
    codes_.take(codes);
    own_ = {decode_e8m0(codes[0] & 0xFFFF), decode_e8m0(codes[0] >> 16)};
  }

  JAXGEMM_DEVICE float2 of_run(int run) const {
    return {from_quad(own_.x, run), from_quad(own_.y, run)};
  }

 private:
  ScaleCodes<1> codes_;
  float2 own_;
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
