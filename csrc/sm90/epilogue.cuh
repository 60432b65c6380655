// Takes a warp's float32 fragment to the result.
//
// Each warp works alone, through its own ring of slots, so no barrier holds up the block. A chunk
// of the fragment is converted into a slot, and TMA drains the slot while the warp moves on.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "sm90/block.cuh"

namespace jaxgemm::sm90 {

template <int kCols>
class Epilogue {
 public:
  using Fragment = float[kCols / 2];

  JAXGEMM_DEVICE Epilogue(const Params& params, int warp)
      : params_(params.epilogue),
        slots_(shared_memory() + params.slots_offset + warp * params_.slots * kSlotBytes) {}

  // `origin` is that of the fragment, which starts inside the result's rows.
  JAXGEMM_DEVICE void store(Fragment& sums, const TileOrigin& origin) {
    if (params_.a_factors || params_.b_factors) apply_factors(sums, origin);
    switch (params_.out.dtype) {
      case DType::kBF16:
        return store_as<DType::kBF16>(sums, origin);
      case DType::kF16:
        return store_as<DType::kF16>(sums, origin);
      default:
        return store_as<DType::kF32>(sums, origin);
    }
  }

  // Shared memory must outlive the copies that read it.
  JAXGEMM_DEVICE void finish() const {
    if (lane_index() == 0) cute::tma_store_wait<0>();
    __syncwarp();
  }

 private:
  // The two factors meet first: either alone may take a sum out of float32's range.
  JAXGEMM_DEVICE void apply_factors(Fragment& sums, const TileOrigin& origin) const {
    const auto reader = [&](const Matrix& factors) {
      const float* first = factors.at<const float>(origin.batch);
      return [&factors, first](int row) {
        return factors ? __ldg(first + min(row, factors.rows - 1) * factors.row_stride) : 1.0f;
      };
    };
    const auto row_factor = reader(params_.a_factors), col_factor = reader(params_.b_factors);
    const int row = origin.row + lane_index() / 4, col = origin.col + lane_index() % 4 * 2;
    const float upper = row_factor(row), lower = row_factor(row + 8);
#pragma unroll
    for (int i = 0; i < kCols / 8; ++i) {
      const float left = col_factor(col + 8 * i), right = col_factor(col + 8 * i + 1);
      sums[4 * i] *= upper * left;
      sums[4 * i + 1] *= upper * right;
      sums[4 * i + 2] *= lower * left;
      sums[4 * i + 3] *= lower * right;
    }
  }

  template <DType kType>
  JAXGEMM_DEVICE void store_as(const Fragment& sums, const TileOrigin& origin) {
    using Bits = std::conditional_t<kType == DType::kF32, uint32_t, uint16_t>;
    constexpr int kChunkCols = kLineBytes / sizeof(Bits);
#pragma unroll
    for (int chunk = 0; chunk < ceil_div(kCols, kChunkCols); ++chunk) {
      // A ragged last chunk moves left and writes some columns again: one TMA box then serves
      // every tile width.
      const int first = min(chunk * kChunkCols, kCols - kChunkCols);
      if (origin.col + chunk * kChunkCols >= params_.out.cols) break;
      uint8_t* slot = acquire_slot();
      fill<kType>(slot, &sums[first / 2]);
      if (params_.use_tma) {
        copy_with_tma(slot, origin, origin.col + first);
      } else {
        copy_by_row<Bits>(slot, origin, origin.col + first);
      }
    }
  }

  JAXGEMM_DEVICE uint8_t* acquire_slot() {
    static_assert(kMaxStoreSlots == 4);
    // The count is an immediate. Only lane 0 has copies in flight; the others pass at once.
    if (params_.slots == 4) {
      cute::tma_store_wait<3>();
    } else if (params_.slots > 1) {
      cute::tma_store_wait<1>();
    } else {
      cute::tma_store_wait<0>();
    }
    __syncwarp();
    cursor_.advance(params_.slots);
    return slots_ + cursor_.index * kSlotBytes;
  }

  // The 128-byte swizzle: a row's 16-byte units are permuted by the row's number.
  static JAXGEMM_DEVICE uint8_t* swizzled(uint8_t* slot, int row, int byte) {
    return slot + row * kLineBytes + (byte ^ row % 8 * 16);
  }

  template <DType kType>
  static JAXGEMM_DEVICE void fill(uint8_t* slot, const float* sums) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kLineBytes / 32; ++i) {
      if constexpr (kType == DType::kF32) {
        const float* s = sums + 4 * i;
        uint8_t* upper = swizzled(slot, lane / 4, 32 * i + lane % 4 * 8);
        *reinterpret_cast<float2*>(upper) = {s[0], s[1]};
        *reinterpret_cast<float2*>(upper + 8 * kLineBytes) = {s[2], s[3]};
      } else {
        const float* s = sums + 8 * i;
        uint8_t* line = swizzled(slot, lane % 16, 32 * i + lane / 16 * 16);
        cute::SM90_U32x4_STSM_N::copy(pack_pair<kType>(s[0], s[1]), pack_pair<kType>(s[2], s[3]),
                                      pack_pair<kType>(s[4], s[5]), pack_pair<kType>(s[6], s[7]),
                                      *reinterpret_cast<cute::uint128_t*>(line));
      }
    }
  }

  JAXGEMM_DEVICE void copy_with_tma(uint8_t* slot, const TileOrigin& origin, int col) const {
    cute::tma_store_fence();
    __syncwarp();
    if (lane_index() == 0) {
      cute::SM90_TMA_STORE_4D::copy(&params_.map, slot, col, origin.row, origin.batch.inner,
                                    origin.batch.outer);
      cute::tma_store_arrive();
    }
  }

  // For results whose rows are not 16-byte aligned, and for storing only some of the rows.
  template <class Bits>
  JAXGEMM_DEVICE void copy_by_row(uint8_t* slot, const TileOrigin& origin, int first_col) const {
    const Matrix& out = params_.out;
    uint32_t rows = (1u << min(out.rows - origin.row, kFragmentRows)) - 1;
    if (params_.row_mask) {
      rows &=
          params_.row_mask.word(origin.member, origin.row) >> origin.row % RowMask::kRowsPerWord;
    }
    __syncwarp();
    Bits* target = out.at<Bits>(origin.batch, origin.row) + first_col;
#pragma unroll 4
    for (int row = 0; row < kFragmentRows; ++row, target += out.row_stride) {
#pragma unroll
      for (int part = 0; part < kLineBytes / sizeof(Bits) / kWarpSize; ++part) {
        const int col = part * kWarpSize + lane_index();
        const Bits value = *reinterpret_cast<Bits*>(swizzled(slot, row, col * sizeof(Bits)));
        if ((rows >> row & 1) && first_col + col < out.cols) __stwb(target + col, value);
      }
    }
  }

  const EpilogueParams& params_;
  uint8_t* const slots_;
  RingCursor cursor_;
};

}  // namespace jaxgemm::sm90
