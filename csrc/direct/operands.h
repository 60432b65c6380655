// Operands as the direct kernels see them. Those kernels set nothing up: their threads load an
// operand in its stored layout, at any alignment.
#pragma once

#include "product/gemm.h"

namespace jaxgemm::direct {

// Where the rows of a matrix start. Strides count elements.
struct Rows {
  void* data;
  uint64_t outer_stride, inner_stride, row_stride;

  explicit Rows(const Matrix& m)
      : data(m.data),
        outer_stride(m.outer_stride),
        inner_stride(m.inner_stride),
        row_stride(m.row_stride) {}

  // The arithmetic is unsigned, which halves its instructions.
  JAXGEMM_HOST_DEVICE uint64_t offset(BatchIndex batch, uint32_t row) const {
    return uint32_t(batch.outer) * outer_stride + uint32_t(batch.inner) * inner_stride +
           row * row_stride;
  }
};

struct Operand {
  Rows values;
  uint64_t col_stride;

  explicit Operand(const Matrix& m) : values(m), col_stride(m.col_stride) {}
};

struct Scales {
  Rows rows;
  DType dtype;
  // These are log2 of the rows and of the columns that share a scale.
  uint8_t row_shift, col_shift;
  uint8_t bytes;

  Scales(const Matrix& m, int block_rows, int block_cols);
};

bool is_k_major(const Matrix& m);

// Whether B's contiguous axis is N.
bool is_mn_major(const GemmProblem& problem);

// Whether the contiguous axis, and so every other stride, is a multiple of `length` elements.
bool has_runs_of(const Matrix& m, int length);

// Whether a lane can store four numbers of the result at a time.
bool stores_vectors(const Matrix& out);

// Throws unless a variant reads these types and layouts.
void check_operands(const GemmProblem& problem);

}  // namespace jaxgemm::direct
