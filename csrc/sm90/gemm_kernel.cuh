// The one Hopper GEMM kernel: persistent and warp-specialised, around a choice of mainloop.
//
//   producer warpgroup   warps 0, 1: TMA -> stages    warps 2, 3: block scales -> scale slots
//   consumer warpgroups  stages -> wgmma -> registers -> (split-K sum) -> store slots -> TMA
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/device.h"
#include "sm90/epilogue.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/scale_pipeline.cuh"

namespace jaxgemm::sm90 {

template <class Mainloop>
JAXGEMM_DEVICE void produce(const Params& params, const BlockRole& role, int warp) {
  // A block of a split K has one tile, and the cluster barrier of its sum counts these warps too.
  bool has_tile = false;
  if (warp < kStageWriters) {
    StageWriter<typename Mainloop::Stage> writer(params, role, /*of_a=*/warp == 1);
    for_each_tile<Mainloop>(params, role, [&](const Tile& tile) {
      if (warp == 1) Mainloop::prefetch(params, tile);
      writer.load_tile(tile);
      has_tile = true;
    });
  } else if constexpr (Mainloop::kScaleBytes > 0) {
    typename Mainloop::ScaleLoader writer(params, warp - kStageWriters);
    for_each_tile<Mainloop>(params, role, [&](const Tile& tile) {
      writer.load_tile(tile);
      has_tile = true;
    });
  } else if (params.splits.value() > 1) {
    for_each_tile<Mainloop>(params, role, [&](const Tile&) { has_tile = true; });
  }
  __syncwarp();
  if (has_tile && params.splits.value() > 1) meet_cluster();
}

template <class Mainloop>
JAXGEMM_DEVICE void consume(const Params& params, const BlockRole& role, int warp) {
  Mainloop mainloop(params, role, warp);
  Epilogue<Mainloop> epilogue(params, role, warp);
  for_each_tile<Mainloop>(params, role, [&](const Tile& tile) {
    typename Mainloop::Accumulator sums;
    epilogue.prefetch(tile);
    mainloop.multiply(sums, tile);
    epilogue.store(sums, tile);
  });
  epilogue.finish();
}

template <class Mainloop>
__global__ void __launch_bounds__(Mainloop::kThreads, Mainloop::kMaxBlocksPerSm)
    gemm_kernel(const __grid_constant__ Params params) {
  if constexpr (Mainloop::kIsPlain) {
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
    if (params.epilogue.use_tma) {
      const bool wide = wide_slots(Mainloop::kCols) > 1 && params.cols >= Mainloop::kCols;
      cute::prefetch_tma_descriptor(wide ? &params.epilogue.wide_map : &params.epilogue.map);
    }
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
  static constexpr KernelTraits kTraits{
      Mainloop::kRows,           Mainloop::kCols,         Mainloop::kThreads,
      Mainloop::kMaxBlocksPerSm, Mainloop::kStepElements, Mainloop::Stage::kBytes,
      Mainloop::kScaleBytes,     Mainloop::kStoreBytes,   Mainloop::kSwapped};
  static constexpr auto load = [] {
    load_kernel<gemm_kernel<Mainloop>, Gpu::kHopper>(shared_bytes_per_block(1));
  };
  return {name,
          [](const GemmProblem& problem, const Schedule& schedule) {
            check_problem(problem);
            Mainloop::check(problem);
            require(Mainloop::kIsPlain ||
                        !(problem.row_mask || problem.groups.axis == Groups::Axis::kDepth),
                    "this kernel takes no row mask, and no groups along K");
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
