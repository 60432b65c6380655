#include "common/device.h"
#include "passes/split/real_form.h"

namespace jaxgemm::split {
namespace {

constexpr int kThreads = 256;
constexpr int kVector = 4;

// A warp stores one contiguous row after another, and pads it with zeros to whole vectors. The grid
// is small, so that it ends at once if it has nothing to do.
template <bool kKMajor>
__global__ void __launch_bounds__(kThreads)
    real_form_kernel(const __grid_constant__ RealForm form, const __grid_constant__ Matrix target,
                     const uint32_t* condition) {
  let_next_kernel_start();
  await_earlier_kernels();
  if (__ldcg(condition) == 0) return;
  const int lines = kKMajor ? target.rows : target.cols,
            length = kKMajor ? target.cols : target.rows;
  const int64_t count = int64_t{target.outer} * target.inner * lines;
  const int thread = blockIdx.x * kThreads + threadIdx.x, warps = gridDim.x * kThreads / warpSize;
  for (int64_t index = thread / warpSize; index < count; index += warps) {
    const int matrix = index / lines, line = index % lines;
    const BatchIndex batch{matrix / target.inner, matrix % target.inner};
    for (int start = thread % warpSize * kVector; start < length; start += warpSize * kVector) {
      const int row = kKMajor ? line : start, k = kKMajor ? start : line;
      float vectors[1][kVector];
      load_vectors<kKMajor>(vectors, form, target, batch, row, k, 0);
      const auto& [x, y, z, w] = vectors[0];
      *reinterpret_cast<float4*>(target.at<float>(batch, row, k)) = {x, y, z, w};
    }
  }
}

auto loaded_kernel(bool k_major) {
  return k_major ? load_kernel<real_form_kernel<true>>() : load_kernel<real_form_kernel<false>>();
}

}  // namespace

Matrix RealForm::stored_in(const Matrix& parts) const {
  const bool k_major = pairs.row_major();
  Matrix m{parts.data, DType::kF32, pairs.outer, pairs.inner};
  const int64_t rows = int64_t{k_major ? pairs.rows : pairs.rows / 2} << row_shift;
  const int64_t cols = int64_t{k_major ? pairs.cols / 2 : pairs.cols} << col_shift;
  require(parts.dtype == DType::kF16 && has_aligned_contiguous_rows(parts) &&
              parts.row_major() == k_major && parts.outer == m.outer && parts.inner == m.inner &&
              parts.rows >= rows && parts.cols >= 2 * round_up(cols, kVector),
          "the workspace ", parts, " must be aligned f16 in the layout of the complex ", pairs,
          ", with room for ", rows, " x ", cols, " f32 in each matrix");
  m.rows = rows, m.cols = cols;
  m.outer_stride = parts.outer_stride / 2, m.inner_stride = parts.inner_stride / 2;
  m.row_stride = k_major ? parts.row_stride / 2 : 1;
  m.col_stride = k_major ? 1 : parts.col_stride;
  return m;
}

void load_real_form() { loaded_kernel(true), loaded_kernel(false); }

void launch_real_form(const RealForm& form, const Matrix& target, const uint32_t* condition,
                      cudaStream_t stream) {
  launch_kernel(loaded_kernel(form.pairs.row_major()),
                {dim3(4 * sm_count()), kThreads, stream, 0, Start::kEarly}, form, target,
                condition);
}

}  // namespace jaxgemm::split
