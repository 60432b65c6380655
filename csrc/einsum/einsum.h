// A product of two dense arrays whose axes lie in any order, with no transposition before or after.
//
// A tile is a box with an extent along every axis. A block copies the operands' parts of it to
// shared memory in their stored order, and the result's part back likewise, so all global accesses
// are contiguous runs. In between, tables of offsets say where each row, column and step of K lies.
// jaxgemm/_cuda/einsum/ chooses the box and its layouts in shared memory.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>
#include <vector>

#include "common/matrix.h"

namespace jaxgemm::einsum {

enum Array { kA, kB, kOut, kArrays };
constexpr int kMaxAxes = 8;

// Strides count elements, and are 0 in an array that lacks the axis.
struct Axis {
  int size, tile;
  int strides[kArrays], shared_strides[kArrays];
};

// What multiplies: a warp with mma, or a thread. It takes this many rows and columns at once.
struct CoreShape {
  bool uses_mma;
  int rows, cols;
};

struct Problem {
  Matrix arrays[kArrays];  // Only their addresses, types and numbers of elements count.
  // Tiles are numbered along the first axis first, and so are the rows, say, inside a tile.
  std::vector<Axis> axes;
  int runs[kArrays];  // So many elements of a tile are contiguous in both memories.
  CoreShape core;
  // This orders the letters b (batch), m, n and s (slice), from the one that adjacent cores differ
  // in to the slowest.
  std::string_view core_order;
  int slices;  // So many cores share a sum, and the store adds up their parts.
  int parts;   // So many blocks share a sum. Each writes a result of its own, after the last one's.
  int threads, stages, blocks;
};

// Reads numbers that spaces separate: the fields of one Axis after another.
std::vector<Axis> parse_axes(std::string_view text);

void check(const Problem& problem);
void load(DType dtype, const CoreShape& core);
void launch(const Problem& problem, cudaStream_t stream);

}  // namespace jaxgemm::einsum
