// Takes a fragment to global memory by way of shared memory.
//
// Each warp works alone, in its own slots, so no barrier holds up the block. TMA drains the slots
// while the warp starts on its next tile. The tensor cores wait for this code, and a lone warp
// spends some 25 cycles on a branch, so the usual path is unrolled and nearly straight.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "epilogue/fragment.cuh"
#include "sm90/store/tma.cuh"

namespace jaxgemm::sm90 {

template <class Shape>
class StagedStore {
 public:
  using Fragment = typename Shape::Fragment;

  JAXGEMM_DEVICE StagedStore(const Params& params, int warp)
      : params_(params),
        slots_(uniform(shared_memory() + params.slots_offset + warp * kPassBytes)) {}

  // Call it before each tile, and before the block ends.
  static JAXGEMM_DEVICE void wait_until_drained() {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

  JAXGEMM_DEVICE void store(const Fragment& accum, int pass, const FragmentPlace& place,
                            int batch_element) const {
    if (pass > 0 && params_.store.passes_share_slots) wait_until_drained();
    uint8_t* slots = slots_ + pass * !params_.store.passes_share_slots * Shape::kConsumers *
                                  kWarpsPerGroup * kPassBytes;
    if (params_.store.dtype == DType::kF32) {
      store_chunks<uint32_t, 0>(accum, slots, place, batch_element);
      wait_until_drained();
      store_chunks<uint32_t, Shape::kSlotsPerPass>(accum, slots, place, batch_element);
    } else {
      store_chunks<uint16_t, 0>(accum, slots, place, batch_element);
    }
  }

 private:
  static constexpr int kPassBytes = Shape::kSlotsPerPass * kSlotBytes;

  template <class Bits, int kFirst>
  JAXGEMM_DEVICE void store_chunks(const Fragment& accum, uint8_t* slots,
                                   const FragmentPlace& place, int batch_element) const {
    constexpr int kCols = kSmemRowBytes / sizeof(Bits);
    constexpr int kCount = std::min(Shape::kSlotsPerPass, ceil_div(Shape::kCols, kCols) - kFirst);
    // A ragged last chunk moves left and writes some columns again: one TMA box then serves every
    // tile width.
    const auto first_col = [](int slot) {
      return min((kFirst + slot) * kCols, Shape::kCols - kCols);
    };
    with_constant(sizeof(Bits) == 2 && params_.store.dtype == DType::kF16, [&](auto f16) {
      constexpr DType kType = sizeof(Bits) == 4 ? DType::kF32 : f16 ? DType::kF16 : DType::kBF16;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        fill<kType>(slots + i * kSlotBytes, &accum[first_col(i) / 2]);
    });

    if constexpr (Shape::kIsSymmetric) return drain_to_diagonal<Bits, kFirst, kCount>(slots, place);
    // TMA stops at the edge of the result, but not at that of a group.
    if (params_.store.use_tma && place.row_end >= min(place.row + kFragmentRows, params_.rows)) {
      cute::tma_store_fence();
      __syncwarp();
      if (cute::elect_one_sync()) {
        const auto target = [&](int slot) {
          return StoreTarget(params_.store, place.batch, place.col + first_col(slot), place.row);
        };
        // TMA's queue is short, and a warp stalls until its copies are in it. So it issues as few
        // as it can.
        constexpr int kWide = wide_slots(Shape::kCols);
        constexpr bool kHasWide = kWide > 1 && (kFirst + kWide) * kCols <= Shape::kCols;
        const bool adds = sizeof(Bits) == 4 && params_.store.adds;
        const bool wide = kHasWide && !adds && place.col + Shape::kCols <= place.col_end;
        if (wide) store_boxes(params_.wide_map, slots, target(0));
#pragma unroll 1
        for (int i = wide ? kWide : 0; i < kCount; ++i) {
          if (adds) {
            add_box(params_.slot_map, slots + i * kSlotBytes, target(i));
          } else {
            store_box(params_.slot_map, slots + i * kSlotBytes, target(i));
          }
        }
        cute::tma_store_arrive();
      }
    } else {
      __syncwarp();
#pragma unroll 1
      for (int i = 0; i < kCount; ++i) {
        copy_by_row<Bits>(slots + i * kSlotBytes, place, place.col + first_col(i), batch_element);
      }
    }
  }

  // TMA takes the slots that lie wholly below the diagonal. What is above it goes nowhere.
  template <class Bits, int kFirst, int kCount>
  JAXGEMM_DEVICE void drain_to_diagonal(uint8_t* slots, const FragmentPlace& place) const {
    constexpr int kCols = kSmemRowBytes / sizeof(Bits);
    const int first_col = place.col + kFirst * kCols;
    const int below = params_.store.use_tma ? min((place.row - first_col) / kCols, kCount) : 0;
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      const auto target = [&](int slot) {
        return StoreTarget(params_.store, place.batch, first_col + slot * kCols, place.row);
      };
      const bool wide = below == wide_slots(Shape::kCols) && params_.store.has_wide_map;
      if (wide) store_boxes(params_.wide_map, slots, target(0));
#pragma unroll 1
      for (int i = 0; i < below && !wide; ++i) {
        store_box(params_.slot_map, slots + i * kSlotBytes, target(i));
      }
      cute::tma_store_arrive();
    }
    __syncwarp();
#pragma unroll 1
    for (int i = max(below, 0); i < kCount && first_col + i * kCols <= place.row; ++i) {
      copy_to_diagonal<Bits>(slots + i * kSlotBytes, place, first_col + i * kCols);
    }
  }

  // Copies a slot up to the end of the 16 x 16 square on the diagonal. The upper half of that
  // square is read from its lower half.
  template <class Bits>
  JAXGEMM_DEVICE void copy_to_diagonal(const uint8_t* slot, const FragmentPlace& place,
                                       int first_col) const {
    const Matrix& out = params_.output.out;
    const int diagonal = place.row - first_col, rows = place.row_end - place.row;
#pragma unroll 1
    for (int col = lane_index();
         col < min(place.col_end - first_col, int{kSmemRowBytes / sizeof(Bits)});
         col += kWarpSize) {
      Bits* target = out.at<Bits>(place.batch, place.row) + first_col + col;
#pragma unroll 8
      for (int row = 0; row < kFragmentRows; ++row, target += out.row_stride) {
        const int offset =
            swizzled_offset(max(row, col - diagonal), min(col, row + diagonal) * sizeof(Bits));
        const Bits value = *reinterpret_cast<const Bits*>(slot + offset);
        if (row < rows) *target = value;
      }
    }
  }

  template <DType kType>
  static JAXGEMM_DEVICE void fill(uint8_t* slot, const float* accum) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kSmemRowBytes / 32; ++i) {
      if constexpr (kType == DType::kF32) {
        const float* s = accum + 4 * i;
        uint8_t* upper = slot + swizzled_offset(lane / 4, 32 * i + lane % 4 * 8);
        *reinterpret_cast<float2*>(upper) = {detached(s[0]), detached(s[1])};
        *reinterpret_cast<float2*>(upper + 8 * kSmemRowBytes) = {detached(s[2]), detached(s[3])};
      } else {
        const float* s = accum + 8 * i;
        uint8_t* smem_row = slot + swizzled_offset(lane % 16, 32 * i + lane / 16 * 16);
        cute::SM90_U32x4_STSM_N::copy(pack_pair<kType>(s[0], s[1]), pack_pair<kType>(s[2], s[3]),
                                      pack_pair<kType>(s[4], s[5]), pack_pair<kType>(s[6], s[7]),
                                      *reinterpret_cast<cute::uint128_t*>(smem_row));
      }
    }
  }

  // This is for results whose rows are not aligned to 16 bytes, and for storing only some of the
  // rows.
  template <class Bits>
  JAXGEMM_DEVICE void copy_by_row(uint8_t* slot, const FragmentPlace& place, int first_col,
                                  int batch_element) const {
    const Matrix& out = params_.output.out;
    uint32_t rows = (1u << min(place.row_end - place.row, kFragmentRows)) - 1;
    if (params_.row_mask) {
      rows &= params_.row_mask.word(batch_element, place.row) >> place.row % RowMask::kRowsPerWord;
    }
#pragma unroll
    for (int part = 0; part < kSmemRowBytes / sizeof(Bits); part += kWarpSize) {
      const int col = part + lane_index();
      const uint32_t stored = first_col + col < place.col_end ? rows : 0;
      Bits* target = out.at<Bits>(place.batch, place.row) + first_col + col;
#pragma unroll 1
      for (int first = 0; first < kFragmentRows; first += 8) {
        Bits values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          values[i] = *reinterpret_cast<Bits*>(slot + first * kSmemRowBytes +
                                               swizzled_offset(i, col * sizeof(Bits)));
        }
#pragma unroll
        for (int i = 0; i < 8; ++i, target += out.row_stride) {
          if (stored >> first & 1 << i) *target = values[i];
        }
      }
    }
  }

  const Params& params_;
  uint8_t* const slots_;
};

}  // namespace jaxgemm::sm90
