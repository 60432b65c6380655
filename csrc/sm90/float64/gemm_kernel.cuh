// Hopper's float64 kernel: persistent and warp-specialised, for operands of any alignment.
//
//   producer warpgroup   cp.async -> stages, running ahead into the block's next tile
//   consumer warps       stages -> registers -> mma.sync -> fusion -> stores from registers
//
// The tensor cores take so long over a k-tile that cp.async keeps up, and TMA measures no quicker.
// Consumers wait only for stages and never for each other, so one may store while another
// multiplies.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/dispatch.cuh"
#include "epilogue/mirror.cuh"
#include "sm90/float64/mainloop.cuh"
#include "sm90/float64/store.cuh"

namespace jaxgemm::float64 {

struct Params : sm80::Params {
  Copying a_copying, b_copying;
  bool stores_aligned_rows;
};

// Every warp of a block walks the same tiles in the same order, each at its own pace.
template <class F>
JAXGEMM_DEVICE void for_each_tile(const Params& params, F&& visit) {
#pragma unroll 1
  for (int index = blockIdx.x; index < params.scheduler.count(); index += gridDim.x) {
    if (Tile tile; sm80::place(params, tile, index)) visit(tile);
  }
}

template <class Config, bool kAIsAligned, bool kBIsAligned>
JAXGEMM_DEVICE void produce(const Params& params) {
  typename Config::Ring ring;
  for_each_tile(params, [&](const Tile& tile) {
    Copier<Config::kASquares, kAIsAligned ? 2 : 1> a(params.a, params.a_copying, tile, tile.row,
                                                     tile.row_end);
    Copier<Config::kBSquares, kBIsAligned ? 2 : 1> b(params.b, params.b_copying, tile, tile.col,
                                                     params.output.out.cols);
#pragma unroll 1
    for (int left = tile.k_range.size(); left > 0; left -= kSide) {
      const uint32_t stage = ring.await_empty();
      a.copy_k_tile(stage);
      b.copy_k_tile(stage + Config::kASquares * kSquareBytes);
      ring.commit();
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <class Config>
JAXGEMM_DEVICE void consume(const Params& params, int warp) {
  const int down = warp / Config::kWarpsAcross * Config::kWarpRows;
  const int across = warp % Config::kWarpsAcross * Config::kWarpCols;
  const Reader a(params.a, down), b(params.b, Config::kASquares * kSide + across);
  const Matrix& out = params.output.out;
  typename Config::Ring ring;
  for_each_tile(params, [&](const Tile& tile) {
    const FragmentPlace place{tile.batch, tile.row + down, tile.col + across, tile.row_end,
                              out.cols};
    const int k_tiles = ceil_div(tile.k_range.size(), kSide);
    const bool is_outside = place.row >= place.row_end || place.col >= place.col_end;
    const bool is_above_diagonal = place.col >= place.row + Config::kWarpRows;
    if (is_outside || (params.symmetric && is_above_diagonal)) return ring.skip(k_tiles);

    double accum[Config::kFragments][Config::kWarpCols / 2] = {};
    if (k_tiles > 0) multiply(accum, ring, k_tiles, a, b);
    sm80::for_each_fragment(accum, Config::kFragments, place, [&](auto& fragment, const auto& at) {
      if (!tile.blank) fuse(fragment, params.output, at);
      if (params.stores_aligned_rows) return store_aligned_rows(fragment, out, at);
      if (params.symmetric) return store_mirrored(fragment, out, at);
      if (out.col_stride == 1) return store_unaligned_rows(fragment, out, at);
      store_fragment(fragment, out, at);
    });
  });
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    gemm_kernel(const __grid_constant__ Params params) {
  if (threadIdx.x == 0) Config::Ring::init(Config::kWarps);
  __syncthreads();
  const int warp = warp_index() - kProducerThreads / kWarpSize;
  if (warp >= 0) {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    consume<Config>(params, warp);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    with_constant(params.a_copying.is_aligned, [&](auto a) {
      with_constant(params.b_copying.is_aligned, [&](auto b) {
        produce<Config, decltype(a)::value, decltype(b)::value>(params);
      });
    });
  }
}

}  // namespace jaxgemm::float64
