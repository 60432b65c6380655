// The geometry that the producer, the mainloops and the epilogue agree on.
#pragma once

#include "common/arithmetic.h"

namespace jaxgemm::sm90 {

constexpr int kWarpSize = 32;
constexpr int kWarpsPerGroup = 4;
constexpr int kGroupSize = kWarpSize * kWarpsPerGroup;

// One wgmma makes 64 rows; each of its four warps holds a fragment of 16.
constexpr int kMmaRows = 64;
constexpr int kFragmentRows = 16;

// Shared memory holds lines of 128 bytes, the widest that TMA and wgmma can swizzle. One step of
// the mainloop consumes one line of K from each row, in four wgmmas.
constexpr int kLineBytes = 128;
constexpr int kMmasPerStep = 4;

// wgmma descriptors count shared memory in units of 16 bytes.
constexpr int kDescriptorUnit = 16;

// A 16-bit operand whose rows are contiguous (MN-major) arrives in square slabs instead: a line
// holds 64 rows, and there is a line for each of the step's 64 elements of K.
constexpr int kSlabRows = 64;
constexpr int kSlabBytes = kSlabRows * kLineBytes;

// The result leaves through slots of one line for each row of a fragment.
constexpr int kSlotBytes = kFragmentRows * kLineBytes;
constexpr int kMaxStoreSlots = 4;

constexpr int kMaxStages = 16;
constexpr int kMaxClusterSize = 8;

// An SM has 228 KB, of which the system keeps 1 KB for each block.
constexpr int shared_bytes_per_block(int blocks_per_sm) { return (228 / blocks_per_sm - 1) * 1024; }

template <int kTileRows, int kTileCols>
struct TileShape {
  static_assert(kTileRows % kMmaRows == 0 && kTileRows <= 256);
  static_assert(kTileCols % 16 == 0 && kTileCols >= 64 && kTileCols <= 256);

  static constexpr int kRows = kTileRows;
  static constexpr int kCols = kTileCols;

  // Consumer warpgroups split the rows. Four would get too few registers, so in a tile of 256
  // rows two make two passes each.
  static constexpr int kRowPasses = kRows == 256 ? 2 : 1;
  static constexpr int kConsumers = kRows / (kMmaRows * kRowPasses);
  static constexpr int kConsumerWarps = kConsumers * kWarpsPerGroup;
  static constexpr int kThreads = (kConsumers + 1) * kGroupSize;
  static constexpr int kMaxBlocksPerSm = kConsumers == 1 ? 2 : 1;

  // The producer gives up registers so that the consumers can share the rest of the SM's 64K.
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40;
  static constexpr int kConsumerRegisters = kConsumers == 1 ? 216 : kConsumers == 2 ? 232 : 160;

  using Fragment = float[kCols / 2];
  using Accumulator = Fragment[kRowPasses];

  // The first row, within the tile, of a consumer warp's warpgroup.
  static JAXGEMM_HOST_DEVICE int first_row(int warp) {
    return warp / kWarpsPerGroup * kRowPasses * kMmaRows;
  }

  // The first row, within the tile, of what a consumer warp holds after one pass.
  static JAXGEMM_HOST_DEVICE int fragment_row(int warp, int pass) {
    return first_row(warp) + pass * kMmaRows + warp % kWarpsPerGroup * kFragmentRows;
  }
};

}  // namespace jaxgemm::sm90
