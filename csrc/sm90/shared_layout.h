// How a block's shared memory is divided.
#pragma once

#include <algorithm>

#include "common/error.h"
#include "sm90/params.h"

namespace jaxgemm::sm90 {

// The stages get all that nothing else needs.
struct SharedLayout {
  int stages, slots_offset, scales_offset, inbox_offset, bytes;
  bool passes_share_slots;

  SharedLayout(const KernelTraits& kernel, int steps, const Schedule& schedule) {
    constexpr int kLargestOwnInbox = 16 * 1024, kShortSteps = 24;
    const int splits = schedule.splits, blocks_per_sm = schedule.blocks_per_sm;
    const int fragment_bytes = kernel.tile_rows * kernel.tile_cols * 4 / kernel.fragments;
    const int inbox_bytes = ceil_div(kernel.fragments, splits) * (splits - 1) * fragment_bytes;
    // An inbox of its own spares the blocks of a split K from waiting for each other's mainloops.
    const int own_inbox = inbox_bytes <= kLargestOwnInbox / blocks_per_sm ? inbox_bytes : 0;
    const auto stages_beside = [&](int store_bytes) {
      const int free_bytes = shared_bytes_per_block(blocks_per_sm) - kHeaderBytes - store_bytes -
                             kernel.scale_bytes - own_inbox;
      return std::min(free_bytes / kernel.stage_bytes, kMaxStages) / kernel.slices * kernel.slices;
    };
    // With a short K most loads miss L2, and one more stage gains more than a slower store loses.
    passes_share_slots =
        splits == 1 && steps <= kShortSteps &&
        stages_beside(kernel.store_bytes / kernel.passes) > stages_beside(kernel.store_bytes);
    const int store_bytes = kernel.store_bytes / (passes_share_slots ? kernel.passes : 1);
    stages = stages_beside(store_bytes);
    slots_offset = kHeaderBytes + stages * kernel.stage_bytes;
    scales_offset = slots_offset + store_bytes;
    inbox_offset = own_inbox ? scales_offset + kernel.scale_bytes : kHeaderBytes;
    bytes = scales_offset + kernel.scale_bytes + own_inbox;
    require(stages >= 2 * kernel.slices && inbox_offset + inbox_bytes <= bytes,
            "this schedule leaves shared memory for only ", stages, " stages");
  }
};

}  // namespace jaxgemm::sm90
