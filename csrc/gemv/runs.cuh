// A run is a few neighbouring elements of an operand, which one thread loads and decodes to
// float32. Loading and decoding are apart, so that a thread can have many runs in flight.
#pragma once

#include "common/fragment.cuh"
#include "gemv/params.h"
#include "quantize/elements.cuh"

namespace jaxgemm::gemv {

// One row of an operand, along K.
template <DType kType, bool kStrided>
class Line {
 public:
  static constexpr int kBits = bit_width(kType);
  static constexpr bool kScaled = kBits <= 8;

  JAXGEMM_DEVICE Line(const Operand& operand, const Scales& scales, BatchIndex batch, int row)
      : operand_(operand), format_(scales) {
    const uint64_t first = operand.values.offset(batch, row);
    starts_in_byte_ = first & 1;
    values_ = at(operand.values, kBits == 4 ? first / 2 : first * (kBits / 8));
    if constexpr (kScaled) {
      const uint64_t scale = scales.rows.offset(batch, row >> scales.row_shift);
      scales_ = at(scales.rows, scale * (kType == DType::kE4M3 ? scales.bytes : 1));
    }
  }

  // Of a row of FP4.
  JAXGEMM_DEVICE int starts_in_byte() const { return starts_in_byte_; }

  template <class T>
  JAXGEMM_DEVICE const T* address(uint32_t k) const {
    const uint64_t stride = kStrided ? operand_.col_stride * (kBits / 8) : kBits / 8;
    return reinterpret_cast<const T*>(values_ + (kBits == 4 ? k / 2 : k * stride));
  }

  JAXGEMM_DEVICE uint32_t scale_bits(uint32_t k) const {
    const uint32_t block = k >> format_.col_shift;
    if constexpr (kType != DType::kE4M3) return __ldg(scales_ + block);
    // Predicated by hand: in code that runs once, each jump is an instruction miss.
    uint32_t bits;
    asm volatile(
        "{.reg .pred p1, p2, p4; setp.eq.u32 p1, %2, 1; setp.eq.u32 p2, %2, 2;"
        "setp.eq.u32 p4, %2, 4; @p1 ld.global.nc.u8 %0, [%1]; @p2 ld.global.nc.u16 %0, [%1];"
        "@p4 ld.global.nc.u32 %0, [%1];}"
        : "=r"(bits)
        : "l"(scales_ + block * format_.bytes), "r"(uint32_t{format_.bytes}));
    return bits;
  }

  JAXGEMM_DEVICE float scale(uint32_t bits) const {
    const float power = decode_e8m0(bits);
    const float other = kType == DType::kE2M1 ? decode_scale(bits, DType::kE4M3)
                                              : __uint_as_float(bits << (32 - 8 * format_.bytes));
    return format_.dtype == DType::kE8M0 ? power : other;
  }

 private:
  // Opaque, or the compiler would work it out again for every load.
  static JAXGEMM_DEVICE const uint8_t* at(const Rows& rows, uint64_t bytes) {
    return reinterpret_cast<const uint8_t*>(opaque(int64_t(uintptr_t(rows.data) + bytes)));
  }

  const Operand& operand_;
  const Scales& format_;
  const uint8_t *values_, *scales_;
  int starts_in_byte_;
};

template <DType kType>
JAXGEMM_DEVICE float2 decode_pair(const uint32_t* words, int pair) {
  if constexpr (kType == DType::kF32) {
    return {__uint_as_float(words[2 * pair]), __uint_as_float(words[2 * pair + 1])};
  } else if constexpr (is_half(kType)) {
    return unpack_pair<kType>(words[pair]);
  } else if constexpr (kType == DType::kE2M1) {
    const uint2 codes = Element<kType>::to_e4m3(words[pair / 4]);
    const uint32_t bytes[] = {codes.x, codes.y};
    return decode_pair<DType::kE4M3>(bytes, pair % 4);
  } else {
    return __half22float2(Element<kType>::decode_pair(words[pair / 2] >> pair % 2 * 16));
  }
}

// A run is decoded in pieces that have one scale in every format.
constexpr int kPieceLength = 16;

// Whole vectors of 16 bytes, along the operand's contiguous axis.
template <DType kType, int kCount, bool kStrided = false, bool kInterleaved = false>
class AlignedRun {
 public:
  using Line = gemv::Line<kType, kStrided>;
  static constexpr int kLength = kCount, kPiece = std::min(kLength, kPieceLength);

  JAXGEMM_DEVICE void request(const Line& line, uint32_t k, uint32_t) {
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) {
      reinterpret_cast<uint4*>(words_)[i] = __ldg(line.template address<uint4>(k) + i);
    }
    if constexpr (Line::kScaled) {
#pragma unroll
      for (int i = 0; i < kLength / kPiece; ++i) scales_[i] = line.scale_bits(k + i * kPiece);
    }
  }

  JAXGEMM_DEVICE void decode(const Line& line, int piece, float (&values)[kPiece]) const {
    const float scale = Line::kScaled ? line.scale(scales_[piece]) : 1;
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      const float2 two = pair((piece * kPiece + i) / 2);
      values[i] = two.x * scale;
      values[i + 1] = two.y * scale;
    }
  }

 private:
  static constexpr int kWords = kLength * Line::kBits / 32;

  JAXGEMM_DEVICE float2 pair(int index) const {
    if constexpr (kInterleaved) {
      const uint32_t tiny = Element<kType>::interleaved_pair(words_[index % 4], index / 4);
      const float2 two = unpack_pair<DType::kBF16>(tiny);
      return {two.x * 0x1p126f, two.y * 0x1p126f};
    } else {
      return decode_pair<kType>(words_, index);
    }
  }

  alignas(16) uint32_t words_[kWords];
  uint32_t scales_[kLength / kPiece];
};

// At any alignment, an element or a byte at a time. What lies past `end` is not read, and counts as
// zero.
template <DType kType, int kCount, bool kStrided = false>
class LooseRun {
 public:
  using Line = gemv::Line<kType, kStrided>;
  static constexpr int kLength = kCount, kPiece = kLength;

  JAXGEMM_DEVICE void request(const Line& line, uint32_t k, uint32_t end) {
    const Unit* source = line.template address<Unit>(k);
    left_ = min(end - k, uint32_t{kLength});
    const int units = kType == DType::kE2M1 ? (left_ + line.starts_in_byte() + 1) / 2 : left_;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) units_[i] = i == 0 || i < units ? __ldg(source + i) : 0;
    if constexpr (Line::kScaled) scale_ = line.scale_bits(k);
  }

  JAXGEMM_DEVICE void decode(const Line& line, int, float (&values)[kLength]) const {
    if constexpr (Line::kScaled) {
      const float scale = line.scale(scale_);
#pragma unroll
      for (int i = 0; i < kLength; i += 2) {
        const float2 two = pair(line, i / 2);
        values[i] = two.x * scale;
        values[i + 1] = two.y * scale;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        values[i] = is_half(kType) ? unpack_pair<kType>(units_[i]).x : __uint_as_float(units_[i]);
      }
    }
  }

 private:
  using Unit = std::conditional_t<Line::kScaled, uint8_t,
                                  std::conditional_t<is_half(kType), uint16_t, uint32_t>>;
  static constexpr int kUnits = kType == DType::kE2M1 ? kLength / 2 + 1 : kLength;
  static_assert(!Line::kScaled || kLength == 8);

  JAXGEMM_DEVICE uint32_t two_bytes(int first) const {
    return __byte_perm(units_[first], units_[first + 1], 0x40);
  }

  JAXGEMM_DEVICE float2 pair(const Line& line, int index) const {
    if constexpr (kType == DType::kE2M1) {
      const uint32_t four = __byte_perm(two_bytes(0), two_bytes(2), 0x5410);
      const uint32_t word =
          __funnelshift_r(four, units_[4], 4 * line.starts_in_byte()) & ~0u >> (32 - 4 * left_);
      return decode_pair<kType>(&word, index);
    } else {
      const uint32_t word = two_bytes(2 * index);
      return decode_pair<kType>(&word, 0);
    }
  }

  uint32_t units_[kUnits], scale_;
  int left_;
};

}  // namespace jaxgemm::gemv
