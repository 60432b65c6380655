// The FP8 and block-scaled mainloop. The tensor cores sum one k-tile at a time. The CUDA cores then
// promote that partial sum: they scale it and add it to a float32 total. FP8 needs this even
// without scales, because its tensor cores keep only about 14 bits of a sum.
#pragma once

#include <numeric>

#include "common/dispatch.cuh"
#include "common/error.h"
#include "sm90/load/pipeline.cuh"
#include "sm90/load/scale_pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace jaxgemm::sm90 {

// How finely B's scales vary along the columns of the result. A's may differ in every row.
enum class Scaling { kNone, kPerBlock, kPerColumn };

template <class Element, Scaling kScaling, int kRows, int kCols,
          LayerStep::Kind kLayerStepKind = LayerStep::Kind::kNone, bool kGathersA = false>
class PromotedMainloop : public TileShape<kRows, kCols> {
  static constexpr bool kGated = kLayerStepKind == LayerStep::Kind::kGate;
  static constexpr bool kScaled = kScaling != Scaling::kNone;
  // A tile starts at a multiple of its width, so groups of this many columns never straddle a
  // block.
  static constexpr int kGroupCols =
      kScaling == Scaling::kPerColumn ? 1 : std::gcd(kCols / (1 + kGated), kScaleBlock);
  // The total and one partial sum must fit in a thread's registers together.
  static constexpr int kColPasses = kCols > 208 ? 2 : 1;
  static constexpr int kPassCols = kCols / kColPasses;
  // In a narrow tile, one k-tile is too short to hide the other consumer's promotion. But there are
  // registers for a second partial sum, so it takes two k-tiles at a time.
  static constexpr bool kPairsKTiles =
      kRows == 128 && kCols <= 128 && kScaling != Scaling::kPerColumn;

 public:
  using Shape = TileShape<kRows, kCols>;
  using Stage = StageLayout<kRows * kSmemRowBytes, kCols * kSmemRowBytes, 0, kGathersA>;
  using Scales = ScaleLayout<Shape, kGroupCols, kLayerStepKind>;
  static constexpr int kTileK = kSmemRowBytes / sizeof(Element);
  static constexpr int kScaleBytes = kScaled ? Scales::kBytes : 0;
  static constexpr bool kIsPlain = false;
  static constexpr bool kTakesGroupsOfBlocks =
      kScaled && kTileK == kScaleBlock && kLayerStepKind == LayerStep::Kind::kNone && !kGathersA;
  using Copier = std::conditional_t<kScaled, ScaleWriter<Scales, kScaleBlock / kTileK>, NoCopier>;

  static void check(const GemmProblem& p) {
    const auto takes = [](const Matrix& m) {
      const DType own = sizeof(Element) == 1 ? DType::kE4M3 : DType::kBF16;
      return m.row_major() && (kScaled ? m.dtype == own : is_fp8(m.dtype));
    };
    require(takes(p.a) && takes(p.b), "this kernel multiplies K-major ",
            sizeof(Element) == 1 ? "FP8" : "bf16", " operands, not ", p.a, " and ", p.b);
    require(kScaled || !(p.a_scales || p.b_scales), "this kernel takes no block scales");
    for (const int block : {p.a_scale_cols, p.b_scale_cols}) {
      require(block == kScaleBlock, "this kernel takes no blocks of ", block);
    }
    require(kScaling != Scaling::kPerBlock || !p.b_scales || p.b_scale_rows == kScaleBlock,
            "this kernel needs one scale for each ", kScaleBlock, " rows of b");
  }

  JAXGEMM_DEVICE PromotedMainloop(const Params& params, const BlockRole& role, int warp)
      : params_(params),
        reader_(params, role, Shape::warpgroup_down(warp)),
        row_position_(Shape::fragment_down(warp, 0) + lane_index() / 4 * 2) {}

  // Calls `meanwhile` while each pass's wgmmas run.
  template <class F = Idle>
  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& accum, const Tile&, int k_tiles,
                               F&& meanwhile = {}) {
#pragma unroll
    for (auto& fragment : accum) {
#pragma unroll
      for (float& sum : fragment) sum = 0;
    }
    if constexpr (kScaled) {
      sum_k_tiles<Element, Element>(accum, k_tiles, meanwhile);
    } else {
      with_constant(params_.a().dtype == DType::kE4M3, [&](auto a_e4m3) {
        with_constant(params_.b().dtype == DType::kE4M3, [&](auto b_e4m3) {
          sum_k_tiles<Fp8<a_e4m3>, Fp8<b_e4m3>>(accum, k_tiles, meanwhile);
        });
      });
    }
  }

 private:
  template <bool kE4M3>
  using Fp8 = std::conditional_t<kE4M3, cute::float_e4m3_t, cute::float_e5m2_t>;

  // The scales of a thread's partial sums in one pass. There is one product of scales for each of
  // its two rows and each group of columns. When every column has its own scale, the rows' and the
  // columns' are kept apart.
  class PassScales {
   public:
    JAXGEMM_DEVICE PassScales(const float* k_tile, int row_position, int first_col) {
      if constexpr (kScaled) rows_ = *reinterpret_cast<const float2*>(k_tile + row_position);
      const float* cols = k_tile + kRows + first_col / kGroupCols;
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

    // Of every four accumulators of a thread, two are neighbours in one row and two lie eight rows
    // below.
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

  struct Progress {
    int k_tile, next_stage;
    const float* scales;
  };

  template <class A, class B, class F>
  JAXGEMM_DEVICE void sum_k_tiles(typename Shape::Accumulator& accum, int k_tiles, F&& meanwhile) {
    Progress at{0, reader_.acquire(), nullptr};
    if constexpr (kPairsKTiles) {
#pragma unroll 1
      while (at.k_tile + 1 < k_tiles) take_k_tiles<2, A, B>(accum, k_tiles, at, meanwhile);
      if (at.k_tile < k_tiles) take_k_tiles<1, A, B>(accum, k_tiles, at, meanwhile);
    } else {
#pragma unroll 1
      do {
        take_k_tiles<1, A, B>(accum, k_tiles, at, meanwhile);
      } while (at.k_tile < k_tiles);
    }
    if constexpr (kScaled) scale_reader_.release();
  }

  // While one consumer promotes, the other's wgmmas run. So the tensor cores stay busy only if the
  // promotion is all that lies between one consumer's wgmmas. Every barrier and scale is therefore
  // fetched while its own wgmmas run.
  template <int kKTiles, class A, class B, class F>
  JAXGEMM_DEVICE void take_k_tiles(typename Shape::Accumulator& accum, int k_tiles, Progress& at,
                                   F&& meanwhile) {
    constexpr int kLastPass = Shape::kPasses * kColPasses - 1;
    static_assert(kKTiles == 1 || kLastPass == 0);
    int stages[kKTiles] = {at.next_stage};
#pragma unroll
    for (int pass = 0; pass <= kLastPass; ++pass) {
      const int row_pass = pass / kColPasses, first_col = pass % kColPasses * kPassCols;
      float partials[kKTiles][kPassCols / 2];
#pragma unroll
      for (int turn = 0; turn < kKTiles; ++turn) {
        if (turn > 0) stages[turn] = reader_.acquire();
        cute::warpgroup_arrive();
        issue_k_tile(OperandTile<A>(reader_.a_address(stages[turn]), row_pass * kMmaRows),
                     OperandTile<B>(reader_.b_address(stages[turn]), first_col), partials[turn],
                     false);
        cute::warpgroup_commit_batch();
        __syncwarp();  // This keeps ptxas from hoisting what follows.
      }
#pragma unroll
      for (int turn = 0; turn < kKTiles; ++turn) {
        const bool is_last = turn == kKTiles - 1;
        meanwhile();
        if (kScaled && pass == 0)
          at.scales = scale_reader_.next_k_tile(params_, at.k_tile, at.scales);
        const PassScales scales(at.scales, row_position_ + row_pass * kMmaRows, first_col);
        if (pass == kLastPass && ++at.k_tile < k_tiles && is_last)
          at.next_stage = reader_.acquire();
        is_last ? cute::warpgroup_wait<0>() : cute::warpgroup_wait<1>();
        pin(partials[turn]);
        if (pass == kLastPass) reader_.release(stages[turn]);
#pragma unroll
        for (int i = 0; i < kPassCols / 2; ++i) {
          float& total = accum[row_pass][first_col / 2 + i];
          total = scales.promote(i, partials[turn][i], total);
          cute::warpgroup_fence_operand(total);
        }
      }
    }
  }

  const Params& params_;
  StageReader<Stage> reader_;
  ScaleReader<Scales> scale_reader_;
  const int row_position_;
};

}  // namespace jaxgemm::sm90
