// A tile's scales and zero points in shared memory. Their rows may have any alignment, so each half
// keeps its addresses modulo 16.
#pragma once

#include "unsorted/ring.cuh"

namespace jaxgemm::unsorted {

JAXGEMM_DEVICE int64_t first_byte(const Params& p, const Table& table, uint32_t expert, int row) {
  return (int64_t{expert} * p.scale_rows + (row >> p.row_shift)) * table.row_bytes;
}

// The whole block starts these copies.
JAXGEMM_DEVICE void copy_table(const Params& p, const Table& table, const Tile& tile) {
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * p.choices.value() * table.units.value(); i += blockDim.x) {
    const auto [part, unit] = table.units.divide(i);
    const uint32_t expert = tile.expert(p, part / 2);
    const int64_t first = first_byte(p, table, expert, tile.first_row + part % 2 * p.second_half);
    const int64_t at = (first & -kUnitBytes) + unit * kUnitBytes;
    if (expert < p.count && at < table.bytes) {
      copy_unit(shared_address(table.offset + i * kUnitBytes), table.data[part % 2] + at,
                min(table.bytes - at, int64_t{kUnitBytes}));
    }
  }
}

// One column of a table, for both halves of one choice.
class TableColumn {
 public:
  JAXGEMM_DEVICE TableColumn(const Params& p, const Table& table, const Tile& tile, int choice,
                             uint32_t expert, int byte)
      : row_bytes_(table.row_bytes) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile.first_row + half * p.second_half;
      offsets_[half] = table.offset + (2 * choice + half) * table.units.value() * kUnitBytes +
                       (first_byte(p, table, expert, row) & (kUnitBytes - 1)) + byte;
    }
  }

  // `row` counts the table's rows from the half's first.
  template <class T>
  JAXGEMM_DEVICE uint32_t read(int half, int row) const {
    return *in_shared<T>(offsets_[half] + row * row_bytes_);
  }

  // Reads a number of any width. The bits above it are those of its neighbours.
  JAXGEMM_DEVICE uint32_t read_low_bits(int half, int row) const {
    const int offset = offsets_[half] + row * row_bytes_;
    return __funnelshift_r(*in_shared<uint32_t>(offset & -4), 0, 8 * offset);
  }

 private:
  int offsets_[2];
  const int row_bytes_;
};

}  // namespace jaxgemm::unsorted
