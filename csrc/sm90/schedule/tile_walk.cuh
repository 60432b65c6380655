// The tiles that a block computes: of a batch of products, or of a grouped one.
#pragma once

#include "product/group_window.cuh"
#include "sm90/block.cuh"

namespace jaxgemm::sm90 {

struct Tile : TileOrigin {
  int row_end;      // Of the result, or of the tile's group.
  StepRange steps;  // Never empty.
  bool blank;       // It lies past the last group or in an empty one, so its sums count as zero.
};

// With what only its loads need.
struct TileToLoad : Tile {
  int depth_origin;   // Where TMA finds step 0 along K,
  int operand_inner;  // and the operands along the inner batch level.
};

// Each group has its own tiles, from its first row on. The host knows only a bound on their
// number, so this returns false for the indices past the last.
JAXGEMM_DEVICE bool place_among_groups(const Params& params, int index, TileToLoad& tile) {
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

// The part of K that a member of the batch sums over. If it begins below 0, there is no member.
JAXGEMM_DEVICE StepRange own_group(const Params& params, const Tile& tile) {
  if (const int32_t* ranges = params.groups.ranges) {
    const int own = __ldcg(ranges + 2 * tile.batch.inner + lane_index() % 2);
    return {__shfl_sync(kAllLanes, own, 0), __shfl_sync(kAllLanes, own, 1)};
  }
  GroupWindow window;
#pragma unroll 1
  do {
    window.advance(params.groups, tile.batch.outer);
  } while (window.first + kWarpSize <= tile.batch.inner);
  return {__shfl_sync(kAllLanes, window.begin, tile.batch.inner),
          __shfl_sync(kAllLanes, window.end, tile.batch.inner)};
}

// See `sliding_along_depth`.
JAXGEMM_DEVICE bool limit_depth_to_group(const Params& params, int step_elements,
                                         TileToLoad& tile) {
  const StepRange group = own_group(params, tile);
  const int begin = group.begin, size = group.size();
  tile.operand_inner = min(begin, params.groups.extent - 1);
  tile.steps = {0, max(ceil_div(size, step_elements), 1)};
  tile.depth_origin = size - tile.steps.end * step_elements;
  return begin >= 0;
}

JAXGEMM_DEVICE bool is_masked_out(const Params& params, const Tile& tile) {
  const RowMask& mask = params.row_mask;
  const int end = min(tile.row + params.scheduler.tile_rows(), tile.row_end);
  uint32_t selected = 0;
#pragma unroll 1
  for (int row = tile.row; row < end; row += RowMask::kRowsPerWord) {
    selected |= mask.word(tile.member, row);
  }
  return selected == 0;
}

// Every producer warp of a block walks the same tiles in the same order, each at its own pace.
template <class Mainloop>
class TileWalk {
 public:
  JAXGEMM_DEVICE TileWalk(const Params& params, const BlockRole& role)
      : params_(params), role_(role), index_(cute::cluster_id_in_grid().x) {}

  // Returns false after the block's last tile.
  JAXGEMM_DEVICE bool next(TileToLoad& tile) {
#pragma unroll 1
    while (index_ < params_.scheduler.count()) {
      const bool exists = place(tile);
      index_ += cute::cluster_grid_dims().x;
      if (exists) return true;
    }
    return false;
  }

 private:
  JAXGEMM_DEVICE bool place(TileToLoad& tile) {
    const TileOrigin origin = params_.scheduler.origin(index_);
    tile = {{origin, params_.rows, role_.steps, false}, 0, origin.batch.inner};
    if (params_.is_irregular && !place_irregular(tile)) return false;
    tile.row += role_.down(params_) * Mainloop::kRows;
    tile.col += role_.across(params_) * (Mainloop::kCols / Mainloop::kWeights);
    return true;
  }

  JAXGEMM_DEVICE bool place_irregular(TileToLoad& tile) {
    if (Mainloop::kTakesGroupsOfBlocks && params_.groups.axis == Groups::Axis::kBlocks) {
      const StepRange blocks = own_group(params_, tile);
      tile.blank = blocks.size() == 0;
      tile.steps = tile.blank ? StepRange{0, 1} : blocks;
      return blocks.begin >= 0;
    }
    if (!Mainloop::kIsPlain || params_.groups.axis == Groups::Axis::kRows) {
      if (place_among_groups(params_, index_, tile)) return true;
      if (params_.scheduler.is_in_last_member(index_)) index_ = params_.scheduler.count();
      return false;
    }
    if (params_.groups.axis == Groups::Axis::kDepth) {
      return limit_depth_to_group(params_, Mainloop::kStepElements, tile);
    }
    return !(params_.row_mask && is_masked_out(params_, tile));
  }

  const Params& params_;
  const BlockRole& role_;
  int index_;
};

}  // namespace jaxgemm::sm90
