// The configuration behind each family of the kernel table.
#pragma once

#include "sm80/gemm_kernel.cuh"

namespace jaxgemm::sm80 {

template <DType kType, class TileShape, class WarpShape, class InstructionShape, int kStageCount,
          class MathOperator = cutlass::arch::OpMultiplyAdd, bool kIsAligned = true>
struct Config {
  using Instruction = InstructionShape;
  using Operator = MathOperator;
  using Accum = std::conditional_t<kType == DType::kF64, double, float>;
  static constexpr int kRows = TileShape::kM, kCols = TileShape::kN, kTileK = TileShape::kK;
  static constexpr int kWarpsDown = kRows / WarpShape::kM, kWarpCols = WarpShape::kN;
  static constexpr int kFragments = WarpShape::kM / kFragmentRows;
  using Accumulators = Accum[kFragments][kWarpCols / 2];
  static constexpr bool kIsHalf = is_half(kType);  // bf16 and f16 share their kernels.
  static constexpr bool kHasShortTiles = kIsHalf && kWarpsDown > 1;
  static constexpr int kStages = kStageCount;
  // Whether the operands' contiguous rows are padded to 16 bytes.
  static constexpr bool kAligned = kIsAligned;
  static constexpr bool kMirrors = true;
  static constexpr Gpu kGpu = Gpu::kAmpereToHopper;
  static constexpr int kThreads = TileShape::kMN / WarpShape::kMN * kWarpSize;
  static constexpr int kSharedBytes = kStages * (kRows + kCols) * kTileK * bit_width(kType) / 8;
  static constexpr void (*kKernel)(Params) = gemm_kernel<Config>;

  static Params params(const GemmProblem& p, const Schedule& schedule) {
    return Params::of<Config>(p, schedule);
  }

  static void check(const GemmProblem& p) {
    check_dense(p, kIsHalf ? is_half(p.a.dtype) : p.a.dtype == kType);
  }
};

namespace family {

template <int kRows, int kCols>
using half = Config<DType::kBF16, GemmShape<kRows, kCols, 32>, GemmShape<64, kCols / 2, 32>,
                    GemmShape<16, 8, 16>, 4>;

template <int kRows, int kCols>
using tf32 = Config<DType::kF32, GemmShape<kRows, kCols, 16>, GemmShape<64, kCols / 2, 16>,
                    GemmShape<16, 8, 8>, 4>;

// This is for products that take less time than padding their operands would.
template <int kRows, int kCols>
using tf32_unaligned =
    Config<DType::kF32, GemmShape<kRows, kCols, 16>, GemmShape<kRows / 2, kCols / 2, 16>,
           GemmShape<16, 8, 8>, 5, cutlass::arch::OpMultiplyAdd, /*kIsAligned=*/false>;

// Full float32. Each number is split into two TF32 parts, and three of the four products of parts
// are summed.
template <int kRows, int kCols>
using f32 = Config<DType::kF32, GemmShape<kRows, kCols, 16>, GemmShape<32, kCols / 2, 16>,
                   GemmShape<16, 8, 8>, 4, cutlass::arch::OpMultiplyAddFastF32>;

template <int kRows, int kCols>
using f64 = Config<DType::kF64, GemmShape<kRows, kCols, 16>, GemmShape<32, kCols / 2, 16>,
                   GemmShape<8, 8, 4>, 3>;

}  // namespace family
}  // namespace jaxgemm::sm80
