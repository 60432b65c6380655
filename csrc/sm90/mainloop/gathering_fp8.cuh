// Block FP8 whose first operand's rows are gathered. Their scales come in the order of the result.
#pragma once

#include "sm90/load/gather.cuh"
#include "sm90/mainloop/promoted.cuh"

namespace jaxgemm::sm90 {

// The same two warps copy the scales and the rows. They take turns, one slot of scales at a time,
// because the consumers free a slot only once they have had its rows.
template <class Scales, class Stage>
class ScalesAndRows {
 public:
  JAXGEMM_DEVICE ScalesAndRows(const Params& params, int warp)
      : scales_(params, warp), rows_(params, warp) {}

  JAXGEMM_DEVICE void load_tile(TileToLoad tile) {
    tile.batch.outer = 0;  // This and `opaque` keep the producer within its registers.
    scales_.load_tile(tile, [&](int first) {
      TileToLoad part = tile;
      part.row = opaque(tile.row);
      part.k_range = {first, min(first + Scales::kKTiles, tile.k_range.end)};
      rows_.load_tile(part);
    });
  }

  JAXGEMM_DEVICE void finish() { rows_.finish(); }

 private:
  ScaleWriter<Scales, 1> scales_;
  RowGatherer<Stage, /*kOfB=*/false, /*kIsKMajor=*/true> rows_;
};

template <int kRows, int kCols, LayerStep::Kind kKind = LayerStep::Kind::kNone,
          class Base = PromotedMainloop<cute::float_e4m3_t, Scaling::kPerBlock, kRows, kCols, kKind,
                                        /*kGathersA=*/true>>
struct GatheringFp8Mainloop : Base {
  using Base::Base;
  using Copier = ScalesAndRows<typename Base::Scales, typename Base::Stage>;
  static constexpr Gather::Side kGathers = Gather::Side::kA;
  static_assert(kRows == kGatheredRows);

  static void check(const GemmProblem& p) {
    Base::check(p);
    require(p.out.outer == 1, "this kernel takes no outer batch level, as ", p.out, " has");
  }
};

}  // namespace jaxgemm::sm90
