// Block FP8 times 4-bit weights, on FP8 tensor cores. The operands swap sides, a Feed widens the
// weights in registers, and both operands' scales meet the sums at each step.
#pragma once

#include "sm90/load/feed_fp8.cuh"
#include "sm90/load/scale_pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace jaxgemm::sm90 {

// The same two warps copy both operands' scales, so they take a slot's steps of each in turn.
template <class Scales, class WeightWriter>
class BothScalesWriter {
 public:
  JAXGEMM_DEVICE BothScalesWriter(const Params& params, int warp)
      : a_(params, warp), b_(params, warp) {}

  JAXGEMM_DEVICE void load_tile(Tile tile) {
#pragma unroll 1
    for (const int end = tile.steps.end; tile.steps.begin < end;
         tile.steps.begin += Scales::kSteps) {
      tile.steps.end = min(tile.steps.begin + Scales::kSteps, end);
      a_.load_tile(tile);
      b_.load_tile(tile);
    }
  }

  JAXGEMM_DEVICE void finish() { b_.finish(); }

 private:
  ScaleWriter<Scales, 1> a_;
  WeightWriter b_;
};

template <class Feed, int kRows, int kCols>
class WidenedMainloop : public TileShape<kRows, kCols, /*kSwapsOperands=*/true> {
  // The total and one pass's partial sum must fit in a thread's registers, beside the decoding.
  static constexpr int kPassRows = kRows > 192 ? kRows / 4 : kRows > 128 ? kRows / 2 : kRows;
  static constexpr int kWindowPassRows =
      kRows == 256 && std::is_same_v<typename Feed::Rows, PlainRows> ? 128 : kPassRows;

 public:
  using Shape = TileShape<kRows, kCols, true>;
  using Stage =
      StageLayout<kRows * kLineBytes, kCols * kScaleBlock / 2, kCols * Feed::kCopiedRowBytes>;
  using Scales = ScaleLayout<Shape, 0>;
  using Copier = BothScalesWriter<Scales, WeightScaleWriter<Feed, Stage, kCols>>;
  static constexpr int kStepElements = kScaleBlock;
  static constexpr int kScaleBytes = Scales::kBytes;
  static constexpr bool kIsPlain = false;

  static void check(const GemmProblem& problem) { Feed::check(problem); }

  JAXGEMM_DEVICE WidenedMainloop(const Params& params, const BlockRole& role, int warp)
      : params_(params),
        reader_(params, role, 0),
        first_b_(uniform(shared_memory() + kHeaderBytes + Stage::kABytes)),
        down_(Shape::fragment_down(warp, 0)) {}

  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& sums, const Tile& tile, int steps) {
#pragma unroll
    for (float& sum : sums[0]) sum = 0;
    Feed::with_reader(params_, tile, down_, [&](auto feed) { sum_steps(feed, sums[0], steps); });
    scale_reader_.release();
  }

 private:
  struct Progress {
    int step, stage, round = 0;
    const float* a_scales = nullptr;
  };

  template <class Reader>
  JAXGEMM_DEVICE void sum_steps(Reader& feed, typename Shape::Fragment& sums, int steps) {
    Progress at{0, reader_.acquire()};
    const auto rows = [&] { return first_b_ + at.stage * Stage::kBytes; };
    const auto copied = [&] { return rows() + kCols * kScaleBlock / 2; };
    const auto advance = [&] {
      if (++at.step < steps) at.stage = reader_.acquire();
      return at.step < steps;
    };
    // The scheduler's slots set the pace, and a promotion with one scale takes half as many.
    if constexpr (Reader::kHasWindow) {
      feed.open_window(copied());
#pragma unroll 1
      for (bool fits = feed.start_in_window(0, rows(), copied()); fits;) {
        take_round<kWindowPassRows>(
            feed, sums, at, [](float a, int) { return a; },
            [&] { fits = advance() && feed.start_in_window(at.step, rows(), copied()); });
      }
      const float2 scales = feed.start_round(0, 1);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) sums[i] *= i & 2 ? scales.y : scales.x;
      if (at.step == steps) return;
    }

    int rounds = feed.start_step(at.step, rows(), copied());
    float2 next_scales = feed.start_round(0, rounds);
#pragma unroll 1
    do {
      // The scales meet first: either alone may take a sum out of float32's range.
      const auto scale = [b = next_scales](float a, int lower) { return a * (lower ? b.y : b.x); };
      take_round<kPassRows>(feed, sums, at, scale, [&] {
        if (++at.round == rounds) {
          at.round = 0;
          if (advance()) rounds = feed.start_step(at.step, rows(), copied());
        }
        next_scales = feed.start_round(at.round, rounds);
      });
    } while (at.step < steps);
    if constexpr (Reader::kUnit != 1) {
#pragma unroll
      for (float& sum : sums) sum *= Reader::kUnit;
    }
  }

  // Calls `prepare_next` under its last wgmmas.
  template <int kCount, class Reader, class Scale, class F>
  JAXGEMM_DEVICE void take_round(const Reader& feed, typename Shape::Fragment& sums, Progress& at,
                                 Scale scale, F&& prepare_next) {
    const int stage = at.stage;
    uint32_t registers[kMmasPerLine][4];
#pragma unroll
    for (int first = 0; first < kRows; first += kCount) {
      const bool is_last = first + kCount == kRows;
      float partial[kCount / 2];
      const OperandTile<cute::float_e4m3_t> a(reader_.a_address(stage), first);
#pragma unroll
      for (int run = 0; run < kMmasPerLine; ++run) {
        // Each run is decoded while the one before it is multiplied.
        if (first == 0) feed.read(run, registers[run]);
        pin(registers[run]);
        if (first == 0 || run == 0) cute::warpgroup_arrive();
        issue_from_registers<typename Reader::Type>(registers[run], a, run, partial, run > 0);
      }
      cute::warpgroup_commit_batch();
      if (first == 0 && at.round == 0) {
        at.a_scales = scale_reader_.next_step(params_, at.step, at.a_scales);
      }
      if (is_last) prepare_next();
      cute::warpgroup_wait<0>();
      pin(partial);
      if (is_last) reader_.release(stage, /*held=*/at.round == 0);
      promote(sums + first / 2, partial, at.a_scales + first, scale);
    }
  }

  template <int kCount, class Scale>
  static JAXGEMM_DEVICE void promote(float* totals, const float (&partial)[kCount],
                                     const float* of_rows, Scale scale) {
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      const float4 four = reinterpret_cast<const float4*>(of_rows)[first / 2 + lane_index() % 4];
      const float a_scales[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& total = totals[first + i];
        total = fmaf(partial[first + i], scale(a_scales[i / 4 * 2 + i % 2], i & 2), total);
        cute::warpgroup_fence_operand(total);
      }
    }
  }

  const Params& params_;
  StageReader<Stage> reader_;
  ScaleReader<Scales> scale_reader_;
  const uint8_t* const first_b_;
  const int down_;
};

}  // namespace jaxgemm::sm90
