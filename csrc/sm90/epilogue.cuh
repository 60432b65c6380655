// Takes a warp's sums to the result: the sum of a split K, the fusion, and the store.
#pragma once

#include "common/fusion.cuh"
#include "sm90/split_k.cuh"
#include "sm90/staged_store.cuh"
#include "sm90/tile_walk.cuh"

namespace jaxgemm::sm90 {

template <class Shape>
class Epilogue {
 public:
  JAXGEMM_DEVICE Epilogue(const Params& params, const BlockRole& role, int warp)
      : params_(params), reduction_(params, role, warp), staged_(params, warp), warp_(warp) {}

  JAXGEMM_DEVICE void prefetch(const Tile& tile) const {
    if (!params_.epilogue.output.fuses) return;
#pragma unroll 1
    for (int pass = 0; pass < Shape::kPasses; ++pass) {
      prefetch_fusion(params_.epilogue.output.fusion, place_of(tile, pass), Shape::kAcross);
    }
  }

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& sums, const Tile& tile) const {
    if (reduction_.active()) {
      reduction_.publish(sums, Shape::kSwapped ? params_.cols - tile.col : tile.row_end - tile.row);
    }
    finish();
#pragma unroll
    for (int pass = 0; pass < Shape::kPasses; ++pass) {
      const FragmentPlace place = place_of(tile, pass);
      if (place.row >= place.row_end) continue;
      if (params_.epilogue.changes_sums) {
        if (reduction_.active()) {
          if (!reduction_.owns(pass)) continue;
          reduction_.collect(sums[pass], pass);
        }
        fuse(sums[pass], params_.epilogue.output, place);
        if (tile.blank) {
          __syncwarp();  // Keeps this a branch, where every tile would otherwise run the
                         // selections.
#pragma unroll
          for (float& sum : sums[pass]) sum = 0;
        }
      }
      if constexpr (Shape::kSwapped) {
        store_fragment(sums[pass], params_.epilogue.output.out, place);
      } else {
        staged_.store(sums[pass], pass, place, tile.member);
      }
    }
  }

  // Waits until the last tile has left shared memory.
  JAXGEMM_DEVICE void finish() const {
    if constexpr (!Shape::kSwapped) staged_.wait_until_drained();
  }

 private:
  JAXGEMM_DEVICE FragmentPlace place_of(const Tile& tile, int pass) const {
    const int down = Shape::fragment_down(warp_, pass);
    if constexpr (Shape::kSwapped) {
      return {tile.batch, tile.col + down, tile.row, params_.cols, tile.row_end};
    } else {
      return {tile.batch, tile.row + down, tile.col, tile.row_end, params_.cols};
    }
  }

  const Params& params_;
  const SplitReduction<Shape> reduction_;
  const StagedStore<Shape> staged_;
  const int warp_;
};

}  // namespace jaxgemm::sm90
