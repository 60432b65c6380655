// A product as the small kernels see it, and the host code that derives it from a problem.
#pragma once

#include "direct/small/box.h"
#include "product/gemm.h"

namespace jaxgemm::small {

// What a warp computes at a time on the tensor cores, or a thread on the CUDA cores.
struct Tile {
  int rows, cols;
  bool on_tensor_cores;
  int warps_per_sm;  // Its registers allow about this many.
};

// The windows of a product, in the order of the result's memory.
struct WindowGrid {
  // Each digit of a window's number moves it along one axis, the fastest first.
  struct Digit {
    Divisor count;
    int other = 0, steps[kDepth] = {};
  };

  Digit digits[4];
  int sizes[kAxes], extents[kAxes];
  int count;

  // This does what `at` does, if the windows move only along the batch.
  JAXGEMM_HOST_DEVICE Window whole_matrices(int index) const {
    const int first = index * extents[kBatch], left = sizes[kBatch] - first;
    const int matrices = left < extents[kBatch] ? left : extents[kBatch];
    return {true, 0, {first}, {matrices, extents[kRow], extents[kCol], extents[kDepth]}};
  }

  JAXGEMM_HOST_DEVICE Window at(int index, int k) const {
    Window w{false, 0, {0, 0, 0, k}, {}};
    for (int i = 0; i < 4; ++i) {
      const auto [rest, digit] = i < 3 ? digits[i].count.divide(index) : Divisor::Result{0, index};
      w.other += digit * digits[i].other;
      for (int axis = 0; axis < kDepth; ++axis) w.origin[axis] += digit * digits[i].steps[axis];
      index = rest;
    }
    for (int axis = 0; axis < kAxes; ++axis) {
      const int left = sizes[axis] - w.origin[axis];
      w.extent[axis] = left < extents[axis] ? left : extents[axis];
    }
    return w;
  }
};

// How a window's tiles are dealt to warps or threads. Each takes one tile in every `batch_step`th
// matrix, so that it works out its addresses once.
struct Deal {
  ShortDivisor across, down, batch_step;
  int count;
  int lanes_shift;      // This is log2 of the lanes that share a tile of the CUDA cores.
  bool batch_is_minor;  // Whether neighbouring lanes take neighbouring matrices.
  // If all matrices share an operand, the other one's rows count as those of one tall matrix.
  bool folds[2];
  ShortDivisor rows_per_matrix[2];
};

// How an operand is read: by element, in pairs along K, or with ldmatrix along either axis.
enum class Read { kElements, kPairs, kAlongDepth, kAlongRows };

// Indices of `Params::inputs`. The factors run from `first` to `end_of_factors`, and an absent term
// is 0.
struct Terms {
  int first = 0, end_of_factors = 0, beta = 0, c = 0, bias = 0;
};

// An operand that is stored as FP8 or FP4, and decoded to bf16 in shared memory.
struct Encoding {
  static constexpr int kPiece = 16;  // A thread decodes this many at a time. They share a scale.

  bool is_encoded = false;
  DType codes = DType::kE4M3;
  int scales = 0;       // This indexes `Params::inputs`. It is 0 if the epilogue applies them.
  int block_shift = 0;  // This is log2 of the elements that share a scale.

  JAXGEMM_HOST_DEVICE explicit operator bool() const { return is_encoded; }
};

struct Params {
  static constexpr int kMostInputs = 10;

  WindowGrid grid;
  Deal deal;
  int input_count;
  Terms terms;
  Read reads[2];
  bool fuses;
  bool writes_pairs;  // Whether two neighbouring columns of the result make one aligned word.
  Activation activation;
  Encoding encodings[2];
  ShortDivisor pieces_per_row;
  Box operands[2], out;
  Box sums;                 // This holds the sums between parts of K. It may be `out`.
  Box inputs[kMostInputs];  // See Product. An operand that is not encoded is its own input.
};

struct Plan {
  Params params;
  int blocks, threads, shared_bytes;
  // Whether each block has one window of whole, dense matrices, which it does not fold, and stores
  // its sums in the operands' type with no epilogue.
  bool is_plain;

  Plan(const GemmProblem& problem, const Schedule& schedule, Tile tile);
};

DType multiplied_type(const GemmProblem& problem);

void check(const GemmProblem& problem, const Schedule& schedule, Tile tile);

}  // namespace jaxgemm::small
