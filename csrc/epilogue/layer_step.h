// The epilogue steps of a layer that a product can fuse, beyond its Fusion. Each has its own
// kernels.
#pragma once

#include "epilogue/fusion.h"
#include "formats/rounding.h"

namespace jaxgemm {

// x * sigmoid(x * (linear + cubic * x^2 + quintic * x^4)) is within 2.6e-5 of GELU's erf form, and
// its derivative within 1.1e-4, with these minimax coefficients. The tanh form is 4.7e-4 away.
constexpr float kErfLinear = 1.5950158f, kErfCubic = 0.074011295f, kErfQuintic = -7.0303396e-4f;
// The sigmoid has saturated by this x^2, and beyond it that polynomial would turn back.
constexpr float kSaturatedSquare = 49;

// hidden = activation(clamp(g, floor, limit)) * (clamp(u, -limit, limit) + up_offset)
//
// The activation is g * sigmoid(g * (linear + cubic * g^2)). ReLU is that with a floor of zero and
// a huge `linear`. GELU's erf form has one more term. A layer with no gate has only
// hidden = activation(u).
struct Gate {
  enum class Kind : uint8_t { kSilu, kGelu, kRelu, kGptOss, kExactGelu };

  Gate() = default;
  Gate(Kind kind, float limit);

  float linear = 1, cubic = 0, up_offset = 0, limit = 0;
  float within = 0, beyond = 0;  // These are the bf16 numbers on either side of the limit.
  uint32_t withins = 0, caps = 0, floors = 0;  // Each of these holds one bf16 number twice.
  bool is_plain = true;                        // Whether this is SiLU with no limit.
  Kind kind = Kind::kSilu;
};

// A partial sum of a column covers this many rows, which one warp holds.
constexpr int kSummedRows = 16;

// g and u are the pre-activations of the gate and of the up projection, rounded to bf16. Every
// matrix but the weights has the result's shape, and aligned rows.
struct LayerStep {
  enum class Kind {
    kNone,
    kSavePreActivation,  // Also stores the result before its activation, in `u`.
    kGate,  // Computes u from b, and g from a second weight. The result is the hidden rows.
    // The product is the gradient of the hidden rows. The result gets the gradient of u, and
    // `g_gradient` gets that of g.
    kGateDerivative,
    kPair,          // Adds the product of `gate_a` and `gate_b` to that of a and b.
    kExponentials,  // See Exponentials, which has all but its `row_sums` and `out_scales`.
    kActivation,    // This and the next are kGate and kGateDerivative for a layer that has no gate.
    kActivationDerivative,
    kResidual,  // Only adds `c`, which it reads as `u`, and any bias.
    kPermute,   // Only stores the result, where the problem's Permutation says.
  };

  Kind kind = Kind::kNone;
  Gate gate;
  Matrix g, u;  // These are optional results of kGate, and arguments of kGateDerivative.
  Matrix g_gradient;
  // These are optional, in kGateDerivative, for hidden rows that were each multiplied by a score.
  // `hidden` then gets those scored rows.
  Matrix scores, hidden;
  // This has one float32 for each block of kScaleBlock columns, which the caller adds up in a fixed
  // order. With scores, that gives their gradient. kActivationDerivative may instead sum each
  // column over every kSummedRows rows, for the gradient of a bias.
  Matrix row_sums;
  Matrix gate_a, gate_a_scales;
  // Each of these has the layout of its counterpart in the up projection.
  Matrix gate_b, gate_scales, gate_zero_points;
  Fusion gate_fusion;
  // If these scales are given, the step quantizes the result to block FP8.
  Matrix out_scales;
  Rounding rounding = Rounding::kNearest;
};

// The product gives logits, which a softcap maps to softcap * tanh(logit / softcap). The result is
//
//   exp(logit - offset) * the softcap's derivative
//
// and `row_sums` gets each block's log-sum-exp. The label's column counts only in `logit_sums`, and
// columns from `width` on count nowhere. Both are 0 in the result. Without offsets, the result is
// not stored.
struct Exponentials {
  int width = 0;
  float softcap = 0;  // With 0, there is none.
  // These have one number for each row. A label is below `width`, or negative if there is none.
  Matrix labels, offsets, label_logits;
  // These are optional, and have one number for each block of a row. The first two go together.
  Matrix maxima, argmaxima, logit_sums;
};

// A kActivationDerivative that quantizes its result also writes the transposes of that result and
// of the hidden rows, in that order and in block FP8. Its column sums then cover kScaleBlock rows
// each.
struct TransposedForms {
  Matrix values[2], scales[2];
};

// Throws unless a layer that has no gate can use this function.
void check_without_gate(const Gate& gate);

// Throws unless `scores` is absent, or has one float32 for each row of `hidden` while `parts` has
// one for each block.
void check_scores(const Matrix& scores, const Matrix& parts, const Matrix& hidden);

// Throws unless `sums` is absent, or has a row of float32 for every `rows` rows of `summed`.
void check_column_sums(const Matrix& sums, int rows, const Matrix& summed);

}  // namespace jaxgemm
