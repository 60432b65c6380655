// The product that every GEMM kernel computes, and the registry of those kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "common/device.h"
#include "epilogue/guard.h"
#include "epilogue/layer_step.h"
#include "formats/blocks.h"
#include "product/permutation.h"

namespace jaxgemm {

// Limits a product to some rows of its result, chosen on the device. The rest is left as it is.
struct RowMask {
  static constexpr int kRowsPerWord = 32;

  uint32_t* any = nullptr;  // This word is zero if no row is selected.
  // These hold one bit for each row. Each batch element starts a new word.
  uint32_t* words = nullptr;
  int words_per_matrix = 0;

  JAXGEMM_HOST_DEVICE explicit operator bool() const { return any != nullptr; }

  JAXGEMM_HOST_DEVICE uint32_t& word(int batch_element, int row) const {
    return words[int64_t{batch_element} * words_per_matrix + row / kRowsPerWord];
  }
};

// Divides an axis into consecutive groups, whose sizes only the device knows. If they divide the
// rows, b's inner batch level numbers them. If they divide K, the result's does.
struct Groups {
  // kBlocks divides K as kDepth does, but its sizes count blocks of kScaleBlock elements.
  enum class Axis { kNone, kRows, kDepth, kBlocks };

  Axis axis = Axis::kNone;
  const int32_t* sizes = nullptr;
  int count = 0, extent = 0;
  int64_t outer_stride = 0;
  // This is optional, for groups along K. It gives each result's begin and end, in place of its
  // group's. See passes/pieces.
  const int32_t* ranges = nullptr;

  JAXGEMM_HOST_DEVICE const int32_t* of(int outer) const { return sizes + outer * outer_stride; }
  bool divide_depth() const { return axis == Axis::kDepth || axis == Axis::kBlocks; }
};

// Builds an operand from the contiguous rows that `indices` pick. The operand's `data` points at
// their source. An index outside the source gives zeros.
struct Gather {
  enum class Side { kNone, kA, kB };

  Side side = Side::kNone;
  const int32_t* indices = nullptr;
  int source_rows = 0;
};

// out[m, n] = fusion(sum_k (a[m, k] * its scale) * ((b[n, k] - its zero point) * its scale))
//
// The operands may be larger than the result needs: padding along K must be zero.
struct GemmProblem {
  Matrix a, b, out;
  Matrix a_scales, b_scales;       // Optional.
  Matrix b_zero_points;            // Optional: int8, in the shape of the scales.
  int a_scale_cols = kScaleBlock;  // One of a's scales covers this many columns.
  int b_scale_rows = 1;            // One of b's scales covers this many rows: 1 or kScaleBlock.
  int b_scale_cols = kScaleBlock;  // It covers this many columns, which may be kWholeRow.
  bool b_interleaved = false;      // Whether b is 4-bit, in the order that `prepare` gives it.
  Fusion fusion;
  LayerStep step;
  RowMask row_mask;                     // Optional.
  Groups groups;                        // Optional.
  Gather gather;                        // Optional.
  const uint32_t* condition = nullptr;  // Optional. If this word is zero, the kernel does nothing.
  // Whether the kernel launched just before writes that operand.
  bool awaits_a = false, awaits_b = false;
  // Whether the same call launches another kernel after this one, which may then start early.
  bool has_successor = false;
  // Whether the kernel launched just before is a product that writes nothing that this one reads.
  // That one lets this one start only once all else is written, so the two may run side by side.
  bool is_independent = false;
  Matrix next_weights;        // Optional. The next kernel reads these, so this one prefetches them.
  Exponentials exponentials;  // This is for a step of that kind.
  TransposedForms transposed;
  // Whether the kernel computes only the tiles of the lower triangle, and stores each element of
  // that triangle at its mirror image too.
  bool symmetric = false;
  Permutation permutation;  // This is for a step of that kind.
  Guard guard;              // This is for operands that were split into f16 parts.
  // This is stream-K's workspace. It has a row for each block that may be launched.
  Matrix partial_sums;

  Start start() const { return awaits_a || awaits_b ? Start::kEarly : Start::kInOrder; }
  int row_groups() const { return groups.axis == Groups::Axis::kRows ? groups.count : 0; }
  int m() const { return out.rows; }
  int n() const { return out.cols; }
  int k() const { return a.cols < b.cols ? a.cols : b.cols; }
};

// How a kernel's tiles are spread over the GPU. The cost model in Python chooses it.
struct Schedule {
  int cluster_m = 1;      // With 2, two blocks, one above the other, share their loads of B.
  int cluster_n = 1;      // With 2, two blocks side by side share their loads of A.
  int splits = 1;         // This many blocks share a tile, each summing a part of K.
  int band = 1;           // This many rows of clusters are walked together, for reuse in L2.
  int blocks_per_sm = 1;  // This many blocks share an SM's shared memory.
};

struct GemmKernel {
  std::string_view name;
  // Throws unless the kernel can run this problem. It touches no GPU.
  void (*check)(const GemmProblem&, const Schedule&);
  // Loads the kernel on the current device.
  void (*load)();
  void (*launch)(const GemmProblem&, const Schedule&, cudaStream_t);
  LayerStep::Kind step = LayerStep::Kind::kNone;
  Gather::Side gathers = Gather::Side::kNone;
  bool takes_groups_of_blocks = false;
  bool takes_symmetric = false;
  int8_t parts =
      0;  // If this is not 0, it takes float32 operands that were split in so many parts.
};

bool register_gemm_kernel(const GemmKernel& kernel);
const GemmKernel& find_gemm_kernel(std::string_view name);

// Throws unless the shapes and types agree with each other, whatever the kernel.
void check_problem(const GemmProblem& problem);

// Throws unless the problem suits a kernel that decodes weights in registers. `knows_format` says
// whether that kernel takes the weights' format, and `formats` names those that it does.
// With `takes_a_scales`, `a` must have scales too.
void check_weights(const GemmProblem& problem, DType a_type, bool knows_format, const char* formats,
                   bool takes_a_scales = false);

// Throws unless the tile scheduler can walk the result in tiles of this size.
void check_tiles(const GemmProblem& problem, const Schedule& schedule, int tile_rows,
                 int tile_cols);

}  // namespace jaxgemm
