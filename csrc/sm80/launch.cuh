// What the portable kernels share: a block computes one tile, of a batch or of a grouped product.
#pragma once

#include "common/device.h"
#include "epilogue/fusion.cuh"
#include "product/tile.cuh"

namespace jaxgemm::sm80 {

struct Params {
  TileScheduler scheduler;
  Groups groups;
  Matrix a, b;
  Output output;
  int rows;
  bool symmetric;

  template <class Config>
  static Params of(const GemmProblem& p, const Schedule& schedule) {
    constexpr int kRows = Config::kRows, kCols = Config::kCols;
    return {p.symmetric ? TileScheduler::of_triangle(p.out, kRows, kCols, schedule.band)
                        : TileScheduler(p.out, kRows, kCols, schedule.band, p.row_groups()),
            p.groups,
            p.a,
            p.b,
            {p.out, p.fusion},
            p.m(),
            p.symmetric};
  }
};

JAXGEMM_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(128) uint8_t bytes[];
  return bytes;
}

// Finds a tile, with its range of K in elements. Returns false if that index has none.
JAXGEMM_DEVICE bool place(const Params& params, Tile& tile, int index = blockIdx.x) {
  const int depth = min(params.a.cols, params.b.cols);
  tile = {params.scheduler.origin(index), params.rows, {0, depth}, false};
  if (params.symmetric) {
    static_cast<TileOrigin&>(tile) = params.scheduler.origin_in_triangle(index);
    return max(tile.row, tile.col) < params.rows;
  }
  if (params.groups.axis == Groups::Axis::kRows) {
    if (!place_among_groups(params.scheduler, params.groups, index, tile)) return false;
    if (tile.blank) tile.k_range.end = 0;
  } else if (params.groups.axis == Groups::Axis::kDepth) {
    tile.k_range = own_group(params.groups, tile.batch);
  }
  return tile.k_range.begin >= 0;
}

// Returns the place of a warp's first fragment, where each warp has so many.
template <class Config>
JAXGEMM_DEVICE FragmentPlace first_place(const Params& params, const Tile& tile, int warp,
                                         int fragments = Config::kFragments) {
  return {tile.batch, tile.row + warp % Config::kWarpsDown * fragments * kFragmentRows,
          tile.col + warp / Config::kWarpsDown * Config::kWarpCols, tile.row_end,
          params.output.out.cols};
}

// Calls visit(fragment, its place) for a warp's first `count` fragments, which lie one above
// another. Each round takes the first and moves the others up, so that there is one copy of the
// code.
template <class Accum, int kFragments, int kCount, class F>
JAXGEMM_DEVICE void for_each_fragment(Accum (&accum)[kFragments][kCount], int count,
                                      FragmentPlace place, F&& visit) {
#pragma unroll 1
  for (; count > 0 && place.row < place.row_end; --count, place.row += kFragmentRows) {
    visit(accum[0], place);
#pragma unroll
    for (int i = kCount; i < kFragments * kCount; ++i) {
      accum[i / kCount - 1][i % kCount] = accum[i / kCount][i % kCount];
    }
  }
}

// Throws unless a kernel that finds its tiles with `place` can run the problem.
inline void check(const GemmProblem& p, const Schedule& schedule, int tile_rows, int tile_cols) {
  check_problem(p);
  require(!p.row_mask && !p.condition, "this kernel takes no row mask, and no condition");
  require(schedule.cluster_m == 1 && schedule.cluster_n == 1 && schedule.splits == 1,
          "this kernel has no clusters, and does not split K");
  check_tiles(p, schedule, tile_rows, tile_cols);
}

inline void check_dense(const GemmProblem& p, bool is_own_type) {
  require(
      is_own_type && p.a.dtype == p.b.dtype && p.a.cols == p.b.cols && !p.a_scales && !p.b_scales,
      "this kernel multiplies plain operands of its own type with the same K, not ", p.a, " and ",
      p.b);
  require(!p.row_groups() || p.a.row_major(), "with groups of rows, ", p.a, " must be K-major");
}

// `Config` gives its tile's kRows and kCols, and kThreads, kSharedBytes, kGpu, kAligned, kMirrors,
// `check`, `params` and kKernel.
template <class Config>
GemmKernel describe_kernel(std::string_view name) {
  static_assert(Config::kSharedBytes <= kPortableSharedBytes);
  static constexpr auto load = [] {
    load_kernel<Config::kKernel, Config::kGpu>(Config::kSharedBytes);
  };
  GemmKernel kernel{name,
                    [](const GemmProblem& p, const Schedule& schedule) {
                      check(p, schedule, Config::kRows, Config::kCols);
                      Config::check(p);
                      for (const Matrix* operand : {&p.a, &p.b}) {
                        require(!Config::kAligned || has_aligned_contiguous_rows(*operand),
                                "the contiguous axis of ", *operand,
                                " must be padded to a multiple of 16 bytes");
                      }
                    },
                    load,
                    [](const GemmProblem& p, const Schedule& schedule, cudaStream_t stream) {
                      load();
                      const auto params = Config::params(p, schedule);
                      const dim3 grid(params.scheduler.count());
                      launch_kernel(Config::kKernel,
                                    {grid, Config::kThreads, stream, Config::kSharedBytes}, params);
                    }};
  kernel.takes_symmetric = Config::kMirrors;
  return kernel;
}

}  // namespace jaxgemm::sm80
