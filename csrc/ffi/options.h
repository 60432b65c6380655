// Attributes that several handlers take.
#pragma once

#include <cmath>

#include "epilogue/layer_step.h"
#include "ffi/call.h"

namespace jaxgemm {

inline Rounding read_rounding(const Call& call) {
  return call.option<Rounding>("scale_rounding", {"nearest", "down", "up", "exact_up"});
}

inline Gate read_gate(const Call& call) {
  return {call.option<Gate::Kind>("gating", {"silu", "gelu", "relu", "gpt_oss"}),
          call.attribute_or("limit", INFINITY)};
}

}  // namespace jaxgemm
