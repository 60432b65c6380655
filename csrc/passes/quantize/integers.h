// Quantizes a dense matrix to int4 or int8.
#pragma once

#include "passes/quantize/quantize.h"

namespace jaxgemm {

struct QuantizeIntegers {
  Conversion conversion;
  Matrix zero_points;  // These are optional.
  // A whole row spans many tiles, so it comes with the largest magnitudes of its positive and of
  // its negative elements.
  Matrix above, below;
};

void check_quantize_integers(const QuantizeIntegers& problem);
void load_quantize_integers(const Conversion& conversion);
void launch_quantize_integers(const QuantizeIntegers& problem, cudaStream_t stream);

}  // namespace jaxgemm
