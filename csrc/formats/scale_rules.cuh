// How each format turns a block's largest magnitude into a scale, and scales the elements by it.
// jaxgemm/_portable/quantize.py follows the same rules to the bit.
//
// A block that holds NaN or Inf gets a NaN scale. The kernel then writes zeros for its elements.
#pragma once

#include "formats/elements.cuh"
#include "formats/rounding.h"

namespace jaxgemm {

constexpr uint32_t kMantissaMask = 0x7FFFFF;
constexpr float kLeastNormal = 0x1p-126f;

// A scale that is not a power of two is computed from at most this magnitude. It is bf16's largest,
// because products decode to bf16.
constexpr float kGreatestAmax = 0x1.FEp127f;

// Under a scale that is a power of two, elements are clipped to this. Anything larger could round
// up to a value that the dense type cannot hold.
template <DType kType, DType kDense>
constexpr float kCeiling = (2 - 1.0f / (1 << Element<kType>::kMantissaBits)) *
                           (kDense == DType::kF16 ? 0x1p15f : 0x1p127f);

JAXGEMM_DEVICE bool is_finite(float amax) { return __float_as_uint(amax) < kInfinityBits; }

// The biased exponent of a block's power-of-two scale. It may be negative.
template <DType kType>
JAXGEMM_DEVICE int scale_exponent(float amax, bool round_up) {
  constexpr uint32_t kMax = Element<kType>::kMaxBits;
  const uint32_t bits = __float_as_uint(amax);
  const bool would_clip = (bits & kMantissaMask) > (kMax & kMantissaMask);
  return int(bits >> 23) - int(kMax >> 23) + 127 + (round_up && would_clip);
}

template <DType kType>
class MxRule {
 public:
  static constexpr DType kElement = kType;
  static constexpr int kBlockCols = 32;

  JAXGEMM_DEVICE MxRule(Rounding rounding, float amax) {
    const int code = scale_exponent<kType>(amax, rounding == Rounding::kUp);
    scale = is_finite(amax) ? max(code, 0) : kE8M0Nan;
    reciprocal_ = __uint_as_float((254 - max(code, 0)) << 23);
  }

  JAXGEMM_DEVICE float apply(float x) const { return x * reciprocal_; }

  uint8_t scale;

 private:
  float reciprocal_;
};

class BlockFp8Rule {
 public:
  static constexpr DType kElement = DType::kE4M3;
  static constexpr int kBlockCols = 128;

  JAXGEMM_DEVICE BlockFp8Rule(Rounding rounding, float amax) {
    if (rounding == Rounding::kExactUp) {
      const int exponent = max(scale_exponent<kElement>(amax, true), 1);
      scale = __uint_as_float(exponent << 23);
      reciprocal_ = __uint_as_float((254 - exponent) << 23);
    } else {
      constexpr float kLeastAmax = 1e-4f;  // This is DeepSeek's floor.
      scale = __fdiv_rn(fminf(fmaxf(amax, kLeastAmax), kGreatestAmax), 448.0f);
      if (rounding == Rounding::kUp) {
        scale = __uint_as_float((__float_as_uint(scale) + kMantissaMask) & ~kMantissaMask);
      }
      reciprocal_ = __frcp_rn(scale);
    }
    if (!is_finite(amax)) scale = __uint_as_float(kNanBits);
  }

  JAXGEMM_DEVICE float apply(float x) const { return x * reciprocal_; }

  float scale;

 private:
  float reciprocal_;
};

// Subnormal numbers count as zero, as they do on some devices.
class Fp8RowRule {
 public:
  JAXGEMM_DEVICE explicit Fp8RowRule(float amax) {
    divisor_ = fmaxf(__fdiv_rn(fminf(amax, kGreatestAmax), 448.0f), kLeastNormal);
    scale = !is_finite(amax) ? __uint_as_float(kNanBits) : amax < kLeastNormal ? 0 : divisor_;
  }

  JAXGEMM_DEVICE float apply(float x) const {
    return fabsf(x) < kLeastNormal ? x * 0.0f : __fdiv_rn(x, divisor_);
  }

  float scale;

 private:
  float divisor_;
};

class Nvfp4Rule {
 public:
  static constexpr DType kElement = DType::kE2M1;
  static constexpr int kBlockCols = 16;

  // The floor keeps every divisor normal and large enough to round subnormal inputs to zero, so
  // devices that flush subnormals agree.
  static JAXGEMM_DEVICE float tensor_scale(const Matrix& amaxes, BatchIndex batch, int row) {
    const float amax = *amaxes.at<const float>(batch, min(row, amaxes.rows - 1));
    return amax == 0 ? 1.0f
                     : fmaxf(__fdiv_rn(fminf(amax, kGreatestAmax), 448.0f * 6.0f), 0x1p-114f);
  }

  JAXGEMM_DEVICE Nvfp4Rule(float tensor, float amax) {
    using E4M3 = Element<DType::kE4M3>;
    const float wanted[E4M3::kPerWord] = {
        amax == 0 ? 1.0f : fmaxf(__fdiv_rn(amax, 6.0f * tensor), 0x1p-9f)};
    scale = is_finite(amax) ? E4M3::encode_word(wanted) : E4M3::kNan;
    divisor_ = __low2float(E4M3::decode_pair(scale)) * tensor;
  }

  // Adding zero makes -0 positive, as ModelOpt has it.
  JAXGEMM_DEVICE float apply(float x) const { return __fdiv_rn(__fadd_rn(x, 0.0f), divisor_); }

  uint8_t scale;

 private:
  float divisor_;
};

}  // namespace jaxgemm
