// Gathers the lines of a 16-bit operand, which TMA cannot, on the producer's two idle warps.
//
// The operand's part of a stage is 128 lines, and each warp copies 64: half of the tile's rows if
// the operand is K-major, or else one slab, whose lines run along K.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "epilogue/fragment.cuh"
#include "sm90/schedule/tile_walk.cuh"

namespace jaxgemm::sm90 {

constexpr int kGatheredRows = kCopierWarps * kSlabRows;

template <class Stage, bool kOfB>
class LineGatherer {
 public:
  JAXGEMM_DEVICE LineGatherer(const Params& params, int warp) : params_(params), warp_(warp) {}

  JAXGEMM_DEVICE void load_tile(const TileToLoad& tile) {
    const bool along_k = kOfB || !params_.a().k_major;
    const int first = along_k ? tile.operand_inner : tile.row;
    const uint32_t count =
        along_k ? tile.depth_origin + tile.steps.end * kSlabRows : max(tile.row_end - tile.row, 0);
    const auto index = [&](int position) {
      return uint32_t(position) < count ? __ldg(params_.gather.indices + first + position) : -1;
    };
    // The lanes that copy a line together hold the indices of all of their lines.
    int position = lane_index() % kLanesPerLine * kLinesAtOnce + lane_index() / kLanesPerLine;
    position += along_k ? tile.depth_origin : warp_ * kSlabRows;
    uint32_t byte = lane_index() % kLanesPerLine * 16;
    byte += along_k ? 2u * (kOfB ? tile.col : tile.row) + warp_ * kLineBytes
                    : tile.steps.begin * kLineBytes;
    int next[] = {index(position), index(position + kWarpSize)};
#pragma unroll 1
    for (int left = tile.steps.size(); left > 0; --left) {
      const int indices[] = {next[0], next[1]};
      if (along_k) {  // A step ahead, which hides the wait for them.
        position += kSlabRows;
        next[0] = index(position);
        next[1] = index(position + kWarpSize);
      }
      barriers().empty[cursor_.index].wait(cursor_.phase ^ 1);
      copy_lines(indices, byte);
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&barriers().full[cursor_.index]));
      byte += along_k ? 0 : kLineBytes;
      cursor_.advance(params_.stages);
    }
  }

  JAXGEMM_DEVICE void finish() { cutlass::arch::cp_async_wait<0>(); }

 private:
  static constexpr int kLanesPerLine = kLineBytes / 16, kLinesAtOnce = kWarpSize / kLanesPerLine;

  JAXGEMM_DEVICE void copy_lines(const int (&indices)[2], uint32_t byte) const {
    const GatherParams& p = params_.gather;
    const uint32_t lines = byte < p.line_bytes ? p.source_lines : 0;
    const uint32_t slab = cute::cast_smem_ptr_to_uint(shared_memory()) + kHeaderBytes +
                          cursor_.index * Stage::kBytes + kOfB * Stage::kABytes +
                          warp_ * kSlabBytes;
    const char* source = opaque(p.source + byte);
    const int own_line = lane_index() / kLanesPerLine;
    const uint32_t target = slab + swizzled_offset(own_line, lane_index() % kLanesPerLine * 16);
#pragma unroll
    for (int line = 0; line < kSlabRows; line += kLinesAtOnce) {
      const uint32_t picked = __shfl_sync(kAllLanes, indices[line / kWarpSize],
                                          line % kWarpSize / kLinesAtOnce, kLanesPerLine);
      asm volatile(
          "{.reg .pred outside; .reg .b64 source; setp.ge.u32 outside, %2, %3;"
          "mad.wide.u32 source, %2, %4, %1;"
          "cp.async.cg.shared.global.L2::256B [%0], [source], 16, outside;}" ::"r"(
              (target ^ line % 8 * 16) + line * kLineBytes),
          "l"(source), "r"(picked), "r"(lines), "r"(p.line_bytes)
          : "memory");
    }
  }

  const Params& params_;
  const int warp_;
  RingCursor cursor_;
};

}  // namespace jaxgemm::sm90
