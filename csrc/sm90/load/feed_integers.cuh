// int4 and int8 rows of B, decoded to bf16 in registers.
#pragma once

#include "formats/integer_block.cuh"
#include "sm90/load/feed_weights.cuh"

namespace jaxgemm::sm90 {

// A quad shares two rows. Its lanes take turns at converting their blocks' scales and zero points,
// and fetch the others from each other. With `kFine`, each run of 32 counts as a block.
template <class Feed, bool kFine, bool kWide>
class IntegerScales {
 public:
  using Block = IntegerBlock<kWide>;

  JAXGEMM_DEVICE IntegerScales(const Params& params, const Tile& tile, int down)
      : params_(params),
        row_(kept(Rows::first(down) + lane_index() / 4 + lane_index() % 2 * Rows::kLower)) {
    // Counted in scales. Only its low bits matter.
    first_ = kept(Rows::offset(params.b_scales, params, tile, row_) >> (bytes() >> 1)) +
             tile.steps.begin * (params.b_scales.step_bytes >> (bytes() >> 1));
  }

  JAXGEMM_DEVICE void start_step(int step, const uint8_t* rooms) {
    const ScaleParams& b = params_.b_scales;
    const uint32_t at = first_ + step * (b.step_bytes >> (bytes() >> 1));
    const uint8_t* scales = rooms + row_ * ScaleRoom::kBytes + at * bytes() % ScaleRoom::kPiece;
    const uint8_t* zero_points = rooms + Feed::kRows * ScaleRoom::kBytes +
                                 row_ * ZeroPointRoom::kBytes + at % ZeroPointRoom::kPiece;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int block = (lane_index() % 4 / 2 + 2 * i) % kBlocks;
      const int index = block * kRunsPerBlock * 32 >> __ffs(b.block_cols) - 1;
      uint32_t bits = *reinterpret_cast<const uint16_t*>(scales + index * bytes()) << 16;
      if constexpr (kWide) {
        const float scale = bytes() == 4 ? *reinterpret_cast<const float*>(scales + index * 4)
                                         : __half2float(__ushort_as_half(bits >> 16));
        bits = __float_as_uint(scale) & 0xFFFF0000;
        rests_[i] = pack_pair<DType::kBF16>(0, scale - __uint_as_float(bits));
      }
      const int zero_point = params_.b_zero_points.scales ? int8_t(zero_points[index]) : 0;
      const float offset = integer_offset<Feed::kBits>(zero_point);
      words_[i] = __byte_perm(bits, __float_as_uint(offset), 0x7632);
    }
  }

  JAXGEMM_DEVICE Block of_run(int run, int lower) const {
    const int block = run / kRunsPerBlock;
    const auto fetch = [&](const uint32_t (&own)[kOwn]) {
      return bit_cast<__nv_bfloat162>(
          __shfl_sync(kAllLanes, own[block / 2], block % 2 * 2 + lower, 4));
    };
    const __nv_bfloat162 word = fetch(words_);
    return {__high2bfloat162(word), __low2bfloat162(word),
            kWide ? __high2bfloat162(fetch(rests_)) : word};
  }

  static constexpr int kRunsPerBlock = kFine ? 1 : 4;

 private:
  using Rows = typename Feed::Rows;
  using ScaleRoom = typename Feed::template RoomsFor<kFine, kWide>::Scales;
  using ZeroPointRoom = typename Feed::template RoomsFor<kFine, kWide>::ZeroPoints;
  static constexpr int kBlocks = Feed::kStepElements / 32 / kRunsPerBlock;
  static constexpr int kOwn = ceil_div(kBlocks, 2);

  JAXGEMM_DEVICE int bytes() const { return kWide ? params_.b_scales.element_bytes : 2; }

  const Params& params_;
  const int row_;
  uint32_t first_, words_[kOwn], rests_[kOwn];
};

template <class Feed, class Scales, bool kInterleaved>
class IntegerReader {
 public:
  using Type = cute::bfloat16_t;
  static constexpr float kUnit = kIntegerUnit;

  JAXGEMM_DEVICE IntegerReader(const Params& params, const Tile& tile, int down)
      : scales_(params, tile, down), codes_(codes_from(down)) {}

  JAXGEMM_DEVICE void start_step(int step, const uint8_t* rows, const uint8_t* scales) {
    codes_.start_step(rows);
    scales_.start_step(step, scales);
    if constexpr (kInterleaved) codes_.load_words(words_);
  }

  template <int kMmas>
  JAXGEMM_DEVICE void read(int part, Part<kMmas>& registers) {
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      const int run = part * kMmas / 2 + i / 2, lower = i % 2;
      if (run % Scales::kRunsPerBlock == 0) blocks_[lower] = scales_.of_run(run, lower);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        pair_register(registers, i / 2, pair, lower) = decode(run, pair, lower);
      }
    }
  }

 private:
  using Codes =
      std::conditional_t<Feed::kBits == 4, NibbleRows<typename Feed::Rows, Feed::kStepElements>,
                         ByteRows<typename Feed::Rows>>;

  static JAXGEMM_DEVICE Codes codes_from(int down) {
    if constexpr (Feed::kBits == 4 && !kInterleaved) {
      return Codes(down, lane_index() % 4);
    } else {
      return Codes(down);
    }
  }

  JAXGEMM_DEVICE uint32_t decode(int run, int pair, int lower) const {
    const auto& block = blocks_[lower];
    if constexpr (kInterleaved) {
      return block.interleaved_pair(words_[2 * run + lower], pair);
    } else if constexpr (Feed::kBits == 4) {
      return block.pair_of_nibbles(codes_.template read<uint8_t>(run, lower, 4 * pair));
    } else {
      return block.pair_of_bytes(codes_.read(run, pair, lower));
    }
  }

  Scales scales_;
  Codes codes_;
  typename Scales::Block blocks_[2];
  uint32_t words_[Feed::kStepElements / 16];
};

template <int kCodeBits, int kTileCols, int kStep = kScaleBlock, class RowOrder = PlainRows>
struct IntegerFeed {
  using Rows = RowOrder;
  // Pieces of one word need no spare one for float32. More room would cost a tall tile a stage.
  template <bool kFine, bool kWide>
  using RoomsFor = Rooms<std::conditional_t<kFine && kWide, Pieces<4, kStep / 32>,
                                            Room<kStep / (kFine ? 32 : 128) * (kWide ? 4 : 2)>>,
                         Room<kStep / (kFine ? 32 : 128)>>;
  static constexpr int kBits = kCodeBits, kRows = kTileCols;
  static constexpr int kElementBytes = 2;
  static constexpr int kStepElements = kStep;
  static constexpr int kRowBytes = kStep * kBits / 8;
  static constexpr int kCopiedRowBytes = kStep / 8 + Room<kStep / 32>::kBytes;
  template <class Stage, int>
  using Copier = WeightScaleWriter<IntegerFeed, Stage, kRows>;

  static void check(const GemmProblem& p) {
    const DType own = kBits == 4 ? DType::kI4 : DType::kI8;
    check_weights(p, DType::kBF16, p.b.dtype == own, kBits == 4 ? "int4" : "int8");
  }

  template <class F>
  static JAXGEMM_DEVICE void with_rooms(const Params& params, F&& body) {
    with_scales(params, [&](auto fine, auto wide) { body(RoomsFor<fine, wide>{}); });
  }

  template <class F>
  static JAXGEMM_DEVICE void with_reader(const Params& params, const Tile& tile, int down,
                                         F&& body) {
    with_scales(params, [&](auto fine, auto wide) {
      using Scales = IntegerScales<IntegerFeed, fine, wide>;
      if constexpr (kBits == 4 && fine) {
        if (!params.b_interleaved)
          return body(IntegerReader<IntegerFeed, Scales, false>(params, tile, down));
      }
      body(IntegerReader<IntegerFeed, Scales, kBits == 4>(params, tile, down));
    });
  }

 private:
  // The usual loops come first, within the code that a launch fetches ahead. int4 that is not
  // prepared has only the most general ones.
  template <class F>
  static JAXGEMM_DEVICE void with_scales(const Params& params, F&& body) {
    const bool is_coarse =
        params.b_scales.block_cols >= kScaleBlock && (kBits == 8 || params.b_interleaved);
    with_constant(is_coarse, [&](auto coarse) {
      with_constant(params.b_scales.scales.dtype == DType::kBF16, [&](auto narrow) {
        body(std::bool_constant<!coarse>{}, std::bool_constant<!narrow>{});
      });
    });
  }
};

}  // namespace jaxgemm::sm90
