#include "common/gemm.h"

#include <map>

#include "common/error.h"

namespace jaxgemm {
namespace {

std::map<std::string_view, GemmKernel>& registry() {
  static std::map<std::string_view, GemmKernel> kernels;
  return kernels;
}

void check_batch(const char* name, const Matrix& m, const Matrix& out) {
  require((m.outer == 1 || m.outer == out.outer) && (m.inner == 1 || m.inner == out.inner),
          "the batch of ", name, " ", m, " does not broadcast to that of the result ", out);
}

void check_scales(const char* name, const Matrix& scales, int block_rows, int rows,
                  const GemmProblem& problem) {
  if (!scales) return;
  check_batch(name, scales, problem.out);
  require(block_rows == 1 || block_rows == kScaleBlock, name, " must cover 1 or ", kScaleBlock,
          " rows each, not ", block_rows);
  require(
      scales.dtype == DType::kF32 || scales.dtype == DType::kBF16 || scales.dtype == DType::kE8M0,
      name, " must be f32, bf16 or e8m0, not ", scales.dtype);
  const int scale_rows = ceil_div(rows, block_rows), blocks = ceil_div(problem.k(), kScaleBlock);
  require(scales.rows == scale_rows && scales.cols == blocks, name, " ", scales, " must have ",
          scale_rows, " rows and ", blocks, " columns");
}

void check_factors(const char* name, const Matrix& factors, int rows, const Matrix& out) {
  if (!factors) return;
  check_batch(name, factors, out);
  require(factors.dtype == DType::kF32 && (factors.rows == 1 || factors.rows == rows), name, " ",
          factors, " must be f32 with 1 or ", rows, " rows");
}

}  // namespace

bool register_gemm_kernel(const GemmKernel& kernel) {
  return registry().emplace(kernel.name, kernel).second;
}

const GemmKernel& find_gemm_kernel(std::string_view name) {
  const auto found = registry().find(name);
  require(found != registry().end(), "this build of the library has no kernel '", name,
          "': reinstall jaxgemm, with every kernel family");
  return found->second;
}

void check_problem(const GemmProblem& p) {
  require(is_wide(p.out.dtype), "the result must be f32, bf16 or f16, not ", p.out.dtype);
  require(p.out.row_major() || p.n() == 1, "the rows of the result must be contiguous");
  require(p.a.rows >= p.m() && p.b.rows >= p.n(), "operands ", p.a, " and ", p.b,
          " have too few rows for the result ", p.out);
  check_batch("a", p.a, p.out);
  check_batch("b", p.b, p.out);
  check_scales("a_scales", p.a_scales, 1, p.m(), p);
  check_scales("b_scales", p.b_scales, p.b_scale_rows, p.n(), p);
  check_factors("a_factors", p.a_factors, p.m(), p.out);
  check_factors("b_factors", p.b_factors, p.n(), p.out);
}

}  // namespace jaxgemm
