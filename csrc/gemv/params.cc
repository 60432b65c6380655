#include "gemv/params.h"

namespace jaxgemm::gemv {
namespace {

// The parts of a split K start at a cache line, where the operand's rows do.
constexpr int kSplitUnit = 256;

Scales make_scales(const Matrix& m, int block_rows, int block_cols) {
  return {Rows(m), m.dtype, uint8_t(__builtin_ctz(block_rows)), uint8_t(__builtin_ctz(block_cols)),
          uint8_t(bit_width(m.dtype) / 8)};
}

bool is_k_major(const Matrix& m) { return m.row_major() || m.cols == 1; }

bool is_scaled_along_rows(const Matrix& values, const Matrix& scales) {
  const DType type = values.dtype;
  return (is_fp8(type) || type == DType::kE2M1) && is_k_major(values) && scales &&
         is_k_major(scales) && (type == DType::kE4M3 || bit_width(scales.dtype) == 8);
}

}  // namespace

Params::Params(const GemmProblem& p, const Schedule& schedule, int tile_cols)
    : splits(schedule.splits),
      rows(p.m()),
      tiles_across(ceil_div(p.n(), tile_cols)),
      inner_batch(p.out.inner),
      cols(p.n()),
      depth(p.k()),
      split_depth(round_up(ceil_div(depth, schedule.splits), kSplitUnit)),
      tile_shift(__builtin_ctz(tile_cols)),
      is_plain(!p.fusion.any() && p.row_groups() == 0),
      a{Rows(p.a), uint64_t(p.a.col_stride)},
      b{Rows(p.b), uint64_t(p.b.col_stride)},
      a_scales(make_scales(p.a_scales, 1, p.a_scale_cols)),
      b_scales(make_scales(p.b_scales, p.b_scale_rows, p.b_scale_cols)),
      output(p.out, p.fusion),
      groups(p.groups) {}

bool is_mn_major(const GemmProblem& p) { return !p.b_scales && p.b.row_stride == 1; }

bool has_aligned_runs(const GemmProblem& p, int tile_cols) {
  const int length = 128 / bit_width(p.b.dtype);
  if (is_mn_major(p)) return has_aligned_lines(p.b) && tile_cols >= length;
  return p.a.row_major() && p.b.row_major() && has_aligned_lines(p.a) && has_aligned_lines(p.b) &&
         p.k() % length == 0;
}

void check(const GemmProblem& p, const Schedule& s, int tile_cols) {
  check_problem(p);
  const bool alike = p.a.dtype == p.b.dtype;
  const bool a_fits = p.a_scales ? alike && is_scaled_along_rows(p.a, p.a_scales)
                                 : p.a.dtype == DType::kBF16 && is_k_major(p.a);
  require(p.b_scales
              ? a_fits && is_scaled_along_rows(p.b, p.b_scales)
              : alike && is_wide(p.a.dtype) && !p.a_scales && (is_k_major(p.b) || is_mn_major(p)),
          "this kernel multiplies operands of one type, or bf16 by a scaled one, and scaled ones "
          "only along their rows, not ",
          p.a, " and ", p.b);
  require(!p.b_interleaved ||
              (p.b.dtype == DType::kE2M1 && p.b_scales && has_aligned_runs(p, tile_cols)),
          "only FP4 in whole runs of 32 can be interleaved, not ", p.b);
  require(!p.row_mask && p.groups.axis != Groups::Axis::kDepth,
          "this kernel takes no row mask, and no groups along K");
  require(s.cluster_m == 1 && s.cluster_n == 1 && s.splits >= 1 && s.splits <= kMaxSplits,
          "this kernel shares no loads, and splits K 1 to ", kMaxSplits, " ways, not ", s.splits);
  check_tiles(p, s, 1, tile_cols);
}

}  // namespace jaxgemm::gemv
