// A product as the Hopper kernels see it, and the host code that derives it from a problem.
#pragma once

#include <cuda.h>

#include "product/gemm.h"
#include "product/tile_scheduler.h"
#include "sm90/load/head_start.h"
#include "sm90/tile_shape.h"

namespace jaxgemm::sm90 {

// The first bytes of shared memory hold the barriers and the tile queue; what follows stays aligned
// for the swizzle.
constexpr int kHeaderBytes = 1024;

// A loader steps from one operand's maps to another's in whole maps. CUDA 12 aligns a map to only
// half of its size.
struct alignas(sizeof(CUtensorMap)) OperandMaps {
  CUtensorMap map, edge_map;
};

struct OperandParams {
  DType dtype;
  // ptxas puts the code for a true flag first, so these two name the usual case.
  bool k_major;
  bool alone;    // Or else each block of a pair loads half of the lines, for both.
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
  const void* of_gate;  // The same of a gate's operand.
  int row_shift;        // log2 of the rows that share a scale.
  int block_cols;
  int element_bytes;
  int step_bytes;  // Of a row's scales, that one step passes. 0 if one serves the whole row.
};

struct GatherParams {
  const int32_t* indices;
  const char* source;
  uint32_t source_lines, line_bytes;
};

struct StoreParams {
  DType dtype;
  bool use_tma, has_wide_map, passes_share_slots;
  bool adds;     // The result's memory holds `c`, which TMA adds to.
  bool streams;  // L2 should write the result back first.
  int8_t moves_inner;
};

// Each 64 bytes that a warp reads cost it a cache miss, of 100 cycles. So all that a plain product
// needs lies together, at the start.
struct Params {
  Divisor splits;
  int cluster_m, cluster_n;
  int steps, stages;
  int rows, cols;
  bool is_irregular;  // With groups or a row mask.
  bool fuses, b_interleaved;
  StoreParams store;
  int slots_offset;  // In shared memory, as are the other offsets. Stages start at kHeaderBytes.
  RowMask row_mask;
  TileScheduler scheduler;
  OperandParams operands[2];

  alignas(64) HeadStart head_start;
  Groups groups;
  const uint32_t* condition;
  int scales_offset, inbox_offset;
  ScaleParams a_scales, b_scales, b_zero_points;
  Matrix skewed_b;  // For a kernel that does not load B by TMA.
  GatherParams gather;
  Output output;  // Transposed, in a swapped kernel.
  OperandMaps maps[2];
  // Of the result: for one slot or block, and for `wide_slots` of them.
  CUtensorMap slot_map, wide_map;

  JAXGEMM_HOST_DEVICE const OperandParams& a() const { return operands[0]; }
  JAXGEMM_HOST_DEVICE const OperandParams& b() const { return operands[1]; }
};

// For a kernel with a LayerStep. The others are spared its bytes.
struct StepParams : Params {
  LayerStep step;
  OperandMaps gate_maps[2];
  CUtensorMap g_map, u_map;
  HandOver hand_over;
};

// What the host must know of one compiled kernel.
struct KernelTraits {
  int tile_rows, tile_cols, threads, max_blocks_per_sm;
  int step_elements, stage_bytes, scale_bytes, store_bytes;
  int fragments, passes, slices;
  bool swapped, loads_b;
  int teams;
  bool has_slots;
  LayerStep::Kind step;

  bool has_plain_store() const {
    return step == LayerStep::Kind::kNone || step == LayerStep::Kind::kPair;
  }

  // A gated tile has as many columns of each weight as of the result.
  int result_cols() const { return tile_cols / (step == LayerStep::Kind::kGate ? 2 : 1); }
};

void check_schedule(const KernelTraits& kernel, const GemmProblem& problem,
                    const Schedule& schedule);

void launch(const void* function, const KernelTraits& kernel, const GemmProblem& problem,
            Schedule schedule, cudaStream_t stream);

}  // namespace jaxgemm::sm90
