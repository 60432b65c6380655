// A complex product as a real one, of twice the depth and twice the width.
//
// A row of A holds (x, y) for each of its elements x + iy. A row of B becomes two: one of (x, -y),
// which gives the real parts of the result, and one of (y, x), which gives the imaginary parts.
// Those take turns along a row of the result, as they do in memory. If A is real, so is each term's
// first factor, and B's two rows hold just x and just y.
//
// The split reads these matrices straight from the complex ones. Only a repair needs them stored.
#pragma once

#include <cuda_runtime_api.h>

#include "common/matrix.h"

namespace jaxgemm::split {

struct RealForm {
  Matrix pairs;  // These are the complex numbers, as f32 with the contiguous axis twice as long.
  // Each of these is 1 if the real form has two rows, or two columns, for each complex one.
  int row_shift = 0, col_shift = 0;
  bool conjugates = false;

  explicit operator bool() const { return bool(pairs); }

  // Returns the real form as it is stored for a repair. That overwrites the parts, which the
  // product has finished with by then.
  Matrix stored_in(const Matrix& parts) const;
};

void load_real_form();
// Stores the real form if `condition` is not zero. The same call must launch the repair later.
void launch_real_form(const RealForm& form, const Matrix& target, const uint32_t* condition,
                      cudaStream_t stream);

#ifdef __CUDACC__
// Loads vectors of four neighbours along the contiguous axis of the real form, which has the sizes
// of `m`. They start at even places, `step` apart along K. Elements outside it are zero.
template <bool kKMajor, int kVectors>
JAXGEMM_DEVICE void load_vectors(float (&vectors)[kVectors][4], const RealForm& form,
                                 const Matrix& m, BatchIndex batch, int row, int k, int step) {
  const int complex_row = row >> form.row_shift, complex_k = k >> form.col_shift;
  const float* source = kKMajor ? form.pairs.at<const float>(batch, complex_row, 2 * complex_k)
                                : form.pairs.at<const float>(batch, 2 * complex_row, complex_k);
  const int64_t stride = (step >> form.col_shift) * (kKMajor ? 2 : form.pairs.col_stride);
  // In the second of two rows or columns, the imaginary part comes first.
  const bool is_second = kKMajor ? row & form.row_shift : k & form.col_shift;
  const float sign = form.conjugates != (form.row_shift && is_second != kKMajor) ? -1 : 1;
  const int depth = row < m.rows ? m.cols - k : 0;
  const auto is_inside = [&](int vector, int i) {
    return vector * step + (kKMajor ? i : 0) < depth && (kKMajor || row + i < m.rows);
  };
  if (kKMajor ? form.col_shift : form.row_shift) {  // A vector holds two whole complex numbers.
#pragma unroll
    for (int v = 0; v < kVectors; ++v, source += stride) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const auto z =
            is_inside(v, i) ? __ldg(reinterpret_cast<const float2*>(source + i)) : float2{};
        vectors[v][i] = is_second ? sign * z.y : z.x;
        vectors[v][i + 1] = is_second ? z.x : sign * z.y;
      }
    }
  } else {  // It holds the same part of four.
    source += is_second;
#pragma unroll
    for (int v = 0; v < kVectors; ++v, source += stride) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        vectors[v][i] = (is_inside(v, i) ? __ldg(source + 2 * i) : 0) * (is_second ? sign : 1);
    }
  }
}
#endif

}  // namespace jaxgemm::split
