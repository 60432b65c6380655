// The vector family. Its variants serve every width of tile.
#pragma once

#include "direct/variants.h"
#include "direct/vector/gemm_kernel.cuh"

namespace jaxgemm::vector {

struct Kernels {
  using Params = vector::Params;

  template <DType kA, DType kB, bool kMnMajor, bool kAligned, bool kInterleaved>
  static auto load() {
    constexpr int kLength = kAligned ? 128 / bit_width(kB) : is_wide(kB) ? 1 : 8;
    constexpr bool kWholeRuns = kAligned && !kMnMajor;
    using A = std::conditional_t<kWholeRuns, AlignedRun<kA, kLength>,
                                 LooseRun<kA, kMnMajor ? 1 : kLength, /*kStrided=*/is_wide(kB)>>;
    using B = std::conditional_t<kAligned, AlignedRun<kB, kLength, kMnMajor, kInterleaved>,
                                 LooseRun<kB, kLength, kMnMajor>>;
    using Mainloop = std::conditional_t<kMnMajor, AcrossRows<A, B>, AlongRows<A, B>>;
    return load_kernel<gemm_kernel<Mainloop>, Gpu::kHopper>();
  }
};

inline void launch(const GemmProblem& p, const Schedule& s, cudaStream_t stream, int tile_cols) {
  const Params params(p, s, tile_cols);
  const int64_t tiles = p.out.total_rows() * params.tiles_across.value();
  launch_kernel(
      direct::Variants<Kernels>::load(p, has_aligned_runs(p, tile_cols)),
      {dim3(tiles * s.splits), kThreads, stream, 0, Start::kInOrder, s.splits > 1 ? s.splits : 0},
      params);
}

namespace family {

template <int kRows, int kCols>
struct vector {
  static_assert(kRows == 1 && kCols >= 2 && kCols <= kMaxTileCols && (kCols & (kCols - 1)) == 0);
  static constexpr int kTileCols = kCols;
};

}  // namespace family

template <class Family>
GemmKernel describe_kernel(std::string_view name) {
  return {name, [](const GemmProblem& p, const Schedule& s) { check(p, s, Family::kTileCols); },
          direct::Variants<Kernels>::load_all,
          [](const GemmProblem& p, const Schedule& s, cudaStream_t stream) {
            launch(p, s, stream, Family::kTileCols);
          }};
}

}  // namespace jaxgemm::vector
