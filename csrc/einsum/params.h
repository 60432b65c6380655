// An einsum as its kernel sees it.
#pragma once

#include "common/warp.h"
#include "einsum/einsum.h"

namespace jaxgemm::einsum {

constexpr int kMaxThreads = 512, kMaxStages = 4;
constexpr int kMaxSharedBytes = 227 * 1024;

// The tables, in shared memory. An entry of the first four holds two offsets of 16 bits: a row's in
// A and in the result, a column's in B and in the result, and the others' in A and in B. Then each
// array has two tables, of where its runs start in global and in shared memory.
enum Table { kRows, kCols, kDepth, kBatch, kBatchOfOut, kRuns, kTables = kRuns + 2 * kArrays };

// A table's entry is the sum of its index's digits, each times a stride.
struct Digit {
  Divisor radix;
  uint32_t stride;
};

struct TableParams {
  int first_entry, entries;  // The last entry is repeated up to a multiple of a warp.
  int first_digit, end_digit;
};

// One digit of a number in a mixed radix.
struct Place {
  Divisor weight, radix;

  JAXGEMM_HOST_DEVICE int of(int number) const {
    return radix.divide(weight.divide(number).quotient).remainder;
  }
};

// The same for a job's number, which is so small that three multiplications find the digit.
struct JobPlace {
  uint32_t own, next;  // These are 2^31 over this digit's weight and the next one's, rounded up.
  int radix;

#ifdef __CUDACC__
  JAXGEMM_DEVICE int of(int number) const {
    return __umulhi(2 * number, own) - __umulhi(2 * number, next) * radix;
  }
#endif
};

struct GridAxis {
  Place place;  // It is a digit of the tile of K if the result lacks this axis, else of the tile.
  int tile, last_start;  // A last tile that would cross the edge moves back, and overlaps another.
  uint32_t strides[kArrays];
};

struct ArrayParams {
  void* data;
  int width;    // A thread copies this many elements at once.
  int vectors;  // A tile has this many such copies.
  Divisor vectors_per_run;
  int offset;  // Its first buffer starts at this byte of shared memory.
  // The next stage, or the result's next slice, lies this many bytes on. An operand whose tile
  // never changes has 0, and is loaded once.
  int pitch;
};

struct Params {
  int table_entries, stages;
  TableParams tables[kTables];
  ArrayParams arrays[kArrays];
  Divisor tiles;
  int k_tiles, parts;
  uint32_t part_stride;
  bool narrows;  // The result has the operands' type, and not the accumulator's.
  int jobs;      // A job is one core's share of a tile. These four are the digits of its number.
  JobPlace batch, row_group, col_group, slice;
  GridAxis axes[kMaxAxes];
  Digit digits[(2 + 2 * kArrays) * kMaxAxes];
  int shared_bytes;
};

// Throws unless every access of the kernel stays inside its array and its shared memory.
Params make_params(const Problem& problem);

}  // namespace jaxgemm::einsum
