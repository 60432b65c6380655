// Takes a warp's accumulators to the result: the sum of a split K, the fusion, and the store.
#pragma once

#include "epilogue/fusion.cuh"
#include "epilogue/mirror.cuh"
#include "sm90/schedule/tile_walk.cuh"
#include "sm90/store/blocks.cuh"
#include "sm90/store/split_k.cuh"
#include "sm90/store/staged.cuh"
#include "sm90/store/swapped.cuh"

namespace jaxgemm::sm90 {

template <class Shape>
class Epilogue {
 public:
  JAXGEMM_DEVICE Epilogue(const Params& params, const BlockRole& role, int warp)
      : params_(params), reduction_(params, role, warp), staged_(params, warp), warp_(warp) {}

  JAXGEMM_DEVICE void prefetch(const Tile& tile) const {
    if (!params_.fuses || !leads()) return;
#pragma unroll 1
    for (int pass = 0; pass < Shape::kPasses; ++pass) {
      prefetch_fusion(params_.output.fusion, place_of(tile, pass), Shape::kAcross);
    }
  }

  JAXGEMM_DEVICE void sum_splits(typename Shape::Accumulator& accum, const Tile& tile) const {
    if (!reduction_.active() || !leads()) return;
    reduction_.sum(accum, Shape::kSwapped ? (params_.cols - tile.col) * Shape::kWeights
                                          : tile.row_end - tile.row);
  }

  JAXGEMM_DEVICE bool changes_accumulators(const Tile& tile) const {
    return params_.fuses || tile.blank;
  }

  // Turns finished accumulators into the result's values.
  JAXGEMM_DEVICE void complete(typename Shape::Accumulator& accum, const Tile& tile) const {
#pragma unroll
    for (int pass = 0; pass < Shape::kPasses; ++pass) {
      const FragmentPlace place = place_of(tile, pass);
      if (!is_own(place, pass)) continue;
      fuse(accum[pass], params_.output, place);
      if (tile.blank) {
        // This keeps the `if` a branch. Every tile would otherwise run it as selections.
        __syncwarp();
#pragma unroll
        for (int i = 0; i < Shape::kAcross / 2; ++i) accum[pass][i] = 0;
      }
    }
  }

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& accum, const Tile& tile) const {
    wait_for_borrowed_slots();
    if constexpr (!Shape::kSwapped) {
      staged_.wait_until_drained();
    } else if constexpr (Shape::kHasSlots) {
      // TMA stops at the edge of the result, but not at that of a group.
      if (params_.store.use_tma && tile.row_end >= min(tile.row + Shape::kRows, params_.rows)) {
        return store_block<Shape>(accum[0], params_, tile, warp_);
      }
    }
#pragma unroll
    for (int pass = 0; pass < Shape::kPasses; ++pass) {
      const FragmentPlace place = place_of(tile, pass);
      if (!is_own(place, pass)) continue;
      if constexpr (Shape::kIsSymmetric) {
        store_twice(accum[pass], pass, place, tile);
      } else if constexpr (Shape::kSwapped) {
        store_swapped(accum[pass], params_.output.out, place);
      } else {
        staged_.store(accum[pass], pass, place, tile.batch_element);
      }
    }
  }

  // Ends the thread, once its last tile has left shared memory. This is predicated by hand, because
  // ptxas would put a branch's target at the far end of the kernel.
  JAXGEMM_DEVICE void exit_if(bool done) const {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.bulk.wait_group.read 0; @p exit;}" ::"r"(
            int{done})
        : "memory");
  }

 protected:
  // The slots may overlay a stage that another consumer still reads.
  JAXGEMM_DEVICE void wait_for_borrowed_slots() const {
    if constexpr (Shape::kHasSlots && Shape::kPingPongConsumers == 1) {
      if (params_.slots_offset == kHeaderBytes) meet_all_consumers<Shape>();
    }
  }

  JAXGEMM_DEVICE bool leads() const { return Shape::slice_of(warp_) == 0; }

  JAXGEMM_DEVICE bool is_own(const FragmentPlace& place, int pass) const {
    return leads() && place.row < place.row_end && reduction_.owns(pass) &&
           (!Shape::kIsSymmetric || place.col < place.col_end);
  }

  JAXGEMM_DEVICE FragmentPlace place_of(const Tile& tile, int pass) const {
    const int down = Shape::fragment_down(warp_, pass);
    // The fragment of a symmetric result ends where it leaves the lower triangle.
    if constexpr (Shape::kIsSymmetric && Shape::kSwapped) {
      const int end = min(tile.row + Shape::kRows, params_.rows);
      return {tile.batch, tile.col + down, tile.row, end, end};
    } else if constexpr (Shape::kIsSymmetric) {
      const int end = min(tile.row + down + kFragmentRows, params_.rows);
      return {tile.batch, tile.row + down, tile.col, params_.rows, end};
    } else if constexpr (Shape::kSwapped) {
      return {tile.batch, tile.col + down, tile.row, params_.cols, tile.row_end};
    } else {
      return {tile.batch, tile.row + down, tile.col, tile.row_end, params_.cols};
    }
  }

  // The mirror image leaves straight from registers, and first, so that TMA's copy of the fragment
  // itself can drain under the next mainloop. The staged store mirrors what lies on the diagonal.
  JAXGEMM_DEVICE void store_twice(typename Shape::Fragment& accum, int pass,
                                  const FragmentPlace& place, const Tile& tile) const {
    if constexpr (Shape::kSwapped) {
      const Matrix& out = params_.output.out;
      if (out.dtype == DType::kF32 && out.row_stride == 1 && out.rows % 2 == 0 &&
          place.row + kFragmentRows <= place.col) {
        store_floats(accum, out, place);
        store_float_pairs(accum, out.transposed(), place);
      } else {
        store_mirrored</*kHoldsUpper=*/true>(accum, out, place);
      }
    } else {
      store_swapped(accum, params_.output.out.transposed(),
                    {place.batch, place.row, place.col, place.row_end, /*col_end=*/place.row});
      staged_.store(accum, pass, place, tile.batch_element);
    }
  }

  const Params& params_;
  const SplitReduction<Shape> reduction_;
  const StagedStore<Shape> staged_;
  const int warp_;
};

}  // namespace jaxgemm::sm90
