// A product as the vector kernels see it, and the host code that derives it from a problem.
#pragma once

#include "common/gemm.h"

namespace jaxgemm::gemv {

constexpr int kThreads = 256;
constexpr int kMaxTileCols = 128;
constexpr int kMaxSplits = 8;

// Where the rows of a matrix start. Strides count elements.
struct Rows {
  void* data;
  uint64_t outer_stride, inner_stride, row_stride;

  explicit Rows(const Matrix& m)
      : data(m.data),
        outer_stride(m.outer_stride),
        inner_stride(m.inner_stride),
        row_stride(m.row_stride) {}

  // Unsigned, which halves the instructions.
  JAXGEMM_HOST_DEVICE uint64_t offset(BatchIndex batch, uint32_t row) const {
    return uint32_t(batch.outer) * outer_stride + uint32_t(batch.inner) * inner_stride +
           row * row_stride;
  }
};

struct Operand {
  Rows values;
  uint64_t col_stride;
};

struct Scales {
  Rows rows;
  DType dtype;
  uint8_t row_shift, col_shift;  // log2 of the rows and the columns that share a scale.
  uint8_t bytes;
};

// Each 64 bytes that a warp reads cost it a cache miss, so what every product needs comes first.
struct Params {
  Divisor splits, rows, tiles_across, inner_batch;
  int cols;
  uint32_t depth, split_depth;
  uint8_t tile_shift;  // log2 of a tile's columns.
  bool is_plain;       // With no groups and no fusion.
  Operand a, b;
  Scales a_scales, b_scales;
  Output output;
  Groups groups;

  Params(const GemmProblem& problem, const Schedule& schedule, int tile_cols);
};

// Whether B's contiguous axis is N.
bool is_mn_major(const GemmProblem& problem);

// Whether every thread can load 16 bytes of B at a time, and what goes with them of A.
bool has_aligned_runs(const GemmProblem& problem, int tile_cols);

void check(const GemmProblem& problem, const Schedule& schedule, int tile_cols);

}  // namespace jaxgemm::gemv
