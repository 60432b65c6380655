// Stores a fragment of a symmetric result straight from registers, in any layout and type.
#pragma once

#include "epilogue/fragment.cuh"

namespace jaxgemm {

// Stores the fragment's part of the lower triangle, and the mirror image of that part. A fragment
// of the transposed result holds the upper triangle instead.
template <bool kHoldsUpper = false, class Accum, int kCount>
JAXGEMM_DEVICE void store_mirrored(Accum (&accum)[kCount], const Matrix& out,
                                   const FragmentPlace& place) {
  for_each_piece<32>(accum, place, [&](auto& piece, const FragmentPlace& at) {
    const int below = at.own_row() - at.own_col();
#pragma unroll 1
    for (int is_image = 0; is_image < 2; ++is_image) {
      Matrix view = out;
      view.row_stride = is_image ? out.col_stride : out.row_stride;
      view.col_stride = is_image ? out.row_stride : out.col_stride;
      int index = 0;
      for_each_element(piece, view, at, [&](Accum sum, auto* target, bool inside) {
        const int needed = at.across(index) - at.down(index);
        if (inside && (kHoldsUpper ? below <= needed : below >= needed)) *target = sum;
        ++index;
      });
    }
  });
}

// Stores a fragment with all of its 16 rows to float32 rows of even length.
template <int kCount>
JAXGEMM_DEVICE void store_float_pairs(const float (&accum)[kCount], const Matrix& out,
                                      const FragmentPlace& place) {
  float* upper = out.at<float>(place.batch, place.own_row()) + place.own_col();
  float* lower = upper + opaque(8 * out.row_stride);
  const int cols_left = place.col_end - place.own_col();
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    auto* target = reinterpret_cast<float2*>((place.down(i) ? lower : upper) + place.across(i));
    if (place.across(i) < cols_left) *target = {accum[i], accum[i + 1]};
  }
}

}  // namespace jaxgemm
