// A feed takes one operand's part of a step through registers into shared memory, laid out as wgmma
// reads it. `request` starts the loads, and `deposit` waits for them. What lies past K is zero.
#pragma once

#include "direct/light/params.h"
#include "direct/line.cuh"
#include "formats/decoders.cuh"
#include "sm90/tile_shape.h"

namespace jaxgemm::light {

using sm90::kLineBytes;
using sm90::swizzled_offset;

// An operand's rows in one tile.
struct Source {
  const direct::Operand& operand;
  const direct::Scales& scales;
  BatchIndex batch;
  int row, rows_left;

  template <class T>
  JAXGEMM_DEVICE const T* first() const {
    return static_cast<const T*>(operand.values.data) + operand.values.offset(batch, row);
  }
};

// Copies lines as they lie. A team of threads shares a line: 16 bytes each if aligned, or else 4.
template <DType kType, int kRows, bool kMnMajor, bool kAligned>
class LineFeed {
  using Element = std::conditional_t<is_half(kType), uint16_t, uint32_t>;
  using Unit = std::conditional_t<kAligned, uint4, Element>;
  static constexpr int kBytes = kAligned ? 16 : 4, kUnits = kBytes / sizeof(Unit);
  static constexpr int kLength = kBytes / sizeof(Element),
                       kLineLength = kLineBytes / sizeof(Element);
  static constexpr int kTeam = kLineBytes / kBytes, kTeams = kThreads / kTeam;
  static constexpr int kSlabs = kMnMajor ? kRows / sm90::kSlabRows : 1;
  static constexpr int kTurns = kRows / kSlabs / kTeams;

 public:
  static constexpr bool kIsMnMajor = kMnMajor;
  using Held = std::conditional_t<kAligned, uint4, uint32_t>[kSlabs][kTurns][kUnits];

  JAXGEMM_DEVICE explicit LineFeed(const Source& source)
      : stride_(kMnMajor ? source.operand.col_stride : source.operand.values.row_stride),
        first_(opaque(source.first<Element>() + uint32_t(line()) * stride_ + place())),
        rows_left_(source.rows_left - (kMnMajor ? place() : line())) {}

  JAXGEMM_DEVICE void request(Held& held, int k, int depth) const {
    const int lines_left = kMnMajor ? depth - k - line() : rows_left_;
    const int length_left = kMnMajor ? rows_left_ : depth - k - place();
    const Element* source = first_ + (kMnMajor ? uint32_t(k) * stride_ : k);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn, source += kTeams * stride_) {
#pragma unroll
      for (int i = 0; i < kSlabs * kUnits; ++i) {
        const int along = i / kUnits * kLineLength + i % kUnits;
        auto& unit = held[i / kUnits][turn][i % kUnits] = {};
        if (turn * kTeams < lines_left && along < length_left) {
          unit = __ldg(reinterpret_cast<const Unit*>(source + along));
        }
      }
    }
  }

  JAXGEMM_DEVICE void deposit(const Held& held, uint8_t* tile) const {
    tile += swizzled_offset(line(), place() * sizeof(Element));
#pragma unroll
    for (int i = 0; i < kSlabs * kTurns; ++i) {
      auto value = held[i / kTurns][i % kTurns][0];
      if constexpr (kUnits > 1) value = __byte_perm(value, held[i / kTurns][i % kTurns][1], 0x5410);
      if constexpr (kType == DType::kF32) {
#pragma unroll
        for (int w = 0; w < kBytes / 4; ++w) {
          uint32_t& word = reinterpret_cast<uint32_t*>(&value)[w];
          word = rounded_to_tf32(word);
        }
      }
      *reinterpret_cast<decltype(value)*>(tile + i * kTeams * kLineBytes) = value;
    }
  }

 private:
  static JAXGEMM_DEVICE int line() { return threadIdx.x / kTeam; }
  static JAXGEMM_DEVICE int place() { return threadIdx.x % kTeam * kLength; }

  const uint64_t stride_;
  const Element* const first_;
  const int rows_left_;
};

// For an MN-major float32 operand, which wgmma cannot read. A lane has a row, and a warp four
// places of K.
template <int kRows>
class TransposingFeed {
  static constexpr int kTurns = kRows / kWarpSize;

 public:
  static constexpr bool kIsMnMajor = false;
  using Held = uint32_t[kTurns][4];

  JAXGEMM_DEVICE explicit TransposingFeed(const Source& source)
      : stride_(source.operand.col_stride),
        first_(opaque(source.first<uint32_t>() + uint32_t(place()) * stride_ + lane_index())),
        rows_left_(source.rows_left - lane_index()) {}

  JAXGEMM_DEVICE void request(Held& held, int k, int depth) const {
    const uint32_t* source = first_ + uint32_t(k) * stride_;
#pragma unroll
    for (int i = 0; i < 4; ++i, source += stride_) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const bool inside = i < depth - k - place() && turn * kWarpSize < rows_left_;
        held[turn][i] = inside ? __ldg(source + turn * kWarpSize) : 0;
      }
    }
  }

  JAXGEMM_DEVICE void deposit(const Held& held, uint8_t* tile) const {
    tile += swizzled_offset(lane_index(), place() * 4);
#pragma unroll
    for (const auto& four : held) {
      *reinterpret_cast<uint4*>(tile) = {rounded_to_tf32(four[0]), rounded_to_tf32(four[1]),
                                         rounded_to_tf32(four[2]), rounded_to_tf32(four[3])};
      tile += kWarpSize * kLineBytes;
    }
  }

 private:
  static JAXGEMM_DEVICE int place() { return threadIdx.x / kWarpSize * 4; }

  const uint64_t stride_;
  const uint32_t* const first_;
  const int rows_left_;
};

// Decodes a scaled operand to bf16. A thread has a few neighbouring pieces of one row.
template <DType kType, int kRows, bool kAligned, bool kInterleaved>
class DecodingFeed {
  using Line = direct::Line<kType, false>;
  using Converter = std::conditional_t<kInterleaved, InterleavedDecoder, Decoder<kType>>;
  static constexpr int kPiece = 8, kPieceBytes = kPiece * Line::kBits / 8;
  static constexpr int kTeam = kThreads / kRows, kPieces = kLineBytes / 16 / kTeam;
  static constexpr int kPiecesPerScale = 2;  // In every format.
  // A row of FP4 may start in the middle of a byte.
  static constexpr int kLooseBytes = kPieces * kPieceBytes + (kType == DType::kE2M1);

 public:
  static constexpr bool kIsMnMajor = false;

  struct Held {
    alignas(16) uint32_t units[kInterleaved ? 4
                               : kAligned   ? kPieces * Converter::kWords
                                            : kLooseBytes];
    uint32_t scales[kPieces / kPiecesPerScale];
    int left;
  };

  JAXGEMM_DEVICE explicit DecodingFeed(const Source& source)
      : line_(source.operand, source.scales, source.batch, source.row + row()),
        inside_(row() < source.rows_left) {}

  JAXGEMM_DEVICE void request(Held& held, int k, int depth) const {
    k += place();
    held = {{}, {}, inside_ ? depth - k : 0};
    if constexpr (kAligned) {
      using Unit = std::conditional_t<kInterleaved, uint4,
                                      std::conditional_t<kPieceBytes == 4, uint32_t, uint2>>;
      const Unit* source = line_.template address<Unit>(k & -Converter::kRun);
#pragma unroll
      for (int i = 0; i < sizeof(held.units) / sizeof(Unit); ++i) {
        if (i * kPiece < held.left) reinterpret_cast<Unit*>(held.units)[i] = __ldg(source + i);
      }
    } else {
      const int bytes = kType == DType::kE4M3 || kType == DType::kE5M2 || held.left <= 0
                            ? held.left
                            : (held.left + line_.starts_in_byte() + 1) / 2;
#pragma unroll
      for (int i = 0; i < kLooseBytes; ++i) {
        if (i < bytes) held.units[i] = __ldg(line_.template address<uint8_t>(k) + i);
      }
    }
#pragma unroll
    for (int i = 0; i < kPieces; i += kPiecesPerScale) {
      held.scales[i / kPiecesPerScale] = line_.scale_bits(k + i * kPiece, i * kPiece < held.left);
    }
  }

  JAXGEMM_DEVICE void deposit(const Held& held, uint8_t* tile) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      uint32_t words[4];
#pragma unroll
      for (int w = 0; w < Converter::kWords; ++w) {
        words[w] = word(held, kInterleaved ? w : i * Converter::kWords + w);
      }
      const int col = place() + i * kPiece;
      Converter::convert(words, col, line_.scale(held.scales[i / kPiecesPerScale]), 0);
      *reinterpret_cast<uint4*>(tile + swizzled_offset(row(), 2 * col)) = {words[0], words[1],
                                                                           words[2], words[3]};
    }
  }

 private:
  static JAXGEMM_DEVICE int row() { return threadIdx.x / kTeam; }
  static JAXGEMM_DEVICE int place() { return threadIdx.x % kTeam * kPieces * kPiece; }

  JAXGEMM_DEVICE uint32_t word(const Held& held, int index) const {
    if constexpr (kAligned) {
      return held.units[index];
    } else {
      const uint32_t* bytes = held.units + 4 * index;
      const uint32_t four = __byte_perm(__byte_perm(bytes[0], bytes[1], 0x40),
                                        __byte_perm(bytes[2], bytes[3], 0x40), 0x5410);
      if constexpr (kType != DType::kE2M1) return four;
      const int bits = 4 * __vimin_s32_relu(held.left - index * kPiece, kPiece);
      return __funnelshift_r(four, bytes[kType == DType::kE2M1 ? 4 : 0],
                             4 * line_.starts_in_byte()) &
             __funnelshift_lc(~0u, 0, bits);
    }
  }

  const Line line_;
  const bool inside_;
};

template <DType kType, int kRows, bool kMnMajor, bool kAligned, bool kInterleaved = false>
using Feed =
    std::conditional_t<!is_wide(kType), DecodingFeed<kType, kRows, kAligned, kInterleaved>,
                       std::conditional_t<kType == DType::kF32 && kMnMajor, TransposingFeed<kRows>,
                                          LineFeed<kType, kRows, kMnMajor, kAligned>>>;

// Sends for the operand's first few steps at once, so that only the first waits for memory.
template <DType kType, int kRows, bool kMnMajor>
JAXGEMM_DEVICE void prefetch_steps(const Source& source, int depth) {
  constexpr int kBits = bit_width(kType), kMostBytes = 1024;
  constexpr int kLines = kMnMajor ? kThreads : kRows, kTeam = kThreads / kLines;
  const direct::Rows& rows = source.operand.values;
  const int line = threadIdx.x / kTeam;
  const int length = kMnMajor ? min(source.rows_left, kRows) : min(depth, 8 * kMostBytes / kBits);
  const int bytes = line < (kMnMajor ? depth : source.rows_left) ? length * kBits / 8 : 0;
  const uint64_t first = rows.offset(source.batch, source.row) +
                         line * (kMnMajor ? source.operand.col_stride : rows.row_stride);
  const auto* start =
      static_cast<const char*>(rows.data) + (kBits == 4 ? first / 2 : first * (kBits / 8));
#pragma unroll
  for (int i = 0; i < (kMnMajor ? kRows * kBits / 8 : kMostBytes); i += kTeam * kLineBytes) {
    const int byte = i + threadIdx.x % kTeam * kLineBytes;
    if (byte < bytes) asm volatile("prefetch.global.L2 [%0];" ::"l"(start + byte));
  }
}

}  // namespace jaxgemm::light
