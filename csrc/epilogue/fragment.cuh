// The sums that one warp holds after a tensor-core product, and a plain way to store them.
#pragma once

#include <numeric>

#include "common/convert.cuh"

namespace jaxgemm {

// A fragment is 16 rows high on every architecture. Of every four sums of a thread, two are
// neighbours in one row and two lie eight rows below; the next four lie eight columns on.
constexpr int kFragmentRows = 16;

struct FragmentPlace {
  BatchIndex batch;
  int row, col;
  int row_end, col_end;  // Where the result, or its group, ends.

  // Of this thread's first sum.
  JAXGEMM_DEVICE int own_row() const { return row + threadIdx.x % 32 / 4; }
  JAXGEMM_DEVICE int own_col() const { return col + threadIdx.x % 4 * 2; }

  // Of its other sums, from the first.
  static JAXGEMM_DEVICE constexpr int down(int sum) { return sum % 4 / 2 * 8; }
  static JAXGEMM_DEVICE constexpr int across(int sum) { return sum / 4 * 8 + sum % 2; }

  JAXGEMM_DEVICE bool holds(int sum) const {
    return down(sum) < row_end - own_row() && across(sum) < col_end - own_col();
  }
};

// Calls visit(piece, its place) for each piece of a wide fragment. Registers cannot be indexed, so
// the sums rotate past one copy of the code. Unrolled, it would spill, and take longer to fetch
// than to run.
template <int kLargest, class Sum, int kCount, class F>
JAXGEMM_DEVICE void for_each_piece(Sum (&sums)[kCount], FragmentPlace place, F&& visit) {
  constexpr int kPiece = std::gcd(kCount, kLargest);
#pragma unroll 1
  for (int first = 0; first < kCount; first += kPiece, place.col += 2 * kPiece) {
    Sum piece[kPiece];
#pragma unroll
    for (int i = 0; i < kPiece; ++i) piece[i] = sums[i];
    visit(piece, place);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] = i < kCount - kPiece ? sums[(i + kPiece) % kCount] : piece[i % kPiece];
    }
  }
}

// Hides a stride's origin, or the compiler would compute its multiples before the mainloop, and
// keep them in registers that the mainloop needs.
JAXGEMM_DEVICE int64_t opaque(int64_t stride) {
  asm volatile("" : "+l"(stride));
  return stride;
}

template <class T>
JAXGEMM_DEVICE const T* opaque(const T* pointer) {
  return reinterpret_cast<const T*>(opaque(reinterpret_cast<int64_t>(pointer)));
}

// Calls visit(sum, its element of `m`, whether that is inside) for each of the thread's sums.
template <class Sum, int kCount, class F>
JAXGEMM_DEVICE void for_each_element(Sum (&sums)[kCount], const Matrix& m,
                                     const FragmentPlace& place, F&& visit) {
  with_element<Sum>(m.dtype, [&](auto zero) {
    auto* upper = m.at<decltype(zero)>(place.batch, place.own_row(), place.own_col());
    auto* lower = upper + 8 * m.row_stride;
    const int64_t stride = opaque(m.col_stride);
#pragma unroll
    for (int i = 0; i < kCount; i += 4, upper += 8 * stride, lower += 8 * stride) {
      visit(sums[i], upper, place.holds(i));
      visit(sums[i + 1], upper + stride, place.holds(i + 1));
      visit(sums[i + 2], lower, place.holds(i + 2));
      visit(sums[i + 3], lower + stride, place.holds(i + 3));
    }
  });
}

// Straight from registers, with any strides.
template <class Sum, int kCount>
JAXGEMM_DEVICE void store_fragment(Sum (&sums)[kCount], const Matrix& out,
                                   const FragmentPlace& place) {
  for_each_piece<16>(sums, place, [&](auto& piece, const FragmentPlace& at) {
    for_each_element(piece, out, at, [](Sum sum, auto* target, bool inside) {
      if (inside) *target = sum;
    });
  });
}

}  // namespace jaxgemm
