// Decodes int4 and int8 codes to bf16, two at a time.
//
// Read as the bits of a bf16 number, the integers 0 to 255 are that many times 2^-133. So masking
// an unsigned code makes a number of it, and one multiply-add subtracts its zero point, exactly.
// Only the multiplication by its scale rounds.
#pragma once

#include "formats/elements.cuh"

namespace jaxgemm {

// The decoded numbers must be multiplied by this. bf16's largest power of two, 2^127, brings 2^-133
// only up to 2^-6.
constexpr float kIntegerUnit = 0x1p6f;

// Returns the addend of that multiply-add. It is exact in bf16, so its upper half holds all of it.
template <int kBits>
JAXGEMM_DEVICE float integer_offset(int zero_point) {
  // Adding the zero point to the bits of 1.5 * 2^23 makes a float of it sooner than a conversion
  // would.
  constexpr float kRest = (0x1.8p23f - (1 << (kBits - 1))) / kIntegerUnit;
  return fmaf(__int_as_float(0x4B400000 + zero_point), -1 / kIntegerUnit, kRest);
}

// Decodes a block's codes less their zero point, which is exact.
struct CenteredBlock {
  __nv_bfloat162 offset;

  // Decodes one of the four pairs of a word that `prepare` has interleaved. Flipping a code's top
  // bit makes it unsigned.
  JAXGEMM_DEVICE uint32_t interleaved_pair(uint32_t word, int pair) const {
    word >>= pair / 2 * 8;
    return pair % 2 ? decode<4>(masked_and_flipped(word, both(0xF0), both(0x80)))
                    : decode(masked_and_flipped(word, both(0xF), both(0x8)));
  }

  JAXGEMM_DEVICE uint32_t pair_of_nibbles(uint32_t byte) const {
    return decode(masked_and_flipped(byte * 0x1001, both(0xF), both(0x8)));
  }

  // Decodes the two bytes of a word's lower half, or of its upper half.
  JAXGEMM_DEVICE uint32_t pair_of_bytes(uint32_t word, bool upper) const {
    return decode(__byte_perm(word, 0, upper ? 0x4342 : 0x4140) ^ both(0x80));
  }

 private:
  // `codes` are unsigned, and each lies `kShift` bits up in its half of the word.
  template <int kShift = 0>
  JAXGEMM_DEVICE uint32_t decode(uint32_t codes) const {
    const auto up = bit_cast<__nv_bfloat162>(both((254 - kShift) << 7));
    return bit_cast<uint32_t>(__hfma2(bit_cast<__nv_bfloat162>(codes), up, offset));
  }
};

// Also applies the scale. `kWide` means that it has more bits than bf16, and so has two parts.
template <bool kWide>
struct IntegerBlock {
  __nv_bfloat162 offset, scale, rest;

  JAXGEMM_DEVICE uint32_t interleaved_pair(uint32_t word, int pair) const {
    return scaled(CenteredBlock{offset}.interleaved_pair(word, pair));
  }

  JAXGEMM_DEVICE uint32_t pair_of_nibbles(uint32_t byte) const {
    return scaled(CenteredBlock{offset}.pair_of_nibbles(byte));
  }

  JAXGEMM_DEVICE uint32_t pair_of_bytes(uint32_t word, bool upper = false) const {
    return scaled(CenteredBlock{offset}.pair_of_bytes(word, upper));
  }

 private:
  JAXGEMM_DEVICE uint32_t scaled(uint32_t pair) const {
    const auto centered = bit_cast<__nv_bfloat162>(pair);
    return bit_cast<uint32_t>(kWide ? __hfma2(centered, scale, __hmul2_rn(centered, rest))
                                    : __hmul2_rn(centered, scale));
  }
};

}  // namespace jaxgemm
