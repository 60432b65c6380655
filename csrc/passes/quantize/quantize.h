// Conversions between dense matrices and the block-scaled formats.
#pragma once

#include <cuda_runtime_api.h>

#include "epilogue/layer_step.h"
#include "formats/blocks.h"

namespace jaxgemm {

// Rows of `values` are read and written in runs of this many elements.
constexpr int kRunLength = 16;
// A dense matrix with contiguous columns is read and written this many rows at a time.
constexpr int kTransposedRowMultiple = 8;

// A dense matrix and its block-scaled form. Blocks lie along the columns. `values` and `scales`
// have contiguous rows; `dense` may be transposed.
struct Conversion {
  Matrix dense, values, scales;
  Matrix tensor_scale;  // Only NVFP4 has this: one float32 for each matrix, or for each row.
  int block_rows = 1, block_cols = 32;
};

struct QuantizeProblem {
  Conversion conversion;
  Matrix tensor_amax;  // Only NVFP4 has this. The tensor scale derives from it, and has its shape.
  Rounding rounding;
};

// Quantizes a row-major matrix and its transpose to E4M3, in the same format.
struct QuantizeBoth {
  QuantizeProblem along_rows, along_cols;
  Matrix column_sums;  // This is optional. It sums each column over every kScaleBlock rows.
};

// A gate's backward pass, for training in block FP8. All the matrices have one shape.
struct QuantizeDerivatives {
  Gate gate;
  Matrix g, u, hidden_gradient;  // A layer with no gate has no g, and no gradient of it.
  // These are for the gradient of g, the gradient of u, and the hidden rows, in that order.
  QuantizeProblem along_rows[2], along_cols[3];
  Matrix dense[3];  // If there are these, they get the three in bf16, in place of `along_cols`.
  Matrix scores, score_parts;  // These are optional, and mean what they do in a LayerStep.
  // These are optional. They sum each column of the two gradients over every kScaleBlock rows.
  Matrix column_sums[2];
};

void check_blocks(const Matrix& values, const Matrix& scales, int block_rows, int block_cols);
void check_conversion(const Conversion& conversion);
void check_quantize(const QuantizeProblem& problem);
void check_quantize_both(const QuantizeBoth& problem);

void load_quantize(const Conversion& conversion);
void launch_quantize(const QuantizeProblem& problem, cudaStream_t stream);

// These are for E4M3 with one scale for each row.
void load_quantize_rows(const Conversion& conversion);
void launch_quantize_rows(const Conversion& conversion, cudaStream_t stream);

void load_quantize_both(const Conversion& along_rows);
void launch_quantize_both(const QuantizeBoth& problem, cudaStream_t stream);

void check_quantize_derivatives(const QuantizeDerivatives& problem);
void load_quantize_derivatives();
void launch_quantize_derivatives(const QuantizeDerivatives& problem, cudaStream_t stream);

// `values` are E4M3 with a scale for each 128 of a row. `transposed` has them as its dense matrix.
struct Requantize {
  Matrix values, scales;
  QuantizeProblem transposed;
};

void check_requantize(const Requantize& problem);
void load_requantize();
void launch_requantize(const Requantize& problem, cudaStream_t stream);

void load_dequantize(const Conversion& conversion);
void launch_dequantize(const Conversion& conversion, cudaStream_t stream);

// Multiplies each block of contiguous E4M3 `values` by a power of two no greater than 1, or NaN.
// `out` may be `values`.
struct Rescale {
  Matrix values, factors, out;
};

constexpr int kRescaleBlock = 128;
void check_rescale(const Rescale& problem);
void load_rescale();
void launch_rescale(const Rescale& problem, cudaStream_t stream);

}  // namespace jaxgemm
