// Reads the buffers and attributes that several handlers take.
#pragma once

#include <cmath>

#include "epilogue/layer_step.h"
#include "ffi/call.h"

namespace jaxgemm {

// Prepared FP4 is passed as int4 too, so an attribute marks values that really are int4.
inline Matrix read_values(const Call& call, const std::string& operand,
                          const std::string& suffix = "") {
  Matrix values = call.matrix(operand + suffix);
  if (call.attribute_or(operand + "_is_int4", 0)) {
    require(values.dtype == DType::kE2M1, "'", operand, suffix, "' must be int4, not ", values);
    values.dtype = DType::kI4;
  }
  return values;
}

inline Rounding read_rounding(const Call& call) {
  return call.option<Rounding>("scale_rounding", {"nearest", "down", "up", "exact_up"});
}

inline Gate read_gate(const Call& call) {
  return {call.option<Gate::Kind>("gating", {"silu", "gelu", "relu", "gpt_oss", "gelu_exact"}),
          call.attribute_or("limit", INFINITY)};
}

}  // namespace jaxgemm
