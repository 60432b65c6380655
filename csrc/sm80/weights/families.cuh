// The configuration behind each family of the kernel table.
#pragma once

#include "sm80/weights/gemm_kernel.cuh"

namespace jaxgemm::weights {

// A stage holds up to 16 KB of A. So the fewer rows A has, the longer a k-tile is, and the more
// partitions of warps divide it. With many rows, a warp takes two fragments of weights, so that it
// uses each read of A twice.
template <int kCodeBits, int kTileRows, int kTileCols>
struct Config {
  static constexpr int kBits = kCodeBits, kRows = kTileRows, kCols = kTileCols;
  static constexpr int kPartitionsK = std::min(64 / kRows, 4), kTileK = kPartitionsK * 4 * kRun,
                       kStages = 3;
  static constexpr int kFragments = kRows > 16 ? 2 : 1;
  static constexpr int kThreads = kPartitionsK * kCols / (kFragments * kFragmentRows) * kWarpSize;
  using A = StagedRows<kRows, kTileK / kRun, 16, kThreads>;
  using B = StagedRows<kCols, kTileK / kRun, kBits, kThreads>;
  static constexpr int kSharedBytes = kStages * (A::kUnits + B::kUnits) * sizeof(uint4);
  static constexpr bool kAligned = true, kMirrors = false;
  static constexpr Gpu kGpu = Gpu::kAmpereOn;
  static constexpr void (*kKernel)(Params) = gemm_kernel<Config>;

  static void check(const GemmProblem& p) {
    check_weights(p, DType::kBF16, bit_width(p.b.dtype) == kBits, kBits == 4 ? "4-bit" : "8-bit");
  }

  static Params params(const GemmProblem& p, const Schedule& schedule) {
    Params params{sm80::Params::of<Config>(p, schedule),
                  p.b_scales,
                  static_cast<const uint8_t*>(p.b_zero_points.data),
                  bit_width(p.b_scales.dtype) / 8,
                  __builtin_ctz(p.b_scale_rows),
                  __builtin_ctz(p.b_scale_cols),
                  p.b_interleaved};
    params.output = params.output.transposed();
    return params;
  }
};

using sm80::describe_kernel;

namespace family {

template <int kRows, int kCols>
using weights4 = Config<4, kRows, kCols>;

template <int kRows, int kCols>
using weights8 = Config<8, kRows, kCols>;

}  // namespace family
}  // namespace jaxgemm::weights
