// Quantizes the 128 x 128 tile that a block's threads hold.
#pragma once

#include "formats/scale_rules.cuh"
#include "passes/quantize/dense_tile.cuh"
#include "passes/quantize/quantize.h"

namespace jaxgemm {

// Ampere converts to FP8 in software, which takes more registers.
template <DType kDense>
#if __CUDA_ARCH__ >= 900
constexpr int kBlocksPerSm = kDense == DType::kBF16 ? 3 : 2;
#else
constexpr int kBlocksPerSm = 1;
#endif

// Magnitudes are compared as integers, which puts NaN above everything.
template <int kLanes>
JAXGEMM_DEVICE float max_across_lanes(float amax) {
  uint32_t bits = __float_as_uint(amax);
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2) {
    bits = max(bits, __shfl_xor_sync(kAllLanes, bits, lanes));
  }
  return __uint_as_float(bits);
}

// Each orientation has its own shared words, so that one can follow the other with no barrier.
template <bool kTransposed, int kRows>
JAXGEMM_DEVICE void max_across_tile(float (&amaxes)[kRows]) {
  __shared__ uint32_t warp_bits[kTileThreads / 32];
  uint32_t bits = 0;
#pragma unroll
  for (float amax : amaxes) bits = max(bits, __float_as_uint(amax));
  bits = __reduce_max_sync(kAllLanes, bits);
  if (threadIdx.x % 32 == 0) warp_bits[threadIdx.x / 32] = bits;
  __syncthreads();
#pragma unroll
  for (uint32_t other : warp_bits) bits = max(bits, other);
#pragma unroll
  for (float& amax : amaxes) amax = __uint_as_float(bits);
}

template <class Rule, DType kDense, bool kTransposed>
JAXGEMM_DEVICE void quantize_patch(const QuantizeProblem& problem,
                                   Patch<kDense, kTransposed, kRunLength>& patch) {
  using Codec = Element<Rule::kElement>;
  using Source = Patch<kDense, kTransposed, kRunLength>;
  const Conversion& c = problem.conversion;

  float amaxes[Source::kRows];
#pragma unroll
  for (int r = 0; r < Source::kRows; ++r) {
    const float amax = patch.amax(r);
    amaxes[r] = max_across_lanes<Rule::kBlockCols / kRunLength>(amax);
  }
  if constexpr (!std::is_same_v<Rule, Nvfp4Rule>) {
    constexpr float kLimit = kCeiling<Rule::kElement, kDense>;
    bool is_over = false;
#pragma unroll
    for (float amax : amaxes) is_over |= amax > kLimit;
    if (is_over && problem.rounding != Rounding::kNearest) patch.clip(kLimit);
  }
  const bool square_blocks = Rule::kBlockCols == kTileSize && c.block_rows == kTileSize;
  if (square_blocks) max_across_tile<kTransposed>(amaxes);

  // The addresses are advanced from row to row, because computing each in 64 bits would cost as
  // much as the conversion.
  int64_t offset = c.values.offset(patch.batch, patch.row, patch.col);
  auto* scale = c.scales.at<decltype(Rule::scale)>(
      patch.batch, square_blocks ? patch.row / kTileSize : patch.row,
      unsigned(patch.col) / Rule::kBlockCols);
#pragma unroll
  for (int r = 0; r < Source::kRows;
       ++r, offset += c.values.row_stride, scale += c.scales.row_stride) {
    if (!patch.holds_row(c.values, r)) break;
    const int row = patch.row + r;
    const Rule rule = [&] {
      if constexpr (std::is_same_v<Rule, Nvfp4Rule>) {
        return Rule(Rule::tensor_scale(problem.tensor_amax, patch.batch, row), amaxes[r]);
      } else {
        return Rule(problem.rounding, amaxes[r]);
      }
    }();

    Vector<Rule::kElement, kRunLength> codes = {};
    if (is_finite(amaxes[r])) {
#pragma unroll
      for (int word = 0; word < codes.kWords; ++word) {
        float scaled[Codec::kPerWord];
#pragma unroll
        for (int i = 0; i < Codec::kPerWord; ++i) {
          scaled[i] = rule.apply(patch.get(r, word * Codec::kPerWord + i));
        }
        codes.words[word] = Codec::encode_word(scaled);
      }
    }
    codes.store(c.values, offset);

    if (patch.col % Rule::kBlockCols == 0 && (!square_blocks || row % kTileSize == 0)) {
      *scale = rule.scale;
    }
    if constexpr (std::is_same_v<Rule, Nvfp4Rule>) {
      if (patch.col == 0 && row < c.tensor_scale.rows) {
        *c.tensor_scale.at<float>(patch.batch, row) =
            Rule::tensor_scale(problem.tensor_amax, patch.batch, row);
      }
    }
  }
}

// Sums each column of a tile. A thread has a few columns, as the rows of a transposed patch, and
// shares their elements with its neighbours.
template <DType kDense>
JAXGEMM_DEVICE void sum_columns(const Patch<kDense, true, kRunLength>& patch, const Matrix& sums) {
  using Columns = Patch<kDense, true, kRunLength>;
  Vector<DType::kF32, Columns::kRows> totals;
  totals.fill([&](int column) {
    float sum = 0;
#pragma unroll
    for (int row = 0; row < kRunLength; ++row) sum += patch.get(column, row);
#pragma unroll
    for (int lanes = 1; lanes < Columns::kThreadsPerRow; lanes *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, lanes);
    }
    return sum;
  });
  if (patch.col % kTileSize == 0 && patch.row < sums.cols) {
    totals.store(sums, sums.offset(patch.batch, patch.col / kTileSize, patch.row));
  }
}

template <class Rule, DType kDense, bool kTransposed>
JAXGEMM_DEVICE void quantize_tile(const QuantizeProblem& problem, const TileGrid::Tile& tile) {
  Patch<kDense, kTransposed, kRunLength> patch(tile);
  patch.load(problem.conversion.dense);
  quantize_patch<Rule>(problem, patch);
}

}  // namespace jaxgemm
