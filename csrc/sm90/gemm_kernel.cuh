// The one Hopper GEMM kernel: persistent and warp-specialised, around a choice of mainloop.
//
//   producer warpgroup   warps 0, 1: TMA -> stages    warps 2, 3: scales and unaligned lines
//   consumer warpgroups  stages -> wgmma -> registers -> (split-K sum) -> store slots -> TMA
//
// The order of the code matters. A launch fetches a kernel's first 64 KB ahead of time, and beyond
// them every few hundred bytes cost a trip to memory. ptxas puts an `else` before its `if`.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/device.h"
#include "sm90/epilogue.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/scale_pipeline.cuh"
#include "sm90/tile_queue.cuh"

namespace jaxgemm::sm90 {

// The first loads wait for this, so the warps share it out.
template <class Mainloop>
JAXGEMM_DEVICE void set_up(const Params& params, int warp) {
  if (!cute::elect_one_sync()) return;
  if (warp < kStageWriters) {
    if (Mainloop::Stage::kLoadsB || warp == 0)
      cute::prefetch_tma_descriptor(&params.operands[warp].map);
  } else if (warp < 2 * kStageWriters) {
    const OperandParams& operand = params.operands[warp - kStageWriters];
    if (operand.edge_lines > 0) cute::prefetch_tma_descriptor(&operand.edge_map);
  } else if (warp == kWarpsPerGroup) {
    params.head_start.request();
  } else if (warp == kWarpsPerGroup + 2) {
    init_pipeline<typename Mainloop::Stage>(params, Mainloop::kTileWarps);
    cutlass::arch::fence_barrier_init();
  } else if (warp == kWarpsPerGroup + 1) {
    TileQueue::init();
    if constexpr (Mainloop::kScaleBytes > 0) init_scale_pipeline(Mainloop::kTileWarps);
    init_split_reduction(params, Mainloop::kTileWarps);
    cutlass::arch::fence_barrier_init();
  } else if (warp == kWarpsPerGroup + 3 && params.epilogue.use_tma) {
    const bool wide = wide_slots(Mainloop::kCols) > 1 && params.cols >= Mainloop::kCols;
    cute::prefetch_tma_descriptor(wide ? &params.epilogue.wide_map : &params.epilogue.map);
  }
}

template <class Mainloop>
JAXGEMM_DEVICE void produce(const Params& params, const BlockRole& role, int warp,
                            StartGate& gate) {
  using Copier = typename Mainloop::Copier;
  StageWriter<typename Mainloop::Stage> operand(params, role, /*of_b=*/warp == 1);
  Copier copier(params, warp - kStageWriters);
  TileWalk<Mainloop> walk(params, role);
  const bool idle = warp >= kStageWriters && std::is_same_v<Copier, NoCopier>;
  TileQueue queue;
  for (TileToLoad tile; !idle && walk.next(tile);) {
    gate.pass();
    if (warp == 0) queue.push(tile);
    warp < kStageWriters ? operand.load_tile(tile) : copier.load_tile(tile);
  }
  gate.pass();
  if (warp == 0) queue.close();
  copier.finish();
  __syncwarp();
  // The partner's consumers signal this block's barriers, which must last until they have ended.
  if (role.pair_size > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

template <class Mainloop>
JAXGEMM_DEVICE void consume(const Params& params, const BlockRole& role, int warp,
                            StartGate& gate) {
  Mainloop mainloop(params, role, warp);
  Epilogue<Mainloop> epilogue(params, role, warp);
  gate.pass();
  TileQueue queue;
  typename Mainloop::Accumulator sums;
  const Tile* tile = nullptr;
  // Each round ends the tile before, which puts that code first. Only a short fusion comes along.
  constexpr bool kShortFusion = Mainloop::kAcross <= 32;
#pragma unroll 1
  for (int round = 0;; round = opaque(1)) {
    if (round > 0) {
      if constexpr (kShortFusion) epilogue.complete(sums, *tile);
      epilogue.store(sums, *tile);
    }
    tile = &queue.pop();
    const int steps = uniform(tile->steps.size());
    if (steps == 0) break;
    epilogue.prefetch(*tile);
    mainloop.multiply(sums, *tile, steps);
    if constexpr (!kShortFusion) epilogue.complete(sums, *tile);
  }
  epilogue.finish();
}

template <class Mainloop>
__global__ void __launch_bounds__(Mainloop::kThreads, Mainloop::kMaxBlocksPerSm)
    gemm_kernel(const __grid_constant__ Params params) {
  const int warp = warp_index();
  set_up<Mainloop>(params, warp);
  __syncwarp();
  await_earlier_kernels();
  if constexpr (Mainloop::kIsPlain) {
    if (params.row_mask && *params.row_mask.any == 0) return;
  }
  // Copying all of B takes many addresses at once.
  constexpr int kProducerRegisters = Mainloop::Stage::kLoadsB ? Mainloop::kProducerRegisters : 96;
  StartGate gate;
  const BlockRole role(params);
  if (warp >= kWarpsPerGroup) {
    cutlass::arch::warpgroup_reg_alloc<Mainloop::consumer_registers(kProducerRegisters)>();
    consume<Mainloop>(params, role, warp - kWarpsPerGroup, gate);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    produce<Mainloop>(params, role, warp, gate);
  }
}

template <class Mainloop>
GemmKernel describe_kernel(std::string_view name) {
  static constexpr KernelTraits kTraits{
      Mainloop::kRows,           Mainloop::kCols,          Mainloop::kThreads,
      Mainloop::kMaxBlocksPerSm, Mainloop::kStepElements,  Mainloop::Stage::kBytes,
      Mainloop::kScaleBytes,     Mainloop::kStoreBytes,    Mainloop::kTileWarps * Mainloop::kPasses,
      Mainloop::kPasses,         Mainloop::Shape::kSlices, Mainloop::kSwapped,
      Mainloop::Stage::kLoadsB};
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
