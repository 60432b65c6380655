// The float64 family's tiles, and its launch.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>

#include "sm90/float64/gemm_kernel.cuh"

namespace jaxgemm::float64 {

namespace family {

// One warp alone cannot keep its tensor core busy. So an SM holds eight consumer warps: those of
// one large tile, or of two small ones.
template <int kTileRows, int kTileCols>
struct f64_tall {
  static constexpr int kRows = kTileRows, kCols = kTileCols;
  static constexpr int kBlocksPerSm = kRows * kCols >= 128 * 64 ? 1 : 2, kWarps = 8 / kBlocksPerSm;
  // A warp's part is whole fragments, and as near to a square as they allow.
  static constexpr int kWarpsAcross =
      kCols == 8                                                       ? 1
      : kRows == 16 || (kWarps == 8 && kCols >= 96 && kCols % 32 == 0) ? 4
                                                                       : 2;
  static constexpr int kWarpRows = kRows * kWarpsAcross / kWarps, kWarpCols = kCols / kWarpsAcross;
  static constexpr int kFragments = kWarpRows / kFragmentRows;
  static_assert(kWarpRows % kFragmentRows == 0 && kWarpCols % 8 == 0);

  static constexpr int kThreads = kProducerThreads + kWarps * kWarpSize;
  static constexpr int kProducerRegisters = 56, kConsumerRegisters = kWarps == 8 ? 224 : 200;

  // The rest of an SM's shared memory serves as L1, which unaligned copies pass through. With every
  // byte given to stages, a product of odd sizes takes up to half as long again.
  static constexpr int kStageBytesPerSm = 160 * 1024;
  static constexpr int kASquares = kRows / kSide, kBSquares = ceil_div(kCols, kSide);
  static constexpr int kStageBytes = (kASquares + kBSquares) * kSquareBytes;
  using Ring = float64::Ring<kStageBytesPerSm / kBlocksPerSm / kStageBytes, kStageBytes>;
};

}  // namespace family

// An operand that meets only a few rows of the other is read just once, unless the batch shares it.
// A product of a matrix and a vector gains 4% if L2 is told so.
inline Copying copying_of(const Matrix& m, int other_rows, const GemmProblem& p) {
  using cute::TMA::CacheHintSm90;
  const bool streams = other_rows <= kSide && m.batch_size() >= p.out.batch_size();
  return {
      has_aligned_contiguous_rows(m),
      static_cast<uint64_t>(streams ? CacheHintSm90::EVICT_FIRST : CacheHintSm90::EVICT_NORMAL)};
}

template <class Config>
GemmKernel describe_kernel(std::string_view name) {
  static constexpr auto load = [] {
    load_kernel<gemm_kernel<Config>, Gpu::kHopper>(Config::Ring::kBytes);
  };
  GemmKernel kernel{
      name,
      [](const GemmProblem& p, const Schedule& schedule) {
        sm80::check(p, schedule, Config::kRows, Config::kCols);
        sm80::check_dense(p, p.a.dtype == DType::kF64);
      },
      load,
      [](const GemmProblem& p, const Schedule& schedule, cudaStream_t stream) {
        load();
        const Params params{
            sm80::Params::of<Config>(p, schedule), copying_of(p.a, p.n(), p),
            copying_of(p.b, p.m(), p),
            !p.symmetric && p.out.row_major() && has_aligned_contiguous_rows(p.out)};
        const dim3 grid(std::min(params.scheduler.count(), sm_count() * Config::kBlocksPerSm));
        launch_kernel(gemm_kernel<Config>, {grid, Config::kThreads, stream, Config::Ring::kBytes},
                      params);
      }};
  kernel.takes_symmetric = true;
  return kernel;
}

}  // namespace jaxgemm::float64
