// Takes pieces of several results to global memory, through a warp's own slots, in turn.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "epilogue/fragment.cuh"
#include "sm90/store/tma.cuh"

namespace jaxgemm::sm90 {

class SlotRing {
 public:
  static constexpr int kSlots = 4;
  // One slot holds this many bf16 columns, and this many pairs from each thread.
  static constexpr int kCols = kSmemRowBytes / 2, kPairs = kCols / 4;

  JAXGEMM_DEVICE SlotRing(const Params& params, int warp)
      : params_(params),
        first_(uniform(shared_memory() + params.slots_offset + warp * kSlots * kSlotBytes)) {}

  // `pairs` are a thread's next bf16 numbers, in the order of its accumulators.
  static JAXGEMM_DEVICE void fill(uint8_t* slot, const uint32_t* pairs) {
#pragma unroll
    for (int i = 0; i < kPairs / 4; ++i) {
      uint8_t* smem_row =
          slot + swizzled_offset(lane_index() % 16, 32 * i + lane_index() / 16 * 16);
      const uint32_t* four = pairs + 4 * i;
      cute::SM90_U32x4_STSM_N::copy(four[0], four[1], four[2], four[3],
                                    *reinterpret_cast<cute::uint128_t*>(smem_row));
    }
  }

  // Does what `fill` does for twice as many numbers of 8 bits, of which `pair(i)` gives two.
  template <class F>
  static JAXGEMM_DEVICE void fill_bytes(uint8_t* slot, F&& pair, int lane = lane_index()) {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const int offset = swizzled_offset(lane / 4, i / 2 * 8 + lane % 4 * 2);
      *reinterpret_cast<uint16_t*>(slot + i % 2 * 8 * kSmemRowBytes + offset) = pair(i);
    }
  }

  JAXGEMM_DEVICE uint8_t* slot(int index) const { return first_ + index * kSlotBytes; }

  JAXGEMM_DEVICE void put(const uint32_t* pairs, const CUtensorMap& map, const Matrix& m,
                          const FragmentPlace& place, int across) {
    uint8_t* slot = acquire();
    fill(slot, pairs);
    send<2>(slot, map, m, place, across);
  }

  template <class F>
  JAXGEMM_DEVICE void put_bytes(F&& pair, const CUtensorMap& map, const Matrix& m,
                                const FragmentPlace& place) {
    uint8_t* slot = acquire();
    fill_bytes(slot, pair);
    send<1>(slot, map, m, place, 0);
  }

 private:
  JAXGEMM_DEVICE uint8_t* acquire() {
    cute::tma_store_wait<kSlots - 1>();
    __syncwarp();
    return slot(count_++ % kSlots);
  }

  // Every slot ends a group of copies, so that `acquire` can count them.
  template <int kBytes>
  JAXGEMM_DEVICE void send(const uint8_t* slot, const CUtensorMap& map, const Matrix& m,
                           const FragmentPlace& place, int across) const {
    const int col = place.col + across;
    // TMA stops at the edge of the result, but not at that of a group.
    const bool is_whole = place.row_end >= min(place.row + kFragmentRows, params_.rows);
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      if (is_whole) store_box(map, slot, {params_.store, place.batch, col, place.row});
      cute::tma_store_arrive();
    }
    __syncwarp();
    if (is_whole) return;
    // The lane is made opaque, or every call's addresses would be computed ahead, and held in
    // registers.
    const uint32_t lane = opaque(lane_index());
    const int byte = lane % 8 * 16;
    if (col + byte / kBytes >= place.col_end) return;
    auto* target =
        static_cast<uint8_t*>(m.data) + byte + kBytes * (col + place.batch.outer * m.outer_stride);
#pragma unroll 1
    for (int row = lane / 8; row < place.row_end - place.row; row += 4) {
      *reinterpret_cast<uint4*>(target + (place.row + row) * m.row_stride * kBytes) =
          *reinterpret_cast<const uint4*>(slot + swizzled_offset(row, byte));
    }
  }

  const Params& params_;
  uint8_t* const first_;
  uint32_t count_ = 0;
};

}  // namespace jaxgemm::sm90
