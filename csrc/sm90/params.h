// A product as the Hopper kernels see it, and the host code that derives it from a problem.
#pragma once

#include <cuda.h>

#include "common/gemm.h"
#include "sm90/tile_scheduler.h"
#include "sm90/tile_shape.h"

namespace jaxgemm::sm90 {

// The first bytes of shared memory hold the barriers; what follows stays aligned for the swizzle.
constexpr int kBarrierBytes = 1024;

struct OperandParams {
  CUtensorMap map;
  DType dtype;
  bool mn_major;
  bool multicast;    // Each block of a pair loads half of the lines, for both.
  int lines;         // Lines in one TMA copy.
  int slabs;         // TMA copies in one step.
  BatchIndex moves;  // 1 where the operand follows that batch level, 0 where it is shared.
};

struct ScaleParams {
  Matrix scales;
  int row_shift;  // log2 of the rows that share a scale.
};

struct EpilogueParams {
  CUtensorMap map;
  Matrix out, a_factors, b_factors;
  RowMask row_mask;
  bool use_tma;
  int slots;
};

struct Params {
  OperandParams a, b;
  EpilogueParams epilogue;
  ScaleParams a_scales, b_scales;
  TileScheduler scheduler;
  Divisor splits;
  int cluster_m, cluster_n;
  int steps, stages, bytes_per_step;
  int slots_offset, scales_offset;  // In shared memory. The stages start at kBarrierBytes.
};

// What the host must know of one compiled kernel.
struct KernelTraits {
  int tile_rows, tile_cols, threads, consumer_warps, max_blocks_per_sm;
  int stage_bytes, scale_bytes;
};

void check_schedule(const KernelTraits& kernel, const GemmProblem& problem,
                    const Schedule& schedule);

void launch(const void* function, const KernelTraits& kernel, const GemmProblem& problem,
            const Schedule& schedule, cudaStream_t stream);

}  // namespace jaxgemm::sm90
