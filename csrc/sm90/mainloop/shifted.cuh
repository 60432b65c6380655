// Multiplies FP8 by MXFP4, on FP8 tensor cores. The operands swap sides, and the weights' scales
// move into their exponents, so a promotion needs only A's scales, if it has any.
//
// FP8 tensor cores keep about 14 bits of a sum, so even without scales they sum only one section of
// K at a time. From a k-tile whose scales do not fit the exponents, a warpgroup goes on one block
// at a time, which is slower but exact for any scales.
#pragma once

#include "sm90/load/feed_shifted.cuh"
#include "sm90/mainloop/widened.cuh"

namespace jaxgemm::sm90 {

// Totals in half the registers. Each keeps the top 16 bits of a float32, and the small rest stays
// in its accumulator for the next section, so nothing is rounded away.
template <int kCount>
class HalfTotals {
 public:
  JAXGEMM_DEVICE void take_from(float (&accum)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 sums{accum[i] + at(i), accum[i + 1] + at(i + 1)};
      pairs_[i / 2] = __byte_perm(__float_as_uint(sums.x), __float_as_uint(sums.y), 0x7632);
      accum[i] = sums.x - at(i);
      accum[i + 1] = sums.y - at(i + 1);
      if (i % 8 == 6) __syncwarp();  // This keeps ptxas from computing all the sums at once.
    }
  }

  JAXGEMM_DEVICE float at(int i) const {
    return __uint_as_float(i % 2 ? pairs_[i / 2] & 0xFFFF0000 : pairs_[i / 2] << 16);
  }

 private:
  uint32_t pairs_[kCount / 2] = {};
};

// `kScaled` means that A has a scale for each k-tile.
template <class Feed, bool kScaled, int kRows, int kCols>
class ShiftedMainloop : public TileShape<kRows, kCols, /*kSwapsOperands=*/true> {
  static constexpr int kRuns = kMmasPerSmemRow, kCount = kRows / 2;
  // On terms of one sign, sections of four k-tiles lose 2e-3 of the sum, and of eight 7e-3.
  static constexpr int kSection = kScaled ? 1 : 4;
  static constexpr bool kIsTallest = kRows == 256;  // It has no registers for a second set of sums.
  static_assert(!(kScaled && kIsTallest));

 public:
  using Shape = TileShape<kRows, kCols, true>;
  using Stage =
      StageLayout<kRows * kSmemRowBytes, kCols * kScaleBlock / 2, kCols * Feed::kCopiedRowBytes>;
  using Scales = ScaleLayout<Shape, 0>;
  using WeightWriter = WeightScaleWriter<Feed, Stage, kCols>;
  using Copier = std::conditional_t<kScaled, BothScalesWriter<Scales, WeightWriter>, WeightWriter>;
  static constexpr int kTileK = kScaleBlock;
  static constexpr int kScaleBytes = kScaled ? Scales::kBytes : 0;
  static constexpr bool kIsPlain = false, kIsConditional = kScaled;

  static void check(const GemmProblem& p) {
    const bool known = p.b.dtype == DType::kE2M1 && p.b_scale_cols == 32;
    check_weights(p, DType::kE4M3, known && p.a_scale_cols == kScaleBlock, "MXFP4", kScaled);
  }

  JAXGEMM_DEVICE ShiftedMainloop(const Params& params, const BlockRole& role, int warp)
      : params_(params),
        reader_(params, role, 0),
        first_b_(uniform(shared_memory() + kHeaderBytes + Stage::kABytes)),
        down_(Shape::fragment_down(warp, 0)) {}

  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& accum, const Tile& tile, int k_tiles) {
#pragma unroll
    for (float& sum : accum[0]) sum = 0;
    Feed::with_reader(params_, tile, down_, [&](auto feed) {
      Progress at{0, k_tiles, /*shifted_end=*/k_tiles, reader_.acquire(), nullptr};
      feed.place_window(scales_in(at.stage));
      if (feed.start_k_tile(rows_in(at.stage), scales_in(at.stage))) {
        if constexpr (kIsTallest) {
          sum_run_by_run(feed, accum[0], at);
        } else {
          sum_in_bursts(feed, accum[0], at);
        }
        const float2 unit = feed.unit();
#pragma unroll
        for (int i = 0; i < kCount; ++i) accum[0][i] *= i & 2 ? unit.y : unit.x;
      }
      if (__builtin_expect(at.k_tile < k_tiles, false)) sum_unshifted(feed, accum[0], at);
    });
    if constexpr (kScaled) scale_reader_.release();
  }

 private:
  struct Progress {
    int k_tile, end, shifted_end, stage;
    const float* a_scales;

    JAXGEMM_DEVICE bool shifts() const { return k_tile < shifted_end; }
  };

  JAXGEMM_DEVICE const uint8_t* rows_in(int stage) const {
    return first_b_ + stage * Stage::kBytes;
  }

  JAXGEMM_DEVICE const uint8_t* scales_in(int stage) const {
    return rows_in(stage) + kCols * kScaleBlock / 2;
  }

  JAXGEMM_DEVICE void find_a_scales(Progress& at) {
    if constexpr (kScaled) at.a_scales = scale_reader_.next_k_tile(params_, at.k_tile, at.a_scales);
  }

  // Returns whether there is another k-tile.
  JAXGEMM_DEVICE bool advance(Progress& at) {
    if (++at.k_tile >= at.end) return false;
    at.stage = reader_.acquire();
    return true;
  }

  template <class Reader>
  JAXGEMM_DEVICE void advance(Progress& at, Reader& feed) {
    if (advance(at) && !feed.start_k_tile(rows_in(at.stage), scales_in(at.stage))) {
      at.shifted_end = 0;
    }
  }

  template <int kSums>
  JAXGEMM_DEVICE void issue(const uint32_t (&registers)[4], int stage, int run,
                            float (&sums)[kSums], bool accumulate, int first_row = 0) const {
    const OperandTile<cute::float_e4m3_t> a(reader_.a_address(stage), first_row);
    issue_from_registers<cute::float_e5m2_t>(registers, a, run, sums, accumulate);
    cute::warpgroup_commit_batch();
  }

  // Calls visit(index, its row's scale of A) for `kSums` accumulators, from `first` on.
  template <int kSums, class F>
  static JAXGEMM_DEVICE void with_a_scales(const Progress& at, int first, F&& visit) {
    if constexpr (kScaled) {
      for_each_row_scale<kSums>(at.a_scales + 2 * first, visit);
    } else {
#pragma unroll
      for (int i = 0; i < kSums; ++i) visit(i, 1.0f);
    }
  }

  // A k-tile's wgmmas start together. As each one ends, the next k-tile's run takes its registers.
  template <class Reader>
  JAXGEMM_DEVICE void sum_in_bursts(Reader& feed, typename Shape::Fragment& accum, Progress& at) {
    typename Shape::Fragment partial = {};
    uint32_t registers[kRuns][4];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) feed.decode(feed.fetch(run), registers[run]);
#pragma unroll 1
    do {
      int summed = 0;
      pin(partial);
#pragma unroll 1
      do {
        const int stage = at.stage;
        cute::warpgroup_arrive();
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          issue(registers[run], stage, run, partial, run > 0 || summed > 0);
        }
        find_a_scales(at);
        advance(at, feed);
        auto even = feed.fetch(0), odd = feed.fetch(1);
        cute::warpgroup_wait<3>();
        feed.decode(even, registers[0]);
        even = feed.fetch(2);
        cute::warpgroup_wait<2>();
        feed.decode(odd, registers[1]);
        odd = feed.fetch(3);
        cute::warpgroup_wait<1>();
        feed.decode(even, registers[2]);
        cute::warpgroup_wait<0>();
        reader_.release(stage);
        feed.decode(odd, registers[3]);
      } while (++summed < kSection && at.shifts());
      pin(partial);
      with_a_scales<kCount>(at, 0, [&](int i, float a) { accum[i] += partial[i] * a; });
    } while (at.shifts());
  }

  // Two sets of registers take turns, so that one run is decoded while another is multiplied.
  template <class Reader>
  JAXGEMM_DEVICE void sum_run_by_run(Reader& feed, typename Shape::Fragment& accum, Progress& at) {
    HalfTotals<kCount> totals;
    uint32_t registers[2][4];
    feed.decode(feed.fetch(0), registers[0]);
#pragma unroll 1
    while (true) {
      int summed = 0, previous = 0;
      pin(accum);
#pragma unroll 1
      do {
        const int stage = at.stage;
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          typename Reader::Run next;
          if (run + 1 < kRuns) next = feed.fetch(run + 1);
          cute::warpgroup_arrive();
          issue(registers[run % 2], stage, run, accum, true);
          if (run + 1 == kRuns) {
            advance(at, feed);
            next = feed.fetch(0);
          }
          cute::warpgroup_wait<1>();
          if (run == 0) reader_.release(previous, /*held=*/summed > 0);
          feed.decode(next, registers[(run + 1) % 2]);
        }
        previous = stage;
      } while (++summed < kSection && at.shifts());
      cute::warpgroup_wait<0>();
      pin(accum);
      reader_.release(previous);
      if (!at.shifts()) break;
      totals.take_from(accum);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) accum[i] += totals.at(i);
  }

  // The scales are multiplied together first, because either alone may take a sum out of float32's
  // range.
  template <class Reader>
  JAXGEMM_DEVICE void sum_unshifted(Reader& feed, typename Shape::Fragment& accum, Progress& at) {
    constexpr int kPiece = kIsTallest ? kCount / 2 : kCount;
    const auto multiply = [&](int run, const typename Reader::Run& fetched, float2 unit) {
      uint32_t registers[4];
      feed.decode(fetched, registers);
#pragma unroll
      for (int first = 0; first < kCount; first += kPiece) {
        float partial[kPiece];
        cute::warpgroup_arrive();
        issue(registers, at.stage, run, partial, false, 2 * first);
        cute::warpgroup_wait<0>();
        pin(partial);
        with_a_scales<kPiece>(at, first, [&](int i, float a) {
          accum[first + i] += partial[i] * (a * (i & 2 ? unit.y : unit.x));
        });
      }
    };
#pragma unroll 1
    do {
      find_a_scales(at);
      feed.for_each_run_alone(rows_in(at.stage), scales_in(at.stage), multiply);
      reader_.release(at.stage);
    } while (advance(at));
  }

  const Params& params_;
  StageReader<Stage> reader_;
  ScaleReader<Scales> scale_reader_;
  const uint8_t* const first_b_;
  const int down_;
};

}  // namespace jaxgemm::sm90
