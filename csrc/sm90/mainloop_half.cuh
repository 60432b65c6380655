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
  using Stage = StageLayout<Shape, /*kMayBeMnMajor=*/true>;
  static constexpr int kStepElements = kLineBytes / 2;
  static constexpr int kScaleBytes = 0;
  static constexpr bool kTakesRowMask = true;

  static void check(const GemmProblem& p) {
    require(is_half(p.a.dtype) && p.a.dtype == p.b.dtype && !p.a_scales && !p.b_scales,
            "this kernel multiplies two bf16 or two f16 operands with no block scales, not ", p.a,
            " and ", p.b);
  }

  JAXGEMM_DEVICE HalfMainloop(const Params& params, const BlockRole& role, int warp)
      : params_(params),
        reader_(params, role, Shape::first_row(warp)),
        steps_(role.steps.end - role.steps.begin) {}

  // The type and the layouts are part of the instruction. Branching on them once a tile costs
  // nothing, and lets eight loops of a few instructions share one kernel.
  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& sums) {
    with_constant(params_.a.dtype == DType::kBF16, [&](auto bf16) {
      using Element = std::conditional_t<bf16, cute::bfloat16_t, cute::half_t>;
      with_constant(params_.a.mn_major, [&](auto a_mn_major) {
        with_constant(params_.b.mn_major, [&](auto b_mn_major) {
          sum_steps<OperandTile<Element, a_mn_major>, OperandTile<Element, b_mn_major>>(sums);
        });
      });
    });
  }

 private:
  template <class A, class B>
  JAXGEMM_DEVICE void sum_steps(typename Shape::Accumulator& sums) {
    int step = 0, previous = 0;
    // There is always a step. A path round the loop would make ptxas serialise the wgmmas.
#pragma unroll 1
    do {
      const int stage = reader_.acquire();
      cute::warpgroup_arrive();
#pragma unroll
      for (int pass = 0; pass < Shape::kRowPasses; ++pass) {
        issue_step(A(reader_.a_address(stage), pass * kMmaRows), B(reader_.b_address(stage), 0),
                   sums[pass], step > 0);
      }
      cute::warpgroup_commit_batch();
      // One step stays in flight, so the tensor cores never wait for this warp.
      cute::warpgroup_wait<1>();
      if (step > 0) reader_.release(previous);
      previous = stage;
    } while (++step < steps_);
    cute::warpgroup_wait<0>();
    reader_.release(previous);
#pragma unroll
    for (auto& fragment : sums) pin(fragment);
  }

  const Params& params_;
  StageReader<Stage> reader_;
  const int steps_;
};

}  // namespace jaxgemm::sm90
