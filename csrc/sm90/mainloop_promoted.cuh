// The FP8 and block-scaled mainloop. The tensor cores sum one step of K at a time; the CUDA cores
// then promote that partial sum: they scale it and add it to a float32 total. FP8 needs this even
// without scales, because its tensor cores keep only about 14 bits of a sum.
#pragma once

#include <numeric>

#include "common/dispatch.cuh"
#include "common/error.h"
#include "sm90/pipeline.cuh"
#include "sm90/scale_pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace jaxgemm::sm90 {

// How finely B's scales vary along the columns of the result. A's may differ in every row.
enum class Scaling { kNone, kPerBlock, kPerColumn };

template <class Element, Scaling kScaling, int kRows, int kCols, int kVariant>
class PromotedMainloop : public TileShape<kRows, kCols> {
  static constexpr bool kScaled = kScaling != Scaling::kNone;
  // A tile starts at a multiple of its width, so groups of this many columns never straddle a
  // block.
  static constexpr int kGroupCols =
      kScaling == Scaling::kPerColumn ? 1 : std::gcd(kCols, kScaleBlock);
  // The total and one partial sum must fit in a thread's registers together.
  static constexpr int kColPasses = kCols > 208 ? 2 : 1;
  static constexpr int kPassCols = kCols / kColPasses;
  static constexpr bool kOrdered = kVariant & 1;
  static constexpr bool kEarly = kVariant & 2;

 public:
  using Shape = TileShape<kRows, kCols>;
  using Stage = StageLayout<Shape, /*kMayBeMnMajor=*/false>;
  using Scales = ScaleLayout<Shape, kGroupCols>;
  static constexpr int kStepElements = kLineBytes / sizeof(Element);
  static constexpr int kScaleBytes = kScaled ? Scales::kBytes : 0;
  static constexpr bool kTakesRowMask = false;
  using ScaleLoader = ScaleWriter<Scales, kScaleBlock / kStepElements>;

  static void check(const GemmProblem& p) {
    const auto takes = [](const Matrix& m) {
      const DType own = sizeof(Element) == 1 ? DType::kE4M3 : DType::kBF16;
      return m.row_major() && (kScaled ? m.dtype == own : is_fp8(m.dtype));
    };
    require(takes(p.a) && takes(p.b), "this kernel multiplies K-major ",
            sizeof(Element) == 1 ? "FP8" : "bf16", " operands, not ", p.a, " and ", p.b);
    require(kScaled || !(p.a_scales || p.b_scales), "this kernel takes no block scales");
    require(kScaling != Scaling::kPerBlock || p.b_scale_rows == kScaleBlock,
            "this kernel needs one scale for each ", kScaleBlock, " rows of b");
  }

  JAXGEMM_DEVICE PromotedMainloop(const Params& params, const BlockRole& role, int warp)
      : params_(params),
        reader_(params, role, Shape::first_row(warp)),
        steps_(role.steps.end - role.steps.begin),
        consumer_(warp / kWarpsPerGroup),
        row_position_(Shape::fragment_row(warp, 0) + lane_index() / 4 * 2) {
    if (consumer_ == Shape::kConsumers - 1) pass_turn();
  }

  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& sums) {
#pragma unroll
    for (auto& fragment : sums) {
#pragma unroll
      for (float& sum : fragment) sum = 0;
    }
    if constexpr (kScaled) {
      if constexpr (kEarly) next_ = reader_.acquire();
#pragma unroll 1
      for (int left = steps_; left > 0;) {
        const float* scales = scale_reader_.acquire(params_);
        const int stop = max(left - kStepsPerScaleSlot, 0);
#pragma unroll 1
        for (; left > stop; --left, scales += Scales::kStepFloats) {
          sum_step<Element, Element>(sums, scales, left > 1);
        }
        scale_reader_.release();
      }
    } else {
      with_constant(params_.a.dtype == DType::kE4M3, [&](auto a_e4m3) {
        with_constant(params_.b.dtype == DType::kE4M3, [&](auto b_e4m3) {
          if constexpr (kEarly) next_ = reader_.acquire();
#pragma unroll 1
          for (int left = steps_; left > 0; --left) {
            sum_step<Fp8<a_e4m3>, Fp8<b_e4m3>>(sums, nullptr, left > 1);
          }
        });
      });
    }
  }

 private:
  template <bool kE4M3>
  using Fp8 = std::conditional_t<kE4M3, cute::float_e4m3_t, cute::float_e5m2_t>;

  // What multiplies a thread's partial sums in one pass: one value for each of its two rows and
  // each group of columns, or, when every column differs, the rows' and the columns' apart.
  class PassScales {
   public:
    JAXGEMM_DEVICE PassScales(const float* step, int row_position, int first_col) {
      if constexpr (kScaled) rows_ = *reinterpret_cast<const float2*>(step + row_position);
      const float* cols = step + kRows + first_col / kGroupCols;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if constexpr (kScaling == Scaling::kPerBlock) {
          values_[i] = {rows_.x * cols[i], rows_.y * cols[i]};
        } else if constexpr (kScaling == Scaling::kPerColumn) {
          values_[i] = reinterpret_cast<const float2*>(cols)[4 * i + lane_index() % 4];
        }
        if constexpr (kScaled) {
          cute::warpgroup_fence_operand(values_[i].x);
          cute::warpgroup_fence_operand(values_[i].y);
        }
      }
    }

    // Of every four sums of a thread, two are neighbours in one row and two lie eight rows below.
    JAXGEMM_DEVICE float promote(int index, float partial, float total) const {
      const bool lower = index & 2, right = index & 1;
      if constexpr (kScaling == Scaling::kPerBlock) {
        const float2 scales = values_[index / 4 * 8 / kGroupCols];
        return fmaf(partial, lower ? scales.y : scales.x, total);
      } else if constexpr (kScaling == Scaling::kPerColumn) {
        const float2 cols = values_[index / 4];
        return fmaf(partial * (right ? cols.y : cols.x), lower ? rows_.y : rows_.x, total);
      } else {
        return total + partial;
      }
    }

   private:
    static constexpr int kCount = kPassCols / std::max(kGroupCols, 8);
    float2 rows_, values_[kCount];
  };

  template <class A, class B>
  JAXGEMM_DEVICE void sum_step(typename Shape::Accumulator& sums, const float* scales, bool more) {
    const int stage = kEarly ? next_ : reader_.acquire();
    constexpr int kPasses = Shape::kRowPasses * kColPasses;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row_pass = pass / kColPasses, first_col = pass % kColPasses * kPassCols;
      float partial[kPassCols / 2];
      wait_turn();
      cute::warpgroup_arrive();
      issue_step(OperandTile<A>(reader_.a_address(stage), row_pass * kMmaRows),
                 OperandTile<B>(reader_.b_address(stage), first_col), partial, false);
      cute::warpgroup_commit_batch();
      pass_turn();
      __syncwarp();
      const PassScales pass_scales(scales, row_position_ + row_pass * kMmaRows, first_col);
      if (kEarly && pass == kPasses - 1 && more) next_ = reader_.acquire();
      cute::warpgroup_wait<0>();
      pin(partial);
      if (pass == kPasses - 1) reader_.release(stage);
#pragma unroll
      for (int i = 0; i < kPassCols / 2; ++i) {
        float& total = sums[row_pass][first_col / 2 + i];
        total = pass_scales.promote(i, partial[i], total);
        cute::warpgroup_fence_operand(total);
      }
    }
  }

  JAXGEMM_DEVICE void wait_turn() const {
    if constexpr (kOrdered) cutlass::arch::NamedBarrier::sync(2 * kGroupSize, 1 + consumer_);
  }

  JAXGEMM_DEVICE void pass_turn() const {
    if constexpr (kOrdered) {
      cutlass::arch::NamedBarrier::arrive(2 * kGroupSize, 1 + (consumer_ + 1) % Shape::kConsumers);
    }
  }

  const Params& params_;
  StageReader<Stage> reader_;
  ScaleReader<Scales> scale_reader_;
  const int steps_, consumer_, row_position_;
  int next_ = 0;
};

}  // namespace jaxgemm::sm90
