// The mainloops for float32 operands that were split into f16 parts: see passes/split/route.h.
#pragma once

#include "common/dispatch.cuh"
#include "common/error.h"
#include "epilogue/guard.cuh"
#include "product/promotion.cuh"
#include "sm90/load/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace jaxgemm::sm90 {

// Makes three products from one load of the four parts, and sums them as product/promotion.cuh
// describes. The CUDA cores add while the tensor cores go on with the correction.
template <int kRows, int kCols>
class TwoPartMainloop : public TileShape<kRows, kCols> {
 public:
  using Shape = TileShape<kRows, kCols>;
  using Fragment = typename Shape::Fragment;
  using Stage = StageLayout<kRows * kSmemRowBytes, round_up(kCols, kSlabRows) * kSmemRowBytes>;
  using Copier = NoCopier;
  static constexpr int kTileK = kSmemRowBytes / 2;  // This counts both parts.
  // The totals take the place of scales in shared memory, since no registers are left for them.
  static constexpr int kScaleBytes = kRows * kCols * sizeof(__nv_bfloat16);
  static constexpr bool kIsPlain = false;
  static_assert(kTileK == kMmasPerSmemRow * kPartRun && Shape::kPasses == 1);

  JAXGEMM_DEVICE TwoPartMainloop(const Params& params, const BlockRole& role, int warp)
      : params_(params), reader_(params, role, Shape::warpgroup_down(warp)) {}

  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& accum, const Tile&, int k_tiles) {
    Fragment& section = accum[0];
#pragma unroll
    for (float& sum : section) sum = 0;
#pragma unroll 1
    for (int done = 0;; done += kKTilesPerSection) {
      const int left = k_tiles - done;
      Fragment correction;
      with_constant(params_.a().k_major, [&](auto a_k_major) {
        using A = OperandTile<cute::half_t, !a_k_major>;
        with_constant(params_.b().k_major, [&](auto b_k_major) {
          loop<A, OperandTile<cute::half_t, !b_k_major>>(section, correction,
                                                         min(left, kKTilesPerSection));
        });
      });
      add_to(section, correction, 1 / kLowPartGain);
      if (k_tiles > kKTilesPerSection)
        meet_totals(section, /*is_first=*/done == 0, /*is_last=*/left <= kKTilesPerSection);
      if (left <= kKTilesPerSection) break;
    }
  }

 protected:
  const Params& params_;

 private:
  static constexpr int kKTilesPerSection = 2 * kSectionLength / kTileK;

  // In each operand's k-tile, runs 0 and 2 are high parts, and runs 1 and 3 their low parts.
  template <class A, class B>
  JAXGEMM_DEVICE void loop(Fragment& section, Fragment& correction, int k_tiles) {
    int k_tile = 0, previous = 0;
#pragma unroll 1
    do {
      const int stage = reader_.acquire();
      const A a(reader_.a_address(stage), 0);
      const B b(reader_.b_address(stage), 0);
      Fragment partial;
      cute::warpgroup_arrive();
      issue_runs(a, 0, b, 0, partial, false);
      issue_runs(a, 2, b, 2, partial, true);
      cute::warpgroup_commit_batch();
#pragma unroll
      for (int run = 0; run < kMmasPerSmemRow; ++run)
        issue_runs(a, run, b, run ^ 1, correction, k_tile > 0 || run > 0);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      pin(partial);
      reader_.release(previous, /*held=*/k_tile > 0);
      previous = stage;
      add_to(section, partial);
      pin(section);
    } while (++k_tile < k_tiles);
    cute::warpgroup_wait<0>();
    pin(correction);
    reader_.release(previous);
  }

  // Does what `carry_over` does, with totals in bf16, which leave room for one more stage. The rest
  // that stays behind is still too small for its roundings to count. After the last section, all of
  // the total comes back.
  JAXGEMM_DEVICE void meet_totals(Fragment& section, bool is_first, bool is_last) const {
    using Words = uint32_t[4];
    auto* totals = reinterpret_cast<uint4*>(shared_memory() + params_.scales_offset) + threadIdx.x -
                   kGroupSize;
#pragma unroll
    for (int first = 0; first < kCols / 2; first += 8, totals += Shape::kConsumers * kGroupSize) {
      const uint4 stored = is_first ? uint4{} : *totals;
      Words words = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* sums = section + first + 2 * i;
        const float2 before = unpack_pair<DType::kBF16>(words[i]);
        words[i] = is_last ? 0 : pack_pair<DType::kBF16>(before.x + sums[0], before.y + sums[1]);
        const float2 after = unpack_pair<DType::kBF16>(words[i]);
        sums[0] += before.x - after.x;
        sums[1] += before.y - after.y;
      }
      *totals = bit_cast<uint4>(words);
    }
  }

  StageReader<Stage> reader_;
};

// Gives an f16 mainloop the scales and the guard of operands in so many parts.
template <class Mainloop, int kPartCount>
class Guarded : public Mainloop {
 public:
  using Shape = typename Mainloop::Shape;
  static constexpr int kOperandParts = kPartCount;
  static_assert(Shape::kPasses == 1 && !Shape::kSwapped);

  static void check(const GemmProblem& p) {
    require(bool(p.guard), "this kernel multiplies only float32 operands that its call splits");
  }

  JAXGEMM_DEVICE Guarded(const Params& params, const BlockRole& role, int warp)
      : Mainloop(params, role, warp), down_(Shape::fragment_down(warp, 0)) {}

  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& accum, const Tile& tile, int k_tiles) {
    const Guard& guard = static_cast<const StepParams&>(this->params_).guard;
    const FragmentGuard<Shape::kAcross / 2> own(guard, place_of(tile));
    Mainloop::multiply(accum, tile, k_tiles);
    own.apply(accum[0], guard, place_of(tile));
  }

 private:
  // A blank tile is not computed from its rows, so those may hold anything.
  JAXGEMM_DEVICE FragmentPlace place_of(const Tile& tile) const {
    return {tile.batch, tile.row + down_, tile.col, tile.blank ? 0 : tile.row_end,
            this->params_.cols};
  }

  const int down_;
};

}  // namespace jaxgemm::sm90
