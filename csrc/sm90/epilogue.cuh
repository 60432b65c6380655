// Takes a warp's sums to the result: the sum of a split K, the fusion, and the store.
#pragma once

#include "common/fusion.cuh"
#include "sm90/split_k.cuh"
#include "sm90/staged_store.cuh"
#include "sm90/swapped_store.cuh"
#include "sm90/tile_walk.cuh"

namespace jaxgemm::sm90 {

template <class Shape>
class Epilogue {
 public:
  JAXGEMM_DEVICE Epilogue(const Params& params, const BlockRole& role, int warp)
      : params_(params), reduction_(params, role, warp), staged_(params, warp), warp_(warp) {}

  JAXGEMM_DEVICE void prefetch(const Tile& tile) const {
    if (!params_.epilogue.output.fuses || !leads()) return;
#pragma unroll 1
    for (int pass = 0; pass < Shape::kPasses; ++pass) {
      prefetch_fusion(params_.epilogue.output.fusion, place_of(tile, pass), Shape::kAcross);
    }
  }

  // Turns a mainloop's sums into the result's values.
  JAXGEMM_DEVICE void complete(typename Shape::Accumulator& sums, const Tile& tile) const {
    if (!params_.epilogue.changes_sums || !leads()) return;
    if (reduction_.active()) {
      reduction_.sum(sums, Shape::kSwapped ? params_.cols - tile.col : tile.row_end - tile.row);
    }
#pragma unroll
    for (int pass = 0; pass < Shape::kPasses; ++pass) {
      const FragmentPlace place = place_of(tile, pass);
      if (!is_own(place, pass)) continue;
      fuse(sums[pass], params_.epilogue.output, place);
      if (tile.blank) {
        __syncwarp();  // Keeps this a branch, where every tile would otherwise run the selections.
#pragma unroll
        for (float& sum : sums[pass]) sum = 0;
      }
    }
  }

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& sums, const Tile& tile) const {
    finish();
#pragma unroll
    for (int pass = 0; pass < Shape::kPasses; ++pass) {
      const FragmentPlace place = place_of(tile, pass);
      if (!is_own(place, pass)) continue;
      if constexpr (Shape::kSwapped) {
        store_swapped(sums[pass], params_.epilogue.output.out, place);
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
  JAXGEMM_DEVICE bool leads() const { return Shape::slice_of(warp_) == 0; }

  JAXGEMM_DEVICE bool is_own(const FragmentPlace& place, int pass) const {
    return leads() && place.row < place.row_end && reduction_.owns(pass);
  }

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
