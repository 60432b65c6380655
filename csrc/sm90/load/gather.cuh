// Gathers the contiguous rows of an operand, which TMA cannot do, on the producer's two idle
// warps.
//
// The operand's part of a stage is 128 shared-memory rows, and each warp copies 64. If the operand
// is K-major, those are half of the tile's rows. Otherwise they are one slab, with a row for each
// element of K.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "epilogue/fragment.cuh"
#include "sm90/schedule/tile_walk.cuh"

namespace jaxgemm::sm90 {

constexpr int kGatheredRows = kCopierWarps * kSlabRows;

template <class Stage, bool kOfB, bool kIsKMajor = false>
class RowGatherer {
 public:
  JAXGEMM_DEVICE RowGatherer(const Params& params, int warp) : params_(params), warp_(warp) {}

  JAXGEMM_DEVICE void load_tile(const TileToLoad& tile) {
    const bool along_k = !kIsKMajor && (kOfB || !params_.a().k_major);
    const int first = along_k ? tile.operand_inner : tile.row;
    const uint32_t count = along_k ? tile.depth_origin + tile.k_range.end * kSlabRows
                                   : max(tile.row_end - tile.row, 0);
    const auto index = [&](int position) {
      return uint32_t(position) < count ? __ldg(params_.gather.indices + first + position) : -1;
    };
    // The lanes that copy a row together hold the indices of all of their rows between them.
    int position = lane_index() % kLanesPerRow * kRowsAtOnce + lane_index() / kLanesPerRow;
    position += along_k ? tile.depth_origin : warp_ * kSlabRows;
    uint32_t byte = lane_index() % kLanesPerRow * 16;
    byte += along_k ? 2u * (kOfB ? tile.col : tile.row) + warp_ * kSmemRowBytes
                    : tile.k_range.begin * kSmemRowBytes;
    int next[] = {index(position), index(position + kWarpSize)};
#pragma unroll 1
    for (int left = tile.k_range.size(); left > 0; --left) {
      const int indices[] = {next[0], next[1]};
      if (along_k) {  // The indices are loaded one k-tile ahead, which hides the wait for them.
        position += kSlabRows;
        next[0] = index(position);
        next[1] = index(position + kWarpSize);
      }
      barriers().empty[cursor_.index].wait(cursor_.phase ^ 1);
      copy_rows(indices, byte);
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&barriers().full[cursor_.index]));
      byte += along_k ? 0 : kSmemRowBytes;
      cursor_.advance(params_.stages);
    }
  }

  JAXGEMM_DEVICE void finish() { cutlass::arch::cp_async_wait<0>(); }

 private:
  static constexpr int kLanesPerRow = kSmemRowBytes / 16, kRowsAtOnce = kWarpSize / kLanesPerRow;

  JAXGEMM_DEVICE void copy_rows(const int (&indices)[2], uint32_t byte) const {
    const GatherParams& p = params_.gather;
    const uint32_t row_limit = byte < p.row_bytes ? p.source_rows : 0;
    const uint32_t slab = cute::cast_smem_ptr_to_uint(shared_memory()) + kHeaderBytes +
                          cursor_.index * Stage::kBytes + kOfB * Stage::kABytes +
                          warp_ * kSlabBytes;
    const char* source = opaque(p.source + byte);
    const int own_row = lane_index() / kLanesPerRow;
    const uint32_t target = slab + swizzled_offset(own_row, lane_index() % kLanesPerRow * 16);
#pragma unroll
    for (int smem_row = 0; smem_row < kSlabRows; smem_row += kRowsAtOnce) {
      const uint32_t picked = __shfl_sync(kAllLanes, indices[smem_row / kWarpSize],
                                          smem_row % kWarpSize / kRowsAtOnce, kLanesPerRow);
      asm volatile(
          "{.reg .pred outside; .reg .b64 source; setp.ge.u32 outside, %2, %3;"
          "mad.wide.u32 source, %2, %4, %1;"
          "cp.async.cg.shared.global.L2::256B [%0], [source], 16, outside;}" ::"r"(
              (target ^ smem_row % 8 * 16) + smem_row * kSmemRowBytes),
          "l"(source), "r"(picked), "r"(row_limit), "r"(p.row_bytes)
          : "memory");
    }
  }

  const Params& params_;
  const int warp_;
  RingCursor cursor_;
};

}  // namespace jaxgemm::sm90
