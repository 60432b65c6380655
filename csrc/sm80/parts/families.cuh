// The portable kernels for float32 operands in f16 parts: see passes/split/route.h.
#pragma once

#include "epilogue/guard.cuh"
#include "sm80/families.cuh"
#include "sm80/parts/two_parts.cuh"

namespace jaxgemm::parts {

using sm80::GemmShape;

struct Params : sm80::Params {
  Guard guard;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    gemm_kernel(const __grid_constant__ Params params) {
  Tile tile;
  if (!sm80::place(params, tile)) return;
  const int warp = warp_index();
  typename Config::Accumulators accum = {};
  if (tile.k_range.size() > 0) {
    if constexpr (Config::kParts == 1) {
      sm80::multiply<Config, cutlass::half_t>(params, tile, warp, accum);
    } else {
      with_constant(params.a.col_stride != 1, [&](auto a_is_mn_major) {
        with_constant(params.b.col_stride != 1, [&](auto b_is_mn_major) {
          multiply_two_parts<Config, decltype(a_is_mn_major)::value, b_is_mn_major>(params, tile,
                                                                                    warp, accum);
        });
      });
    }
  }
  const FragmentPlace first = sm80::first_place<Config>(params, tile, warp);
  sm80::for_each_fragment(accum, Config::kFragments, first, [&](auto& fragment, const auto& at) {
    if (!tile.blank) {
      FragmentGuard<Config::kWarpCols / 2>(params.guard, at).apply(fragment, params.guard, at);
      fuse(fragment, params.output, at);
    }
    sm80::store(fragment, params, at);
  });
}

// `Dense` is the configuration of a 16-bit kernel with the same tile, warps and stages.
template <class Dense, int kPartCount>
struct Config : Dense {
  static constexpr int kParts = kPartCount;
  static constexpr bool kHasShortTiles = false;
  static constexpr void (*kKernel)(Params) = gemm_kernel<Config>;

  static Params params(const GemmProblem& p, const Schedule& schedule) {
    return {Dense::params(p, schedule), p.guard};
  }

  static void check(const GemmProblem& p) {
    require(bool(p.guard), "this kernel multiplies only float32 operands that its call splits");
    Dense::check(p);
  }
};

template <class Config>
GemmKernel describe_kernel(std::string_view name) {
  GemmKernel kernel = sm80::describe_kernel<Config>(name);
  kernel.parts = Config::kParts;
  return kernel;
}

namespace family {

template <int kRows, int kCols>
using one_part = Config<sm80::family::half<kRows, kCols>, 1>;

template <int kRows, int kCols>
using two_parts =
    Config<sm80::Config<DType::kF16, GemmShape<kRows, kCols, 2 * kTileK>,
                        GemmShape<32, kCols / 2, 2 * kTileK>, GemmShape<16, 8, 16>, 4>,
           2>;

}  // namespace family
}  // namespace jaxgemm::parts
