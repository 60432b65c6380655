// The tiles that a block computes: of a batch of products, or of a grouped one.
#pragma once

#include "product/tile.cuh"
#include "sm90/block.cuh"

namespace jaxgemm::sm90 {

// Under stream-K, other blocks may have the rest of a tile's K.
struct SharedTile : Tile {
  TilePart part;
};

// A tile, with the further fields that only its loads need. Its range of K is never empty.
struct TileToLoad : SharedTile {
  int depth_origin;   // TMA finds k-tile 0 at this position of K.
  int operand_inner;  // It finds the operands at this index of the inner batch level.
};

// Places a tile's k-tiles so that they end with its group: see `sliding_along_depth` in params.cc.
JAXGEMM_DEVICE bool limit_depth_to_group(const Params& params, int tile_k, TileToLoad& tile) {
  const KRange group = own_group(params.groups, tile.batch);
  const int begin = group.begin, size = group.size();
  tile.operand_inner = min(begin, params.groups.extent - 1);
  tile.k_range = {0, max(ceil_div(size, tile_k), 1)};
  tile.depth_origin = size - tile.k_range.end * tile_k;
  return begin >= 0;
}

JAXGEMM_DEVICE bool is_masked_out(const Params& params, const Tile& tile) {
  const RowMask& mask = params.row_mask;
  const int end = min(tile.row + params.scheduler.tile_rows(), tile.row_end);
  uint32_t selected = 0;
#pragma unroll 1
  for (int row = tile.row; row < end; row += RowMask::kRowsPerWord) {
    selected |= mask.word(tile.batch_element, row);
  }
  return selected == 0;
}

// Every producer warp of a block walks the same tiles in the same order, each at its own pace.
template <class Mainloop>
class TileWalk {
 public:
  JAXGEMM_DEVICE TileWalk(const Params& params, const BlockRole& role)
      : params_(params), role_(role), index_(cute::cluster_id_in_grid().x) {
    if constexpr (Mainloop::kWalksByGpc && Mainloop::kLayerStep == LayerStep::Kind::kNone)
      index_ = params.gpc_order.place(index_);
  }

  // Returns false after the block's last tile.
  JAXGEMM_DEVICE bool next(TileToLoad& tile) {
    return Mainloop::kIsStreamK ? next_segment(tile) : next_tile(tile);
  }

 private:
  JAXGEMM_DEVICE bool next_tile(TileToLoad& tile) {
#pragma unroll 1
    while (index_ < params_.scheduler.count()) {
      const bool exists = place(tile, role_.k_range);
      index_ += cute::cluster_grid_dims().x;
      if (exists) return true;
    }
    return false;
  }

  // Under stream-K, a block's whole tiles are followed by its parts of the shared ones.
  JAXGEMM_DEVICE bool next_segment(TileToLoad& tile) {
    const StreamK& stream_k = static_cast<const StepParams&>(params_).stream_k.schedule;
#pragma unroll 1
    while (true) {
      const bool is_whole = turn_ == 0 && index_ < stream_k.first_shared();
      const Segment segment = is_whole ? Segment{index_, role_.k_range, {}}
                                       : stream_k.segment(cute::cluster_id_in_grid().x, turn_++);
      if (segment.k_range.size() == 0) return false;
      index_ = segment.tile;
      const bool exists = place(tile, segment.k_range);
      tile.part = segment.part;
      index_ += cute::cluster_grid_dims().x;
      if (exists) return true;
    }
  }

  JAXGEMM_DEVICE bool place(TileToLoad& tile, KRange k_range) {
    const TileOrigin origin = params_.scheduler.template origin<Mainloop::kIsSymmetric>(index_);
    tile = {{{origin, params_.rows, k_range, false}, {}}, 0, origin.batch.inner};
    if constexpr (Mainloop::kIsSymmetric) {
      if (max(tile.row, tile.col) >= params_.rows) return false;
    } else if (params_.is_irregular && !place_irregular(tile)) {
      return false;
    }
    tile.row += role_.down(params_) * Mainloop::kRows;
    tile.col += role_.across(params_) * (Mainloop::kCols / Mainloop::kWeights);
    return true;
  }

  JAXGEMM_DEVICE bool place_irregular(TileToLoad& tile) {
    if (Mainloop::kTakesGroupsOfBlocks && params_.groups.axis == Groups::Axis::kBlocks) {
      const KRange blocks = own_group(params_.groups, tile.batch);
      tile.blank = blocks.size() == 0;
      tile.k_range = tile.blank ? KRange{0, 1} : blocks;
      return blocks.begin >= 0;
    }
    if (!Mainloop::kIsPlain || params_.groups.axis == Groups::Axis::kRows) {
      if (place_among_groups(params_.scheduler, params_.groups, index_, tile)) {
        tile.operand_inner = tile.batch.inner;
        if (tile.blank) tile.k_range.end = tile.k_range.begin + 1;
        return true;
      }
      if (params_.scheduler.is_in_last_matrix(index_)) index_ = params_.scheduler.count();
      return false;
    }
    if (params_.groups.axis == Groups::Axis::kDepth) {
      return limit_depth_to_group(params_, Mainloop::kTileK, tile);
    }
    return !(params_.row_mask && is_masked_out(params_, tile));
  }

  const Params& params_;
  const BlockRole& role_;
  int index_;
  int turn_ = 0;  // This counts stream-K's segments.
};

}  // namespace jaxgemm::sm90
