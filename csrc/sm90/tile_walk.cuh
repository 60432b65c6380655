// The tiles that a block computes: of a batch of products, or of a grouped one.
#pragma once

#include "sm90/block.cuh"

namespace jaxgemm::sm90 {

struct Tile : TileOrigin {
  int row_end;        // Of the result, or of the tile's group.
  StepRange steps;    // Never empty.
  int depth_origin;   // Where TMA finds step 0 along K,
  int operand_inner;  // and the operands along the inner batch level.
  bool blank;         // Its rows lie past the last group, so its sums count as zero.
};

// Sums over this lane and those before it, and stops at `limit`.
JAXGEMM_DEVICE int running_total(uint32_t value, uint32_t limit) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value = min(value + earlier, limit);
  }
  return value;
}

// The bounds of 32 groups, one in each lane. Whatever the sizes are, they lie in order inside the
// axis, and one more group after the last takes what is left of it.
class GroupWindow {
 public:
  int first = -kWarpSize, begin, end = 0;

  JAXGEMM_DEVICE void advance(const Groups& groups, int member) {
    const uint32_t start = __shfl_sync(kAllLanes, end, kWarpSize - 1), limit = groups.extent;
    first += kWarpSize;
    const int group = first + lane_index();
    const int size = group < groups.count ? max(__ldg(groups.of(member) + group), 0) : limit;
    end = min(start + running_total(min(size, groups.extent), limit), limit);
    const int previous = __shfl_up_sync(kAllLanes, end, 1);
    begin = lane_index() == 0 ? start : previous;
  }
};

// Each group has its own tiles, from its first row on. The host knows only a bound on their
// number, so this returns false for the indices past the last.
JAXGEMM_DEVICE bool place_among_groups(const Params& params, int index, Tile& tile) {
  const TileScheduler& scheduler = params.scheduler;
  int ahead = scheduler.index_in_member(index);
  GroupWindow window;
#pragma unroll 1
  do {
    window.advance(params.groups, tile.member);
    const int own = scheduler.tiles_in(window.end - window.begin);
    const int so_far = running_total(own, INT32_MAX);
    if (const uint32_t reached = __ballot_sync(kAllLanes, ahead < so_far)) {
      const int lane = __ffs(reached) - 1, group = window.first + lane;
      const auto chosen = [&](int value) { return uniform(__shfl_sync(kAllLanes, value, lane)); };
      const int begin = chosen(window.begin);
      tile.row_end = chosen(window.end);
      scheduler.place_in_group(ahead - chosen(so_far - own), begin, tile.row_end, tile);
      tile.blank = group == params.groups.count;
      tile.operand_inner = tile.batch.inner = uniform(min(group, params.groups.count - 1));
      if (tile.blank) tile.steps.end = tile.steps.begin + 1;
      return true;
    }
    ahead -= __shfl_sync(kAllLanes, so_far, kWarpSize - 1);
  } while (window.first + kWarpSize <= params.groups.count);
  return false;
}

// A member of the batch sums over its own group's part of K: see `sliding_along_depth`.
JAXGEMM_DEVICE void limit_depth_to_group(const Params& params, int step_elements, Tile& tile) {
  GroupWindow window;
#pragma unroll 1
  do {
    window.advance(params.groups, tile.batch.outer);
  } while (window.first + kWarpSize <= tile.batch.inner);
  const int size = __shfl_sync(kAllLanes, window.end - window.begin, tile.batch.inner);
  tile.operand_inner = __shfl_sync(kAllLanes, window.end, tile.batch.inner);
  tile.depth_origin = params.groups.extent - size;
  tile.steps = {0, max(ceil_div(size, step_elements), 1)};
}

JAXGEMM_DEVICE bool is_masked_out(const Params& params, const Tile& tile) {
  const RowMask& mask = params.epilogue.row_mask;
  if (!mask) return false;
  const int end = min(tile.row + params.scheduler.tile_rows(), tile.row_end);
  uint32_t selected = 0;
#pragma unroll 1
  for (int row = tile.row; row < end; row += RowMask::kRowsPerWord) {
    selected |= mask.word(tile.member, row);
  }
  return selected == 0;
}

// Every warp of a block walks the same tiles in the same order, each at its own pace.
template <class Mainloop, class F>
JAXGEMM_DEVICE void for_each_tile(const Params& params, const BlockRole& role, F&& body) {
  const int clusters = cute::cluster_grid_dims().x;
#pragma unroll 1
  for (int index = cute::cluster_id_in_grid().x; index < params.scheduler.count();
       index += clusters) {
    const TileOrigin origin = params.scheduler.origin(index);
    Tile tile{origin, params.rows, role.steps, 0, origin.batch.inner, false};
    if (params.groups.axis == Groups::Axis::kRows) {
      if (!place_among_groups(params, index, tile)) continue;
    } else if constexpr (Mainloop::kIsPlain) {
      if (params.groups.axis == Groups::Axis::kDepth) {
        limit_depth_to_group(params, Mainloop::kStepElements, tile);
      }
      if (is_masked_out(params, tile)) continue;
    }
    tile.row += role.side * (params.cluster_m - 1) * Mainloop::kRows;
    tile.col += role.side * (params.cluster_n - 1) * Mainloop::kCols;
    body(tile);
  }
}

}  // namespace jaxgemm::sm90
