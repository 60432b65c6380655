// What happens to a product's accumulators on their way to the result.
#pragma once

#include "common/matrix.h"

namespace jaxgemm {

enum class Activation { kNone, kRelu, kGelu, kSilu };

// SiLU and GELU are both x * sigmoid(x * (linear + cubic * x^2)).
constexpr double kGeluLinear = 1.5957691216057308;  // 2 * sqrt(2 / pi)
constexpr double kGeluCubic = 0.044715 * kGeluLinear;
// This stands for zero, which would make NaN of an infinite x.
constexpr double kNegligibleCubic = 1e-30;

// out = activation(alpha * row_factors * col_factors * accumulator + beta * c + bias)
//
// Every matrix is optional, and broadcasts against the result. `c` and `bias` may have any type
// that a result may have. The others have the accumulator's type.
struct Fusion {
  Matrix row_factors, col_factors;  // These are one column and one row.
  Matrix alpha, beta;               // These hold one number for each batch element.
  Matrix c, bias;
  Activation activation = Activation::kNone;

  bool any() const {
    return row_factors || col_factors || alpha || c || bias || activation != Activation::kNone;
  }
};

// The result and its fusion, as an epilogue sees them.
struct Output {
  Matrix out;
  Fusion fusion;
  bool fuses = false;
  bool c_has_aligned_rows = false;  // Whether `c` can be loaded in vectors of bf16 or float32.

  Output() = default;
  Output(const Matrix& out, const Fusion& fusion)
      : out(out),
        fusion(fusion),
        fuses(fusion.any()),
        c_has_aligned_rows(fusion.c.dtype != DType::kF16 && fusion.c.row_major() &&
                           has_aligned_contiguous_rows(fusion.c)) {}

  // This is for kernels whose fragments hold the transpose of the result.
  Output transposed() const {
    const Fusion& f = fusion;
    return {out.transposed(),
            {f.col_factors.transposed(), f.row_factors.transposed(), f.alpha, f.beta,
             f.c.transposed(), f.bias.transposed(), f.activation}};
  }
};

}  // namespace jaxgemm
