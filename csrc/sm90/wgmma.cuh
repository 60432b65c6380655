// Warpgroup matrix instructions on operands in swizzled shared memory.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "sm90/tile_shape.h"

namespace jaxgemm::sm90 {

namespace gmma = cute::SM90::GMMA;

// Where wgmma finds one step of an operand.
template <class Element, bool kMnMajor = false>
class OperandTile {
 public:
  using Type = Element;
  static constexpr auto kMajor = kMnMajor ? gmma::Major::MN : gmma::Major::K;

  // `address` is a stage's, in descriptor units; `row` is a multiple of 64 (of 8, if K-major).
  JAXGEMM_DEVICE OperandTile(uint32_t address, int row)
      : low_(address + row * kLineUnits + (kSlabStride << 16)) {}

  JAXGEMM_DEVICE uint64_t descriptor(int mma) const {
    return uint64_t{kHigh} << 32 | (low_ + mma * kMmaStride);
  }

 private:
  static constexpr uint32_t kLineUnits = kLineBytes / kDescriptorUnit;
  static constexpr uint32_t kSlabUnits = kSlabBytes / kDescriptorUnit;
  static constexpr uint32_t kSlabStride = kMnMajor ? kSlabUnits : 0;
  static constexpr uint32_t kMmaStride = (kMnMajor ? kSlabUnits : kLineUnits) / kMmasPerLine;
  static constexpr uint32_t kSwizzle128 = 1u << 30;
  static constexpr uint32_t kHigh = kSwizzle128 | 8 * kLineUnits;

  uint32_t low_;
};

// Keeps the compiler from moving uses of `sums` across the start or the end of a wgmma.
template <int kCount>
JAXGEMM_DEVICE void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

JAXGEMM_DEVICE void pin(uint32_t (&operand)[4]) {
#pragma unroll
  for (uint32_t& word : operand) cute::warpgroup_fence_operand(word);
}

template <class Element, int kCount>
using MmaShape = cute::Shape<cute::Int<kMmaRows>, cute::Int<2 * kCount>,
                             cute::Int<kLineBytes / kMmasPerLine / sizeof(Element)>>;

template <class Instruction, size_t... kIndex, class... Operands>
JAXGEMM_DEVICE void issue_mma(std::index_sequence<kIndex...>, float* sums, bool accumulate,
                              Operands... operands) {
  Instruction::fma(operands..., sums[kIndex]..., gmma::ScaleOut(accumulate));
}

// Starts sums (+)= a * b for one step of K. The width of the product follows from `sums`.
template <class A, class B, int kCount>
JAXGEMM_DEVICE void issue_step(const A& a, const B& b, float (&sums)[kCount], bool accumulate) {
  using Shape = MmaShape<typename A::Type, kCount>;
  using Instruction = decltype(gmma::ss_op_selector<typename A::Type, typename B::Type, float,
                                                    Shape, A::kMajor, B::kMajor>());
#pragma unroll
  for (int mma = 0; mma < kMmasPerLine; ++mma) {
    issue_mma<Instruction>(std::make_index_sequence<kCount>{}, sums, accumulate || mma > 0,
                           a.descriptor(mma), b.descriptor(mma));
  }
}

// Starts one wgmma, whose first operand is in registers.
template <class Element, class B, int kCount>
JAXGEMM_DEVICE void issue_from_registers(const uint32_t (&a)[4], const B& b, int mma,
                                         float (&sums)[kCount], bool accumulate = true) {
  using Instruction =
      decltype(gmma::rs_op_selector<Element, typename B::Type, float, MmaShape<Element, kCount>>());
  issue_mma<Instruction>(std::make_index_sequence<kCount>{}, sums, accumulate, a[0], a[1], a[2],
                         a[3], b.descriptor(mma));
}

}  // namespace jaxgemm::sm90
