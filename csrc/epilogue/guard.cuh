// Takes the accumulators of split operands back to their true scale, and turns the doubtful ones
// into NaN. Every fusion and store keeps a NaN, so the repair finds them in the result.
//
// Scaled elements are under 2^16, so by Hoelder's inequality the elements that fell out of f16's
// range move an accumulator by at most 2^16 * (its row's loss + its column's loss). It passes if
// that is a small enough part of its sum of |a||b|, which has two lower bounds:
//
//   - The accumulator's own magnitude. That is free, but may be small by chance.
//   - The terms at the peak of its row and at the peak of its column, which take a load each.
//
// The test is a proof for any data, also for a part of K, and it depends on no other row.
#pragma once

#include "epilogue/fragment.cuh"
#include "epilogue/guard.h"

namespace jaxgemm {

template <int kCount>
class FragmentGuard {
 public:
  // This only starts the loads, so that a mainloop can hide them.
  JAXGEMM_DEVICE FragmentGuard(const Guard& guard, const FragmentPlace& place) {
#pragma unroll
    for (int i = 0; i < 2; ++i) rows_[i] = of_row(guard, place, place.own_row() + 8 * i);
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      cols_[i] = of_col(guard, place, place.col + i * kWarpSize + lane_index());
  }

  JAXGEMM_DEVICE void apply(float (&accum)[kCount], const Guard& guard,
                            const FragmentPlace& place) const {
    uint32_t col_loss = 0;
    bool has_nan = isnan(rows_[0].root) || isnan(rows_[1].root);
#pragma unroll
    for (const RowScale& col : cols_)
      col_loss = max(col_loss, col.loss), has_nan |= isnan(col.root);
    if (has_nan) *guard.doubted = 1;

    // Most fragments have lost nothing, and most others have no small accumulator.
    const float row_loss = max(rows_[0].loss, rows_[1].loss);
    const float needed = kLeastSumPerLoss * (row_loss + __reduce_max_sync(kAllLanes, col_loss));
    if (__any_sync(kAllLanes, needed > 0)) {
      __syncwarp();  // This keeps the `if` a branch.
      float least = INFINITY;
#pragma unroll
      for (const float sum : accum) least = fminf(least, fabsf(sum));
      if (__any_sync(kAllLanes, least < needed)) {
        for_each_piece<kPiece>(
            accum, place, [&](auto& piece, const FragmentPlace& at) { test(piece, guard, at); });
      }
    }

#pragma unroll
    for (int i = 0; i < kCount; i += i % 2 ? 3 : 1) {
      const int across = FragmentPlace::across(i);
      const float col = __shfl_sync(kAllLanes, cols_[across / kWarpSize].root,
                                    across % kWarpSize + lane_index() % 4 * 2);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const float root = rows_[lower].root * col;
        accum[i + 2 * lower] = accum[i + 2 * lower] * root * root;
      }
    }
  }

 private:
  static constexpr int kEach = ceil_div(2 * kCount, kWarpSize);
  static constexpr int kPiece = 8;

  // What lies past the edge counts as a row of zeros.
  static JAXGEMM_DEVICE RowScale load(const Matrix& m, BatchIndex batch, int row, int end) {
    const auto* source = reinterpret_cast<const uint4*>(m.at<uint32_t>(batch)) + row;
    const uint4 words = row < end ? __ldg(source) : uint4{};
    return {__uint_as_float(words.x), words.y, static_cast<int>(words.z)};
  }

  static JAXGEMM_DEVICE RowScale of_row(const Guard& guard, const FragmentPlace& place, int row) {
    return load(guard.a_rows, place.batch, row, place.row_end);
  }

  static JAXGEMM_DEVICE RowScale of_col(const Guard& guard, const FragmentPlace& place, int col) {
    return load(guard.b_rows, place.batch, col, place.col_end);
  }

  static JAXGEMM_DEVICE void test(float (&piece)[kPiece], const Guard& guard,
                                  const FragmentPlace& place) {
    constexpr float kLeastPeak = 0x1.FFp13f;
    bool doubts = false;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const int row = place.own_row() + place.down(i), col = place.own_col() + place.across(i);
      const RowScale a = of_row(guard, place, row), b = of_col(guard, place, col);
      // A row of zeros gives exact zeros, whatever the other row has lost.
      const bool is_exact = a.root == 0 || b.root == 0;
      const float needed = is_exact ? 0 : kLeastSumPerLoss * (float(a.loss) + float(b.loss));
      const bool is_small = fabsf(piece[i]) < needed;
      const auto magnitude = [&](const Matrix& parts, int own, int k) {
        return is_small && parts ? fabsf(__ldg(parts.at<const __half>(place.batch, own, k))) : 0;
      };
      const float factor = fmaxf(magnitude(guard.b, col, a.peak), magnitude(guard.a, row, b.peak));
      if (is_small && kLeastPeak * factor < needed)
        piece[i] = __uint_as_float(kNanBits), doubts = true;
    }
    if (doubts) *guard.doubted = 1;
  }

  RowScale rows_[2], cols_[kEach];
};

}  // namespace jaxgemm
