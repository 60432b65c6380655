// Where a tile lies in global memory, and where its elements lie in shared memory.
#pragma once

#include "einsum/params.h"

namespace jaxgemm::einsum {

JAXGEMM_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(16) uint8_t bytes[];
  return bytes;
}

JAXGEMM_DEVICE const uint32_t* table(const Params& p, int which) {
  return reinterpret_cast<const uint32_t*>(shared_memory()) + p.tables[which].first_entry;
}

JAXGEMM_DEVICE uint32_t low(uint32_t entry) { return entry & 0xFFFF; }
JAXGEMM_DEVICE uint32_t high(uint32_t entry) { return entry >> 16; }

// Each warp's entries are of one table, so small tables are filled side by side.
template <class Core>
JAXGEMM_DEVICE void fill_tables(const Params& p) {
  int which = 0;
#pragma unroll 1
  for (int entry = threadIdx.x; entry < p.table_entries; entry += blockDim.x) {
    while (which + 1 < kTables && entry >= p.tables[which + 1].first_entry) ++which;
    const TableParams& t = p.tables[which];
    int index = entry - t.first_entry;
    index = min(which == kDepth ? Core::depth_at(index) : index, t.entries - 1);
    uint32_t sum = 0;
#pragma unroll 1
    for (int i = t.first_digit; i < t.end_digit; ++i) {
      const auto [rest, digit] = p.digits[i].radix.divide(index);
      sum += digit * p.digits[i].stride;
      index = rest;
    }
    reinterpret_cast<uint32_t*>(shared_memory())[entry] = sum;
  }
}

// A block's way through its tiles. The blocks that share a sum take turns at its tiles of K.
struct Walk {
  int item, tile, part, k_tile;

  JAXGEMM_DEVICE explicit Walk(const Params& p) { start(p, blockIdx.x); }

  JAXGEMM_DEVICE bool is_over(const Params& p) const { return part >= p.parts; }
  JAXGEMM_DEVICE bool ends_sum(const Params& p) const { return k_tile + p.parts >= p.k_tiles; }

  JAXGEMM_DEVICE void advance(const Params& p) {
    if (ends_sum(p)) return start(p, item + gridDim.x);
    k_tile += p.parts;
  }

 private:
  JAXGEMM_DEVICE void start(const Params& p, int next) {
    const auto [quotient, remainder] = p.tiles.divide(item = next);
    tile = remainder;
    k_tile = part = quotient;
  }
};

// Each lane knows one axis, so a warp finds a tile's corner in a dozen instructions.
class Corners {
 public:
  JAXGEMM_DEVICE explicit Corners(const Params& p) : axis_(p.axes[lane_index() % kMaxAxes]) {
    if (lane_index() >= kMaxAxes) axis_.last_start = 0;
  }

  template <Array kArray>
  JAXGEMM_DEVICE uint32_t offset(const Walk& walk) const {
    const int index = axis_.place.of(axis_.strides[kOut] ? walk.tile : walk.k_tile);
    const uint32_t start = min(index * axis_.tile, axis_.last_start);
    return __reduce_add_sync(kAllLanes, start * axis_.strides[kArray]);
  }

 private:
  GridAxis axis_;
};

}  // namespace jaxgemm::einsum
