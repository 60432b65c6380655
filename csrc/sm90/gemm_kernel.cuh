// The one Hopper GEMM kernel: persistent and warp-specialised, around a choice of mainloop.
//
//   producer warpgroup   warp 0: TMA -> stages        warps 1 to 3: block scales -> scale slots
//   consumer warpgroups  stages -> wgmma -> registers -> (split-K sum) -> store slots -> TMA
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/device.h"
#include "sm90/epilogue.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/scale_pipeline.cuh"
#include "sm90/split_k.cuh"

namespace jaxgemm::sm90 {

template <class Mainloop>
JAXGEMM_DEVICE void produce(const Params& params, const BlockRole& role, int warp) {
  if (warp == 0) {
    if (cute::elect_one_sync()) {
      StageWriter<typename Mainloop::Stage> writer(params, role, Mainloop::kStepElements);
      for_each_tile<Mainloop>(params, role, [&](TileOrigin tile) { writer.load_tile(tile); });
    }
  } else if constexpr (Mainloop::kScaleBytes > 0) {
    typename Mainloop::ScaleLoader writer(params, role, warp - 1);
    for_each_tile<Mainloop>(params, role, [&](TileOrigin tile) { writer.load_tile(tile); });
  }
  __syncwarp();
  // The barrier in SplitReduction::publish counts these warps too.
  if (params.splits.value() > 1) {
    for_each_tile<Mainloop>(params, role, [](TileOrigin) { meet_cluster(); });
  }
}

template <class Mainloop>
JAXGEMM_DEVICE void consume(const Params& params, const BlockRole& role, int warp) {
  Mainloop mainloop(params, role, warp);
  const SplitReduction<Mainloop> reduction(params, role, warp);
  Epilogue<Mainloop::kCols> epilogue(params, warp);
  const int rows = params.epilogue.out.rows;

  for_each_tile<Mainloop>(params, role, [&](TileOrigin tile) {
    typename Mainloop::Accumulator sums;
    mainloop.multiply(sums);
    if (reduction.active()) reduction.publish(sums, rows - tile.row);
#pragma unroll
    for (int pass = 0; pass < Mainloop::kRowPasses; ++pass) {
      TileOrigin fragment = tile;
      fragment.row += Mainloop::fragment_row(warp, pass);
      if (fragment.row >= rows) continue;
      if (reduction.active()) {
        if (!reduction.owns(pass)) continue;
        reduction.collect(sums[pass], pass);
      }
      epilogue.store(sums[pass], fragment);
    }
  });
  epilogue.finish();
}

template <class Mainloop>
__global__ void __launch_bounds__(Mainloop::kThreads, Mainloop::kMaxBlocksPerSm)
    gemm_kernel(const __grid_constant__ Params params) {
  if constexpr (Mainloop::kTakesRowMask) {
    if (params.epilogue.row_mask && *params.epilogue.row_mask.any == 0) return;
  }
  const int warp = warp_index();
  const BlockRole role(params);
  const bool clustered = role.pair_size * params.splits.value() > 1;

  if (warp == 0) {
    init_pipeline(params, Mainloop::kConsumerWarps);
    if constexpr (Mainloop::kScaleBytes > 0) init_scale_pipeline(Mainloop::kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  } else if (warp == 1 && cute::elect_one_sync()) {
    cute::prefetch_tma_descriptor(&params.a.map);
    cute::prefetch_tma_descriptor(&params.b.map);
    if (params.epilogue.use_tma) cute::prefetch_tma_descriptor(&params.epilogue.map);
  }
  __syncthreads();
  // A block may signal its partner's barriers only once they exist, and only while they do.
  if (role.pair_size > 1) meet_cluster();

  if (warp < kWarpsPerGroup) {
    cutlass::arch::warpgroup_reg_dealloc<Mainloop::kProducerRegisters>();
    produce<Mainloop>(params, role, warp);
    if (clustered) meet_cluster();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Mainloop::kConsumerRegisters>();
    consume<Mainloop>(params, role, warp - kWarpsPerGroup);
    if (clustered) meet_cluster();
  }
}

template <class Mainloop>
GemmKernel describe_kernel(std::string_view name) {
  static constexpr KernelTraits kTraits{Mainloop::kRows,           Mainloop::kCols,
                                        Mainloop::kThreads,        Mainloop::kConsumerWarps,
                                        Mainloop::kMaxBlocksPerSm, Mainloop::Stage::kBytes,
                                        Mainloop::kScaleBytes};
  static constexpr auto load = [] {
    load_kernel<gemm_kernel<Mainloop>>(shared_bytes_per_block(1));
  };
  return {name,
          [](const GemmProblem& problem, const Schedule& schedule) {
            check_problem(problem);
            Mainloop::check(problem);
            require(Mainloop::kTakesRowMask || !problem.row_mask, "this kernel takes no row mask");
            check_schedule(kTraits, problem, schedule);
          },
          load,
          [](const GemmProblem& problem, const Schedule& schedule, cudaStream_t stream) {
            load();
            launch(reinterpret_cast<const void*>(gemm_kernel<Mainloop>), kTraits, problem, schedule,
                   stream);
          }};
}

}  // namespace jaxgemm::sm90
