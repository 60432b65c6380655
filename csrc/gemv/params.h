// A product as the vector kernels see it, and the host code that derives it from a problem.
#pragma once

#include "common/gemm.h"

namespace jaxgemm::gemv {

constexpr int kThreads = 256;
constexpr int kMaxTileCols = 128;
constexpr int kMaxSplits = 8;

struct Operand {
  Matrix values, scales;
  int row_shift, col_shift;  // log2 of the rows and the columns that share a scale.
  int scale_bytes;
};

// What the first loads need comes first.
struct Params {
  Divisor splits, rows, tiles_across, inner_batch;
  int cols, tile_shift;  // The second is the log2 of a tile's columns.
  uint32_t depth, split_depth;
  bool fuses;
  Groups groups;
  Operand a, b;
  Output output;

  Params(const GemmProblem& problem, const Schedule& schedule, int tile_cols);
};

// Whether B's contiguous axis is N.
bool is_mn_major(const GemmProblem& problem);

// Whether every thread can load 16 bytes of B at a time, and what goes with them of A.
bool has_aligned_runs(const GemmProblem& problem, int tile_cols);

void check(const GemmProblem& problem, const Schedule& schedule, int tile_cols);

}  // namespace jaxgemm::gemv
