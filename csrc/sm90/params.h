// A product as the Hopper kernels see it, and the host code that derives it from a problem.
#pragma once

#include <cuda.h>

#include "common/gemm.h"
#include "common/tile_scheduler.h"
#include "sm90/head_start.h"
#include "sm90/tile_shape.h"

namespace jaxgemm::sm90 {

// The first bytes of shared memory hold the barriers and the tile queue; what follows stays aligned
// for the swizzle.
constexpr int kHeaderBytes = 1024;

struct OperandParams {
  CUtensorMap map, edge_map;
  DType dtype;
  bool mn_major;
  bool multicast;  // Each block of a pair loads half of the lines, for both.
  bool streams;  // Each of its cache lines is read once, so it should not push anything else out of
                 // L2.
  int lines;     // Lines in one TMA copy.
  int edge_lines;  // Or in one at the end of the rows: `edge_map` takes that many, if not 0.
  int line_bytes;
  int line_length, line_shift;  // In TMA's elements, which for FP4 are bytes; and its log2.
  int step_along;               // How far a step moves along a line, if K-major,
  int step_lines;               // or else across the lines.
  int slabs;                    // TMA copies in one step: along the rows if MN-major, else along K.
  int slab_bytes;
  BatchIndex moves;  // 1 where the operand follows that batch level, 0 where it is shared.
};

struct ScaleParams {
  Matrix scales;
  int row_shift;  // log2 of the rows that share a scale.
  int block_cols;
  int element_bytes;
};

struct EpilogueParams {
  CUtensorMap map, wide_map;  // For one slot, and for `wide_slots` of them.
  Output output;              // Transposed, in a swapped kernel.
  bool use_tma;
  bool changes_sums;  // False if they are stored as the mainloop left them.
  int moves_inner;
  bool passes_share_slots = false;
};

// What the first loads need comes first: each 64 bytes that a warp touches is a cache miss.
struct Params {
  Divisor splits;
  int cluster_m, cluster_n;
  int steps, stages;
  int rows, cols;
  TileScheduler scheduler;
  Groups groups;
  RowMask row_mask;
  bool b_interleaved;
  // In shared memory. The stages start at kHeaderBytes.
  int slots_offset, scales_offset, inbox_offset;
  alignas(64) HeadStart head_start;
  OperandParams operands[2];
  EpilogueParams epilogue;
  ScaleParams a_scales, b_scales;
  Matrix skewed_b;  // For a kernel that does not load B by TMA.

  JAXGEMM_HOST_DEVICE const OperandParams& a() const { return operands[0]; }
  JAXGEMM_HOST_DEVICE const OperandParams& b() const { return operands[1]; }
};

// What the host must know of one compiled kernel.
struct KernelTraits {
  int tile_rows, tile_cols, threads, max_blocks_per_sm;
  int step_elements, stage_bytes, scale_bytes, store_bytes;
  int fragments, passes, slices;
  bool swapped, loads_b;
};

void check_schedule(const KernelTraits& kernel, const GemmProblem& problem,
                    const Schedule& schedule);

void launch(const void* function, const KernelTraits& kernel, const GemmProblem& problem,
            Schedule schedule, cudaStream_t stream);

}  // namespace jaxgemm::sm90
