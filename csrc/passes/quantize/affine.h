// Quantizes `(x - shift) * factor * gain + bias`, which is a norm's last step or a bare cast.
#pragma once

#include "passes/quantize/quantize.h"

namespace jaxgemm {

// Every term is optional, and counts the rows of all the matrices of `x` as one run.
struct QuantizeAffine {
  Matrix x;
  Matrix shift, factor;  // [rows, 1], in float32.
  Matrix gain, bias;     // [examples, cols]: each row serves an equal share of the rows of `x`.
  // The type of these forms' dense matrix is what the sum is rounded to. One may have no values.
  QuantizeProblem along_rows, along_cols;

  const Conversion& either() const {
    return (along_rows.conversion.values ? along_rows : along_cols).conversion;
  }
};

void check_quantize_affine(const QuantizeAffine& problem);
void load_quantize_affine(const QuantizeAffine& problem);
void launch_quantize_affine(const QuantizeAffine& problem, cudaStream_t stream);

}  // namespace jaxgemm
