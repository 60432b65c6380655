// int4 and int8 codes, decoded to bf16 two at a time.
//
// As the bits of a bf16 number, 0 to 255 are that many times 2^-133. So a mask makes a number of an
// unsigned code, and one multiply-add takes off its zero point, exactly. Its scale then rounds it.
#pragma once

#include "formats/elements.cuh"

namespace jaxgemm {

// What the results count in. bf16's largest power of two takes 2^-133 only that far.
constexpr float kIntegerUnit = 0x1p6f;

// What that multiply-add adds. Its upper half holds all of it.
template <int kBits>
JAXGEMM_DEVICE float integer_offset(int zero_point) {
  // Added to the bits of 1.5 * 2^23, it is a float sooner than a conversion would make it one.
  constexpr float kRest = (0x1.8p23f - (1 << (kBits - 1))) / kIntegerUnit;
  return fmaf(__int_as_float(0x4B400000 + zero_point), -1 / kIntegerUnit, kRest);
}

// A scale with more bits than bf16 is `kWide`, and is applied in two parts.
template <bool kWide>
struct IntegerBlock {
  __nv_bfloat162 offset, scale, rest;

  // One of the four pairs in a word that `prepare` has interleaved. Flipping a code's top bit makes
  // it unsigned.
  JAXGEMM_DEVICE uint32_t interleaved_pair(uint32_t word, int pair) const {
    word >>= pair / 2 * 8;
    return pair % 2 ? decode<4>(masked_and_flipped(word, both(0xF0), both(0x80)))
                    : decode(masked_and_flipped(word, both(0xF), both(0x8)));
  }

  JAXGEMM_DEVICE uint32_t pair_of_nibbles(uint32_t byte) const {
    return decode(masked_and_flipped(byte * 0x1001, both(0xF), both(0x8)));
  }

  // Of a word's lower half, or of its upper one.
  JAXGEMM_DEVICE uint32_t pair_of_bytes(uint32_t word, bool upper = false) const {
    return decode(__byte_perm(word, 0, upper ? 0x4342 : 0x4140) ^ both(0x80));
  }

 private:
  // `codes` are unsigned, and each is `kShift` bits up in its half.
  template <int kShift = 0>
  JAXGEMM_DEVICE uint32_t decode(uint32_t codes) const {
    const auto up = bit_cast<__nv_bfloat162>(both((254 - kShift) << 7));
    const __nv_bfloat162 steps = __hfma2(bit_cast<__nv_bfloat162>(codes), up, offset);
    return bit_cast<uint32_t>(kWide ? __hfma2(steps, scale, __hmul2_rn(steps, rest))
                                    : __hmul2_rn(steps, scale));
  }
};

}  // namespace jaxgemm
