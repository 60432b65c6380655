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

// Shared memory holds rows of 128 bytes, the widest that TMA and wgmma can swizzle. A K-major
// operand has one for each of its own rows, and four wgmmas consume it.
constexpr int kSmemRowBytes = 128;
constexpr int kMmasPerSmemRow = 4;

// The swizzle permutes the 16-byte units of a shared-memory row by the row's index.
JAXGEMM_HOST_DEVICE constexpr int swizzled_offset(unsigned smem_row, unsigned byte) {
  return smem_row * kSmemRowBytes + (byte ^ smem_row % 8 * 16);
}

// wgmma descriptors count shared memory in units of 16 bytes.
constexpr int kDescriptorUnit = 16;

// An MN-major operand arrives in square slabs instead. A slab has one shared-memory row for each
// element of K in the k-tile, and each of those spans this many 16-bit rows of the operand.
constexpr int kSlabRows = 64;
constexpr int kSlabBytes = kSlabRows * kSmemRowBytes;

// The result leaves through slots, which have one shared-memory row for each row of a fragment.
constexpr int kSlotBytes = kWarpRows * kSmemRowBytes;

// Away from the result's right edge, one copy drains this many slots: all that a 16-bit tile fills.
JAXGEMM_HOST_DEVICE constexpr int wide_slots(int tile_cols) {
  return 2 * tile_cols / kSmemRowBytes;
}

constexpr int kMaxStages = 12;
constexpr int kMaxClusterSize = 8;

// An SM has 228 KB, of which the system keeps 1 KB for each block.
constexpr int shared_bytes_per_block(int blocks_per_sm) { return (228 / blocks_per_sm - 1) * 1024; }

// A swapped kernel gives B to wgmma's 64-row side, and so computes the transpose of its tile.
// "Down" and "across" are the directions in what wgmma computes.
template <int kTileRows, int kTileCols, bool kSwapsOperands = false, int kSlicesOfK = 1,
          int kConsumersInTurn = 1>
struct TileShape {
  static constexpr int kRows = kTileRows;
  static constexpr int kCols = kTileCols;
  static constexpr bool kSwapped = kSwapsOperands;
  static constexpr int kDown = kSwapped ? kCols : kRows;
  static constexpr int kAcross = kSwapped ? kRows : kCols;
  static_assert(kDown % kMmaRows == 0 && kDown <= 256);
  static_assert(kAcross % 16 == 0 && kAcross <= 256 && (kSwapped || kAcross >= 64));

  // Consumer warpgroups lie one above another. Four would get too few registers, so in a tile of
  // 256 rows there are two, which make two passes each. In ping-pong, each has a tile of its own.
  static constexpr int kPingPongConsumers = kConsumersInTurn;
  static constexpr int kPasses = kPingPongConsumers > 1      ? kDown / kMmaRows
                                 : kDown == 256 && !kSwapped ? 2
                                                             : 1;
  static constexpr int kTileWarps = kDown / (kWarpRows * kPasses);
  static constexpr int kSlices = kSlicesOfK;  // See slices.cuh.
  static constexpr int kConsumers = kPingPongConsumers * kSlices * kTileWarps / kWarpsPerGroup;
  static constexpr int kThreads = (kConsumers + 1) * kGroupSize;
  static constexpr int kMaxBlocksPerSm = kConsumers == 1 ? 2 : 1;

  // The producer gives up registers so that the consumers can share the rest of the SM's 64K.
  static constexpr int kProducerRegisters = kConsumers * kMaxBlocksPerSm > 2 ? 32 : 40;
  static constexpr int kRegistersAtLaunch = 65536 / (kMaxBlocksPerSm * kThreads) / 8 * 8;
  static constexpr JAXGEMM_HOST_DEVICE int consumer_registers(int producer) {
    return (kRegistersAtLaunch * (kConsumers + 1) - producer) / kConsumers / 8 * 8;
  }

  static constexpr bool kIsConditional = false;     // Whether it takes a GemmProblem's `condition`.
  static constexpr bool kIsSymmetric = false;       // See store/mirroring.cuh.
  static constexpr bool kHasMirrorCopiers = false;  // See store/mirror_copier.cuh.
  static constexpr Gather::Side kGathers = Gather::Side::kNone;
  static constexpr bool kTakesGroupsOfBlocks = false;
  static constexpr int kOperandParts = 0;     // See mainloop/split.cuh.
  static constexpr bool kIsStreamK = false;   // See schedule/stream_k.h.
  static constexpr bool kWalksByGpc = false;  // See schedule/gpc_order.h.
  static constexpr bool kPaces = false;       // See store/paced.cuh.

  // store/layer_steps.cuh overrides these.
  static constexpr LayerStep::Kind kLayerStep = LayerStep::Kind::kNone;
  static constexpr int kWeights = 1;
  static constexpr bool kDefers = false;

  using Fragment = float[kAcross / 2];
  using Accumulator = Fragment[kPasses];

  // There are enough slots for a whole tile of 16-bit results to drain during the next one's
  // mainloop.
  static constexpr bool kHasSlots = !kSwapped;
  static constexpr int kSlotsPerPass = kSwapped ? 0 : ceil_div(2 * kAcross, kSmemRowBytes);
  static constexpr int kStoreBytes =
      kSlices > 1 ? kSlices * kRows * kCols * int{sizeof(float)}
                  : kPingPongConsumers * kTileWarps * kPasses * kSlotsPerPass * kSlotBytes;

  static JAXGEMM_HOST_DEVICE int slice_of(int warp) { return kSlices > 1 ? warp / kTileWarps : 0; }

  // These give the row within the tile where a consumer warp's warpgroup starts, and where its
  // fragment does in one pass.
  static JAXGEMM_HOST_DEVICE int warpgroup_down(int warp) {
    if (kPingPongConsumers > 1) return 0;
    return (warp - slice_of(warp) * kTileWarps) / kWarpsPerGroup * kPasses * kMmaRows;
  }

  static JAXGEMM_HOST_DEVICE int fragment_down(int warp, int pass) {
    return warpgroup_down(warp) + pass * kMmaRows + warp % kWarpsPerGroup * kWarpRows;
  }
};

}  // namespace jaxgemm::sm90
