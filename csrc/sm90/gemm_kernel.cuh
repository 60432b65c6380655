// The one Hopper GEMM kernel: persistent and warp-specialised, around a choice of mainloop.
//
//   producer warpgroup   warps 0, 1: TMA -> stages    warps 2, 3: scales and unaligned rows
//   consumer warpgroups  stages -> wgmma -> registers -> (split-K sum) -> store slots -> TMA
//
// The order of the code matters. A launch fetches a kernel's first 64 KB ahead of time, and beyond
// them every few hundred bytes cost a trip to memory. ptxas puts an `else` before its `if`.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/device.h"
#include "sm90/load/pipeline.cuh"
#include "sm90/load/scale_pipeline.cuh"
#include "sm90/schedule/tile_queue.cuh"
#include "sm90/store/deferred_steps.cuh"

namespace jaxgemm::sm90 {

// The first four consumer warps run this, while the producer works out its first tile.
template <class Mainloop>
JAXGEMM_DEVICE void set_up(const ParamsOf<Mainloop>& params, int warp) {
  if (warp >= kWarpsPerGroup || !cute::elect_one_sync()) return;
  if (warp == 0) {
    init_pipeline<typename Mainloop::Stage>(params, Mainloop::kTileWarps);
    cutlass::arch::fence_barrier_init();
  } else if (warp == 1) {
    if constexpr (Mainloop::kWeights > 1) cute::prefetch_tma_descriptor(&params.gate_maps[1].map);
    params.head_start.request();
  } else if (warp == 2) {
    TileQueue<Mainloop>::init();
    if constexpr (Mainloop::kScaleBytes > 0) init_scale_pipeline(Mainloop::kTileWarps);
    if constexpr (Mainloop::kPingPongConsumers > 1) Mainloop::init_turns();
    init_split_reduction(params, Mainloop::kTileWarps);
    cutlass::arch::fence_barrier_init();
  } else if (params.store.use_tma) {
    const bool wide = params.store.has_wide_map;
    cute::prefetch_tma_descriptor(wide ? &params.wide_map : &params.slot_map);
  }
}

// Each of the producer's four warps prefetches one of the operands' tensor maps.
JAXGEMM_DEVICE void prefetch_map(const Params& params, int warp) {
  const OperandParams& operand = params.operands[warp % 2];
  const OperandMaps& maps = params.maps[warp % 2];
  const bool of_edge = warp >= 2;
  if ((of_edge ? operand.edge_box_rows : operand.box_rows) > 0) {
    cute::prefetch_tma_descriptor(of_edge ? &maps.edge_map : &maps.map);
  }
}

// Waits for the kernel before this one, which may turn out to have left this one no work.
template <class Mainloop>
JAXGEMM_DEVICE bool has_work(const Params& params) {
  if (!params.is_independent) await_earlier_kernels();
  if (params.has_successor) let_next_kernel_start();
  if constexpr (Mainloop::kIsConditional) return !params.condition || *params.condition != 0;
  return !(Mainloop::kIsPlain && params.row_mask) || *params.row_mask.any != 0;
}

template <class Mainloop>
JAXGEMM_DEVICE void produce(const Params& params, const BlockRole& role, int warp,
                            StartGate& gate) {
  using Copier = typename Mainloop::Copier;
  StageWriter<typename Mainloop::Stage, Mainloop::kLayerStep> operand(params, role,
                                                                      /*of_b=*/warp == 1);
  Copier copier(params, warp - kStageWriters);
  TileWalk<Mainloop> walk(params, role);
  const bool idle = warp >= kStageWriters && std::is_same_v<Copier, NoCopier>;
  TileQueue<Mainloop> queue;
  for (TileToLoad tile; !idle && walk.next(tile);) {
    gate.pass();
    if (warp == 0) queue.push(tile);
    warp < kStageWriters ? operand.load_tile(tile) : copier.load_tile(tile);
  }
  gate.pass();
  if (warp == 0) queue.close();
  if constexpr (Mainloop::kWeights > 1) {
    if (warp == 1) static_cast<const StepParams&>(params).hand_over.request();
  }
  copier.finish();
  // What follows waits only for this kernel, which must therefore end after the one before it.
  if (params.is_independent && blockIdx.x == 0) await_earlier_kernels();
  __syncwarp();
  // The other blocks' consumers signal this block's barriers, so it must not exit before they have.
  if (role.multicast_size > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

template <class Mainloop>
JAXGEMM_DEVICE void consume(const ParamsOf<Mainloop>& params, const BlockRole& role, int warp,
                            StartGate& gate) {
  Mainloop mainloop(params, role, warp);
  EpilogueOf<Mainloop> epilogue(params, role, warp);
  gate.pass();
  TileQueue<Mainloop> queue;
  typename Mainloop::Accumulator accum;
  const Tile* tile = nullptr;
  const auto next_tile = [&] {
    tile = &queue.pop();
    const int k_tiles = uniform(tile->k_range.size());
    if constexpr (Mainloop::kDefers) {
      if (k_tiles == 0) epilogue.finish();
    }
    epilogue.exit_if(k_tiles == 0);
    return k_tiles;
  };
  // Each round starts by storing the tile of the round before, which puts the store's code ahead of
  // the mainloop's. A short fusion goes there too, and a long one goes last.
  constexpr bool kShortFusion = Mainloop::kAcross <= 32;
#pragma unroll 1
  for (int round = 0;; round = opaque(2)) {
#pragma unroll 1
    do {
      if (round > 0) {
        if (kShortFusion && epilogue.changes_accumulators(*tile)) epilogue.complete(accum, *tile);
        epilogue.store(accum, *tile);
      }
      if constexpr (Mainloop::kPingPongConsumers > 1) {
        if (round > 0 || warp >= kWarpsPerGroup) mainloop.skip(next_tile());
      }
      const int k_tiles = next_tile();
      epilogue.prefetch(*tile);
      if constexpr (Mainloop::kDefers) {
        mainloop.multiply(accum, *tile, k_tiles, [&] { epilogue.proceed(); });
      } else {
        mainloop.multiply(accum, *tile, k_tiles);
      }
      if constexpr (Mainloop::kPingPongConsumers == 1) epilogue.sum_splits(accum, *tile);
      round = opaque(1);
    } while (kShortFusion || !epilogue.changes_accumulators(*tile));
    epilogue.complete(accum, *tile);
  }
}

template <class Mainloop>
__global__ void __launch_bounds__(Mainloop::kThreads, Mainloop::kMaxBlocksPerSm) __cluster_dims__()
    gemm_kernel(const __grid_constant__ ParamsOf<Mainloop> params) {
  const int warp = warp_index();
  // A producer that copies all of B without TMA holds many addresses at once, and needs more
  // registers.
  constexpr int kProducerRegisters = Mainloop::Stage::kLoadsB ? Mainloop::kProducerRegisters : 96;
  if (warp >= kWarpsPerGroup) {
    set_up<Mainloop>(params, warp - kWarpsPerGroup);
    __syncwarp();
    if (!has_work<Mainloop>(params)) return;
    StartGate gate;
    cutlass::arch::warpgroup_reg_alloc<Mainloop::consumer_registers(kProducerRegisters)>();
    consume<Mainloop>(params, BlockRole(params), warp - kWarpsPerGroup, gate);
  } else {
    prefetch_map(params, warp);
    if (!has_work<Mainloop>(params)) return;
    StartGate gate;
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    produce<Mainloop>(params, BlockRole(params), warp, gate);
  }
}

template <class Mainloop>
GemmKernel describe_kernel(std::string_view name) {
  static constexpr KernelTraits kTraits{Mainloop::kRows,
                                        Mainloop::kCols,
                                        Mainloop::kThreads,
                                        Mainloop::kMaxBlocksPerSm,
                                        Mainloop::kTileK,
                                        Mainloop::Stage::kBytes,
                                        Mainloop::kScaleBytes,
                                        Mainloop::kStoreBytes,
                                        Mainloop::kTileWarps * Mainloop::kPasses,
                                        Mainloop::kPasses,
                                        Mainloop::Shape::kSlices,
                                        Mainloop::kSwapped,
                                        Mainloop::Stage::kLoadsB,
                                        Mainloop::kPingPongConsumers,
                                        Mainloop::kHasSlots,
                                        Mainloop::kHasMirrorCopiers,
                                        Mainloop::kPaces,
                                        Mainloop::kIsStreamK,
                                        Mainloop::kLayerStep};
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
            require(Mainloop::kIsConditional || !problem.condition,
                    "this kernel takes no condition");
            check_schedule(kTraits, problem, schedule);
          },
          load,
          [](const GemmProblem& problem, const Schedule& schedule, cudaStream_t stream) {
            load();
            launch(reinterpret_cast<const void*>(gemm_kernel<Mainloop>), kTraits, problem, schedule,
                   stream);
          },
          Mainloop::kLayerStep,
          Mainloop::kGathers,
          Mainloop::kTakesGroupsOfBlocks,
          Mainloop::kIsSymmetric,
          Mainloop::kOperandParts};
}

}  // namespace jaxgemm::sm90
