// The bf16 and f16 mainloop: the tensor cores sum the whole of K in float32.
#pragma once

#include "common/dispatch.cuh"
#include "common/error.h"
#include "sm90/load/gather.cuh"
#include "sm90/load/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace jaxgemm::sm90 {

// When it is swapped, it puts the result's rows on the side of wgmma that comes in any multiple of
// 16. Its tiles can then fit the number of tokens, and fill the last wave.
template <class TileShape, Gather::Side kSide = Gather::Side::kNone>
class HalfMainloop : public TileShape {
  static constexpr bool kIsGathered = kSide != Gather::Side::kNone;
  static constexpr bool kGathersB = kSide == Gather::Side::kB;
  static_assert(!kIsGathered || (kGathersB ? TileShape::kCols : TileShape::kRows) == kGatheredRows);

 public:
  using Shape = TileShape;
  using Stage = StageLayout<Shape::kRows * kSmemRowBytes,
                            round_up(Shape::kCols, kSlabRows) * kSmemRowBytes, 0, kIsGathered>;
  using Copier = std::conditional_t<kIsGathered, RowGatherer<Stage, kGathersB>, NoCopier>;
  static constexpr Gather::Side kGathers = kSide;
  static constexpr int kTileK = kSmemRowBytes / 2;
  static constexpr int kScaleBytes = 0;
  // A plain mainloop takes a row mask, or groups along K.
  static constexpr bool kIsPlain = !Shape::kSwapped;
  static constexpr bool kHasSlots = true, kWalksByGpc = true;
  static constexpr int kStoreBytes =
      Shape::kSwapped ? 2 * Shape::kRows * Shape::kCols : Shape::kStoreBytes;

  static void check(const GemmProblem& p) {
    require(is_half(p.a.dtype) && p.a.dtype == p.b.dtype && !p.a_scales && !p.b_scales,
            "this kernel multiplies two bf16 or two f16 operands with no block scales, not ", p.a,
            " and ", p.b);
    require(!Shape::kSwapped || p.a.row_major(), "this kernel needs a K-major a, not ", p.a);
    require(
        !kIsGathered || (!kGathersB && p.a.row_major()) || p.groups.axis == Groups::Axis::kDepth,
        "this kernel gathers the rows of a, or else along K when groups divide K");
  }

  JAXGEMM_DEVICE HalfMainloop(const Params& params, const BlockRole& role, int warp)
      : params_(params),
        down_(Shape::warpgroup_down(warp)),
        reader_(params, role, Shape::kSwapped ? 0 : down_, 0, Shape::kSwapped ? down_ : 0) {}

  // Calls `meanwhile` while each k-tile's wgmmas run, unless this consumer has no rows. Layers
  // pass one, and are always in bf16.
  template <class F = Idle, bool kTakesF16 = std::is_same_v<F, Idle>>
  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& accum, const Tile& tile, int k_tiles,
                               F&& meanwhile = {}) {
    const int left = Shape::kSwapped ? params_.cols - tile.col : tile.row_end - tile.row;
    if (uniform(down_ < left)) return sum_k_tiles<kTakesF16>(accum, k_tiles, Idle{}, meanwhile);
    // This consumer has no rows, so it only frees the stages, and leaves the tensor cores to the
    // others.
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const int stage = reader_.acquire();
      __syncwarp();
      reader_.release(stage);
    }
  }

 protected:
  // Calls `issued` once the last k-tile is under way. Only the first `kWidth` columns are summed.
  //
  // The type and the layouts are part of the instruction. Branching on them once for each tile
  // costs nothing, and lets eight loops of a few instructions share one kernel.
  template <bool kTakesF16 = true, int kWidth = Shape::kAcross, class F, class G = Idle>
  JAXGEMM_DEVICE void sum_k_tiles(typename Shape::Accumulator& accum, int k_tiles, F&& issued,
                                  G&& meanwhile = {}) {
    with_constant(kTakesF16 && params_.a().dtype == DType::kF16, [&](auto f16) {
      using Element = std::conditional_t<f16, cute::half_t, cute::bfloat16_t>;
      with_constant(params_.a().k_major || Shape::kSwapped || (kIsGathered && !kTakesF16),
                    [&](auto a_k_major) {
                      using A = OperandTile<Element, !a_k_major>;
                      with_constant(params_.b().k_major, [&](auto b_k_major) {
                        loop<A, OperandTile<Element, !b_k_major>, kWidth>(accum, k_tiles, issued,
                                                                          meanwhile);
                      });
                    });
    });
  }

  const Params& params_;
  const int down_;
  StageReader<Stage> reader_;

 private:
  // A consumer that waits for each k-tile's wgmmas frees its stage one k-tile sooner. But the
  // tensor cores idle meanwhile, unless the tile's other consumers have enough to do.
  static constexpr bool kRunsAhead =
      (Shape::kTileWarps / kWarpsPerGroup - 1) * Shape::kPasses * Shape::kAcross <= 128;

  template <class A, class B, int kWidth, class F, class G>
  JAXGEMM_DEVICE void loop(typename Shape::Accumulator& accum, int k_tiles, F&& issued,
                           G&& meanwhile) {
    int k_tile = 0, previous = 0;
    // There is always at least one k-tile. A path that skipped the loop would make ptxas serialise
    // the wgmmas.
#pragma unroll 1
    do {
      const int stage = reader_.acquire();
      const B b(reader_.b_address(stage), 0);
      cute::warpgroup_arrive();
#pragma unroll
      for (int pass = 0; pass < Shape::kPasses; ++pass) {
        const A a(reader_.a_address(stage), pass * kMmaRows);
        auto& sums = reinterpret_cast<float (&)[kWidth / 2]>(accum[pass]);
        if constexpr (Shape::kSwapped) {
          issue_k_tile(b, a, sums, k_tile > 0);
        } else {
          issue_k_tile(a, b, sums, k_tile > 0);
        }
      }
      cute::warpgroup_commit_batch();
      if constexpr (!kRunsAhead) meanwhile();
      cute::warpgroup_wait<kRunsAhead>();
      reader_.release(kRunsAhead ? previous : stage, /*held=*/k_tile >= kRunsAhead);
      if constexpr (kRunsAhead) meanwhile();
      previous = stage;
    } while (++k_tile < k_tiles);
    issued();
    if constexpr (kRunsAhead) {
      cute::warpgroup_wait<0>();
      reader_.release(previous);
    }
#pragma unroll
    for (auto& fragment : accum) pin(fragment);
  }
};

}  // namespace jaxgemm::sm90
