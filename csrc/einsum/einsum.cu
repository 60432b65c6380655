#include "common/device.h"
#include "einsum/cores.cuh"

namespace jaxgemm::einsum {
namespace {

// Blocks are persistent, and their loads run ahead across the ends of tiles.
template <class Core, int kRegisters>
__global__ void __maxnreg__(kRegisters) einsum_kernel(const __grid_constant__ Params p) {
  using Element = typename Core::Element;
  using Accum = typename Core::Accum;
  const Corners corners(p);
  fill_tables<Core>(p);
  __syncthreads();

  Core core;
  const int first_job = threadIdx.x / Core::kThreads;
  Walk loading(p), walk(p);
  // The first turns only fill the pipeline.
  int load_stage = 0, stage = 0;
#pragma unroll 1
  for (int turn = 0; !walk.is_over(p); turn = min(turn + 1, kMaxStages)) {
    const bool multiplies = turn >= p.stages - 1;
    if (multiplies) {
      await_oldest_stage(p.stages);
      __syncthreads();
    }
    if (!loading.is_over(p)) {
      if (p.arrays[kA].pitch != 0 || turn == 0) {
        start_load<Element, kA>(p, corners.offset<kA>(loading), load_stage);
      }
      if (p.arrays[kB].pitch != 0 || turn == 0) {
        start_load<Element, kB>(p, corners.offset<kB>(loading), load_stage);
      }
      loading.advance(p);
      load_stage = load_stage + 1 == p.stages ? 0 : load_stage + 1;
    }
    commit_copies();
    if (!multiplies) continue;

    // A core has several jobs only if the tile holds all of K.
#pragma unroll 1
    for (int number = first_job; number < p.jobs; number += blockDim.x / Core::kThreads) {
      const Job job(p, number);
      const uint32_t matrices = table(p, kBatch)[job.batch];
      core.multiply(p, job, buffer<Element, kA>(p, stage) + low(matrices),
                    buffer<Element, kB>(p, stage) + high(matrices));
      if (walk.ends_sum(p)) hand_in(p, job, core);
    }
    if (walk.ends_sum(p)) {
      const uint32_t corner = corners.offset<kOut>(walk) + walk.part * p.part_stride;
      __syncthreads();
      if (sizeof(Element) == 2 && p.narrows) {
        store<Element, Accum>(p, corner);
      } else {
        store<Accum, Accum>(p, corner);
      }
    }
    walk.advance(p);
    stage = stage + 1 == p.stages ? 0 : stage + 1;
  }
}

// jaxgemm/_cuda/einsum/tiling.py counts on these numbers of registers.
template <class Core>
auto loaded_kernel() {
  constexpr int kRegisters = Core::kOwnRows * Core::kOwnCols <= 4 ? 64 : 128;
  return load_kernel<einsum_kernel<Core, kRegisters>, Gpu::kHopper>(kMaxSharedBytes);
}

template <class Element>
auto loaded_kernel(const CoreShape& core) {
  if constexpr (sizeof(Element) < 8) {
    if (core.uses_mma) {
      return core.cols == 8    ? loaded_kernel<WarpCore<Element, 16, 8>>()
             : core.cols == 16 ? loaded_kernel<WarpCore<Element, 32, 16>>()
                               : loaded_kernel<WarpCore<Element, 32, 32>>();
    }
    if (core.rows == 8) return loaded_kernel<ThreadCore<Element, 8, 8>>();
  }
  return core.rows == 1   ? loaded_kernel<ThreadCore<Element, 1, 1>>()
         : core.cols == 1 ? loaded_kernel<ThreadCore<Element, 4, 1>>()
                          : loaded_kernel<ThreadCore<Element, 4, 4>>();
}

auto loaded_kernel(DType dtype, const CoreShape& core) {
  return dtype == DType::kF64    ? loaded_kernel<double>(core)
         : dtype == DType::kF32  ? loaded_kernel<float>(core)
         : dtype == DType::kBF16 ? loaded_kernel<__nv_bfloat16>(core)
                                 : loaded_kernel<__half>(core);
}

}  // namespace

void load(DType dtype, const CoreShape& core) { loaded_kernel(dtype, core); }

void launch(const Problem& problem, cudaStream_t stream) {
  const Params params = make_params(problem);
  launch_kernel(loaded_kernel(problem.arrays[kA].dtype, problem.core),
                {dim3(problem.blocks), problem.threads, stream, params.shared_bytes}, params);
}

}  // namespace jaxgemm::einsum
