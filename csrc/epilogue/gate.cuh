// Computes a Gate and its derivatives, on pairs of bf16 numbers.
#pragma once

#include "epilogue/fusion.cuh"
#include "epilogue/layer_step.h"
#include "formats/blocks.h"

namespace jaxgemm {

struct Activated {
  float value, derivative;
};

struct GateGradients {
  uint32_t g, u;
};

// Returns x * sigmoid(argument), from half of the argument and from its derivative.
JAXGEMM_DEVICE Activated times_sigmoid(float x, float half_argument, float of_argument) {
  const float sigmoid = sigmoid_of_twice(half_argument), value = x * sigmoid;
  return {value, fmaf(fmaf(-value, sigmoid, value), of_argument, sigmoid)};
}

// The sigmoid's argument is x * (linear + cubic * x^2 + quintic * x^4).
JAXGEMM_DEVICE Activated with_quintic(float x, float linear, float cubic, float quintic) {
  const float square = fminf(x * x, kSaturatedSquare);
  const auto polynomial = [&](float a, float b, float c) {
    return fmaf(fmaf(c * quintic, square, b * cubic), square, a * linear);
  };
  return times_sigmoid(x, x * polynomial(0.5f, 0.5f, 0.5f), polynomial(1, 3, 5));
}

template <Gate::Kind kKind>
JAXGEMM_DEVICE Activated activated_by(float x) {
  // Unlike fmaxf, this keeps NaN.
  if constexpr (kKind == Gate::Kind::kRelu) return {x < 0 ? 0 : x, 0};
  if constexpr (kKind == Gate::Kind::kSilu) return times_sigmoid(x, 0.5f * x, 1);
  if constexpr (kKind == Gate::Kind::kExactGelu)
    return with_quintic(x, kErfLinear, kErfCubic, kErfQuintic);
  constexpr float kLinear = kGeluLinear, kCubic = kGeluCubic;
  return times_sigmoid(x, x * fmaf(x * x, kCubic / 2, kLinear / 2),
                       fmaf(x * x, 3 * kCubic, kLinear));
}

// Most gates are plain: they have no limit, and a kind that is compiled in. Those take half the
// instructions.
template <bool kPlain, Gate::Kind kPlainKind = Gate::Kind::kSilu>
class GateFunction {
 public:
  static constexpr bool kIsPlain = kPlain, kHasGate = true;

  JAXGEMM_DEVICE explicit GateFunction(const Gate& gate) : gate_(gate) {}

  // Rounds to bf16, but keeps each number on its side of the limit, so that its derivative does not
  // change.
  JAXGEMM_DEVICE uint32_t rounded(float left, float right) const {
    const auto sided = [&](float x) {
      const bool crosses = !kPlain && fabsf(x) > gate_.within && fabsf(x) < gate_.beyond;
      return crosses ? copysignf(fabsf(x) > gate_.limit ? gate_.beyond : gate_.within, x) : x;
    };
    return pack_pair<DType::kBF16>(sided(left), sided(right));
  }

  JAXGEMM_DEVICE uint32_t hidden(uint32_t g, uint32_t u) const {
    const float2 gs = gate_argument(g), us = up_factor(u);
    return pack_pair<DType::kBF16>(activated(gs.x).value * us.x, activated(gs.y).value * us.y);
  }

  JAXGEMM_DEVICE GateGradients gradients(uint32_t g, uint32_t u, float2 of_hidden) const {
    const float2 gs = gate_argument(g), us = up_factor(u);
    const Activated left = activated(gs.x), right = activated(gs.y);
    GateGradients both{
        pack_pair<DType::kBF16>(of_hidden.x * us.x * left.derivative,
                                of_hidden.y * us.y * right.derivative),
        pack_pair<DType::kBF16>(of_hidden.x * left.value, of_hidden.y * right.value)};
    if constexpr (!kPlain) {
      both.g &=
          ~(__hgt2_mask(pair(g), pair(gate_.withins)) | __hle2_mask(pair(g), pair(gate_.floors)));
      both.u &= ~__hgt2_mask(__habs2(pair(u)), pair(gate_.withins));
    }
    return both;
  }

 private:
  static JAXGEMM_DEVICE __nv_bfloat162 pair(uint32_t bits) {
    return bit_cast<__nv_bfloat162>(bits);
  }

  JAXGEMM_DEVICE float2 clamped(uint32_t x, __nv_bfloat162 least) const {
    if constexpr (!kPlain)
      x = bit_cast<uint32_t>(__hmax2_nan(__hmin2_nan(pair(x), pair(gate_.caps)), least));
    return unpack_pair<DType::kBF16>(x);
  }

  JAXGEMM_DEVICE float2 gate_argument(uint32_t g) const { return clamped(g, pair(gate_.floors)); }

  JAXGEMM_DEVICE float2 up_factor(uint32_t u) const {
    const float2 two = clamped(u, __hneg2(pair(gate_.caps)));
    return kPlain ? two : float2{two.x + gate_.up_offset, two.y + gate_.up_offset};
  }

  JAXGEMM_DEVICE Activated activated(float g) const {
    const float quintic = gate_.kind == Gate::Kind::kExactGelu ? kErfQuintic : 0;
    return kPlain ? activated_by<kPlainKind>(g)
                  : with_quintic(g, gate_.linear, gate_.cubic, quintic);
  }

  const Gate& gate_;
};

// The same for a layer with no gate. It ignores g. It has twice as many activations to compute for
// a tile, so each kind has code of its own.
template <Gate::Kind kKind>
class UngatedFunction {
 public:
  static constexpr bool kIsPlain = true, kHasGate = false;

  JAXGEMM_DEVICE uint32_t hidden(uint32_t, uint32_t u) const {
    const float2 us = unpack_pair<DType::kBF16>(u);
    return pack_pair<DType::kBF16>(activated_by<kKind>(us.x).value,
                                   activated_by<kKind>(us.y).value);
  }

  // The derivative is rounded too, so that one instruction multiplies both numbers.
  JAXGEMM_DEVICE uint32_t gradient(uint32_t u, uint32_t of_hidden) const {
    if constexpr (kKind == Gate::Kind::kRelu) {
      return of_hidden & __hgt2_mask(bit_cast<__nv_bfloat162>(u), __nv_bfloat162{});
    }
    const float2 us = unpack_pair<DType::kBF16>(u);
    const auto derivatives = __floats2bfloat162_rn(activated_by<kKind>(us.x).derivative,
                                                   activated_by<kKind>(us.y).derivative);
    return bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(of_hidden), derivatives));
  }
};

// The backward pass through a gate, for a few neighbouring elements of a hidden row. The forward
// pass multiplied that row by `score`.
template <int kCount>
struct GateDerivatives {
  static constexpr int kCols = kCount, kWords = kCount / 2;

  uint32_t g[kWords], u[kWords], hidden[kWords];
  float of_score = 0;

  GateDerivatives() = default;

  template <class Function>
  JAXGEMM_DEVICE GateDerivatives(Function gate, const uint32_t (&gs)[kWords],
                                 const uint32_t (&us)[kWords], const uint32_t (&of_hidden)[kWords],
                                 float score) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (Function::kHasGate) {
        const float2 gradient = unpack_pair<DType::kBF16>(of_hidden[i]);
        const float2 own = unpack_pair<DType::kBF16>(gate.hidden(gs[i], us[i]));
        const auto both = gate.gradients(gs[i], us[i], {score * gradient.x, score * gradient.y});
        g[i] = both.g;
        u[i] = both.u;
        hidden[i] = pack_pair<DType::kBF16>(score * own.x, score * own.y);
        of_score += gradient.x * own.x + gradient.y * own.y;
      } else {
        u[i] = gate.gradient(us[i], of_hidden[i]);
        hidden[i] = gate.hidden(gs[i], us[i]);
      }
    }
  }

  // Sums the score's gradient over the neighbouring lanes that hold one block of a row, and stores
  // it. A lane that is not `inside` the result adds nothing.
  JAXGEMM_DEVICE void store_score_part(const Matrix& parts, bool inside, int row,
                                       unsigned col) const {
    float sum = inside ? of_score : 0;
#pragma unroll
    for (int lanes = 1; lanes < kScaleBlock / kCols; lanes *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, lanes);
    }
    if (inside && col % kScaleBlock == 0)
      static_cast<float*>(parts.data)[int64_t{row} * parts.cols + col / kScaleBlock] = sum;
  }
};

// Only kernels for large products should ask for `kPlainGelu`, because short ones gain more from
// shorter code.
template <bool kHasGate = true, bool kPlainGelu = false, class F>
JAXGEMM_DEVICE void with_gate(const Gate& gate, F&& body) {
  if constexpr (kHasGate && kPlainGelu) {
    if (gate.is_plain) return body(GateFunction<true>(gate));
    if (gate.kind == Gate::Kind::kGelu && gate.limit == INFINITY)
      return body(GateFunction<true, Gate::Kind::kGelu>(gate));
    body(GateFunction<false>(gate));
  } else if constexpr (kHasGate) {
    with_constant(gate.is_plain, [&](auto plain) { body(GateFunction<plain>(gate)); });
  } else if (gate.kind == Gate::Kind::kGelu) {
    body(UngatedFunction<Gate::Kind::kGelu>{});
  } else if (gate.kind == Gate::Kind::kExactGelu) {
    body(UngatedFunction<Gate::Kind::kExactGelu>{});
  } else if (gate.kind == Gate::Kind::kRelu) {
    body(UngatedFunction<Gate::Kind::kRelu>{});
  } else {
    body(UngatedFunction<Gate::Kind::kSilu>{});
  }
}

}  // namespace jaxgemm
