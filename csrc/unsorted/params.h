// Either product of the layer as the kernel sees it, and the host code that cuts it into tiles.
//
// A tile has two halves of `height` rows of weights, for each of a block's choices. In the first
// product a block has one choice, and the halves are the same rows of gate and of up. In the second
// it has all of a token's choices, and the halves follow each other in down.
#pragma once

#include <array>

#include "common/warp.h"
#include "unsorted/experts.h"

namespace jaxgemm::unsorted {

// A block of each product must fit on an SM, for the second to start while the first runs.
constexpr int kMaxThreads = 384;
constexpr int kMaxSharedBytes = 128 * 1024;  // `kMaxSummed` keeps every tile within this.
constexpr int kUnitBytes = 16;               // A thread copies this much at a time.
constexpr int kRingSlots = 4;  // More would delay a warp's first step behind the others' last.
constexpr int kQuad = 4;       // So many lanes hold one row of an mma.

// A tile's scales or zero points, which a block copies to shared memory.
struct Table {
  const uint8_t* data[2] = {};
  int64_t bytes = 0;  // This is the size of each whole array.
  int row_bytes = 0;
  int offset = 0;  // They start here in shared memory.
  Divisor units;   // Each half of each choice has room for this many.
};

// Each 64 bytes that a warp reads cost it a cache miss, so what the first loads need comes first.
struct Params {
  const int32_t* experts;
  const uint16_t* input;
  Divisor groups;   // Consecutive blocks take the same tile of these groups of choices.
  Divisor choices;  // A group has this many.
  Divisor sharing;  // This many consecutive choices have the same row of `input`.
  Divisor lanes;    // This many threads lie side by side along the weights' contiguous axis.
  Divisor height;
  int second_half;  // The second half starts this many rows after the first.
  int slices;       // This many sets of lanes take turns along the weights' other axis.
  int steps;        // Each of them takes this many turns.
  int trigger;      // At this step, if there is one, the next kernel may start.
  int count, rows, depth;
  const uint8_t* values[2];
  int64_t gap, stride;  // See Ring.
  bool is_last, quantizes;
  uint8_t row_shift, col_shift;  // These are log2 of the rows and columns that share a scale.
  DType scale_type;
  int scale_rows, scale_bytes;
  Table scales, zero_points;
  int inputs_offset;
  // Shared memory has `parts` rows of partial sums, with a column for each row of weights.
  int parts, pitch, sums_offset;
  const uint16_t* biases[2];
  const float* factors[2];
  int factor_rows;
  DType score_type;
  const void* scores;
  uint16_t* out;
  Gate gating;
};

struct Product {
  Params params;
  int blocks, threads, shared_bytes;
};

std::array<Product, 2> products_of(const Layer& layer, int sm_count);

}  // namespace jaxgemm::unsorted
