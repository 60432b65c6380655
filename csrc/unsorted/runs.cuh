// How each format's unit of 16 bytes is decoded. Most formats use a Run of sm80/weights/runs.cuh,
// of which a unit of bytes fills only the first half. Those below have the same interface.
#pragma once

#include "sm80/weights/runs.cuh"

namespace jaxgemm::unsorted {

using weights::RunScales;
using weights::Scales;

// Converts two E4M3 codes to bf16 or f16, which is exact.
template <DType kWide>
JAXGEMM_DEVICE uint32_t widened_pair(uint16_t codes) {
  const __half2 pair = Element<DType::kE4M3>::decode_pair(codes);
  if constexpr (kWide == DType::kF16) return bit_cast<uint32_t>(pair);
  const float2 two = __half22float2(pair);
  return pack_pair<kWide>(two.x, two.y);
}

struct DenseRun {
  static constexpr float kUnit = 1;
  static constexpr bool kHasTwoWays = false;

  JAXGEMM_DEVICE bool start(RunScales, DType) { return false; }
  JAXGEMM_DEVICE void see(const uint32_t (&)[16]) {}

  template <bool>
  JAXGEMM_DEVICE void decode(const uint32_t (&codes)[16], int, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = codes[i];
  }
};

// Block FP8's scale would round its numbers, so it multiplies their sum instead. They reach f16 in
// one instruction, and that type serves if the other operand is FP8 too.
template <DType kWide>
struct BlockFp8Run {
  static constexpr float kUnit = 1;
  static constexpr bool kHasTwoWays = false;

  JAXGEMM_DEVICE bool start(RunScales, DType) { return false; }
  JAXGEMM_DEVICE void see(const uint32_t (&)[8]) {}

  template <bool>
  JAXGEMM_DEVICE void decode(const uint32_t (&codes)[8], int piece, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      uint16_t low, high;  // Unlike a shift, this costs no instruction.
      asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(codes[2 * piece + i / 2]));
      pairs[i] = widened_pair<kWide>(low);
      pairs[i + 1] = widened_pair<kWide>(high);
    }
  }
};

}  // namespace jaxgemm::unsorted
