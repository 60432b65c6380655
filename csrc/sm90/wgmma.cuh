// Warpgroup matrix instructions on operands in swizzled shared memory.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "sm90/tile_shape.h"

namespace jaxgemm::sm90 {

namespace gmma = cute::SM90::GMMA;

// Where wgmma finds one k-tile of an operand.
template <class Element, bool kMnMajor = false>
class OperandTile {
 public:
  using Type = Element;
  static constexpr auto kMajor = kMnMajor ? gmma::Major::MN : gmma::Major::K;

  // `address` is a stage's address, in descriptor units. `row` is a multiple of 64, or of 8 if the
  // operand is K-major.
  JAXGEMM_DEVICE OperandTile(uint32_t address, int row)
      : low_(address + row * kSmemRowUnits + (kSlabStride << 16)) {}

  JAXGEMM_DEVICE uint64_t descriptor(int mma) const {
    return uint64_t{kHigh} << 32 | (low_ + mma * kMmaStride);
  }

 private:
  static constexpr uint32_t kSmemRowUnits = kSmemRowBytes / kDescriptorUnit;
  static constexpr uint32_t kSlabUnits = kSlabBytes / kDescriptorUnit;
  static constexpr uint32_t kSlabStride = kMnMajor ? kSlabUnits : 0;
  static constexpr uint32_t kMmaStride = (kMnMajor ? kSlabUnits : kSmemRowUnits) / kMmasPerSmemRow;
  static constexpr uint32_t kSwizzle128 = 1u << 30;
  static constexpr uint32_t kHigh = kSwizzle128 | 8 * kSmemRowUnits;

  uint32_t low_;
};

// Keeps the compiler from moving uses of `accum` across the start or the end of a wgmma.
template <int kCount>
JAXGEMM_DEVICE void pin(float (&accum)[kCount]) {
#pragma unroll
  for (float& sum : accum) cute::warpgroup_fence_operand(sum);
}

JAXGEMM_DEVICE void pin(uint32_t (&operand)[4]) {
#pragma unroll
  for (uint32_t& word : operand) cute::warpgroup_fence_operand(word);
}

template <class Element, int kCount>
using MmaShape = cute::Shape<cute::Int<kMmaRows>, cute::Int<2 * kCount>,
                             cute::Int<kSmemRowBytes / kMmasPerSmemRow / sizeof(Element)>>;

template <class Instruction, size_t... kIndex, class... Operands>
JAXGEMM_DEVICE void issue_mma(std::index_sequence<kIndex...>, float* accum, bool accumulate,
                              Operands... operands) {
  Instruction::fma(operands..., accum[kIndex]..., gmma::ScaleOut(accumulate));
}

// Starts accum = a * b, or accum += a * b, for one wgmma's run of K in each operand's k-tile. The
// width of the product follows from `accum`.
template <class A, class B, int kCount>
JAXGEMM_DEVICE void issue_runs(const A& a, int a_run, const B& b, int b_run, float (&accum)[kCount],
                               bool accumulate) {
  using Shape = MmaShape<typename A::Type, kCount>;
  using Instruction = decltype(gmma::ss_op_selector<typename A::Type, typename B::Type, float,
                                                    Shape, A::kMajor, B::kMajor>());
  issue_mma<Instruction>(std::make_index_sequence<kCount>{}, accum, accumulate, a.descriptor(a_run),
                         b.descriptor(b_run));
}

// Does the same for a whole k-tile.
template <class A, class B, int kCount>
JAXGEMM_DEVICE void issue_k_tile(const A& a, const B& b, float (&accum)[kCount], bool accumulate) {
#pragma unroll
  for (int mma = 0; mma < kMmasPerSmemRow; ++mma)
    issue_runs(a, mma, b, mma, accum, accumulate || mma > 0);
}

// Starts one wgmma, whose first operand is in registers.
template <class Element, class B, int kCount>
JAXGEMM_DEVICE void issue_from_registers(const uint32_t (&a)[4], const B& b, int mma,
                                         float (&accum)[kCount], bool accumulate = true) {
  using Instruction =
      decltype(gmma::rs_op_selector<Element, typename B::Type, float, MmaShape<Element, kCount>>());
  issue_mma<Instruction>(std::make_index_sequence<kCount>{}, accum, accumulate, a[0], a[1], a[2],
                         a[3], b.descriptor(mma));
}

}  // namespace jaxgemm::sm90
