// The configuration behind each family of the kernel table.
#pragma once

#include <cutlass/arch/mma_sm90.h>

#include "sm80/gemm_kernel.cuh"

namespace jaxgemm::sm80 {

using cutlass::gemm::GemmShape;

template <DType kType, class TileShape, class WarpShape, class InstructionShape, int kStageCount,
          class MathOperator = cutlass::arch::OpMultiplyAdd, Gpu kOldest = Gpu::kAmpere>
struct Config {
  using Tile = TileShape;
  using Warp = WarpShape;
  using Instruction = InstructionShape;
  using Operator = MathOperator;
  using Sum = std::conditional_t<kType == DType::kF64, double, float>;
  static constexpr int kStages = kStageCount;
  static constexpr bool kAligned = true;  // Whether its operands' lines are padded to 16 bytes.
  static constexpr Gpu kOldestGpu = kOldest;
  static constexpr int kThreads = Tile::kMN / Warp::kMN * 32;
  static constexpr int kSharedBytes = kStages * (Tile::kMK + Tile::kKN) * bit_width(kType) / 8;

  // bf16 and f16 share their kernels.
  static bool takes(DType dtype) { return is_half(kType) ? is_half(dtype) : dtype == kType; }

  template <class F>
  static JAXGEMM_DEVICE void with_element(DType dtype, F&& body) {
    if constexpr (is_half(kType)) {
      dtype == DType::kBF16 ? body(cutlass::bfloat16_t{}) : body(cutlass::half_t{});
    } else {
      body(Sum{});
    }
  }
};

namespace family {

template <int kRows, int kCols>
using half = Config<DType::kBF16, GemmShape<kRows, kCols, 32>, GemmShape<64, kCols / 2, 32>,
                    GemmShape<16, 8, 16>, 4>;

template <int kRows, int kCols>
using tf32 = Config<DType::kF32, GemmShape<kRows, kCols, 16>, GemmShape<64, kCols / 2, 16>,
                    GemmShape<16, 8, 8>, 4>;

// For products that take less time than padding their operands would.
template <int kRows, int kCols>
struct tf32_unaligned : Config<DType::kF32, GemmShape<kRows, kCols, 16>,
                               GemmShape<kRows / 2, kCols / 2, 16>, GemmShape<16, 8, 8>, 5> {
  static constexpr bool kAligned = false;
};

// Each number is the sum of two TF32 ones, and three of their four products are kept.
template <int kRows, int kCols>
using f32 = Config<DType::kF32, GemmShape<kRows, kCols, 16>, GemmShape<32, kCols / 2, 16>,
                   GemmShape<16, 8, 8>, 4, cutlass::arch::OpMultiplyAddFastF32>;

template <int kRows, int kCols>
using f64 = Config<DType::kF64, GemmShape<kRows, kCols, 16>, GemmShape<32, kCols / 2, 16>,
                   GemmShape<8, 8, 4>, 3>;

// Hopper's float64 instruction is twice as tall, and only it reaches the full rate.
template <int kRows, int kCols>
using f64_tall = Config<DType::kF64, GemmShape<kRows, kCols, 16>, GemmShape<kRows / 2, 32, 16>,
                        GemmShape<16, 8, 4>, 3, cutlass::arch::OpMultiplyAdd, Gpu::kHopper>;

}  // namespace family
}  // namespace jaxgemm::sm80
