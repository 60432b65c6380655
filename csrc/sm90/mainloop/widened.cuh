// Multiplies block FP8 by int4 weights, on FP8 tensor cores. The operands swap sides, a Feed
// widens the weights in registers, and both operands' scales multiply each k-tile's partial sums.
//
// It is exact for any scales, but slower than bf16, since two warps for each scheduler cannot hide
// that much arithmetic. So it is only the fallback for passes/widen, which widens the weights once.
#pragma once

#include "sm90/load/feed_fp8.cuh"
#include "sm90/load/scale_pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace jaxgemm::sm90 {

// The same two warps copy both operands' scales, so they alternate between the operands, one slot's
// k-tiles at a time.
template <class Scales, class WeightWriter>
class BothScalesWriter {
 public:
  JAXGEMM_DEVICE BothScalesWriter(const Params& params, int warp)
      : a_(params, warp), b_(params, warp) {}

  JAXGEMM_DEVICE void load_tile(Tile tile) {
#pragma unroll 1
    for (const int end = tile.k_range.end; tile.k_range.begin < end;
         tile.k_range.begin += Scales::kKTiles) {
      tile.k_range.end = min(tile.k_range.begin + Scales::kKTiles, end);
      a_.load_tile(tile);
      b_.load_tile(tile);
    }
  }

  JAXGEMM_DEVICE void finish() { b_.finish(); }

 private:
  ScaleWriter<Scales, 1> a_;
  WeightWriter b_;
};

// Calls visit(index, its row's scale of A) for each of a thread's accumulators.
template <int kCount, class F>
JAXGEMM_DEVICE void for_each_row_scale(const float* a_scales, F&& visit) {
#pragma unroll
  for (int first = 0; first < kCount; first += 8) {
    const float4 four = reinterpret_cast<const float4*>(a_scales)[first / 2 + lane_index() % 4];
    const float a[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) visit(first + i, a[i / 4 * 2 + i % 2]);
  }
}

template <class Feed, int kRows, int kCols>
class WidenedMainloop : public TileShape<kRows, kCols, /*kSwapsOperands=*/true> {
 public:
  using Shape = TileShape<kRows, kCols, true>;
  using Stage =
      StageLayout<kRows * kSmemRowBytes, kCols * kScaleBlock / 2, kCols * Feed::kCopiedRowBytes>;
  using Scales = ScaleLayout<Shape, 0>;
  using Copier = BothScalesWriter<Scales, WeightScaleWriter<Feed, Stage, kCols>>;
  static constexpr int kTileK = kScaleBlock;
  static constexpr int kScaleBytes = Scales::kBytes;
  static constexpr bool kIsPlain = false, kIsConditional = true;

  static void check(const GemmProblem& problem) { Feed::check(problem); }

  JAXGEMM_DEVICE WidenedMainloop(const Params& params, const BlockRole& role, int warp)
      : params_(params),
        reader_(params, role, 0),
        first_b_(uniform(shared_memory() + kHeaderBytes + Stage::kABytes)),
        down_(Shape::fragment_down(warp, 0)) {}

  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& accum, const Tile& tile, int k_tiles) {
#pragma unroll
    for (float& sum : accum[0]) sum = 0;
    Feed::with_reader(params_, tile, down_,
                      [&](auto feed) { sum_k_tiles(feed, accum[0], k_tiles); });
    scale_reader_.release();
  }

 private:
  template <class Reader>
  JAXGEMM_DEVICE void sum_k_tiles(Reader& feed, typename Shape::Fragment& accum, int k_tiles) {
    const float* a_scales = nullptr;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const int stage = reader_.acquire();
      const uint8_t* rows = first_b_ + stage * Stage::kBytes;
      const int rounds = feed.start_k_tile(k_tile, rows, rows + kCols * kScaleBlock / 2);
      a_scales = scale_reader_.next_k_tile(params_, k_tile, a_scales);
      int round = 0;
#pragma unroll 1
      do {
        const float2 b_scales = feed.start_round(round, rounds);
        typename Shape::Fragment partial;
        multiply_round(feed, stage, partial);
        promote(accum, partial, a_scales, b_scales);
      } while (++round < rounds);
      reader_.release(stage);
    }
#pragma unroll
    for (float& sum : accum) sum *= Reader::kUnit;
  }

  // Each run is decoded while the one before it is multiplied.
  template <class Reader>
  JAXGEMM_DEVICE void multiply_round(const Reader& feed, int stage,
                                     typename Shape::Fragment& partial) const {
    const OperandTile<cute::float_e4m3_t> a(reader_.a_address(stage), 0);
    uint32_t registers[kMmasPerSmemRow][4];
#pragma unroll
    for (int run = 0; run < kMmasPerSmemRow; ++run) {
      feed.read(run, registers[run]);
      pin(registers[run]);
      cute::warpgroup_arrive();
      issue_from_registers<typename Reader::Type>(registers[run], a, run, partial, run > 0);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pin(partial);
  }

  // The scales are multiplied together first, because either alone may take a sum out of float32's
  // range.
  static JAXGEMM_DEVICE void promote(typename Shape::Fragment& accum,
                                     const typename Shape::Fragment& partial, const float* a_scales,
                                     float2 b_scales) {
    for_each_row_scale<kRows / 2>(a_scales, [&](int i, float a) {
      accum[i] += partial[i] * (a * (i & 2 ? b_scales.y : b_scales.x));
    });
  }

  const Params& params_;
  StageReader<Stage> reader_;
  ScaleReader<Scales> scale_reader_;
  const uint8_t* const first_b_;
  const int down_;
};

}  // namespace jaxgemm::sm90
