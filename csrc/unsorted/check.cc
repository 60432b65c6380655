#include "formats/blocks.h"
#include "unsorted/experts.h"

namespace jaxgemm::unsorted {
namespace {

constexpr int kMaxTokens = 1 << 10, kMaxWidth = 1 << 15;

void check_rows(const char* name, const Matrix& m, DType dtype, int rows, int cols) {
  require(m.dtype == dtype && m.batch_size() == 1 && m.rows == rows && m.cols == cols &&
              m.col_stride <= 1,
          name, " ", m, " must be ", rows, " contiguous rows of ", cols, " ", dtype);
}

bool is_stack(const Matrix& m, int count, int rows, int cols) {
  return m.outer == 1 && m.inner == count && m.rows == rows && m.cols == cols &&
         (count == 1 || m.inner_stride == int64_t{rows} * cols);
}

void check_projection(const char* name, const Projection& w, int count, int rows, int cols,
                      bool quantizes) {
  const Matrix& values = w.values;
  require(is_stack(values, count, rows, cols) && has_aligned_contiguous_rows(values) &&
              cols % 8 == 0 && rows <= kMaxWidth,
          name, " ", values, " must be ", count, " matrices of ", rows, " x ", cols,
          ", with aligned rows, and no more than ", kMaxWidth, " of them");
  if (w.scales) {
    check_format(values.dtype, w.scales.dtype, w.block_rows, w.block_cols);
    require(
        values.dtype != DType::kBF16 && values.row_major() && w.scales.col_stride <= 1 &&
            is_stack(w.scales, count, ceil_div(rows, w.block_rows), blocks_in(cols, w.block_cols)),
        "the scales ", w.scales, " do not lie along the rows of ", name, " ", values);
  } else {
    require(values.dtype == DType::kBF16 && !quantizes, name, " ", values,
            " needs scales, unless it is bf16 and so are its inputs");
  }
  check_zero_points(w.zero_points, values.dtype, w.scales);
  require(!w.interleaved || bit_width(values.dtype) == 4, "only 4-bit values can be interleaved");
  require(!w.factors || (w.factors.dtype == DType::kF32 &&
                         is_stack(w.factors, count, w.factors.rows == 1 ? 1 : rows, 1)),
          "the factors ", w.factors, " do not fit ", name, " ", values);
  require(!w.biases || (w.biases.dtype == DType::kBF16 && is_stack(w.biases, count, rows, 1)),
          "the biases ", w.biases, " do not fit ", name, " ", values);
}

bool are_alike(const Matrix& x, const Matrix& y) {
  return bool(x) == bool(y) && x.dtype == y.dtype && same_layout(x, y);
}

}  // namespace

void check(const Layer& p) {
  const int tokens = p.x.rows, k = p.experts.cols, count = p.up.values.inner;
  const int d = p.x.cols, n = p.hidden.cols;
  require(tokens <= kMaxTokens && k <= kMaxChoices && d <= kMaxSummed && n <= kMaxSummed / k,
          "without a sort, a layer takes up to ", kMaxTokens, " tokens with ", kMaxChoices,
          " choices, and sums up to ", kMaxSummed, " terms for each result, not ", p.x, " with ",
          p.experts, " and ", p.hidden);
  check_rows("x", p.x, DType::kBF16, tokens, d);
  check_rows("experts", p.experts, DType::kI32, tokens, k);
  check_rows("scores", p.scores, is_wide(p.scores.dtype) ? p.scores.dtype : DType::kF32, tokens, k);
  check_rows("hidden", p.hidden, DType::kBF16, tokens * k, n);
  check_rows("out", p.out, DType::kBF16, tokens, p.out.cols);
  check_projection("gate", p.gate, count, n, d, p.quantizes);
  check_projection("up", p.up, count, n, d, p.quantizes);
  check_projection("down", p.down, count, p.out.cols, n, p.quantizes);
  const Projection &gate = p.gate, &up = p.up;
  require(are_alike(gate.values, up.values) && are_alike(gate.scales, up.scales) &&
              are_alike(gate.zero_points, up.zero_points) && are_alike(gate.factors, up.factors) &&
              gate.block_rows == up.block_rows && gate.block_cols == up.block_cols &&
              gate.interleaved == up.interleaved,
          "gate ", gate.values, " and up ", up.values, " must have one format and layout");
}

}  // namespace jaxgemm::unsorted
