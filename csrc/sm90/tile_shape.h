// The geometry that the producer, the mainloops and the epilogue agree on.
#pragma once

#include <algorithm>

#include "common/warp.h"
#include "product/gemm.h"

namespace jaxgemm::sm90 {

constexpr int kWarpsPerGroup = 4;
constexpr int kGroupSize = kWarpSize * kWarpsPerGroup;

// One wgmma makes 64 rows; each of its four warps holds a fragment of 16.
constexpr int kMmaRows = 64;
constexpr int kWarpRows = kMmaRows / kWarpsPerGroup;

// Shared memory holds lines of 128 bytes, the widest that TMA and wgmma can swizzle. Four wgmmas
// consume one line of K from each row.
constexpr int kLineBytes = 128;
constexpr int kMmasPerLine = 4;

// The swizzle permutes a line's 16-byte units by the line's number.
JAXGEMM_HOST_DEVICE constexpr int swizzled_offset(unsigned line, unsigned byte) {
  return line * kLineBytes + (byte ^ line % 8 * 16);
}

// wgmma descriptors count shared memory in units of 16 bytes.
constexpr int kDescriptorUnit = 16;

// An operand whose rows are contiguous (MN-major) arrives in square slabs instead: a line holds
// some rows, and there is a line for each of the step's elements of K. This many, at 16 bits.
constexpr int kSlabRows = 64;
constexpr int kSlabBytes = kSlabRows * kLineBytes;

// The result leaves through slots of one line for each row of a fragment.
constexpr int kSlotBytes = kWarpRows * kLineBytes;

// How many slots one copy drains, away from the result's right edge: those that 16 bits fill.
JAXGEMM_HOST_DEVICE constexpr int wide_slots(int tile_cols) { return 2 * tile_cols / kLineBytes; }

constexpr int kMaxStages = 12;
constexpr int kMaxClusterSize = 8;

// An SM has 228 KB, of which the system keeps 1 KB for each block.
constexpr int shared_bytes_per_block(int blocks_per_sm) { return (228 / blocks_per_sm - 1) * 1024; }

// A swapped kernel gives B to wgmma's 64-row side, and so computes the transpose of its tile.
// "Down" and "across" are the directions in what wgmma computes.
template <int kTileRows, int kTileCols, bool kSwapsOperands = false, int kStepSlices = 1,
          int kTileTeams = 1>
struct TileShape {
  static constexpr int kRows = kTileRows;
  static constexpr int kCols = kTileCols;
  static constexpr bool kSwapped = kSwapsOperands;
  static constexpr int kDown = kSwapped ? kCols : kRows;
  static constexpr int kAcross = kSwapped ? kRows : kCols;
  static_assert(kDown % kMmaRows == 0 && kDown <= 256);
  static_assert(kAcross % 16 == 0 && kAcross <= 256 && (kSwapped || kAcross >= 64));

  // Consumer warpgroups lie one above another. Four would get too few registers, so in a tile 256
  // high two make two passes each. In ping-pong, each has a tile of its own.
  static constexpr int kTeams = kTileTeams;
  static constexpr int kPasses = kTeams > 1 ? kDown / kMmaRows : kDown == 256 && !kSwapped ? 2 : 1;
  static constexpr int kTileWarps = kDown / (kWarpRows * kPasses);
  static constexpr int kSlices = kStepSlices;  // See slices.cuh.
  static constexpr int kConsumers = kTeams * kSlices * kTileWarps / kWarpsPerGroup;
  static constexpr int kThreads = (kConsumers + 1) * kGroupSize;
  static constexpr int kMaxBlocksPerSm = kConsumers == 1 ? 2 : 1;

  // The producer gives up registers so that the consumers can share the rest of the SM's 64K.
  static constexpr int kProducerRegisters = kConsumers * kMaxBlocksPerSm > 2 ? 32 : 40;
  static constexpr int kRegistersAtLaunch = 65536 / (kMaxBlocksPerSm * kThreads) / 8 * 8;
  static constexpr JAXGEMM_HOST_DEVICE int consumer_registers(int producer) {
    return (kRegistersAtLaunch * (kConsumers + 1) - producer) / kConsumers / 8 * 8;
  }

  static constexpr bool kIsConditional = false;  // Whether it takes a GemmProblem's `condition`.
  static constexpr Gather::Side kGathers = Gather::Side::kNone;
  static constexpr bool kTakesGroupsOfBlocks = false;

  // See store/layer_steps.cuh.
  static constexpr LayerStep::Kind kLayerStep = LayerStep::Kind::kNone;
  static constexpr int kWeights = 1;
  static constexpr bool kDefers = false;

  using Fragment = float[kAcross / 2];
  using Accumulator = Fragment[kPasses];

  // Enough for a whole tile of 16-bit results to drain behind the next one's mainloop.
  static constexpr bool kHasSlots = !kSwapped;
  static constexpr int kSlotsPerPass = kSwapped ? 0 : ceil_div(2 * kAcross, kLineBytes);
  static constexpr int kStoreBytes =
      kSlices > 1 ? kSlices * kRows * kCols * int{sizeof(float)}
                  : kTeams * kTileWarps * kPasses * kSlotsPerPass * kSlotBytes;

  static JAXGEMM_HOST_DEVICE int slice_of(int warp) { return kSlices > 1 ? warp / kTileWarps : 0; }

  // Where, within the tile, a consumer warp's warpgroup starts, and its fragment in one pass.
  static JAXGEMM_HOST_DEVICE int warpgroup_down(int warp) {
    if (kTeams > 1) return 0;
    return (warp - slice_of(warp) * kTileWarps) / kWarpsPerGroup * kPasses * kMmaRows;
  }

  static JAXGEMM_HOST_DEVICE int fragment_down(int warp, int pass) {
    return warpgroup_down(warp) + pass * kMmaRows + warp % kWarpsPerGroup * kWarpRows;
  }
};

}  // namespace jaxgemm::sm90
