// The bf16 and f16 mainloop: the tensor cores sum the whole of K in float32.
#pragma once

#include "common/dispatch.cuh"
#include "common/error.h"
#include "sm90/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace jaxgemm::sm90 {

template <int kRows, int kCols>
class HalfMainloop : public TileShape<kRows, kCols> {
 public:
  using Shape = TileShape<kRows, kCols>;
  using Stage = StageLayout<kRows * kLineBytes, round_up(kCols, kSlabRows) * kLineBytes>;
  using Copier = NoCopier;
  static constexpr int kStepElements = kLineBytes / 2;
  static constexpr int kScaleBytes = 0;
  static constexpr bool kIsPlain = true;  // It also takes a row mask, or groups along K.

  static void check(const GemmProblem& p) {
    require(is_half(p.a.dtype) && p.a.dtype == p.b.dtype && !p.a_scales && !p.b_scales,
            "this kernel multiplies two bf16 or two f16 operands with no block scales, not ", p.a,
            " and ", p.b);
  }

  JAXGEMM_DEVICE HalfMainloop(const Params& params, const BlockRole& role, int warp)
      : params_(params),
        first_row_(Shape::warpgroup_down(warp)),
        reader_(params, role, first_row_) {}

  // The type and the layouts are part of the instruction. Branching on them once a tile costs
  // nothing, and lets eight loops of a few instructions share one kernel.
  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& sums, const Tile& tile, int steps) {
    if (uniform(tile.row + first_row_ >= tile.row_end)) {
      // The other consumer has the tensor cores to itself.
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const int stage = reader_.acquire();
        __syncwarp();
        reader_.release(stage);
      }
      return;
    }
    with_constant(params_.a().dtype == DType::kF16, [&](auto f16) {
      using Element = std::conditional_t<f16, cute::half_t, cute::bfloat16_t>;
      with_constant(params_.a().k_major, [&](auto a_k_major) {
        with_constant(params_.b().k_major, [&](auto b_k_major) {
          sum_steps<OperandTile<Element, !a_k_major>, OperandTile<Element, !b_k_major>>(sums,
                                                                                        steps);
        });
      });
    });
  }

 private:
  template <class A, class B>
  JAXGEMM_DEVICE void sum_steps(typename Shape::Accumulator& sums, int steps) {
    int step = 0;
    // There is always a step. A path round the loop would make ptxas serialise the wgmmas.
#pragma unroll 1
    do {
      const int stage = reader_.acquire();
      cute::warpgroup_arrive();
#pragma unroll
      for (int pass = 0; pass < Shape::kPasses; ++pass) {
        issue_step(A(reader_.a_address(stage), pass * kMmaRows), B(reader_.b_address(stage), 0),
                   sums[pass], step > 0);
      }
      cute::warpgroup_commit_batch();
      // The other consumer's wgmmas cover this wait, and the stage is free a step sooner.
      cute::warpgroup_wait<0>();
      reader_.release(stage);
    } while (++step < steps);
#pragma unroll
    for (auto& fragment : sums) pin(fragment);
  }

  const Params& params_;
  const int first_row_;
  StageReader<Stage> reader_;
};

}  // namespace jaxgemm::sm90
