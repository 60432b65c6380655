#include <algorithm>

#include "common/error.h"
#include "passes/routing/routing.h"

namespace jaxgemm {
namespace {

constexpr int64_t kMaxCount = int64_t{1} << 30;

void check(const char* name, const Matrix& m, DType dtype, int rows, int cols) {
  require(m.dtype == dtype && m.batch_size() == 1 && m.rows == rows && m.cols == cols &&
              m.col_stride <= 1,
          name, " ", m, " must be ", rows, " contiguous rows of ", cols, " ", dtype);
}

void check_rows_of_vectors(const char* name, const Matrix& m) {
  check(name, m, DType::kBF16, m.rows, round_up(m.cols, 8));
  require(m.total_rows() * m.cols / 8 <= kMaxCount, name, " ", m,
          " is over 16 GiB: split the tokens");
}

void check_scores(const Matrix& scores, const Matrix& rows) {
  check("scores", scores, is_wide(scores.dtype) ? scores.dtype : DType::kF32, rows.rows, rows.cols);
}

void check_block_fp8(const Matrix& values, const Matrix& scales, int rows, int cols) {
  check("values", values, DType::kE4M3, rows, cols);
  check("scales", scales, DType::kF32, rows, ceil_div(cols, kScaleBlock));
}

}  // namespace

void check_routing(const Sorting& p) {
  const int count = p.sizes.cols, rows = p.tokens.cols;
  check("experts", p.experts, DType::kI32, p.rows.rows, p.rows.cols);
  check("rows", p.rows, DType::kI32, p.rows.rows, p.rows.cols);
  check_scores(p.scores, p.rows);
  check("sizes", p.sizes, DType::kI32, 1, count);
  check("tokens", p.tokens, DType::kI32, 1, rows);
  check("row_scores", p.row_scores, DType::kF32, 1, rows);
  check("counts", p.counts, DType::kI32, p.counts.rows, count);
  require(count <= kMaxExperts && p.multiple >= 1, "the sort takes up to ", kMaxExperts,
          " experts and a positive multiple, not ", count, " and ", p.multiple);
  const int64_t choices = p.rows.total_rows() * p.rows.cols;
  const int64_t most = choices + std::min<int64_t>(count, choices) * (p.multiple - 1);
  require(rows <= kMaxCount && rows >= most / p.multiple * p.multiple, choices, " choices need ",
          most / p.multiple * p.multiple, " rows, up to ", kMaxCount, ", but have ", rows);
}

void check_routing(const Spreading& p) {
  const int rows = p.tokens.cols;
  check_rows_of_vectors("x", p.x);
  check("rows", p.rows, DType::kI32, p.x.rows, p.rows.cols);
  check("tokens", p.tokens, DType::kI32, 1, rows);
  require(rows >= p.rows.total_rows() * p.rows.cols && int64_t{rows} * p.x.cols / 256 <= kMaxCount,
          "the ", rows, " rows must be at least the choices ", p.rows, ", and under 2^38 elements");
  if (p.scales) return check_block_fp8(p.values, p.scales, rows, p.x.cols);
  check("values", p.values, DType::kBF16, rows, p.x.cols);
}

void check_routing(const TransposedSpreading& p) {
  check_rows_of_vectors("x", p.x);
  check("tokens", p.tokens, DType::kI32, 1, round_up(p.tokens.cols, kScaleBlock));
  check_block_fp8(p.values, p.scales, p.x.cols, p.tokens.cols);
}

void check_routing(const Combining& p) {
  check_rows_of_vectors("out", p.out);
  check("y", p.y, DType::kBF16, p.y.rows, p.out.cols);
  check("rows", p.rows, DType::kI32, p.out.rows, p.rows.cols);
  if (p.scores) check_scores(p.scores, p.rows);
  if (!p.biases) return;
  check("experts", p.experts, DType::kI32, p.rows.rows, p.rows.cols);
  check("biases", p.biases, DType::kBF16, p.biases.rows, p.out.cols);
}

}  // namespace jaxgemm
