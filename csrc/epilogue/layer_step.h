// The steps of a layer that a product can take in, beyond its Fusion. Each has its own kernels.
#pragma once

#include "epilogue/fusion.h"
#include "formats/rounding.h"

namespace jaxgemm {

// hidden = activation(clamp(g, floor, limit)) * (clamp(u, -limit, limit) + up_offset)
//
// The activation is g * sigmoid(g * (linear + cubic * g^2)). ReLU has a floor, and is steep.
struct Gate {
  enum class Kind { kSilu, kGelu, kRelu, kGptOss };

  Gate() = default;
  Gate(Kind kind, float limit);

  float linear = 1, cubic = 0, up_offset = 0, limit = 0;
  float within = 0, beyond = 0;                // The bf16 numbers on either side of the limit.
  uint32_t withins = 0, caps = 0, floors = 0;  // As pairs of bf16 numbers.
  bool is_plain = true;                        // SiLU, with no limit.
};

// g and u are a gate's arguments, rounded to bf16. Every matrix but the weights has the result's
// shape, and aligned rows.
struct LayerStep {
  enum class Kind {
    kNone,
    kKeep,   // `u` gets the result before its activation.
    kGate,   // b gives u, and a second weight g. The result is the hidden rows.
    kSlope,  // The sums are the hidden rows' gradient. The result gets u's, and `g_gradient` g's.
    kPair,   // The product of `gate_a` and `gate_b` adds to that of a and b.
  };

  Kind kind = Kind::kNone;
  Gate gate;
  Matrix g, u;  // Optional results of kGate, and arguments of kSlope.
  Matrix g_gradient;
  // Optional, in kSlope: a score multiplied each hidden row. Then `hidden` gets those rows, and
  // `score_parts` the score's gradient, from each kScaleBlock of them.
  Matrix scores, hidden, score_parts;
  Matrix gate_a, gate_a_scales;
  Matrix gate_b, gate_scales, gate_zero_points;  // Each lies as its twin does.
  Fusion gate_fusion;
  // With these, kGate quantizes the result to block FP8.
  Matrix out_scales;
  Rounding rounding = Rounding::kNearest;
};

// Throws unless there are none, or one float32 for each row of `hidden` and each block of one.
void check_scores(const Matrix& scores, const Matrix& parts, const Matrix& hidden);

}  // namespace jaxgemm
