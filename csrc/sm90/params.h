// A product as the Hopper kernels see it, and the host code that derives it from a problem.
#pragma once

#include <cuda.h>

#include "product/gemm.h"
#include "product/tile_scheduler.h"
#include "sm90/load/head_start.h"
#include "sm90/schedule/gpc_order.h"
#include "sm90/schedule/stream_k.h"
#include "sm90/tile_shape.h"

namespace jaxgemm::sm90 {

// The first bytes of shared memory hold the barriers and the tile queue; what follows stays aligned
// for the swizzle.
constexpr int kHeaderBytes = 1024;

// A loader moves from one operand's maps to another's by pointer arithmetic, in whole maps. CUDA 12
// aligns a map to only half of its size, hence the `alignas`.
struct alignas(sizeof(CUtensorMap)) OperandMaps {
  CUtensorMap map, edge_map;
};

struct OperandParams {
  DType dtype;
  // ptxas puts the code for a true flag first, so these two flags are true in the usual case.
  bool k_major;
  bool alone;  // If this is false, each block of a pair loads half of the rows, for both.
  // Whether each cache line is read only once, and so should not push anything else out of L2.
  bool streams;
  int box_rows;       // One TMA copy takes this many contiguous rows.
  int edge_box_rows;  // If this is not 0, `edge_map` copies this many at the edge of the operand.
  int row_bytes;
  // The length counts TMA's elements, which for FP4 are bytes. The shift is its log2.
  int row_length, row_length_shift;
  // If the operand is K-major, each k-tile advances this far along a contiguous row.
  int elements_per_k_tile;
  int rows_per_k_tile;  // Otherwise it advances by this many contiguous rows.
  // A k-tile takes this many TMA copies. They lie along M or N if the operand is MN-major, and
  // otherwise along K.
  int slabs;
  int slab_bytes;
  // This is 1 where the operand varies along that batch level, and 0 where it is shared.
  BatchIndex moves;
};

struct ScaleParams {
  Matrix scales;
  const void* of_gate;  // These are the scales of the gate's operand, in the same layout.
  int row_shift;        // This is log2 of the number of rows that share a scale.
  int block_cols;
  int element_bytes;
  // One k-tile covers this many bytes of a row's scales, or 0 if one scale serves the whole row.
  int k_tile_bytes;
};

struct GatherParams {
  const int32_t* indices;
  const char* source;
  uint32_t source_rows, row_bytes;
};

struct StoreParams {
  DType dtype;
  bool use_tma, has_wide_map, passes_share_slots;
  bool adds;     // The result's memory holds `c`, which TMA adds to.
  bool streams;  // L2 should write the result back first.
  int8_t moves_inner;
  bool by_copiers, copiers_load_c;  // See store/mirror_copier.cuh.
};

// Each 64 bytes that a warp reads cost it a cache miss, of 100 cycles. So all that a plain product
// needs lies together, at the start.
struct Params {
  Divisor splits;
  int cluster_m, cluster_n;
  int k_tiles, stages;
  int rows, cols;
  bool is_irregular;  // Whether there are groups or a row mask.
  bool fuses, b_interleaved, has_successor, is_independent;
  StoreParams store;
  // This and the other offsets are in shared memory. The stages start at kHeaderBytes.
  int slots_offset;
  RowMask row_mask;
  TileScheduler scheduler;
  OperandParams operands[2];
  GpcOrder gpc_order;

  alignas(64) HeadStart head_start;
  Groups groups;
  const uint32_t* condition;
  int scales_offset, inbox_offset;
  ScaleParams a_scales, b_scales, b_zero_points;
  Matrix skewed_b;  // This is for a kernel that does not load B by TMA.
  GatherParams gather;
  Output output;  // In a swapped kernel, this is transposed.
  OperandMaps maps[2];
  // These map the result. The first copies one slot or block, and the second `wide_slots` of them.
  CUtensorMap slot_map;
  union {
    CUtensorMap wide_map;
    CUtensorMap c_map;  // Mirror copiers make no wide copies, and load `c` through this.
  };

  JAXGEMM_HOST_DEVICE const OperandParams& a() const { return operands[0]; }
  JAXGEMM_HOST_DEVICE const OperandParams& b() const { return operands[1]; }
};

// store/stream_k.cuh explains the workspace. It has a tile of accumulators for each block, and then
// a flag for each of its warpgroups.
struct StreamKParams {
  static constexpr int kFlagsPerBlock = 4;

  StreamK schedule;
  float4* partial_sums;
  uint64_t* flags;
  uint64_t token;
};

// The parameters of a kernel with a LayerStep, a Guard or stream-K. Other kernels are spared these
// bytes.
struct StepParams : Params {
  LayerStep step;
  OperandMaps gate_maps[2];
  CUtensorMap g_map, u_map;
  HandOver hand_over;
  Exponentials exponentials;
  TransposedForms transposed;
  CUtensorMap transposed_maps[2];
  Permutation permutation;
  Guard guard;
  StreamKParams stream_k;
};

// What the host must know of one compiled kernel.
struct KernelTraits {
  int tile_rows, tile_cols, threads, max_blocks_per_sm;
  int tile_k, stage_bytes, scale_bytes, store_bytes;
  int fragments, passes, slices;
  bool swapped, loads_b;
  int ping_pong_consumers;
  bool has_slots, has_mirror_copiers, paces, is_stream_k;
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
