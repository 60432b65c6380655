#include "direct/operands.h"

namespace jaxgemm::direct {
namespace {

bool is_scaled_along_rows(const Matrix& values, const Matrix& scales, int block_cols) {
  const DType type = values.dtype;
  return (is_fp8(type) || type == DType::kE2M1) && is_k_major(values) && scales &&
         is_k_major(scales) && block_cols != kWholeRow &&
         (type == DType::kE4M3 || bit_width(scales.dtype) == 8);
}

}  // namespace

Scales::Scales(const Matrix& m, int block_rows, int block_cols)
    : rows(m),
      dtype(m.dtype),
      row_shift(__builtin_ctz(block_rows)),
      col_shift(__builtin_ctz(block_cols)),
      bytes(bit_width(m.dtype) / 8) {}

bool is_k_major(const Matrix& m) { return m.row_major() || m.cols == 1; }

bool is_mn_major(const GemmProblem& p) { return !p.b_scales && p.b.row_stride == 1; }

bool has_runs_of(const Matrix& m, int length) {
  const int row_length = m.row_major() ? m.cols : m.rows;
  const int64_t stride = m.row_major() ? m.row_stride : m.col_stride;
  return (row_length | stride | m.inner_stride | m.outer_stride) % length == 0 &&
         reinterpret_cast<uintptr_t>(m.data) % 16 == 0;
}

bool stores_vectors(const Matrix& out) { return out.row_major() && has_runs_of(out, 4); }

void check_operands(const GemmProblem& p) {
  check_problem(p);
  const bool alike = p.a.dtype == p.b.dtype;
  const bool a_fits = p.a_scales ? alike && is_scaled_along_rows(p.a, p.a_scales, p.a_scale_cols)
                                 : p.a.dtype == DType::kBF16 && is_k_major(p.a);
  require(p.b_scales
              ? a_fits && is_scaled_along_rows(p.b, p.b_scales, p.b_scale_cols)
              : alike && is_wide(p.a.dtype) && !p.a_scales && (is_k_major(p.b) || is_mn_major(p)),
          "this kernel multiplies operands of one type, or bf16 by a scaled one, and scaled ones "
          "only along their rows, not ",
          p.a, " and ", p.b);
  require(
      !p.b_interleaved || (p.b.dtype == DType::kE2M1 && p.b_scales && p.k() % 32 == 0 &&
                           has_aligned_contiguous_rows(p.a) && has_aligned_contiguous_rows(p.b)),
      "only FP4 in whole runs of 32 can be interleaved, not ", p.b);
  require(!p.row_mask && p.groups.axis != Groups::Axis::kDepth,
          "this kernel takes no row mask, and no groups along K");
}

}  // namespace jaxgemm::direct
