// Stores a fragment of a row-major float64 result from registers, 16 bytes at a time.
#pragma once

#include "common/warp.h"
#include "epilogue/fragment.cuh"

namespace jaxgemm::float64 {

template <int kCount>
JAXGEMM_DEVICE void store_aligned_rows(const double (&accum)[kCount], const Matrix& out,
                                       const FragmentPlace& place) {
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    double* target = out.at<double>(place.batch, place.own_row() + 8 * lower) + place.own_col();
#pragma unroll
    for (int i = 2 * lower; i < kCount; i += 4) {
      if (!place.holds(i)) continue;
      *reinterpret_cast<double2*>(target + FragmentPlace::across(i)) = {accum[i], accum[i + 1]};
    }
  }
}

// Where a row starts between two units of 16 bytes, each lane stores its second element together
// with the first of the next lane.
template <int kCount>
JAXGEMM_DEVICE void store_unaligned_rows(const double (&accum)[kCount], const Matrix& out,
                                         const FragmentPlace& place) {
  const int in_quad = lane_index() % 4, next_lane = lane_index() - in_quad + (in_quad + 1) % 4;
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int row = place.own_row() + 8 * lower;
    double* target = out.at<double>(place.batch, row) + place.own_col();
    const bool is_shifted = reinterpret_cast<uintptr_t>(target) % 16 != 0;
    const int cols = row < place.row_end ? min(place.col_end - place.col, 2 * kCount) : 0;
    const int cols_left = cols - 2 * in_quad - is_shifted;
    if (is_shifted && in_quad == 0 && cols > 0) *target = accum[2 * lower];
    target += is_shifted;
#pragma unroll
    for (int i = 2 * lower; i < kCount; i += 4) {
      const double next =
          __shfl_sync(kAllLanes, in_quad == 0 ? accum[(i + 4) % kCount] : accum[i], next_lane);
      const double2 two{is_shifted ? accum[i + 1] : accum[i], is_shifted ? next : accum[i + 1]};
      const int across = FragmentPlace::across(i);
      if (across + 1 < cols_left) *reinterpret_cast<double2*>(target + across) = two;
      if (across + 1 == cols_left) target[across] = two.x;
    }
  }
}

}  // namespace jaxgemm::float64
