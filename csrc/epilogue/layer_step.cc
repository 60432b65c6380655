#include "epilogue/layer_step.h"

#include <cmath>
#include <cstring>

#include "common/error.h"
#include "formats/blocks.h"

namespace jaxgemm {
namespace {

uint32_t bits_of(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

float from_bf16(uint32_t bits) {
  float x;
  bits <<= 16;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

uint32_t nearest_pair(float x) {
  return ((bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16) * 0x10001;
}

}  // namespace

Gate::Gate(Kind kind, float limit)
    : linear(kind == Kind::kGelu        ? kGeluLinear
             : kind == Kind::kExactGelu ? kErfLinear
             : kind == Kind::kGptOss    ? 1.702
             : kind == Kind::kRelu      ? 1e30
                                        : 1),
      cubic(kind == Kind::kGelu        ? kGeluCubic
            : kind == Kind::kExactGelu ? kErfCubic
                                       : kNegligibleCubic),
      up_offset(kind == Kind::kGptOss),
      limit(limit),
      within(from_bf16(bits_of(limit) >> 16)),
      beyond(from_bf16((bits_of(limit) >> 16) + std::isfinite(limit))),
      withins(nearest_pair(within)),
      caps(nearest_pair(limit)),
      floors(nearest_pair(kind == Kind::kRelu ? 0 : -INFINITY)),
      is_plain(kind == Kind::kSilu && !std::isfinite(limit)),
      kind(kind) {
  require(limit > 0, "the limit must be positive, not ", limit);
}

void check_without_gate(const Gate& gate) {
  require(!std::isfinite(gate.limit) && gate.kind != Gate::Kind::kGptOss,
          "a limit and gpt_oss need a gate");
}

void check_scores(const Matrix& scores, const Matrix& parts, const Matrix& hidden) {
  const auto fits = [&](const Matrix& m, int cols) {
    return m.dtype == DType::kF32 && m.batch_size() == 1 && m.col_stride <= 1 &&
           m.rows == hidden.rows && m.cols == cols;
  };
  require(!scores || (hidden.batch_size() == 1 && fits(scores, 1) &&
                      fits(parts, ceil_div(hidden.cols, kScaleBlock))),
          "the scores ", scores, " and their parts ", parts, " do not fit the rows ", hidden);
}

void check_column_sums(const Matrix& sums, int rows, const Matrix& summed) {
  require(
      !sums || (sums.dtype == DType::kF32 && sums.outer == summed.outer &&
                sums.inner == summed.inner && sums.rows == ceil_div(summed.rows, rows) &&
                sums.cols == summed.cols && sums.row_major() && has_aligned_contiguous_rows(sums)),
      sums, " must have an aligned row of f32 for every ", rows, " rows of ", summed);
}

}  // namespace jaxgemm
