#include "passes/split/route.h"

#include "common/error.h"

namespace jaxgemm::split {
namespace {

// A row's loss counts up to 24 units for each element, in 32 bits.
constexpr int kMaxDepth = 1 << 27;

constexpr int kAlignedFloats = 4;

// Views a buffer as one flat list of its contiguous rows.
Matrix as_rows(const Matrix& m, int64_t count, int length) {
  return {m.data, m.dtype, 1, 1, static_cast<int>(count), length, 0, 0, length, 1};
}

int64_t bytes_of(const Matrix& m) { return m.total_rows() * m.cols * bit_width(m.dtype) / 8; }

void check_operand(const Operand& operand, int part_count) {
  const auto& [values, parts, scales, real_form] = operand;
  const auto has_same_batch = [&](const Matrix& m) {
    return m.outer == operand.values.outer && m.inner == operand.values.inner;
  };
  require(values.dtype == DType::kF32 && values.cols <= kMaxDepth &&
              values.total_rows() <= INT32_MAX / 8,
          "only f32 is split, with at most 2^27 columns and under 2^28 rows, not ", values);
  require(parts.row_major() ? values.col_stride <= 1 : values.row_stride <= 1, "the workspace ",
          parts, " must have the contiguous axis of ", values);
  const int depth = part_count * round_up(values.cols, kPartRun);
  require(parts.dtype == DType::kF16 && has_same_batch(parts) && parts.rows >= values.rows &&
              parts.cols >= depth && has_aligned_contiguous_rows(parts),
          "the workspace ", parts, " must be aligned f16, with ", depth,
          " columns for each row of ", values);
  require(scales.dtype == DType::kF32 && has_same_batch(scales) && scales.rows == values.rows &&
              scales.cols == sizeof(RowScale) / sizeof(float) && scales.row_major() &&
              scales.row_stride <= scales.cols,
          "the workspace ", scales, " must have a contiguous row of four f32 for each row of ",
          values);
  if (const Repack copy = operand.aligning()) {
    require(bytes_of(parts) >= bytes_of(copy.target) && bytes_of(copy.source) == bytes_of(values),
            "the workspace ", parts, " must have room for an aligned copy of ", values);
    check_repack(copy);
  }
}

Matrix written_parts(const Operand& operand, int part_count) {
  Matrix parts = operand.parts;
  parts.cols = part_count * round_up(operand.values.cols, kPartRun);
  return parts;
}

}  // namespace

Repack Operand::aligning() const {
  if (real_form || has_aligned_contiguous_rows(values)) return {};
  const int length = parts.row_major() ? values.cols : values.rows;
  const int64_t count = values.total_rows() * values.cols / length;
  Matrix target = as_rows(values, count, round_up(length, kAlignedFloats));
  target.data = parts.data;
  return {as_rows(values, count, length), target, {}};
}

Matrix Operand::aligned() const {
  const Repack copy = aligning();
  if (!copy) return values;
  Matrix m = parts.row_major() ? values : values.transposed();
  for (int64_t* stride : {&m.outer_stride, &m.inner_stride, &m.row_stride})
    *stride = *stride / m.cols * copy.target.cols;
  m.data = parts.data, m.col_stride = 1;
  return parts.row_major() ? m : m.transposed();
}

GemmProblem Route::product() const {
  GemmProblem problem = original;
  problem.a = written_parts(a, part_count);
  problem.b = written_parts(b, part_count);
  problem.guard = {a.scales, b.scales, problem.a, problem.b, doubted};
  if (problem.groups.divide_depth()) problem.guard.a = problem.guard.b = {};
  problem.awaits_a = problem.awaits_b = problem.has_successor = true;
  return problem;
}

void check_route(const Route& route) {
  const GemmProblem& p = route.original;
  require(route.part_count == 1 || route.part_count == 2, "this kernel takes no split operands");
  check_problem(p);
  require(!route.shares_workspace() || same_layout(p.a, p.b), "the operands ", p.a, " and ", p.b,
          " differ, so each needs its own workspace");
  check_operand(route.a, route.part_count);
  check_operand(route.b, route.part_count);
  require(p.a.cols == p.b.cols && p.a.rows == p.m() && p.b.rows == p.n(), "the operands ", p.a,
          " and ", p.b, " must not be padded");
  require(!p.row_groups() || p.a.row_major() || p.k() == 1, "with groups of rows, ", p.a,
          " must be K-major");
}

}  // namespace jaxgemm::split
