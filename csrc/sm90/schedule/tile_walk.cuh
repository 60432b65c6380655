// The tiles that a block computes: of a batch of products, or of a grouped one.
#pragma once

#include "product/tile.cuh"
#include "sm90/block.cuh"

namespace jaxgemm::sm90 {

// With what only its loads need. Its steps are never empty.
struct TileToLoad : Tile {
  int depth_origin;   // Where TMA finds step 0 along K,
  int operand_inner;  // and the operands along the inner batch level.
};

// See `sliding_along_depth`.
JAXGEMM_DEVICE bool limit_depth_to_group(const Params& params, int step_elements,
                                         TileToLoad& tile) {
  const StepRange group = own_group(params.groups, tile.batch);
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
      const StepRange blocks = own_group(params_.groups, tile.batch);
      tile.blank = blocks.size() == 0;
      tile.steps = tile.blank ? StepRange{0, 1} : blocks;
      return blocks.begin >= 0;
    }
    if (!Mainloop::kIsPlain || params_.groups.axis == Groups::Axis::kRows) {
      if (place_among_groups(params_.scheduler, params_.groups, index_, tile)) {
        tile.operand_inner = tile.batch.inner;
        if (tile.blank) tile.steps.end = tile.steps.begin + 1;
        return true;
      }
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
