// Takes one operand's part of a step through a warp's own shared memory, to the registers of mma.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "direct/warp/params.h"
#include "epilogue/fragment.cuh"

namespace jaxgemm::warp {

// Of K, in bytes.
constexpr int kMmaBytes = 32, kStepBytes = 64;

// Does not read `source` unless it is inside, and writes zeros instead.
template <int kBytes>
JAXGEMM_DEVICE void start_copy(uint8_t* target, const uint8_t* source, bool inside) {
  const uint32_t address = cute::cast_smem_ptr_to_uint(target), size = inside ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address),
                 "l"(source), "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(address),
                 "l"(source), "r"(size)
                 : "memory");
  }
}

// Lines lie as they do in memory. What is past K is zero. Rows past the operand's last may hold
// anything, since they reach only sums that are not stored.
template <int kElementBytes, int kRows, bool kMnMajor>
class Feed {
  static constexpr int kStep = kStepBytes / kElementBytes, kMmaDepth = kMmaBytes / kElementBytes;
  static constexpr int kLines = kMnMajor ? kStep : kRows;
  static constexpr int kLineBytes = kMnMajor ? kRows * kElementBytes : kStepBytes;
  // Spreads the lines over the banks.
  static constexpr int kPitch = kLineBytes + (kMnMajor ? 8 * kElementBytes : 16);

 public:
  struct alignas(16) Stage {
    uint8_t lines[kLines][kPitch];
  };

  JAXGEMM_DEVICE Feed(const Operand& operand, BatchIndex batch, int row, int row_end)
      : operand_(operand),
        next_(static_cast<const uint8_t*>(operand.values.data) +
              operand.values.offset(batch, row) * kElementBytes),
        rows_(min(row_end - row, kRows)) {}

  // The step is there after `cp.async.wait_all`.
  JAXGEMM_DEVICE void request(Stage& stage, int depth_left) {
    const int depth = min(depth_left, kStep);
    if (operand_.unit == 16) {
      copy<16>(stage, depth);
    } else if (kElementBytes == 4 || operand_.unit == 4) {
      copy<4>(stage, depth);
    } else {
      copy<kElementBytes>(stage, depth);
    }
    next_ += kMnMajor ? kStep * operand_.line_stride : kStepBytes;
  }

  // Sixteen rows by one mma's K. Bit 0 of a word's index picks the rows' half, and bit 1 that of K.
  static JAXGEMM_DEVICE void read(uint32_t (&words)[4], const Stage& stage, int row, int part) {
    const int lane = lane_index(), k = part * kMmaDepth;
    const auto at = [&](int line, int byte) -> auto& {
      return reinterpret_cast<const cute::uint128_t&>(stage.lines[line][byte]);
    };
    auto& [w0, w1, w2, w3] = words;
    if constexpr (!kMnMajor) {
      cute::SM75_U32x4_LDSM_N::copy(at(row + lane % 16, part * kMmaBytes + lane / 16 * 16), w0, w1,
                                    w2, w3);
    } else if constexpr (kElementBytes == 2) {
      cute::SM75_U16x8_LDSM_T::copy(at(k + lane / 16 * 8 + lane % 8, 2 * (row + (lane & 8))), w0,
                                    w1, w2, w3);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto* line = reinterpret_cast<const uint32_t*>(stage.lines[k + i / 2 * 4 + lane % 4]);
        words[i] = line[row + i % 2 * 8 + lane / 4];
      }
    }
    if constexpr (kElementBytes == 4) {
#pragma unroll
      for (uint32_t& word : words) word = rounded_to_tf32(word);
    }
  }

 private:
  // A team of lanes shares a line. Two bytes are too few for cp.async, and wait in registers.
  template <int kUnit>
  JAXGEMM_DEVICE void copy(Stage& stage, int depth) const {
    constexpr int kTeam = std::min(kLineBytes / kUnit, kWarpSize), kTeams = kWarpSize / kTeam;
    constexpr int kAlong = kLineBytes / kUnit / kTeam;
    constexpr int kTurns = std::min(kLines / kTeams, (kUnit == 2 ? 16 : 8) / kAlong);
    const int line = lane_index() / kTeam, byte = lane_index() % kTeam * kUnit;
    const int lines_left = (kMnMajor ? depth : rows_) - line;
    const int bytes_left = (kMnMajor ? rows_ : depth) * kElementBytes - byte;
    const int needed = kTurns * kTeams == kLines ? kLines
                       : kMnMajor                ? round_up(uint32_t(depth), kMmaDepth)
                                                 : rows_;
    const uint8_t* source = opaque(next_) + uint32_t(line) * operand_.line_stride + byte;
    int first = 0;
#pragma unroll 1
    do {
      const auto target = [&](int i) {
        return &stage.lines[first + i / kAlong * kTeams + line][byte + i % kAlong * kTeam * kUnit];
      };
      [[maybe_unused]] uint16_t held[kTurns * kAlong];
#pragma unroll
      for (int i = 0; i < kTurns * kAlong; ++i) {
        const int along = i % kAlong * kTeam * kUnit;
        const bool inside = i / kAlong * kTeams < lines_left - first && along < bytes_left;
        if constexpr (kUnit == 2) {
          held[i] = inside ? __ldg(reinterpret_cast<const uint16_t*>(source + along)) : 0;
        } else {
          start_copy<kUnit>(target(i), source + along, inside);
        }
        if (i % kAlong == kAlong - 1) source += kTeams * operand_.line_stride;
      }
      if constexpr (kUnit == 2) {
#pragma unroll
        for (int i = 0; i < kTurns * kAlong; ++i) *reinterpret_cast<uint16_t*>(target(i)) = held[i];
      }
    } while ((first += kTurns * kTeams) < needed);
  }

  const Operand& operand_;
  const uint8_t* next_;
  const int rows_;
};

}  // namespace jaxgemm::warp
